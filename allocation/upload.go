package allocation

import (
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/codec"
)

// A stage is how far an upload has got. It only moves down this list, in advanceLocked.
type stage uint8

const (
	awaitingConsent stage = iota // for 100 Continue
	sending
	finishing // only the last write is left
	// The rest are final: the upload is over, and has no further use for the stream.
	written
	withheld // the server has answered without asking for it
	bodyFailed
	stopped // by the server, or by its allocation failing
)

// An upload writes a request body on a goroutine of its own, since the
// response may come first.
type upload struct {
	a       *StreamAllocation
	source  *source // nil for the call's payload
	length  int64
	trailer http.Header
	consent chan struct{} // closed when it leaves awaitingConsent; nil if it never was there
	over    chan struct{} // closed at a final stage
	done    chan struct{} // closed once the caller's Close and hook have returned too
	sent    atomic.Int64  // bytes of the body
	idle    *stallTimer   // nil without BodyIdleTimeout

	// hasGetBody is read in advance, since the caller may change a request that has failed.
	hasGetBody         bool
	heldHead, heldLast heldWrite

	// writeErr is kept apart from the body's own faults. It does not fail the
	// call: the response side finds a response, or an error of its own.
	writeErr error

	mu     sync.Mutex
	stage  stage
	demand demand
}

func newUpload(a *StreamAllocation, head *codec.Request, awaitsContinue bool) *upload {
	c := a.call
	u := &upload{
		a: a, source: c.source, length: head.Length, trailer: c.req.Trailer, hasGetBody: c.req.GetBody != nil,
		over: make(chan struct{}), done: make(chan struct{}),
	}
	switch {
	case awaitsContinue:
		u.consent = make(chan struct{})
	case head.HasBody:
		u.stage = sending
	default:
		u.stage = finishing // it is only a head that is too long for one write
	}
	if timeout := c.engine.config.BodyIdleTimeout; timeout > 0 {
		u.idle = &stallTimer{limit: timeout, gauge: u.progress, onStall: a.failAsIdle}
	}
	return u
}

func (u *upload) advance(to stage) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.advanceLocked(to)
}

func (u *upload) advanceLocked(to stage) {
	if u.stage >= min(to, written) {
		return
	}
	if u.stage == awaitingConsent {
		close(u.consent)
	}
	u.stage = to
	if to >= written {
		close(u.over)
	}
}

func (u *upload) status() (stage, demand) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.stage, u.demand
}

func (u *upload) is(at stage) bool {
	stage, _ := u.status()
	return stage == at
}

// isAccepted reports whether the server has answered with success.
func (u *upload) isAccepted() bool {
	_, demand := u.status()
	return demand == wanted
}

// progress returns a number that changes as the upload moves.
func (u *upload) progress() int64 {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.stage >= written {
		return 0 // the stream may have been recycled
	}
	return u.sent.Load() + u.a.stream.Uptake()
}

func (u *upload) run() {
	defer close(u.done)
	a := u.a
	err := u.send()
	_, demand := u.status()
	switch {
	case err == nil:
		err = u.writeErr
	case demand == unwanted && a.info.Multiplexed:
		// A reset would cut off the response that says why the server refused the upload.
	case a.claim(answered, err):
		u.advance(bodyFailed)
		a.tearDown(requestFailed) // or the server would wait for the rest
	}
	u.advance(stopped)
	// Until there is a response, the body may serve another attempt.
	if u.source != nil && a.isLast() {
		u.source.close()
	}
	a.wroteRequest(err)
}

// awaitConsent reports whether to send a body that may have to wait for 100 Continue.
func (u *upload) awaitConsent() (send bool) {
	if u.consent == nil {
		return true
	}
	c := u.a.call
	if c.trace != nil && c.trace.Wait100Continue != nil {
		c.trace.Wait100Continue()
	}
	closedWithin(u.consent, c.engine.config.ContinueTimeout)
	u.advance(sending)
	return u.is(sending)
}
