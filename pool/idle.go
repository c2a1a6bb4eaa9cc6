package pool

import (
	"time"

	"github.com/sluice/sluice/codec"
)

const (
	// probeInterval is how often idle connections are checked for a closed peer.
	probeInterval = 2 * time.Second
	// sweepGapPerConn spaces sweeps out, so that they take a small part of the
	// time however many connections expire one after another.
	sweepGapPerConn = 10 * time.Microsecond
)

func (p *Pool) enterIdle(c *Conn, now time.Time) {
	c.idleSince = now
	c.host.idle++
	c.lane.idle.PushBack(&c.idleInLane, c)
	p.idle.PushBack(&c.idleInPool, c)
	p.sweepBy(now, c.nextCheck(now))
}

func (p *Pool) leaveIdle(c *Conn) {
	c.host.idle--
	c.lane.idle.Remove(&c.idleInLane)
	p.idle.Remove(&c.idleInPool)
}

// enforceIdleLimits evicts what c, by going idle, has made too many.
func (p *Pool) enforceIdleLimits(c *Conn) {
	config, h := &p.config, c.host
	switch {
	case p.closingIdle:
		p.retire(c, codec.ByClient)
	case config.KeepNoIdle:
		p.retire(c, codec.IdleLimit)
	case config.MaxIdlePerHost > 0 && h.idle > config.MaxIdlePerHost:
		longest := c
		for _, l := range h.lanes {
			if other := l.idle.Front(); other != nil && other.idleSince.Before(longest.idleSince) {
				longest = other
			}
		}
		p.retire(longest, codec.IdleLimit)
	case config.MaxIdle > 0 && p.idle.Len() > config.MaxIdle:
		p.retire(p.idle.Front(), codec.IdleLimit)
	}
}

// DropIdle closes the idle connections that are like c, which was found dead.
func (p *Pool) DropIdle(c *Conn) {
	p.mu.Lock()
	defer p.unlock()
	for other := range c.lane.idle.All {
		p.retire(other, codec.Broken)
	}
}

// nextCheck returns how soon an idle connection needs the sweeper; zero if never.
func (c *Conn) nextCheck(now time.Time) (wait time.Duration) {
	if !c.Codec.Info().Multiplexed {
		wait = probeInterval // an HTTP/2 connection has a reader to notice its end
	}
	if timeout := c.idleTimeout(); timeout > 0 {
		wait = sooner(wait, timeout-now.Sub(c.idleSince))
	}
	if !c.retireAt.IsZero() {
		wait = sooner(wait, c.retireAt.Sub(now))
	}
	return wait
}

// sooner returns the shorter of a wait, in which zero means for ever, and a time left.
func sooner(wait, left time.Duration) time.Duration {
	if left = max(left, 1); wait == 0 {
		return left
	}
	return min(wait, left)
}

// sweepBy makes sure of a sweep within wait, unless that is zero.
func (p *Pool) sweepBy(now time.Time, wait time.Duration) {
	if wait == 0 || !p.sweepAt.IsZero() && p.sweepAt.Sub(now) <= wait {
		return
	}
	if p.sweepAt = now.Add(wait); p.sweeper == nil {
		p.sweeper = time.AfterFunc(wait, p.sweep)
	} else {
		p.sweeper.Reset(wait)
	}
}

func (p *Pool) stopSweeper() {
	if p.sweeper != nil {
		p.sweeper.Stop()
	}
	p.sweepAt = time.Time{}
}

// sweep closes the idle connections that have expired or died.
func (p *Pool) sweep() {
	now := time.Now()
	p.mu.Lock()
	p.sweepAt = time.Time{}
	var toProbe []*Conn
	probing := now.Sub(p.lastProbe) >= probeInterval/2
	if probing {
		p.lastProbe = now
	}
	var wait time.Duration
	for c := range p.idle.All {
		if why := c.expired(now); why != "" {
			p.retire(c, why)
			continue
		}
		if next := c.nextCheck(now); next != 0 {
			wait = sooner(wait, next)
		}
		if probing && !c.Codec.Info().Multiplexed {
			toProbe = append(toProbe, c)
		}
	}
	if wait != 0 {
		p.sweepBy(now, max(wait, time.Duration(p.idle.Len()-1)*sweepGapPerConn))
	}
	p.unlock()

	for _, c := range toProbe {
		if !c.Codec.Alive() {
			c.Retire(codec.ByServer)
		}
	}
}
