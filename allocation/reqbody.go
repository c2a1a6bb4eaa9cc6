package allocation

// This file is the call's side of the request body, from one attempt to the next.

import (
	"io"
	"net/http"
	"time"

	"github.com/sluice/sluice/codec"
)

// takeBody makes body the call's payload or source.
func (c *Call) takeBody(body io.ReadCloser, head *codec.Request) error {
	if body == nil || body == http.NoBody && !head.HasBody {
		return nil
	}
	inMemory := head.Length > 0 && c.payload.take(body)
	if inMemory && len(c.payload.bytes) == 0 && c.req.GetBody != nil {
		// The request is being sent a second time, which net/http allows.
		again, err := c.req.GetBody()
		if err != nil {
			return err
		}
		body = again
		inMemory = c.payload.take(again)
	}
	if !inMemory {
		c.payload = payload{}
		c.setSource(body)
		return nil
	}
	if size := int64(len(c.payload.bytes)); size != head.Length {
		return codec.BodyLengthError(head.Length, size)
	}
	return nil
}

func (c *Call) setSource(body io.ReadCloser) {
	c.source = &source{body: body, closed: make(chan struct{}), keepLimit: maxKept}
	if c.req.GetBody != nil {
		c.source.keepLimit = peekSize
	}
}

// PrepareResend reports whether the request's body, if any, can be had again.
// If so, it has stopped the last upload.
func (c *Call) PrepareResend() bool {
	if c.source == nil || c.req.GetBody != nil {
		return true
	}
	// An upload that still runs could pass the limit of what is kept, so look again once it cannot.
	if !c.source.isWhole() {
		return false
	}
	if u := c.current.upload; u != nil && !isClosed(u.over) {
		c.current.Discard()
	}
	return c.source.isWhole()
}

// Rewind readies the body for another attempt. GetBody may return the same
// object, so it first waits until the last upload has let go.
func (c *Call) Rewind() error {
	if c.source == nil || c.req.GetBody == nil || c.source.is(unread) {
		return nil
	}
	c.source.abandon(c.readPatience(attempting))
	if u := c.current.upload; u != nil {
		c.await(u.done)
	}
	c.await(c.source.closed)
	if cause := c.abortIfCancelled(); cause != nil {
		return cause
	}
	body, err := c.req.GetBody()
	if err == nil {
		c.setSource(body)
	}
	return err
}

// await waits for event, or until the call is aborted.
func (c *Call) await(event <-chan struct{}) {
	select {
	case <-event:
	case <-c.whenAborted():
	}
}

// readPatience is how long a blocked Read of the source gets before the body
// is closed under it. net/http does that at once on HTTP/2 and never on
// HTTP/1, where bodies other than pipes may therefore not expect it.
func (c *Call) readPatience(state callState) time.Duration {
	_, isPipe := c.source.body.(*io.PipeReader)
	a := c.current
	switch {
	case isPipe || a == nil || a.info == nil || a.info.Multiplexed:
		return 0
	case state == attempting:
		return grace / 2 // RoundTrip is waiting
	}
	return patience
}

// peekTimeout is how long a body of unknown length has to show that it is empty, as in net/http.
const peekTimeout = 200 * time.Millisecond

// dropEmptyBody is for HTTP/1 methods that usually have no body: servers
// reject a chunked one, even if it is empty.
func (c *Call) dropEmptyBody(head *codec.Request) {
	switch head.Method {
	case http.MethodGet, http.MethodHead, http.MethodDelete, http.MethodOptions, "PROPFIND", "SEARCH":
	default:
		return
	}
	source := c.source
	empty := make(chan bool, 1)
	go func() {
		n, err := source.readAt(make([]byte, peekSize), 0, nil)
		empty <- n == 0 && err == io.EOF
	}()
	timer := time.NewTimer(peekTimeout)
	defer timer.Stop()
	select {
	case isEmpty := <-empty:
		if isEmpty {
			head.HasBody = false
			head.Length = 0
			c.source = nil
			source.close()
		}
	case <-timer.C:
	case <-c.whenAborted():
	}
}
