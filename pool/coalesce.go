package pool

import (
	"context"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/sluice/sluice/route"
)

const (
	maxExcluded = 1024
	// maxGuests bounds the hosts remembered for one connection, since a
	// wildcard certificate covers any number. Further ones are looked up each time.
	maxGuests = 1024
)

// A coalescer lends HTTP/2 connections to other hosts (RFC 9113, section 9.1.1).
type coalescer struct {
	pool *Pool

	mu       sync.Mutex
	byRoute  map[netip.AddrPort][]*Conn
	lenders  map[route.Address]*Conn
	guests   map[*Conn][]route.Address // of each connection in byRoute
	excluded map[route.Address]bool    // after a 421
}

func newCoalescer(p *Pool) *coalescer {
	return &coalescer{
		pool:    p,
		byRoute: map[netip.AddrPort][]*Conn{}, lenders: map[route.Address]*Conn{},
		guests: map[*Conn][]route.Address{}, excluded: map[route.Address]bool{},
	}
}

func coalescible(addr route.Address) bool { return addr.TLS && addr.Proxy == "" && !addr.HTTP1Only }

// observing returns a pool hook that keeps the index and then calls next, if any.
func (co *coalescer) observing(next func(Event)) func(Event) {
	return func(e Event) {
		if c := e.Conn; c != nil && c.Link.HTTP2 && c.Link.Route.IsValid() && coalescible(e.Address) && len(c.Link.TLS.VerifiedChains) > 0 {
			co.index(c, e.Kind == Opened)
		}
		if next != nil {
			next(e)
		}
	}
}

func (co *coalescer) index(c *Conn, opened bool) {
	co.mu.Lock()
	defer co.mu.Unlock()
	at := c.Link.Route
	if opened {
		co.byRoute[at], co.guests[c] = append(co.byRoute[at], c), nil
		return
	}
	if co.byRoute[at] = slices.DeleteFunc(co.byRoute[at], func(other *Conn) bool { return other == c }); len(co.byRoute[at]) == 0 {
		delete(co.byRoute, at)
	}
	for _, guest := range co.guests[c] {
		if co.lenders[guest] == c {
			delete(co.lenders, guest)
		}
	}
	delete(co.guests, c)
}

// exclude keeps a host that was misdirected on connections of its own.
func (co *coalescer) exclude(addr route.Address) {
	co.mu.Lock()
	defer co.mu.Unlock()
	for other := range co.excluded {
		if len(co.excluded) < maxExcluded {
			break
		}
		delete(co.excluded, other)
	}
	co.excluded[addr] = true
}

// join returns a grant on another host's connection, if one will do. It leaves
// the result of any look-up in t.
func (co *coalescer) join(ctx context.Context, t *route.Target, now time.Time) (grant Grant, err error) {
	p, config := co.pool, &co.pool.config
	if !coalescible(t.Address) || !config.Dialer.Resolves(t) {
		return grant, nil
	}
	co.mu.Lock()
	lender, hopeless := co.lenders[t.Address], co.excluded[t.Address] || len(co.byRoute) == 0
	co.mu.Unlock()
	if hopeless {
		return grant, nil
	}
	if lender != nil {
		if grant, ok := p.Join(lender, now); ok {
			return grant, nil
		}
	}
	if p.Knows(t.Address) {
		return grant, nil
	}
	if t.IPs, _, err = config.Dialer.Lookup(ctx, *t); err != nil || config.Lookup != nil && len(t.IPs) > 1 {
		return grant, err
	}
	for _, conn := range co.candidates(t) {
		if conn.Link.TLS.VerifiedChains[0][0].VerifyHostname(t.Host) != nil {
			continue
		}
		if grant, ok := p.Join(conn, time.Now()); ok {
			co.remember(t.Address, conn)
			return grant, nil
		}
	}
	return grant, nil
}

func (co *coalescer) candidates(t *route.Target) (conns []*Conn) {
	port, _ := strconv.ParseUint(t.Port, 10, 16) // the look-up has checked it
	co.mu.Lock()
	defer co.mu.Unlock()
	for _, ip := range t.IPs {
		conns = append(conns, co.byRoute[netip.AddrPortFrom(ip, uint16(port))]...)
	}
	return conns
}

func (co *coalescer) remember(guest route.Address, c *Conn) {
	co.mu.Lock()
	defer co.mu.Unlock()
	if guests, open := co.guests[c]; open && len(guests) < maxGuests && co.lenders[guest] != c {
		co.guests[c], co.lenders[guest] = append(guests, guest), c
	}
}
