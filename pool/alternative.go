package pool

import (
	"context"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// An Alternative makes multiplexed connections that are preferred to a host's
// ordinary ones. Each lane has at most one. No request waits for it, neither for
// its dial nor when it is full, and its faults are not held against the route.
type Alternative interface {
	// Due reports whether to dial addr now. via is zero unless Balance has
	// chosen an IP. Due is called with a host locked, and must be quick.
	Due(addr route.Address, via route.Hop) bool
	// Dial connects, and tells owner the stream limit before it returns.
	Dial(ctx context.Context, addr route.Address, via route.Hop, owner codec.Owner) (codec.Conn, error)
}

// A sideDial is the dial of an alternative. A host runs one at a time.
type sideDial struct {
	// dial is a probe on a lane of its own, which no request chooses. So it is
	// counted and cancelled with the host's other dials, but promises nothing.
	dial
	serves *lane
	conn   *Conn
}

// SeekAlternative dials addr's alternative, if that is due. The dial sees ctx's values.
func (p *Pool) SeekAlternative(ctx context.Context, addr route.Address) {
	if h := p.find(addr); h != nil {
		now := h.lock()
		defer h.unlock(now)
		h.seekAlternative(ctx, now)
	}
}

// seekAlternative dials for the lane that is next in turn.
func (h *host) seekAlternative(ctx context.Context, now instant) {
	l := h.lanes.Top()
	limit := h.config.MaxConnsPerHost
	switch {
	case l.alternative != nil, h.sideDial != nil, now < h.heldUntil:
	case h.forgottenAs != 0, h.pool.closed.Load(), h.pool.closingIdle.Load():
	case h.config.SingleUse, h.config.KeepNoIdle: // it would be closed unused
	case limit > 0 && h.slots+h.waiting() >= limit:
	case h.config.Alternative.Due(h.target.Address, l.route.Hop):
		h.startSideDial(ctx, l, now)
	}
}

func (h *host) startSideDial(ctx context.Context, l *lane, now instant) {
	d := &sideDial{serves: l}
	d.dial = dial{host: h, lane: newLane(h, l.route), state: probing, need: maybeSpare, started: now}
	d.alarm.set(now+backgroundLimit, now, &d.dial)
	d.lane.dials++
	h.dials.PushBack(&d.inHost, &d.dial)
	h.sideDial = d
	h.slots++
	h.counts.Dials++
	d.conn = h.newConn()
	d.conn.multiplexed = true
	d.conn.alternative = true
	d.conn.reached = route.Reached{Route: l.route, HasAlternative: true}
	ctx, d.cancelCtx = context.WithCancel(context.WithoutCancel(ctx))
	go d.run(ctx)
}

func (d *sideDial) run(ctx context.Context) {
	h, c := d.host, d.conn
	addr := h.target.Address
	var err error
	c.Codec, err = h.config.Alternative.Dial(ctx, addr, c.reached.Hop, c)
	took := time.Since(h.epoch) - d.started
	if err == nil {
		h.pool.emit(Event{Kind: Opened, Address: addr, Conn: c, Duration: took})
	} else if ctx.Err() == nil {
		h.pool.emit(d.failure(err, took))
	}

	now := h.lock()
	defer h.unlock(now)
	cancelled := d.state == ended
	d.cancel()
	h.sideDial = nil
	if err != nil {
		c.freeSlot()
		if !cancelled {
			h.counts.DialFailures++
		}
		return
	}
	c.admit(d.serves, now)
	d.serves.alternative = c
	switch {
	case cancelled, c.reason != "":
		c.retire(codec.ByClient, now)
	case !d.serves.listed():
		c.retire(codec.Rebalanced, now)
	}
	c.offer(now)
}

// giveWay cancels a side dial for a waiter that needs its slot, and reports whether it did.
func (d *sideDial) giveWay() bool {
	if d == nil || !d.conn.holdsSlot || !d.host.atLimit() {
		return false
	}
	d.cancel()
	d.conn.freeSlot()
	return true
}
