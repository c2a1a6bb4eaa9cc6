package sluice_test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// assertEqual reports a difference. Nil and empty maps and slices are equal.
func assertEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// assertErrorText reports an error that is nil or lacks phrase.
func assertErrorText(t testing.TB, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("error = %v, want one that says %q", err, phrase)
	}
}

// eachModeInBubble is eachMode with every subtest in a synctest bubble.
func eachModeInBubble(t *testing.T, test func(*testing.T, mode), modes ...mode) {
	t.Helper()
	eachMode(t, func(t *testing.T, m mode) {
		synctest.Test(t, func(t *testing.T) { test(t, m) })
	}, modes...)
}

// roundTripError returns the error, as the transport gave it, of a request that must fail.
func roundTripError(t testing.TB, rt http.RoundTripper, req *http.Request) error {
	t.Helper()
	res, err := rt.RoundTrip(req)
	if err == nil {
		res.Body.Close()
		t.Fatalf("got %q, want an error", res.Status)
	}
	return err
}

// fetchInBackground runs fetch and delivers its error.
func fetchInBackground(c *http.Client, req *http.Request) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := fetch(c, req)
		done <- err
	}()
	return done
}

func withTrace(req *http.Request, trace *httptrace.ClientTrace) *http.Request {
	return req.WithContext(httptrace.WithClientTrace(req.Context(), trace))
}

// readExactly reads as many bytes as want has, and compares them.
func readExactly(t testing.TB, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got[:n], err, want)
	}
}

func replyOK(w http.ResponseWriter, _ *http.Request)    { io.WriteString(w, "ok") }
func replyProto(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Proto) }
func replyHost(w http.ResponseWriter, r *http.Request)  { io.WriteString(w, r.Host) }

// replyPeer answers with the client's address, which identifies the connection.
func replyPeer(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.RemoteAddr) }

// replyDigest answers with the digestOf the request's body.
func replyDigest(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	io.WriteString(w, digestOf(string(body)))
}

// replyThenStall sends the head and "start", and waits for the client to leave.
func replyThenStall(w http.ResponseWriter, r *http.Request) {
	writeNow(w, "start")
	<-r.Context().Done()
}

func writeNow(w http.ResponseWriter, text string) {
	io.WriteString(w, text)
	http.NewResponseController(w).Flush()
}

func digestOf(s string) string { return fmt.Sprintf("%d:%x", len(s), sha256.Sum256([]byte(s))) }

// noise returns n bytes that do not repeat, the same on every run.
func noise(n int) string {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{}).Read(b)
	return string(b)
}

func gzipOf(s string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	io.WriteString(w, s)
	w.Close()
	return b.String()
}

// A spyBody is a request body of a type that no transport knows. It counts
// its closes, and passes them on.
type spyBody struct {
	io.Reader
	closes atomic.Int32
}

func spyOn(text string) *spyBody { return &spyBody{Reader: strings.NewReader(text)} }

func (b *spyBody) Close() error {
	b.closes.Add(1)
	if c, ok := b.Reader.(io.Closer); ok {
		return c.Close()
	}
	return nil
}

// assertClosedOnce waits for the first close, which may follow RoundTrip's return.
func (b *spyBody) assertClosedOnce(t testing.TB) {
	t.Helper()
	eventually(t, "the request body to be closed", func() bool { return b.closes.Load() > 0 })
	assertEqual(t, "closes of the request body", b.closes.Load(), 1)
}

type readFunc func([]byte) (int, error)

func (f readFunc) Read(p []byte) (int, error) { return f(p) }

type tripFunc func(*http.Request) (*http.Response, error)

func (f tripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// A journal collects lines from many goroutines.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) add(format string, args ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, fmt.Sprintf(format, args...))
}

func (j *journal) all() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.lines)
}

type dialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// dialOnly returns a dialer that reaches l whatever it is asked for, and notes what that was.
func dialOnly(l net.Listener, asked *journal) dialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		asked.add("%s %s", network, addr)
		return new(net.Dialer).DialContext(ctx, l.Addr().Network(), l.Addr().String())
	}
}

// listenUnix opens a Unix socket, which the caller must close.
func listenUnix(t testing.TB) net.Listener {
	dir := must(os.MkdirTemp("", "")) // t.TempDir is too long for a socket's path
	t.Cleanup(func() { os.RemoveAll(dir) })
	return must(net.Listen("unix", filepath.Join(dir, "s")))
}

// acceptEach runs serve for each connection to l, and then closes it. Cleanup
// closes l and every connection, and waits.
func acceptEach(t testing.TB, l net.Listener, serve func(net.Conn)) {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer context.AfterFunc(ctx, func() { c.Close() })()
				defer c.Close()
				serve(c)
			})
		}
	})
	t.Cleanup(func() {
		l.Close()
		stop()
		running.Wait()
	})
}

// startRawServer returns the host and port of a server that reads one HTTP/1
// request head from each connection and leaves the rest to serve.
func startRawServer(t testing.TB, serve func(c net.Conn, rest *bufio.Reader, req *http.Request)) string {
	l := listen(t, "127.0.0.1:0")
	acceptEach(t, l, func(c net.Conn) {
		rest := bufio.NewReader(c)
		if req, err := http.ReadRequest(rest); err == nil {
			serve(c, rest, req)
		}
	})
	return l.Addr().String()
}

// startTextServer returns the URL of a server that answers with text and hangs up.
func startTextServer(t testing.TB, text string) string {
	return "http://" + startRawServer(t, func(c net.Conn, _ *bufio.Reader, req *http.Request) {
		io.Copy(io.Discard, req.Body)
		io.WriteString(c, text)
	})
}

// refusingAddr returns a loopback address that refuses connections. It is the
// local end of a connection, so that no other listener can be given the port.
func refusingAddr(t testing.TB) string {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	c := must(dialer.Dial("tcp", listen(t, "127.0.0.1:0").Addr().String()))
	t.Cleanup(func() { c.Close() })
	return c.LocalAddr().String()
}

// settle lets a bubble's short timers fire and its goroutines come to rest.
func settle() {
	time.Sleep(100 * time.Millisecond)
	synctest.Wait()
}
