package pool

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// A gate applies MaxRequestsPerHost. A request passes it before it looks for a
// connection, so those that wait here cause no dials. Its host's lock guards it.
type gate struct {
	inside int // requests that have passed and not yet left
	queue  list.List[waiter]
}

// passGate waits for a place among t's requests. Unless it fails, the caller must call leaveGate.
func (p *Pool) passGate(ctx context.Context, t *route.Target, at time.Time) (*host, error) {
	h := p.lockHost(t, at)
	now := h.clock(at)
	w, err := h.enterGate(now)
	h.unlock(now)
	if w == nil {
		return h, err
	}
	select {
	case <-w.ready:
		return h, nil
	case <-ctx.Done():
	}
	now = h.lock()
	defer h.unlock(now)
	if w.inHost.Listed() {
		h.endGateWait(w, now)
	} else {
		h.leaveGate(now) // its turn has just come
	}
	return nil, context.Cause(ctx)
}

// enterGate returns a waiter if there is no place.
func (h *host) enterGate(now instant) (*waiter, error) {
	queued := h.gate.queue.Len() + h.queued.Len() - h.reserved
	switch {
	case h.gate.inside < h.config.MaxRequests:
		h.gate.inside++
		return nil, nil
	case h.config.MaxQueued > 0 && queued >= h.config.MaxQueued:
		return nil, ErrQueueFull
	}
	w := &waiter{ready: make(chan struct{}), since: now}
	h.gate.queue.PushBack(&w.inHost, w)
	return w, nil
}

// leaveGate gives a request's place to the next in the queue.
func (h *host) leaveGate(now instant) {
	next := h.gate.queue.Front()
	if next == nil {
		h.gate.inside--
		return
	}
	h.endGateWait(next, now)
	close(next.ready)
}

func (h *host) endGateWait(w *waiter, now instant) {
	h.gate.queue.Remove(&w.inHost)
	h.counts.Waits++
	h.counts.WaitTime += max(now-w.since, 0)
}
