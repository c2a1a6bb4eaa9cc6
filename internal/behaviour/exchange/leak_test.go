package exchange_test

import (
	"bytes"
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

	. "github.com/sluice/sluice/internal/testkit"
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
func (l *leakLog) about(f *Fixture) (lines []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, line := range l.lines {
		if strings.Contains(line, f.Server.Listener.Addr().String()) {
			lines = append(lines, line)
		}
	}
	return lines
}

// awaitReclaim collects garbage until f has one leak and no stream, and returns the warning.
func (l *leakLog) awaitReclaim(t *testing.T, f *Fixture) string {
	t.Helper()
	Eventually(t, "the leak to be reclaimed", func() bool {
		runtime.GC()
		return len(l.about(f)) > 0 && f.Transport.Stats().Total.Streams == 0
	})
	runCleanups(t)
	MustEqual(t, "warnings", len(l.about(f)), 1)
	MustEqual(t, "leaks", f.Transport.Stats().Total.Leaks, 1)
	return l.about(f)[0]
}

func (l *leakLog) wantNone(t *testing.T, f *Fixture) {
	t.Helper()
	runCleanups(t)
	MustEqual(t, "warnings", l.about(f), nil)
	MustEqual(t, "leaks", f.Transport.Stats().Total.Leaks, 0)
}

// runCleanups gives the collector time to find garbage and run its clean-ups.
func runCleanups(t *testing.T) {
	t.Helper()
	for range 3 {
		ran := make(chan struct{})
		runtime.AddCleanup(new([64]byte), func(ran chan struct{}) { close(ran) }, ran)
		runtime.GC()
		Await(t, ran)
	}
}

// forgetBody reads count bytes of the response to req and drops it unclosed.
//
//go:noinline
func forgetBody(t *testing.T, f *Fixture, req *http.Request, count int) {
	t.Helper()
	if _, err := io.ReadFull(Send(t, f.Client, req).Body, make([]byte, count)); err != nil {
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
			EachMode(t, func(t *testing.T, m Mode) {
				warnings := captureLeakLog(t)
				f := NewFixture(t, m, ServeUnfinished(nil))
				f.Transport.BodyIdleTimeout, f.Transport.ResponseHeaderTimeout = tc.timeout, tc.timeout
				// The request and its context outlive the body, as a long-lived caller's do.
				req := NewRequest(t, http.MethodGet, f.URL+"/?"+tc.query, nil)
				forgetBody(t, f, req, tc.read)
				warnings.awaitReclaim(t, f)
				runtime.KeepAlive(req)
			}, H1, H2)
		})
	}
}

func TestLeakWarning(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		for _, stacks := range []bool{false, true} {
			warnings := captureLeakLog(t)
			f := NewFixture(t, m, ServeUnfinished(nil))
			f.Transport.LeakStacks = stacks
			req := NewRequest(t, http.MethodPut, f.URL+"/some/path?token=secret", bytes.NewReader(nil))
			req.SetBasicAuth("user", "secret")
			forgetBody(t, f, req, 0)
			warning := warnings.awaitReclaim(t, f)
			for text, want := range map[string]bool{"level=WARN": true, "PUT": true, "/some/path": true, "secret": false, "forgetBody": stacks} {
				if strings.Contains(warning, text) != want {
					t.Errorf("with LeakStacks %t, holding %q should be %t of: %s", stacks, text, want, warning)
				}
			}
		}
	}, H1, H2)
}

func TestLeakFreesPlaceForWaiter(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		warnings := captureLeakLog(t)
		f := NewFixture(t, m, ServeUnfinished(nil), SimStreamLimit(1))
		f.Transport.MaxConnsPerHost = 1
		forgetBody(t, f, NewRequest(t, http.MethodGet, f.URL, nil), 0)
		done := make(chan error, 1)
		req := NewRequest(t, http.MethodGet, f.URL+"/?whole", nil)
		go func() {
			_, err := Fetch(f.Client, req)
			done <- err
		}()
		warnings.awaitReclaim(t, f)
		if err := Await(t, done); err != nil {
			t.Fatal(err)
		}
		if m.IsHTTP2() {
			MustEqual(t, "dials", f.Transport.Stats().Total.Dials, 1)
		}
	})
}

func TestLeakSparesBodyInUse(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		warnings := captureLeakLog(t)
		more := make(chan struct{})
		f := NewFixture(t, m, ServeUnfinished(more))
		rest := make(chan string)
		for _, query := range []string{"", "gzip"} {
			// Only the body is kept, and only by a Read that is its last use.
			body := Send(t, f.Client, NewRequest(t, http.MethodGet, f.URL+"/?"+query, nil)).Body
			Must(io.ReadFull(body, make([]byte, len("start"))))
			go func() {
				buf := make([]byte, 1)
				count, err := body.Read(buf)
				if err != nil {
					t.Error(err)
				}
				rest <- string(buf[:count])
			}()
		}
		kept := Send(t, f.Client, NewRequest(t, http.MethodGet, f.URL, nil))

		warnings.wantNone(t, f)
		close(more)
		MustEqual(t, "blocked reads", []string{Await(t, rest), Await(t, rest)}, []string{" ", " "})
		MustEqual(t, "body", ReadBody(t, kept), "start and end")
		Eventually(t, "the two dropped bodies to be reclaimed", func() bool {
			runtime.GC()
			return f.Transport.Stats().Total.Streams == 0
		})
	}, H1, H2)
}

func TestLeakIsNotReportedForEndedResponse(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		warnings := captureLeakLog(t)
		f := NewFixture(t, m, ServeUnfinished(nil))
		whole := f.URL + "/?whole"
		Send(t, f.Client, NewRequest(t, http.MethodGet, f.URL, nil)).Body.Close()
		Must(io.ReadAll(Send(t, f.Client, NewRequest(t, http.MethodGet, whole, nil)).Body))
		Must(io.ReadAll(Send(t, f.Client, NewRequest(t, http.MethodGet, whole+"&gzip", nil)).Body))
		Send(t, f.Client, NewRequest(t, http.MethodHead, whole, nil))

		ctx, cancel := context.WithCancel(t.Context())
		res := Send(t, f.Client, NewRequest(t, http.MethodGet, f.URL, nil).WithContext(ctx))
		cancel()
		if _, err := io.ReadAll(res.Body); err == nil {
			t.Error("a cancelled body was read to its end")
		}
		warnings.wantNone(t, f)
	}, H1, H2)
}

// A clean-up runs outside the bubble, where touching its channels is fatal.
func TestLeakDetectionIsOffInABubble(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = ServeUnfinished(nil)
		forgetBody(t, &Fixture{Client: &http.Client{Transport: n.Transport}}, n.Request("a"), 0)
		for range 3 {
			runtime.GC()
		}
		total := n.Transport.Stats().Total
		MustEqual(t, "streams and leaks", []int{total.Streams, int(total.Leaks)}, []int{1, 0})
	}, H1, H2)
}
