package pool

import (
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

const (
	// trialLength is how many requests an ejected IP must take, one at a time, to return.
	trialLength = 16
	// longestEjection bounds how long an IP that has recovered goes unused.
	longestEjection = 5 * firstEjection
	// hopeless is the failure rate at which the IPs in service are no better than any other.
	hopeless = 0.9
)

// A standing says whether an IP gets requests. Only lane.stand changes it:
//
//	inService ─► ejected ─► invited ⇄ onTrial ─► inService
//	                ▲───────────────────┘
type standing uint8

const (
	inService standing = iota
	ejected            // it gets none until its trial is due
	invited            // it takes its turn for one
	onTrial            // it has that one
)

// An ejection is the part of a conduct that brings an IP back.
type ejection struct {
	standing  standing
	kind      faultKind     // what it was ejected for
	term      time.Duration // how long it waits for a trial
	due       time.Time     // when it is next invited
	ejectedAt time.Time
	passed    int // trial requests since
}

// ejections has the setback and the event's reason for each kind of fault.
var ejections = [faultKinds]struct {
	setback route.Setback
	reason  codec.CloseReason
}{
	failure:  {route.Failing, "failing"},
	lateness: {route.Slow, "slow"},
}

// stand gives l a standing, and its place among the lanes.
func (l *lane) stand(next standing) {
	b := l.host.balancer
	l.conduct.standing = next
	if next == inService {
		b.benched.Remove(&l.inBenched)
	} else {
		b.benched.Put(&l.inBenched, l)
	}
	l.checkHealth()
}

// eject takes l out of service, or ends its trial.
func (b *balancer) eject(l *lane, kind faultKind, now instant) {
	h, c := b.host, l.conduct
	at := h.epoch.Add(now)
	switch {
	case c.standing == ejected:
		return
	case c.standing != inService:
	case kind == lateness && b.benched.Len() >= len(b.lanes)/2:
		// A slow answer is better than overloading the few that are left.
		c.tallies[kind].suspicion = guilty
		return
	default:
		h.counts.Ejections++
		l.announce(Ejected, kind)
		if at.Sub(c.due) > longestEjection {
			c.term = 0 // it is not flapping
		}
	}
	c.kind = kind
	c.term = min(max(2*c.term, firstEjection), longestEjection)
	c.due = at.Add(c.term)
	c.ejectedAt = at
	c.passed = 0
	h.config.Health.Note(l.route, ejections[kind].setback)
	l.stand(ejected)
	// At MaxConnsPerHost, waiters would take its connections for want of a slot.
	for conn := range h.conns.All {
		if conn.lane == l {
			conn.retire(codec.Rebalanced, now)
		}
	}
}

// inviteDue lets a few lanes whose time has come take a request. That includes
// one whose last trial request has not ended, since it may never do so.
func (b *balancer) inviteDue(now instant) {
	for range min(b.benched.Len(), maxPeers) {
		l := b.benched.Top()
		if b.host.clock(l.conduct.due) > now {
			return
		}
		b.invite(l, now)
	}
}

func (b *balancer) invite(l *lane, now instant) {
	c := l.conduct
	if c.standing == ejected {
		for kind := range c.tallies {
			c.tallies[kind] = tally{suspicion: suspicionOnTrial, blamedAt: c.ejectedAt, blamedBefore: c.ejectedAt}
		}
	}
	c.due = b.host.epoch.Add(now + c.term)
	l.stand(invited)
}

// review follows each exchange, once it has been counted.
func (b *balancer) review(l *lane, g *Grant, conclusive bool, peers []*conduct, now instant) {
	c := l.conduct
	switch {
	case c.standing == inService:
		// If those in service have turned sick too, the others need not wait for their trials.
		failing := c.tallies[failure].rate(shortWindow) >= hopeless
		next := b.benched.Top()
		if failing && next != nil && next.conduct.standing == ejected && (len(peers) == 0 || faultRate(peers, failure) >= hopeless) {
			b.invite(next, now)
		}
	case c.standing == ejected:
		g.Conn.retire(codec.Rebalanced, now) // its dial was still running at the ejection
	case g.at >= b.host.clock(c.ejectedAt):
		if conclusive {
			c.passed++
		}
		if c.passed < trialLength {
			b.invite(l, now)
			return
		}
		b.host.config.Health.Readmit(l.route)
		l.stand(inService)
		l.announce(Returned, c.kind)
	}
}

func (l *lane) announce(what EventKind, why faultKind) {
	h := l.host
	go h.pool.emit(Event{Kind: what, Address: h.target.Address, Peer: l.route.Peer(), Reason: ejections[why].reason})
}
