package allocation

import (
	"context"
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

// abortIfCancelled acts on a cancel that no watcher has seen yet.
func (c *Call) abortIfCancelled() {
	if cause := c.cancellation(); cause != nil {
		c.abort(cause)
	}
}

// watch has the call aborted as soon as its caller gives up or its response is late.
func (c *Call) watch() {
	var stop func() bool
	if c.cancel == nil {
		stop = context.AfterFunc(c.ctx, c.abortIfCancelled)
	} else {
		ended := make(chan struct{})
		stop = func() bool { close(ended); return true }
		go func() {
			select {
			case <-c.ctx.Done():
			case <-c.cancel:
			case <-ended:
				return
			}
			c.abortIfCancelled()
		}()
	}
	c.mu.Lock()
	ended := c.ended
	if c.watched, c.stopWatch = true, stop; c.current != nil {
		c.current.armHeaderTimerLocked()
	}
	c.mu.Unlock()
	if ended {
		stop()
	}
}

// abort stops the call in whatever phase it is. Once its connection has gone
// back to the pool there is nothing left to abort.
func (c *Call) abort(cause error) {
	c.mu.Lock()
	if c.cause != nil || c.ended || c.detached && cause != error(errAborted) {
		c.mu.Unlock()
		return
	}
	if c.cause = cause; c.aborted != nil {
		close(c.aborted)
	}
	a := c.current
	c.mu.Unlock()
	if a != nil && cause == error(errAborted) {
		a.fail(cause, codec.ByClient)
	} else if a != nil {
		a.fail(cause, codec.Aborted)
	}
}

func (c *Call) abortCause() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}

// whenAborted returns a channel that closes when the call is aborted.
func (c *Call) whenAborted() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted == nil {
		if c.aborted = make(chan struct{}); c.cause != nil {
			close(c.aborted)
		}
	}
	return c.aborted
}

// settleTimeout returns err, after giving http.Client's timer a moment. With
// Client.Timeout, that timer and the context's deadline fire together, and the
// client names its timeout only if the timer has closed Request.Cancel by the
// time it sees our error.
func (c *Call) settleTimeout(err error) error {
	if c.cancel == nil || err != context.DeadlineExceeded {
		return err
	}
	// The deadline may instead be the caller's own, and then the wait is wasted.
	// It is short for as long as that was so the last time.
	steps := 50
	if c.engine.ownDeadlines.Load() {
		steps = 3
	}
	// In steps, so that a process that was suspended does not wake up with the time gone.
	fired := false
	for ; steps > 0 && !fired; steps-- {
		fired = closedWithin(c.cancel, time.Millisecond)
	}
	c.engine.ownDeadlines.Store(!fired)
	return err
}
