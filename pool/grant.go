package pool

import (
	"context"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// A Grant is the right to one stream on a connection, until Release.
type Grant struct {
	Conn    *Conn
	IdleFor time.Duration
	Reused  bool // the connection has had a grant before
	WasIdle bool
	// Borrowed is set if the connection was dialled for another host.
	Borrowed bool
	// HasAlternative is set if the host has another route that is worth trying.
	HasAlternative bool

	// StoppedAt is all that is set beside an error: the step of the dial, if any, that the request was waiting for.
	StoppedAt *route.Step

	answers    uint32         // the host's count of them when this was granted
	at         instant        // when it was granted; set under Balance
	idleTicket uint64         // set if WasIdle
	asked      *route.Address // set if Borrowed
}

// A Result is what a grant's holder tells the pool.
type Result struct {
	codec.Outcome
	Evidence Evidence
	Head     Head
	Ending   Ending
}

// Acquire returns a grant on a connection to t, and waits for one until ctx
// ends. A dial that it starts sees ctx's values, but not its end.
func (p *Pool) Acquire(ctx context.Context, t *route.Target, now time.Time) (Grant, error) {
	if p.config.MaxRequests == 0 {
		return p.acquire(ctx, t, now)
	}
	h, err := p.passGate(ctx, t, now)
	if err != nil {
		return Grant{}, err
	}
	g, err := p.acquire(ctx, t, time.Now())
	if err != nil {
		now := h.lock()
		defer h.unlock(now)
		h.leaveGate(now)
	}
	return g, err
}

func (p *Pool) acquire(ctx context.Context, t *route.Target, now time.Time) (g Grant, err error) {
	var routes []route.Route
	if p.coalescer != nil && p.find(t.Address) == nil {
		g, routes, err = p.borrow(ctx, t)
		if err != nil {
			return Grant{StoppedAt: &route.Step{Phase: codec.PhaseDNS}}, err
		}
		if g.Conn != nil {
			return g, nil
		}
		now = time.Now()
	}
	w, err := p.enter(ctx, t, routes, now, &g)
	if w == nil {
		return g, err
	}
	select {
	case <-w.ready:
		return w.grant, w.err
	case <-ctx.Done():
		return Grant{StoppedAt: w.cancel()}, context.Cause(ctx)
	}
}

// enter fills g at once if it can, and otherwise returns a waiter or an error.
func (p *Pool) enter(ctx context.Context, t *route.Target, routes []route.Route, at time.Time, g *Grant) (*waiter, error) {
	h := p.lockHost(t, at)
	now := h.clock(at)
	defer h.unlock(now)
	if p.closed.Load() {
		return nil, ErrClosed
	}
	p.noteRequest()
	if h.balancer != nil {
		h.balancer.refresh(ctx, now)
	}
	if p.config.Alternative != nil {
		defer h.seekAlternative(ctx, now)
	}
	if h.waiting() == 0 && now >= h.heldUntil {
		if c := h.lanes.Top().free(now); c != nil {
			c.grant(g, now)
			return nil, nil
		}
	}
	// With no limit to queue at, what is left to bound is the wait for dials.
	hasLimit := p.config.MaxConnsPerHost > 0 || p.config.MaxRequests > 0 || p.config.StrictStreams
	if !hasLimit && p.config.MaxQueued > 0 && h.waiting() >= p.config.MaxQueued {
		return nil, ErrQueueFull
	}
	w := &waiter{ready: make(chan struct{}), ctx: ctx, routes: routes, host: h, since: now}
	h.queued.PushBack(&w.inHost, w)
	return w, nil
}

// cancel gives up w's place, or its grant if it has one by now. It returns what w was waiting for.
func (w *waiter) cancel() *route.Step {
	h := w.host
	now := h.lock()
	defer h.unlock(now)
	if w.inHost.Listed() {
		w.grant.StoppedAt = w.awaitedStep(now)
		h.resolve(w, context.Canceled, now)
		h.cancelOrphans(maxOrphans)
	} else if w.grant.Conn != nil {
		w.grant.Conn.release(now)
	}
	return w.grant.StoppedAt
}

// awaitedStep returns nil if w is waiting for a connection to come free.
func (w *waiter) awaitedStep(now instant) *route.Step {
	h := w.host
	switch {
	case w.dial != nil:
		return w.dial.tracker.Step()
	case now < h.heldUntil:
		return &route.Step{Phase: codec.PhaseDNS}
	case h.reserved > 0 && h.sharedDials.Len() > 0:
		return h.sharedDials.Front().tracker.Step()
	}
	return nil
}

// Release ends a grant. It returns the reason if the connection takes no more streams.
func (p *Pool) Release(g Grant, result Result) codec.CloseReason {
	c := g.Conn
	if result.Evidence == Misdirected {
		p.coalescer.exclude(*g.asked)
	}
	now := c.host.lock()
	defer c.host.unlock(now)
	c.host.weigh(&g, result.Evidence, now)
	if result.IdleLimit != 0 {
		c.idleLimit = min(result.IdleLimit, after(0, p.config.IdleTimeout))
	}
	if result.Retire != "" {
		c.retireFor(result.Retire, result.Cause, now)
	}
	if b := c.host.balancer; b != nil {
		b.judge(&g, &result, now)
	}
	c.release(now)
	if p.config.MaxRequests > 0 {
		c.host.leaveGate(now)
	}
	return c.reason
}
