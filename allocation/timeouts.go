package allocation

import (
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
)

// sendSteps is a set of the steps that end the sending of a request, in either order.
type sendSteps uint8

const (
	lastByteWritten sendSteps = 1 << iota
	traceTold                 // the WroteRequest hook has returned
)

// A sendWatcher is an allocation as a [codec.SendWatcher].
type sendWatcher StreamAllocation

func (w *sendWatcher) RequestSent() { (*StreamAllocation)(w).noteSendStep(lastByteWritten) }

// noteSendStep starts ResponseHeaderTimeout after the last step, as net/http does.
func (a *StreamAllocation) noteSendStep(step sendSteps) {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	a.sendSteps |= step
	if a.sendSteps == lastByteWritten|traceTold {
		a.headerDue = time.Now().Add(a.call.engine.config.HeaderTimeout)
		a.armHeaderTimerLocked()
	}
}

// armHeaderTimerLocked starts the timer once the stream is open, the request
// is written and the call has left the poller, in whatever order. a may be nil.
func (a *StreamAllocation) armHeaderTimerLocked() {
	if a == nil || a.headerDue.IsZero() || a.phase != awaiting || a.call.stopWatch == nil || a.headerTimer != nil {
		return
	}
	a.headerTimer = time.AfterFunc(time.Until(a.headerDue), func() {
		if a.claim(awaiting, codec.ErrHeaderTimeout) {
			a.tearDown(callerGaveUp)
		}
	})
}

func (a *StreamAllocation) stopHeaderTimerLocked() {
	if a.headerTimer != nil {
		a.headerTimer.Stop()
	}
}

func (a *StreamAllocation) failAsIdle() { a.fail(codec.ErrBodyIdleTimeout, callerGaveUp) }

// stallChecks is how many times a stallTimer looks for progress within its limit.
const stallChecks = 32

// A stallTimer tells a slow upload from one that has stopped. One write can
// block for many seconds while the server reads steadily, so the timer
// watches a gauge rather than the write.
type stallTimer struct {
	limit   time.Duration
	gauge   func() int64 // changes with any progress
	onStall func()

	mu      sync.Mutex
	timer   *time.Timer
	running bool
	checks  int // made since start, or since the gauge last moved
	reading int64
}

// start and stop do nothing to a nil timer.
func (t *stallTimer) start() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = true
	t.checks = 0
	if t.timer == nil {
		t.timer = time.AfterFunc(t.limit/stallChecks, t.check)
	} else {
		t.timer.Reset(t.limit / stallChecks)
	}
}

func (t *stallTimer) stop() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = false
	t.timer.Stop()
}

func (t *stallTimer) check() {
	if t.record(t.gauge()) {
		t.onStall()
	}
}

func (t *stallTimer) record(reading int64) (stalled bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.running {
		return false
	}
	// The first check only takes a reading, so that a write that does not block needs none.
	if t.checks > 0 && reading != t.reading {
		t.checks = 0
	}
	t.reading = reading
	t.checks++
	if t.checks < stallChecks {
		t.timer.Reset(t.limit / stallChecks)
	}
	return t.checks == stallChecks
}
