package allocation

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

// A callState is how far a call has got. It only moves down this list.
type callState uint8

const (
	attempting callState = iota // RoundTrip has not returned
	delivered                   // the caller has the response, so the call ends with its allocation
	detached                    // the caller has closed the response, so its cancels no longer count
	ended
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
	began    time.Time
	listing  listing
	attempts int

	// The body is one of these, or neither. They change only between attempts.
	payload payload
	source  *source

	// mu guards the fields below, and the shared ones of the call's allocations.
	mu        sync.Mutex
	state     callState
	current   *StreamAllocation
	cause     error         // why the call was aborted
	aborted   chan struct{} // closed with cause; made when someone needs to wait
	stopWatch func() bool   // nil until the call has a watcher

	first StreamAllocation // saves most calls a heap allocation
}

// Begin starts a call, which takes over body. After an error it has not.
// Otherwise the caller must defer Leave.
func (e *Engine) Begin(req *http.Request, body io.ReadCloser, head *codec.Request, now time.Time) (*Call, error) {
	ctx := req.Context()
	c := &Call{engine: e, req: req, ctx: ctx, cancel: cancelChannel(req), trace: httptrace.ContextClientTrace(ctx), began: now}
	if cause := c.cancellation(); cause != nil {
		return nil, c.settleTimeout(cause)
	}
	if err := c.takeBody(body, head); err != nil {
		return nil, err
	}
	timeLeft, needsWatch := c.firstTimeout(now)
	admitted, ok := e.calls.add(c, timeLeft, now)
	if !ok {
		return nil, pool.ErrClosed
	}
	if needsWatch && !admitted.polled {
		c.watch()
	}
	head.Trace = c.trace
	head.Crowded = admitted.crowded
	return c, nil
}

// advance moves the call on to a later state, and returns the one that it was in.
func (c *Call) advance(to callState) (from callState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	from = c.state
	c.state = max(from, to)
	return from
}

// Pause waits before a retry, and returns an error if the call has been
// aborted. It leaves the retry at least half the time that the call has.
func (c *Call) Pause(d time.Duration) error {
	if deadline, ok := c.ctx.Deadline(); ok {
		d = min(d, time.Until(deadline)/2)
	}
	c.current.reached = codec.PhaseQueue
	if d > 0 {
		closedWithin(c.whenAborted(), d)
	}
	return c.abortIfCancelled()
}

// Fail ends a call that has no response to give, and returns the error to
// report. Unless the request may have run, a body in memory is left unread.
func (c *Call) Fail(target *route.Target, err error, mayHaveRun bool) error {
	c.engine.countFailure(target.Address, c.current.phaseReached(), err)
	if mayHaveRun {
		c.payload.markRead()
	}
	c.end()
	// Callers expect a source to be closed by now, and may reuse a payload's
	// bytes. But a Read, Close or hook that blocks must not hold them up.
	if c.source != nil {
		closedWithin(c.source.closed, grace)
	} else if u := c.current.upload; u != nil {
		closedWithin(u.done, grace)
	}
	return c.settleTimeout(err)
}

var errPanicked = errors.New("sluice: a hook panicked")

// Leave gives back all that the call holds if RoundTrip is returning with
// neither a response nor an error, because a hook has panicked.
func (c *Call) Leave() {
	c.mu.Lock()
	state := c.state
	c.mu.Unlock()
	if state != attempting {
		return
	}
	defer c.end()
	if a := c.current; a != nil {
		a.fail(errPanicked, requestFailed) // if it has opened a stream
		a.returnUnused(pool.Result{})      // and if not
	}
}

// end stops the call's watcher, closes its body and takes it out of the registry.
// Only its first use has effect.
func (c *Call) end() {
	from := c.advance(ended)
	if from == ended {
		return
	}
	c.current.returnKept()
	if c.stopWatch != nil { // it is not set once the call has ended
		c.stopWatch()
	}
	if c.source != nil {
		c.source.abandon(c.readPatience(from))
	}
	if c.engine.calls.remove(c) {
		c.engine.closePool()
	}
}
