package sluice_test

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
		step peerStep
		sent int // in all, once the client has reacted
	}
	for name, tc := range map[string]struct {
		window uint32
		size   int
		turns  []turn
	}{
		"stream window":      {10, 1000, []turn{{pingPong, 10}, {grantConn(500), 10}, {grantStream(1), 11}, {grantStream(89), 100}}},
		"closed at first":    {0, 5, []turn{{pingPong, 0}, {grantStream(4), 4}}},
		"connection window":  {1 << 20, 100_000, []turn{{pingPong, initialWindow}, {grantStream(500), initialWindow}, {grantConn(7), initialWindow + 7}}},
		"raised by SETTINGS": {10, 1000, []turn{{pingPong, 10}, {sendSettings(streamWindow(25)), 25}}},
		"last setting wins":  {10, 1000, []turn{{pingPong, 10}, {sendSettings(streamWindow(20), streamWindow(30)), 30}}},
		"lowered below zero": {100, 1000, []turn{{pingPong, 100}, {sendSettings(streamWindow(40)), 100}, {grantStream(60), 100}, {grantStream(5), 105}}},
	} {
		for kind, wrap := range map[string]func(io.Reader) io.Reader{"in memory": func(r io.Reader) io.Reader { return r }, "streamed": streamed} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					p, c := drivenHTTP2(t, h2Bubble, streamWindow(tc.window))
					payload := countingText(tc.size)
					reply := p.start(p.request(http.MethodPost, "/", wrap(strings.NewReader(payload))))
					c.play(beStingy, takeHead)
					for i, turn := range tc.turns {
						c.play(turn.step)
						if c.quiesce(); len(c.req.body) != turn.sent || c.req.complete {
							t.Fatalf("after turn %d the server has %d bytes (complete: %v), want %d", i, len(c.req.body), c.req.complete, turn.sent)
						}
					}
					c.play(grantConn(tc.size), grantStream(tc.size), takeBody, answerHonestly)
					wantReply{Body: "/" + payload}.check(t, await(t, reply))
				})
			})
		}
	}
}

func TestHTTP2UploadEndsWithNoWindowLeft(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m, streamWindow(7))
		reply := p.start(p.request(http.MethodPost, "/", streamed(strings.NewReader("payload"))))
		c.play(beStingy, serveOne)
		wantReply{Body: "/payload"}.check(t, await(t, reply))
	})
}

func TestHTTP2UploadsShareTheConnectionWindow(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m, streamWindow(20_000))
		c.release()
		payload := countingText(200_000)
		var replies []<-chan peerReply
		for i := range 8 {
			replies = append(replies, p.start(p.request(http.MethodPost, fmt.Sprint("/", i), strings.NewReader(payload))))
		}
		for i, reply := range replies {
			wantReply{Body: fmt.Sprint("/", i, payload)}.check(t, await(t, reply))
		}
	})
}

func TestHTTP2BlockedUploadHoldsNobodyUp(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m, streamWindow(100))
		blocked := p.start(p.request(http.MethodPost, "/blocked", endlessUpload{}))
		c.play(beStingy, takeHead, awaitUpload(100))
		first := c.req
		other := p.start(p.request(http.MethodPost, "/other", strings.NewReader("payload")))
		c.play(serveOne)
		wantReply{Body: "/otherpayload"}.check(t, await(t, other))
		c.playOn(first, sendReset(http2.ErrCodeInternal))
		wantReply{Error: "INTERNAL_ERROR"}.check(t, await(t, blocked))
	})
}

// Window that a stream had claimed but not used must not be lost with it.
func TestHTTP2CancelledUploadsLeakNoWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := drivenHTTP2(t, h2Bubble, streamWindow(1000))
		c.play(beStingy)
		for range 10 {
			req, cancel := p.cancellable(http.MethodPost, "/", endlessUpload{})
			reply := p.start(req)
			c.play(takeHead, awaitUpload(1000))
			cancel()
			wantCanceled(t, await(t, reply))
			c.play(awaitReset(http2.ErrCodeCancel))
		}
		p.start(p.request(http.MethodPost, "/", endlessUpload{}))
		c.play(takeHead, grantStream(1<<20))
		if c.quiesce(); c.connFlow.received != initialWindow {
			t.Errorf("the client used %d bytes of a window of %d", c.connFlow.received, initialWindow)
		}
	})
}

// The peer itself blames a frame that is larger than it allows.
func TestHTTP2FrameSizeFollowsSettings(t *testing.T) {
	frameSize := func(n uint32) http2.Setting { return http2.Setting{ID: http2.SettingMaxFrameSize, Val: n} }
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m, frameSize(1<<20), streamWindow(1<<20))
		c.play(grantConn(1 << 20))
		for _, size := range []uint32{1 << 20, initialFrameSize} {
			c.play(sendSettings(frameSize(size)), awaitSettingsAck)
			reply := p.start(p.request(http.MethodPost, "/", bytes.NewReader(largeUpload[:200_000])))
			c.play(takeRequest, answerWith(200, ""))
			wantReply{}.check(t, await(t, reply))
		}
	})
}

const unreadPerStream = 256 << 10

// fillWindow sends as much on the current stream as the client allows.
func fillWindow(c *peerConn) {
	for c.play(pingPong); c.room() > 0; c.play(pingPong) {
		sendData(string(largeUpload[:c.room()]))(c)
	}
}

func TestHTTP2UnreadStreamsDoNotStallTheOthers(t *testing.T) {
	eachMedium(t, []medium{{h2, bareSocket}, h2Bubble}, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		for range 40 {
			head := p.open(p.request(http.MethodGet, "/unread", nil))
			c.play(takeRequest, sendOK(), fillWindow)
			defer await(t, head).res.Body.Close()
			if sent := c.req.flow.sent; sent > unreadPerStream {
				t.Fatalf("the client holds %d bytes of a stream that was never read", sent)
			}
		}
		payload := countingText(1 << 20)
		reply := p.startGet("/")
		c.play(takeRequest, answerWith(200, payload))
		wantReply{Body: payload}.check(t, await(t, reply))
	})
}

func TestHTTP2DiscardedDataReturnsItsWindow(t *testing.T) {
	const connWindow = 128 << 10
	piece := sendRawData(strings.Repeat("x", 16_000))
	padding := func(c *peerConn) {
		for range 60 {
			c.writeData(nil, make([]byte, 255))
		}
	}
	for name, tc := range map[string]struct{ beforeClose, afterClose peerScript }{
		"buffered at Close":   {beforeClose: peerScript{sendOK(), piece}},
		"ended but unread":    {beforeClose: peerScript{sendOK(), piece, endStream}},
		"sent after Close":    {beforeClose: peerScript{sendOK()}, afterClose: peerScript{awaitReset(http2.ErrCodeCancel), piece}},
		"reset by the server": {beforeClose: peerScript{sendOK(), piece, sendReset(http2.ErrCodeInternal)}},
		"beyond the length":   {beforeClose: peerScript{sendOK("content-length", "1"), piece}},
		"before the head":     {beforeClose: peerScript{piece}},
		"padding":             {beforeClose: peerScript{sendOK(), padding, endStream}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := startPeer(t, h2Bubble, peerScript{serveOne, handOver})
				p.tr.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerConnection: connWindow}
				p.wantHonest("/warm")
				c := p.accept()
				for round := 0; c.connFlow.sent < 5*connWindow; round++ {
					if c.quiesce(); c.connRoom() < 16_000 {
						t.Fatalf("after %d streams the connection's window is down to %d", round, c.connRoom())
					}
					head := p.open(p.request(http.MethodGet, "/", nil))
					c.play(takeRequest, together(tc.beforeClose...), pingPong)
					if reply := await(t, head); reply.err == nil {
						reply.res.Body.Close()
					}
					c.play(tc.afterClose...)
				}
				if c.quiesce(); c.connRoom() > connWindow+initialWindow {
					t.Errorf("the connection's window has grown to %d", c.connRoom())
				}
			})
		})
	}
}

func TestHTTP2PaddingReturnsTheStreamsWindow(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		const frames = 3 * unreadPerStream / 256
		padded := func(c *peerConn) {
			for range frames {
				c.until(func() bool { return c.room() > 256 })
				c.writeData([]byte("x"), make([]byte, 255))
			}
		}
		p := startPeer(t, m, peerScript{takeRequest, sendOK(), padded, endStream})
		wantReply{Body: strings.Repeat("x", frames)}.check(t, await(t, p.startGet("/")))
	})
}

func TestHTTP2DataBeyondTheWindowIsAnError(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		head := p.open(p.request(http.MethodGet, "/", nil))
		c.play(takeRequest, sendOK(), fillWindow, sendRawData("x"))
		c.untilClosedOr(func() bool { return c.req.reset != nil || c.goAway != nil })
		wantReply{Error: "FLOW_CONTROL_ERROR"}.check(t, await(t, head).finish())
	})
}

// A stream whose reader keeps up gets a wider window, and its reader may then stop.
func TestHTTP2WideWindowsAreBounded(t *testing.T) {
	const perStream, shared, streams = 32 << 20, 64 << 20, 24
	synctest.Test(t, func(t *testing.T) {
		p, c := drivenHTTP2(t, h2Bubble)
		total := 0
		for range streams {
			head := p.open(p.request(http.MethodGet, "/", nil))
			c.play(takeRequest, sendOK())
			res := await(t, head).res
			defer res.Body.Close()
			const read = 1 << 20
			go io.CopyN(io.Discard, res.Body, read)
			c.play(sendData(string(largeUpload[:read])))
			c.quiesce()
			if c.room() > perStream+unreadPerStream {
				t.Errorf("one stream's window is %d", c.room())
			}
			total += c.room()
		}
		if total <= streams*unreadPerStream || total > streams*unreadPerStream+shared {
			t.Errorf("the windows add up to %d, want them widened by at most %d", total, shared)
		}
	})
}

// Streams that were fast once must not keep the shared budget from those that are fast now.
func TestHTTP2SlowStreamGivesItsWideWindowBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := drivenHTTP2(t, h2Bubble)
		head := p.open(p.request(http.MethodGet, "/", nil))
		c.play(takeRequest, sendOK())
		res := await(t, head).res
		defer res.Body.Close()
		go io.Copy(io.Discard, res.Body)
		c.play(sendData(string(largeUpload[:1<<20])))
		if c.quiesce(); c.room() <= unreadPerStream {
			t.Fatalf("a fast stream's window is only %d", c.room())
		}
		for range 40 {
			time.Sleep(time.Second)
			c.play(sendData(string(largeUpload[:128<<10])))
		}
		if c.quiesce(); c.room() > unreadPerStream {
			t.Errorf("a slow stream's window is still %d", c.room())
		}
	})
}

// A server that reads an upload in small pieces may return window for each.
func TestHTTP2EarnedWindowUpdatesAreNoFlood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, piece = 4 << 20, 256
		p, c := drivenHTTP2(t, h2Bubble, streamWindow(size))
		c.play(beStingy, grantConn(size))
		reply := p.start(p.request(http.MethodPost, "/", bytes.NewReader(largeUpload[:size])))
		c.play(takeRequest)
		c.play(slices.Repeat(peerScript{grantConn(piece)}, size/piece)...)
		c.play(answerWith(200, "ok"))
		wantReply{Body: "ok"}.check(t, await(t, reply))
	})
}
