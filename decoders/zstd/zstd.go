// Package zstd lets a [sluice.Transport] ask for and decode responses in the
// "zstd" content coding.
//
//	t := sluice.New()
//	t.Decoders = append(t.Decoders, zstd.Decoder())
package zstd

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/sluice/sluice"
)

// maxWindow is the largest window that RFC 9659 allows in HTTP.
const maxWindow = 8 << 20

var errWindowTooLarge = fmt.Errorf("zstd: the response needs a window above the limit of %d MiB", maxWindow>>20)

// Decoder returns the decoder for the "zstd" content coding. It starts no
// goroutine, and fails a response that needs a window of more than 8 MiB.
func Decoder() sluice.Decoder {
	return sluice.Decoder{Encoding: "zstd", NewReader: newReader}
}

// idleDecoders holds *zstd.Decoder values, which are costly to warm up.
var idleDecoders sync.Pool

// A reader decodes one body with a borrowed decoder.
type reader struct {
	decoder *zstd.Decoder // nil once closed
	source  source
}

func newReader(compressed io.Reader) (io.ReadCloser, error) {
	decoder, err := borrowDecoder()
	if err != nil {
		return nil, err
	}
	r := &reader{decoder: decoder, source: source{Reader: compressed}}
	if err := decoder.Reset(&r.source); err != nil {
		return nil, err
	}
	return r, nil
}

func borrowDecoder() (*zstd.Decoder, error) {
	if decoder, ok := idleDecoders.Get().(*zstd.Decoder); ok {
		return decoder, nil
	}
	return zstd.NewReader(nil,
		// Decode on the caller's goroutine, so that a decoder the pool drops needs no Close.
		zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderMaxWindow(maxWindow),
		// A single-segment frame declares no window: its whole content is one.
		// On a stream this option limits that window, not the decoded size.
		zstd.WithDecoderMaxMemory(maxWindow),
	)
}

func (r *reader) Read(p []byte) (int, error) {
	if r.decoder == nil {
		return 0, zstd.ErrDecoderClosed
	}
	n, err := r.decoder.Read(p)
	switch {
	case err == nil:
	case r.source.failure != nil:
		err = r.source.failure
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		err = errWindowTooLarge
	}
	return n, err
}

func (r *reader) Close() error {
	decoder := r.decoder
	if decoder == nil {
		return nil
	}
	r.decoder = nil
	// A pooled decoder must not keep the response alive.
	err := decoder.Reset(nil)
	idleDecoders.Put(decoder)
	return err
}

// A source remembers why the compressed body failed. Between two frames the
// decoder takes io.ErrUnexpectedEOF for the end of the stream, which would
// make a response that was cut there look complete.
type source struct {
	io.Reader
	failure error
}

func (s *source) Read(p []byte) (int, error) {
	n, err := s.Reader.Read(p)
	if err != nil && err != io.EOF {
		s.failure = err
	}
	return n, err
}
