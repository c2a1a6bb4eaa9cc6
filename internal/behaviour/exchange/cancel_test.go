package exchange_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// A canceller arranges for req to be given up at the call of the function that
// it returns or, if it works by time, after patience.
type canceller struct {
	arm   func(f *Fixture, req *http.Request, patience time.Duration) (*http.Request, func())
	check func(*testing.T, error)
}

var errLostInterest = errors.New("lost interest")

func saysCanceled(t *testing.T, err error) { AssertErrorText(t, err, "request canceled") }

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
	"context": {func(_ *Fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		ctx, cancel := context.WithCancel(req.Context())
		return req.WithContext(ctx), cancel
	}, isExactly(context.Canceled)},

	"cause": {func(_ *Fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		ctx, cancel := context.WithCancelCause(req.Context())
		return req.WithContext(ctx), func() { cancel(errLostInterest) }
	}, isExactly(errLostInterest)},

	"deadline": {func(_ *Fixture, req *http.Request, patience time.Duration) (*http.Request, func()) {
		ctx, cancel := context.WithTimeout(req.Context(), patience)
		return req.WithContext(ctx), func() { <-ctx.Done(); cancel() }
	}, isExactly(context.DeadlineExceeded)},

	"Request.Cancel": {func(_ *Fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		cancel := make(chan struct{})
		//lint:ignore SA1019 the deprecated field is what is tested
		req.Cancel = cancel
		return req.WithContext(context.WithoutCancel(req.Context())), func() { close(cancel) }
	}, saysCanceled},

	"CancelRequest": {func(f *Fixture, req *http.Request, _ time.Duration) (*http.Request, func()) {
		req = req.WithContext(context.WithoutCancel(req.Context()))
		f.Client = &http.Client{Transport: f.Transport} // Standard has no part in this method
		return req, func() { f.Transport.CancelRequest(req) }
	}, saysCanceled},

	"Client.Timeout": {func(f *Fixture, req *http.Request, patience time.Duration) (*http.Request, func()) {
		f.Client = &http.Client{Transport: Via(f.Transport), Timeout: patience}
		return req.WithContext(context.WithoutCancel(req.Context())), func() {}
	}, func(t *testing.T, err error) {
		AssertTimeout(t, err)
		AssertErrorText(t, err, "Client.Timeout")
	}},
}

// A phase is a place where a request can be stuck. prepare leads req there, and
// returns its body, if any. What it blocks ends with stop.
type phase struct {
	path    string
	pooled  bool // a connection can be opened beforehand
	prepare func(t *testing.T, f *Fixture, req *http.Request, stop <-chan struct{}) io.Reader
}

func shortUpload(*testing.T, *Fixture, *http.Request, <-chan struct{}) io.Reader {
	return SpyOn("text")
}

func noUpload(*testing.T, *Fixture, *http.Request, <-chan struct{}) io.Reader { return nil }

// blockedUpload's Read is not even ended by Close.
func blockedUpload(_ *testing.T, _ *Fixture, _ *http.Request, stop <-chan struct{}) io.Reader {
	return ReadFunc(func([]byte) (int, error) {
		<-stop
		return 0, io.ErrClosedPipe
	})
}

// silentPeer makes f dial a server that never says a word.
func silentPeer(t *testing.T, f *Fixture) {
	l := NewMemListener()
	AcceptEach(t, l, func(c net.Conn) { io.Copy(io.Discard, c) })
	f.Transport.DialContext = l.DialContext
}

func viaSilentProxy(scheme string) phase {
	return phase{"/", false, func(t *testing.T, f *Fixture, _ *http.Request, _ <-chan struct{}) io.Reader {
		silentPeer(t, f)
		f.Transport.Proxy = http.ProxyURL(&url.URL{Scheme: scheme, Host: "proxy.test"})
		return SpyOn("text")
	}}
}

var phases = map[string]phase{
	"dial": {"/", false, func(_ *testing.T, f *Fixture, _ *http.Request, stop <-chan struct{}) io.Reader {
		f.Transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			<-stop
			return nil, net.ErrClosed
		}
		return SpyOn("text")
	}},
	"handshake": {"/", false, func(t *testing.T, f *Fixture, _ *http.Request, _ <-chan struct{}) io.Reader {
		silentPeer(t, f)
		return SpyOn("text")
	}},
	"HTTP proxy":  viaSilentProxy("http"),
	"SOCKS proxy": viaSilentProxy("socks5"),
	"queue": {"/", false, func(t *testing.T, f *Fixture, _ *http.Request, _ <-chan struct{}) io.Reader {
		silentPeer(t, f)
		f.Transport.MaxConnsPerHost = 1
		FetchInBackground(f.Client, NewRequest(t, "GET", f.URL, nil))
		Eventually(t, "the only place to be taken", func() bool { return f.Transport.Stats().Total.Dials == 1 })
		return SpyOn("text")
	}},
	"100-continue": {"/head", true, func(_ *testing.T, f *Fixture, req *http.Request, _ <-chan struct{}) io.Reader {
		f.Transport.ExpectContinueTimeout = time.Hour
		req.Header.Set("Expect", "100-continue")
		return SpyOn("text")
	}},
	"upload read": {"/head", true, blockedUpload},
	"upload write": {"/head", true, func(*testing.T, *Fixture, *http.Request, <-chan struct{}) io.Reader {
		return ReadFunc(func(p []byte) (int, error) { return len(p), nil })
	}},
	"head":          {"/head", true, shortUpload},
	"head of a GET": {"/head", true, noUpload},
	"body":          {"/body", true, noUpload},
	"gzip body":     {"/gzip", true, shortUpload},
	"duplex":        {"/body", true, blockedUpload},
}

// cancelIn gets a request stuck in p, gives it up after patience, and checks the outcome.
func cancelIn(t *testing.T, f *Fixture, p phase, c canceller, patience time.Duration, busy bool, stop <-chan struct{}) {
	patient := f.Client
	req := NewRequest(t, "GET", f.URL+p.path, nil)
	if upload := p.prepare(t, f, req, stop); upload != nil {
		body := &SpyBody{Reader: upload}
		req.Method, req.Body = "POST", body
		defer body.AssertClosedOnce(t)
	}
	run := func() {
		// Until it has begun there is nothing for CancelRequest to find.
		var cancel func()
		begun := sync.OnceFunc(func() { time.AfterFunc(patience, cancel) })
		req, cancel = c.arm(f, WithTrace(req, &httptrace.ClientTrace{GetConn: func(string) { begun() }}), patience)
		c.check(t, Await(t, FetchInBackground(f.Client, req)))
	}
	if busy {
		// Started from another request's first hook, it follows that one within microseconds.
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		once := sync.OnceFunc(func() { run(); cancel() })
		Fetch(patient, WithTrace(NewRequest(t, "GET", f.URL, nil).WithContext(ctx), &httptrace.ClientTrace{GetConn: func(string) { once() }}))
	} else {
		run()
	}
	if p.pooled {
		AssertEqual(t, "next response", Get(t, patient, f.URL), "ok")
	}
}

// In a bubble, time passes only once the request is stuck, so the phase is certain.
func TestCancelInEveryPhase(t *testing.T) {
	for phaseName, p := range phases {
		for name, c := range cancellers {
			t.Run(phaseName+"/"+name, func(t *testing.T) {
				EachModeInBubble(t, func(t *testing.T, m Mode) {
					stop := make(chan struct{})
					defer Settle()
					defer close(stop)
					cancelIn(t, NewMemFixture(t, m, StallByPath(stop)), p, c, time.Second, false, stop)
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
						EachMode(t, func(t *testing.T, m Mode) {
							stop := make(chan struct{})
							defer close(stop)
							cancelIn(t, NewFixture(t, m, StallByPath(stop)), p, c, mood.patience, mood.busy, stop)
						}, H1, H2)
					})
				})
			}
			running.Wait()
		}
	}
}

// Many functions return a response and cancel its context on the way out.
func TestBodyThatHasArrivedSurvivesACancel(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/gzip" {
				w.Header().Set("Content-Encoding", "gzip")
				io.WriteString(w, GzipOf("ok"))
				return
			}
			ReplyOK(w, r)
		})
		for _, path := range []string{"/", "/gzip"} {
			ctx, cancel := context.WithCancel(t.Context())
			res := Send(t, f.Client, NewRequest(t, "GET", f.URL+path, nil).WithContext(ctx))
			Settle()
			cancel()
			Settle()
			AssertEqual(t, path, ReadBody(t, res), "ok")
		}
	})
}

func TestCancelDuringLookup(t *testing.T) {
	asked := make(chan struct{}, 1)
	tr := NewTransport(t, H1)
	tr.Resolver = StuckResolver{Asked: asked}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := FetchInBackground(&http.Client{Transport: tr}, NewRequest(t, "GET", "http://example.test", nil).WithContext(ctx))
	Await(t, asked)
	cancel()
	isExactly(context.Canceled)(t, Await(t, done))
}

func TestCancelBeforeTheStartSendsNothing(t *testing.T) {
	for _, name := range []string{"context", "cause", "deadline", "Request.Cancel"} {
		t.Run(name, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				var served Journal
				f := NewMemFixture(t, m, func(_ http.ResponseWriter, r *http.Request) { served.Add("%s", r.Method) })
				Get(t, f.Client, f.URL)
				Get(t, f.Client, f.URL)
				body := SpyOn("text")
				req, cancel := cancellers[name].arm(f, NewRequest(t, "POST", f.URL, body), 0)
				cancel()
				cancellers[name].check(t, RoundTripError(t, f.Transport, req))
				Settle()
				body.AssertClosedOnce(t)
				AssertEqual(t, "requests served", served.All(), []string{"GET", "GET"})
			})
		})
	}
}

func TestCancelTouchesNoOtherRequest(t *testing.T) {
	for name, c := range cancellers {
		t.Run(name, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					if r.URL.Path == "/slow" {
						time.Sleep(2 * time.Second)
					}
					ReplyOK(w, r)
				})
				defer time.Sleep(time.Minute) // the handlers must end inside the bubble
				patient := f.Client

				// The first request is over when its cancel comes, and the second has its connection.
				req, cancel := c.arm(f, NewRequest(t, "GET", f.URL, nil), time.Second)
				over := Send(t, f.Client, req)
				defer over.Body.Close()
				Must(io.ReadAll(over.Body))
				time.AfterFunc(time.Second, cancel)
				bystander := FetchInBackground(patient, NewRequest(t, "POST", f.URL+"/slow", nil))
				Settle()

				req, cancel = c.arm(f, NewRequest(t, "GET", f.URL+"/slow", nil), time.Second)
				time.AfterFunc(time.Second, cancel)
				c.check(t, Await(t, FetchInBackground(f.Client, req)))
				if err := Await(t, bystander); err != nil {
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
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				left := make(chan struct{})
				f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					ReplyThenStall(w, r)
					close(left)
				})
				req, cancel := c.arm(f, NewRequest(t, "GET", f.URL, nil), time.Second)
				res := Send(t, f.Client, req)
				defer res.Body.Close()
				cancel()
				Await(t, left)
				Settle()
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
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyOK)
		client := &http.Client{Timeout: time.Second, Transport: TripFunc(func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return f.Transport.RoundTrip(req)
		})}
		for range 50 { // the client's two timers fire in either order
			_, err := Fetch(client, NewRequest(t, "GET", f.URL, nil))
			AssertErrorText(t, err, "Client.Timeout")
		}
	}, H1)
}

// A lingeringConn's Close unblocks its reads at once, but returns late.
type lingeringConn struct{ net.Conn }

func (c lingeringConn) Close() error {
	defer time.Sleep(10 * time.Millisecond)
	return c.Conn.Close()
}

// The caller's next request must find the pool knowing how this one ended.
func TestPoolHasTheConnectionBackWhenACancelIsReported(t *testing.T) {
	for name, script := range map[string]PeerScript{
		"by RoundTrip": {TakeHead, AwaitClose},
		"by Read":      {TakeHead, Say(WireChunked), AwaitClose},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H1Bubble, script)
				p.WrapConns(func(c net.Conn) net.Conn { return lingeringConn{c} })
				req, cancel := p.Cancellable(http.MethodGet, "/", nil)
				time.AfterFunc(time.Second, cancel)
				AssertErrorIs(t, p.Do(req).Err, context.Canceled)
				AssertEqual(t, "streams", p.Transport.Stats().Total.Streams, 0)
				time.Sleep(time.Second)
			})
		})
	}
}
