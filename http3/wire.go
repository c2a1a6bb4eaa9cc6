package http3

// This file holds HTTP/3's numbers (RFC 9114) and turns heads into frames and back.

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"sync"

	"github.com/quic-go/qpack"
	"github.com/quic-go/quic-go/quicvarint"

	"github.com/sluice/sluice/codec"
)

const (
	frameData     = 0x0
	frameHeaders  = 0x1
	frameSettings = 0x4
	frameGoAway   = 0x7
	frameReserved = 0x21 // every peer ignores it (section 7.2.8)

	streamControl = 0x0
	streamEncoder = 0x2
	streamDecoder = 0x3

	settingTableSize      = 0x1
	settingMaxHead        = 0x6
	settingBlockedStreams = 0x7

	codeNoError         = 0x100
	codeUnknownStream   = 0x103
	codeRejected        = 0x10b
	codeCancelled       = 0x10c
	codeVersionFallback = 0x110

	// maxFrameHeader is the most that a frame's type and length take.
	maxFrameHeader = 16
)

// isExtension reports whether a type of frame is one to skip. The others are HTTP/3's own, or HTTP/2's.
func isExtension(kind uint64) bool { return kind > 0x9 && kind != 0xd }

var (
	errWithdrawn     = errors.New("http3: the server no longer advertises HTTP/3 there")
	errSilent        = errors.New("http3: the server's packets have stopped arriving")
	errGoAway        = errors.New("http3: server sent GOAWAY before it processed the request")
	errNoCredit      = errors.New("http3: server allows no more streams")
	errMisdirected   = errors.New("http3: the advertised server answered 421 Misdirected Request")
	errHeadOverLimit = errors.New("http3: request header list larger than the server's advertised limit")
	errNeedsLength   = errors.New("http3: the server may drop a request body of unknown length")
	errClosed        = errors.New("http3: client connection closed")
	errMisplaced     = codec.Malformed("an HTTP/3 frame where none of its type may be")
	errLongBody      = codec.Malformed("server replied with more than declared Content-Length")
)

func appendFrameHeader(b []byte, kind uint64, length int) []byte {
	return quicvarint.Append(quicvarint.Append(b, kind), uint64(length))
}

// readFrameHeader returns io.EOF only between frames.
func readFrameHeader(r io.ByteReader) (kind uint64, length int64, err error) {
	counted := countingReader{ByteReader: r}
	kind, err = quicvarint.Read(&counted)
	var size uint64
	if err == nil {
		size, err = quicvarint.Read(r)
	}
	if counted.n > 0 {
		err = codec.UnexpectedEOF(err)
	}
	return kind, int64(size), err
}

type countingReader struct {
	io.ByteReader
	n int
}

func (r *countingReader) ReadByte() (byte, error) {
	b, err := r.ByteReader.ReadByte()
	if err == nil {
		r.n++
	}
	return b, err
}

// A message is scratch space for the frames that start or end a request.
type message struct {
	fields  []codec.Pair
	frames  []byte
	block   bytes.Buffer
	encoder *qpack.Encoder // writes to block
}

var messages = sync.Pool{New: func() any {
	m := new(message)
	m.encoder = qpack.NewEncoder(&m.block)
	return m
}}

func newMessage() *message { return messages.Get().(*message) }

func (m *message) free() {
	clear(m.fields)
	m.fields = m.fields[:0]
	m.frames = m.frames[:0]
	messages.Put(m)
}

// addHeaders adds m.fields as a frame.
func (m *message) addHeaders() {
	m.block.Reset()
	for _, f := range m.fields {
		m.encoder.WriteField(qpack.HeaderField{Name: strings.ToLower(f.Name), Value: f.Value}) // a Buffer cannot fail
	}
	m.encoder.Close()
	m.frames = append(appendFrameHeader(m.frames, frameHeaders, m.block.Len()), m.block.Bytes()...)
}

// decodeHead decodes and checks a header block, unless it is larger than limit.
func decodeHead(block []byte, limit int, tooLarge error) (codec.Head, error) {
	const usualFields = 24
	lines := make([]codec.Line, 0, usualFields)
	size := 0
	next := qpack.NewDecoder().Decode(block)
	for {
		f, err := next()
		if err == io.EOF {
			head, err := codec.BuildHead(lines)
			head.Size = size
			return head, err
		}
		if err != nil {
			return codec.Head{}, codec.Malformed("QPACK: " + err.Error())
		}
		line := codec.Line{Name: codec.NameToken(f.Name), Value: codec.ValueToken(f.Value)}
		size += line.Size()
		if size > limit {
			return codec.Head{}, tooLarge
		}
		lines = append(lines, line)
	}
}
