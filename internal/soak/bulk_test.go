package soak

import (
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"runtime"
	"strconv"
	"testing"
)

var gib = flag.Int64("gib", 0, "the size in GiB of the bodies in TestHugeBodies, which is skipped at 0")

// maxBulkHeap caps the heap of client and server together, garbage included.
// It leaves room for one HTTP/2 stream's widest window.
const maxBulkHeap = 128 << 20

// A noiseReader is an endless body that sums what it has given.
type noiseReader struct {
	offset int
	sum    uint32
}

func (r *noiseReader) Read(p []byte) (int, error) {
	n := copy(p, noise[r.offset:])
	r.offset = (r.offset + n) % (len(noise) - 1) // an odd period, so that no buffer size divides it
	r.sum = crc32.Update(r.sum, crc32.IEEETable, p[:n])
	return n, nil
}

// A meter sums a body, and watches the heap as it goes by.
type meter struct {
	size, nextLook int64
	sum            uint32
	peakHeap       uint64
}

func (m *meter) Write(p []byte) (int, error) {
	m.sum = crc32.Update(m.sum, crc32.IEEETable, p)
	m.size += int64(len(p))
	if m.size >= m.nextLook {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		m.peakHeap, m.nextLook = max(m.peakHeap, stats.HeapAlloc), m.size+16<<20
	}
	return len(p), nil
}

func TestHugeBodies(t *testing.T) {
	if *gib == 0 {
		t.Skip("needs -gib")
	}
	size := *gib << 30
	for _, l := range lanes[:4] {
		for _, method := range []string{http.MethodGet, http.MethodPut} {
			for _, declared := range []bool{true, false} {
				t.Run(fmt.Sprintf("%s/%s/declared=%v", l.name, method, declared), func(t *testing.T) {
					sent, got := transfer(t, l, method, size, declared)
					if got.size != size || got.sum != sent.sum {
						t.Errorf("%d bytes with sum %x arrived, want %d with sum %x", got.size, got.sum, size, sent.sum)
					}
					if got.peakHeap > maxBulkHeap {
						t.Errorf("the heap reached %d MiB", got.peakHeap>>20)
					}
					t.Logf("%d GiB with a peak heap of %d MiB", *gib, got.peakHeap>>20)
				})
			}
		}
	}
}

// transfer downloads or uploads size bytes, whose length may be declared.
func transfer(t *testing.T, l lane, method string, size int64, declared bool) (sent noiseReader, got meter) {
	runtime.GC()
	source := io.LimitReader(&sent, size)
	served := make(chan error, 1)
	o := startOrigin(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		to, from := io.Writer(&got), io.Reader(r.Body)
		if r.Method == http.MethodGet {
			to, from = w, source
			if declared {
				w.Header().Set("Content-Length", strconv.FormatInt(size, 10))
			}
		}
		_, err := io.Copy(to, from)
		served <- err
	}))
	defer o.stop()
	tr := l.newTransport()
	defer tr.Close()

	req, err := http.NewRequestWithContext(t.Context(), method, l.url(o.addr()), nil)
	if err != nil {
		t.Fatal(err)
	}
	if method == http.MethodPut {
		req.Body = io.NopCloser(source)
		if declared {
			req.ContentLength = size
		}
	}
	res, err := tr.RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	defer res.Body.Close()
	if _, err := io.Copy(&got, res.Body); err != nil {
		t.Fatalf("client: %v", err)
	}
	if err := <-served; err != nil {
		t.Fatalf("server: %v", err)
	}
	return sent, got
}
