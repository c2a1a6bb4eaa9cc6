package allocation

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"time"

	"github.com/sluice/sluice/codec"
)

func cancelChannel(req *http.Request) <-chan struct{} {
	//lint:ignore SA1019 http.Client.Timeout sets it for every transport but net/http's.
	return req.Cancel
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

func closedWithin(ch <-chan struct{}, d time.Duration) bool {
	if isClosed(ch) {
		return true
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ch:
		return true
	case <-timer.C:
		return false
	}
}

// firstTimeout reports whether anything can cancel the call, and if so how soon a timeout can.
func (c *Call) firstTimeout(now time.Time) (timeLeft time.Duration, cancellable bool) {
	headerTimeout := c.engine.config.HeaderTimeout
	timeLeft = cmp.Or(headerTimeout, math.MaxInt64)
	// Done is asked last, since it makes a context allocate its channel.
	if deadline, ok := c.ctx.Deadline(); ok {
		return min(timeLeft, deadline.Sub(now)), true
	}
	if c.cancel != nil || headerTimeout > 0 || c.ctx.Done() != nil {
		return timeLeft, true
	}
	return 0, false
}

// cancellation returns the error of a caller that has given up, or nil.
func (c *Call) cancellation() error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	if c.cancel != nil && isClosed(c.cancel) {
		return codec.ErrCanceled
	}
	return nil
}

// abortIfCancelled acts on a cancel that no watcher has seen yet. It returns
// the cause if the call has been aborted, for whatever reason.
func (c *Call) abortIfCancelled() error {
	if cause := c.cancellation(); cause != nil {
		c.abort(cause, callerGaveUp)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}

// watch has the call aborted as soon as its caller gives up or its response is late.
func (c *Call) watch() {
	stop := c.startWatcher()
	c.mu.Lock()
	live := c.state != ended
	if live {
		c.stopWatch = stop
		c.current.armHeaderTimerLocked()
	}
	c.mu.Unlock()
	if !live {
		stop()
	}
}

func (c *Call) startWatcher() (stop func() bool) {
	if c.cancel == nil {
		return context.AfterFunc(c.ctx, func() { c.abortIfCancelled() })
	}
	stopped := make(chan struct{})
	go func() {
		select {
		case <-c.ctx.Done():
		case <-c.cancel:
		case <-stopped:
			return
		}
		c.abortIfCancelled()
	}()
	return func() bool {
		close(stopped)
		return true
	}
}

// abort stops the call in whatever phase it is. Once its connection has gone
// back to the pool there is nothing left to abort.
func (c *Call) abort(cause error, why fault) {
	c.mu.Lock()
	if c.cause != nil || c.state == ended || c.state == detached && why == callerGaveUp {
		c.mu.Unlock()
		return
	}
	c.cause = cause
	if c.aborted != nil {
		close(c.aborted)
	}
	a := c.current
	c.mu.Unlock()
	if a != nil {
		a.fail(cause, why)
	}
}

// whenAborted returns a channel that closes when the call is aborted.
func (c *Call) whenAborted() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted == nil {
		c.aborted = make(chan struct{})
		if c.cause != nil {
			close(c.aborted)
		}
	}
	return c.aborted
}

// A callContext is a call as the pool and the codecs see it. It has the
// request's values, and ends when the call is aborted in any way.
type callContext Call

func (*callContext) Deadline() (time.Time, bool) { return time.Time{}, false }
func (c *callContext) Done() <-chan struct{}     { return (*Call)(c).whenAborted() }
func (c *callContext) Value(key any) any         { return c.ctx.Value(key) }

func (c *callContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return context.Canceled
	}
	return nil
}

// settleTimeout returns err, after giving http.Client's timer a moment. With
// Client.Timeout, that timer and the context's deadline fire together, and the
// client names its timeout only if the timer has closed Request.Cancel by the
// time it sees our error.
func (c *Call) settleTimeout(err error) error {
	if c.cancel == nil || err != context.DeadlineExceeded {
		return err
	}
	// If the deadline is the caller's own, the timer is not about to fire and the
	// wait is wasted. So the long wait is skipped if it was wasted the last time.
	fired := !c.engine.ownDeadlines.Load() && closedWithin(c.cancel, grace)
	// The short one also covers a pause of the process that used up the long one.
	fired = fired || closedWithin(c.cancel, grace/16)
	c.engine.ownDeadlines.Store(!fired)
	return err
}
