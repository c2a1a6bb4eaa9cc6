package allocation

import (
	"cmp"
	"context"
	"io"
	"math"
	"net/http"
	"net/http/httptrace"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
)

// A Call is one request, through all its attempts, until it fails or its
// response ends. Its exported methods are for the goroutine in RoundTrip.
//
// Nothing that a Call can reach may refer to the response: see leakGuard.
type Call struct {
	engine   *Engine
	req      *http.Request
	ctx      context.Context
	cancel   <-chan struct{} // Request.Cancel
	trace    *httptrace.ClientTrace
	inBubble bool // it runs under testing/synctest
	crowded  bool
	listed   listed

	// mu guards the fields below, and the shared ones of the call's
	// allocations, uploads and source.
	mu        sync.Mutex
	current   *StreamAllocation // the latest that has opened a stream
	source    *source           // the request body, unless it is payload or absent
	cause     error             // why the call was aborted
	aborted   chan struct{}     // closed with cause; made when someone needs to wait
	stopWatch func() bool
	watched   bool
	detached  bool // the caller has closed the response, so its cancels no longer count
	ended     bool

	payload []byte           // a body that is in memory: the caller's own bytes
	first   StreamAllocation // saves most calls an allocation
}

// Begin starts a call, which takes over body. After an error it has not.
func (e *Engine) Begin(req *http.Request, body io.ReadCloser, head *codec.Request, now time.Time) (*Call, error) {
	ctx := req.Context()
	c := &Call{engine: e, req: req, ctx: ctx, cancel: cancelChannel(req), trace: httptrace.ContextClientTrace(ctx)}
	c.inBubble = now == now.Round(0) // only a bubble's clock has no monotonic reading
	if cause := c.cancellation(); cause != nil {
		return nil, c.settleTimeout(cause)
	}
	if err := c.takeBody(body, head); err != nil {
		return nil, err
	}
	// Done is not called on a context with a deadline, as that would allocate its channel.
	deadline, hasDeadline := ctx.Deadline()
	needsWatch := hasDeadline || c.cancel != nil || e.config.HeaderTimeout > 0 || ctx.Done() != nil
	timeLeft := cmp.Or(e.config.HeaderTimeout, math.MaxInt64)
	if hasDeadline {
		timeLeft = min(timeLeft, deadline.Sub(now))
	}
	ok, watchNow := e.calls.add(c, needsWatch, timeLeft, now)
	if !ok {
		return nil, pool.ErrClosed
	}
	if watchNow {
		c.watch()
	}
	head.Trace, head.Crowded = c.trace, c.crowded
	return c, nil
}

// Pause waits before a retry, and returns an error if the call has been aborted.
func (c *Call) Pause(d time.Duration) error {
	if d > 0 {
		closedWithin(c.whenAborted(), d)
	}
	c.abortIfCancelled()
	return c.abortCause()
}

// Fail ends a call that has no response to give, and returns the error to report.
func (c *Call) Fail(err error) error {
	c.end()
	// Callers expect the request body to be closed by now, but a Read that
	// ignores Close must not hold them up.
	if c.current != nil && c.current.upload != nil {
		c.current.upload.endsWithin(uploadGrace)
	}
	return c.settleTimeout(err)
}

// end takes the call off the books. Only its first use has effect.
func (c *Call) end() {
	c.mu.Lock()
	if c.ended {
		c.mu.Unlock()
		return
	}
	c.ended = true
	stopWatch, src := c.stopWatch, c.source
	closeNow := src != nil && src.abandonLocked()
	c.mu.Unlock()

	if stopWatch != nil {
		stopWatch()
	}
	if c.engine.calls.remove(c) {
		c.engine.Pool.Close()
	}
	if closeNow {
		src.body.Close()
	}
}
