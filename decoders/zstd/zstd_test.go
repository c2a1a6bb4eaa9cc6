package zstd

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"
	"go.uber.org/goleak"

	"github.com/sluice/sluice/decoders/internal/decodertest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Window descriptors hold an exponent above 10 and a number of eighths to add
// (RFC 8878, section 3.1.1.1.2).
const (
	window8MiB = (23 - 10) << 3
	window9MiB = window8MiB | 1
)

// frame returns a frame with the given header and one uncompressed block.
func frame(header []byte, content string) []byte {
	const magic, lastBlock = "\x28\xb5\x2f\xfd", 1
	return slices.Concat([]byte(magic), header, []byte{byte(len(content)<<3 | lastBlock), 0, 0}, []byte(content))
}

func windowHeader(descriptor byte) []byte { return []byte{0, descriptor} }

func singleSegmentHeader(size uint32) []byte {
	return binary.LittleEndian.AppendUint32([]byte{0b1010_0000}, size)
}

func TestThroughTransport(t *testing.T) {
	decodertest.Run(t, decodertest.Coding{
		Decoder: Decoder(),
		NewWriter: func(w io.Writer) decodertest.Writer {
			encoder, err := zstd.NewWriter(w, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<17), zstd.WithEncoderLevel(zstd.SpeedFastest))
			if err != nil {
				panic(err)
			}
			return encoder
		},
		Refused: map[string]decodertest.Refusal{
			"declared window": {Stream: frame(windowHeader(window9MiB), "text"), Error: "limit of 8 MiB"},
			"single segment":  {Stream: frame(singleSegmentHeader(8<<20+1), "text"), Error: "limit of 8 MiB"},
		},
	})
}

func open(t *testing.T, stream []byte) io.ReadCloser {
	t.Helper()
	r, err := Decoder().NewReader(bytes.NewReader(stream))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestFramesAtWindowLimit(t *testing.T) {
	r := open(t, slices.Concat(frame(windowHeader(window8MiB), "one, "), frame(windowHeader(window8MiB), "two")))
	defer r.Close()
	if got, err := io.ReadAll(r); string(got) != "one, two" || err != nil {
		t.Errorf("read %q and %v, want both frames", got, err)
	}
}

func TestClosedReaderLeavesItsDecoderAlone(t *testing.T) {
	closed := open(t, frame(windowHeader(0), "old"))
	closed.Close()
	next := open(t, frame(windowHeader(0), "new"))
	defer next.Close()
	closed.Close()
	if n, err := closed.Read(make([]byte, 3)); n != 0 || err != zstd.ErrDecoderClosed {
		t.Errorf("Read after Close = %d, %v", n, err)
	}
	if got, err := io.ReadAll(next); string(got) != "new" || err != nil {
		t.Errorf("the next reader read %q and %v", got, err)
	}
}

func TestDecodersAreReused(t *testing.T) {
	// A sync.Pool may drop any one value, so look for some reuse among many.
	const bodies = 100
	seen := map[*zstd.Decoder]bool{}
	for range bodies {
		r := open(t, nil)
		seen[r.(*reader).decoder] = true
		r.Close()
	}
	if len(seen) == bodies {
		t.Errorf("%d bodies in a row each had a decoder of their own", bodies)
	}
}

func TestOpenReaderHasNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	r := open(t, bytes.Repeat(frame(windowHeader(0), "text"), 100))
	defer r.Close()
	if _, err := r.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	goleak.VerifyNone(t, before)
}
