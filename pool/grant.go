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
	Reused  bool // the connection has had a grant before
	WasIdle bool
	IdleFor time.Duration
	// Borrowed is set if the connection was dialled for another host.
	Borrowed bool
	// HasAlternative is set if the host has another route that is worth trying.
	HasAlternative bool

	asked *route.Address // set if Borrowed
}

// Evidence is what an exchange showed of its connection and route.
type Evidence uint8

const (
	NoEvidence  Evidence = iota // nothing: it was refused, never tried, or failed for reasons of its own
	Answered                    // a response came
	Misdirected                 // the response was a 421 on a borrowed connection
	Silent                      // it was sent, and its caller gave up before any response
	Lost                        // the connection failed before any response
)

// A Result is what a grant's holder tells the pool.
type Result struct {
	codec.Outcome
	Evidence Evidence
}

// Acquire returns a grant on a connection to t, and waits for one until ctx
// ends. A dial that it starts sees ctx's values, but not its end.
func (p *Pool) Acquire(ctx context.Context, t *route.Target, now time.Time) (Grant, error) {
	if p.coalescer != nil {
		if grant, err := p.coalescer.join(ctx, t, now); grant.Conn != nil || err != nil {
			grant.Borrowed, grant.asked = true, new(t.Address)
			return grant, err
		}
	}
	grant, waiter := p.enter(ctx, t, now)
	if waiter == nil {
		return grant, nil
	}
	select {
	case <-waiter.Ready:
		return waiter.Grant, waiter.Err
	case <-ctx.Done():
		p.Cancel(waiter)
		return Grant{}, context.Cause(ctx)
	}
}

// Release ends a grant. It returns the reason if the connection takes no more streams.
func (p *Pool) Release(g Grant, result Result) codec.CloseReason {
	c := g.Conn
	if result.Evidence == Misdirected {
		p.coalescer.exclude(*g.asked)
	}
	blamed := result.Evidence == Lost && !g.Reused && !g.WasIdle && g.HasAlternative
	if blamed {
		p.config.Dialer.Blame(c.Link)
	}
	now := time.Now()
	p.mu.Lock()
	defer p.unlock()
	if blamed {
		c.lane.down = true
	}
	if result.IdleLimit != 0 {
		c.idleLimit = result.IdleLimit
	}
	if result.Retire != "" && c.state != closed {
		p.retire(c, result.Retire)
		c.host.replan()
	}
	p.release(c, now)
	return c.reason
}
