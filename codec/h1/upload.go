package h1

import (
	"context"
	"sync"
)

// An uploadState is how far an upload has got:
//
//	paused ⇄ writing → complete or failed
//	paused or writing → aborted
type uploadState uint8

const (
	uploadPaused uploadState = iota // before or between writes
	uploadWriting
	uploadComplete // this and the later ones are final
	uploadFailed
	uploadAborted
)

// An upload lets the response side follow the goroutine that writes the request.
type upload struct {
	framing requestFraming

	mu      sync.Mutex
	state   uploadState
	changed sync.Cond
	onEnd   func() // nil until whenEnded
}

func newUpload(framing requestFraming) *upload {
	u := &upload{framing: framing}
	u.changed.L = &u.mu
	return u
}

// enter makes every transition.
func (u *upload) enter(next uploadState) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.state >= uploadComplete {
		return
	}
	u.state = next
	u.changed.Broadcast()
	if next >= uploadComplete && u.onEnd != nil {
		u.onEnd()
	}
}

// whenEnded returns a context that is done in a final state. It is for one caller.
func (u *upload) whenEnded() context.Context {
	ended, end := context.WithCancel(context.Background())
	u.mu.Lock()
	defer u.mu.Unlock()
	u.onEnd = end
	if u.state >= uploadComplete {
		end()
	}
	return ended
}

func (u *upload) endWrite(err error, next uploadState) {
	if err != nil {
		next = uploadFailed
	}
	u.enter(next)
}

func (u *upload) complete() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.state == uploadComplete
}

// awaitWrite returns once no write is in progress. If one is, it first calls
// unblock, which must make that write and all later ones end.
func (u *upload) awaitWrite(unblock func()) {
	u.mu.Lock()
	writing := u.state == uploadWriting
	u.mu.Unlock()
	if !writing {
		return
	}
	unblock()
	u.mu.Lock()
	defer u.mu.Unlock()
	for u.state == uploadWriting {
		u.changed.Wait()
	}
}
