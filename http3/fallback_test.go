package http3_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"go.uber.org/goleak"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/http3"
	. "github.com/sluice/sluice/internal/testkit"
)

// longEnoughToBeQuiet is more than a connection may be quiet before it is checked.
const longEnoughToBeQuiet = 600 * time.Millisecond

func TestUDPBlockedFromTheStart(t *testing.T) {
	t.Parallel()
	s := newSite(t, siteConfig{options: http3.Options{Backoff: time.Hour}})
	s.relay.Block()
	s.wantProto(overTCP)
	s.wantProto(overTCP)
	if s.totals().Dialing != 1 {
		t.Error("the requests outlasted the QUIC dial")
	}
	s.discover()
	s.relay.Unblock()
	s.discover()
	if got := s.totals(); got.Dials != 2 || got.DialFailures != 1 || got.Retries != 0 {
		t.Errorf("got %+v", got)
	}
}

func TestUDPGoesSilent(t *testing.T) {
	t.Parallel()
	s := newSite(t, siteConfig{handler: echo, options: http3.Options{Backoff: 100 * time.Millisecond}})
	s.upgrade()
	s.relay.Block()
	if proto, got := s.fetch(http.MethodGet, "/get", strings.NewReader("body")); proto != overTCP || got != "body" {
		t.Errorf("got %q over %s", got, proto)
	}
	if got := s.totals(); got.Closes["unresponsive"] != 1 || got.Retries != 1 {
		t.Errorf("got %+v", got)
	}
	s.relay.Unblock()
	s.awaitQUIC()
}

func TestSilenceWhileWaitingForAnAnswer(t *testing.T) {
	t.Parallel()
	var s *site
	s = newSite(t, siteConfig{handler: func(_ http.ResponseWriter, r *http.Request) {
		if r.Proto == overQUIC {
			time.Sleep(longEnoughToBeQuiet) // so the request has been acknowledged
			s.relay.Block()
		}
	}})
	s.upgrade()
	if proto, _ := s.fetch(http.MethodGet, "/slow", nil); proto != overTCP {
		t.Errorf("got %s", proto)
	}
}

func TestPOSTIsKeptOffADeadPath(t *testing.T) {
	t.Parallel()
	s := newSite(t, siteConfig{handler: echo})
	s.upgrade()
	time.Sleep(longEnoughToBeQuiet)
	if proto, _ := s.fetch(http.MethodPost, "/", nil); proto != overQUIC {
		t.Errorf("a live path: got %s", proto)
	}
	time.Sleep(longEnoughToBeQuiet)
	s.relay.DropIf(func(toServer bool) bool { return !toServer }) // a POST would arrive
	proto, got := s.fetch(http.MethodPost, "/post", struct{ io.Reader }{strings.NewReader("once")})
	if proto != overTCP || got != "once" || s.ran("/post") != 1 {
		t.Errorf("got %q over %s after %d runs", got, proto, s.ran("/post"))
	}
}

func TestPOSTThatMayHaveArrivedOutlastsSilence(t *testing.T) {
	t.Parallel()
	var s *site
	s = newSite(t, siteConfig{handler: func(w http.ResponseWriter, r *http.Request) {
		s.relay.Block()
		echo(w, r)
	}})
	s.upgrade()
	done := FetchInBackground(s.Client, NewRequest(t, http.MethodPost, s.URL+"/post", strings.NewReader("once")))
	Eventually(t, "the silence to be noticed", func() bool { return s.totals().Other[overQUIC].Draining == 1 })
	s.wantProto(overTCP)
	s.relay.Unblock()
	if err := Await(t, done); err != nil || s.ran("/post") != 1 {
		t.Errorf("got %v after %d runs", err, s.ran("/post"))
	}
}

func TestSlowServerOutlastsItsIdleTimeout(t *testing.T) {
	t.Parallel()
	const idle = 2 * time.Second // shorter than the gaps in quic-go's own keep-alive
	s := newSite(t, siteConfig{quic: &quic.Config{MaxIdleTimeout: idle}, handler: func(http.ResponseWriter, *http.Request) { time.Sleep(2 * idle) }})
	s.upgrade()
	if proto, _ := s.fetch(http.MethodPost, "/slow", nil); proto != overQUIC || len(s.totals().Closes) != 0 {
		t.Errorf("got %s and %+v", proto, s.totals())
	}
}

func TestWholeResponseOutlastsItsConnection(t *testing.T) {
	t.Parallel()
	want := strings.Repeat("x", 100_000)
	s := newSite(t, siteConfig{handler: func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, want) }})
	s.upgrade()
	res := Send(t, s.Client, NewRequest(t, http.MethodGet, s.URL+"/large", nil))
	time.Sleep(2 * longEnoughToBeQuiet)
	s.quic.Close()
	Eventually(t, "the close to be noticed", func() bool { return s.totals().Other[overQUIC].Draining == 1 })
	if got := ReadBody(t, res); got != want {
		t.Errorf("got %d bytes", len(got))
	}
}

func TestGracefulStopLosesNothing(t *testing.T) {
	finish := make(chan struct{})
	s := newSite(t, siteConfig{handler: func(http.ResponseWriter, *http.Request) { <-finish }})
	s.upgrade()
	done := FetchInBackground(s.Client, NewRequest(t, http.MethodPost, s.URL+"/post", nil))
	Eventually(t, "the request", func() bool { return s.ran("/post") == 1 })
	var stopping sync.WaitGroup
	stopping.Go(func() { s.quic.Shutdown(t.Context()) })
	Eventually(t, "GOAWAY", func() bool { return s.totals().Other[overQUIC].Draining == 1 })
	s.wantProto(overTCP)
	close(finish)
	if err := Await(t, done); err != nil || s.ran("/post") != 1 {
		t.Errorf("got %v after %d runs", err, s.ran("/post"))
	}
	stopping.Wait()
}

func TestRequestsBeyondTheCreditUseTCP(t *testing.T) {
	s := newSite(t, siteConfig{quic: &quic.Config{MaxIncomingStreams: 3}, handler: func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}})
	s.upgrade()
	protos := map[string]int{}
	var held []*http.Response
	for range 10 {
		res := Send(t, s.Client, NewRequest(t, http.MethodPost, s.URL+"/hold", strings.NewReader("x")))
		protos[res.Proto]++
		held = append(held, res)
	}
	if protos[overQUIC] < 2 || protos[overQUIC] > 3 || s.ran("/hold") != 10 {
		t.Errorf("got %v after %d runs", protos, s.ran("/hold"))
	}
	for _, res := range held {
		res.Body.Close()
	}
	s.awaitQUIC()
}

func TestMaxRequestsPerHostSpansBothProtocols(t *testing.T) {
	s := newSite(t, siteConfig{handler: func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}})
	s.Transport.MaxRequestsPerHost = 1
	held := Send(t, s.Client, NewRequest(t, http.MethodGet, s.URL+"/hold", nil))
	Eventually(t, "HTTP/3", func() bool { return s.totals().Other[overQUIC].Idle == 1 })
	done := FetchInBackground(s.Client, NewRequest(t, http.MethodGet, s.URL, nil))
	Eventually(t, "the request to queue", func() bool { return s.totals().Waiting == 1 })
	held.Body.Close()
	if err := Await(t, done); err != nil {
		t.Fatal(err)
	}
	s.Transport.RetireConnections()
	if got := s.totals().Closes["retired"]; got != 2 {
		t.Errorf("%d connections were retired, want 2", got)
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	for name, end := range map[string]func(*sluice.Transport) error{
		"Close":    (*sluice.Transport).Close,
		"Shutdown": func(tr *sluice.Transport) error { return tr.Shutdown(context.Background()) },
	} {
		for _, blocked := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				before := goleak.IgnoreCurrent()
				t.Cleanup(func() { goleak.VerifyNone(t, before) })
				s := newSite(t, siteConfig{})
				if blocked {
					s.relay.Block()
					s.wantProto(overTCP)
				} else {
					s.upgrade()
				}
				if err := end(s.Transport); err != nil {
					t.Fatal(err)
				}
				if _, err := s.Client.Get(s.URL); !errors.Is(err, sluice.ErrClosed) {
					t.Errorf("got %v", err)
				}
			})
		}
	}
}
