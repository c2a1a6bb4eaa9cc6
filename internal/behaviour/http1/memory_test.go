package http1_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

// heldByEach returns how much live heap each result of hold accounts for.
func heldByEach(count int, hold func(i int) any) int {
	live := func() int {
		runtime.GC()
		runtime.GC() // the second empties the pools
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	held := make([]any, count)
	before := live()
	for i := range held {
		held[i] = hold(i)
	}
	defer runtime.KeepAlive(held)
	return (live() - before) / count
}

func TestPartlyReadResponseHoldsLittle(t *testing.T) {
	wire := []byte(wireSized("", strings.Repeat("x", 8<<20)))
	url := "http://" + StartRawServer(t, func(c net.Conn, _ *bufio.Reader, _ *http.Request) { c.Write(wire) })
	for name, tc := range map[string]struct {
		readSize int
		closed   bool
		limit    int // with the server's share, which is about 6 KB while the connection is open
	}{
		"small reads": {readSize: 1000, limit: 22 << 10},
		"large reads": {readSize: 32 << 10, limit: 14 << 10},
		"closed":      {readSize: 1000, closed: true, limit: 11 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			client := &http.Client{Transport: NewTransport(t, H1)}
			p := make([]byte, tc.readSize)
			held := heldByEach(20, func(int) any {
				res := Send(t, client, NewRequest(t, "GET", url, nil))
				t.Cleanup(func() { res.Body.Close() })
				for range (1 << 20) / len(p) {
					Must(io.ReadFull(res.Body, p))
				}
				if tc.closed {
					res.Body.Close()
				}
				return res
			})
			if held > tc.limit {
				t.Errorf("each holds %d bytes, want at most %d", held, tc.limit)
			}
		})
	}
}

func TestKeptHeaderValueHoldsLittleOfItsHead(t *testing.T) {
	f := NewFixture(t, H1, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", r.URL.Path)
		for i := range 16 {
			w.Header().Set(fmt.Sprint("X-", i), r.URL.Path+strings.Repeat("x", 280))
		}
	})
	for name, keep := range map[string]func(http.Header) any{
		"string": func(h http.Header) any { return h.Get("Etag") },
		"slice":  func(h http.Header) any { return h.Values("Etag") },
	} {
		held := heldByEach(500, func(i int) any {
			return keep(Send(t, f.Client, NewRequest(t, "GET", fmt.Sprint(f.URL, "/", i), nil)).Header)
		})
		if held > 1<<10 {
			t.Errorf("a kept %s holds %d bytes, want at most 1024", name, held)
		}
	}
}

// The collector may take a download's buffer between any two reads.
func TestDownloadIsWholeThoughCollectionsInterruptIt(t *testing.T) {
	text := Noise(3 << 20)
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/sized" {
				w.Header().Set("Content-Length", fmt.Sprint(len(text)))
			}
			io.WriteString(w, text)
		})
		for _, path := range []string{"/sized", "/chunked", "/sized"} {
			res := Send(t, f.Client, NewRequest(t, "GET", f.URL+path, nil))
			var got bytes.Buffer
			p := make([]byte, 300<<10)
			sizes := []int{1, 700, 32 << 10, 9000, 32 << 10, 32 << 10, 5000, len(p), 20_000, 20_000, 20_000}
			var err error
			for i := 0; err == nil; i++ {
				var n int
				n, err = res.Body.Read(p[:sizes[i%len(sizes)]])
				got.Write(p[:n])
				if i%7 == 0 {
					runtime.GC()
				}
			}
			AssertErrorIs(t, err, io.EOF)
			AssertEqual(t, path, DigestOf(got.String()), DigestOf(text))
		}
		AssertEqual(t, "dials", f.Transport.Stats().Total.Dials, 1)
	}, H1, HTTPS1)
}
