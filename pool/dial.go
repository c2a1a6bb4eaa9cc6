package pool

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

const (
	// patience is how long waiters count on a dial that is not their own, or
	// on a new connection's settings.
	patience = 500 * time.Millisecond
	// maxOrphans is how many dials that nobody waits for may run for one host.
	maxOrphans = 4
	// adoptAt is how many of them make a new waiter take one over instead of dialling.
	adoptAt = 2
	// orphanLifetime bounds a dial whose request has gone, since the caller's
	// dial function may have no timeout.
	orphanLifetime = 30 * time.Second
)

// A dial belongs to the pool: it may outlive the request that started it.
type dial struct {
	host    *host
	lane    *lane
	waiter  *Waiter
	started time.Time
	cancel  context.CancelFunc
	timer   *time.Timer
	done    chan struct{}
	err     error // set before done is closed

	pins        int  // calls of Preconnect that wait for it
	probe       bool // it tests a lane that is down
	speculative bool // it may turn out to duplicate an HTTP/2 connection
	slow        bool // it has outlasted patience
	abandoned   bool // it has been an orphan
	cancelled   bool

	inHost, inOrphans list.Node[dial]
}

func (p *Pool) atLimit(h *host) bool {
	return p.config.MaxConnsPerHost > 0 && h.slots >= p.config.MaxConnsPerHost
}

// dialFor gives a queued waiter a dial of its own, if the limits allow.
func (p *Pool) dialFor(w *Waiter, l *lane, now time.Time) bool {
	h := w.host
	d := h.orphans.Back()
	switch {
	case h.orphans.Len() >= adoptAt && !d.slow && d.lane == l && !p.sharesDials(h):
		h.orphans.Remove(&d.inOrphans)
		d.abandoned = false
	case p.atLimit(h):
		return false
	case p.config.StrictStreams && h.forecast == route.ExpectHTTP2 && !p.config.SingleUse && len(l.shared)+l.dials > 0:
		return false
	default:
		d = p.startDial(w.ctx, h, l, false, now)
	}
	h.queued.Remove(&w.inHost)
	h.dialling.PushBack(&w.inHost, w)
	w.dial, d.waiter = d, w
	return true
}

func (p *Pool) startDial(ctx context.Context, h *host, l *lane, probe bool, now time.Time) *dial {
	d := &dial{host: h, lane: l, started: now, done: make(chan struct{}), probe: probe}
	d.speculative = h.forecast != route.ExpectHTTP2 || h.slowDials > 0
	// The context is not cancelled on success: a caller's connection may depend on it.
	ctx, d.cancel = context.WithCancel(context.WithoutCancel(ctx))
	d.timer = time.AfterFunc(patience, func() { p.dialIsSlow(d) })
	h.dials.PushBack(&d.inHost, d)
	h.slots++
	h.counts.Dials++
	l.dials++
	p.takeTurn(l)

	t := h.target
	t.IPs, h.resolved = h.resolved, nil
	if l.ip.IsValid() {
		t.IPs, t.Prefer = h.routesFor(l, probe), l.ip
	}
	go p.runDial(ctx, d, t)
	return d
}

func (p *Pool) runDial(ctx context.Context, d *dial, t route.Target) {
	c := &Conn{pool: p, host: d.host, lane: d.lane, limit: 1, idleLimit: p.config.IdleTimeout}
	err := p.config.Dial(ctx, t, c)
	now := time.Now()
	if err == nil {
		p.emit(Event{Kind: Opened, Address: t.Address, Conn: c, Duration: now.Sub(d.started)})
	} else if ctx.Err() == nil {
		p.emit(Event{Kind: DialFailed, Address: t.Address, Duration: now.Sub(d.started), Err: err})
	}

	p.mu.Lock()
	defer p.unlock()
	defer close(d.done)
	owner := d.waiter
	d.host.endDial(d)
	if d.err = err; err != nil {
		p.dialFailed(d, owner, now)
	} else {
		p.dialSucceeded(d, owner, c, now)
	}
}

func (p *Pool) dialFailed(d *dial, owner *Waiter, now time.Time) {
	h := d.host
	h.slots--
	d.cancel()
	if !d.cancelled {
		h.counts.DialFailures++
		d.lane.down = true
		if owner != nil {
			p.resolve(owner, Grant{}, d.err, now)
		}
		// Waiters that share dials would otherwise fail one at a time, each after a dial's wait.
		if h.dialFailures++; h.dialFailures >= 2 && p.sharesDials(h) && h.conns.Len() == 0 && !d.probe {
			for h.queued.Len() > 0 {
				p.resolve(h.queued.Front(), Grant{}, d.err, now)
			}
		}
	}
	p.dispatch(h, now)
}

func (p *Pool) dialSucceeded(d *dial, owner *Waiter, c *Conn, now time.Time) {
	h := d.host
	h.dialFailures = 0
	if h.forecast = route.ExpectHTTP1; c.Codec.Info().Multiplexed {
		h.forecast = route.ExpectHTTP2
	}
	stillListed := h.placeInLane(c)
	needless := c.Codec.Info().Multiplexed && (d.speculative || d.slow) && p.hasStreamsToSpare(h, c.lane)

	c.state, c.opened = open, now
	if lifetime := p.config.MaxLifetime; lifetime > 0 {
		c.retireAt = now.Add(lifetime - rand.N(lifetime/10+1))
	}
	h.conns.PushBack(&c.inHost, c)
	c.lane.open++
	if c.Codec.Info().Multiplexed {
		if c.lane.shared = append(c.lane.shared, c); !c.settled {
			c.startPromise(patience)
		}
	}
	if owner == nil && !p.config.SingleUse && (len(h.lanes) == 1 || !d.probe && (c.reason != "" || !c.hasRoom())) {
		owner = h.firstWaiter()
	}
	switch {
	case p.closed, owner == nil && p.config.SingleUse:
		p.retire(c, codec.ByClient)
	case needless:
		p.retire(c, codec.IdleLimit)
	case owner != nil:
		// Even a connection that has died already goes to a waiter. The attempt
		// then counts against a retry budget, and dialling cannot go on for ever.
		p.resolve(owner, p.grant(c, now), nil, now)
	}
	if c.reason != "" {
		p.retire(c, c.reason)
	} else if !stillListed {
		p.retire(c, codec.Rebalanced)
	}
	p.offer(c, now)
}

// hasStreamsToSpare reports whether l's HTTP/2 connections can serve all of h's waiters.
func (p *Pool) hasStreamsToSpare(h *host, l *lane) bool {
	spare := 0
	for _, c := range l.shared {
		if c.promise != nil {
			spare += h.expectedStreams() - c.streams
		} else {
			spare += c.limit - c.streams
		}
	}
	return spare > 0 && spare >= h.waiting()
}

// dialIsSlow runs each time a dial has taken another spell of patience.
func (p *Pool) dialIsSlow(d *dial) {
	now := time.Now()
	p.mu.Lock()
	defer p.unlock()
	h := d.host
	if !d.inHost.Listed() {
		return
	}
	if !d.slow {
		d.slow = true
		h.slowDials++
		h.replan()
	}
	d.timer.Reset(patience)
	if (d.abandoned || d.probe) && d.pins == 0 && now.Sub(d.started) >= orphanLifetime {
		h.cancelDial(d)
	}
	h.cancelOrphans(maxOrphans)
	p.dispatch(h, now)
}

// endDial takes d off the books, and returns its waiter to the head of the
// queue. It may be called twice. The dial keeps its slot.
func (h *host) endDial(d *dial) {
	if !d.inHost.Listed() {
		return
	}
	d.timer.Stop()
	h.dials.Remove(&d.inHost)
	d.lane.dials--
	if d.slow {
		h.slowDials--
	}
	if d.inOrphans.Listed() {
		h.orphans.Remove(&d.inOrphans)
	}
	if w := d.waiter; w != nil {
		w.dial, d.waiter = nil, nil
		h.dialling.Remove(&w.inHost)
		h.queued.PushFront(&w.inHost, w)
	}
	h.replan()
}

func (h *host) cancelDial(d *dial) {
	d.cancelled = true
	d.cancel()
	h.endDial(d)
}

// orphan notes that d's waiter, or a call of Preconnect, no longer waits for it.
func (h *host) orphan(d *dial) {
	if w := d.waiter; w != nil {
		w.dial, d.waiter = nil, nil
	}
	if d.abandoned = true; d.pins == 0 && d.inHost.Listed() && !d.inOrphans.Listed() {
		h.orphans.PushBack(&d.inOrphans, d)
	}
}

// cancelOrphans cancels the latest orphans beyond keep. It spares one for each
// queued waiter, who would only start another.
func (h *host) cancelOrphans(keep int) {
	for h.orphans.Len() > keep+h.queued.Len() {
		h.cancelDial(h.orphans.Back())
	}
}
