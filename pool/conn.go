package pool

import (
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// A connection goes through these states in order, by Conn.admit, Conn.retire and Conn.close.
type connState uint8

const (
	connecting connState = iota
	open                 // it takes new streams
	draining             // it takes none, and closes when the last one leaves
	closed               // it has been handed to the closer
)

const (
	// unannounced stands for the stream limit of a server that has not given one yet.
	unannounced = -1
	// unlimited is a promise that any burst can wait for.
	unlimited = 1 << 20
)

// A Conn is a pooled connection. Its host's lock guards the private fields.
type Conn struct {
	Codec codec.Conn

	host        *host
	lane        *lane
	reached     route.Reached
	number      uint64 // its dial's, among those of its host
	multiplexed bool
	alternative bool
	state       connState
	holdsSlot   bool
	used        bool              // it has had a grant
	tried       bool              // a request has been sent on it
	reason      codec.CloseReason // why it is draining or closed
	cause       error             // what lies behind that, if anything

	streams   int // grants not yet released
	limit     int // on streams
	announced int // the server's stream limit
	promise   int

	opened     instant
	retireAt   instant
	graceEnds  instant // when its promise expires or, if it is draining, its slot is freed
	idleSince  instant
	idleTicket uint64        // see idleOrder
	idleLimit  time.Duration // the shorter of the pool's and the server's
	alarm      alarm

	inHost, inIdle, inExclusive list.Node[Conn]
	inMultiplexed               list.Slot[Conn]
}

// Address returns the address that c was dialled for.
func (c *Conn) Address() route.Address { return c.host.target.Address }

// Route returns the route that c has taken.
func (c *Conn) Route() route.Route { return c.reached.Route }

func (c *Conn) hasRoom() bool { return c.state == open && c.streams < c.limit }
func (c *Conn) isIdle() bool  { return c.inIdle.Listed() }

// admit opens a connection that has just been dialled.
func (c *Conn) admit(l *lane, now instant) {
	h := c.host
	c.state = open
	c.lane = l
	c.opened = now
	c.retireAt = after(now, h.config.MaxLifetime-rand.N(h.config.MaxLifetime/10+1))
	h.conns.PushBack(&c.inHost, c)
	l.open++
	if !c.multiplexed || c.alternative {
		return
	}
	h.pool.coalescer.add(c)
	if c.announced != unannounced {
		c.learnLimit(now)
		return
	}
	if l.pauses > 0 {
		c.limit = 0 // a request sent ahead of the settings would be refused, and spend a retry
	}
	c.startPromise(h.streamsPerDial()-c.limit, l.patience(), now)
}

// Retire gives c no new streams. The first reason stands.
func (c *Conn) Retire(why codec.CloseReason, cause error) {
	now := c.host.lock()
	defer c.host.unlock(now)
	c.retireFor(why, cause, now)
}

func (c *Conn) retireFor(why codec.CloseReason, cause error, now instant) {
	if c.reason == "" {
		c.cause = cause
	}
	c.retire(why, now)
}

// retire gives c no new streams, and closes it if it has none.
func (c *Conn) retire(why codec.CloseReason, now instant) {
	if c.reason == "" || why == codec.Upgraded && c.state != closed {
		c.reason = why
	}
	if c.state != open {
		return
	}
	c.state = draining
	c.lane.open--
	if c.lane.newest == c {
		c.lane.newest = nil
	}
	if c.lane.alternative == c {
		c.lane.alternative = nil
	}
	c.endPromise()
	c.leaveIdle()
	c.noteRoom()
	c.lane.changed()
	if c.streams == 0 {
		c.close()
	} else if c.multiplexed && c.reason != codec.ByClient && c.host.config.MaxConnsPerHost > 0 {
		// A stream may last for hours, and must not keep the host's requests waiting that long.
		c.graceEnds = now + patience
		c.alarm.set(c.graceEnds, now, c)
	}
}

func (c *Conn) retireIfExpired(now instant) bool {
	switch {
	case now >= c.retireAt:
		c.retire(codec.Lifetime, now)
	case c.isIdle() && now >= after(c.idleSince, c.idleLimit):
		c.retire(codec.IdleTimeout, now)
	default:
		return false
	}
	return true
}

// close closes a draining connection in the background. It keeps its slot until then.
func (c *Conn) close() {
	if c.state != draining {
		return
	}
	h := c.host
	c.state = closed
	c.alarm.stop()
	h.conns.Remove(&c.inHost)
	addTo(&h.counts.Closes, c.reason, 1)
	if c.multiplexed && !c.alternative {
		h.pool.coalescer.remove(c)
		h.weighClose(c)
	}
	h.pool.closer.start(c)
}

func (c *Conn) freeSlot() {
	if c.holdsSlot {
		c.holdsSlot = false
		c.host.slots--
	}
}

// SetStreamLimit records how many streams the server allows.
func (c *Conn) SetStreamLimit(limit, ended int) {
	now := c.host.lock()
	defer c.host.unlock(now)
	previous := c.announced
	c.announced = limit
	c.limit = limit
	if limit > 0 {
		c.limit += ended
	}
	if c.state != open {
		return
	}
	if limit != previous && !c.alternative {
		c.learnLimit(now)
	}
	c.settle(now)
}

// learnLimit acts on a change in the server's stream limit.
func (c *Conn) learnLimit(now instant) {
	h, l := c.host, c.lane
	if c.announced == 0 {
		// The server will raise it when it is ready. Another connection is tried ever more rarely.
		c.blame(route.Paused)
		l.unreserve(l.reserved)
		c.startPromise(unlimited, l.patience(), now)
		l.pauses++
		return
	}
	h.streamLimit = min(c.announced, unlimited)
	c.endPromise()
	if l.pauses > 0 {
		l.pauses = 0
		h.config.Health.Clear(c.reached.Route)
		l.checkHealth()
	}
}

// patience returns how long waiters count on a server to allow them streams.
func (l *lane) patience() time.Duration { return min(patience<<min(l.pauses, 8), backgroundLimit) }

// ReturningWithin says that c will probably be released in the given time, so
// that a request had better wait for it than dial.
func (c *Conn) ReturningWithin(d time.Duration) {
	now := c.host.lock()
	defer c.host.unlock(now)
	if c.state == open && c.streams > 0 && !c.multiplexed {
		c.startPromise(1, d, now)
	}
}

func (c *Conn) startPromise(streams int, d time.Duration, now instant) {
	c.lane.setPromise(&c.promise, streams)
	c.graceEnds = now + d
	c.alarm.set(c.graceEnds, now, c)
}

func (c *Conn) endPromise() {
	c.lane.setPromise(&c.promise, 0)
	c.graceEnds = never
}

// grant fills g, which is zero, with a stream on c. That is quicker than returning one.
func (c *Conn) grant(g *Grant, now instant) {
	h := c.host
	g.Conn = c
	g.Reused = c.used
	g.HasAlternative = c.reached.HasAlternative
	g.answers = h.history.answers
	if c.isIdle() {
		g.WasIdle = true
		g.IdleFor = max(now-c.idleSince, 0)
		g.idleTicket = c.idleTicket
		c.leaveIdle()
	}
	if c.used {
		h.counts.Reuses++
	}
	c.used = true
	c.streams++
	c.lane.streams++
	if conduct := c.lane.conduct; conduct != nil {
		conduct.requests++
		g.at = now
	}
	c.noteRoom()
	c.lane.takeTurn()
	if h.config.SingleUse {
		c.retire(codec.ByClient, now)
	}
}

func (c *Conn) release(now instant) {
	c.streams--
	c.lane.streams--
	if !c.multiplexed {
		c.endPromise()
	}
	c.lane.changed()
	c.offer(now)
}

// offer gives a connection that is new or has just been released to the first
// waiter. With several lanes, the queue is served by whose turn it is instead.
func (c *Conn) offer(now instant) {
	h := c.host
	wanted := h.dialling.Len() > 0 || h.queued.Len() > 0 && h.lanes.Len() == 1
	if wanted && c.hasRoom() && now >= h.heldUntil && !c.retireIfExpired(now) {
		h.serve(h.firstWaiter(), c, now)
	}
	c.settle(now)
}

// settle puts c where its streams and limit now say: among those with room, idle or closed.
func (c *Conn) settle(now instant) {
	c.retireIfExpired(now)
	// Closing a connection that waiters expect to allow streams would only cause another dial.
	expected := c.limit == 0 && c.promise > 0 && c.host.waiting() > 0
	if c.state == open && c.streams == 0 && !c.isIdle() && !expected {
		c.enterIdle(now)
	}
	c.noteRoom()
	c.lane.changed()
	switch {
	case c.isIdle():
		c.enforceIdleLimits(now)
	case c.streams == 0:
		c.close()
	}
	if c.state != closed {
		c.alarm.set(c.nextCheck(now), now, c)
	}
}

// noteRoom keeps c among its lane's connections with room for as long as it has some.
func (c *Conn) noteRoom() {
	l := c.lane
	switch {
	case c.hasRoom() == (c.inMultiplexed.Listed() || c.inExclusive.Listed()):
	case c.inMultiplexed.Listed():
		l.multiplexed.Remove(&c.inMultiplexed)
	case c.inExclusive.Listed():
		l.exclusive.Remove(&c.inExclusive)
	case c.multiplexed:
		l.multiplexed.Put(&c.inMultiplexed, c)
	default:
		l.exclusive.PushBack(&c.inExclusive, c)
	}
}

// nextCheck returns when c next needs its alarm.
func (c *Conn) nextCheck(now instant) instant {
	if !c.isIdle() {
		return c.graceEnds
	}
	next := min(c.graceEnds, c.retireAt, after(c.idleSince, c.idleLimit))
	if c.multiplexed {
		return next // it tells its owner when it dies
	}
	return min(next, now-now%checkInterval+checkInterval)
}

// ring does whatever has become due for c.
func (c *Conn) ring() {
	now := c.host.lock()
	c.alarm.stop()
	if now >= c.graceEnds {
		c.endPromise()
		if c.state == draining {
			c.freeSlot()
		} else if c.announced == unannounced {
			c.limit = 1
		}
	}
	c.settle(now)
	check := c.isIdle() && !c.multiplexed
	c.host.unlock(now)
	if check && !c.Codec.Alive() {
		c.Retire(codec.ByServer, nil)
	}
}
