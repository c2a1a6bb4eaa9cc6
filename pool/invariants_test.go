package pool

import (
	"slices"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

func (m *model) waitersOf(h *modelHost) []*modelRequest {
	return filter(m.waiting, func(r *modelRequest) bool { return r.host == h })
}

func (m *model) dialsOf(h *modelHost) []*modelDial {
	return filter(m.dials, func(d *modelDial) bool { return d.host == h })
}

func (m *model) connsOf(h *modelHost) []*modelConn {
	return m.open(func(c *modelConn) bool { return c.host == h })
}

// settle lets the pool finish reacting, collects the waiters that it has
// answered and checks every invariant. The last event may have caused failure.
func (m *model) settle(t *rapid.T, failure error) {
	synctest.Wait()
	ready := filter(m.waiting, isReady)
	if failed := filter(ready, func(r *modelRequest) bool { return r.waiter.err == errDial }); len(failed) > 1 {
		t.Fatalf("one dial failed %d requests", len(failed))
	}
	// The first of several grants on a connection is not always the oldest request's.
	for _, first := range []bool{true, false} {
		for _, r := range ready {
			if g := r.waiter.grant; first == (!g.Reused || g.WasIdle) {
				m.answered(t, r, failure)
			}
		}
	}
	for _, c := range m.open(isMultiplexed) {
		if c.pooled.state == draining && c.pooled.reason != codec.ByClient && c.countedUntil.IsZero() {
			c.countedUntil, c.uncountedBy = m.settled.Add(patience), time.Now().Add(patience)
		}
	}
	m.waiting, m.settled = slices.DeleteFunc(m.waiting, isReady), time.Now()

	for _, c := range m.conns {
		m.checkConn(t, c)
	}
	if idle := len(m.open(m.isIdle)); exceeds(idle, m.config.MaxIdle) || idle > 0 && (m.config.KeepNoIdle || m.config.SingleUse) {
		t.Fatalf("%d connections are idle", idle)
	}
	for _, h := range m.hosts {
		m.checkLimits(t, h)
		m.checkNoneStranded(t, h)
		m.checkBooks(t, h)
	}
	m.checkStats(t)
}

func isReady(r *modelRequest) bool {
	select {
	case <-r.waiter.ready:
		return true
	default:
		return false
	}
}

func exceeds[T int | time.Duration](value, limit T) bool { return limit > 0 && value > limit }

func (m *model) answered(t *rapid.T, r *modelRequest, failure error) {
	switch err := r.waiter.err; {
	case err == nil:
		m.granted(t, r, r.waiter.grant)
	case r.waiter.grant.Conn != nil:
		t.Fatalf("request %d has both a grant and %v", r.id, err)
	case err == failure:
	case err == ErrQueueFull && exceeds(len(m.waitersOf(r.host)), m.config.MaxQueued):
	default:
		t.Fatalf("request %d failed with %v, for no cause", r.id, err)
	}
}

func (m *model) granted(t *rapid.T, r *modelRequest, g Grant) {
	c := g.Conn.Codec.(*modelConn)
	// A dial's first request gets the connection whatever its state, and finds out by trying.
	unfit := c.held >= c.limit || c.retired || m.config.SingleUse || exceeds(m.settled.Sub(c.opened), m.config.MaxLifetime)
	brandNew := c.grants == 0 && time.Since(c.opened) == 0
	switch {
	case c.host != r.host:
		t.Fatalf("request %d got another host's connection", r.id)
	case c.closes > 0:
		t.Fatalf("request %d got a closed connection", r.id)
	case unfit && !brandNew:
		t.Fatalf("request %d got a connection that takes no more streams: %+v", r.id, c)
	case g.Reused != (c.grants > 0) || g.WasIdle && c.held > 0:
		t.Fatalf("request %d got %+v of %+v", r.id, g, c)
	}
	c.held++
	c.grants++
	r.conn = c
	r.grant = g
	m.holding = append(m.holding, r)
}

func (m *model) checkConn(t *rapid.T, c *modelConn) {
	idleFor, age := time.Since(c.idleSince), time.Since(c.opened)
	if c.host.paused {
		idleFor -= backgroundLimit // it may have been kept for waiters, and gone idle later
	}
	switch {
	case c.closes > 1 || !slices.Equal(c.events, []EventKind{Opened, Closed}[:1+c.closes]):
		t.Fatalf("a connection was closed %d times, with events %v", c.closes, c.events)
	case c.closes == 1 && c.held > 0 && !m.closed:
		t.Fatalf("a connection was closed under %d requests", c.held)
	case c.closes == 1 || c.held > 0:
	case c.retired:
		t.Fatal("a retired connection stays open with no request")
	case !m.isIdle(c):
	case exceeds(idleFor, m.config.IdleTimeout) || exceeds(idleFor, c.keepAlive) || exceeds(age, m.config.MaxLifetime):
		t.Fatalf("a connection has been idle for %v at the age of %v", idleFor, age)
	}
}

func (m *model) checkLimits(t *rapid.T, h *modelHost) {
	conns, dials := m.connsOf(h), m.dialsOf(h)
	counted := len(filter(conns, func(c *modelConn) bool { return !hasCome(c.countedUntil) }))
	if exceeds(counted+len(dials), m.config.MaxConnsPerHost) {
		t.Fatalf("%d connections and %d dials exceed the limit", counted, len(dials))
	}
	if idle := len(filter(conns, m.isIdle)); exceeds(idle, m.config.MaxIdlePerHost) {
		t.Fatalf("%d connections to one host are idle", idle)
	}
	if waiters := len(m.waitersOf(h)); len(dials) == 0 && !slices.ContainsFunc(conns, isPromised) && exceeds(waiters, m.config.MaxQueued) {
		t.Fatalf("%d requests are queued", waiters)
	}
}

// isIdle leaves out a connection that has been kept for waiters until its server allows streams.
func (m *model) isIdle(c *modelConn) bool {
	return isUnheld(c) && !(isMultiplexed(c) && c.host.paused && isPromised(c))
}

func hasCome(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

func isPromised(c *modelConn) bool { return time.Now().Before(c.promisedUntil) }

// checkNoneStranded checks that h's waiters have a reason to wait.
func (m *model) checkNoneStranded(t *rapid.T, h *modelHost) {
	waiters, conns, dials := len(m.waitersOf(h)), m.connsOf(h), len(m.dialsOf(h))
	if waiters == 0 {
		return
	}
	expecting := dials > 0 || slices.ContainsFunc(conns, isPromised)
	// The model cannot see when the pool retires a connection by age or by DNS.
	hasRoom := slices.ContainsFunc(conns, func(c *modelConn) bool { return c.pooled.state == open && c.held < c.limit && c.pooled.limit > 0 })
	counted := len(filter(conns, func(c *modelConn) bool { return !hasCome(c.uncountedBy) }))
	mayNotDial := m.config.MaxConnsPerHost > 0 && counted+dials >= m.config.MaxConnsPerHost ||
		m.config.StrictStreams && slices.ContainsFunc(conns, isMultiplexed)
	mayNotDial = mayNotDial || time.Since(h.closedAt) < route.AttemptDelay
	switch {
	case hasRoom && (!m.config.Balance || !expecting):
		t.Fatalf("%d requests wait beside a connection with room", waiters)
	case !expecting && !mayNotDial:
		t.Fatalf("%d requests wait for nothing", waiters)
	}
}

// checkBooks recounts the totals that the pool keeps up to date step by step.
func (m *model) checkBooks(t *rapid.T, modelled *modelHost) {
	h := m.pool.find(modelled.target.Address)
	if h == nil || m.closed {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	type books struct{ open, streams, dials, promised, withRoom int }
	reserved := 0
	for l := range h.lanes.All {
		var want books
		for c := range h.conns.All {
			if c.lane != l {
				continue
			}
			want.streams += c.streams
			want.promised += c.promise
			if c.state == open {
				want.open++
			}
			if c.hasRoom() {
				want.withRoom++
			}
		}
		for d := range h.dials.All {
			if d.lane == l {
				want.dials++
				want.promised += d.promise
			}
		}
		got := books{l.open, l.streams, l.dials, l.promised, l.multiplexed.Len() + l.exclusive.Len()}
		if got != want || l.reserved > l.promised || l.before(h.lanes.Top()) {
			t.Fatalf("a lane counts %+v, want %+v; it has %d reserved; better than the top one: %t", got, want, l.reserved, l.before(h.lanes.Top()))
		}
		reserved += l.reserved
	}
	if reserved != h.reserved || reserved > h.queued.Len() {
		t.Fatalf("lanes have %d reserved and the host %d, of %d queued", reserved, h.reserved, h.queued.Len())
	}
}

// checkOrphans checks the dials that nobody waits for, after a quiet spell.
func (m *model) checkOrphans(t *rapid.T, quiet time.Duration) {
	for _, h := range m.hosts {
		running := filter(m.dialsOf(h), func(d *modelDial) bool { return d.ctx.Err() == nil })
		waiters, allowed := len(m.waitersOf(h)), maxOrphans
		if m.config.Balance {
			allowed += len(modelIPs) // probes
		}
		if quiet > backgroundLimit+patience && waiters == 0 {
			allowed = 0
		}
		if h.preconnects == 0 && len(running) > waiters+allowed {
			t.Fatalf("%d dials run for %d waiters after %v", len(running), waiters, quiet)
		}
	}
}

// checkStats checks that the pool has lost track of nothing.
func (m *model) checkStats(t *rapid.T) {
	type gauges struct{ Hosts, Open, Idle, Closed, Dialing, Streams, Waiting, Reuses int }
	want := gauges{Open: len(m.open(anyConn)), Idle: len(m.open(isUnheld)), Waiting: len(m.waiting)}
	want.Dialing = len(filter(m.dials, func(d *modelDial) bool { return d.ctx.Err() == nil }))
	for _, c := range m.conns {
		want.Closed += c.closes
		want.Streams += c.held * (1 - c.closes)
		want.Reuses += max(c.grants-1, 0)
	}
	total, hosts := m.pool.Stats()
	for _, h := range m.hosts {
		inUse := len(m.connsOf(h))+len(m.dialsOf(h))+len(m.waitersOf(h)) > 0
		lingers := !m.closed && time.Since(h.closedAt) < route.AttemptDelay && hosts[h.target.String()] != nil
		failing := !m.closed && hosts[h.target.String()] != nil && hosts[h.target.String()].DialFailures > 0
		if inUse || lingers || failing {
			want.Hosts++
		}
	}
	got := gauges{Hosts: len(hosts), Dialing: total.Dialing, Streams: total.Streams, Waiting: total.Waiting, Reuses: int(total.Reuses)}
	for _, conns := range []ConnCounts{total.HTTP1, total.HTTP2, total.Other["HTTP/3.0"]} {
		got.Open += conns.Active + conns.Idle + conns.Draining
		got.Idle += conns.Idle
	}
	for _, n := range total.Closes {
		got.Closed += int(n)
	}
	if got != want {
		t.Fatalf("the pool counts %+v\nthe model counts %+v", got, want)
	}
}
