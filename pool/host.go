package pool

import (
	"context"
	"net/netip"
	"time"

	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// A host is the pool's state for one address.
type host struct {
	target   route.Target
	resolved []netip.Addr // spares the first dial a look-up that has just been made
	counts   Counts

	lanes []*lane         // one; under Balance, one for each IP once they are known
	conns list.List[Conn] // open and draining
	idle  int
	slots int // dials and connections that count towards MaxConnsPerHost

	// Waiters in dialling have a dial of their own, and came before those in queued.
	dialling, queued list.List[Waiter]
	// reserved is how many queued waiters count on a dial or a promise.
	reserved int

	dials        list.List[dial] // not cancelled, oldest first
	orphans      list.List[dial] // those of them that nobody waits for
	slowDials    int
	dialFailures int // in a row

	forecast    route.Forecast
	streamLimit int // the last that a peer announced; zero if none has

	nextLookup   time.Time
	cancelLookup context.CancelFunc // not nil during a look-up
}

// A lane is the connections to one IP or, without Balance, to any.
type lane struct {
	ip        netip.Addr
	idle      list.List[Conn] // longest idle first
	shared    []*Conn         // open HTTP/2 connections, oldest first
	promising []*Conn         // those whose promise is set
	open      int
	streams   int
	dials     int
	reserved  int
	lastTurn  uint64
	down      bool // its last dial or new connection failed
}

func (h *host) waiting() int { return h.dialling.Len() + h.queued.Len() }

func (h *host) firstWaiter() *Waiter {
	if w := h.dialling.Front(); w != nil {
		return w
	}
	return h.queued.Front()
}

// replan has the next dispatch count again what the queue can rely on.
func (h *host) replan() {
	if h.reserved > 0 {
		h.reserved = 0
		for _, l := range h.lanes {
			l.reserved = 0
		}
	}
}

// resolve ends a wait.
func (p *Pool) resolve(w *Waiter, g Grant, err error, now time.Time) {
	h := w.host
	if w.dial != nil {
		h.dialling.Remove(&w.inHost)
		h.orphan(w.dial)
	} else if h.queued.Remove(&w.inHost); h.reserved > h.queued.Len() {
		h.unreserve()
	}
	if err != ErrQueueFull {
		h.counts.Waits++
		h.counts.WaitTime += max(now.Sub(w.since), 0)
	}
	w.Grant, w.Err, w.done, w.ctx = g, err, true, nil
	close(w.Ready)
}

// unreserve drops the reservation of a waiter that has left.
func (h *host) unreserve() {
	most := h.lanes[0]
	for _, l := range h.lanes {
		if l.reserved > most.reserved {
			most = l
		}
	}
	most.reserved--
	h.reserved--
}

func (p *Pool) failWaiters(h *host, err error, now time.Time) {
	for h.waiting() > 0 {
		p.resolve(h.firstWaiter(), Grant{}, err, now)
	}
}

// dispatch gives h's waiters what is free, dials for those that need it, and
// forgets h if nothing is left of it.
func (p *Pool) dispatch(h *host, now time.Time) {
	if h.waiting() > 0 && len(h.lanes) > 0 {
		p.serveWaiters(h, now)
	}
	if h.slots == 0 && h.conns.Len() == 0 && h.waiting() == 0 && p.hosts[h.target.Address] == h {
		if h.cancelLookup != nil {
			h.cancelLookup()
		}
		delete(p.hosts, h.target.Address)
		p.forgotten.add(&h.counts)
		if len(p.hosts) == 0 {
			p.stopSweeper()
		}
	}
}

func (p *Pool) serveWaiters(h *host, now time.Time) {
	for len(h.lanes) == 1 && h.waiting() > 0 {
		c := p.freeConn(h.lanes[0], now)
		if c == nil {
			break
		}
		p.resolve(h.firstWaiter(), p.grant(c, now), nil, now)
	}
	for h.queued.Len() > h.reserved {
		l := h.nextLane()
		c := p.freeConn(l, now)
		switch {
		case c != nil:
		case l.reserved < p.promised(h, l):
			l.reserved++
			h.reserved++
			continue
		case p.dialFor(h.queued.Front(), l, now):
			continue
		default:
			c = p.anyFreeConn(h, now)
		}
		if c == nil {
			break
		}
		p.resolve(h.queued.Front(), p.grant(c, now), nil, now)
	}
	for p.config.MaxQueued > 0 && h.queued.Len()-h.reserved > p.config.MaxQueued {
		p.resolve(h.queued.Back(), Grant{}, ErrQueueFull, now)
	}
}

// freeConn returns a connection of l with room for a stream, or nil.
func (p *Pool) freeConn(l *lane, now time.Time) *Conn {
	for {
		c := l.candidate()
		if c == nil {
			return nil
		}
		why := c.expired(now)
		if why == "" {
			return c
		}
		p.retire(c, why)
	}
}

// candidate fills HTTP/2 connections oldest first and takes HTTP/1 ones most
// recently used first. Either way, those that are not needed fall idle.
func (l *lane) candidate() *Conn {
	for _, c := range l.shared {
		if c.hasRoom() {
			return c
		}
	}
	if c := l.idle.Back(); c != nil && c.hasRoom() {
		return c
	}
	for c := range l.idle.All {
		if c.hasRoom() {
			return c
		}
	}
	return nil
}

// anyFreeConn is for when the best lane has no room and cannot dial.
func (p *Pool) anyFreeConn(h *host, now time.Time) (best *Conn) {
	for _, l := range h.lanes {
		if c := p.freeConn(l, now); c != nil && (best == nil || l.before(best.lane)) {
			best = c
		}
	}
	return best
}

// promised returns how many queued waiters l will soon be able to serve with no further dial.
func (p *Pool) promised(h *host, l *lane) (streams int) {
	for _, c := range l.promising {
		if c.Codec.Info().Multiplexed {
			streams += max(h.expectedStreams()-c.streams, 0)
		} else {
			streams++
		}
	}
	if !p.sharesDials(h) {
		return streams
	}
	for d := range h.dials.All {
		if d.lane == l && !d.slow && !d.probe {
			if streams += h.expectedStreams(); d.waiter != nil {
				streams--
			}
		}
	}
	return streams
}

// unknownStreamLimit lets any burst wait for the first connection's settings.
const unknownStreamLimit = 1 << 20

func (h *host) expectedStreams() int {
	if h.streamLimit == 0 {
		return unknownStreamLimit
	}
	return h.streamLimit
}

// sharesDials reports whether one dial is expected to serve many waiters.
func (p *Pool) sharesDials(h *host) bool {
	if h.forecast == route.MaybeHTTP2 {
		return !p.config.SingleUse && h.slowDials < 2*len(h.lanes)
	}
	return !p.config.SingleUse && h.forecast == route.ExpectHTTP2
}
