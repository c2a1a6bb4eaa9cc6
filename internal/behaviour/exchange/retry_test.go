package exchange_test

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

	"golang.org/x/net/http2"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
	"github.com/sluice/sluice/route"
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
	media []Medium
	fresh bool // the request is its connection's first
	fault PeerScript
	rule  resendRule
	want  WantReply // for a request that is not sent again
}

func resendCases() []resendCase {
	const graceful = http2.ErrCodeNo
	goAwayClosed := WantReply{Error: "http2: server sent GOAWAY and closed the connection"}
	cases := []resendCase{
		{name: "closed", media: AllMedia, fault: PeerScript{HangUp}, rule: resendReplayable, want: AnyFailure},
		{name: "cut off", media: AllMedia, fault: PeerScript{CutOff}, rule: resendReplayable, want: AnyFailure},
		{name: "reset", media: AllMedia, fault: PeerScript{ResetSocket}, rule: resendReplayable, want: AnyFailure},
		{name: "new connection closed", media: AllMedia, fresh: true, fault: PeerScript{HangUp}, want: AnyFailure},
		{name: "new connection reset", media: AllMedia, fresh: true, fault: PeerScript{ResetSocket}, want: AnyFailure},
		{name: "503", media: AllMedia, fault: PeerScript{AnswerWith(503, "")}, want: WantReply{Status: 503}},
		{name: "421 with no coalescing", media: AllMedia, fault: PeerScript{AnswerWith(421, "")}, want: WantReply{Status: 421}},
		{name: "408 that leaves the connection open", media: AllMedia, fault: PeerScript{AnswerWith(408, "")}, want: WantReply{Status: 408}},

		{name: "408 and close", media: H1Media, fault: PeerScript{Say(WireTimeout), HangUp}, rule: resendReplayable, want: WantReply{Status: 408}},
		{name: "408 and an unannounced close", media: []Medium{H1Bubble}, fault: PeerScript{AnswerWith(408, ""), HangUp}, want: WantReply{Status: 408}},
		{name: "408 with a body and an unannounced close", media: []Medium{H1Bubble}, fault: PeerScript{AnswerWith(408, "late"), HangUp}, want: WantReply{Status: 408, Body: "late"}},
		{name: "408 on a new connection", media: H1Media, fresh: true, fault: PeerScript{Say(WireTimeout), HangUp}, want: WantReply{Status: 408}},
		{name: "closed after one byte", media: H1Media, fault: PeerScript{Say("H"), HangUp}, want: AnyFailure},
		{name: "closed after a 100", media: H1Media, fault: PeerScript{Say("HTTP/1.1 100 Continue\r\n\r\n"), HangUp}, want: AnyFailure},
		{name: "closed in the body", media: H1Media, fault: PeerScript{Say(WireOK[:len(WireOK)-1]), HangUp}, want: WantReply{Error: CutShort}},
		{name: "garbage", media: H1Media, fault: PeerScript{Say("garbage\r\n\r\n")}, want: WantReply{Error: "malformed HTTP response"}},

		{name: "refused", media: H2Media, fault: PeerScript{SendReset(http2.ErrCodeRefusedStream)}, rule: resendAll},
		{name: "refused on a new connection", media: H2Media, fresh: true, fault: PeerScript{SendReset(http2.ErrCodeRefusedStream)}, rule: resendAll},
		{name: "refused after the head", media: H2Media, fault: PeerScript{SendOK(), SendReset(http2.ErrCodeRefusedStream)}, want: AnyFailure},
		{name: "refused after a 103", media: H2Media, fault: PeerScript{SendHead(":status", "103"), SendReset(http2.ErrCodeRefusedStream)}, want: AnyFailure},
		{name: "above GOAWAY", media: H2Media, fault: PeerScript{GoAwayBefore(graceful), AwaitClose}, rule: resendAll},
		{name: "above GOAWAY on a new connection", media: H2Media, fresh: true, fault: PeerScript{GoAwayBefore(graceful), AwaitClose}, rule: resendAll},
		{name: "above GOAWAY with an error", media: H2Media, fault: PeerScript{GoAwayBefore(http2.ErrCodeEnhanceYourCalm), HangUp}, rule: resendAll},
		{name: "above a second GOAWAY", media: H2Media, fault: PeerScript{AnnounceGoAway, PingPong, GoAwayBefore(graceful), HangUp}, rule: resendAll},
		{name: "above GOAWAY after the head", media: H2Media, fault: PeerScript{SendOK(), GoAwayBefore(graceful), HangUp}, want: AnyFailure},
		{name: "within GOAWAY", media: H2Media, fault: PeerScript{GoAwayAfter(graceful), HangUp}, rule: resendReplayable, want: goAwayClosed},
		{name: "within an announced GOAWAY", media: H2Media, fault: PeerScript{AnnounceGoAway, HangUp}, rule: resendReplayable, want: goAwayClosed},
		{name: "closed after the head", media: H2Media, fault: PeerScript{SendOK(), HangUp}, want: AnyFailure},
		{name: "closed after a 103", media: H2Media, fault: PeerScript{SendHead(":status", "103"), HangUp}, want: AnyFailure},
		{name: "no status", media: H2Media, fault: PeerScript{SendLast("a", "b")}, want: AnyFailure},
	}
	for code := http2.ErrCodeNo; code <= http2.ErrCodeHTTP11Required+1; code++ {
		if code != http2.ErrCodeRefusedStream && code != http2.ErrCodeHTTP11Required {
			cases = append(cases, resendCase{
				name: "reset with " + code.String(), media: []Medium{H2Bubble}, fault: PeerScript{SendReset(code)},
				want: WantReply{Error: "^stream error: .*; " + code.String() + "; received from peer$"},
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
func (c resendCase) run(t *testing.T, m Medium, s resendSubject, resent bool) {
	script := slices.Concat(PeerScript{TakeRequest}, c.fault)
	if !c.fresh {
		script = slices.Insert(script, 0, ServeOne)
	}
	p := StartPeer(t, m, script)
	if !c.fresh {
		p.WantHonest("/warm")
	}
	var body io.Reader
	if s.body != "" {
		body = strings.NewReader(s.body)
	}
	if s.noGetBody {
		body = Streamed(body)
	}
	req := p.Request(s.method, "/subject", body)
	if s.key != "" {
		req.Header.Set(s.key, "1")
	}
	got := p.Do(req)

	want, arrivals := c.want, 1
	if resent {
		want, arrivals = WantReply{Body: "/subject" + s.body}, 2
		if s.method == http.MethodHead {
			want.Body = ""
		}
	}
	want.Check(t, got)
	if c.rule != resendAll && sluice.Unsent(got.Err) {
		t.Errorf("Unsent(%v) is true of a request that the server read", got.Err)
	}
	p.WantHonest("/after")
	if n := len(p.ConnsThatSaw("/subject")); n != arrivals {
		t.Errorf("the request arrived %d times, want %d", n, arrivals)
	}
}

func TestResendTable(t *testing.T) {
	subjects := []resendSubject{{method: "GET", replayable: true}, {method: "POST", body: "payload"}}
	for _, c := range resendCases() {
		for _, s := range subjects {
			t.Run(c.name+"/"+s.method, func(t *testing.T) {
				EachMedium(t, c.media, func(t *testing.T, m Medium) {
					c.run(t, m, s, c.rule == resendAll || c.rule == resendReplayable && s.replayable)
				})
			})
		}
	}
}

func TestWhichRequestsAreReplayable(t *testing.T) {
	large := strings.Repeat("0123456789", 30_000)
	lost := resendCase{fault: PeerScript{HangUp}, want: AnyFailure}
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
			EachMedium(t, AllMedia, func(t *testing.T, m Medium) { lost.run(t, m, s, s.replayable) })
		})
	}
}

func TestRefusedRequestNeedsItsBodyAgain(t *testing.T) {
	large := strings.Repeat("0123456789", 30_000)
	refused := resendCase{fault: PeerScript{SendReset(http2.ErrCodeRefusedStream)}, rule: resendAll, want: WantReply{Error: "REFUSED_STREAM"}}
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		refused.run(t, m, resendSubject{method: "POST", body: large}, true)
		refused.run(t, m, resendSubject{method: "POST", body: large, noGetBody: true}, false)
	})
}

func TestRefusalBeforeTheBodyIsReadNeedsNoGetBody(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeHead, SendReset(http2.ErrCodeRefusedStream), TakeHead, SendHead(":status", "100"), TakeBody, AnswerHonestly})
		p.Transport.ExpectContinueTimeout = time.Hour
		req := p.Request(http.MethodPost, "/", Streamed(strings.NewReader("payload")))
		req.Header.Set("Expect", "100-continue")
		WantReply{Body: "/payload"}.Check(t, p.Do(req))
	})
}

// GetBody may rewind the very reader that the last attempt was sending.
func TestRetryWaitsForTheOldUpload(t *testing.T) {
	payload := strings.Repeat("0123456789", 100_000)
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeHead, AwaitUpload(1), SendReset(http2.ErrCodeRefusedStream)})
		source := strings.NewReader(payload)
		req := p.Request(http.MethodPost, "/", Streamed(source))
		req.GetBody = func() (io.ReadCloser, error) {
			source.Reset(payload)
			return io.NopCloser(Streamed(source)), nil
		}
		WantReply{Body: "/" + payload}.Check(t, p.Do(req))
	})
}

func TestTimeoutIsNotRetried(t *testing.T) {
	EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{ServeOne, TakeRequest})
		p.Transport.ResponseHeaderTimeout = time.Second
		p.WantHonest("/warm")
		got := Await(t, p.StartGet("/subject"))
		WantReply{Error: "timeout awaiting response headers"}.Check(t, got)
		if sluice.Unsent(got.Err) {
			t.Error("Unsent is true of a request that timed out")
		}
		p.WantArrivals("/subject", 0)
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

func TestRequestOfWhichNoByteWasWrittenIsRetried(t *testing.T) {
	EachMedium(t, []Medium{{Mode: H1, Carrier: WrappedSocket}, {Mode: HTTPS1, Carrier: WrappedSocket}, H1Bubble, H2Bubble}, func(t *testing.T, m Medium) {
		p := StartPeer(t, m)
		var broken atomic.Bool
		p.WrapConns(func(c net.Conn) net.Conn { return faultyConn{c, &broken} })
		p.WantHonest("/warm")
		if m.Carrier == BubblePipe {
			synctest.Wait()
		}
		broken.Store(true)
		WantReply{Body: "/subjectpayload"}.Check(t, p.Do(p.Request(http.MethodPost, "/subject", strings.NewReader("payload"))))
		p.WantArrivals("/subject", 1)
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
		want       WantReply
		arrivals   []int
	}{
		"GET":                    {"GET", false, WantReply{Body: "/"}, []int{0, 1}},
		"POST":                   {"POST", false, AnyFailure, []int{0}},
		"POST with nothing sent": {"POST", true, WantReply{Body: "/"}, []int{1}},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, PeerScript{TakeRequest, HangUp})
				p.Transport.Resolver = twoIPs{}
				var broken atomic.Bool
				broken.Store(tc.writeFails)
				p.WrapConns(func(c net.Conn) net.Conn { return faultyConn{c, &broken} })
				tc.want.Check(t, p.Do(p.Request(tc.method, "/", nil)))
				p.WantArrivals("/", tc.arrivals...)
			})
		})
	}
}

// fillPool leaves n idle HTTP/1 connections, whose scripts must start with driven.
func fillPool(p *Peer, n int) []*PeerConn {
	conns := make([]*PeerConn, n)
	replies := make([]<-chan PeerReply, n)
	for i := range conns {
		replies[i] = p.StartGet("/warm")
		conns[i] = p.Accept()
		conns[i].Play(TakeRequest)
	}
	for _, c := range conns {
		c.Play(AnswerHonestly)
	}
	for _, reply := range replies {
		WantReply{Body: "/warm"}.Check(p.T, Await(p.T, reply))
	}
	return conns
}

func TestPoolFullOfStaleConnections(t *testing.T) {
	const n = 30 // well over the retry budget
	scripts := slices.Repeat([]PeerScript{Driven}, n)
	t.Run("closed", func(t *testing.T) {
		EachMedium(t, []Medium{{Mode: H1, Carrier: BareSocket}, {Mode: HTTPS1, Carrier: BareSocket}, H1Bubble}, func(t *testing.T, m Medium) {
			p := StartPeer(t, m, scripts...)
			conns := fillPool(p, n)
			for _, c := range conns {
				c.Play(CloseSocket)
			}
			conns[0].Settle()
			WantReply{Body: "/subjectpayload"}.Check(t, p.Do(p.Request(http.MethodPost, "/subject", Streamed(strings.NewReader("payload")))))
			p.WantArrivals("/subject", n)
		})
	})
	// After a restart behind a NAT, each connection looks alive until it is used.
	t.Run("forgotten", func(t *testing.T) {
		EachMedium(t, H1Media, func(t *testing.T, m Medium) {
			p := StartPeer(t, m, scripts...)
			for _, c := range fillPool(p, n) {
				c.Release(TakeHead, ResetSocket)
			}
			p.WantHonest("/subject")
		})
	})
}

func TestConnectionThatKeepsRefusingIsLeft(t *testing.T) {
	refuse := SendReset(http2.ErrCodeRefusedStream)
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{ServeOne, TakeRequest, refuse, TakeRequest, refuse})
		p.WantHonest("/warm")
		WantReply{Body: "/subject"}.Check(t, p.Do(p.Request(http.MethodPost, "/subject", nil)))
		p.WantArrivals("/subject", 0, 0, 1)
	})
}

func TestConnectionThatRefusesNowAndThenIsKept(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, slices.Repeat(PeerScript{TakeRequest, SendReset(http2.ErrCodeRefusedStream), ServeOne}, 5))
		for range 5 {
			p.WantHonest("/subject")
		}
		p.WantNext(true)
	})
}

func TestRetriesHaveABudgetAndBackOff(t *testing.T) {
	for name, turnAway := range map[string]PeerStep{
		"REFUSED_STREAM": SendReset(http2.ErrCodeRefusedStream),
		"GOAWAY":         GoAwayBefore(http2.ErrCodeNo),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				arrivals := make(chan time.Time, 1000)
				note := func(*PeerConn) { arrivals <- time.Now() }
				p := StartPeer(t, H2Bubble).OnOtherConns(Forever(TakeRequest, note, turnAway))
				got := p.Do(p.Request(http.MethodPost, "/", strings.NewReader("payload")).WithContext(t.Context()))
				AnyFailure.Check(t, got)
				if !sluice.Unsent(got.Err) {
					t.Errorf("Unsent(%v) is false after nothing but refusals", got.Err)
				}
				if len(arrivals) != 15 {
					t.Fatalf("%d attempts, want the first and 14 retries", len(arrivals))
				}
				// The clock is the bubble's, so these are the transport's own waits.
				last := <-arrivals
				for i, ms := range []time.Duration{0, 0, 20, 40, 80, 160, 320} {
					next, about := <-arrivals, ms*time.Millisecond
					longest := about * 3 / 2
					if about > 0 {
						longest = max(longest, route.AttemptDelay) // the pool spaces out dials to such a server
					}
					if wait := next.Sub(last); wait < about/2 || wait > longest {
						t.Errorf("retry %d came after %v, want about %v", i+1, wait, about)
					}
					last = next
				}
			})
		})
	}
}

func TestServerThatTurnsEveryConnectionAwayIsNotHammered(t *testing.T) {
	goAwayAtOnce := func(c *PeerConn) { c.Check(c.Framer.WriteGoAway(0, http2.ErrCodeNo, nil)) }
	for name, tc := range map[string]struct {
		media  []Medium
		script PeerScript
	}{
		"closes at once":           {Bubbles, PeerScript{CloseSocket}},
		"closes after the head":    {Bubbles, PeerScript{TakeHead, CloseSocket}},
		"GOAWAY at once":           {[]Medium{H2Bubble}, PeerScript{Greet(), goAwayAtOnce, AwaitClose}},
		"GOAWAY with its SETTINGS": {[]Medium{H2Bubble}, PeerScript{Together(Greet(), goAwayAtOnce), CloseSocket}},
		"allows no streams":        {[]Medium{H2Bubble}, PeerScript{Greet(MaxStreams(0)), Forever(func(c *PeerConn) { c.Play(TakeHead, SendReset(http2.ErrCodeRefusedStream)) })}},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, tc.media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m).OnOtherConns(tc.script...)
				req := p.Request(http.MethodGet, "/", nil)
				ctx, cancel := context.WithTimeout(req.Context(), 10*time.Second)
				defer cancel()
				AnyFailure.Check(t, p.Do(req.WithContext(ctx)))
				if n := p.ConnCount(); n > 15 {
					t.Errorf("%d connections for one request", n)
				}
			})
		})
	}
}

func TestCancelEndsTheWaitBeforeARetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble).OnOtherConns(Forever(TakeRequest, SendReset(http2.ErrCodeRefusedStream)))
		req, cancel := p.Cancellable(http.MethodGet, "/", nil)
		reply := p.Start(req)
		time.Sleep(200 * time.Millisecond)
		cancel()
		WithoutWaiting(t, "RoundTrip", func() { WantCanceled(t, <-reply) })
	})
}

// A server such as nginx closes a connection after so many requests. With many
// callers, one request can be left out of several GOAWAYs in a row.
func TestGracefulTurnoverDoesNotSpendTheBudget(t *testing.T) {
	const callers = 40
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m).OnOtherConns(TakeRequest, PingPong, AnswerHonestly, GoAwayAfter(http2.ErrCodeNo), HangUp)
		p.Transport.MaxConnsPerHost = 1
		var replies []<-chan PeerReply
		for i := range callers {
			replies = append(replies, p.Start(p.Request(http.MethodPost, "/", strings.NewReader(fmt.Sprint(i)))))
		}
		for i, reply := range replies {
			WantReply{Body: fmt.Sprint("/", i)}.Check(t, Await(t, reply))
		}
	})
}
