package allocation

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"runtime"
	"strings"
	"sync"
)

// A leakGuard is held by a response body and by nothing else, so the collector
// finds it when it finds the body. Attaching a cleanup is slow, so guards keep
// theirs and are recycled; what a cleanup acts on is in the guard's record.
type leakGuard struct{ *leakRecord }

type leakRecord struct {
	mu sync.Mutex // orders the cleanup after the last arming
	suspect
}

// A suspect is a response that has not ended. It is zero in a guard that is not armed.
type suspect struct {
	a                  *StreamAllocation
	method, host, path string // copied, since the caller may reuse the request
	stack              []uintptr
}

var leakGuards = sync.Pool{New: func() any {
	g := &leakGuard{new(leakRecord)}
	runtime.AddCleanup(g, (*leakRecord).collected, g.leakRecord)
	return g
}}

// newLeakGuard returns nil in a testing/synctest bubble, where a cleanup would
// crash the program by touching the bubble's timers from outside.
func newLeakGuard(a *StreamAllocation) *leakGuard {
	// Only a bubble's clock has no monotonic reading.
	if a.call.began == a.call.began.Round(0) {
		return nil
	}
	req := a.call.req
	g := leakGuards.Get().(*leakGuard)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.suspect = suspect{a: a, method: req.Method, host: req.URL.Host, path: req.URL.Path}
	if a.call.engine.config.LeakStacks {
		g.stack = make([]uintptr, 32)
		g.stack = g.stack[:runtime.Callers(3, g.stack)]
	}
	return g
}

// disarm recycles g, which may be nil.
func (g *leakGuard) disarm() {
	if g == nil {
		return
	}
	g.mu.Lock()
	g.suspect = suspect{}
	g.mu.Unlock()
	leakGuards.Put(g)
}

var errLeaked = errors.New("sluice: response body was never closed")

func (r *leakRecord) collected() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.a != nil {
		go r.reclaim() // a cleanup must not block
	}
}

// reclaim ends a leaked response and warns of it, unless its allocation has failed already.
func (r *leakRecord) reclaim() {
	a := r.a
	if !a.claim(answered, errLeaked) {
		return
	}
	a.call.engine.Pool.CountLeak(a.grant.Conn.Address())
	attrs := []any{"method", cmp.Or(r.method, http.MethodGet), "host", r.host, "path", r.path}
	if r.stack != nil {
		attrs = append(attrs, "stack", formatStack(r.stack))
	}
	slog.Warn("sluice: response body was never closed; reclaimed its connection", attrs...)
	a.tearDown(requestFailed)
}

func formatStack(stack []uintptr) string {
	var out strings.Builder
	frames := runtime.CallersFrames(stack)
	for more := true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		fmt.Fprintf(&out, "%s\n\t%s:%d\n", f.Function, f.File, f.Line)
	}
	return out.String()
}
