// Package pool holds connections and matches them with the requests that wait
// for one. It never sees a request, only where it is going, and knows no more
// of a protocol than [codec.Info] says.
//
// # Words
//
// A host is the pool's state for one [route.Address]. A grant is the right to
// one stream on a connection, and a waiter is a request that has none yet.
//
// A lane is a host's connections over one route. Without Balance a host has a
// single lane, whose dials may take any route.
//
// A promise is a number of streams that a lane expects to have soon: from a dial,
// or from a connection that is about to learn its stream limit or be released.
// Waiters reserve promised streams instead of dialling. Every promise expires.
//
// An orphan is a dial that nobody waits for. A probe is a dial that tests a
// route with a setback. A slot is a place under MaxConnsPerHost.
//
// An alternative is a connection in a further protocol, made by a side dial.
//
// Under Balance, each IP's conduct is compared with that of its peers, the host's
// other IPs. One that does much worse is ejected, and returns by passing a trial.
//
// # Locks
//
// Each host has a lock for its lanes, connections, dials and waiters. An event
// changes them and calls host.unlock, which first serves whoever can now be
// served. The few locks that hosts share come after a host's, and a request
// that reuses a connection takes none of them. Dials, closes and hooks run on
// goroutines of their own, with no lock held.
//
// It is part of sluice's implementation and may change in any release.
package pool

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/bounded"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// Errors of Acquire.
var (
	ErrClosed    = errors.New("sluice: transport is closed")
	ErrQueueFull = errors.New("sluice: too many requests are waiting for a connection to this host")
)

// Config holds a pool's limits, in which zero means none, and its ways to the network.
type Config struct {
	MaxConnsPerHost int
	MaxRequests     int // in flight to one host
	MaxQueued       int
	MaxIdle         int
	MaxIdlePerHost  int
	IdleTimeout     time.Duration
	MaxLifetime     time.Duration
	KeepNoIdle      bool // a connection that nobody waits for closes
	SingleUse       bool // a connection closes after one request
	StrictStreams   bool // wait at a multiplexed connection's stream limit rather than dial
	Balance         bool // give each route a lane
	Coalesce        bool // lend multiplexed connections to other hosts

	// Dial connects to t. The connection may call owner before Dial returns.
	Dial func(ctx context.Context, t *route.Target, owner codec.Owner) (codec.Conn, route.Reached, error)
	// Lookup returns t's routes, for Balance and Coalesce.
	Lookup  func(ctx context.Context, t *route.Target) ([]route.Route, error)
	Health  *route.Health
	OnEvent func(Event) // may be nil

	Alternative Alternative // may be nil
}

// A Pool is safe for concurrent use.
type Pool struct {
	config    Config
	coalescer *coalescer                         // nil unless config.Coalesce
	conducts  *bounded.Map[conductKey, *conduct] // nil unless config.Balance
	hosts     sync.Map                           // of route.Address to *host

	closed      atomic.Bool
	closingIdle atomic.Bool   // CloseIdle was called, and no request has come since
	firstTurns  atomic.Uint64 // rotates the lane that a new host starts with

	forgotten forgotten
	closer    closer
	idle      idleOrder
}

// New returns an empty pool.
func New(config Config) *Pool {
	p := &Pool{config: config}
	p.idle.hosts = list.NewHeap(func(a, b *host) bool { return a.idleRank < b.idleRank })
	p.forgotten.failing = bounded.New[string, *failingHost](maxFailingHosts)
	if config.Balance {
		p.conducts = bounded.New[conductKey, *conduct](maxConducts)
	}
	if config.Coalesce {
		p.coalescer = newCoalescer()
	}
	return p
}

// CloseIdle closes idle connections, now and until the next request, and
// cancels the dials that nobody waits for. It returns at once, and the channel
// closes when the connections have.
func (p *Pool) CloseIdle() <-chan struct{} {
	p.closingIdle.Store(true)
	p.eachHost(func(h *host, now instant) {
		for c := range h.conns.All {
			if c.isIdle() || c.streams == 0 && h.waiting() == 0 {
				c.retire(codec.ByClient, now)
			}
		}
		h.cancelOrphans(0)
		for d := range h.dials.All {
			if d.state == probing {
				d.cancel()
			}
		}
	})
	return p.closer.done()
}

// RetireAll gives no connection a new stream, and starts the running dials again.
func (p *Pool) RetireAll() {
	p.eachHost(func(h *host, now instant) {
		for d := range h.dials.All {
			d.cancel()
		}
		for c := range h.conns.All {
			c.retire(codec.Retired, now)
		}
	})
}

// Close fails all waiters and closes every connection, in use or not. It
// returns at once, and the channel closes when the connections have.
func (p *Pool) Close() <-chan struct{} {
	p.closed.Store(true)
	p.eachHost(func(h *host, now instant) {
		for h.waiting() > 0 {
			h.resolve(h.firstWaiter(), ErrClosed, now)
		}
		for d := range h.dials.All {
			d.cancel()
		}
		for c := range h.conns.All {
			c.retire(codec.ByClient, now)
			c.close()
		}
		h.stopBackground()
	})
	return p.closer.done()
}

// find returns addr's host, or nil. It takes no lock.
func (p *Pool) find(addr route.Address) *host {
	found, _ := p.hosts.Load(addr)
	h, _ := found.(*host)
	return h
}

// lockHost returns t's host, locked. It adds one if need be.
func (p *Pool) lockHost(t *route.Target, now time.Time) *host {
	for {
		h := p.find(t.Address)
		if h == nil {
			h = newHost(p, t, now)
			stored, _ := p.hosts.LoadOrStore(h.target.Address, h)
			h = stored.(*host)
		}
		h.mu.Lock()
		if h.forgottenAs == 0 {
			return h
		}
		h.mu.Unlock()
	}
}

// eachHost runs change for one host at a time, under its lock.
func (p *Pool) eachHost(change func(*host, instant)) {
	for _, stored := range p.hosts.Range {
		h := stored.(*host)
		now := h.lock()
		change(h, now)
		h.unlock(now)
	}
}

// noteRequest ends the effect of CloseIdle. It reads first, so that requests do not share a write.
func (p *Pool) noteRequest() {
	if p.closingIdle.Load() {
		p.closingIdle.Store(false)
	}
}
