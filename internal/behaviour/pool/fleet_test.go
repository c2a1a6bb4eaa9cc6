package pool_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// A backend answers the requests that reach one IP.
type backend func(*visit)

// A visit is one request at a backend.
type visit struct {
	http.ResponseWriter
	request *http.Request
	serial  int           // among the requests to the whole fleet, from 1
	at      time.Duration // since the fleet started
	luck    float64       // seeded, from 0 to 1
}

func (v *visit) wait(d time.Duration) {
	select {
	case <-time.After(d):
	case <-v.request.Context().Done():
	}
}

func takes(d time.Duration) backend { return func(v *visit) { v.wait(d) } }

var (
	healthy = takes(8 * time.Millisecond)
	slow    = takes(150 * time.Millisecond)
	hangs   = takes(time.Hour)
)

// answers takes a moment, or a busy caller would keep the bubble's clock from moving.
func answers(status int) backend {
	return func(v *visit) {
		v.wait(200 * time.Microsecond)
		v.WriteHeader(status)
	}
}

// resets resets an HTTP/2 stream, and closes an HTTP/1 connection.
func resets(*visit) { panic(http.ErrAbortHandler) }

// startsBody sends a head and part of a body, and leaves the rest to then.
func startsBody(then backend) backend {
	return func(v *visit) {
		healthy(v)
		io.WriteString(v, "the start")
		http.NewResponseController(v.ResponseWriter).Flush()
		v.wait(time.Millisecond)
		then(v)
	}
}

// when is odd for the visits that match, and healthy for the rest.
func when(matches func(*visit) bool, odd backend) backend {
	return func(v *visit) {
		if matches(v) {
			odd(v)
		} else {
			healthy(v)
		}
	}
}

func sometimes(share float64, odd backend) backend {
	return when(func(v *visit) bool { return v.luck < share }, odd)
}

func between(from, to time.Duration, odd backend) backend {
	return when(func(v *visit) bool { return from <= v.at && v.at < to }, odd)
}

// A fleet is the IPs of host "a", under Balance, and the POSTs sent to them.
type fleet struct {
	*SimNet
	timeout time.Duration
	body    func() io.Reader

	mu           sync.Mutex
	visits       []int // by backend
	sent, failed int
}

func fleetIP(i int) string { return fmt.Sprintf("127.0.%d.%d", i/250, 1+i%250) }

// eachFleet runs test over HTTP/1 and HTTP/2 with size backends: those given, and healthy ones after them.
func eachFleet(t *testing.T, size int, backends []backend, test func(*testing.T, *fleet)) {
	t.Helper()
	EachSim(t, func(t *testing.T, n *SimNet) {
		f := &fleet{SimNet: n, timeout: 500 * time.Millisecond, visits: make([]int, size)}
		f.body = func() io.Reader { return strings.NewReader("payload") }
		var ips []string
		index := map[string]int{}
		for i := range size {
			ips = append(ips, fleetIP(i))
			index[fleetIP(i)] = i
		}
		n.DNS.Set(SimHost("a"), ips...)
		n.Transport.Balance = true
		n.Transport.MaxIdleConnsPerHost = 1000
		start := time.Now()
		random := rand.New(rand.NewPCG(1, 2))
		serial := 0
		n.Respond = func(w http.ResponseWriter, r *http.Request) {
			i := index[n.IPOf(SimConnNumber(r))]
			f.mu.Lock()
			f.visits[i]++
			serial++
			v := &visit{w, r, serial, time.Since(start), random.Float64()}
			f.mu.Unlock()
			io.Copy(io.Discard, r.Body)
			if i < len(backends) {
				backends[i](v)
			} else {
				healthy(v)
			}
		}
		test(t, f)
	}, H1, H2C)
}

func (f *fleet) post() {
	ctx, cancel := context.WithTimeout(f.T.Context(), f.timeout)
	defer cancel()
	res, err := f.Transport.RoundTrip(Must(http.NewRequestWithContext(ctx, http.MethodPost, f.URL("a"), f.body())))
	if err == nil {
		_, err = io.Copy(io.Discard, res.Body)
		res.Body.Close()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sent++
	if err != nil || res.StatusCode >= 500 {
		f.failed++
	}
}

// run resets the counts, and waits for the requests that send starts.
func (f *fleet) run(send func(*sync.WaitGroup)) {
	f.mu.Lock()
	clear(f.visits)
	f.sent = 0
	f.failed = 0
	f.mu.Unlock()
	var requests sync.WaitGroup
	send(&requests)
	requests.Wait()
	f.Sleep(0)
	f.T.Logf("%d of %d failed; %d ejections; visits %v", f.failed, f.sent, f.Transport.Stats().Total.Ejections, f.visits[:min(len(f.visits), 8)])
}

// steady sends requests at a fixed rate, however long they take.
func (f *fleet) steady(perSecond int, d time.Duration) {
	f.run(func(requests *sync.WaitGroup) {
		gap := time.Second / time.Duration(perSecond)
		for range d / gap {
			requests.Go(f.post)
			time.Sleep(gap)
		}
	})
}

// busy has each caller send a request as soon as its last has ended.
func (f *fleet) busy(callers int, d time.Duration) {
	f.run(func(requests *sync.WaitGroup) {
		end := time.Now().Add(d)
		for range callers {
			requests.Go(func() {
				for time.Now().Before(end) {
					f.post()
				}
			})
		}
	})
}

func (f *fleet) wantAtMost(what string, got, limit int) {
	f.T.Helper()
	if got > limit {
		f.T.Errorf("%s: %d of %d, want at most %d", what, got, f.sent, limit)
	}
}

// wantEvenShares checks that no backend's share is off by more than the given percentage.
func (f *fleet) wantEvenShares(percent int) {
	f.T.Helper()
	even := f.sent / len(f.visits)
	for i, visits := range f.visits {
		if visits < even*(100-percent)/100 || visits > even*(100+percent)/100 {
			f.T.Errorf("backend %d got %d requests, want about %d", i, visits, even)
		}
	}
}

// standings returns the ejections and returns so far.
func (f *fleet) standings() (lines []string) {
	for _, e := range f.Seen() {
		if e.Kind == sluice.IPEjected || e.Kind == sluice.IPReturned {
			lines = append(lines, fmt.Sprint(e.RemoteAddr, " ", e.Kind, " ", e.Reason))
		}
	}
	return lines
}
