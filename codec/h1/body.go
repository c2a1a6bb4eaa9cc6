package h1

import (
	"io"
	"net/http"

	"github.com/sluice/sluice/codec"
)

// A bodyState is what follows once a stream's remaining bytes have been read.
// chooseFraming sets the first, and advance makes the transitions:
//
//	beforeChunk ⇄ afterChunk
//	beforeChunk → inTrailer
//	byLength, untilClose or inTrailer → bodyEnded
type bodyState uint8

const (
	byLength    bodyState = iota // the end
	untilClose                   // never reached: the connection's end is the body's
	beforeChunk                  // a chunk size line
	afterChunk                   // the CRLF that ends a chunk
	inTrailer                    // the trailer section
	bodyEnded
)

// copySize is the size of Next's pieces of a long body. It is io.Copy's, so a
// destination that stalls holds no more memory than it would with net/http.
const copySize = 32 << 10

// Empty implements [codec.Stream].
func (s *stream) Empty() bool { return s.body == bodyEnded || s.body == byLength && s.remaining == 0 }

// Trailer implements [codec.Stream].
func (s *stream) Trailer() http.Header { return s.trailer }

// Read implements [codec.Stream]. It blocks only while it has nothing to return.
func (s *stream) Read(p []byte) (n int, err error) {
	for err == nil {
		err = s.advance(patience(n == 0 && len(p) > 0))
		switch {
		case err != nil:
		case n == len(p):
			err = errNotBuffered
		case len(s.in.unread()) > 0:
			n += copy(p[n:], s.take(len(p)-n))
		case n > 0:
			err = errNotBuffered
		case s.worthBypassing(len(p)):
			n, err = s.readDirectly(p)
		default:
			err = s.bodyError(s.in.fill())
		}
	}
	if len(s.in.unread()) == 0 {
		s.in.release() // the caller may be slow to come back
	}
	if err == errNotBuffered {
		err = nil
	}
	return n, err
}

// worthBypassing reports whether to read straight into a slice of this size.
// The read that ends a body must have room to spare, to catch stray bytes.
func (s *stream) worthBypassing(size int) bool {
	if s.body == byLength {
		return size >= s.in.size && int64(size) != s.remaining
	}
	return min(int64(size), s.remaining) >= int64(s.in.size)
}

func (s *stream) readDirectly(p []byte) (int, error) {
	s.in.release()
	if s.body == afterChunk {
		p = p[:min(int64(len(p)), s.remaining)]
	}
	n, err := s.in.readWire(p)
	if int64(n) > s.remaining {
		n = int(s.remaining)
		s.retire(codec.Broken)
	}
	s.remaining -= int64(n)
	return n, s.bodyError(err)
}

// take consumes at most limit buffered bytes of the body.
func (s *stream) take(limit int) []byte {
	n := min(int64(min(len(s.in.unread()), limit)), s.remaining)
	s.remaining -= n
	return s.in.consume(int(n))
}

// Next implements [codec.Stream].
func (s *stream) Next() ([]byte, error) {
	s.in.size = max(s.in.size, copySize)
	err := s.advance(mayBlock)
	if err == nil && len(s.in.unread()) == 0 {
		err = s.bodyError(s.in.fill())
	}
	if err != nil {
		return nil, err
	}
	return s.take(s.in.size), nil
}

// Skip implements [codec.Stream].
func (s *stream) Skip() codec.Rest {
	err := s.advance(bufferedOnly)
	for err == nil && len(s.take(s.in.size)) > 0 {
		err = s.advance(bufferedOnly)
	}
	switch {
	case err == io.EOF:
		return codec.RestNone
	case err != nil && err != errNotBuffered, s.outcome.Retire != "", s.remaining > codec.MaxDrain:
		return codec.RestAbandon
	case s.body == byLength:
		return codec.RestSmall
	}
	return codec.RestUnknown
}

// bodyError interprets the result of a read in the middle of body data.
func (s *stream) bodyError(err error) error {
	if err != io.EOF || s.body != untilClose {
		return s.explainByWrite(codec.UnexpectedEOF(err))
	}
	// The kernel reports a reset once. If a write got it, this read saw only
	// an end, and the body may have been cut.
	if s.upload != nil {
		s.upload.awaitWrite(s.conn.wire.Abort)
	}
	if writeErr := s.writeErr.Load(); writeErr != nil && codec.IsReset(*writeErr) {
		return *writeErr
	}
	return s.end()
}

// end notes what followed the response, gives up the buffer and returns io.EOF.
func (s *stream) end() error {
	if s.in.err == io.EOF {
		s.retire(codec.ByServer)
	} else if s.in.err != nil || len(s.in.unread()) > 0 {
		s.retire(codec.Broken)
	}
	s.in.release()
	s.body = bodyEnded
	s.remaining = 0
	return io.EOF
}

// advance reads framing until body data is due, or returns io.EOF at the end.
func (s *stream) advance(wait patience) error {
	for s.remaining == 0 {
		var err error
		switch s.body {
		case beforeChunk:
			err = s.readChunkSize()
		case afterChunk:
			err = s.readChunkEnd()
		case inTrailer:
			return s.readTrailer(wait)
		default:
			return s.end()
		}
		if err == errNotBuffered && wait == mayBlock {
			err = s.fillMore()
		}
		if err != nil {
			return err
		}
	}
	return nil
}
