package allocation

import (
	"bufio"
	"io"
	"strings"
	"sync"

	"github.com/klauspost/compress/gzip"

	"github.com/sluice/sluice/codec"
)

// Gzip is the decoder that every transport has.
var Gzip = Decoder{Encoding: "gzip", NewReader: newGzipReader}

// gzipOnceOrTwice is for a response that names gzip twice. Usually a proxy has
// repeated the field, but it may have compressed the body again.
var gzipOnceOrTwice = Decoder{Encoding: "gzip", NewReader: func(r io.Reader) (io.ReadCloser, error) {
	outer, err := newGzipReader(r)
	if err != nil {
		return nil, err
	}
	decoded := bufio.NewReader(outer)
	if start, _ := decoded.Peek(len(gzipMagic)); string(start) == gzipMagic {
		return newGzipReader(decoded)
	}
	return struct {
		io.Reader
		io.Closer
	}{decoded, outer}, nil
}}

// gzipMagic starts each member of a gzip stream.
const gzipMagic = "\x1f\x8b"

// A gzipReader reads the members of a gzip stream, and ignores what follows
// them: scripts often add a newline or a comment.
type gzipReader struct {
	input  *bufio.Reader
	member gzip.Reader
}

var gzipReaders = sync.Pool{New: func() any { return new(gzipReader) }}

func newGzipReader(r io.Reader) (io.ReadCloser, error) {
	z := gzipReaders.Get().(*gzipReader)
	z.input = bufio.NewReader(r) // which returns r itself if that is buffered
	return z, z.startMember()
}

func (z *gzipReader) startMember() error {
	err := z.member.Reset(z.input)
	z.member.Multistream(false)
	return err
}

func (z *gzipReader) Read(p []byte) (int, error) {
	for {
		n, err := z.member.Read(p)
		if err != io.EOF {
			return n, err
		}
		// Looking for another member may block, so it is left to the next Read.
		if n > 0 {
			return n, nil
		}
		if !startsMember(z.input) {
			// Any more than this is left for checkEnd to report.
			if _, err := z.input.Discard(codec.MaxDrain); err != nil {
				return 0, err
			}
			return 0, io.EOF
		}
		if err := z.startMember(); err != nil {
			return 0, err
		}
	}
}

// startsMember reports whether a gzip member, or the start of one that was cut off, comes next.
func startsMember(input *bufio.Reader) bool {
	next, _ := input.Peek(len(gzipMagic))
	return len(next) > 0 && strings.HasPrefix(gzipMagic, string(next))
}

func (z *gzipReader) Close() error {
	z.input = nil
	gzipReaders.Put(z)
	return nil
}
