//go:build unix && !aix && !sluice_portable

package socket

import (
	"errors"
	"net"
	"runtime"
	"syscall"
	"weak"

	"github.com/sluice/sluice/codec/buffer"
)

const previewSize = 256 << 10

var errPreviewLost = errors.New("the socket lost bytes that it had shown")

// A preview serves the small reads of a fast download from one large read,
// which costs the kernel much less. It only peeks: the bytes stay in the socket
// until they have been delivered. So its buffer can be held weakly, and the
// collector takes it from a reader that stalls.
type preview struct {
	buf       weak.Pointer[buffer.Buffer]
	delivered int  // bytes at the start of buf that have yet to be taken from the socket
	backlog   bool // the socket had at least as much as the last read asked for
}

// startPreviews is for plain TCP on Linux, which can drop bytes without copying
// them. Some kernels get a peek at multipath TCP wrong.
func (b *bareIO) startPreviews() {
	tcp, ok := b.owner.Conn.(*net.TCPConn)
	if !ok || runtime.GOOS != "linux" || b.preview != nil {
		return
	}
	if multipath, _ := tcp.MultipathTCP(); !multipath {
		b.preview = new(preview)
	}
}

// receive fills p from the preview or from the socket, without blocking.
func (v *preview) receive(fd uintptr, p []byte) (n int, err error) {
	if v.delivered > 0 {
		if buf := v.buf.Value(); buf != nil {
			return v.deliver(fd, buf, p)
		}
		if err := v.drop(fd, buffer.Get(previewSize)); err != nil {
			return 0, err
		}
	}
	if !v.backlog || len(p) > previewSize/4 {
		n, err = receive(fd, p, syscall.MSG_DONTWAIT)
		v.backlog = n >= len(p)
		return n, err
	}
	buf := buffer.Get(previewSize)
	n, err = receive(fd, buf.Room(), syscall.MSG_DONTWAIT|syscall.MSG_PEEK)
	v.backlog = n >= len(p)
	if n <= 0 {
		buf.Free()
		return n, err
	}
	buf.Extend(n)
	v.buf = weak.Make(buf)
	return v.deliver(fd, buf, p)
}

func (v *preview) deliver(fd uintptr, buf *buffer.Buffer, p []byte) (int, error) {
	n := copy(p, buf.B[v.delivered:])
	v.delivered += n
	if v.delivered < len(buf.B) {
		return n, nil
	}
	return n, v.drop(fd, buf)
}

// drop takes the delivered bytes from the socket, and frees scratch.
func (v *preview) drop(fd uintptr, scratch *buffer.Buffer) error {
	defer scratch.Free()
	v.buf = weak.Pointer[buffer.Buffer]{}
	for v.delivered > 0 {
		n, err := receive(fd, scratch.B[:v.delivered], syscall.MSG_DONTWAIT|syscall.MSG_TRUNC)
		if err != nil || n == 0 {
			return errPreviewLost // and not err, since a retry could deliver bytes twice
		}
		v.delivered -= n
	}
	return nil
}
