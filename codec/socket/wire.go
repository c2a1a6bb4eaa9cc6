package socket

import (
	"crypto/tls"
	"net"
	"sync"
	"time"
)

// TLSRecordSize is the most data that one TLS record holds.
const TLSRecordSize = 16 << 10

// closeNotifyTimeout bounds the wait for a peer that does not read TLS's goodbye.
const closeNotifyTimeout = 250 * time.Millisecond

// A Wire is a whole connection: a socket and the TLS layers above it.
type Wire struct {
	net.Conn       // the top layer
	Socket   *Conn // the bottom one
	closed   sync.Once
}

// NewWire returns a wire with no layer above c.
func NewWire(c net.Conn) *Wire {
	s := Wrap(c)
	return &Wire{Conn: s, Socket: s}
}

// Layered reports whether TLS has been put on top of the socket.
func (w *Wire) Layered() bool { return w.Conn != net.Conn(w.Socket) }

// Public returns the connection as callers' hooks should see it.
func (w *Wire) Public() net.Conn {
	if w.Layered() {
		return w.Conn
	}
	return w.Socket.Conn
}

// Write writes p. If that takes several TLS records, they share system calls.
func (w *Wire) Write(p []byte) (int, error) {
	if len(p) <= TLSRecordSize || !w.Layered() {
		return w.Conn.Write(p)
	}
	w.Socket.cork()
	n, err := w.Conn.Write(p)
	if flushErr := w.Socket.uncork(); err == nil {
		err = flushErr
	}
	return n, err
}

// Close closes the wire politely. Only the first Close or Abort has effect.
func (w *Wire) Close() (err error) {
	w.closed.Do(func() {
		if _, isTLS := w.Public().(*tls.Conn); isTLS {
			defer time.AfterFunc(closeNotifyTimeout, w.cut).Stop()
		}
		err = w.Conn.Close()
	})
	return err
}

// Abort closes the wire without writing to it, which could block, and so
// that a truncated upload does not end in a clean TLS shutdown.
func (w *Wire) Abort() { w.closed.Do(w.cut) }

func (w *Wire) cut() {
	w.Socket.watched.markClosed()
	c := w.Socket.Conn
	if own, ok := c.(*tls.Conn); ok {
		c = own.NetConn()
	}
	c.Close()
}
