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
	"time"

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
	recycle bool
}

// inBubble reports whether the caller runs under testing/synctest, whose clock
// alone has no monotonic reading.
func inBubble() bool {
	now := time.Now()
	return now == now.Round(0)
}

func newReader(compressed io.Reader) (io.ReadCloser, error) {
	decoder, err := borrowDecoder()
	if err != nil {
		return nil, err
	}
	if err := decoder.Reset(compressed); err != nil {
		return nil, err
	}
	// A decoder holds a channel, and using one outside the bubble that made it is fatal.
	return &reader{decoder: decoder, recycle: !inBubble()}, nil
}

func borrowDecoder() (*zstd.Decoder, error) {
	if decoder, ok := idleDecoders.Get().(*zstd.Decoder); ok {
		return decoder, nil
	}
	// Decode on the caller's goroutine, so that a decoder the pool drops needs no Close.
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
}

func (r *reader) Read(p []byte) (int, error) {
	if r.decoder == nil {
		return 0, zstd.ErrDecoderClosed
	}
	n, err := r.decoder.Read(p)
	// The second is for a single-segment frame, whose window is its whole content.
	if errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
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
	if r.recycle {
		idleDecoders.Put(decoder)
	}
	return err
}
