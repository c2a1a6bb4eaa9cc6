package http2_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
	"golang.org/x/net/http2"
)

// countingText returns n bytes in which no stretch repeats, so that a lost or
// misplaced piece shows.
func countingText(n int) string {
	var b strings.Builder
	for i := 0; b.Len() < n; i++ {
		fmt.Fprint(&b, i, " ")
	}
	return b.String()[:n]
}

func TestHTTP2UploadUsesExactlyItsWindows(t *testing.T) {
	type turn struct {
		step PeerStep
		sent int // in all, once the client has reacted
	}
	for name, tc := range map[string]struct {
		window uint32
		size   int
		turns  []turn
	}{
		"stream window":      {10, 1000, []turn{{PingPong, 10}, {GrantConn(500), 10}, {GrantStream(1), 11}, {GrantStream(89), 100}}},
		"closed at first":    {0, 5, []turn{{PingPong, 0}, {GrantStream(4), 4}}},
		"connection window":  {1 << 20, 100_000, []turn{{PingPong, InitialWindow}, {GrantStream(500), InitialWindow}, {GrantConn(7), InitialWindow + 7}}},
		"raised by SETTINGS": {10, 1000, []turn{{PingPong, 10}, {SendSettings(StreamWindow(25)), 25}}},
		"last setting wins":  {10, 1000, []turn{{PingPong, 10}, {SendSettings(StreamWindow(20), StreamWindow(30)), 30}}},
		"lowered below zero": {100, 1000, []turn{{PingPong, 100}, {SendSettings(StreamWindow(40)), 100}, {GrantStream(60), 100}, {GrantStream(5), 105}}},
	} {
		for kind, wrap := range map[string]func(io.Reader) io.Reader{"in memory": func(r io.Reader) io.Reader { return r }, "streamed": Streamed} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					p, c := DrivenHTTP2(t, H2Bubble, StreamWindow(tc.window))
					payload := countingText(tc.size)
					reply := p.Start(p.Request(http.MethodPost, "/", wrap(strings.NewReader(payload))))
					c.Play(BeStingy, TakeHead)
					for i, turn := range tc.turns {
						c.Play(turn.step)
						if c.Quiesce(); len(c.Request.Body) != turn.sent || c.Request.Complete {
							t.Fatalf("after turn %d the server has %d bytes (complete: %v), want %d", i, len(c.Request.Body), c.Request.Complete, turn.sent)
						}
					}
					c.Play(GrantConn(tc.size), GrantStream(tc.size), TakeBody, AnswerHonestly)
					WantReply{Body: "/" + payload}.Check(t, Await(t, reply))
				})
			})
		}
	}
}

func TestHTTP2UploadEndsWithNoWindowLeft(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m, StreamWindow(7))
		reply := p.Start(p.Request(http.MethodPost, "/", Streamed(strings.NewReader("payload"))))
		c.Play(BeStingy, ServeOne)
		WantReply{Body: "/payload"}.Check(t, Await(t, reply))
	})
}

func TestHTTP2UploadsShareTheConnectionWindow(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m, StreamWindow(20_000))
		c.Release()
		payload := countingText(200_000)
		var replies []<-chan PeerReply
		for i := range 8 {
			replies = append(replies, p.Start(p.Request(http.MethodPost, fmt.Sprint("/", i), strings.NewReader(payload))))
		}
		for i, reply := range replies {
			WantReply{Body: fmt.Sprint("/", i, payload)}.Check(t, Await(t, reply))
		}
	})
}

func TestHTTP2BlockedUploadHoldsNobodyUp(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m, StreamWindow(100))
		blocked := p.Start(p.Request(http.MethodPost, "/blocked", EndlessUpload{}))
		c.Play(BeStingy, TakeHead, AwaitUpload(100))
		first := c.Request
		other := p.Start(p.Request(http.MethodPost, "/other", strings.NewReader("payload")))
		c.Play(ServeOne)
		WantReply{Body: "/otherpayload"}.Check(t, Await(t, other))
		c.PlayOn(first, SendReset(http2.ErrCodeInternal))
		WantReply{Error: "INTERNAL_ERROR"}.Check(t, Await(t, blocked))
	})
}

// Window that a stream had claimed but not used must not be lost with it.
func TestHTTP2CancelledUploadsLeakNoWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := DrivenHTTP2(t, H2Bubble, StreamWindow(1000))
		c.Play(BeStingy)
		for range 10 {
			req, cancel := p.Cancellable(http.MethodPost, "/", EndlessUpload{})
			reply := p.Start(req)
			c.Play(TakeHead, AwaitUpload(1000))
			cancel()
			WantCanceled(t, Await(t, reply))
			c.Play(AwaitReset(http2.ErrCodeCancel))
		}
		p.Start(p.Request(http.MethodPost, "/", EndlessUpload{}))
		c.Play(TakeHead, GrantStream(1<<20))
		if c.Quiesce(); c.ConnFlow.Received != InitialWindow {
			t.Errorf("the client used %d bytes of a window of %d", c.ConnFlow.Received, InitialWindow)
		}
	})
}

// The peer itself blames a frame that is larger than it allows.
func TestHTTP2FrameSizeFollowsSettings(t *testing.T) {
	frameSize := func(n uint32) http2.Setting { return http2.Setting{ID: http2.SettingMaxFrameSize, Val: n} }
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m, frameSize(1<<20), StreamWindow(1<<20))
		c.Play(GrantConn(1 << 20))
		for _, size := range []uint32{1 << 20, InitialFrameSize} {
			c.Play(SendSettings(frameSize(size)), AwaitSettingsAck)
			reply := p.Start(p.Request(http.MethodPost, "/", bytes.NewReader(LargeUpload[:200_000])))
			c.Play(TakeRequest, AnswerWith(200, ""))
			WantReply{}.Check(t, Await(t, reply))
		}
	})
}

const unreadPerStream = 256 << 10

// fillWindow sends as much on the current stream as the client allows.
func fillWindow(c *PeerConn) {
	for c.Play(PingPong); c.Room() > 0; c.Play(PingPong) {
		SendData(string(LargeUpload[:c.Room()]))(c)
	}
}

func TestHTTP2UnreadStreamsDoNotStallTheOthers(t *testing.T) {
	EachMedium(t, []Medium{{Mode: H2, Carrier: BareSocket}, H2Bubble}, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		for range 40 {
			head := p.Open(p.Request(http.MethodGet, "/unread", nil))
			c.Play(TakeRequest, SendOK(), fillWindow)
			defer Await(t, head).Response.Body.Close()
			if sent := c.Request.Flow.Sent; sent > unreadPerStream {
				t.Fatalf("the client holds %d bytes of a stream that was never read", sent)
			}
		}
		payload := countingText(1 << 20)
		reply := p.StartGet("/")
		c.Play(TakeRequest, AnswerWith(200, payload))
		WantReply{Body: payload}.Check(t, Await(t, reply))
	})
}

func TestHTTP2DiscardedDataReturnsItsWindow(t *testing.T) {
	const connWindow = 128 << 10
	piece := SendRawData(strings.Repeat("x", 16_000))
	padding := func(c *PeerConn) {
		for range 60 {
			c.WriteData(nil, make([]byte, 255))
		}
	}
	for name, tc := range map[string]struct{ beforeClose, afterClose PeerScript }{
		"buffered at Close":   {beforeClose: PeerScript{SendOK(), piece}},
		"ended but unread":    {beforeClose: PeerScript{SendOK(), piece, EndStream}},
		"sent after Close":    {beforeClose: PeerScript{SendOK()}, afterClose: PeerScript{AwaitReset(http2.ErrCodeCancel), piece}},
		"reset by the server": {beforeClose: PeerScript{SendOK(), piece, SendReset(http2.ErrCodeInternal)}},
		"beyond the length":   {beforeClose: PeerScript{SendOK("content-length", "1"), piece}},
		"before the head":     {beforeClose: PeerScript{piece}},
		"padding":             {beforeClose: PeerScript{SendOK(), padding, EndStream}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H2Bubble, PeerScript{ServeOne, HandOver})
				p.Transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerConnection: connWindow}
				p.WantHonest("/warm")
				c := p.Accept()
				for round := 0; c.ConnFlow.Sent < 5*connWindow; round++ {
					if c.Quiesce(); c.ConnRoom() < 16_000 {
						t.Fatalf("after %d streams the connection's window is down to %d", round, c.ConnRoom())
					}
					head := p.Open(p.Request(http.MethodGet, "/", nil))
					c.Play(TakeRequest, Together(tc.beforeClose...), PingPong)
					if reply := Await(t, head); reply.Err == nil {
						reply.Response.Body.Close()
					}
					c.Play(tc.afterClose...)
				}
				if c.Quiesce(); c.ConnRoom() > connWindow+InitialWindow {
					t.Errorf("the connection's window has grown to %d", c.ConnRoom())
				}
			})
		})
	}
}

func TestHTTP2PaddingReturnsTheStreamsWindow(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		const frames = 3 * unreadPerStream / 256
		padded := func(c *PeerConn) {
			for range frames {
				c.Until(func() bool { return c.Room() > 256 })
				c.WriteData([]byte("x"), make([]byte, 255))
			}
		}
		p := StartPeer(t, m, PeerScript{TakeRequest, SendOK(), padded, EndStream})
		WantReply{Body: strings.Repeat("x", frames)}.Check(t, Await(t, p.StartGet("/")))
	})
}

func TestHTTP2DataBeyondTheWindowIsAnError(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		// Up to the size of net/http's window, a server that ignores ours does no harm.
		allowed := slices.Repeat(PeerScript{SendRawData(string(LargeUpload[:InitialFrameSize]))}, 4<<20/InitialFrameSize)
		head := p.Open(p.Request(http.MethodGet, "/", nil))
		c.Play(TakeRequest, SendOK(), Together(allowed...), SendRawData("x"), AwaitReset(http2.ErrCodeFlowControl))
		got := Await(t, head).Finish()
		WantReply{Error: "FLOW_CONTROL_ERROR"}.Check(t, got)
		AssertEqual(t, "bytes before the error", len(got.Body), 4<<20)
	})
}

// widened opens a stream whose reader keeps up with 300 KB and then stops.
func widened(t *testing.T, p *Peer, c *PeerConn) io.Reader {
	const size = 300_000
	head := p.Open(p.Request(http.MethodGet, "/", nil))
	c.Play(TakeRequest, SendOK())
	body := Await(t, head).Response.Body
	t.Cleanup(func() { body.Close() })
	go io.CopyN(io.Discard, body, size)
	c.Play(SendData(string(LargeUpload[:size])))
	c.Quiesce()
	return body
}

func TestHTTP2QuietStreamsKeepNoWindowFromOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const roundTrip, size = 90 * time.Millisecond, 20_000_000
		p := StartPeer(t, H2Bubble, PeerScript{func(*PeerConn) { time.Sleep(roundTrip) }, ServeOne, HandOver})
		p.WantHonest("/warm")
		c := p.Accept()
		for range 20 {
			widened(t, p, c)
		}
		done := FetchInBackground(&http.Client{Transport: p.Transport}, p.Request(http.MethodGet, "/", nil))
		c.Play(TakeRequest, SendOK())
		trips := 0
		for ; c.Request.Flow.Sent < size; trips++ {
			time.Sleep(roundTrip)
			for left := c.Room(); left > 0; left -= InitialFrameSize {
				c.WriteData(LargeUpload[:min(left, InitialFrameSize)], nil)
				synctest.Wait()
			}
			c.Quiesce()
		}
		c.Play(EndStream)
		if err := Await(t, done); err != nil || trips > 4 {
			t.Errorf("the download took %d round trips, and ended with %v", trips, err)
		}
	})
}

func TestHTTP2WindowsNarrowWhileTooMuchIsBuffered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := DrivenHTTP2(t, H2Bubble)
		first := widened(t, p, c)
		firstRequest := c.Request
		for buffered := 0; buffered < 65<<20; buffered += c.Request.Flow.Sent - 300_000 {
			widened(t, p, c)
			c.Play(fillWindow)
		}
		if widened(t, p, c); c.Room() > unreadPerStream {
			t.Errorf("over the budget, a new stream's window grew to %d", c.Room())
		}
		go io.Copy(io.Discard, first)
		c.PlayOn(firstRequest, SendData(string(LargeUpload[:5<<20])))
		if c.Quiesce(); c.Room() > unreadPerStream {
			t.Errorf("over the budget, a wide window stayed at %d", c.Room())
		}
	})
}

func TestHTTP2FinishedResponsesHoldNoStreamOrWindow(t *testing.T) {
	for _, strict := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p := StartPeer(t, H2Bubble, PeerScript{Greet(MaxStreams(2))})
			p.Transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerConnection: 64 << 10, StrictMaxConcurrentRequests: strict}
			p.Transport.MaxConnsPerHost = 1
			payload := countingText(30_000)
			var unread []PeerReply
			for range 100 {
				unread = append(unread, Await(t, p.Open(p.Request(http.MethodPost, "/", strings.NewReader(payload)))))
			}
			for _, reply := range unread {
				WantReply{Body: "/" + payload}.Check(t, reply.Finish())
			}
		})
	}
}
