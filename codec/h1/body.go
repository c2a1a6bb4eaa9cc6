package h1

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// framing is what follows once a stream's remaining bytes have been read.
type framing uint8

const (
	byLength    framing = iota // nothing
	untilClose                 // never reached: the connection's end is the body's
	beforeChunk                // a chunk size line
	afterChunk                 // the CRLF that ends a chunk
	inTrailer                  // the trailer section
)

const (
	maxChunkLine = 4 << 10
	// A chunk's size line may be as long as its data and chunkAllowance.
	// All lines together may go over that by maxChunkExcess.
	chunkAllowance = 128
	maxChunkExcess = 64 << 10
	// A body that is read at bulkAfter bytes in bulkWithin moves to a large
	// buffer, since each read of a socket costs an acknowledgement too. Slow
	// readers, of which there may be thousands, keep the small one.
	bulkBufferSize = 256 << 10
	bulkAfter      = 48 << 10
	bulkWithin     = 2 * time.Millisecond
)

var (
	errChunkLine   = fmt.Errorf("%w: chunk size line too long (over %d bytes)", codec.ErrMalformed, maxChunkLine)
	errChunkExcess = codec.Malformed("chunk extensions too large for their data")
)

// Empty implements [codec.Stream].
func (s *stream) Empty() bool { return s.framing == byLength && s.remaining == 0 }

// Trailer implements [codec.Stream].
func (s *stream) Trailer() http.Header { return s.trailer }

// Read implements [codec.Stream]. It blocks only while it has nothing to return.
func (s *stream) Read(p []byte) (n int, err error) {
	for {
		if err := s.advance(n == 0 && len(p) > 0); err == errNotBuffered {
			return n, nil
		} else if err != nil {
			return n, err
		}
		var got int
		switch have := s.buffered(); {
		case n == len(p), n > 0 && len(have) == 0:
			return n, nil
		case len(have) > 0:
			got = copy(p[n:], s.take(len(p)-n))
		default:
			got, err = s.readMore(p)
		}
		if n += got; err != nil {
			return n, s.bodyError(err)
		}
	}
}

// readMore reads the body from the wire, into p if that is worth it and
// otherwise into the empty buffer.
func (s *stream) readMore(p []byte) (n int, err error) {
	s.growIfFast()
	if !s.worthBypassing(len(p)) {
		err = s.fill()
		s.recent += len(s.in.B)
		return 0, err
	}
	if n, err = s.read(p); int64(n) > s.remaining {
		n, s.outcome.Broken = int(s.remaining), true
	}
	s.remaining -= int64(n)
	s.recent += n
	return n, err
}

func (s *stream) growIfFast() {
	// TLS gives a record at a time, however much room there is.
	if !s.conn.config.GrowReadBuffer || cap(s.in.B) >= bulkBufferSize || s.conn.wire.Layered() ||
		s.framing == byLength && s.remaining < 2*bulkAfter {
		return
	}
	if s.recent >= bulkAfter && time.Since(s.recentSince) < bulkWithin {
		s.in.Free()
		s.in, s.start = buffer.Get(bulkBufferSize), 0
	} else if s.recent == 0 || s.recent >= bulkAfter {
		s.recent, s.recentSince = 0, time.Now()
	}
}

// worthBypassing reports whether to read straight into a slice of this size.
// The read that ends a body must have room to spare, to catch stray bytes.
func (s *stream) worthBypassing(size int) bool {
	return size >= cap(s.in.B) && (int64(size) < s.remaining || s.framing == byLength && int64(size) > s.remaining)
}

// take consumes at most limit buffered bytes of the body.
func (s *stream) take(limit int) []byte {
	have := s.buffered()
	have = have[:min(int64(min(len(have), limit)), s.remaining)]
	s.start += len(have)
	s.remaining -= int64(len(have))
	return have
}

// Next implements [codec.Stream].
func (s *stream) Next() ([]byte, error) {
	if err := s.advance(true); err != nil {
		return nil, err
	}
	if len(s.buffered()) == 0 {
		if _, err := s.readMore(nil); err != nil {
			return nil, s.bodyError(err)
		}
	}
	return s.take(cap(s.in.B)), nil
}

// Skip implements [codec.Stream].
func (s *stream) Skip() codec.Rest {
	err := s.advance(false)
	for err == nil && len(s.take(cap(s.in.B))) > 0 {
		err = s.advance(false)
	}
	switch {
	case err == io.EOF:
		return codec.RestNone
	case err != nil && err != errNotBuffered, s.outcome.Closing, s.remaining > codec.MaxDrain:
		return codec.RestAbandon
	case s.framing == byLength:
		return codec.RestSmall
	}
	return codec.RestUnknown
}

// bodyError interprets the wire's error in the middle of body data.
func (s *stream) bodyError(err error) error {
	if err != io.EOF || s.framing != untilClose {
		return unexpectedEOF(err)
	}
	// The kernel reports a reset once. If the upload got it, this read saw only an end.
	for range 10 {
		if s.writing.Load() {
			time.Sleep(time.Millisecond)
		}
	}
	if writeErr := s.writeErr.Load(); writeErr != nil && codec.IsReset(*writeErr) {
		return *writeErr
	}
	return s.end()
}

// end notes what followed the response, gives up the buffer and returns io.EOF.
func (s *stream) end() error {
	if s.in != nil {
		if len(s.buffered()) > 0 || s.readErr != nil && s.readErr != io.EOF {
			s.outcome.Broken = true
		}
		s.outcome.Closing = s.outcome.Closing || s.readErr == io.EOF
		s.in.Free()
		s.in, s.framing, s.remaining = nil, byLength, 0
	}
	return io.EOF
}

// advance reads framing until body data is due, or returns io.EOF at the end.
func (s *stream) advance(block bool) error {
	for s.remaining == 0 {
		var err error
		switch s.framing {
		case beforeChunk:
			err = s.readChunkSize()
		case afterChunk:
			err = s.readChunkEnd()
		case inTrailer:
			return s.readTrailer(block)
		default:
			return s.end()
		}
		if err == errNotBuffered && block {
			err = unexpectedEOF(s.fill())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readChunkSize insists on CRLF: peers that disagree about a bare LF here
// disagree about where the body ends.
func (s *stream) readChunkSize() error {
	have := s.buffered()
	end := bytes.IndexByte(have[:min(len(have), maxChunkLine)], '\n')
	if end < 0 {
		if len(have) >= maxChunkLine {
			return errChunkLine
		}
		return errNotBuffered
	}
	line, hasCR := strings.CutSuffix(asString(have[:end]), "\r")
	digits, extensions, _ := strings.Cut(line, ";")
	size, err := strconv.ParseUint(strings.TrimRight(digits, " \t"), 16, 62)
	if err != nil || !hasCR || !codec.ValidValue(extensions) {
		return codec.Malformed("bad chunk size line")
	}
	if s.excess = max(0, s.excess+int64(end)-chunkAllowance-int64(size)); s.excess > maxChunkExcess {
		return errChunkExcess
	}
	s.start += end + 1
	if s.remaining, s.framing = int64(size), afterChunk; size == 0 {
		s.framing = inTrailer
	}
	return nil
}

func (s *stream) readChunkEnd() error {
	have := s.buffered()
	have = have[:min(len(have), 2)]
	if !strings.HasPrefix("\r\n", string(have)) {
		return codec.Malformed("chunk is longer than its size")
	}
	if len(have) < 2 {
		return errNotBuffered
	}
	s.start += 2
	s.framing = beforeChunk
	return nil
}

func (s *stream) readTrailer(block bool) error {
	if bytes.HasPrefix(s.buffered(), []byte("\r\n")) {
		s.start += 2
		return s.end()
	}
	text, lines, err := s.readBlock(s.conn.config.MaxHeadBytes, 0, block)
	if err != nil {
		return err
	}
	if lines > 0 {
		trailer, err := parseFields(text, lines)
		if err != nil {
			return err
		}
		s.trailer = trailer.Header
	}
	return s.end()
}
