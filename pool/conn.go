package pool

import (
	"slices"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

type state uint8

const (
	dialling state = iota
	open           // it takes new streams
	draining       // it takes none, and closes when the last one leaves
	closed
)

// A Conn is a pooled connection. The pool's mutex guards its private fields.
type Conn struct {
	Link  *route.Link
	Codec codec.Conn

	pool   *Pool
	host   *host
	lane   *lane
	state  state
	reason codec.CloseReason // why it is draining or closed

	streams int  // grants not yet released
	limit   int  // on streams
	settled bool // limit is the peer's, not a guess
	used    bool

	opened    time.Time
	retireAt  time.Time // zero if never
	idleSince time.Time // zero unless it is idle
	idleLimit time.Duration
	// promise is set while waiters count on the connection: it is about to
	// learn its stream limit, or to be released.
	promise *time.Timer
	// overstay frees the slot of a connection that drains for long.
	overstay  *time.Timer
	slotFreed bool

	inHost, idleInLane, idleInPool list.Node[Conn]
}

func (c *Conn) hasRoom() bool { return c.streams < c.limit }
func (c *Conn) isIdle() bool  { return c.idleInPool.Listed() }

// expired returns the reason why c is too old to use, if it is.
func (c *Conn) expired(now time.Time) codec.CloseReason {
	switch {
	case !c.retireAt.IsZero() && !now.Before(c.retireAt):
		return codec.Lifetime
	case c.idleLimit > 0 && c.isIdle() && now.Sub(c.idleSince) >= c.idleTimeout():
		return codec.IdleTimeout
	}
	return ""
}

// idleTimeout is the shorter of the pool's and the server's, or zero if there is neither.
func (c *Conn) idleTimeout() time.Duration {
	if own := c.pool.config.IdleTimeout; own > 0 {
		return min(own, c.idleLimit)
	}
	return c.idleLimit
}

// Address returns the address that c was dialled for.
func (c *Conn) Address() route.Address { return c.host.target.Address }

// update runs a change to c under the lock, and then dispatches its host.
func (c *Conn) update(change func()) {
	now := time.Now()
	c.pool.mu.Lock()
	defer c.pool.unlock()
	if c.state == closed {
		return
	}
	if change(); c.state != dialling {
		c.host.replan()
		c.pool.dispatch(c.host, now)
	}
}

// Retire gives c no new streams. The first reason stands.
func (c *Conn) Retire(why codec.CloseReason) { c.update(func() { c.pool.retire(c, why) }) }

// SetStreamLimit records how many streams the peer allows.
func (c *Conn) SetStreamLimit(n, ended int) {
	c.update(func() {
		c.limit, c.settled = n+ended, true
		c.host.streamLimit = max(n, 1)
		c.endPromise()
	})
}

// ReturningWithin says that c will probably be released in the given time, so
// that a request had better wait for it than dial.
func (c *Conn) ReturningWithin(d time.Duration) {
	c.update(func() {
		if c.state == open && c.streams > 0 && !c.Codec.Info().Multiplexed {
			c.startPromise(d)
		}
	})
}

func (c *Conn) startPromise(d time.Duration) {
	c.endPromise()
	c.lane.promising = append(c.lane.promising, c)
	var timer *time.Timer
	timer = time.AfterFunc(d, func() {
		c.update(func() {
			if c.promise == timer {
				c.endPromise()
			}
		})
	})
	c.promise = timer
}

func (c *Conn) endPromise() {
	if c.promise != nil {
		c.promise.Stop()
		c.promise = nil
		c.lane.promising = without(c.lane.promising, c)
		c.host.replan()
	}
}

func without(conns []*Conn, c *Conn) []*Conn {
	return slices.DeleteFunc(conns, func(other *Conn) bool { return other == c })
}

func (p *Pool) grant(c *Conn, now time.Time) Grant {
	g := Grant{Conn: c, Reused: c.used, HasAlternative: c.Link.HasAlternative}
	if c.isIdle() {
		g.WasIdle, g.IdleFor = true, max(now.Sub(c.idleSince), 0)
		p.leaveIdle(c)
	}
	if c.used {
		c.host.counts.Reuses++
	}
	c.used = true
	c.streams++
	c.lane.streams++
	p.takeTurn(c.lane)
	if p.config.SingleUse {
		p.retire(c, codec.ByClient)
	}
	return g
}

func (p *Pool) release(c *Conn, now time.Time) {
	c.streams--
	c.lane.streams--
	if !c.Codec.Info().Multiplexed {
		c.endPromise()
	}
	p.offer(c, now)
}

// offer finds work for a connection that is new or has just been released.
// Failing that, it goes idle or closes.
func (p *Pool) offer(c *Conn, now time.Time) {
	h := c.host
	if why := c.expired(now); why != "" {
		p.retire(c, why)
	}
	// With several lanes the queue is served by whose turn it is, not by who is free.
	for c.state == open && c.hasRoom() && (h.dialling.Len() > 0 || h.queued.Len() > 0 && len(h.lanes) == 1) {
		p.resolve(h.firstWaiter(), p.grant(c, now), nil, now)
	}
	if c.streams == 0 && c.state == open {
		p.enterIdle(c, now)
	}
	p.dispatch(h, now)
	if c.isIdle() {
		p.enforceIdleLimits(c)
	} else if c.streams == 0 {
		p.doom(c)
	}
}

// retire gives c no new streams, and closes it if it has none.
func (p *Pool) retire(c *Conn, why codec.CloseReason) {
	if c.reason == "" || why == codec.Upgraded && c.state != closed {
		c.reason = why
	}
	if c.state != open {
		return
	}
	c.state = draining
	c.lane.open--
	c.endPromise()
	if c.Codec.Info().Multiplexed {
		c.lane.shared = without(c.lane.shared, c)
	}
	if c.isIdle() {
		p.leaveIdle(c)
	}
	if c.streams == 0 {
		p.doom(c)
	} else if c.Codec.Info().Multiplexed && c.reason != codec.ByClient && p.config.MaxConnsPerHost > 0 {
		// A stream may last for hours, and must not keep the host's requests waiting that long.
		c.overstay = time.AfterFunc(patience, func() { c.update(c.freeSlot) })
	}
}

func (c *Conn) freeSlot() {
	if !c.slotFreed {
		c.slotFreed = true
		c.host.slots--
	}
}

// doom has a draining connection closed at the unlock.
func (p *Pool) doom(c *Conn) {
	if c.state == draining {
		if c.state = closed; c.overstay != nil {
			c.overstay.Stop()
		}
		c.host.conns.Remove(&c.inHost)
		c.host.counts.countClose(c.reason, 1)
		p.doomed = append(p.doomed, c)
	}
}
