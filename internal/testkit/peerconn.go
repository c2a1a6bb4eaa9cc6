package testkit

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
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/codec/socket"
)

// A PeerConn is the server's end of one connection.
type PeerConn struct {
	Peer   *Peer
	index  int
	socket net.Conn // beneath TLS
	cork   *corkedConn
	Conn   net.Conn
	in     *bufio.Reader
	byTest bool // handed over, so an I/O error fails the test

	Request  *PeerRequest // the request that steps act on
	*H2State              // nil before the HTTP/2 greeting
}

// A PeerRequest is a request as far as the peer has read it.
type PeerRequest struct {
	Path     string
	Body     []byte
	Complete bool // its body was ended properly

	h1 *http.Request
	H2Stream
}

func (c *PeerConn) run(script PeerScript) {
	defer func() {
		if c.byTest {
			c.Peer.handed <- c
		} else {
			c.socket.Close()
		}
	}()
	c.Play(script...)
	for {
		c.Play(TakeRequest, AnswerHonestly)
	}
}

// Play performs steps in turn.
func (c *PeerConn) Play(steps ...PeerStep) {
	c.Peer.T.Helper()
	for _, step := range steps {
		if c.byTest {
			c.socket.SetDeadline(time.Now().Add(Watchdog))
		}
		step(c)
	}
}

// PlayOn performs steps on one of the connection's requests.
func (c *PeerConn) PlayOn(req *PeerRequest, steps ...PeerStep) {
	c.Peer.T.Helper()
	c.Request = req
	c.Play(steps...)
}

// Take reads the next request's head.
func (c *PeerConn) Take() *PeerRequest {
	c.Peer.T.Helper()
	c.Play(TakeHead)
	return c.Request
}

// Release gives a connection back from the test, to a script.
func (c *PeerConn) Release(steps ...PeerStep) {
	c.byTest = false
	c.socket.SetDeadline(time.Time{})
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.run(steps)
	}()
	c.Peer.T.Cleanup(func() {
		c.socket.Close()
		<-done
	})
}

// Settle lets the transport see what the peer has just done to its one idle
// HTTP/1 connection. The fast path needs no time, since it asks the kernel
// before each reuse. The portable path learns of it from a pending read.
func (c *PeerConn) Settle() {
	p := c.Peer
	p.T.Helper()
	switch {
	case p.Carrier == BubblePipe:
		time.Sleep(time.Second) // less than the pool's own checks are apart
	case p.Carrier == WrappedSocket || socket.Wrap(c.socket).SendCapacity() == 0:
		Eventually(p.T, "the idle connection to be dropped", func() bool { return p.Transport.Stats().Total.HTTP1.Idle == 0 })
	}
}

// Check ends the script if err is set. A client may hang up on a script at any
// time, but not on the test.
func (c *PeerConn) Check(err error) {
	if err == nil {
		return
	}
	if c.byTest {
		c.Peer.T.Fatalf("connection %d: %v", c.index, err)
	}
	runtime.Goexit()
}

func (c *PeerConn) noteArrival(path string) {
	c.Peer.mu.Lock()
	defer c.Peer.mu.Unlock()
	c.Peer.arrivals = append(c.Peer.arrivals, PeerArrival{c.index, path})
}

// TakeHead reads the head of the next request, which later steps act on.
func TakeHead(c *PeerConn) {
	if c.Peer.IsHTTP2() {
		c.Until(func() bool { return len(c.Untaken) > 0 })
		c.Request, c.Untaken = c.Untaken[0], c.Untaken[1:]
		return
	}
	req, err := http.ReadRequest(c.in)
	c.Check(err)
	c.Request = &PeerRequest{Path: req.URL.Path, h1: req}
	c.noteArrival(req.URL.Path)
}

// TakeBody reads the request's body until it ends or is broken off.
func TakeBody(c *PeerConn) {
	req := c.Request
	if c.Peer.IsHTTP2() {
		c.UntilClosedOr(func() bool { return req.Complete || req.Reset != nil })
		return
	}
	body, err := io.ReadAll(req.h1.Body)
	req.Body, req.Complete = body, err == nil
	if isPeerTimeout(err) {
		c.Check(err)
	}
}

func isPeerTimeout(err error) bool {
	var netErr net.Error
	return errors.As(err, &netErr) && netErr.Timeout()
}

func TakeRequest(c *PeerConn) { c.Play(TakeHead, TakeBody) }

// AnswerHonestly answers a complete request with its path and body.
func AnswerHonestly(c *PeerConn) {
	if c.Request.Complete {
		AnswerWith(http.StatusOK, c.Request.Path+string(c.Request.Body))(c)
	}
}

func ServeOne(c *PeerConn) { c.Play(TakeRequest, AnswerHonestly) }

// AnswerWith sends a whole, well-formed response.
func AnswerWith(status int, body string) PeerStep {
	return func(c *PeerConn) {
		if c.Peer.IsHTTP2() {
			c.Play(SendHead(":status", fmt.Sprint(status)), SendData(body), EndStream)
			return
		}
		head := fmt.Sprintf("HTTP/1.1 %d %s\r\nContent-Length: %d\r\n\r\n", status, http.StatusText(status), len(body))
		if c.Request.h1.Method == http.MethodHead {
			Say(head)(c)
		} else {
			Say(head + body)(c)
		}
	}
}

// Say sends each of parts in a write, and so a TLS record, of its own.
func Say(parts ...string) PeerStep {
	return func(c *PeerConn) {
		for _, part := range parts {
			_, err := io.WriteString(c.Conn, part)
			c.Check(err)
		}
	}
}

// HangUp ends the peer's side in good order, and waits for the client to
// close. A plain close would become a reset if any byte were unread.
func HangUp(c *PeerConn) {
	if secure, ok := c.Conn.(*tls.Conn); ok {
		secure.CloseWrite()
		c.socket.SetDeadline(time.Time{})
	}
	CutOff(c)
}

// CutOff is HangUp without TLS's closing alert.
func CutOff(c *PeerConn) {
	if tcp, ok := c.socket.(*net.TCPConn); ok {
		tcp.CloseWrite()
		io.Copy(io.Discard, tcp)
	}
	CloseSocket(c)
}

// ResetSocket closes with a TCP reset, if the connection is a socket.
func ResetSocket(c *PeerConn) {
	if tcp, ok := c.socket.(*net.TCPConn); ok {
		tcp.SetLinger(0)
	}
	CloseSocket(c)
}

func CloseSocket(c *PeerConn) {
	c.socket.Close()
	if !c.byTest {
		runtime.Goexit()
	}
}

// AwaitClose discards what the client sends until it closes the connection.
func AwaitClose(c *PeerConn) {
	if _, err := io.Copy(io.Discard, c.in); isPeerTimeout(err) {
		c.Check(fmt.Errorf("the client kept the connection open: %w", err))
	}
	CloseSocket(c)
}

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

// Together sends what steps write, in one write to the socket.
func Together(steps ...PeerStep) PeerStep {
	return func(c *PeerConn) {
		held := new(bytes.Buffer)
		c.cork.held = held
		c.Play(steps...)
		c.cork.held = nil
		_, err := held.WriteTo(c.socket)
		c.Check(err)
	}
}

const (
	WireOK      = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	WireChunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	WirePoison  = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\npoison"
	WireTimeout = "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
)

// Quiesce, in a bubble, reads all that the client is going to send for now.
func (c *PeerConn) Quiesce() {
	for before := -1; before != c.ConnFlow.Received; {
		before = c.ConnFlow.Received
		synctest.Wait()
		c.Play(PingPong)
	}
}

// IgnoreRequests reads frames and answers those that are not requests.
var IgnoreRequests = Forever(TakeHead)

// Forever repeats steps until the connection ends.
func Forever(steps ...PeerStep) PeerStep {
	return func(c *PeerConn) {
		for {
			c.Play(steps...)
		}
	}
}
