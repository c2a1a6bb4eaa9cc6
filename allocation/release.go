package allocation

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
)

// A fault says whose doing it is that an allocation failed.
type fault uint8

const (
	callerGaveUp     fault = iota // a cancel, or a timeout that the caller set
	requestFailed                 // its body failed, or its response was not wanted
	connectionFailed              // the network or the server broke the exchange off
	transportClosed
)

// outcome is for a connection that cannot survive an aborted exchange.
func (f fault) outcome(cause error) codec.Outcome {
	switch {
	case f == transportClosed:
		return codec.Outcome{Retire: codec.ByClient}
	case f != connectionFailed:
		return codec.Outcome{Retire: codec.Aborted}
	case cause == io.EOF, cause == codec.ErrServerClosedIdle, cause == codec.ErrStrayBytes, cause == errUploadUnwanted, codec.IsReset(cause):
		return codec.Outcome{Retire: codec.ByServer, Cause: cause}
	}
	return codec.Outcome{Retire: codec.Broken, Cause: cause}
}

// evidence is what a failure before any response shows of the connection.
func (f fault) evidence(progress codec.Progress) pool.Evidence {
	switch {
	case f == connectionFailed && (progress == codec.Unsent || progress == codec.Unanswered):
		return pool.Lost
	case f == callerGaveUp && progress == codec.Unanswered:
		return pool.Silent
	}
	return pool.NoEvidence
}

// claim marks an allocation released, if its stream is open and it is not past
// the given phase. Of all who try, one is told true, and that one must give the
// grant back. cause is nil for a clean end.
func (a *StreamAllocation) claim(upTo phase, cause error) bool {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	if a.phase == unopened || a.phase > upTo {
		return false
	}
	a.phase = released
	a.cause = cause
	if cause != nil {
		a.tornDown = make(chan struct{})
	}
	a.stopHeaderTimerLocked()
	return true
}

// failure returns the cause of an allocation that has failed, or nil.
func (a *StreamAllocation) failure() error {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	return a.cause
}

// awaitFailure returns the cause of an allocation that is known to have failed.
// It first waits for the grant to go back, so that the pool knows of the failure
// before the caller's next request. A slow Close of the connection is not waited for.
func (a *StreamAllocation) awaitFailure() error {
	closedWithin(a.tornDown, grace)
	return a.cause
}

// fail aborts the exchange, from any goroutine, and reports whether it was still live.
func (a *StreamAllocation) fail(cause error, why fault) bool {
	live := a.claim(answered, cause)
	if live {
		a.tearDown(why)
	}
	return live
}

// tearDown follows a claim with a cause. It waits for neither the upload nor a
// Read in progress: all that they can still touch is a dead stream.
func (a *StreamAllocation) tearDown(why fault) {
	defer close(a.tornDown)
	if a.upload != nil {
		a.upload.advance(stopped)
	}
	a.stream.Abort(a.cause)
	if why != requestFailed && a.cause != errUploadUnwanted && a.isLast() {
		a.call.engine.countFailure(a.grant.Conn.Address(), codec.PhaseBody, a.cause)
	}
	var outcome codec.Outcome
	if !a.info.Multiplexed {
		outcome = why.outcome(a.cause)
	}
	progress := a.stream.Progress()
	evidence := a.evidence
	if evidence == pool.NoEvidence {
		evidence = why.evidence(progress)
	}
	a.giveBack(pool.Result{Outcome: outcome, Evidence: evidence, Ending: a.ending(why, progress)})
}

// ending is what a failed exchange shows of its server.
func (a *StreamAllocation) ending(why fault, progress codec.Progress) pool.Ending {
	switch {
	case a.evidence == pool.NoEvidence && (a.cause == context.DeadlineExceeded || a.cause == codec.ErrHeaderTimeout):
		return pool.TimedOut
	case why == callerGaveUp && a.evidence == pool.NoEvidence:
		return pool.GivenUp
	case why == callerGaveUp && a.status != 0 && a.bodyStalled():
		return pool.BrokenOff
	case why != connectionFailed, a.cause == errUploadUnwanted, progress == codec.Unsent, progress == codec.TurnedOver:
		return pool.Blameless
	}
	return pool.BrokenOff
}

// bodyStalled tells a response that stalled from one that its caller had no more use for.
func (a *StreamAllocation) bodyStalled() bool {
	deadline, ok := a.call.ctx.Deadline()
	return a.cause == codec.ErrBodyIdleTimeout || ok && time.Until(deadline) <= 0
}

// isLast reports whether RoundTrip has returned with a as its last attempt.
func (a *StreamAllocation) isLast() bool {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	return a.call.state != attempting && a.call.current == a
}

// giveBack follows every claim. If the caller has the response, it ends the call too.
func (a *StreamAllocation) giveBack(result pool.Result) codec.CloseReason {
	result.Head = pool.Head{Status: int(a.status), After: a.headAfter}
	closedFor := a.call.engine.Pool.Release(a.grant, result)
	if a.isLast() {
		a.call.end()
	}
	return closedFor
}

// returnUnused gives back the grant, if any, of an allocation that has opened no stream.
func (a *StreamAllocation) returnUnused(result pool.Result) {
	if a.grant.Conn != nil && a.stream == nil {
		a.call.engine.Pool.Release(a.grant, result)
		a.grant.Conn = nil
	}
}

// release gives back a connection whose response and upload have both ended.
func (a *StreamAllocation) release() {
	if !a.claim(answered, nil) {
		return
	}
	outcome := a.stream.Finish()
	if outcome.Retire == codec.ByServer && a.askedClose {
		outcome.Retire = codec.ByClient
	}
	closedFor := a.giveBack(pool.Result{Outcome: outcome, Evidence: a.evidence})

	trace := a.call.trace
	if trace != nil && trace.PutIdleConn != nil && !a.info.Multiplexed && outcome.Retire == "" {
		var err error
		if closedFor != "" {
			err = fmt.Errorf("sluice: connection not kept: %s", closedFor)
		}
		trace.PutIdleConn(err)
	}
}

// abandon ends a response that was closed with rest unread, once its upload is
// over. What can save the connection happens in the background.
func (a *StreamAllocation) abandon(rest codec.Rest) {
	if rest == codec.RestAbandon || a.failure() != nil {
		a.fail(codec.ErrBodyClosed, requestFailed)
		return
	}
	// The request's context is often cancelled just after Close.
	a.call.advance(detached)
	if rest == codec.RestSmall {
		a.grant.Conn.ReturningWithin(grace)
	} else {
		// The body may be endless, so other requests do not count on it for long.
		a.grant.Conn.ReturningWithin(grace / 10)
	}
	go a.drain()
}

func (a *StreamAllocation) drain() {
	if a.discardBody(grace) {
		a.release()
	} else {
		a.fail(codec.ErrBodyClosed, requestFailed)
	}
}

// discardBody reports whether the body has ended within limit and MaxDrain.
func (a *StreamAllocation) discardBody(limit time.Duration) bool {
	defer time.AfterFunc(limit, func() { a.fail(codec.ErrBodyClosed, requestFailed) }).Stop()
	var piece []byte
	var err error
	for total := 0; total <= codec.MaxDrain && err == nil; total += len(piece) {
		piece, err = a.stream.Next()
	}
	return err == io.EOF
}
