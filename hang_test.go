package sluice_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
)

func wantCanceled(t *testing.T, got peerReply) {
	t.Helper()
	if !errors.Is(got.err, context.Canceled) {
		t.Errorf("got error %v, want context.Canceled", got.err)
	}
}

// A stuckBody is a request body whose Read outlasts its Close.
type stuckBody struct{ until <-chan struct{} }

func (b stuckBody) Read([]byte) (int, error) {
	<-b.until
	return 0, io.ErrClosedPipe
}

func TestCancelEndsEveryKindOfStall(t *testing.T) {
	none := func(*testing.T) io.Reader { return nil }
	endless := func(*testing.T) io.Reader { return endlessUpload{} }
	stuck := func(t *testing.T) io.Reader { return stuckBody{t.Context().Done()} }
	wideOpen := peerScript{greet(streamWindow(1 << 30)), grantConn(1 << 30), takeHead}
	for name, tc := range map[string]struct {
		media  []medium
		header http.Header
		body   func(*testing.T) io.Reader
		before peerScript // after which the peer does nothing
	}{
		"nothing is read":       {media: allMedia, body: none},
		"huge head is not read": {media: allMedia, body: none, header: http.Header{"X": {strings.Repeat("~", 8<<20)}}},
		"no response":           {media: allMedia, body: none, before: peerScript{takeRequest}},
		"no 100":                {media: allMedia, body: endless, header: http.Header{"Expect": {"100-continue"}}, before: peerScript{takeHead}},
		"body's Read blocks":    {media: allMedia, body: stuck, before: peerScript{takeHead}},
		"upload is not read":    {media: allMedia, body: endless, before: peerScript{takeHead}},
		"half a head":           {media: h1Media, body: none, before: peerScript{takeRequest, say(wireOK[:20])}},
		"half a body":           {media: h1Media, body: none, before: peerScript{takeRequest, say(wireOK[:len(wireOK)-1])}},
		"half a trailer":        {media: h1Media, body: none, before: peerScript{takeRequest, say(wireChunked + "0\r\nA:")}},
		"half a gzip header":    {media: h1Media, body: none, before: peerScript{takeRequest, say("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n\x1f")}},
		"both bodies block":     {media: h1Media, body: stuck, before: peerScript{takeHead, say(wireChunked)}},
		"socket's Write blocks": {media: h2Media, body: endless, before: wideOpen},
		"half a frame":          {media: h2Media, body: none, before: peerScript{takeRequest, say("\x00\x00\x09\x01")}},
		"no CONTINUATION":       {media: h2Media, body: none, before: peerScript{takeRequest, sendFrame(http2.FrameHeaders, 0, thisStream, "\x88")}},
		"half a stream":         {media: h2Media, body: none, before: peerScript{takeRequest, sendOK(), sendData("o"), pingPong}},
		"both directions block": {media: h2Media, body: stuck, before: peerScript{takeHead, sendOK(), pingPong}},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, tc.media, func(t *testing.T, m medium) {
				p := startPeer(t, m, driven)
				p.tr.ExpectContinueTimeout = time.Hour
				body := tc.body(t)
				req, cancel := p.cancellable(http.MethodPost, "/", body)
				if tc.header != nil {
					req.Header = tc.header
				}
				reply := p.start(req)
				p.accept().play(tc.before...)
				if m.carrier != bubblePipe {
					cancel()
					wantCanceled(t, await(t, reply))
					return
				}
				time.Sleep(time.Second)
				cancel()
				if _, stuck := body.(stuckBody); stuck {
					time.Sleep(50 * time.Millisecond) // the time that a Read gets to heed Close
				}
				withoutWaiting(t, "a cancelled request", func() { wantCanceled(t, <-reply) })
			})
		})
	}
}

func TestCancelOnABusyTransportIsNoticedSoon(t *testing.T) {
	eachMedium(t, bubbles, func(t *testing.T, m medium) {
		const burst = 100
		script := slices.Repeat(peerScript{serveOne}, burst)
		p := startPeer(t, m, append(script, takeRequest, awaitClose))
		for range burst {
			p.wantHonest("/warm")
		}
		req, cancel := p.cancellable(http.MethodGet, "/", nil)
		reply := p.start(req)
		synctest.Wait()
		cancel()
		time.Sleep(5 * time.Millisecond)
		withoutWaiting(t, "a cancelled request", func() { wantCanceled(t, <-reply) })
	})
}

func TestArrivedBytesStayReadableAfterACancel(t *testing.T) {
	eachMedium(t, bubbles, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeRequest, together(answerWith(200, "arrived"))})
		req, cancel := p.cancellable(http.MethodGet, "/", nil)
		reply := p.roundTrip(req)
		synctest.Wait()
		cancel()
		time.Sleep(time.Second)
		if got := reply.finish(); got.body != "arrived" {
			t.Errorf("got %q and error %v", got.body, got.err)
		}
	})
}

func TestLateCancelSparesTheConnectionsNextRequest(t *testing.T) {
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{serveOne, handOver})
		first, cancel := p.cancellable(http.MethodGet, "/first", nil)
		wantReply{Body: "/first"}.check(t, p.do(first))
		second := p.start(p.request(http.MethodPost, "/second", nil))
		c := p.accept()
		c.play(takeRequest)
		cancel()
		p.tr.CancelRequest(first)
		if m.carrier == bubblePipe {
			time.Sleep(time.Second)
		}
		c.play(answerHonestly)
		wantReply{Body: "/second"}.check(t, await(t, second))
	})
}

// A request that shares a connection whose writer is stuck must not be stuck with it.
func TestCancelBehindABlockedHTTP2Write(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h2Bubble, peerScript{greet(streamWindow(1 << 30)), grantConn(1 << 30), takeHead, sendOK(), handOver})
		upload := p.roundTrip(p.request(http.MethodPost, "/", endlessUpload{}))
		synctest.Wait()
		req, cancel := p.cancellable(http.MethodPost, "/behind", strings.NewReader("payload"))
		reply := p.start(req)
		time.Sleep(time.Second)
		cancel()
		withoutWaiting(t, "a cancelled request", func() { wantCanceled(t, <-reply) })
		withoutWaiting(t, "Body.Close", func() { upload.res.Body.Close() })
		p.tr.Close() // the bubble fails if this waits for the write
	})
}

// giveUpAfter sends a GET that times out.
func giveUpAfter(p *peer, wait time.Duration) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), wait)
	defer cancel()
	if err := p.do(p.request(http.MethodGet, "/slow", nil).WithContext(ctx)).err; !errors.Is(err, context.DeadlineExceeded) {
		p.t.Fatalf("got error %v, want a timeout", err)
	}
}

// ignoreRequests reads frames and answers those that are not requests.
var ignoreRequests = forever(takeHead)

func TestSilentConnectionLeavesThePoolAfterATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h2Bubble, peerScript{serveOne, awaitSettingsAck, goDeaf, ignoreRequests})
		p.wantHonest("/warm")
		bystander := p.start(p.request(http.MethodPost, "/bystander", nil))
		giveUpAfter(p, time.Second)
		time.Sleep(600 * time.Millisecond)
		p.wantNext(false)

		time.Sleep(14 * time.Second)
		if len(bystander) > 0 {
			t.Fatal("the connection was closed before PingTimeout")
		}
		time.Sleep(time.Second)
		withoutWaiting(t, "a request on a lost connection", func() {
			wantReply{Error: "http2: client connection lost"}.check(t, <-bystander)
		})
	})
}

func TestSilentConnectionLeavesThePoolAfterLongSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h2Bubble, peerScript{serveOne, awaitSettingsAck, goDeaf, ignoreRequests})
		p.wantHonest("/warm")
		time.Sleep(11 * time.Second)
		first := p.startGet("/first")
		time.Sleep(600 * time.Millisecond)
		p.wantNext(false)
		wantReply{Body: "/first"}.check(t, await(t, first))
	})
}

// Under steady traffic with short timeouts, no single request waits for long.
func TestSilentConnectionLeavesThePoolUnderSteadyTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h2Bubble, peerScript{serveOne, handOver})
		p.wantHonest("/warm")
		for range 5 {
			giveUpAfter(p, 100*time.Millisecond)
		}
		time.Sleep(200 * time.Millisecond)
		p.wantNext(false)
	})
}

func TestLiveConnectionIsKeptAndRarelyPinged(t *testing.T) {
	for name, tc := range map[string]struct {
		use      func(*peer)
		min, max int // pings
	}{
		"idle":               {func(*peer) { time.Sleep(4 * time.Minute) }, 0, 0},
		"one timeout":        {func(p *peer) { giveUpAfter(p, time.Second) }, 1, 1},
		"a long poll":        {func(p *peer) { giveUpAfter(p, time.Hour) }, 1, 1},
		"a start after 9 s":  {func(p *peer) { time.Sleep(9 * time.Second); p.wantHonest("/") }, 0, 0},
		"a start after 11 s": {func(p *peer) { time.Sleep(11 * time.Second); p.wantHonest("/") }, 1, 1},
		"timeouts for 50 s": {func(p *peer) {
			for range 50 {
				giveUpAfter(p, time.Second)
			}
		}, 3, 4},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var pings atomic.Int32
				p := startPeer(t, h2Bubble, peerScript{forever(func(c *peerConn) {
					c.until(func() bool {
						pings.Store(int32(c.pings))
						return len(c.untaken) > 0
					})
					if c.take().path != "/slow" {
						answerHonestly(c)
					}
				})})
				p.wantHonest("/warm")
				tc.use(p)
				time.Sleep(time.Second)
				n := int(pings.Load())
				p.wantNext(true)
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
			roundTrip := func(*peerConn) { time.Sleep(300 * time.Millisecond) }
			p := startPeer(t, h2Bubble, peerScript{roundTrip, serveOne, handOver})
			p.wantHonest("/warm")
			c := p.accept()
			giveUpAfter(p, time.Second)
			time.Sleep(answerAfter)
			c.release()
			p.wantNext(kept)
		})
	}
}

func TestLateAnswerToAPingSparesRunningRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pause := func(*peerConn) { time.Sleep(14 * time.Second) }
		p := startPeer(t, h2Bubble, peerScript{serveOne, awaitSettingsAck, pause, takeRequest, pingPong, pause, pause, answerHonestly})
		p.wantHonest("/warm")
		time.Sleep(11 * time.Second)
		wantReply{Body: "/slow"}.check(t, p.do(p.request(http.MethodPost, "/slow", nil)))
	})
}

func TestPeriodicPingsOnRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		threePings := func(c *peerConn) { c.until(func() bool { return c.pings == 3 }) }
		p := startPeer(t, h2Bubble, peerScript{takeRequest, threePings, goDeaf, ignoreRequests})
		p.tr.HTTP2 = &http.HTTP2Config{SendPingTimeout: time.Second, PingTimeout: 2 * time.Second}
		reply := p.start(p.request(http.MethodPost, "/", nil))
		time.Sleep(5500 * time.Millisecond)
		if len(reply) > 0 {
			t.Fatalf("the request ended early: %v", (<-reply).err)
		}
		time.Sleep(time.Second)
		withoutWaiting(t, "a request on a lost connection", func() {
			wantReply{Error: "http2: client connection lost"}.check(t, <-reply)
		})
	})
}

func TestLostPingIsRetriedUnlessHealthChecksAreConfigured(t *testing.T) {
	for interval, want := range map[time.Duration]wantReply{0: {Body: "/"}, time.Minute: {Error: "http2: client connection lost"}} {
		synctest.Test(t, func(t *testing.T) {
			p := startPeer(t, h2Bubble, peerScript{serveOne, goDeaf, ignoreRequests})
			p.tr.HTTP2 = &http.HTTP2Config{SendPingTimeout: interval}
			p.wantHonest("/warm")
			time.Sleep(20 * time.Second)
			want.check(t, p.do(p.request(http.MethodGet, "/", nil)))
		})
	}
}
