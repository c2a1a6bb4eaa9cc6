package h1

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"

	"github.com/sluice/sluice/codec"
)

const (
	maxChunkLine = 4 << 10 // without its CRLF
	// A chunk's size line may be as long as twice its data and chunkAllowance.
	// All lines together may go over that by maxChunkExcess.
	chunkAllowance = 128
	maxChunkExcess = 64 << 10
)

var (
	errChunkLine   = fmt.Errorf("%w: chunk size line too long (over %d bytes)", codec.ErrMalformed, maxChunkLine)
	errChunkExcess = codec.Malformed("chunk extensions too large for their data")
)

// readChunkSize insists on CRLF: peers that disagree about a bare CR or LF
// here disagree about where the body ends.
func (s *stream) readChunkSize() error {
	const longest = maxChunkLine + len("\r\n")
	have := s.in.unread()
	end := bytes.IndexByte(have[:min(len(have), longest)], '\n')
	if end < 0 {
		if len(have) >= longest {
			return errChunkLine
		}
		return errNotBuffered
	}
	line, hasCR := bytes.CutSuffix(have[:end], []byte("\r"))
	digits, extensions, _ := bytes.Cut(line, []byte(";"))
	size, err := strconv.ParseUint(string(bytes.TrimRight(digits, " \t")), 16, 62)
	if err != nil || !hasCR || bytes.IndexByte(extensions, '\r') >= 0 {
		return codec.Malformed("bad chunk size line")
	}
	allowed := 2*int64(min(size, maxChunkExcess)) + chunkAllowance
	s.excess = max(0, s.excess+int64(end)-allowed)
	if s.excess > maxChunkExcess {
		return errChunkExcess
	}
	s.in.consume(end + 1)
	s.remaining = int64(size)
	s.body = afterChunk
	if size == 0 {
		s.body = inTrailer
	}
	return nil
}

func (s *stream) readChunkEnd() error {
	have := s.in.unread()
	have = have[:min(len(have), 2)]
	if !strings.HasPrefix("\r\n", string(have)) {
		return codec.Malformed("chunk is longer than its size")
	}
	if len(have) < 2 {
		return errNotBuffered
	}
	s.in.consume(2)
	s.body = beforeChunk
	return nil
}

func (s *stream) readTrailer(wait patience) error {
	block, lines, err := s.readBlock(s.conn.config.MaxHeadBytes, wait)
	if err != nil {
		return err
	}
	if lines > 0 {
		trailer, err := parseFields(block, lines)
		if err != nil {
			return err
		}
		s.trailer = trailer.Header
	}
	return s.end()
}
