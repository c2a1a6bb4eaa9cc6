package sluice_test

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"time"

	"github.com/sluice/sluice/codec/socket"
)

// A peerConn is the server's end of one connection.
type peerConn struct {
	peer   *peer
	index  int
	socket net.Conn // beneath TLS
	cork   *corkedConn
	conn   net.Conn
	in     *bufio.Reader
	byTest bool // handed over, so an I/O error fails the test

	req      *peerRequest // the request that steps act on
	*h2State              // nil before the HTTP/2 greeting
}

// A peerRequest is a request as far as the peer has read it.
type peerRequest struct {
	path     string
	body     []byte
	complete bool // its body was ended properly

	h1 *http.Request
	h2Stream
}

func (c *peerConn) run(script peerScript) {
	defer func() {
		if c.byTest {
			c.peer.handed <- c
		} else {
			c.socket.Close()
		}
	}()
	c.play(script...)
	for {
		c.play(takeRequest, answerHonestly)
	}
}

// play performs steps in turn.
func (c *peerConn) play(steps ...peerStep) {
	c.peer.t.Helper()
	for _, step := range steps {
		if c.byTest {
			c.socket.SetDeadline(time.Now().Add(watchdog))
		}
		step(c)
	}
}

// playOn performs steps on one of the connection's requests.
func (c *peerConn) playOn(req *peerRequest, steps ...peerStep) {
	c.peer.t.Helper()
	c.req = req
	c.play(steps...)
}

// take reads the next request's head.
func (c *peerConn) take() *peerRequest {
	c.peer.t.Helper()
	c.play(takeHead)
	return c.req
}

// release gives a connection back from the test, to a script.
func (c *peerConn) release(steps ...peerStep) {
	c.byTest = false
	c.socket.SetDeadline(time.Time{})
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.run(steps)
	}()
	c.peer.t.Cleanup(func() {
		c.socket.Close()
		<-done
	})
}

// settle lets the transport see what the peer has just done to its one idle
// HTTP/1 connection. The fast path needs no time, since it asks the kernel
// before each reuse. The portable path learns of it from a pending read.
func (c *peerConn) settle() {
	p := c.peer
	p.t.Helper()
	switch {
	case p.carrier == bubblePipe:
		time.Sleep(time.Second) // less than the pool's own checks are apart
	case p.carrier == wrappedSocket || socket.Wrap(c.socket).SendCapacity() == 0:
		eventually(p.t, "the idle connection to be dropped", func() bool { return p.tr.Stats().Total.HTTP1.Idle == 0 })
	}
}

// check ends the script if err is set. A client may hang up on a script at any
// time, but not on the test.
func (c *peerConn) check(err error) {
	if err == nil {
		return
	}
	if c.byTest {
		c.peer.t.Fatalf("connection %d: %v", c.index, err)
	}
	runtime.Goexit()
}

func (c *peerConn) noteArrival(path string) {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	c.peer.arrivals = append(c.peer.arrivals, peerArrival{c.index, path})
}

// takeHead reads the head of the next request, which later steps act on.
func takeHead(c *peerConn) {
	if c.peer.isHTTP2() {
		c.until(func() bool { return len(c.untaken) > 0 })
		c.req, c.untaken = c.untaken[0], c.untaken[1:]
		return
	}
	req, err := http.ReadRequest(c.in)
	c.check(err)
	c.req = &peerRequest{path: req.URL.Path, h1: req}
	c.noteArrival(req.URL.Path)
}

// takeBody reads the request's body until it ends or is broken off.
func takeBody(c *peerConn) {
	req := c.req
	if c.peer.isHTTP2() {
		c.untilClosedOr(func() bool { return req.complete || req.reset != nil })
		return
	}
	body, err := io.ReadAll(req.h1.Body)
	req.body, req.complete = body, err == nil
	if isPeerTimeout(err) {
		c.check(err)
	}
}

func isPeerTimeout(err error) bool {
	var netErr net.Error
	return errors.As(err, &netErr) && netErr.Timeout()
}

func takeRequest(c *peerConn) { c.play(takeHead, takeBody) }

// answerHonestly answers a complete request with its path and body.
func answerHonestly(c *peerConn) {
	if c.req.complete {
		answerWith(http.StatusOK, c.req.path+string(c.req.body))(c)
	}
}

func serveOne(c *peerConn) { c.play(takeRequest, answerHonestly) }

// answerWith sends a whole, well-formed response.
func answerWith(status int, body string) peerStep {
	return func(c *peerConn) {
		if c.peer.isHTTP2() {
			c.play(sendHead(":status", fmt.Sprint(status)), sendData(body), endStream)
			return
		}
		head := fmt.Sprintf("HTTP/1.1 %d %s\r\nContent-Length: %d\r\n\r\n", status, http.StatusText(status), len(body))
		if c.req.h1.Method == http.MethodHead {
			say(head)(c)
		} else {
			say(head + body)(c)
		}
	}
}

// say sends each of parts in a write, and so a TLS record, of its own.
func say(parts ...string) peerStep {
	return func(c *peerConn) {
		for _, part := range parts {
			_, err := io.WriteString(c.conn, part)
			c.check(err)
		}
	}
}

// hangUp ends the peer's side in good order, and waits for the client to
// close. A plain close would become a reset if any byte were unread.
func hangUp(c *peerConn) {
	if secure, ok := c.conn.(*tls.Conn); ok {
		secure.CloseWrite()
		c.socket.SetDeadline(time.Time{})
	}
	cutOff(c)
}

// cutOff is hangUp without TLS's closing alert.
func cutOff(c *peerConn) {
	if tcp, ok := c.socket.(*net.TCPConn); ok {
		tcp.CloseWrite()
		io.Copy(io.Discard, tcp)
	}
	closeSocket(c)
}

// resetSocket closes with a TCP reset, if the connection is a socket.
func resetSocket(c *peerConn) {
	if tcp, ok := c.socket.(*net.TCPConn); ok {
		tcp.SetLinger(0)
	}
	closeSocket(c)
}

func closeSocket(c *peerConn) {
	c.socket.Close()
	if !c.byTest {
		runtime.Goexit()
	}
}

// awaitClose discards what the client sends until it closes the connection.
func awaitClose(c *peerConn) {
	if _, err := io.Copy(io.Discard, c.in); isPeerTimeout(err) {
		c.check(fmt.Errorf("the client kept the connection open: %w", err))
	}
	closeSocket(c)
}

// An endlessUpload is a request body of zeros that never ends.
type endlessUpload struct{}

func (endlessUpload) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// streamed hides a reader's type, so that its length is unknown and the
// request has no GetBody.
func streamed(r io.Reader) io.Reader { return struct{ io.Reader }{r} }

// A corkedConn holds writes back, so that several TLS records arrive together.
type corkedConn struct {
	net.Conn
	held *bytes.Buffer // nil when not corked
}

func (c *corkedConn) Write(p []byte) (int, error) {
	if c.held != nil {
		return c.held.Write(p)
	}
	return c.Conn.Write(p)
}

// together sends what steps write, in one write to the socket.
func together(steps ...peerStep) peerStep {
	return func(c *peerConn) {
		held := new(bytes.Buffer)
		c.cork.held = held
		c.play(steps...)
		c.cork.held = nil
		_, err := held.WriteTo(c.socket)
		c.check(err)
	}
}
