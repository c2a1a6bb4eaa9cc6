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

	"github.com/sluice/sluice/codec"
)

// A leakGuard is held by a response body and by nothing else, so the collector
// finds it when it finds the body. Attaching a cleanup is slow, so guards keep
// theirs and are recycled; what a cleanup acts on is in the guard's record.
type leakGuard struct{ *leakRecord }

type leakRecord struct {
	mu                 sync.Mutex        // orders the cleanup after the last arming
	a                  *StreamAllocation // nil unless armed
	method, host, path string            // copied, since the caller may reuse the request
	stack              []uintptr
}

var leakGuards = sync.Pool{New: func() any {
	g := &leakGuard{new(leakRecord)}
	runtime.AddCleanup(g, (*leakRecord).collected, g.leakRecord)
	return g
}}

func newLeakGuard(a *StreamAllocation) *leakGuard {
	g, req := leakGuards.Get().(*leakGuard), a.call.req
	g.mu.Lock()
	defer g.mu.Unlock()
	g.a, g.method, g.host, g.path = a, req.Method, req.URL.Host, req.URL.Path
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
	g.a, g.method, g.host, g.path, g.stack = nil, "", "", "", nil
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

// reclaim has nothing to say of a body whose request was cancelled or closed under a read.
func (r *leakRecord) reclaim() {
	a := r.a
	if !a.claim(errLeaked) {
		return
	}
	a.call.engine.Pool.CountLeak(a.conn.Address())
	attrs := []any{"method", cmp.Or(r.method, http.MethodGet), "host", r.host, "path", r.path}
	if r.stack != nil {
		attrs = append(attrs, "stack", formatStack(r.stack))
	}
	slog.Warn("sluice: response body was never closed; reclaimed its connection", attrs...)
	a.tearDown(codec.Aborted)
}

func formatStack(stack []uintptr) string {
	var out strings.Builder
	for frames, more := runtime.CallersFrames(stack), true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		fmt.Fprintf(&out, "%s\n\t%s:%d\n", f.Function, f.File, f.Line)
	}
	return out.String()
}
