package exchange_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

// startEndlessBody answers with "part" of a body that has no length.
func startEndlessBody(c *PeerConn) {
	if c.Peer.IsHTTP2() {
		c.Play(SendOK(), SendData("part"))
	} else {
		c.Play(Say("HTTP/1.1 200 OK\r\n\r\npart"))
	}
}

func TestEOFAsTheCauseOfACancelEndsNoBody(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeRequest, startEndlessBody, AwaitClose})
		req := p.Request(http.MethodGet, "/", nil)
		ctx, cancel := context.WithCancelCause(req.Context())
		defer cancel(nil)
		reply := Await(t, p.Open(req.WithContext(ctx)))
		ReadExactly(t, reply.Response.Body, "part")
		cancel(io.EOF)
		WantReply{Error: CutShort}.Check(t, reply.Finish())
	})
}

// An eofConn reports every failure as io.EOF, as SSH channels do.
type eofConn struct {
	net.Conn
	failWrites *atomic.Bool
}

func (c eofConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil {
		err = io.EOF
	}
	return n, err
}

func (c eofConn) Write(p []byte) (int, error) {
	if c.failWrites.Load() {
		return 0, io.EOF
	}
	return c.Conn.Write(p)
}

func TestEOFFromAnAbortedConnectionEndsNoBody(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeRequest, startEndlessBody, AwaitClose})
		p.WrapConns(func(c net.Conn) net.Conn { return eofConn{c, new(atomic.Bool)} })
		req, cancel := p.Cancellable(http.MethodGet, "/", nil)
		reply := Await(t, p.Open(req))
		ReadExactly(t, reply.Response.Body, "part")
		rest := make(chan PeerReply)
		go func() { rest <- reply.Finish() }()
		if m.Carrier == BubblePipe {
			Settle()
		}
		cancel()
		WantCanceled(t, Await(t, rest))
	})
}

func TestEOFFromAWriteEndsNoHTTP2Body(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		var failWrites atomic.Bool
		p.WrapConns(func(c net.Conn) net.Conn { return eofConn{c, &failWrites} })
		head := p.Open(p.Request(http.MethodGet, "/", nil))
		c := p.Accept()
		c.Play(TakeRequest, startEndlessBody, PingPong)
		failWrites.Store(true)
		c.Play(Say(rawPing))
		WantReply{Error: CutShort}.Check(t, Await(t, head).Finish())
	})
}

// The kernel reports a reset once. If the upload gets it, the read finds a clean end.
func TestResetThatTheUploadMeetsEndsNoBody(t *testing.T) {
	EachMedium(t, H1Sockets, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		body := &SpyBody{Reader: EndlessUpload{}}
		head := p.Open(p.Request(http.MethodPost, "/", body))
		c := p.Accept()
		c.Play(TakeHead, startEndlessBody)
		reply := Await(t, head)
		c.Play(ResetSocket)
		body.AssertClosedOnce(t)
		WantReply{Error: "connection reset"}.Check(t, reply.Finish())
	})
}
