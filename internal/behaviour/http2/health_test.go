package http2_test

import (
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

		time.Sleep(14 * time.Second)
		if len(bystander) > 0 {
			t.Fatal("the connection was closed before PingTimeout")
		}
		time.Sleep(time.Second)
		WithoutWaiting(t, "a request on a lost connection", func() {
			WantReply{Error: "http2: client connection lost"}.Check(t, <-bystander)
		})
	})
}

func TestSilentConnectionLeavesThePoolAfterLongSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{ServeOne, AwaitSettingsAck, GoDeaf, IgnoreRequests})
		p.WantHonest("/warm")
		time.Sleep(11 * time.Second)
		first := p.StartGet("/first")
		time.Sleep(600 * time.Millisecond)
		p.WantNext(false)
		WantReply{Body: "/first"}.Check(t, Await(t, first))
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
		}, 3, 4},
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

func TestLateAnswerToAPingSparesRunningRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pause := func(*PeerConn) { time.Sleep(14 * time.Second) }
		p := StartPeer(t, H2Bubble, PeerScript{ServeOne, AwaitSettingsAck, pause, TakeRequest, PingPong, pause, pause, AnswerHonestly})
		p.WantHonest("/warm")
		time.Sleep(11 * time.Second)
		WantReply{Body: "/slow"}.Check(t, p.Do(p.Request(http.MethodPost, "/slow", nil)))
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

func TestLostPingIsRetriedUnlessHealthChecksAreConfigured(t *testing.T) {
	for interval, want := range map[time.Duration]WantReply{0: {Body: "/"}, time.Minute: {Error: "http2: client connection lost"}} {
		synctest.Test(t, func(t *testing.T) {
			p := StartPeer(t, H2Bubble, PeerScript{ServeOne, GoDeaf, IgnoreRequests})
			p.Transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: interval}
			p.WantHonest("/warm")
			time.Sleep(20 * time.Second)
			want.Check(t, p.Do(p.Request(http.MethodGet, "/", nil)))
		})
	}
}
