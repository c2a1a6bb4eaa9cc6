package allocation

import (
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec"
)

// An upload writes a request body on a goroutine of its own, since the
// response may come first.
type upload struct {
	a         *StreamAllocation
	source    *source // nil for the call's payload
	length    int64
	trailer   http.Header
	verdict   chan bool // whether to send the body; nil if it need not wait
	done      chan struct{}
	idle      idleTimer
	finishing atomic.Bool // only the last piece is left
	holdsHead bool        // the head goes out with the body's first piece

	heldHead, heldLast heldWrite

	// writeErr is kept apart from the body's own faults. It does not fail the
	// call: the response side finds a response, or an error of its own.
	writeErr error
}

func newUpload(a *StreamAllocation, head *codec.Request, awaitsContinue bool) *upload {
	u := &upload{a: a, source: a.call.source, length: head.Length, trailer: a.call.req.Trailer, done: make(chan struct{})}
	if awaitsContinue {
		u.verdict = make(chan bool, 1)
	}
	// Such a body is usually in memory, behind middleware that counts its bytes.
	// Having read it costs no retry, since it can be had again.
	u.holdsHead = u.source != nil && a.call.req.GetBody != nil && 0 < u.length && u.length < firstReadSize &&
		!awaitsContinue && !a.info.Multiplexed
	return u
}

// proceed ends the wait for 100 Continue, if u is not nil and still waits.
func (u *upload) proceed(send bool) {
	if u != nil {
		select {
		case u.verdict <- send:
		default:
		}
	}
}

// stop unblocks the upload of an allocation that has failed.
func (u *upload) stop() {
	u.proceed(false)
	if u.source == nil {
		return
	}
	u.a.call.mu.Lock()
	defer u.a.call.mu.Unlock()
	// net/http never closes a body under a Read on HTTP/1, so there bodies may
	// not expect it. The wait is short while RoundTrip has yet to return.
	switch {
	case !u.source.reading:
	case u.a.info.Multiplexed:
		u.source.interruptLocked(0)
	case u.a.delivered:
		u.source.interruptLocked(5 * uploadGrace)
	default:
		u.source.interruptLocked(uploadGrace / 2)
	}
}

func (u *upload) endsWithin(d time.Duration) bool { return closedWithin(u.done, d) }

func (u *upload) run() {
	defer close(u.done)
	a, c := u.a, u.a.call
	var err error
	if u.holdsHead {
		err = u.sendStream()
	} else if u.write(nil) && u.awaitVerdict() {
		err = u.send()
	}
	c.mu.Lock()
	// A reset would cut off the response that says why the server refused the upload.
	harmless := a.uploadUnwanted && a.info.Multiplexed
	c.mu.Unlock()
	if err == nil {
		err = u.writeErr
	} else if !harmless {
		a.fail(err, codec.Aborted) // or the server would wait for the rest
	}

	c.mu.Lock()
	a.startHeaderTimerLocked()
	// An untouched body may serve another attempt, unless this one has been answered.
	spent := u.source != nil && (u.source.touched || c.ended || a.delivered)
	if u.source != nil {
		u.source.inUse = false
	}
	c.mu.Unlock()
	if spent {
		u.closeSource()
	}
	if c.trace != nil && c.trace.WroteRequest != nil {
		c.trace.WroteRequest(httptrace.WroteRequestInfo{Err: err})
	}
}

func (u *upload) awaitVerdict() (send bool) {
	if u.verdict == nil {
		return true
	}
	c := u.a.call
	if c.trace != nil && c.trace.Wait100Continue != nil {
		c.trace.Wait100Continue()
	}
	timer := time.NewTimer(c.engine.config.ContinueTimeout)
	defer timer.Stop()
	select {
	case send = <-u.verdict:
		return send
	case <-timer.C:
		return true
	}
}

// closeSource closes the body, or waits for whoever is closing it.
func (u *upload) closeSource() error {
	u.a.call.mu.Lock()
	mine, closing := u.source.claimLocked(), u.source.closing
	u.a.call.mu.Unlock()
	if mine {
		return u.source.body.Close()
	}
	if closing != nil {
		<-closing
	}
	return nil
}
