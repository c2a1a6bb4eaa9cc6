package http2_test

import (
	"bytes"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// openWide returns a peer with one connection that allows any amount of data.
func openWide(t *testing.T, configure func(*Peer)) (*Peer, *PeerConn) {
	p := StartPeer(t, H2Bubble, PeerScript{Greet(StreamWindow(1 << 30)), BeStingy, GrantConn(1 << 30), ServeOne, AwaitSettingsAck, HandOver})
	configure(p)
	p.WantHonest("/warm")
	return p, p.Accept()
}

func TestResponseHeaderTimeoutStartsWhenTheRequestIsWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, c := openWide(t, func(p *Peer) { p.Transport.ResponseHeaderTimeout = time.Second })
		p.Start(p.Request(http.MethodPost, "/blocker", bytes.NewReader(LargeUpload[:2<<20])))
		c.Play(TakeHead)
		synctest.Wait()
		queued := p.StartGet("/")
		time.Sleep(5 * time.Second)
		c.Play(TakeRequest)
		time.Sleep(900 * time.Millisecond)
		AssertEqual(t, "requests that ended early", len(queued), 0)
		time.Sleep(200 * time.Millisecond)
		WithoutWaiting(t, "an unanswered request", func() { WantTimeoutError(t, (<-queued).Err) })
	})
}

func TestBodyIdleTimeoutSparesUploadsThatWaitTheirTurn(t *testing.T) {
	const uploads, size = 16, 200 << 10
	for name, connWindow := range map[string]int{"at the connection's window": 1, "at the network": 1 << 30} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H2Bubble, PeerScript{Greet(StreamWindow(1 << 30)), BeStingy, GrantConn(connWindow), ServeOne, HandOver})
				p.Transport.BodyIdleTimeout = time.Second
				p.WantHonest("/warm")
				c := p.Accept()
				var replies []<-chan PeerReply
				for range uploads {
					replies = append(replies, p.Start(p.Request(http.MethodPost, "/", bytes.NewReader(LargeUpload[:size]))))
				}
				// A round of turns takes far longer than the timeout.
				for read := 0; read < uploads*size; {
					time.Sleep(200 * time.Millisecond)
					read += 16 << 10
					c.Play(GrantConn(16 << 10))
					c.Until(func() bool { return c.ConnFlow.Received >= read })
				}
				c.Release(Forever(TakeRequest, AnswerWith(200, "")))
				for _, reply := range replies {
					WantReply{}.Check(t, Await(t, reply))
				}
			})
		})
	}
}

func TestBodyIdleTimeoutFailsAStalledUploadOnABusyConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{Greet(StreamWindow(100)), BeStingy, ServeOne, HandOver})
		p.Transport.BodyIdleTimeout = time.Second
		p.WantHonest("/warm")
		c := p.Accept()
		stalled := p.Start(p.Request(http.MethodPost, "/stalled", EndlessUpload{}))
		c.Play(TakeHead)
		moving := p.Start(p.Request(http.MethodPost, "/moving", EndlessUpload{}))
		c.Play(TakeHead)
		for range 30 {
			time.Sleep(100 * time.Millisecond)
			c.Play(GrantStream(100), PingPong)
		}
		WithoutWaiting(t, "the stalled upload", func() { WantTimeoutError(t, (<-stalled).Err) })
		AssertEqual(t, "moving uploads that ended", len(moving), 0)
	})
}
