package allocation

// This file decides what becomes of an upload when the response comes first.

import (
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/sluice/sluice/codec"
)

var (
	errUploadUnwanted = errors.New("sluice: the server did not wait for the rest of the request body")
	errUploadCut      = errors.New("sluice: the response was closed before the whole request body had been sent")
)

// A demand is what the final head says of the rest of the upload.
type demand uint8

const (
	// owed is for a refusal on a connection that stays open, which can be used
	// again only after the whole body. That is worth a short wait.
	owed     demand = iota
	wanted          // the server has accepted the request, and may be reading on
	unwanted        // it has refused, and the connection does not need the rest
)

// heed takes note of the final head.
func (u *upload) heed(resp *http.Response) {
	multiplexed := u.a.info.Multiplexed
	closing := resp.Close || u.a.askedClose
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case resp.StatusCode/100 == 2:
		u.demand = wanted
	case multiplexed || closing:
		u.demand = unwanted
	}
	// A body that waits for 100 Continue is not started if it is unwanted, or its connection is about to close.
	if u.stage == awaitingConsent && (u.demand == unwanted || closing && !multiplexed) {
		u.advanceLocked(withheld)
	}
	u.advanceLocked(sending)
}

// endResponse is called once the response has been read to its end.
func (a *StreamAllocation) endResponse() {
	u := a.upload
	if u == nil {
		a.release()
		return
	}
	stage, demand := u.status()
	// Wait for an upload that is all but over, or that the connection needs.
	if stage != sending || demand == owed {
		closedWithin(u.done, grace)
	}
	switch {
	case stage == withheld && !isClosed(u.done):
		a.fail(errUploadUnwanted, connectionFailed) // it may still be writing the head
	case isClosed(u.over):
		a.release()
	case demand == wanted:
		go a.releaseAfterUpload()
	case demand == unwanted:
		a.fail(errUploadUnwanted, connectionFailed)
	default:
		a.fail(errUploadUnwanted, requestFailed)
	}
}

// releaseAfterUpload lets an upload run on until it ends or the server ends it.
func (a *StreamAllocation) releaseAfterUpload() {
	u := a.upload
	// An upload that is blocked in the body's Read would not notice the server closing.
	a.stream.AwaitClose()
	// A server that has closed its half of a plain connection may still be reading.
	if u.is(finishing) || !a.info.Multiplexed {
		u.waitWhileMoving(patience)
	}
	if isClosed(u.over) {
		a.release()
	} else {
		a.fail(errUploadUnwanted, connectionFailed)
	}
}

// waitWhileMoving waits until the upload has stood still for limit or is over, and reports whether it is.
func (u *upload) waitWhileMoving(limit time.Duration) (over bool) {
	if isClosed(u.over) {
		return true
	}
	stalled := make(chan struct{})
	timer := stallTimer{limit: limit, gauge: u.progress, onStall: func() { close(stalled) }}
	timer.start()
	defer timer.stop()
	select {
	case <-u.over:
	case <-stalled:
	}
	return isClosed(u.over)
}

// hasBytesLeft reports whether the body has a known length that is not all sent.
func (u *upload) hasBytesLeft() bool { return u.sent.Load() < u.length }

// hasEndInSight reports whether it is known how much of the body is left to send.
func (u *upload) hasEndInSight() bool { return u.is(finishing) || u.hasBytesLeft() }

// hasOneWriteLeft is true of a short payload even before the upload's goroutine has got to it.
func (u *upload) hasOneWriteLeft() bool {
	return u.is(finishing) || u.source == nil && u.length-u.sent.Load() <= maxPiece
}

// awaitsCaller reports whether the upload is in the request body's Read.
func (u *upload) awaitsCaller() bool { return u.source != nil && u.source.is(reading) }

// movesDuring waits for d, or until the upload is over, and reports whether it is still under way.
func (u *upload) movesDuring(d time.Duration) bool {
	before := u.progress()
	return !closedWithin(u.over, d) && u.progress() != before
}

// isQuiet recognises a stream that is probably fed by the goroutine that closes
// the response, so that to wait for it would be in vain.
func (u *upload) isQuiet() bool {
	sent := u.sent.Load()
	if sent > 0 && !u.a.info.Multiplexed {
		return false
	}
	closedWithin(u.over, grace) // at any one instant, a file may be in its Read too
	return u.awaitsCaller() && u.sent.Load() == sent
}

// maxLinger is how long Close waits for a stream that may have no end.
const maxLinger = 10 * time.Second

// linger holds up Close while the upload moves, since its caller is about to
// cancel the context or close the file.
func (u *upload) linger() {
	if u.length < 0 && !u.isQuiet() {
		for range maxLinger / patience {
			if !u.movesDuring(patience) {
				return
			}
		}
	}
	if u.hasEndInSight() {
		u.waitWhileMoving(patience)
	}
}

// endUpload is for a whole response that its caller closes. After that the
// caller may reuse the request body, so the upload is waited for, and then
// stopped unless it is the caller who holds it back. It returns an error if the
// server has accepted a request whose body it will not get.
func (a *StreamAllocation) endUpload() error {
	u := a.upload
	if u == nil || !u.isAccepted() {
		return nil // endResponse has dealt with it
	}
	if !u.hasEndInSight() {
		closedWithin(u.over, grace) // which may bring it into sight
	}
	u.linger()
	// On HTTP/2, closing the response is how a two-way stream is ended.
	callerHoldsBack := u.awaitsCaller() && (u.hasBytesLeft() || u.length < 0 && !a.info.Multiplexed)
	if isClosed(u.over) || callerHoldsBack {
		u.leaveRunning()
	} else {
		a.fail(errUploadCut, requestFailed)
	}
	return u.loss()
}

// loss returns what cut the upload short, unless that was the server.
func (u *upload) loss() error {
	cause := u.a.failure()
	if cause == errUploadUnwanted || u.sent.Load() == u.length {
		return nil
	}
	return cause
}

// stopUpload is for a response that its caller closes before the end, which
// gives up the whole exchange. It returns an error as endUpload does, but not
// for a body of unknown length: this is the usual way to end a two-way stream.
func (a *StreamAllocation) stopUpload() error {
	u := a.upload
	switch {
	case u == nil:
		return nil
	case u.hasOneWriteLeft() && u.isAccepted():
		u.waitWhileMoving(grace)
	case u.is(finishing):
		closedWithin(u.over, grace) // which may save the connection
	}
	cut := !isClosed(u.over) && a.fail(errUploadCut, requestFailed)
	if cut && u.isAccepted() && u.hasBytesLeft() {
		return errUploadCut
	}
	return nil
}

// An emptyBody is the body of a response that has none, while its upload runs.
// Callers close such a body without meaning anything by it, so its Close leaves
// the upload running if it can.
type emptyBody struct{ upload *upload }

func (emptyBody) Read([]byte) (int, error) { return 0, io.EOF }

func (b emptyBody) Close() error {
	u := b.upload
	if u.source == nil && !u.a.info.Multiplexed {
		// With net/http, the caller's bytes are free for reuse from here on.
		return u.a.endUpload()
	}
	u.linger()
	u.leaveRunning()
	return u.loss()
}

// leaveRunning lets the upload outlive its closed response.
func (u *upload) leaveRunning() {
	c := u.a.call
	if isClosed(u.over) {
		// The codec may have the last bytes queued, and the cancel that follows Close would drop them.
		c.advance(detached)
		return
	}
	// With a Timeout, http.Client cancels the context after every Close. That
	// cancel must not end the upload, but the deadline still must.
	deadline, hasDeadline := c.ctx.Deadline()
	if hasDeadline && c.cancel != nil && c.advance(detached) == delivered {
		go func() {
			if !closedWithin(u.over, time.Until(deadline)) {
				u.a.fail(codec.ErrCanceled, callerGaveUp)
			}
		}()
	}
}
