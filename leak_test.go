package sluice_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"log"
	"log/slog"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
)

// A leakLog collects what log/slog is told, one line a record.
type leakLog struct {
	mu    sync.Mutex
	lines []string
}

func captureLeakLog(t *testing.T) *leakLog {
	l := new(leakLog)
	// slog.SetDefault redirects package log too, and does not undo that.
	logger, output, flags := slog.Default(), log.Writer(), log.Flags()
	t.Cleanup(func() {
		slog.SetDefault(logger)
		log.SetOutput(output)
		log.SetFlags(flags)
	})
	slog.SetDefault(slog.New(slog.NewTextHandler(l, nil)))
	return l
}

func (l *leakLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(line))
	return len(line), nil
}

// about returns the lines that name f's host.
func (l *leakLog) about(f *fixture) (lines []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, line := range l.lines {
		if strings.Contains(line, f.server.Listener.Addr().String()) {
			lines = append(lines, line)
		}
	}
	return lines
}

// awaitReclaim collects garbage until f has one leak and no stream, and returns the warning.
func (l *leakLog) awaitReclaim(t *testing.T, f *fixture) string {
	t.Helper()
	eventually(t, "the leak to be reclaimed", func() bool {
		runtime.GC()
		return len(l.about(f)) > 0 && f.tr.Stats().Total.Streams == 0
	})
	runCleanups(t)
	mustEqual(t, "warnings", len(l.about(f)), 1)
	mustEqual(t, "leaks", f.tr.Stats().Total.Leaks, 1)
	return l.about(f)[0]
}

func (l *leakLog) wantNone(t *testing.T, f *fixture) {
	t.Helper()
	runCleanups(t)
	mustEqual(t, "warnings", l.about(f), nil)
	mustEqual(t, "leaks", f.tr.Stats().Total.Leaks, 0)
}

// runCleanups gives the collector time to find garbage and run its clean-ups.
func runCleanups(t *testing.T) {
	t.Helper()
	for range 3 {
		ran := make(chan struct{})
		runtime.AddCleanup(new([64]byte), func(ran chan struct{}) { close(ran) }, ran)
		runtime.GC()
		await(t, ran)
	}
}

// serveUnfinished sends the start of a response, and the rest once more is closed.
func serveUnfinished(more <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body io.Writer = w
		if r.URL.Query().Has("trailer") {
			w.Header().Set("Trailer", "Checksum")
		}
		if r.URL.Query().Has("gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			zipper := gzip.NewWriter(w)
			defer zipper.Close()
			body = zipper
		}
		io.WriteString(body, "start")
		if zipper, ok := body.(*gzip.Writer); ok {
			zipper.Flush()
		}
		w.(http.Flusher).Flush()
		if !r.URL.Query().Has("whole") {
			select {
			case <-more:
			case <-r.Context().Done():
			}
		}
		io.WriteString(body, " and end")
	}
}

// forgetBody reads count bytes of the response to req and drops it unclosed.
//
//go:noinline
func forgetBody(t *testing.T, f *fixture, req *http.Request, count int) {
	t.Helper()
	if _, err := io.ReadFull(send(t, f.client, req).Body, make([]byte, count)); err != nil {
		t.Fatal(err)
	}
}

func TestLeakIsReclaimed(t *testing.T) {
	for name, tc := range map[string]struct {
		query   string
		read    int
		timeout time.Duration
	}{
		"unread":           {},
		"partly read":      {read: 3},
		"wholly arrived":   {query: "whole"},
		"with trailers":    {query: "trailer"},
		"compressed":       {query: "gzip", read: 3},
		"with idle limits": {read: 3, timeout: time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			eachMode(t, func(t *testing.T, m mode) {
				warnings := captureLeakLog(t)
				f := newFixture(t, m, serveUnfinished(nil))
				f.tr.BodyIdleTimeout, f.tr.ResponseHeaderTimeout = tc.timeout, tc.timeout
				// The request and its context outlive the body, as a long-lived caller's do.
				req := newRequest(t, http.MethodGet, f.url+"/?"+tc.query, nil)
				forgetBody(t, f, req, tc.read)
				warnings.awaitReclaim(t, f)
				runtime.KeepAlive(req)
			}, h1, h2)
		})
	}
}

func TestLeakWarning(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		for _, stacks := range []bool{false, true} {
			warnings := captureLeakLog(t)
			f := newFixture(t, m, serveUnfinished(nil))
			f.tr.LeakStacks = stacks
			req := newRequest(t, http.MethodPut, f.url+"/some/path?token=secret", bytes.NewReader(nil))
			req.SetBasicAuth("user", "secret")
			forgetBody(t, f, req, 0)
			warning := warnings.awaitReclaim(t, f)
			for text, want := range map[string]bool{"level=WARN": true, "PUT": true, "/some/path": true, "secret": false, "forgetBody": stacks} {
				if strings.Contains(warning, text) != want {
					t.Errorf("with LeakStacks %t, holding %q should be %t of: %s", stacks, text, want, warning)
				}
			}
		}
	}, h1, h2)
}

func TestLeakFreesPlaceForWaiter(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		warnings := captureLeakLog(t)
		f := newFixture(t, m, serveUnfinished(nil), simStreamLimit(1))
		f.tr.MaxConnsPerHost = 1
		forgetBody(t, f, newRequest(t, http.MethodGet, f.url, nil), 0)
		done := make(chan error, 1)
		req := newRequest(t, http.MethodGet, f.url+"/?whole", nil)
		go func() {
			_, err := fetch(f.client, req)
			done <- err
		}()
		warnings.awaitReclaim(t, f)
		if err := await(t, done); err != nil {
			t.Fatal(err)
		}
		if m.isHTTP2() {
			mustEqual(t, "dials", f.tr.Stats().Total.Dials, 1)
		}
	})
}

func TestLeakSparesBodyInUse(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		warnings := captureLeakLog(t)
		more := make(chan struct{})
		f := newFixture(t, m, serveUnfinished(more))
		rest := make(chan string)
		for _, query := range []string{"", "gzip"} {
			// Only the body is kept, and only by a Read that is its last use.
			body := send(t, f.client, newRequest(t, http.MethodGet, f.url+"/?"+query, nil)).Body
			must(io.ReadFull(body, make([]byte, len("start"))))
			go func() {
				buf := make([]byte, 1)
				count, err := body.Read(buf)
				if err != nil {
					t.Error(err)
				}
				rest <- string(buf[:count])
			}()
		}
		kept := send(t, f.client, newRequest(t, http.MethodGet, f.url, nil))

		warnings.wantNone(t, f)
		close(more)
		mustEqual(t, "blocked reads", []string{await(t, rest), await(t, rest)}, []string{" ", " "})
		mustEqual(t, "body", readBody(t, kept), "start and end")
		eventually(t, "the two dropped bodies to be reclaimed", func() bool {
			runtime.GC()
			return f.tr.Stats().Total.Streams == 0
		})
	}, h1, h2)
}

func TestLeakIsNotReportedForEndedResponse(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		warnings := captureLeakLog(t)
		f := newFixture(t, m, serveUnfinished(nil))
		whole := f.url + "/?whole"
		send(t, f.client, newRequest(t, http.MethodGet, f.url, nil)).Body.Close()
		must(io.ReadAll(send(t, f.client, newRequest(t, http.MethodGet, whole, nil)).Body))
		must(io.ReadAll(send(t, f.client, newRequest(t, http.MethodGet, whole+"&gzip", nil)).Body))
		send(t, f.client, newRequest(t, http.MethodHead, whole, nil))

		ctx, cancel := context.WithCancel(t.Context())
		res := send(t, f.client, newRequest(t, http.MethodGet, f.url, nil).WithContext(ctx))
		cancel()
		if _, err := io.ReadAll(res.Body); err == nil {
			t.Error("a cancelled body was read to its end")
		}
		warnings.wantNone(t, f)
	}, h1, h2)
}

// A clean-up runs outside the bubble, where touching its channels is fatal.
func TestLeakDetectionIsOffInABubble(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.respond = serveUnfinished(nil)
		forgetBody(t, &fixture{client: &http.Client{Transport: n.tr}}, n.request("a"), 0)
		for range 3 {
			runtime.GC()
		}
		total := n.tr.Stats().Total
		mustEqual(t, "streams and leaks", []int{total.Streams, int(total.Leaks)}, []int{1, 0})
	}, h1, h2)
}
