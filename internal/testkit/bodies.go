package testkit

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
)

// LargeUpload is more than a socket's buffers hold.
var LargeUpload = make([]byte, 16<<20)

// An EndlessUpload is a request body of zeros that never ends.
type EndlessUpload struct{}

func (EndlessUpload) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// Streamed hides a reader's type, so that its length is unknown and the
// request has no GetBody.
func Streamed(r io.Reader) io.Reader { return struct{ io.Reader }{r} }

// A SimBody is a request body that counts its closes.
type SimBody struct {
	io.Reader
	closes atomic.Int32
}

func (b *SimBody) Close() error {
	b.closes.Add(1)
	return nil
}

func DigestOf(s string) string { return fmt.Sprintf("%d:%x", len(s), sha256.Sum256([]byte(s))) }

// Noise returns n bytes that do not repeat, the same on every run.
func Noise(n int) string {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{}).Read(b)
	return string(b)
}

func GzipOf(s string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	io.WriteString(w, s)
	w.Close()
	return b.String()
}

// A SpyBody is a request body of a type that no transport knows. It counts
// its closes, and passes them on.
type SpyBody struct {
	io.Reader
	closes atomic.Int32
}

func SpyOn(text string) *SpyBody { return &SpyBody{Reader: strings.NewReader(text)} }

func (b *SpyBody) Close() error {
	b.closes.Add(1)
	if c, ok := b.Reader.(io.Closer); ok {
		return c.Close()
	}
	return nil
}

// AssertClosedOnce waits for the first close, which may follow RoundTrip's return.
func (b *SpyBody) AssertClosedOnce(t testing.TB) {
	t.Helper()
	Eventually(t, "the request body to be closed", func() bool { return b.closes.Load() > 0 })
	AssertEqual(t, "closes of the request body", b.closes.Load(), 1)
}

type ReadFunc func([]byte) (int, error)

func (f ReadFunc) Read(p []byte) (int, error) { return f(p) }
