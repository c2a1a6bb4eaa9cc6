package http3

import (
	"io"
	"sync"
	"sync/atomic"

	"github.com/quic-go/quic-go"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// A source is the receiving side of a QUIC stream.
//
// quic-go discards unread bytes when a connection ends, even those of a whole
// response. So once a stream is guarded, and the server has sent its end, the
// rest is saved here. Flow control has bounded that, as it was in memory already.
type source struct {
	quic     *quic.Stream
	guarded  atomic.Bool
	complete atomic.Bool // the server has sent the stream's end

	mu       sync.Mutex // held for a read
	saved    []byte
	savedErr error // what follows saved; nil until the stream has been read to its end
}

// onFinalSize is called by quic-go, and must not block.
func (s *source) onFinalSize(int64) {
	s.complete.Store(true)
	if s.guarded.Load() {
		go s.save()
	}
}

func (s *source) guard() {
	s.guarded.Store(true)
	if s.complete.Load() {
		go s.save()
	}
}

func (s *source) save() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.savedErr != nil {
		return
	}
	s.saved, s.savedErr = io.ReadAll(s.quic)
	if s.savedErr == nil {
		s.savedErr = io.EOF
	}
}

func (s *source) Read(p []byte) (n int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.savedErr == nil {
		n, s.savedErr = s.quic.Read(p)
		return n, s.savedErr
	}
	n = copy(p, s.saved)
	s.saved = s.saved[n:]
	if len(s.saved) > 0 {
		return n, nil
	}
	s.saved = nil
	return n, s.savedErr
}

const (
	smallBuffer = 4 << 10
	largeBuffer = 32 << 10
)

// An input buffers a source. Unlike a bufio.Reader, it can tell without blocking that the stream has ended.
type input struct {
	source *source
	buffer *buffer.Buffer
	unread []byte
	err    error // what follows unread
}

func (in *input) atEnd() bool { return len(in.unread) == 0 && in.err == io.EOF }

// take returns between 1 and most bytes, which are valid until the next call.
func (in *input) take(most int64) ([]byte, error) {
	for len(in.unread) == 0 {
		if in.err != nil {
			return nil, in.err
		}
		if in.buffer == nil {
			in.buffer = buffer.Get(smallBuffer)
		} else if most > smallBuffer && cap(in.buffer.B) < largeBuffer {
			in.buffer.Free()
			in.buffer = buffer.Get(largeBuffer)
		}
		var n int
		n, in.err = in.source.Read(in.buffer.Room())
		in.unread = in.buffer.Room()[:n]
	}
	n := min(int64(len(in.unread)), most)
	piece := in.unread[:n]
	in.unread = in.unread[n:]
	return piece, nil
}

func (in *input) ReadByte() (byte, error) {
	piece, err := in.take(1)
	if err != nil {
		return 0, err
	}
	return piece[0], nil
}

// takeAll returns the next n bytes, which are valid until the next call. Its memory grows only as they arrive.
func (in *input) takeAll(n int64) (all []byte, err error) {
	for int64(len(all)) < n {
		piece, err := in.take(n - int64(len(all)))
		if err != nil {
			return nil, codec.UnexpectedEOF(err)
		}
		if int64(len(piece)) == n {
			return piece, nil
		}
		all = append(all, piece...)
	}
	return all, nil
}

// nextFrame reads the header of the next frame that is no extension.
func (in *input) nextFrame() (kind uint64, length int64, err error) {
	for {
		kind, length, err = readFrameHeader(in)
		if err != nil || !isExtension(kind) {
			return kind, length, err
		}
		for length > 0 {
			piece, err := in.take(length)
			if err != nil {
				return 0, 0, codec.UnexpectedEOF(err)
			}
			length -= int64(len(piece))
		}
	}
}
