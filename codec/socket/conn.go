// Package socket adds one ability to a net.Conn: to learn that nothing is
// waiting to be read, and act on it, before blocking in Read.
//
// On a real socket that costs no system call, because a Read tries once
// before it waits anyway. Other connections keep a read pending while idle.
package socket

import (
	"net"
	"sync"
	"syscall"

	"github.com/sluice/sluice/codec/buffer"
)

// A Hook runs inside Read once the connection has proved quiet. It may write
// but not close. It returns whether Read should go on to wait for data.
type Hook interface{ OnQuiet() (wait bool) }

// ErrQuiet is what Read returns when its Hook chose not to wait. It is a
// temporary error, so that a tls.Conn above stays usable.
var ErrQuiet error = quietError{}

type quietError struct{}

func (quietError) Error() string   { return "nothing to read" }
func (quietError) Timeout() bool   { return true }
func (quietError) Temporary() bool { return true }

// Conn is the layer beneath TLS. One goroutine may read while another writes.
type Conn struct {
	net.Conn
	hook    Hook
	raw     *rawIO     // nil unless Conn is a real socket
	watched *watchedIO // nil if it is

	writeMu sync.Mutex // TLS may write from a Read, and so may an upgraded connection's caller
	corked  *buffer.Buffer
}

// Wrap takes over reading from c.
func Wrap(c net.Conn) *Conn {
	s := &Conn{Conn: c}
	if s.raw = newRawIO(s); s.raw == nil {
		s.watched = newWatchedIO(c)
	}
	return s
}

// WhenQuiet sets the hook for the next Read that finds nothing. It runs once.
func (c *Conn) WhenQuiet(h Hook) { c.hook = h }

// runHook reports whether the Read that found nothing should wait.
func (c *Conn) runHook() bool {
	h := c.hook
	if h == nil {
		return true
	}
	c.hook = nil
	return h.OnQuiet()
}

// SendCapacity returns how much can be written to an idle connection without
// blocking, even if the peer does not read. It is zero if that is unknown.
func (c *Conn) SendCapacity() int {
	if c.raw == nil {
		return 0
	}
	return c.raw.sendCapacity()
}

// Watch keeps a read pending on a connection that is not a real socket.
func (c *Conn) Watch() {
	if c.watched != nil {
		c.watched.start()
	}
}

// Settle gives a read that Watch has only just started the time to report
// bytes that arrived before it.
func (c *Conn) Settle() {
	if c.watched != nil {
		c.watched.settle()
	}
}

func (c *Conn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if c.raw != nil {
		return c.raw.read(p)
	}
	if c.hook != nil && !c.watched.ready() && !c.runHook() {
		return 0, ErrQuiet
	}
	return c.watched.read(p)
}

func (c *Conn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.corked == nil {
		return c.write(p)
	}
	if len(p) > len(c.corked.Room()) {
		if err := c.flush(); err != nil {
			return 0, err
		}
	}
	c.corked.B = append(c.corked.B, p...)
	return len(p), nil
}

func (c *Conn) write(p []byte) (int, error) {
	if c.raw != nil {
		return c.raw.write(p)
	}
	return c.watched.write(p)
}

// corkSize is how much is gathered for one system call.
const corkSize = 256 << 10

// cork gathers writes until uncork.
func (c *Conn) cork() {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.corked == nil {
		c.corked = buffer.Get(corkSize)
	}
}

func (c *Conn) uncork() error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.corked == nil {
		return nil
	}
	err := c.flush()
	c.corked.Free()
	c.corked = nil
	return err
}

func (c *Conn) flush() (err error) {
	if len(c.corked.B) > 0 {
		_, err = c.write(c.corked.B)
	}
	c.corked.B = c.corked.B[:0]
	return err
}

func (c *Conn) Close() error {
	c.watched.markClosed()
	return c.Conn.Close()
}

// NetConn returns the dialled connection, for those who reach c through
// httptrace and [crypto/tls.Conn.NetConn].
func (c *Conn) NetConn() net.Conn { return c.Conn }

// SyscallConn gives the same callers the socket itself.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	if sc, ok := c.Conn.(syscall.Conn); ok {
		return sc.SyscallConn()
	}
	return nil, syscall.EINVAL
}
