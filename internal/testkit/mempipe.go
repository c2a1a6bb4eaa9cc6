package testkit

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// memPipeCapacity is how many unread bytes each direction of a MemPipe holds.
const memPipeCapacity = 256 << 10

// MemPipe is like net.Pipe but buffered, as a socket is. Without a buffer, two
// peers that write at once would deadlock.
func MemPipe() (net.Conn, net.Conn) {
	a, b := newMemFlow(), newMemFlow()
	return &memConn{in: a, out: b}, &memConn{in: b, out: a}
}

// A memFlow is one direction of a MemPipe.
type memFlow struct {
	changed        *sync.Cond
	unread         bytes.Buffer
	reader, writer memEnd
}

type memEnd struct {
	closed   bool
	deadline time.Time
}

func newMemFlow() *memFlow { return &memFlow{changed: sync.NewCond(new(sync.Mutex))} }

func (f *memFlow) update(change func()) {
	f.changed.L.Lock()
	defer f.changed.L.Unlock()
	change()
	f.changed.Broadcast()
}

// waitUntil blocks, with the lock held, until ready is true or end is closed
// or past its deadline.
func (f *memFlow) waitUntil(end *memEnd, ready func() bool) error {
	for {
		switch {
		case end.closed:
			return net.ErrClosed
		case !end.deadline.IsZero() && !time.Now().Before(end.deadline):
			return os.ErrDeadlineExceeded
		case ready():
			return nil
		case end.deadline.IsZero():
			f.changed.Wait()
		default:
			wake := time.AfterFunc(time.Until(end.deadline), func() { f.update(func() {}) })
			f.changed.Wait()
			wake.Stop()
		}
	}
}

type memConn struct{ in, out *memFlow }

func (c *memConn) Read(p []byte) (n int, err error) {
	f := c.in
	f.update(func() {
		err = f.waitUntil(&f.reader, func() bool { return f.unread.Len() > 0 || f.writer.closed })
		if err == nil {
			n, err = f.unread.Read(p)
		}
	})
	return n, err
}

func (c *memConn) Write(p []byte) (n int, err error) {
	f := c.out
	for n < len(p) && err == nil {
		f.update(func() {
			err = f.waitUntil(&f.writer, func() bool { return f.unread.Len() < memPipeCapacity || f.reader.closed })
			if err == nil && f.reader.closed {
				err = io.ErrClosedPipe
			}
			if err == nil {
				fits := min(len(p)-n, memPipeCapacity-f.unread.Len())
				f.unread.Write(p[n : n+fits])
				n += fits
			}
		})
	}
	return n, err
}

func (c *memConn) Close() error {
	c.in.update(func() { c.in.reader.closed = true })
	c.out.update(func() { c.out.writer.closed = true })
	return nil
}

func (c *memConn) SetDeadline(t time.Time) error {
	c.SetReadDeadline(t)
	return c.SetWriteDeadline(t)
}

func (c *memConn) SetReadDeadline(t time.Time) error {
	c.in.update(func() { c.in.reader.deadline = t })
	return nil
}

func (c *memConn) SetWriteDeadline(t time.Time) error {
	c.out.update(func() { c.out.writer.deadline = t })
	return nil
}

func (c *memConn) LocalAddr() net.Addr { return memAddr{} }

func (c *memConn) RemoteAddr() net.Addr { return memAddr{} }
