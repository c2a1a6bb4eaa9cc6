package brotli

import (
	"bytes"
	"io"
	"testing"

	"github.com/andybalholm/brotli"
	"go.uber.org/goleak"

	"github.com/sluice/sluice/decoders/internal/decodertest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// largeWindow is an empty stream in the large-window format: the format's
// marker, 30 window bits, and the two flags of an empty last block.
var largeWindow = []byte{0x11, 30 | 0b11<<6}

func TestThroughTransport(t *testing.T) {
	lenient := brotli.NewReaderOptions(bytes.NewReader(largeWindow), brotli.ReaderOptions{LargeWindow: true})
	if _, err := io.ReadAll(lenient); err != nil {
		t.Fatalf("the large-window stream has another fault than its window: %v", err)
	}
	decodertest.Run(t, decodertest.Coding{
		Decoder:   Decoder(),
		NewWriter: func(w io.Writer) decodertest.Writer { return brotli.NewWriterLevel(w, 2) },
		Refused: map[string]decodertest.Refusal{
			"large window": {Stream: largeWindow, Error: "WINDOW_BITS"},
		},
	})
}
