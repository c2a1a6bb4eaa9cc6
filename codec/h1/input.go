package h1

import (
	"io"

	"github.com/sluice/sluice/codec/buffer"
	"github.com/sluice/sluice/codec/socket"
)

// longResponse is the size from which a response counts as a download.
const longResponse = 128 << 10

// An input buffers a response. It takes a buffer only when it has to read.
type input struct {
	wire  *socket.Wire
	size  int            // of the next buffer
	buf   *buffer.Buffer // may be nil; the unread bytes are buf.B[start:]
	start int
	total int64 // bytes read from the wire
	err   error // what the wire returned after those bytes
}

func (in *input) unread() []byte {
	if in.buf == nil {
		return nil
	}
	return in.buf.B[in.start:]
}

// consume returns the next n unread bytes, which are valid until fill or release.
func (in *input) consume(n int) []byte {
	taken := in.unread()[:n]
	in.start += n
	return taken
}

// release gives up the buffer, with whatever is unread in it.
func (in *input) release() {
	in.buf.Free()
	in.buf = nil
	in.start = 0
}

// fill adds bytes from the wire to the buffer, which it grows if it is full.
func (in *input) fill() error {
	unread := in.unread()
	if in.buf == nil || len(unread) == cap(in.buf.B) || cap(in.buf.B) < in.size {
		larger := buffer.Get(max(in.size, 2*len(unread)))
		larger.B = append(larger.B, unread...)
		in.buf.Free()
		in.buf = larger
	} else if in.start > 0 {
		in.buf.B = append(in.buf.B[:0], unread...)
	}
	in.start = 0
	n, err := in.readWire(in.buf.Room())
	in.buf.Extend(n)
	return err
}

// readWire bypasses the buffer. It reads at least one byte or returns an error.
func (in *input) readWire(p []byte) (n int, err error) {
	const maxEmptyReads = 100 // as in bufio
	for tries := 0; n == 0 && in.err == nil; tries++ {
		if tries == maxEmptyReads {
			return 0, io.ErrNoProgress
		}
		n, in.err = in.wire.Read(p)
	}
	if n == 0 {
		return 0, in.err
	}
	if in.total < longResponse && in.total+int64(n) >= longResponse {
		in.wire.ExpectDownloads()
	}
	in.total += int64(n)
	return n, nil
}
