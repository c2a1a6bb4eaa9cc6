package http2_test

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// giveUpAfter sends a GET that times out.
func giveUpAfter(p *Peer, wait time.Duration) {
	p.T.Helper()
	ctx, cancel := context.WithTimeout(p.T.Context(), wait)
	defer cancel()
	if err := p.Do(p.Request(http.MethodGet, "/slow", nil).WithContext(ctx)).Err; !errors.Is(err, context.DeadlineExceeded) {
		p.T.Fatalf("got error %v, want a timeout", err)
	}
}

func TestSilentConnectionLeavesThePoolAfterATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{ServeOne, AwaitSettingsAck, GoDeaf, IgnoreRequests})
		p.WantHonest("/warm")
		bystander := p.Start(p.Request(http.MethodPost, "/bystander", nil))
		giveUpAfter(p, time.Second)
		time.Sleep(600 * time.Millisecond)
		p.WantNext(false)

		time.Sleep(50 * time.Second)
		if len(bystander) > 0 {
			t.Fatalf("an unanswered ping ended a request: %v", (<-bystander).Err)
		}
	})
}

func TestSilentConnectionLeavesThePoolAfterLongSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{ServeOne, AwaitSettingsAck, GoDeaf, IgnoreRequests})
		p.WantHonest("/warm")
		time.Sleep(11 * time.Second)
		p.StartGet("/first")
		time.Sleep(600 * time.Millisecond)
		p.WantNext(false)
		p.WantArrivals("/first", 0)
	})
}

// Under steady traffic with short timeouts, no single request waits for long.
func TestSilentConnectionLeavesThePoolUnderSteadyTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{ServeOne, HandOver})
		p.WantHonest("/warm")
		for range 5 {
			giveUpAfter(p, 100*time.Millisecond)
		}
		time.Sleep(200 * time.Millisecond)
		p.WantNext(false)
	})
}

func TestLiveConnectionIsKeptAndRarelyPinged(t *testing.T) {
	for name, tc := range map[string]struct {
		use      func(*Peer)
		min, max int // pings
	}{
		"idle":               {func(*Peer) { time.Sleep(4 * time.Minute) }, 0, 0},
		"one timeout":        {func(p *Peer) { giveUpAfter(p, time.Second) }, 1, 1},
		"a long poll":        {func(p *Peer) { giveUpAfter(p, time.Hour) }, 1, 1},
		"a start after 9 s":  {func(p *Peer) { time.Sleep(9 * time.Second); p.WantHonest("/") }, 0, 0},
		"a start after 11 s": {func(p *Peer) { time.Sleep(11 * time.Second); p.WantHonest("/") }, 1, 1},
		"timeouts for 50 s": {func(p *Peer) {
			for range 50 {
				giveUpAfter(p, time.Second)
			}
		}, 2, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var pings atomic.Int32
				p := StartPeer(t, H2Bubble, PeerScript{Forever(func(c *PeerConn) {
					c.Until(func() bool {
						pings.Store(int32(c.Pings))
						return len(c.Untaken) > 0
					})
					if c.Take().Path != "/slow" {
						AnswerHonestly(c)
					}
				})})
				p.WantHonest("/warm")
				tc.use(p)
				time.Sleep(time.Second)
				n := int(pings.Load())
				p.WantNext(true)
				if n < tc.min || n > tc.max {
					t.Errorf("%d pings, want %d to %d", n, tc.min, tc.max)
				}
			})
		})
	}
}

func TestDistantServerGetsFourRoundTripsToAnswerAPing(t *testing.T) {
	for answerAfter, kept := range map[time.Duration]bool{1100 * time.Millisecond: true, 1300 * time.Millisecond: false} {
		synctest.Test(t, func(t *testing.T) {
			roundTrip := func(*PeerConn) { time.Sleep(300 * time.Millisecond) }
			p := StartPeer(t, H2Bubble, PeerScript{roundTrip, ServeOne, HandOver})
			p.WantHonest("/warm")
			c := p.Accept()
			giveUpAfter(p, time.Second)
			time.Sleep(answerAfter)
			c.Release()
			p.WantNext(kept)
		})
	}
}

// Node answers no ping while a handler keeps it busy.
func TestBusyServerFinishesItsRequestAndIsThenLeft(t *testing.T) {
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		synctest.Test(t, func(t *testing.T) {
			p, c := DrivenHTTP2(t, H2Bubble)
			time.Sleep(11 * time.Second)
			reply := p.Start(p.Request(method, "/slow", nil))
			time.Sleep(17 * time.Second)
			c.Play(ServeOne)
			WantReply{Body: "/slow"}.Check(t, Await(t, reply))
			p.WantArrivals("/slow", 0)
			c.Play(AwaitClose)
		})
	}
}

func TestSlowUploadOutlastsAnUnansweredPing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, perSecond = 200_000, 10_000 // all of it fits in the network's buffers
		p, c := DrivenHTTP2(t, H2Bubble, StreamWindow(size))
		c.Play(BeStingy, GoDeaf, GrantConn(size), PingPong)
		time.Sleep(11 * time.Second)
		reply := p.Start(p.Request(http.MethodPost, "/upload", bytes.NewReader(LargeUpload[:size])))
		c.Play(TakeHead)
		for read := perSecond; read <= size; read += perSecond {
			time.Sleep(time.Second)
			c.Play(AwaitUpload(read))
		}
		c.Play(TakeBody, AnswerWith(200, "ok"))
		WantReply{Body: "ok"}.Check(t, Await(t, reply))
		p.WantArrivals("/upload", 0)
	})
}

func TestLateSettingsFailNoRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{func(*PeerConn) { time.Sleep(20 * time.Second) }})
		p.WantHonest("/")
		p.WantArrivals("/", 0)
	})
}

// The server forgives earlier pings when it sends a response, not when the client reads it.
func TestPingThatCrossesAResponseStillCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := DrivenHTTP2(t, H2Bubble)
		reply := p.StartGet("/")
		c.Play(TakeRequest)
		giveUpAfter(p, time.Second)
		c.Play(AnswerHonestly) // before it reads the ping
		WantReply{Body: "/"}.Check(t, Await(t, reply))
		for range 5 {
			c.Quiesce()
			giveUpAfter(p, time.Second)
		}
		c.Quiesce()
		AssertEqual(t, "pings since the response", c.Pings, 2)
	})
}

func TestPeriodicPingsOnRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		threePings := func(c *PeerConn) { c.Until(func() bool { return c.Pings == 3 }) }
		p := StartPeer(t, H2Bubble, PeerScript{TakeRequest, threePings, GoDeaf, IgnoreRequests})
		p.Transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: time.Second, PingTimeout: 2 * time.Second}
		reply := p.Start(p.Request(http.MethodPost, "/", nil))
		time.Sleep(5500 * time.Millisecond)
		if len(reply) > 0 {
			t.Fatalf("the request ended early: %v", (<-reply).Err)
		}
		time.Sleep(time.Second)
		WithoutWaiting(t, "a request on a lost connection", func() {
			WantReply{Error: "http2: client connection lost"}.Check(t, <-reply)
		})
	})
}

func TestLostHealthCheckIsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{ServeOne, GoDeaf, IgnoreRequests})
		p.Transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: 5 * time.Second}
		p.WantHonest("/warm")
		WantReply{Error: "http2: client connection lost"}.Check(t, p.Do(p.Request(http.MethodGet, "/", nil)))
	})
}
