package allocation

import (
	"time"

	"github.com/sluice/sluice/codec"
)

// An idleTimer applies BodyIdleTimeout to the waits of one goroutine at a time.
type idleTimer struct{ timer *time.Timer }

func (t *idleTimer) start(a *StreamAllocation) {
	switch timeout := a.call.engine.config.BodyIdleTimeout; {
	case timeout == 0:
	case t.timer == nil:
		t.timer = time.AfterFunc(timeout, func() { a.fail(codec.ErrBodyIdleTimeout, codec.Aborted) })
	default:
		t.timer.Reset(timeout)
	}
}

func (t *idleTimer) stop() {
	if t.timer != nil {
		t.timer.Stop()
	}
}
