package load

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	Server.RunIfChild()
	goleak.VerifyTestMain(m)
}

func fakeClient(call Call) Client {
	return Client{NewCall: func() Call { return call }, Opened: func() int64 { return 0 }, Close: func() {}}
}

func TestRunCounts(t *testing.T) {
	type counts struct{ Measured, Sent int64 }
	for name, test := range map[string]struct {
		plan Plan
		want counts
	}{
		// Each call takes 10 ms of the bubble's clock, and one goes ahead of the rest.
		"warm-up by time":      {Plan{Callers: 1, Warmup: 50 * time.Millisecond, Duration: time.Second}, counts{100, 106}},
		"warm-up by count":     {Plan{Callers: 1, WarmupCalls: 30, Duration: time.Second}, counts{100, 130}},
		"call outlasts a turn": {Plan{Callers: 1, Duration: time.Millisecond}, counts{1, 2}},
		"rate limit":           {Plan{Callers: 4, Rate: 20, Warmup: time.Second, Duration: 2 * time.Second}, counts{40, 61}},
		"rate below one call":  {Plan{Callers: 4, Rate: 1, Duration: time.Millisecond}, counts{1, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				result := Run(t.Context(), test.plan, fakeClient(func(uint64) (int, error) {
					time.Sleep(10 * time.Millisecond)
					return 200, nil
				}))
				if diff := cmp.Diff(test.want, counts{result.Responses, result.Outcomes.Statuses[200]}); diff != "" {
					t.Error(diff)
				}
			})
		})
	}
}

func TestRunSeparatesOutcomesAndStopsWhenCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		result := Run(ctx, Plan{Callers: 1, Duration: time.Hour}, fakeClient(func(seq uint64) (int, error) {
			if seq == 9 {
				cancel()
			}
			time.Sleep(time.Second)
			if seq%3 == 0 {
				local, remote := &net.TCPAddr{Port: int(seq)}, &net.TCPAddr{Port: 80}
				return 0, &url.Error{URL: fmt.Sprint(seq), Err: &net.OpError{Op: "read", Net: "tcp", Source: local, Addr: remote, Err: io.EOF}}
			}
			return 200 + 303*int(seq%3-1), nil
		}))
		want := Outcomes{Statuses: map[int]int64{200: 3, 503: 3}, Errors: map[string]int64{"read tcp :80: EOF": 3}}
		if diff := cmp.Diff(want, result.Outcomes); diff != "" {
			t.Error(diff)
		}
		if result.Responses != 5 {
			t.Errorf("measured %d responses, want the 5 after the first", result.Responses)
		}
	})
}

func TestErrorKindsAreBounded(t *testing.T) {
	var counts tally
	for i := range 100 {
		counts.record(0, fmt.Errorf("stream %d", i))
	}
	got, total := counts.outcomes().Errors, int64(0)
	for _, n := range got {
		total += n
	}
	if len(got) > maxErrorKinds+1 || total != 100 {
		t.Errorf("got %v, want 100 errors of at most %d kinds", got, maxErrorKinds+1)
	}
}

func TestHistogramIsWithinOnePercent(t *testing.T) {
	for unit := time.Duration(1); unit < time.Hour; unit *= 7 {
		var h histogram
		for i := range time.Duration(1000) {
			h.add((i + 1) * unit)
		}
		for q, want := range map[float64]time.Duration{0.001: unit, 0.5: 500 * unit, 0.99: 990 * unit} {
			if got := h.quantile(q); (got - want).Abs() > want/100 {
				t.Errorf("quantile %v is %v, want %v", q, got, want)
			}
		}
	}
}

func TestCompareInterleavesAndTakesTheMedianRatio(t *testing.T) {
	var order []string
	contender := func(name string, cpu ...time.Duration) Contender {
		return Contender{name, func() (Result, error) {
			order = append(order, name)
			result := Result{Responses: 1, CPU: cpu[0], Elapsed: time.Second}
			cpu = cpu[1:]
			return result, nil
		}}
	}
	// The ratios are 2, 10 and 3; the ratio of the medians would be 10.
	got, err := Compare(t.Context(), []Contender{contender(Baseline, 2000, 10000, 30000), contender(Sluice, 1000, 1000, 10000)}, 3)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]string{Baseline, Sluice, Sluice, Baseline, Baseline, Sluice}, order); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff([]float64{10, 1, 1, 3}, []float64{got[0].CPUMicros, got[0].Gain, got[1].CPUMicros, got[1].Gain}); diff != "" {
		t.Error(diff)
	}
}

func TestCallRejectsWrongResponses(t *testing.T) {
	const size = 2*period + 5
	request := &Request{Method: "GET", URLs: []string{"http://example.test/"}, SendID: true, Check: true, ReplySize: size}
	body := func(parts ...io.Reader) func(*http.Response) {
		return func(r *http.Response) { r.Body = io.NopCloser(io.MultiReader(parts...)) }
	}
	payload := func(n int) io.Reader { return bytes.NewReader(Payload(n)) }
	for want, spoil := range map[string]func(*http.Response){
		"<nil>":                                func(*http.Response) {},
		"status 204, want 200":                 func(r *http.Response) { r.StatusCode = 204 },
		ErrWrongID.Error():                     func(r *http.Response) { r.Header.Set(IDHeader, string(AppendID(nil, 2))) },
		"body has 131046 bytes, want 131047":   body(payload(size - 1)),
		"body has 131048 bytes, want 131047":   body(payload(size + 1)),
		errWrongBytes.Error():                  body(payload(size-1), strings.NewReader("!")),
		"cut off after the last expected byte": body(payload(size), iotest.ErrReader(errors.New("cut off after the last expected byte"))),
	} {
		_, err := request.Call(func(req *http.Request) (*http.Response, error) {
			resp := &http.Response{StatusCode: 200, Header: req.Header.Clone(), Body: io.NopCloser(payload(size))}
			spoil(resp)
			return resp, nil
		})(1)
		if fmt.Sprint(err) != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestEveryTransportAgainstTheServer(t *testing.T) {
	cert, err := NewCertificate()
	if err != nil {
		t.Fatal(err)
	}
	addrs, stop, err := Server.Start(cert)
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	file := filepath.Join(t.TempDir(), "payload")
	if err := os.WriteFile(file, Payload(100_000), 0o600); err != nil {
		t.Fatal(err)
	}
	for protocol, wantProto := range map[Protocol]string{HTTP1: "HTTP/1.1", HTTPS: "HTTP/1.1", HTTP2: "HTTP/2.0"} {
		for _, name := range Transports {
			transport := NewTransport(name, Settings{TLS: cert.ClientConfig()})
			send := func(req *http.Request) (*http.Response, error) {
				resp, err := transport.RoundTrip(req)
				if err == nil && resp.Proto != wantProto {
					t.Errorf("%s on %s spoke %s", name, protocol, resp.Proto)
				}
				return resp, err
			}
			request := Request{
				Method: "POST", URLs: []string{protocol.Origin(addrs[protocol]) + PayloadPath(70_000)}, File: file,
				UniquePath: true, SendID: true, Check: true, ReplySize: 70_000, Timeout: time.Minute,
			}
			if _, err := request.Call(send)(1); err != nil || transport.Opened() != 1 {
				t.Errorf("%s on %s: error %v and %d connections, want none and 1", name, protocol, err, transport.Opened())
			}
			request.File, request.Body = "", []byte("not the payload")
			if status, _ := request.Call(send)(2); status != http.StatusBadRequest {
				t.Errorf("%s on %s: a wrong upload got status %d", name, protocol, status)
			}
			transport.Close()
		}
	}
}

// A timerAlarm is an Alarm on the clock of a synctest bubble.
type timerAlarm struct{ rings, closed chan struct{} }

func newTimerAlarm() (Alarm, error) { return timerAlarm{make(chan struct{}), make(chan struct{})}, nil }

func (a timerAlarm) Set(d time.Duration) { time.AfterFunc(d, func() { a.rings <- struct{}{} }) }
func (a timerAlarm) Close()              { close(a.closed) }

func (a timerAlarm) Listen(ring func()) {
	for {
		select {
		case <-a.rings:
			ring()
		case <-a.closed:
			return
		}
	}
}

func TestOpenLoopDoesNotWaitForResponses(t *testing.T) {
	for _, latency := range []time.Duration{time.Millisecond, 255 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			plan := Plan{Callers: 2, Rate: 100, NewAlarm: newTimerAlarm, WarmupCalls: 6, Warmup: time.Second, Duration: time.Second}
			result := Run(t.Context(), plan, fakeClient(func(uint64) (int, error) {
				time.Sleep(latency)
				return 200, nil
			}))
			if result.Responses != 100 || (result.P99-latency).Abs() > latency/100 {
				t.Errorf("got %d responses with a p99 of %v, want 100 and %v", result.Responses, result.P99, latency)
			}
		})
	}
}

func TestOpenLoopReportsAMissingAlarm(t *testing.T) {
	plan := Plan{Callers: 1, Rate: 100, Duration: time.Hour, NewAlarm: func() (Alarm, error) { return nil, errors.New("no timer") }}
	result := Run(t.Context(), plan, fakeClient(func(uint64) (int, error) { return 200, nil }))
	if diff := cmp.Diff(map[string]int64{"no timer": 1}, result.Outcomes.Errors); diff != "" {
		t.Error(diff)
	}
}
