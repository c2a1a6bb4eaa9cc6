//go:build unix && !sluice_portable

package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
)

// maxTransfer bounds one system call, during which the scheduler may be
// unable to take the processor back.
const maxTransfer = 1 << 20

// rawIO reads and writes a socket through its descriptor. The arguments and
// results of the callbacks are fields, so that a call allocates nothing.
type rawIO struct {
	owner *Conn
	fd    syscall.RawConn

	tryRead func(fd uintptr) bool
	in      transfer

	tryWrite func(fd uintptr) bool
	out      transfer
	capacity int
}

type transfer struct {
	p   []byte
	n   int
	err error
}

// newRawIO returns nil unless c holds a socket itself: a wrapper may override Read.
func newRawIO(c *Conn) *rawIO {
	switch c.Conn.(type) {
	case *net.TCPConn, *net.UnixConn:
	default:
		return nil
	}
	fd, err := c.SyscallConn()
	if err != nil {
		return nil
	}
	r := &rawIO{owner: c, fd: fd}
	r.tryRead, r.tryWrite = r.readOnce, r.writeAll
	return r
}

func (r *rawIO) sendCapacity() int {
	if r.capacity == 0 {
		r.fd.Control(func(fd uintptr) {
			size, _ := syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF)
			r.capacity = size / 2 // Linux counts its own bookkeeping in it
		})
	}
	return r.capacity
}

func (r *rawIO) read(p []byte) (int, error) {
	r.in = transfer{p: p[:min(len(p), maxTransfer)]}
	err := r.fd.Read(r.tryRead)
	return r.finish("read", &r.in, err)
}

// readOnce returns false to wait until the socket is readable.
func (r *rawIO) readOnce(fd uintptr) bool {
	for {
		n, err := receive(fd, r.in.p)
		switch {
		case err == syscall.EINTR:
			continue
		case err == syscall.EAGAIN:
			if r.owner.runHook() {
				return false
			}
			r.in.err = ErrQuiet
		case err != nil:
			r.in.err = err
		case n == 0:
			r.in.err = io.EOF
		default:
			r.in.n = n
		}
		return true
	}
}

func (r *rawIO) write(p []byte) (int, error) {
	r.out = transfer{p: p}
	err := r.fd.Write(r.tryWrite)
	return r.finish("write", &r.out, err)
}

// writeAll returns false to wait until the socket is writable.
func (r *rawIO) writeAll(fd uintptr) bool {
	for t := &r.out; t.n < len(t.p) && t.err == nil; {
		n, err := send(fd, t.p[t.n:min(len(t.p), t.n+maxTransfer)])
		switch err {
		case nil:
			t.n += n
		case syscall.EINTR:
		case syscall.EAGAIN:
			return false
		default:
			t.err = err
		}
	}
	return true
}

// finish returns t's result, with errors in the form that package net gives them.
func (r *rawIO) finish(op string, t *transfer, pollErr error) (int, error) {
	t.p = nil
	err := t.err
	switch {
	case pollErr != nil:
		err = errors.Unwrap(pollErr)
	case err == nil || err == io.EOF || err == ErrQuiet:
		return t.n, err
	default:
		err = os.NewSyscallError(op, err)
	}
	return t.n, &net.OpError{Op: op, Net: r.owner.RemoteAddr().Network(), Source: r.owner.LocalAddr(), Addr: r.owner.RemoteAddr(), Err: err}
}
