package testkit

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"time"
)

// Pause does nothing for d: it neither reads nor answers a ping.
func Pause(d time.Duration) PeerStep {
	return func(*PeerConn) { time.Sleep(d) }
}

// Repeat plays steps n times.
func Repeat(n int, steps ...PeerStep) PeerStep {
	return func(c *PeerConn) {
		for range n {
			c.Play(steps...)
		}
	}
}

// TakeBodySlowly is TakeBody with a pause after every size bytes.
func TakeBodySlowly(size int, pause time.Duration) PeerStep {
	return func(c *PeerConn) {
		req := c.Request
		if c.Peer.IsHTTP2() {
			for !req.Complete && req.Reset == nil {
				goal := len(req.Body) + size
				c.Until(func() bool { return len(req.Body) >= goal || req.Complete || req.Reset != nil })
				time.Sleep(pause)
			}
			return
		}
		var body bytes.Buffer
		var err error
		for err == nil {
			_, err = io.CopyN(&body, req.h1.Body, int64(size))
			time.Sleep(pause)
		}
		req.Body = body.Bytes()
		req.Complete = err == io.EOF
	}
}

// TakeBytes reads n bytes that are not HTTP, and drops them.
func TakeBytes(n int) PeerStep {
	return func(c *PeerConn) {
		_, err := c.in.Discard(n)
		c.Check(err)
	}
}

// StartTLS makes an HTTP/1 peer the origin at the far end of a tunnel: later
// steps run inside TLS. It offers the given ALPN protocols.
func StartTLS(protocols ...string) PeerStep {
	return func(c *PeerConn) {
		c.Conn = tls.Server(c.Conn, &tls.Config{Certificates: []tls.Certificate{ServerCert}, NextProtos: protocols})
		c.in = bufio.NewReader(c.Conn)
	}
}
