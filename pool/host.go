package pool

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// A host is the pool's state for one address.
type host struct {
	pool   *Pool
	config *Config
	target route.Target
	epoch  time.Time

	mu          sync.Mutex
	forgottenAs uint64 // zero until it has left the pool; see forgotten
	counts      Counts
	alarm       alarm // for heldUntil and history.restUntil

	lanes    list.Heap[lane] // the best on top
	balancer *balancer       // nil without Balance
	conns    list.List[Conn] // open and draining
	idle     list.List[Conn] // longest idle first
	slots    int             // dials and connections that count towards MaxConnsPerHost

	gate      gate
	dialling  list.List[waiter] // have a dial of their own, and came before those in queued
	queued    list.List[waiter]
	reserved  int             // how many of queued count on a promise
	reserving list.List[lane] // the lanes whose promises they count on
	heldUntil instant         // no request is served before then, for a look-up is due

	dials       list.List[dial] // running, oldest first
	orphans     list.List[dial]
	sharedDials list.List[dial] // those that promise several streams
	sideDial    *sideDial       // nil unless one is running

	forecast    route.Forecast
	streamLimit int // the last above zero that a server announced
	history     history

	// idleOrder's lock guards these.
	idleRank    uint64
	inIdleOrder list.Slot[host]
}

func newHost(p *Pool, t *route.Target, now time.Time) *host {
	h := &host{pool: p, config: &p.config, target: *t, epoch: epochFor(now), forecast: t.Forecast, streamLimit: unlimited}
	h.target.Address = detached(t.Address)
	h.lanes = list.NewHeap((*lane).before)
	l := newLane(h, route.Route{})
	h.lanes.Put(&l.inLanes, l)
	if p.config.Balance {
		h.balancer = newBalancer(h, l)
	}
	return h
}

// detached returns a copy of addr that does not keep alive the URL it came from, which may be long and secret.
func detached(addr route.Address) route.Address {
	addr.Host = strings.Clone(addr.Host)
	addr.Port = strings.Clone(addr.Port)
	return addr
}

func (h *host) clock(now time.Time) instant { return max(now.Sub(h.epoch), 0) }

// lock locks h and returns the time.
func (h *host) lock() instant {
	now := time.Since(h.epoch)
	h.mu.Lock()
	return now
}

// unlock acts on whatever has changed, and unlocks h.
func (h *host) unlock(now instant) {
	if h.waiting() > 0 {
		h.dispatch(now)
	}
	if h.slots == 0 && h.conns.Len() == 0 && h.waiting() == 0 && h.gate.inside == 0 && h.forgottenAs == 0 {
		h.forget(now)
	}
	h.mu.Unlock()
	h.pool.idle.trim()
}

// forget takes a host that has nothing left out of the pool.
func (h *host) forget(now instant) {
	if now < h.history.restUntil && !h.pool.closed.Load() {
		h.alarm.set(h.history.restUntil, now, h) // or retries would find a host with no history
		return
	}
	h.stopBackground()
	h.pool.idle.remove(h)
	h.pool.forgotten.add(h)
	h.pool.hosts.Delete(h.target.Address)
}

// ring has h look at its waiters again.
func (h *host) ring() {
	now := h.lock()
	h.alarm.stop()
	h.unlock(now)
}

func (h *host) stopBackground() {
	h.alarm.stop()
	if h.balancer != nil && h.balancer.cancelLookup != nil {
		h.balancer.cancelLookup()
	}
}

// A waiter is a request's place in the queue. Once ready is closed, it has a grant or an error.
type waiter struct {
	ready chan struct{}
	grant Grant
	err   error

	ctx    context.Context // lends its values to a dial
	routes []route.Route   // from a look-up that it has just made, if any
	host   *host
	since  instant
	dial   *dial // its own, if any
	inHost list.Node[waiter]
}

func (h *host) waiting() int { return h.dialling.Len() + h.queued.Len() }

func (h *host) firstWaiter() *waiter {
	if h.dialling.Len() > 0 {
		return h.dialling.Front()
	}
	return h.queued.Front()
}

// resolve ends a wait.
func (h *host) resolve(w *waiter, err error, now instant) {
	if w.dial != nil {
		w.dial.disown(err == nil)
	}
	h.queued.Remove(&w.inHost)
	if h.reserved > h.queued.Len() {
		h.reserving.Back().unreserve(1)
	}
	if err != ErrQueueFull {
		h.counts.Waits++
		h.counts.WaitTime += max(now-w.since, 0)
	}
	w.err = err
	close(w.ready)
}

func (h *host) serve(w *waiter, c *Conn, now instant) {
	c.grant(&w.grant, now)
	h.resolve(w, nil, now)
}

// dispatchBatch bounds the steps taken under one hold of a host's lock.
const dispatchBatch = 128

// dispatch finds each waiter a connection, a promise or a dial, as far as limits allow.
func (h *host) dispatch(now instant) {
	if now < h.heldUntil {
		h.alarm.set(h.heldUntil, now, h)
		return
	}
	for range dispatchBatch {
		if h.waiting() == 0 || !h.step(now) {
			return
		}
	}
	go h.ring()
}

// step does the next thing for the waiters, and reports whether there was one.
func (h *host) step(now instant) bool {
	l := h.lanes.Top()
	free := l.free(now)
	if free != nil && h.lanes.Len() == 1 {
		h.serve(h.firstWaiter(), free, now)
		return true
	}
	// With several lanes, a waiter that has a dial or a promise keeps to it, so that load stays even.
	unplaced := h.queued.Len() - h.reserved
	mayDial := h.mayDial(l, now)
	switch {
	case unplaced == 0:
		return false
	case free != nil:
		h.serve(h.queued.Front(), free, now)
	case mayDial && (l.reserved == l.promised || l.dials < h.dialsInDoubt(l)):
		w := h.queued.Front()
		h.startDial(w.ctx, l, w.routes, awaited, now).adopt(w)
	case l.reserved < l.promised:
		share := max(unplaced/h.lanes.Len(), 1)
		l.reserve(min(share, l.promised-l.reserved))
	case h.sideDial.giveWay():
	case h.balancer != nil && h.balancer.withRoom.Len() > 0:
		// The best lane is full and cannot dial, so take the best that has room.
		if other := h.balancer.withRoom.Top().free(now); other != nil {
			h.serve(h.queued.Front(), other, now)
		}
	case h.config.MaxQueued > 0 && unplaced > h.config.MaxQueued:
		h.resolve(h.queued.Back(), ErrQueueFull, now)
	default:
		if h.resting(now) {
			h.alarm.set(h.history.restUntil, now, h)
		}
		return false
	}
	return true
}
