package sluice_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	"golang.org/x/net/http2"
)

// A resendRule says which requests are sent again after a fault.
type resendRule int

const (
	resendNone resendRule = iota
	resendReplayable
	resendAll
)

// A resendCase is a fault that meets a request once the peer has read all of it.
type resendCase struct {
	name  string
	media []medium
	fresh bool // the request is its connection's first
	fault peerScript
	rule  resendRule
	want  wantReply // for a request that is not sent again
}

var anyFailure = wantReply{Error: "."}

func resendCases() []resendCase {
	const graceful = http2.ErrCodeNo
	goAwayClosed := wantReply{Error: "http2: server sent GOAWAY and closed the connection"}
	cases := []resendCase{
		{name: "closed", media: allMedia, fault: peerScript{hangUp}, rule: resendReplayable, want: anyFailure},
		{name: "cut off", media: allMedia, fault: peerScript{cutOff}, rule: resendReplayable, want: anyFailure},
		{name: "reset", media: allMedia, fault: peerScript{resetSocket}, rule: resendReplayable, want: anyFailure},
		{name: "new connection closed", media: allMedia, fresh: true, fault: peerScript{hangUp}, want: anyFailure},
		{name: "new connection reset", media: allMedia, fresh: true, fault: peerScript{resetSocket}, want: anyFailure},
		{name: "503", media: allMedia, fault: peerScript{answerWith(503, "")}, want: wantReply{Status: 503}},
		{name: "421 with no coalescing", media: allMedia, fault: peerScript{answerWith(421, "")}, want: wantReply{Status: 421}},
		{name: "408 that leaves the connection open", media: allMedia, fault: peerScript{answerWith(408, "")}, want: wantReply{Status: 408}},

		{name: "408 and close", media: h1Media, fault: peerScript{say(wireTimeout), hangUp}, rule: resendReplayable, want: wantReply{Status: 408}},
		{name: "408 and an unannounced close", media: []medium{h1Bubble}, fault: peerScript{answerWith(408, ""), hangUp}, rule: resendReplayable, want: wantReply{Status: 408}},
		{name: "408 with a body and an unannounced close", media: []medium{h1Bubble}, fault: peerScript{answerWith(408, "late"), hangUp}, rule: resendReplayable, want: wantReply{Status: 408, Body: "late"}},
		{name: "408 on a new connection", media: h1Media, fresh: true, fault: peerScript{say(wireTimeout), hangUp}, want: wantReply{Status: 408}},
		{name: "closed after one byte", media: h1Media, fault: peerScript{say("H"), hangUp}, want: anyFailure},
		{name: "closed after a 100", media: h1Media, fault: peerScript{say("HTTP/1.1 100 Continue\r\n\r\n"), hangUp}, want: anyFailure},
		{name: "closed in the body", media: h1Media, fault: peerScript{say(wireOK[:len(wireOK)-1]), hangUp}, want: wantReply{Error: cutShort}},
		{name: "garbage", media: h1Media, fault: peerScript{say("garbage\r\n\r\n")}, want: wantReply{Error: "malformed HTTP response"}},

		{name: "refused", media: h2Media, fault: peerScript{sendReset(http2.ErrCodeRefusedStream)}, rule: resendAll},
		{name: "refused on a new connection", media: h2Media, fresh: true, fault: peerScript{sendReset(http2.ErrCodeRefusedStream)}, rule: resendAll},
		{name: "refused after the head", media: h2Media, fault: peerScript{sendOK(), sendReset(http2.ErrCodeRefusedStream)}, want: anyFailure},
		{name: "refused after a 103", media: h2Media, fault: peerScript{sendHead(":status", "103"), sendReset(http2.ErrCodeRefusedStream)}, want: anyFailure},
		{name: "above GOAWAY", media: h2Media, fault: peerScript{goAwayBefore(graceful), awaitClose}, rule: resendAll},
		{name: "above GOAWAY on a new connection", media: h2Media, fresh: true, fault: peerScript{goAwayBefore(graceful), awaitClose}, rule: resendAll},
		{name: "above GOAWAY with an error", media: h2Media, fault: peerScript{goAwayBefore(http2.ErrCodeEnhanceYourCalm), hangUp}, rule: resendAll},
		{name: "above a second GOAWAY", media: h2Media, fault: peerScript{announceGoAway, pingPong, goAwayBefore(graceful), hangUp}, rule: resendAll},
		{name: "above GOAWAY after the head", media: h2Media, fault: peerScript{sendOK(), goAwayBefore(graceful), hangUp}, want: anyFailure},
		{name: "within GOAWAY", media: h2Media, fault: peerScript{goAwayAfter(graceful), hangUp}, rule: resendReplayable, want: goAwayClosed},
		{name: "within an announced GOAWAY", media: h2Media, fault: peerScript{announceGoAway, hangUp}, rule: resendReplayable, want: goAwayClosed},
		{name: "closed after the head", media: h2Media, fault: peerScript{sendOK(), hangUp}, want: anyFailure},
		{name: "closed after a 103", media: h2Media, fault: peerScript{sendHead(":status", "103"), hangUp}, want: anyFailure},
		{name: "no status", media: h2Media, fault: peerScript{sendLast("a", "b")}, want: anyFailure},
	}
	for code := http2.ErrCodeNo; code <= http2.ErrCodeHTTP11Required+1; code++ {
		if code != http2.ErrCodeRefusedStream {
			cases = append(cases, resendCase{
				name: "reset with " + code.String(), media: []medium{h2Bubble}, fault: peerScript{sendReset(code)},
				want: wantReply{Error: "^stream error: .*; " + code.String() + "; received from peer$"},
			})
		}
	}
	return cases
}

// A resendSubject is a kind of request.
type resendSubject struct {
	method, key string
	body        string
	noGetBody   bool
	replayable  bool
}

func (s resendSubject) String() string {
	name := fmt.Sprintf("%s %s with %d bytes", s.method, s.key, len(s.body))
	if s.noGetBody {
		name += " and no GetBody"
	}
	return name
}

// run meets s with c's fault, and checks what the caller got and how often the
// peer saw the request.
func (c resendCase) run(t *testing.T, m medium, s resendSubject, resent bool) {
	script := slices.Concat(peerScript{takeRequest}, c.fault)
	if !c.fresh {
		script = slices.Insert(script, 0, serveOne)
	}
	p := startPeer(t, m, script)
	if !c.fresh {
		p.wantHonest("/warm")
	}
	var body io.Reader
	if s.body != "" {
		body = strings.NewReader(s.body)
	}
	if s.noGetBody {
		body = streamed(body)
	}
	req := p.request(s.method, "/subject", body)
	if s.key != "" {
		req.Header.Set(s.key, "1")
	}
	got := p.do(req)

	want, arrivals := c.want, 1
	if resent {
		want, arrivals = wantReply{Body: "/subject" + s.body}, 2
		if s.method == http.MethodHead {
			want.Body = ""
		}
	}
	want.check(t, got)
	if c.rule != resendAll && sluice.Unsent(got.err) {
		t.Errorf("Unsent(%v) is true of a request that the server read", got.err)
	}
	p.wantHonest("/after")
	if n := len(p.connsThatSaw("/subject")); n != arrivals {
		t.Errorf("the request arrived %d times, want %d", n, arrivals)
	}
}

func TestResendTable(t *testing.T) {
	subjects := []resendSubject{{method: "GET", replayable: true}, {method: "POST", body: "payload"}}
	for _, c := range resendCases() {
		for _, s := range subjects {
			t.Run(c.name+"/"+s.method, func(t *testing.T) {
				eachMedium(t, c.media, func(t *testing.T, m medium) {
					c.run(t, m, s, c.rule == resendAll || c.rule == resendReplayable && s.replayable)
				})
			})
		}
	}
}

func TestWhichRequestsAreReplayable(t *testing.T) {
	large := strings.Repeat("0123456789", 30_000)
	lost := resendCase{fault: peerScript{hangUp}, want: anyFailure}
	for _, s := range []resendSubject{
		{method: "HEAD", replayable: true},
		{method: "OPTIONS", replayable: true},
		{method: "TRACE", replayable: true},
		{method: "GET", body: "payload", replayable: true},
		{method: "POST", key: "Idempotency-Key", body: "payload", replayable: true},
		{method: "POST", key: "X-Idempotency-Key", body: large, replayable: true},
		{method: "POST", key: "Idempotency-Key", body: "payload", noGetBody: true},
		{method: "GET", body: "payload", noGetBody: true},
		{method: "POST"},
		{method: "POST", body: large},
		{method: "PUT", body: "payload"},
		{method: "PATCH", body: "payload"},
		{method: "DELETE"},
		{method: "get"},
	} {
		t.Run(s.String(), func(t *testing.T) {
			eachMedium(t, allMedia, func(t *testing.T, m medium) { lost.run(t, m, s, s.replayable) })
		})
	}
}

func TestRefusedRequestNeedsItsBodyAgain(t *testing.T) {
	large := strings.Repeat("0123456789", 30_000)
	refused := resendCase{fault: peerScript{sendReset(http2.ErrCodeRefusedStream)}, rule: resendAll, want: wantReply{Error: "REFUSED_STREAM"}}
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		refused.run(t, m, resendSubject{method: "POST", body: large}, true)
		refused.run(t, m, resendSubject{method: "POST", body: large, noGetBody: true}, false)
	})
}

func TestRefusalBeforeTheBodyIsReadNeedsNoGetBody(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeHead, sendReset(http2.ErrCodeRefusedStream), takeHead, sendHead(":status", "100"), takeBody, answerHonestly})
		p.tr.ExpectContinueTimeout = time.Hour
		req := p.request(http.MethodPost, "/", streamed(strings.NewReader("payload")))
		req.Header.Set("Expect", "100-continue")
		wantReply{Body: "/payload"}.check(t, p.do(req))
	})
}

// GetBody may rewind the very reader that the last attempt was sending.
func TestRetryWaitsForTheOldUpload(t *testing.T) {
	payload := strings.Repeat("0123456789", 100_000)
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeHead, awaitUpload(1), sendReset(http2.ErrCodeRefusedStream)})
		source := strings.NewReader(payload)
		req := p.request(http.MethodPost, "/", streamed(source))
		req.GetBody = func() (io.ReadCloser, error) {
			source.Reset(payload)
			return io.NopCloser(streamed(source)), nil
		}
		wantReply{Body: "/" + payload}.check(t, p.do(req))
	})
}

func TestTimeoutIsNotRetried(t *testing.T) {
	eachMedium(t, bubbles, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{serveOne, takeRequest})
		p.tr.ResponseHeaderTimeout = time.Second
		p.wantHonest("/warm")
		got := await(t, p.startGet("/subject"))
		wantReply{Error: "timeout awaiting response headers"}.check(t, got)
		if sluice.Unsent(got.err) {
			t.Error("Unsent is true of a request that timed out")
		}
		p.wantArrivals("/subject", 0)
	})
}

// A faultyConn breaks at its next write, with nothing written, once broken is set.
type faultyConn struct {
	net.Conn
	broken *atomic.Bool
}

func (c faultyConn) Write(p []byte) (int, error) {
	if c.broken.CompareAndSwap(true, false) {
		c.Close()
		return 0, &net.OpError{Op: "write", Net: "tcp", Err: syscall.EPIPE}
	}
	return c.Conn.Write(p)
}

func TestTimeoutJustAfterA408IsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pause := func(*peerConn) { time.Sleep(995 * time.Millisecond) }
		p := startPeer(t, h1Bubble, peerScript{serveOne, takeRequest, pause, answerWith(408, "")})
		p.tr.ResponseHeaderTimeout = time.Second
		p.wantHonest("/warm")
		wantReply{Error: "timeout awaiting response headers"}.check(t, p.do(p.request(http.MethodGet, "/", nil)))
		p.wantArrivals("/", 0)
	})
}

func TestRequestOfWhichNoByteWasWrittenIsRetried(t *testing.T) {
	eachMedium(t, []medium{{h1, wrappedSocket}, {https1, wrappedSocket}, h1Bubble, h2Bubble}, func(t *testing.T, m medium) {
		p := startPeer(t, m)
		var broken atomic.Bool
		p.wrapConns(func(c net.Conn) net.Conn { return faultyConn{c, &broken} })
		p.wantHonest("/warm")
		if m.carrier == bubblePipe {
			synctest.Wait()
		}
		broken.Store(true)
		wantReply{Body: "/subjectpayload"}.check(t, p.do(p.request(http.MethodPost, "/subject", strings.NewReader("payload"))))
		p.wantArrivals("/subject", 1)
	})
}

// twoIPs resolves every host to the same two addresses.
type twoIPs struct{}

func (twoIPs) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3")}, nil
}

func TestLostNewConnectionWhenTheHostHasAnotherIP(t *testing.T) {
	for name, tc := range map[string]struct {
		method     string
		writeFails bool
		want       wantReply
		arrivals   []int
	}{
		"GET":                    {"GET", false, wantReply{Body: "/"}, []int{0, 1}},
		"POST":                   {"POST", false, anyFailure, []int{0}},
		"POST with nothing sent": {"POST", true, wantReply{Body: "/"}, []int{1}},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, bubbles, func(t *testing.T, m medium) {
				p := startPeer(t, m, peerScript{takeRequest, hangUp})
				p.tr.Resolver = twoIPs{}
				var broken atomic.Bool
				broken.Store(tc.writeFails)
				p.wrapConns(func(c net.Conn) net.Conn { return faultyConn{c, &broken} })
				tc.want.check(t, p.do(p.request(tc.method, "/", nil)))
				p.wantArrivals("/", tc.arrivals...)
			})
		})
	}
}

// fillPool leaves n idle HTTP/1 connections, whose scripts must start with driven.
func fillPool(p *peer, n int) []*peerConn {
	conns := make([]*peerConn, n)
	replies := make([]<-chan peerReply, n)
	for i := range conns {
		replies[i] = p.startGet("/warm")
		conns[i] = p.accept()
		conns[i].play(takeRequest)
	}
	for _, c := range conns {
		c.play(answerHonestly)
	}
	for _, reply := range replies {
		wantReply{Body: "/warm"}.check(p.t, await(p.t, reply))
	}
	return conns
}

func TestPoolFullOfStaleConnections(t *testing.T) {
	const n = 30 // well over the retry budget
	scripts := slices.Repeat([]peerScript{driven}, n)
	t.Run("closed", func(t *testing.T) {
		eachMedium(t, []medium{{h1, bareSocket}, {https1, bareSocket}, h1Bubble}, func(t *testing.T, m medium) {
			p := startPeer(t, m, scripts...)
			conns := fillPool(p, n)
			for _, c := range conns {
				c.play(closeSocket)
			}
			conns[0].settle()
			wantReply{Body: "/subjectpayload"}.check(t, p.do(p.request(http.MethodPost, "/subject", streamed(strings.NewReader("payload")))))
			p.wantArrivals("/subject", n)
		})
	})
	// After a restart behind a NAT, each connection looks alive until it is used.
	t.Run("forgotten", func(t *testing.T) {
		eachMedium(t, h1Media, func(t *testing.T, m medium) {
			p := startPeer(t, m, scripts...)
			for _, c := range fillPool(p, n) {
				c.release(takeHead, resetSocket)
			}
			p.wantHonest("/subject")
		})
	})
}

func TestConnectionThatKeepsRefusingIsLeft(t *testing.T) {
	refuse := sendReset(http2.ErrCodeRefusedStream)
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{serveOne, takeRequest, refuse, takeRequest, refuse})
		p.wantHonest("/warm")
		wantReply{Body: "/subject"}.check(t, p.do(p.request(http.MethodPost, "/subject", nil)))
		p.wantArrivals("/subject", 0, 0, 1)
	})
}

func TestConnectionThatRefusesNowAndThenIsKept(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, slices.Repeat(peerScript{takeRequest, sendReset(http2.ErrCodeRefusedStream), serveOne}, 5))
		for range 5 {
			p.wantHonest("/subject")
		}
		p.wantNext(true)
	})
}

// forever repeats steps until the connection ends.
func forever(steps ...peerStep) peerStep {
	return func(c *peerConn) {
		for {
			c.play(steps...)
		}
	}
}

func TestRetriesHaveABudgetAndBackOff(t *testing.T) {
	for name, turnAway := range map[string]peerStep{
		"REFUSED_STREAM": sendReset(http2.ErrCodeRefusedStream),
		"GOAWAY":         goAwayBefore(http2.ErrCodeNo),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				arrivals := make(chan time.Time, 1000)
				note := func(*peerConn) { arrivals <- time.Now() }
				p := startPeer(t, h2Bubble).onOtherConns(forever(takeRequest, note, turnAway))
				got := p.do(p.request(http.MethodPost, "/", strings.NewReader("payload")))
				anyFailure.check(t, got)
				if !sluice.Unsent(got.err) {
					t.Errorf("Unsent(%v) is false after nothing but refusals", got.err)
				}
				if len(arrivals) != 8 {
					t.Fatalf("%d attempts, want the first and 7 retries", len(arrivals))
				}
				// The clock is the bubble's, so these are the transport's own waits.
				last := <-arrivals
				for i, ms := range []time.Duration{0, 0, 20, 40, 80, 160, 320} {
					next, about := <-arrivals, ms*time.Millisecond
					if wait := next.Sub(last); wait < about/2 || wait > about*3/2 {
						t.Errorf("retry %d came after %v, want about %v", i+1, wait, about)
					}
					last = next
				}
			})
		})
	}
}

func TestServerThatTurnsEveryConnectionAwayIsNotHammered(t *testing.T) {
	goAwayAtOnce := func(c *peerConn) { c.check(c.framer.WriteGoAway(0, http2.ErrCodeNo, nil)) }
	for name, tc := range map[string]struct {
		media  []medium
		script peerScript
	}{
		"closes at once":           {bubbles, peerScript{closeSocket}},
		"closes after the head":    {bubbles, peerScript{takeHead, closeSocket}},
		"GOAWAY at once":           {[]medium{h2Bubble}, peerScript{greet(), goAwayAtOnce, awaitClose}},
		"GOAWAY with its SETTINGS": {[]medium{h2Bubble}, peerScript{together(greet(), goAwayAtOnce), closeSocket}},
		"allows no streams":        {[]medium{h2Bubble}, peerScript{greet(maxStreams(0)), forever(func(c *peerConn) { c.play(takeHead, sendReset(http2.ErrCodeRefusedStream)) })}},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, tc.media, func(t *testing.T, m medium) {
				p := startPeer(t, m).onOtherConns(tc.script...)
				req := p.request(http.MethodGet, "/", nil)
				ctx, cancel := context.WithTimeout(req.Context(), 10*time.Second)
				defer cancel()
				anyFailure.check(t, p.do(req.WithContext(ctx)))
				if n := p.connCount(); n > 8 {
					t.Errorf("%d connections for one request", n)
				}
			})
		})
	}
}

func TestCancelEndsTheWaitBeforeARetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h2Bubble).onOtherConns(forever(takeRequest, sendReset(http2.ErrCodeRefusedStream)))
		req, cancel := p.cancellable(http.MethodGet, "/", nil)
		reply := p.start(req)
		time.Sleep(200 * time.Millisecond)
		cancel()
		withoutWaiting(t, "RoundTrip", func() { wantCanceled(t, <-reply) })
	})
}

// A server such as nginx closes a connection after so many requests. With many
// callers, one request can be left out of several GOAWAYs in a row.
func TestGracefulTurnoverDoesNotSpendTheBudget(t *testing.T) {
	const callers = 40
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m).onOtherConns(takeRequest, pingPong, answerHonestly, goAwayAfter(http2.ErrCodeNo), hangUp)
		p.tr.MaxConnsPerHost = 1
		var replies []<-chan peerReply
		for i := range callers {
			replies = append(replies, p.start(p.request(http.MethodPost, "/", strings.NewReader(fmt.Sprint(i)))))
		}
		for i, reply := range replies {
			wantReply{Body: fmt.Sprint("/", i)}.check(t, await(t, reply))
		}
	})
}
