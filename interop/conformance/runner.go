//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// A test is a test or subtest that runs in a process of its own.
type test struct {
	bin      *binary
	name     string
	baseline bool // run with net/http's implementation, not sluice
}

func (t test) String() string { return t.bin.pkg + " " + t.name }

type verdict string

const (
	pass verdict = "PASS"
	fail verdict = "FAIL"
	skip verdict = "SKIP"
)

type result struct {
	test
	verdict  verdict
	output   string
	elapsed  time.Duration
	retries  int
	requests int    // calls of http.Transport.RoundTrip
	outside  string // a refused dial or DNS target, if any
}

// runAll runs tests in parallel and passes their results to report, in order.
func (w *workspace) runAll(ctx context.Context, tests []test, report func(result)) error {
	results := make([]chan result, len(tests))
	queue := make(chan int, len(tests))
	for i := range tests {
		results[i] = make(chan result, 1)
		queue <- i
	}
	close(queue)
	var workers sync.WaitGroup
	defer workers.Wait()
	for range w.parallel {
		workers.Go(func() {
			for i := range queue {
				results[i] <- w.runRetrying(ctx, tests[i])
			}
		})
	}
	for _, c := range results {
		r := <-c
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		report(r)
	}
	return nil
}

// runRetrying gives a module's test three tries, unless it hangs: unlike the
// tests of applicable.txt, it may be unreliable with net/http too.
func (w *workspace) runRetrying(ctx context.Context, t test) result {
	for retries := 0; ; retries++ {
		r := w.runOne(ctx, t)
		r.retries = retries
		if w.module == "" || retries == 2 || r.verdict != fail || r.outside != "" || r.elapsed >= w.timeout {
			return r
		}
	}
}

func (w *workspace) runOne(ctx context.Context, t test) result {
	var pattern []string
	for part := range strings.SplitSeq(t.name, "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	r, err := w.execute(ctx, t, "-test.v", "-test.paniconexit0", "-test.run="+strings.Join(pattern, "/"))
	switch {
	case err != nil:
		r.output += err.Error() + "\n"
	case strings.Contains(r.output, "--- PASS: "+t.name+" ("):
		r.verdict = pass
	case strings.Contains(r.output, "--- SKIP: "):
		r.verdict = skip
	default:
		r.output = "the test did not run\n" + r.output
	}
	return r
}

// execute runs t's binary in isolation. The verdict it returns is always fail.
func (w *workspace) execute(ctx context.Context, t test, args ...string) (result, error) {
	r := result{test: t, verdict: fail}
	tmp, err := os.MkdirTemp(w.dir, "")
	if err != nil {
		return r, err
	}
	defer os.RemoveAll(tmp)
	events := filepath.Join(tmp, "events")
	if err := writeFile(events, nil); err != nil {
		return r, err
	}

	// The binary's own timeout prints stacks; the later one is a backstop.
	ctx, cancel := context.WithTimeout(ctx, w.timeout+5*time.Second)
	defer cancel()
	argv := []string{t.bin.path, "-test.short", fmt.Sprint("-test.timeout=", w.timeout)}
	cmd, err := isolated(ctx, append(argv, args...)...)
	if err != nil {
		return r, err
	}
	var out cappedBuffer
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.bin.dir, &out, &out
	cmd.Env = append(slices.DeleteFunc(cmd.Environ(), disturbsTests),
		"HOME="+tmp, "TMPDIR="+tmp, "CONFORMANCE_EVENTS="+events, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	if t.baseline {
		cmd.Env = append(cmd.Env, "CONFORMANCE_BASELINE=1")
	}
	start := time.Now()
	runErr := cmd.Run()
	r.output, r.elapsed = string(out), time.Since(start)

	log, err := os.ReadFile(events)
	if err != nil {
		return r, err
	}
	for line := range strings.Lines(string(log)) {
		if target, ok := strings.CutPrefix(line, "outside "); ok {
			r.outside = strings.TrimSpace(target)
		} else {
			r.requests++
		}
	}
	return r, runErr
}

// disturbsTests reports whether a NAME=value must be hidden from tests.
func disturbsTests(env string) bool {
	name, _, _ := strings.Cut(strings.ToUpper(env), "=")
	return strings.HasSuffix(name, "_PROXY") || strings.HasPrefix(name, "CONFORMANCE_")
}

// A cappedBuffer keeps the first 16 MiB or so written to it.
type cappedBuffer []byte

func (b *cappedBuffer) Write(p []byte) (int, error) {
	if len(*b) < 16<<20 {
		*b = append(*b, p...)
	}
	return len(p), nil
}
