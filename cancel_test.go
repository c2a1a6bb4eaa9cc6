package sluice_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice"
)

// A canceller arranges for req to be given up at the call of the function that
// it returns or, if it works by time, after patience.
type canceller struct {
	arm   func(f *fixture, req *http.Request, patience time.Duration) (*http.Request, func())
	check func(*testing.T, error)
}

var errLostInterest = errors.New("lost interest")

func saysCanceled(t *testing.T, err error) { assertErrorText(t, err, "request canceled") }

// isExactly checks for want itself, under http.Client's wrapping.
func isExactly(want error) func(*testing.T, error) {
	return func(t *testing.T, err error) {
		if wrapped, ok := err.(*url.Error); ok {
			err = wrapped.Err
		}
		if err != want {
			t.Errorf("error = %#v, want %v itself", err, want)
		}
	}
}

var cancellers = map[string]canceller{
	"context": {func(_ *fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		ctx, cancel := context.WithCancel(req.Context())
		return req.WithContext(ctx), cancel
	}, isExactly(context.Canceled)},

	"cause": {func(_ *fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		ctx, cancel := context.WithCancelCause(req.Context())
		return req.WithContext(ctx), func() { cancel(errLostInterest) }
	}, isExactly(errLostInterest)},

	"deadline": {func(_ *fixture, req *http.Request, patience time.Duration) (*http.Request, func()) {
		ctx, cancel := context.WithTimeout(req.Context(), patience)
		return req.WithContext(ctx), func() { <-ctx.Done(); cancel() }
	}, isExactly(context.DeadlineExceeded)},

	"Request.Cancel": {func(_ *fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		cancel := make(chan struct{})
		//lint:ignore SA1019 the deprecated field is what is tested
		req.Cancel = cancel
		return req.WithContext(context.WithoutCancel(req.Context())), func() { close(cancel) }
	}, saysCanceled},

	"CancelRequest": {func(f *fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		req = req.WithContext(context.WithoutCancel(req.Context()))
		return req, func() { f.tr.CancelRequest(req) }
	}, saysCanceled},

	"Client.Timeout": {func(f *fixture, req *http.Request, patience time.Duration) (*http.Request, func()) {
		f.client = &http.Client{Transport: f.tr, Timeout: patience}
		return req.WithContext(context.WithoutCancel(req.Context())), func() {}
	}, func(t *testing.T, err error) {
		assertTimeout(t, err)
		assertErrorText(t, err, "Client.Timeout")
	}},
}

// stallByPath never finishes a request, except for the path "/".
func stallByPath(stop <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/":
			replyOK(w, r)
			return
		case "/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			writeNow(w, gzipOf(noise(1000))[:500])
		case "/body":
			http.NewResponseController(w).EnableFullDuplex()
			writeNow(w, "start")
		}
		<-stop
	}
}

// A phase is a place where a request can be stuck. prepare leads req there, and
// returns its body, if any. What it blocks ends with stop.
type phase struct {
	path    string
	pooled  bool // a connection can be opened beforehand
	prepare func(t *testing.T, f *fixture, req *http.Request, stop <-chan struct{}) io.Reader
}

func shortUpload(*testing.T, *fixture, *http.Request, <-chan struct{}) io.Reader {
	return spyOn("text")
}

func noUpload(*testing.T, *fixture, *http.Request, <-chan struct{}) io.Reader { return nil }

// blockedUpload's Read is not even ended by Close.
func blockedUpload(_ *testing.T, _ *fixture, _ *http.Request, stop <-chan struct{}) io.Reader {
	return readFunc(func([]byte) (int, error) {
		<-stop
		return 0, io.ErrClosedPipe
	})
}

// silentPeer makes f dial a server that never says a word.
func silentPeer(t *testing.T, f *fixture) {
	l := newMemListener()
	acceptEach(t, l, func(c net.Conn) { io.Copy(io.Discard, c) })
	f.tr.DialContext = l.DialContext
}

func viaSilentProxy(scheme string) phase {
	return phase{"/", false, func(t *testing.T, f *fixture, _ *http.Request, _ <-chan struct{}) io.Reader {
		silentPeer(t, f)
		f.tr.Proxy = http.ProxyURL(&url.URL{Scheme: scheme, Host: "proxy.test"})
		return spyOn("text")
	}}
}

var phases = map[string]phase{
	"dial": {"/", false, func(_ *testing.T, f *fixture, _ *http.Request, stop <-chan struct{}) io.Reader {
		f.tr.DialContext = func(context.Context, string, string) (net.Conn, error) {
			<-stop
			return nil, net.ErrClosed
		}
		return spyOn("text")
	}},
	"handshake": {"/", false, func(t *testing.T, f *fixture, _ *http.Request, _ <-chan struct{}) io.Reader {
		silentPeer(t, f)
		return spyOn("text")
	}},
	"HTTP proxy":  viaSilentProxy("http"),
	"SOCKS proxy": viaSilentProxy("socks5"),
	"queue": {"/", false, func(t *testing.T, f *fixture, _ *http.Request, _ <-chan struct{}) io.Reader {
		silentPeer(t, f)
		f.tr.MaxConnsPerHost = 1
		fetchInBackground(f.client, newRequest(t, "GET", f.url, nil))
		eventually(t, "the only place to be taken", func() bool { return f.tr.Stats().Total.Dials == 1 })
		return spyOn("text")
	}},
	"100-continue": {"/head", true, func(_ *testing.T, f *fixture, req *http.Request, _ <-chan struct{}) io.Reader {
		f.tr.ExpectContinueTimeout = time.Hour
		req.Header.Set("Expect", "100-continue")
		return spyOn("text")
	}},
	"upload read": {"/head", true, blockedUpload},
	"upload write": {"/head", true, func(*testing.T, *fixture, *http.Request, <-chan struct{}) io.Reader {
		return readFunc(func(p []byte) (int, error) { return len(p), nil })
	}},
	"head":          {"/head", true, shortUpload},
	"head of a GET": {"/head", true, noUpload},
	"body":          {"/body", true, noUpload},
	"gzip body":     {"/gzip", true, shortUpload},
	"duplex":        {"/body", true, blockedUpload},
}

// cancelIn gets a request stuck in p, gives it up after patience, and checks the outcome.
func cancelIn(t *testing.T, f *fixture, p phase, c canceller, patience time.Duration, busy bool, stop <-chan struct{}) {
	patient := f.client
	req := newRequest(t, "GET", f.url+p.path, nil)
	if upload := p.prepare(t, f, req, stop); upload != nil {
		body := &spyBody{Reader: upload}
		req.Method, req.Body = "POST", body
		defer body.assertClosedOnce(t)
	}
	run := func() {
		// Until it has begun there is nothing for CancelRequest to find.
		var cancel func()
		begun := sync.OnceFunc(func() { time.AfterFunc(patience, cancel) })
		req, cancel = c.arm(f, withTrace(req, &httptrace.ClientTrace{GetConn: func(string) { begun() }}), patience)
		c.check(t, await(t, fetchInBackground(f.client, req)))
	}
	if busy {
		// Started from another request's first hook, it follows that one within microseconds.
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		once := sync.OnceFunc(func() { run(); cancel() })
		fetch(patient, withTrace(newRequest(t, "GET", f.url, nil).WithContext(ctx), &httptrace.ClientTrace{GetConn: func(string) { once() }}))
	} else {
		run()
	}
	if p.pooled {
		assertEqual(t, "next response", get(t, patient, f.url), "ok")
	}
}

// In a bubble, time passes only once the request is stuck, so the phase is certain.
func TestCancelInEveryPhase(t *testing.T) {
	for phaseName, p := range phases {
		for name, c := range cancellers {
			t.Run(phaseName+"/"+name, func(t *testing.T) {
				eachModeInBubble(t, func(t *testing.T, m mode) {
					stop := make(chan struct{})
					defer settle()
					defer close(stop)
					cancelIn(t, newMemFixture(t, m, stallByPath(stop)), p, c, time.Second, false, stop)
				})
			})
		}
	}
}

// Only on the real clock does a busy transport poll its young requests instead
// of watching each, and only sockets take the raw path.
func TestCancelOnTheRealClock(t *testing.T) {
	for moodName, mood := range map[string]struct {
		busy     bool
		patience time.Duration
	}{"quiet": {false, 20 * time.Millisecond}, "busy, young": {true, 2 * time.Millisecond}, "busy, old": {true, 70 * time.Millisecond}} {
		for phaseName, p := range phases {
			var running sync.WaitGroup
			for name, c := range cancellers {
				running.Go(func() {
					t.Run(moodName+"/"+phaseName+"/"+name, func(t *testing.T) {
						eachMode(t, func(t *testing.T, m mode) {
							stop := make(chan struct{})
							defer close(stop)
							cancelIn(t, newFixture(t, m, stallByPath(stop)), p, c, mood.patience, mood.busy, stop)
						}, h1, h2)
					})
				})
			}
			running.Wait()
		}
	}
}

// Many functions return a response and cancel its context on the way out.
func TestBodyThatHasArrivedSurvivesACancel(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/gzip" {
				w.Header().Set("Content-Encoding", "gzip")
				io.WriteString(w, gzipOf("ok"))
				return
			}
			replyOK(w, r)
		})
		for _, path := range []string{"/", "/gzip"} {
			ctx, cancel := context.WithCancel(t.Context())
			res := send(t, f.client, newRequest(t, "GET", f.url+path, nil).WithContext(ctx))
			settle()
			cancel()
			settle()
			assertEqual(t, path, readBody(t, res), "ok")
		}
	})
}

func TestCancelDuringLookup(t *testing.T) {
	asked := make(chan struct{}, 1)
	tr := newTransport(t, h1)
	tr.Resolver = stuckResolver{asked}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := fetchInBackground(&http.Client{Transport: tr}, newRequest(t, "GET", "http://example.test", nil).WithContext(ctx))
	await(t, asked)
	cancel()
	isExactly(context.Canceled)(t, await(t, done))
}

type stuckResolver struct{ asked chan<- struct{} }

func (r stuckResolver) LookupNetIP(ctx context.Context, _, _ string) ([]netip.Addr, error) {
	r.asked <- struct{}{}
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestCancelBeforeTheStartSendsNothing(t *testing.T) {
	for _, name := range []string{"context", "cause", "deadline", "Request.Cancel"} {
		t.Run(name, func(t *testing.T) {
			eachModeInBubble(t, func(t *testing.T, m mode) {
				var served journal
				f := newMemFixture(t, m, func(_ http.ResponseWriter, r *http.Request) { served.add("%s", r.Method) })
				get(t, f.client, f.url)
				get(t, f.client, f.url)
				body := spyOn("text")
				req, cancel := cancellers[name].arm(f, newRequest(t, "POST", f.url, body), 0)
				cancel()
				cancellers[name].check(t, roundTripError(t, f.tr, req))
				settle()
				body.assertClosedOnce(t)
				assertEqual(t, "requests served", served.all(), []string{"GET", "GET"})
			})
		})
	}
}

func TestCancelTouchesNoOtherRequest(t *testing.T) {
	for name, c := range cancellers {
		t.Run(name, func(t *testing.T) {
			eachModeInBubble(t, func(t *testing.T, m mode) {
				f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					if r.URL.Path == "/slow" {
						time.Sleep(2 * time.Second)
					}
					replyOK(w, r)
				})
				defer time.Sleep(time.Minute) // the handlers must end inside the bubble
				patient := f.client

				// The first request is over when its cancel comes, and the second has its connection.
				req, cancel := c.arm(f, newRequest(t, "GET", f.url, nil), time.Second)
				over := send(t, f.client, req)
				defer over.Body.Close()
				must(io.ReadAll(over.Body))
				time.AfterFunc(time.Second, cancel)
				bystander := fetchInBackground(patient, newRequest(t, "POST", f.url+"/slow", nil))
				settle()

				req, cancel = c.arm(f, newRequest(t, "GET", f.url+"/slow", nil), time.Second)
				time.AfterFunc(time.Second, cancel)
				c.check(t, await(t, fetchInBackground(f.client, req)))
				if err := await(t, bystander); err != nil {
					t.Errorf("the other request: %v", err)
				}
			})
		})
	}
}

// The server hears of a cancel even if the caller neither reads nor closes the body.
func TestCancelFreesAnUnreadBody(t *testing.T) {
	for name, c := range cancellers {
		t.Run(name, func(t *testing.T) {
			eachModeInBubble(t, func(t *testing.T, m mode) {
				left := make(chan struct{})
				f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					replyThenStall(w, r)
					close(left)
				})
				req, cancel := c.arm(f, newRequest(t, "GET", f.url, nil), time.Second)
				res := send(t, f.client, req)
				defer res.Body.Close()
				cancel()
				await(t, left)
				settle()
				for range 2 {
					_, err := io.ReadAll(res.Body)
					c.check(t, err)
				}
			})
		})
	}
}

// Kubernetes and oauth2 look for this method on the transport that they wrap.
var _ interface{ CancelRequest(*http.Request) } = (*sluice.Transport)(nil)

// Middleware, such as a rate limiter, may use up the time before the transport is called.
func TestClientTimeoutIsNamedWhenItPassedBeforeTheStart(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyOK)
		client := &http.Client{Timeout: time.Second, Transport: tripFunc(func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return f.tr.RoundTrip(req)
		})}
		for range 50 { // the client's two timers fire in either order
			_, err := fetch(client, newRequest(t, "GET", f.url, nil))
			assertErrorText(t, err, "Client.Timeout")
		}
	}, h1)
}
