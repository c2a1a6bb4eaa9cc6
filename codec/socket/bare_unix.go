//go:build unix && !aix && !sluice_portable

package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
)

// maxTransfer bounds one system call, during which the scheduler may be
// unable to take the processor back.
const maxTransfer = 1 << 20

// bareIO reads and writes a socket through its descriptor. Every call passes
// MSG_DONTWAIT, since the caller's File().Fd() can make the socket blocking.
type bareIO struct {
	owner    *Conn
	fd       syscall.RawConn
	capacity int
	preview  *preview // nil until startPreviews
	// peekErr is kept for the next read, since the kernel reports a reset only once.
	peekErr error
}

// newBareIO returns nil unless c holds a bare socket.
func newBareIO(c *Conn) *bareIO {
	if !isNetSocket(c.Conn) {
		return nil
	}
	fd, err := c.SyscallConn()
	if err != nil {
		return nil
	}
	return &bareIO{owner: c, fd: fd}
}

func (b *bareIO) sendCapacity() int {
	if b.capacity == 0 {
		b.fd.Control(func(fd uintptr) {
			size, _ := syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF)
			b.capacity = size / 2 // Linux counts its own bookkeeping in it
		})
	}
	return b.capacity
}

// A transfer holds the arguments and results of a callback of syscall.RawConn,
// which returns false to be called again when the socket is ready. Transfers
// are recycled with their callbacks bound, so that a call allocates nothing.
type transfer struct {
	operands
	read, write, peek func(fd uintptr) bool
}

type operands struct {
	socket   *bareIO
	p        []byte
	mode     readMode
	sender   Sender
	n        int
	err      error
	wasQuiet bool
	peeked   [1]byte
}

var transfers = sync.Pool{New: func() any {
	t := new(transfer)
	t.read = t.tryRead
	t.write = t.tryWrite
	t.peek = t.tryPeek
	return t
}}

func (t *transfer) free() {
	t.operands = operands{}
	transfers.Put(t)
}

func (b *bareIO) read(p []byte, mode readMode) (int, error) {
	t := transfers.Get().(*transfer)
	if b.peekErr != nil {
		t.err = b.peekErr
		return b.finish("read", t, nil)
	}
	t.p = p[:min(len(p), maxTransfer)]
	t.mode = mode
	t.socket = b
	return b.finish("read", t, b.fd.Read(t.read))
}

func (t *transfer) tryRead(fd uintptr) bool {
	for {
		n, err := t.socket.receive(fd, t.p)
		switch {
		case err == syscall.EINTR:
			continue
		case err == syscall.EAGAIN && t.mode == waitForBytes:
			return false
		case err == syscall.EAGAIN:
			t.err = errQuiet
		case err != nil:
			t.err = err
		case n == 0:
			t.err = io.EOF
		default:
			t.n = n
		}
		return true
	}
}

func (b *bareIO) receive(fd uintptr, p []byte) (int, error) {
	if b.preview != nil {
		return b.preview.receive(fd, p)
	}
	return receive(fd, p, syscall.MSG_DONTWAIT)
}

// await returns when a read is unlikely to block. If the socket is quiet at
// first and sender is not nil, it calls sender before it waits.
func (b *bareIO) await(sender Sender) (wasQuiet bool) {
	t := transfers.Get().(*transfer)
	defer t.free()
	t.sender = sender
	b.fd.Read(t.peek) // the next read gives the same error
	if t.err != nil {
		b.peekErr = t.err
	}
	return t.wasQuiet
}

func (t *transfer) tryPeek(fd uintptr) bool {
	if t.wasQuiet {
		return true
	}
	_, err := receive(fd, t.peeked[:], syscall.MSG_DONTWAIT|syscall.MSG_PEEK)
	if err != syscall.EAGAIN {
		if err != syscall.EINTR {
			t.err = err
		}
		return true
	}
	t.wasQuiet = true
	return t.sender != nil && !t.sender.Send()
}

func (b *bareIO) write(p []byte) (int, error) {
	t := transfers.Get().(*transfer)
	t.socket = b
	t.p = p
	return b.finish("write", t, b.fd.Write(t.write))
}

func (t *transfer) tryWrite(fd uintptr) bool {
	for t.n < len(t.p) && t.err == nil {
		n, err := send(fd, t.p[t.n:min(len(t.p), t.n+maxTransfer)], syscall.MSG_DONTWAIT)
		switch err {
		case nil:
			t.n += n
			t.socket.owner.written.Add(int64(n))
		case syscall.EINTR:
		case syscall.EAGAIN:
			return false
		default:
			t.err = err
		}
	}
	return true
}

// finish frees t and returns its result, with errors in the form that package net gives them.
func (b *bareIO) finish(op string, t *transfer, pollErr error) (int, error) {
	defer t.free()
	err := t.err
	switch {
	case pollErr != nil:
		err = errors.Unwrap(pollErr)
	case err == nil || err == io.EOF || err == errQuiet:
		return t.n, err
	default:
		err = os.NewSyscallError(op, err)
	}
	peer := b.owner.RemoteAddr()
	return t.n, &net.OpError{Op: op, Net: peer.Network(), Source: b.owner.LocalAddr(), Addr: peer, Err: err}
}
