package exchange_test

import (
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	. "github.com/sluice/sluice/internal/testkit"
)

// A stuckBody is a request body whose Read outlasts its Close.
type stuckBody struct{ until <-chan struct{} }

func (b stuckBody) Read([]byte) (int, error) {
	<-b.until
	return 0, io.ErrClosedPipe
}

func TestCancelEndsEveryKindOfStall(t *testing.T) {
	none := func(*testing.T) io.Reader { return nil }
	endless := func(*testing.T) io.Reader { return EndlessUpload{} }
	stuck := func(t *testing.T) io.Reader { return stuckBody{t.Context().Done()} }
	wideOpen := PeerScript{Greet(StreamWindow(1 << 30)), GrantConn(1 << 30), TakeHead}
	for name, tc := range map[string]struct {
		media  []Medium
		header http.Header
		body   func(*testing.T) io.Reader
		before PeerScript // after which the peer does nothing
	}{
		"nothing is read":       {media: AllMedia, body: none},
		"huge head is not read": {media: AllMedia, body: none, header: http.Header{"X": {strings.Repeat("~", 8<<20)}}},
		"no response":           {media: AllMedia, body: none, before: PeerScript{TakeRequest}},
		"no 100":                {media: AllMedia, body: endless, header: http.Header{"Expect": {"100-continue"}}, before: PeerScript{TakeHead}},
		"body's Read blocks":    {media: AllMedia, body: stuck, before: PeerScript{TakeHead}},
		"upload is not read":    {media: AllMedia, body: endless, before: PeerScript{TakeHead}},
		"half a head":           {media: H1Media, body: none, before: PeerScript{TakeRequest, Say(WireOK[:20])}},
		"half a body":           {media: H1Media, body: none, before: PeerScript{TakeRequest, Say(WireOK[:len(WireOK)-1])}},
		"half a trailer":        {media: H1Media, body: none, before: PeerScript{TakeRequest, Say(WireChunked + "0\r\nA:")}},
		"half a gzip header":    {media: H1Media, body: none, before: PeerScript{TakeRequest, Say("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n\x1f")}},
		"both bodies block":     {media: H1Media, body: stuck, before: PeerScript{TakeHead, Say(WireChunked)}},
		"socket's Write blocks": {media: H2Media, body: endless, before: wideOpen},
		"half a frame":          {media: H2Media, body: none, before: PeerScript{TakeRequest, Say("\x00\x00\x09\x01")}},
		"no CONTINUATION":       {media: H2Media, body: none, before: PeerScript{TakeRequest, SendFrame(http2.FrameHeaders, 0, ThisStream, "\x88")}},
		"half a stream":         {media: H2Media, body: none, before: PeerScript{TakeRequest, SendOK(), SendData("o"), PingPong}},
		"both directions block": {media: H2Media, body: stuck, before: PeerScript{TakeHead, SendOK(), PingPong}},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, tc.media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, Driven)
				p.Transport.ExpectContinueTimeout = time.Hour
				body := tc.body(t)
				req, cancel := p.Cancellable(http.MethodPost, "/", body)
				if tc.header != nil {
					req.Header = tc.header
				}
				reply := p.Start(req)
				p.Accept().Play(tc.before...)
				if m.Carrier != BubblePipe {
					cancel()
					WantCanceled(t, Await(t, reply))
					return
				}
				time.Sleep(time.Second)
				cancel()
				if _, stuck := body.(stuckBody); stuck {
					time.Sleep(50 * time.Millisecond) // the time that a Read gets to heed Close
				}
				WithoutWaiting(t, "a cancelled request", func() { WantCanceled(t, <-reply) })
			})
		})
	}
}

func TestCancelOnABusyTransportIsNoticedSoon(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // since each processor is busy or not by itself
	for name, tc := range map[string]struct{ age, within time.Duration }{
		"young, so polled": {0, 5 * time.Millisecond},
		"old, so watched":  {60 * time.Millisecond, 0},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				const burst = 200
				p := StartPeer(t, m, PeerScript{Repeat(burst, ServeOne), TakeRequest, AwaitClose})
				for range burst {
					p.WantHonest("/warm")
					time.Sleep(50 * time.Microsecond)
				}
				req, cancel := p.Cancellable(http.MethodGet, "/", nil)
				reply := p.Start(req)
				time.Sleep(tc.age)
				synctest.Wait()
				cancel()
				time.Sleep(tc.within)
				WithoutWaiting(t, "a cancelled request", func() { WantCanceled(t, <-reply) })
			})
		})
	}
}

func TestArrivedBytesStayReadableAfterACancel(t *testing.T) {
	EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeRequest, Together(AnswerWith(200, "arrived"))})
		req, cancel := p.Cancellable(http.MethodGet, "/", nil)
		reply := p.RoundTrip(req)
		synctest.Wait()
		cancel()
		time.Sleep(time.Second)
		if got := reply.Finish(); got.Body != "arrived" {
			t.Errorf("got %q and error %v", got.Body, got.Err)
		}
	})
}

func TestLateCancelSparesTheConnectionsNextRequest(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{ServeOne, HandOver})
		first, cancel := p.Cancellable(http.MethodGet, "/first", nil)
		WantReply{Body: "/first"}.Check(t, p.Do(first))
		second := p.Start(p.Request(http.MethodPost, "/second", nil))
		c := p.Accept()
		c.Play(TakeRequest)
		cancel()
		p.Transport.CancelRequest(first)
		if m.Carrier == BubblePipe {
			time.Sleep(time.Second)
		}
		c.Play(AnswerHonestly)
		WantReply{Body: "/second"}.Check(t, Await(t, second))
	})
}

// A request that shares a connection whose writer is stuck must not be stuck with it.
func TestCancelBehindABlockedHTTP2Write(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{Greet(StreamWindow(1 << 30)), GrantConn(1 << 30), TakeHead, SendOK(), HandOver})
		upload := p.RoundTrip(p.Request(http.MethodPost, "/", EndlessUpload{}))
		synctest.Wait()
		req, cancel := p.Cancellable(http.MethodPost, "/behind", strings.NewReader("payload"))
		reply := p.Start(req)
		time.Sleep(time.Second)
		cancel()
		WithoutWaiting(t, "a cancelled request", func() { WantCanceled(t, <-reply) })
		WithoutWaiting(t, "Body.Close", func() { upload.Response.Body.Close() })
		p.Transport.Close() // the bubble fails if this waits for the write
	})
}
