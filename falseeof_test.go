package sluice_test

// io.EOF from a body says that it is whole. These tests have io.EOF turn up
// for other reasons.

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
)

// startEndlessBody answers with "part" of a body that has no length.
func startEndlessBody(c *peerConn) {
	if c.peer.isHTTP2() {
		c.play(sendOK(), sendData("part"))
	} else {
		c.play(say("HTTP/1.1 200 OK\r\n\r\npart"))
	}
}

func TestEOFAsTheCauseOfACancelEndsNoBody(t *testing.T) {
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeRequest, startEndlessBody, awaitClose})
		req := p.request(http.MethodGet, "/", nil)
		ctx, cancel := context.WithCancelCause(req.Context())
		defer cancel(nil)
		reply := await(t, p.open(req.WithContext(ctx)))
		readExactly(t, reply.res.Body, "part")
		cancel(io.EOF)
		wantReply{Error: cutShort}.check(t, reply.finish())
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
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeRequest, startEndlessBody, awaitClose})
		p.wrapConns(func(c net.Conn) net.Conn { return eofConn{c, new(atomic.Bool)} })
		req, cancel := p.cancellable(http.MethodGet, "/", nil)
		reply := await(t, p.open(req))
		readExactly(t, reply.res.Body, "part")
		rest := make(chan peerReply)
		go func() { rest <- reply.finish() }()
		if m.carrier == bubblePipe {
			settle()
		}
		cancel()
		wantCanceled(t, await(t, rest))
	})
}

func TestEOFFromAWriteEndsNoHTTP2Body(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		var failWrites atomic.Bool
		p.wrapConns(func(c net.Conn) net.Conn { return eofConn{c, &failWrites} })
		head := p.open(p.request(http.MethodGet, "/", nil))
		c := p.accept()
		c.play(takeRequest, startEndlessBody, pingPong)
		failWrites.Store(true)
		c.play(say(rawPing))
		wantReply{Error: cutShort}.check(t, await(t, head).finish())
	})
}

// The kernel reports a reset once. If the upload gets it, the read finds a clean end.
func TestResetThatTheUploadMeetsEndsNoBody(t *testing.T) {
	eachMedium(t, h1Sockets, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		body := &spyBody{Reader: endlessUpload{}}
		head := p.open(p.request(http.MethodPost, "/", body))
		c := p.accept()
		c.play(takeHead, startEndlessBody)
		reply := await(t, head)
		c.play(resetSocket)
		body.assertClosedOnce(t)
		wantReply{Error: "connection reset"}.check(t, reply.finish())
	})
}
