package http2_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
	"golang.org/x/net/http2"
)

// blockWrites fills the connection with an upload that the server is not yet reading.
func blockWrites(t *testing.T) (*Peer, *PeerConn) {
	p, c := DrivenHTTP2(t, H2Bubble, StreamWindow(1<<30))
	c.Play(BeStingy, GrantConn(1<<30), PingPong)
	p.Start(p.Request(http.MethodPost, "/blocker", bytes.NewReader(LargeUpload[:2<<20])))
	c.Play(TakeHead)
	synctest.Wait()
	return p, c
}

func TestRequestCancelledBehindABlockedWriteIsNeverSent(t *testing.T) {
	for name, body := range map[string]func() io.Reader{
		"no body":   func() io.Reader { return nil },
		"in memory": func() io.Reader { return strings.NewReader("payload") },
		"streamed":  func() io.Reader { return Streamed(strings.NewReader("payload")) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, c := blockWrites(t)
				for range 10 {
					req, cancel := p.Cancellable(http.MethodPost, "/cancelled", body())
					reply := p.Start(req)
					time.Sleep(time.Millisecond)
					cancel()
					WantCanceled(t, Await(t, reply))
				}
				c.Release(TakeBody, AnswerWith(200, ""))
				p.WantNext(true)
				p.WantArrivals("/cancelled")
			})
		})
	}
}

func TestRestOfAnUploadCancelledBehindABlockedWriteIsNeverSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := DrivenHTTP2(t, H2Bubble, StreamWindow(1<<30))
		c.Play(BeStingy, GrantConn(1<<30), PingPong)
		body, feed := io.Pipe()
		req, cancel := p.Cancellable(http.MethodPost, "/cancelled", body)
		reply := p.Start(req)
		cancelled := c.Take()
		p.Start(p.Request(http.MethodPost, "/blocker", bytes.NewReader(LargeUpload[:300<<10])))
		synctest.Wait()
		Must(io.WriteString(feed, "payload"))
		feed.Close()
		synctest.Wait()
		cancel()
		WantCanceled(t, Await(t, reply))
		c.PlayOn(cancelled, AwaitReset(http2.ErrCodeCancel))
		AssertEqual(t, "body", string(cancelled.Body), "")
	})
}

func TestRequestBehindABlockedWriteIsResentWhenTheConnectionEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := blockWrites(t)
		reply := p.Start(p.Request(http.MethodPost, "/queued", strings.NewReader("payload")))
		synctest.Wait()
		c.Play(CloseSocket)
		WantReply{Body: "/queuedpayload"}.Check(t, Await(t, reply))
		p.WantArrivals("/queued", 1)
	})
}

func TestSmallPostPassesLargeUploads(t *testing.T) {
	const uploads, grant = 16, 16 << 10
	for name, window := range map[string]int{"blocked by the connection's window": 0, "blocked by the network": 1 << 30} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, c := DrivenHTTP2(t, H2Bubble, StreamWindow(1<<30))
				c.Play(BeStingy, GrantConn(window+1), PingPong)
				var large []*PeerRequest
				for range uploads {
					p.Start(p.Request(http.MethodPost, "/large", EndlessUpload{}))
					large = append(large, c.Take())
				}
				synctest.Wait()
				before := c.ConnFlow.Received
				p.Start(p.Request(http.MethodPost, "/small", Streamed(strings.NewReader("payload"))))
				synctest.Wait()
				// readOn reads a little more, as a slow server would.
				readOn := func() {
					target := c.ConnFlow.Received + grant/2
					c.Play(GrantConn(grant))
					c.Until(func() bool { return c.ConnFlow.Received >= target })
					synctest.Wait()
				}
				for len(c.Untaken) == 0 || !c.Untaken[0].Complete {
					readOn()
				}
				// With the network blocked, the pipe holds 256 KiB and a batch 128 KiB.
				allowed := min(window, 700<<10) + 3*grant + InitialWindow
				if ahead := c.ConnFlow.Received - before; ahead > allowed {
					t.Errorf("%d bytes went ahead of it, want at most %d", ahead, allowed)
				}
				for _, upload := range large {
					upload.Body = nil
				}
				for end := c.ConnFlow.Received + 8<<20; c.ConnFlow.Received < end; {
					readOn()
				}
				for i, upload := range large {
					if got := len(upload.Body); got < 8<<20/uploads/2 {
						t.Errorf("upload %d has had only %d bytes of 8 MiB", i, got)
					}
				}
			})
		})
	}
}

// The server applies its new settings when it reads their acknowledgement.
func TestQueuedRequestKeepsToTheSettingsThatAdmittedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := blockWrites(t)
		reply := p.Start(p.Request(http.MethodPost, "/", strings.NewReader("payload")))
		synctest.Wait()
		c.Play(SendSettings(StreamWindow(1), MaxStreams(1)))
		synctest.Wait()
		c.Play(ServeOne, AwaitSettingsAck)
		WantReply{Body: "/payload"}.Check(t, Await(t, reply))
	})
}

func TestLateAnswersToCancelledRequestsAreNoFlood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := DrivenHTTP2(t, H2Bubble)
		bystander := p.Start(p.Request(http.MethodPost, "/bystander", nil))
		waiting := c.Take()
		for range 4000 {
			req, cancel := p.Cancellable(http.MethodGet, "/", nil)
			reply := p.Start(req)
			c.Play(TakeRequest)
			cancel()
			WantCanceled(t, Await(t, reply))
			c.Play(SendOK(), GrantStream(1), EndStream, SendReset(http2.ErrCodeStreamClosed))
		}
		c.PlayOn(waiting, AnswerHonestly)
		WantReply{Body: "/bystander"}.Check(t, Await(t, bystander))
	})
}

func TestFramesThatCostNoMemoryAreNoFlood(t *testing.T) {
	for name, step := range map[string]PeerStep{
		"PING":          PingPong,
		"WINDOW_UPDATE": GrantConn(1),
		"empty DATA":    SendRawData(""),
		"unknown":       SendFrame(0xee, 0, 0, ""),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H2Bubble, slices.Concat(PeerScript{TakeRequest, SendOK()}, slices.Repeat(PeerScript{step}, 12_000), PeerScript{EndStream}))
				WantReply{}.Check(t, Await(t, p.StartGet("/")))
			})
		})
	}
}

func TestPanicInAHeaderHookLeaksNoStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := DrivenHTTP2(t, H2Bubble)
		trace := &httptrace.ClientTrace{WroteHeaderField: func(string, []string) { panic("in the hook") }}
		func() {
			defer func() { AssertEqual(t, "panic", fmt.Sprint(recover()), "in the hook") }()
			p.Do(WithTrace(p.Request(http.MethodGet, "/panics", nil), trace))
		}()
		c.Quiesce()
		p.WantArrivals("/panics")
	})
}

// A caller may write for itself only while that cannot block. Here the server
// reads nothing, and each request is alone on the connection.
func TestLoneRequestsStayCancellableAsTheSocketFills(t *testing.T) {
	p, c := DrivenHTTP2(t, Medium{Mode: H2C, Carrier: BareSocket}, StreamWindow(1<<30))
	c.Play(GrantConn(1<<30), PingPong)
	for range 2000 {
		req, cancel := p.Cancellable(http.MethodPost, "/", bytes.NewReader(LargeUpload[:8<<10]))
		WantCanceled(t, Await(t, p.Start(WithTrace(req, &httptrace.ClientTrace{WroteHeaders: cancel}))))
	}
}

func TestClosingBlockedConnectionsTakesOneLingerTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble).OnOtherConns(Greet(MaxStreams(1), StreamWindow(1<<30)), GrantConn(1<<30), HandOver)
		for range 20 {
			p.Start(p.Request(http.MethodPost, "/", EndlessUpload{}))
			p.Accept()
			synctest.Wait()
		}
		closed := make(chan error, 1)
		go func() { closed <- p.Transport.Close() }()
		time.Sleep(250 * time.Millisecond)
		WithoutWaiting(t, "Close", func() { <-closed })
	})
}
