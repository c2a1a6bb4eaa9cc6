package socket

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"
)

// TLSRecordSize is the most data that one TLS record holds.
const TLSRecordSize = 16 << 10

// LingerTime is how long the last bytes get to leave, or to arrive, once a
// connection is ending.
const LingerTime = 250 * time.Millisecond

// A Wire is a whole connection: a socket and the TLS layers above it. One
// goroutine may read while another writes.
type Wire struct {
	net.Conn       // the top layer
	Socket   *Conn // the bottom one

	closing atomic.Bool
	reads   atomic.Uint32 // counts the starts and ends of reads, so it is odd during one

	// What AwaitReadable had to take, for the next Read.
	early    [1]byte
	earlyLen int
	earlyErr error
}

// NewWire returns a wire with no layer above c.
func NewWire(c net.Conn) *Wire {
	s := Wrap(c)
	return &Wire{Conn: s, Socket: s}
}

// Layered reports whether TLS has been put on top of the socket.
func (w *Wire) Layered() bool { return w.Conn != net.Conn(w.Socket) }

// isBare reports whether the wire is a bare socket with no layer above it.
func (w *Wire) isBare() bool { return w.Socket.bare != nil && !w.Layered() }

// Public returns the connection as callers' hooks should see it.
func (w *Wire) Public() net.Conn {
	if w.Layered() {
		return w.Conn
	}
	return w.Socket.Conn
}

func (w *Wire) Read(p []byte) (int, error) {
	if len(p) > 0 && (w.earlyLen > 0 || w.earlyErr != nil) {
		n := copy(p, w.early[:w.earlyLen])
		w.earlyLen = 0
		return n, w.earlyErr
	}
	w.reads.Add(1)
	defer w.reads.Add(1)
	return w.Conn.Read(p)
}

// ExpectDownloads makes small reads of long responses cheaper from now on.
// Under TLS that gains nothing.
func (w *Wire) ExpectDownloads() {
	if w.isBare() {
		w.Socket.bare.startPreviews()
	}
}

// AwaitReadable waits, with no buffer, until Read has bytes or an error to
// return. That Read may give as little as one byte, and on rare occasions waits.
func (w *Wire) AwaitReadable() {
	if w.isBare() {
		w.awaitSocket(nil)
		return
	}
	w.earlyLen, w.earlyErr = w.Read(w.early[:])
}

func (w *Wire) awaitSocket(sender Sender) (wasQuiet bool) {
	w.reads.Add(1)
	defer w.reads.Add(1)
	return w.Socket.bare.await(sender)
}

// Write writes p. If that takes several TLS records, they share system calls.
func (w *Wire) Write(p []byte) (int, error) {
	// Inside a proxy's TLS, a handshake's records would pass for data.
	if top, ok := w.Conn.(*tls.Conn); ok && len(p) > TLSRecordSize && top.NetConn() == net.Conn(w.Socket) {
		w.Socket.expected.Store(int64(len(p)))
		defer w.Socket.expected.Store(0)
	}
	return w.Conn.Write(p)
}

// CanSendFile reports whether SendFile may be used.
func (w *Wire) CanSendFile() bool {
	_, ok := w.Public().(io.ReaderFrom)
	return ok
}

// SendFile has the kernel send the next n bytes of f, or as many as it has.
func (w *Wire) SendFile(f *os.File, n int64) (sent int64, err error) {
	const step = 512 << 10 // keeps Uptake moving
	w.Socket.restoreNonblocking()
	for sent < n {
		moved, err := w.Public().(io.ReaderFrom).ReadFrom(io.LimitReader(f, min(step, n-sent)))
		sent += moved
		w.Socket.written.Add(moved)
		if err != nil || moved == 0 {
			return sent, err
		}
	}
	return sent, nil
}

// Uptake returns a number that changes as the peer takes in what is written.
// The kernel wakes a blocked writer only when much of its buffer is free, so
// finished writes alone would make a slow peer look stalled. Any goroutine may
// call it.
func (w *Wire) Uptake() int64 {
	taken := w.Socket.written.Load()
	w.Socket.control(func(fd uintptr) { taken -= int64(unsent(fd)) })
	return taken
}

// WriteFailed makes sure that reads end after a write has failed with err.
// What the peer sent before that stays readable.
func (w *Wire) WriteFailed(err error) {
	// Once the kernel has given up on a socket, its reads end by themselves.
	// A wrapper that only imitates such an error gives no addresses.
	op, ok := errors.AsType[*net.OpError](err)
	if !ok || op.Source == nil || !peerIsGone(op) {
		w.abortIfReadStalls()
	}
}

// abortIfReadStalls aborts the wire once a single read has lasted LingerTime.
func (w *Wire) abortIfReadStalls() {
	before := w.reads.Load()
	time.AfterFunc(LingerTime, func() {
		switch {
		case w.Socket.closed.Load():
		case before%2 == 1 && w.reads.Load() == before:
			w.Abort()
		default:
			w.abortIfReadStalls()
		}
	})
}

// Close closes the wire politely. Only the first call has effect.
func (w *Wire) Close() error {
	if w.closing.Swap(true) {
		return nil
	}
	if own, ok := w.Socket.Conn.(*tls.Conn); ok {
		defer time.AfterFunc(LingerTime, func() { own.NetConn().Close() }).Stop()
	} else if w.Layered() {
		defer time.AfterFunc(LingerTime, w.Abort).Stop()
	}
	return w.Conn.Close()
}

// Abort closes the wire without writing to it, which could block, and so
// that a truncated upload does not end in a clean TLS shutdown.
func (w *Wire) Abort() {
	w.closing.Store(true)
	layer := w.Socket.Conn
	if own, ok := layer.(*tls.Conn); ok {
		layer = own.NetConn()
	}
	w.Socket.closeOnce(layer)
}
