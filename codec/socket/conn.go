// Package socket gives the codecs what a net.Conn lacks: to learn without
// blocking that a connection is quiet, to wait for it while holding no buffer,
// and to see a peer take in a long write.
//
// A connection is quiet if the peer has neither closed it nor sent anything
// that is still unread. A bare socket is one of package net's own on Unix,
// which this package reads and writes through its descriptor. Any other
// connection is watched: a goroutine keeps a read pending while it is idle.
//
// It is part of sluice's implementation and may change in any release.
package socket

import (
	"errors"
	"net"
	"sync/atomic"
	"syscall"

	"github.com/sluice/sluice/codec/buffer"
)

// errQuiet ends a read that may not wait. It is a temporary error, so that a
// tls.Conn above stays usable.
var errQuiet error = quietError{}

type quietError struct{}

func (quietError) Error() string   { return "nothing to read" }
func (quietError) Timeout() bool   { return true }
func (quietError) Temporary() bool { return true }

// A readMode says how far a read goes for its bytes. Short of waiting, it ends in errQuiet.
type readMode = uint32

const (
	waitForBytes readMode = iota
	takeArrived           // only what the socket has now
	takeNothing           // not even that, to see what TLS holds by itself
)

// Conn is the layer beneath TLS. One goroutine may read while another writes.
type Conn struct {
	net.Conn
	bare    *bareIO    // nil if the connection is watched
	watched *watchedIO // nil if it is a bare socket

	mode    atomic.Uint32 // a readMode
	written atomic.Int64  // bytes that the connection has accepted
	closed  atomic.Bool

	// TLS writes each record by itself. Records that more will follow are
	// gathered, to share a system call. TLS makes one write at a time, so
	// gathered needs no lock.
	expected atomic.Int64 // the least that is still to come of the present Wire.Write
	gathered *buffer.Buffer
}

// Wrap takes over reading from c.
func Wrap(c net.Conn) *Conn {
	s := &Conn{Conn: c}
	s.bare = newBareIO(s)
	if s.bare == nil {
		s.watched = newWatchedIO(c)
		s.restoreNonblocking()
	}
	return s
}

// SendCapacity returns how much can be written to an idle connection without
// blocking, even if the peer does not read. It is zero if that is unknown.
func (c *Conn) SendCapacity() int {
	if c.bare == nil {
		return 0
	}
	return c.bare.sendCapacity()
}

// Watch keeps a read pending on a connection that is not a bare socket.
func (c *Conn) Watch() {
	if c.watched != nil {
		c.watched.start()
	}
}

func (c *Conn) Read(p []byte) (int, error) {
	mode := c.mode.Load()
	switch {
	case len(p) == 0:
		return 0, nil
	case mode == takeNothing:
		return 0, errQuiet
	case c.bare != nil:
		return c.bare.read(p, mode)
	case mode == takeArrived && !c.watched.ready():
		return 0, errQuiet
	}
	return c.watched.read(p)
}

const (
	maxGathered = 256 << 10
	// applicationData is the first byte of a TLS record that holds data. The
	// other kinds are never gathered, as a handshake may be waiting on them.
	applicationData = 23
)

func (c *Conn) Write(p []byte) (int, error) {
	if c.mode.Load() != waitForBytes {
		// TLS is answering the peer from inside a read that may not block.
		// The answer goes out with the next write.
		c.gather(p, len(p))
		return len(p), nil
	}
	moreFollows := c.expected.Load() > 0 && p[0] == applicationData && c.expected.Add(-int64(len(p))) > 0
	if !moreFollows && c.gathered == nil {
		return c.write(p)
	}
	c.gather(p, maxGathered)
	if moreFollows && len(c.gathered.Room()) >= 2*TLSRecordSize {
		return len(p), nil
	}
	batch := c.gathered
	c.gathered = nil
	defer batch.Free()
	n, err := c.write(batch.B)
	return min(n, len(p)), err
}

func (c *Conn) gather(p []byte, room int) {
	if c.gathered == nil {
		c.gathered = buffer.Get(room)
	}
	c.gathered.B = append(c.gathered.B, p...)
}

// maxWatchedWrite keeps Wire.Uptake moving during a long write.
const maxWatchedWrite = 64 << 10

func (c *Conn) write(p []byte) (sent int, err error) {
	if c.closed.Load() { // Close itself may still be on its way, or have no effect
		return 0, net.ErrClosed
	}
	if c.bare != nil {
		return c.bare.write(p)
	}
	for sent < len(p) && err == nil {
		var n int
		n, err = c.watched.write(p[sent:min(len(p), sent+maxWatchedWrite)])
		sent += n
		c.written.Add(int64(n))
	}
	return sent, err
}

func (c *Conn) Close() error { return c.closeOnce(c.Conn) }

// closeOnce closes layer, which is the dialled connection or one beneath it.
func (c *Conn) closeOnce(layer net.Conn) error {
	if c.closed.Swap(true) {
		return net.ErrClosed
	}
	if c.watched != nil {
		close(c.watched.closed)
	}
	return layer.Close()
}

// NetConn returns the dialled connection, for those who reach c through
// httptrace and [crypto/tls.Conn.NetConn].
func (c *Conn) NetConn() net.Conn { return c.Conn }

// SyscallConn gives the same callers the socket itself.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	if socket := c.innermost(); socket != nil {
		return socket.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}

// innermost looks through the caller's wrappers for the socket. It may return nil.
func (c *Conn) innermost() syscall.Conn {
	const maxWrappers = 16 // a wrapper's NetConn might return the wrapper
	var socket syscall.Conn
	layer := c.Conn
	for range maxWrappers {
		if found, ok := layer.(syscall.Conn); ok {
			socket = found
		}
		wrapper, ok := layer.(interface{ NetConn() net.Conn })
		if !ok {
			break
		}
		layer = wrapper.NetConn()
	}
	return socket
}

// control runs f on the socket's descriptor, if there is one.
func (c *Conn) control(f func(fd uintptr)) {
	if raw, err := c.SyscallConn(); err == nil {
		raw.Control(f)
	}
}

// isNetSocket reports whether c is package net's own. A wrapper may override Read.
func isNetSocket(c any) bool {
	switch c.(type) {
	case *net.TCPConn, *net.UnixConn:
		return true
	}
	return false
}
