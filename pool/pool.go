// Package pool holds connections and matches them with the requests that wait
// for one. It never sees a request, only where it is going.
//
// One mutex guards everything. Each event changes the state and then runs
// dispatch for the host concerned; closing and hooks wait until the unlock.
//
// It is part of sluice's implementation and may change in any release.
package pool

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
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
	MaxQueued       int
	MaxIdle         int
	MaxIdlePerHost  int
	IdleTimeout     time.Duration
	MaxLifetime     time.Duration
	KeepNoIdle      bool // a connection that nobody waits for closes
	SingleUse       bool // a connection closes after one request
	StrictStreams   bool // wait at an HTTP/2 connection's stream limit rather than dial

	// Dial sets c.Link and c.Codec. The codec may call c's methods at once.
	Dial func(ctx context.Context, t route.Target, c *Conn) error
	// Lookup, if set, turns balancing on. Its first healthy IPs have had no recent setback.
	Lookup   func(ctx context.Context, t route.Target) (ips []netip.Addr, healthy int, err error)
	Coalesce bool
	Dialer   *route.Dialer
	OnEvent  func(Event) // may be nil
}

// A Pool is safe for concurrent use.
type Pool struct {
	config    Config
	coalescer *coalescer

	mu          sync.Mutex
	hosts       map[route.Address]*host
	idle        list.List[Conn] // of all hosts, longest idle first
	doomed      []*Conn         // to close at the unlock
	forgotten   Counts          // the counters of hosts that are gone
	turn        uint64          // orders the lanes' turns
	starts      uint            // rotates the first turn of new lanes
	closingIdle bool            // CloseIdle was called, and no request has come since
	closed      bool

	sweeper   *time.Timer
	sweepAt   time.Time // zero if the sweeper is not set
	lastProbe time.Time
}

// New returns an empty pool.
func New(config Config) *Pool {
	p := &Pool{config: config, hosts: map[route.Address]*host{}}
	if config.Coalesce {
		p.coalescer = newCoalescer(p)
		p.config.OnEvent = p.coalescer.observing(config.OnEvent)
	}
	return p
}

// A Waiter is a request's place in the queue. Once Ready is closed, it has a
// Grant or an Err.
type Waiter struct {
	Ready chan struct{}
	Grant Grant
	Err   error

	ctx    context.Context // lends its values to a dial
	host   *host
	since  time.Time
	dial   *dial // the one started for it, if any
	done   bool
	inHost list.Node[Waiter]
}

func refused(err error) *Waiter {
	w := &Waiter{Ready: make(chan struct{}), Err: err, done: true}
	close(w.Ready)
	return w
}

// enter returns a grant or, if its Conn is nil, a waiter.
func (p *Pool) enter(ctx context.Context, t *route.Target, now time.Time) (Grant, *Waiter) {
	p.mu.Lock()
	defer p.unlock()
	if p.closed {
		return Grant{}, refused(ErrClosed)
	}
	p.closingIdle = false
	h := p.host(t)
	if p.config.Lookup != nil {
		p.refresh(ctx, h, now)
	}
	if h.waiting() == 0 && len(h.lanes) > 0 {
		if c := p.freeConn(h.nextLane(), now); c != nil {
			return p.grant(c, now), nil
		}
	}
	// With no limit to queue at, what is left to bound is the wait for dials.
	if c := &p.config; c.MaxQueued > 0 && c.MaxConnsPerHost <= 0 && !c.StrictStreams && h.waiting() >= c.MaxQueued {
		return Grant{}, refused(ErrQueueFull)
	}
	w := &Waiter{Ready: make(chan struct{}), ctx: ctx, host: h, since: now}
	h.queued.PushBack(&w.inHost, w)
	p.dispatch(h, now)
	return Grant{}, w
}

// Cancel gives up w's place, and its grant if it has one by now.
func (p *Pool) Cancel(w *Waiter) {
	now := time.Now()
	p.mu.Lock()
	defer p.unlock()
	switch c := w.Grant.Conn; {
	case !w.done:
		p.resolve(w, Grant{}, context.Canceled, now)
		w.host.cancelOrphans(maxOrphans)
		p.dispatch(w.host, now)
	case c != nil:
		w.Grant = Grant{}
		p.release(c, now)
	}
}

// Join returns a grant on an HTTP/2 connection, if it has room.
func (p *Pool) Join(c *Conn, now time.Time) (Grant, bool) {
	p.mu.Lock()
	defer p.unlock()
	if c.state != open || c.host.waiting() > 0 || !c.hasRoom() || c.expired(now) != "" {
		return Grant{}, false
	}
	p.closingIdle = false
	return p.grant(c, now), true
}

// Knows reports whether the pool has a connection, dial or waiter for addr.
func (p *Pool) Knows(addr route.Address) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.hosts[addr] != nil
}

// CloseIdle closes idle connections, now and until the next request, and
// cancels the dials that nobody waits for. The channel closes when they have closed.
func (p *Pool) CloseIdle() <-chan struct{} {
	p.closeIdle()
	return alreadyClosed()
}

func alreadyClosed() <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}

func (p *Pool) closeIdle() {
	now := time.Now()
	p.mu.Lock()
	defer p.unlock()
	p.closingIdle = true
	for c := range p.idle.All {
		p.retire(c, codec.ByClient)
	}
	for _, h := range p.hosts {
		h.cancelOrphans(0)
		for d := range h.dials.All {
			if d.probe {
				h.cancelDial(d)
			}
		}
		p.dispatch(h, now)
	}
}

// Close fails all waiters and closes every connection, in use or not.
// The channel closes when they have closed.
func (p *Pool) Close() <-chan struct{} {
	p.close()
	return alreadyClosed()
}

func (p *Pool) close() {
	now := time.Now()
	p.mu.Lock()
	defer p.unlock()
	p.closed = true
	for _, h := range p.hosts {
		p.failWaiters(h, ErrClosed, now)
		for d := range h.dials.All {
			h.cancelDial(d)
		}
		if h.cancelLookup != nil {
			h.cancelLookup()
		}
		for c := range h.conns.All {
			p.retire(c, codec.ByClient)
			p.doom(c)
		}
		p.dispatch(h, now)
	}
}

// host returns t's host, which it adds if need be.
func (p *Pool) host(t *route.Target) *host {
	h := p.hosts[t.Address]
	if h == nil {
		h = &host{target: *t, forecast: t.Forecast}
		// These are parts of a URL, which may be long and secret.
		h.target.Host, h.target.Port = strings.Clone(t.Host), strings.Clone(t.Port)
		h.target.IPs = nil
		if h.resolved = t.IPs; p.config.Lookup == nil {
			h.lanes = []*lane{{}}
		}
		p.hosts[h.target.Address] = h
	}
	return h
}

// unlock unlocks the pool and closes the doomed connections. Each keeps its
// place under MaxConnsPerHost until it has closed.
func (p *Pool) unlock() {
	for len(p.doomed) > 0 {
		doomed := p.doomed
		p.doomed = nil
		p.mu.Unlock()
		for _, c := range doomed {
			if c.reason != codec.Upgraded {
				c.Codec.Close()
			}
			p.emit(Event{Kind: Closed, Address: c.host.target.Address, Conn: c, Duration: time.Since(c.opened), Reason: c.reason})
		}
		now := time.Now()
		p.mu.Lock()
		for _, c := range doomed {
			c.freeSlot()
			p.dispatch(c.host, now)
		}
	}
	p.mu.Unlock()
}

func (p *Pool) emit(e Event) {
	if p.config.OnEvent != nil {
		p.config.OnEvent(e)
	}
}
