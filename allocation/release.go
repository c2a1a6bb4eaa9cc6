package allocation

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/sluice/sluice/codec"
)

const (
	// uploadGrace is how long an upload gets to end once nothing else is left.
	uploadGrace = 50 * time.Millisecond
	// closeGrace is how long closing the response waits for an upload that may
	// have written its last byte already.
	closeGrace = 5 * time.Millisecond
)

var errUploadStopped = errors.New("sluice: the response ended before the request body did")

// claimLocked is the one transition out of a live allocation. It reports
// whether the caller made it, and so must give the connection back.
func (a *StreamAllocation) claimLocked(cause error) bool {
	if a.released {
		return false
	}
	a.released, a.cause = true, cause
	a.stopHeaderTimerLocked()
	return true
}

func (a *StreamAllocation) stopHeaderTimerLocked() {
	if a.headerTimer != nil {
		a.headerTimer.Stop()
	}
}

func (a *StreamAllocation) claim(cause error) bool {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	return a.claimLocked(cause)
}

// failure returns the cause of an allocation that has failed, or nil.
func (a *StreamAllocation) failure() error {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	return a.cause
}

// fail aborts the exchange, from any goroutine, and reports whether it was
// still live. why is for an HTTP/1 connection, which cannot survive that.
func (a *StreamAllocation) fail(cause error, why codec.CloseReason) bool {
	live := a.claim(cause)
	if live {
		a.tearDown(why)
	}
	return live
}

// tearDown follows a claim with a cause. It waits for neither the upload nor a
// Read in progress: all that they can still touch is a dead stream.
func (a *StreamAllocation) tearDown(why codec.CloseReason) {
	c := a.call
	a.stream.Abort(a.cause)
	if a.upload != nil {
		a.upload.stop()
	}
	if !a.info.Multiplexed {
		a.conn.Retire(why)
	}
	a.giveBack(codec.Outcome{})
	if a.delivered {
		c.end()
	}
}

func closeReason(err error) codec.CloseReason {
	if err == io.EOF || err == codec.ErrServerClosedIdle || err == codec.ErrStrayBytes || errors.Is(err, syscall.ECONNRESET) {
		return codec.ByServer
	}
	return codec.Broken
}

// endResponse is called once the response has been read to its end.
func (a *StreamAllocation) endResponse() {
	switch u := a.upload; {
	case u == nil || isClosed(u.done):
		a.release()
	case a.uploadOutlives:
		go func() {
			// The server ends such an upload by closing the stream, which a blocked Read would not notice.
			a.stream.AwaitClose()
			a.endUpload()
		}()
	case a.uploadUnwanted:
		a.fail(errUploadStopped, codec.ByServer)
	default:
		a.endUpload()
	}
}

// endUpload releases the connection if the upload ends soon, and stops it if not.
func (a *StreamAllocation) endUpload() {
	if a.upload.endsWithin(uploadGrace) {
		a.release()
	} else {
		a.fail(errUploadStopped, codec.Aborted)
	}
}

// release gives back a connection whose response and upload have both ended.
func (a *StreamAllocation) release() {
	if !a.claim(nil) {
		return
	}
	c, outcome := a.call, a.stream.Finish()
	if outcome.Retire == codec.ByServer && a.closeAfter {
		outcome.Retire = codec.ByClient
	}
	closedFor := a.giveBack(outcome)
	c.end()

	if c.trace != nil && c.trace.PutIdleConn != nil && !a.info.Multiplexed && outcome.Retire == "" {
		var err error
		if closedFor != "" {
			err = fmt.Errorf("sluice: connection not kept: %s", closedFor)
		}
		c.trace.PutIdleConn(err)
	}
}

const (
	// drainTime is how long the rest of an unwanted body may take to arrive.
	drainTime = 50 * time.Millisecond
	// drainHope is how long other requests wait for a body that may be endless.
	drainHope = 5 * time.Millisecond
)

// abandon ends a response that was closed with rest unread, once its upload is
// over. What can save the connection happens in the background.
func (a *StreamAllocation) abandon(rest codec.Rest) {
	switch {
	case rest == codec.RestNone:
		a.release()
		return
	case rest == codec.RestAbandon || a.failure() != nil:
		a.fail(codec.ErrBodyClosed, codec.Aborted)
		return
	}
	// The request's context is often cancelled just after Close.
	a.call.mu.Lock()
	a.call.detached = true
	a.call.mu.Unlock()
	if rest == codec.RestSmall {
		a.conn.ReturningWithin(drainTime)
	} else {
		a.conn.ReturningWithin(drainHope)
	}
	go a.drain()
}

func (a *StreamAllocation) drain() {
	giveUp := func() { a.fail(codec.ErrBodyClosed, codec.Aborted) }
	defer time.AfterFunc(drainTime, giveUp).Stop()
	var piece []byte
	var err error
	for total := 0; total <= codec.MaxDrain && err == nil; total += len(piece) {
		piece, err = a.stream.Next()
	}
	if err == io.EOF {
		a.release()
	} else {
		giveUp()
	}
}
