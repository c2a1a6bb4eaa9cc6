package pool

import (
	"errors"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// Evidence is what an exchange showed of its connection and route.
type Evidence uint8

const (
	NoEvidence  Evidence = iota // nothing: it was refused, never tried, or failed for reasons of its own
	Answered                    // a response came
	Misdirected                 // the response was a 421 on a borrowed connection
	Silent                      // it was sent, and its caller gave up before any response
	Lost                        // the connection failed before any response
)

// A Head is what Balance needs to know of a response. It is zero if none came.
type Head struct {
	Status int
	After  time.Duration // since the grant
}

// Head describes a response that has just come. Without Balance it reads no clock.
func (g *Grant) Head(status int) Head {
	if g.Conn.host.balancer == nil {
		return Head{}
	}
	return Head{status, time.Since(g.Conn.host.epoch) - g.at}
}

// An Ending is what the end of an exchange says of its server.
type Ending uint8

const (
	Blameless Ending = iota // it was completed, or stopped for reasons of the client's
	BrokenOff               // the server refused, reset or cut it, or its response stalled
	TimedOut                // its caller's timeout passed before any response
	GivenUp                 // its caller stopped waiting for a response for some other reason
)

// A history is what a host's recent exchanges have shown.
type history struct {
	answers uint32
	// suspect is not zero after a connection that had been idle gave no answer.
	// Those with an idle ticket up to it were idle at the time.
	suspect uint64
	// unusedCloses counts connections that their server ended before it took a
	// request, since the last answer.
	unusedCloses int
	restUntil    instant // a short while after the last of them
}

// weigh draws conclusions from an exchange that has ended.
func (h *host) weigh(g *Grant, evidence Evidence, now instant) {
	if evidence == NoEvidence {
		return
	}
	g.Conn.tried = true
	switch {
	case evidence == Answered || evidence == Misdirected:
		h.history.answers++
		h.history.unusedCloses = 0
		if g.WasIdle && g.idleTicket <= h.history.suspect {
			h.history.suspect = 0
		}
	case g.Conn.alternative:
		// Its silence says nothing of the route, or of the other connections.
	case g.WasIdle:
		h.suspectIdle(g, now)
	case evidence == Lost && !g.Reused:
		g.Conn.blame(route.Failed)
	}
}

var errSuspect = errors.New("sluice: other connections that had been idle as long gave no answer")

// suspectIdle follows an exchange that got no answer on a connection that had
// been idle. A NAT or a restart kills idle connections together and in silence,
// so the second such exchange in a row closes the rest.
func (h *host) suspectIdle(g *Grant, now instant) {
	switch {
	case g.IdleFor < patience && g.answers != h.history.answers:
		// It had hardly been idle and others were answered meanwhile: a slow request in a busy pool.
	case g.idleTicket > h.history.suspect:
		h.history.suspect = h.pool.idle.entered.Load()
	default:
		for h.idle.Len() > 0 && h.idle.Front().idleTicket <= h.history.suspect {
			h.idle.Front().retireFor(codec.Broken, errSuspect, now)
		}
	}
}

// maxUnusedCloses is how many connections in a row a server may end unused before dials are spaced out.
const maxUnusedCloses = 2

// weighClose draws conclusions from the close of a multiplexed connection.
func (h *host) weighClose(c *Conn) {
	if c.tried || c.reason != codec.ByServer && c.reason != codec.Broken {
		return
	}
	if c.announced == unannounced {
		c.lane.pauses = 0 // so that the next connection carries a request, which can report the fault
	}
	h.history.unusedCloses++
	h.history.restUntil = time.Since(h.epoch) + route.AttemptDelay
	if h.history.unusedCloses > maxUnusedCloses {
		c.blame(route.Failed)
	}
}

// resting reports whether dials must wait because connections keep dying unused.
func (h *host) resting(now instant) bool {
	return h.history.unusedCloses > maxUnusedCloses && now < h.history.restUntil
}

// blame records a setback of c's route.
func (c *Conn) blame(setback route.Setback) {
	c.host.config.Health.Note(c.reached.Route, setback)
	c.lane.checkHealth()
}
