package pool

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"weak"

	"github.com/sluice/sluice/internal/bounded"
	"github.com/sluice/sluice/route"
)

const (
	// maxBorrowers bounds the hosts whose lender is remembered, since a wildcard
	// certificate covers any number. Further ones are looked up each time.
	maxBorrowers = 4096
	maxExcluded  = 1024
	// maxLenders bounds the connections to one IP that a request considers.
	maxLenders = 64
)

// A coalescer lends multiplexed connections to other hosts (RFC 9113, section 9.1.1).
// A nil one lends none.
type coalescer struct {
	lenders  *bounded.Map[route.Address, weak.Pointer[Conn]] // by borrower
	excluded *bounded.Map[route.Address, struct{}]           // after a 421

	mu   sync.Mutex
	byIP map[netip.AddrPort][]*Conn
}

func newCoalescer() *coalescer {
	return &coalescer{
		lenders:  bounded.New[route.Address, weak.Pointer[Conn]](maxBorrowers),
		excluded: bounded.New[route.Address, struct{}](maxExcluded),
		byIP:     map[netip.AddrPort][]*Conn{},
	}
}

// add offers a new multiplexed connection to other hosts.
func (co *coalescer) add(c *Conn) {
	ip, state := c.reached.IP, c.Codec.Info().TLS
	if co == nil || !ip.IsValid() || !c.Address().IsDirectTLS() || len(state.VerifiedChains) == 0 {
		return
	}
	co.mu.Lock()
	defer co.mu.Unlock()
	if len(co.byIP[ip]) < maxLenders {
		co.byIP[ip] = append(co.byIP[ip], c)
	}
}

func (co *coalescer) remove(c *Conn) {
	if co == nil {
		return
	}
	co.mu.Lock()
	defer co.mu.Unlock()
	ip := c.reached.IP
	co.byIP[ip] = slices.DeleteFunc(co.byIP[ip], func(other *Conn) bool { return other == c })
	if len(co.byIP[ip]) == 0 {
		delete(co.byIP, ip)
	}
}

// exclude keeps a host that was misdirected on connections of its own.
func (co *coalescer) exclude(addr route.Address) { co.excluded.Put(detached(addr), struct{}{}) }

func (co *coalescer) empty() bool {
	co.mu.Lock()
	defer co.mu.Unlock()
	return len(co.byIP) == 0
}

func (co *coalescer) connsTo(routes []route.Route) (conns []*Conn) {
	co.mu.Lock()
	defer co.mu.Unlock()
	for _, r := range routes {
		conns = append(conns, co.byIP[r.IP]...)
	}
	return conns
}

// borrow returns a grant on another host's connection, if one will do.
// Otherwise it returns t's routes, if it has looked them up.
func (p *Pool) borrow(ctx context.Context, t *route.Target) (Grant, []route.Route, error) {
	co := p.coalescer
	if _, excluded := co.excluded.Get(t.Address); excluded || !t.IsDirectTLS() {
		return Grant{}, nil, nil
	}
	remembered, _ := co.lenders.Get(t.Address)
	if lender := remembered.Value(); lender != nil {
		if g, ok := lender.lend(t.Address); ok {
			return g, nil, nil
		}
	}
	if co.empty() {
		return Grant{}, nil, nil
	}
	routes, err := p.lookUp(ctx, new(*t)) // a copy, or every request's target would go on the heap
	if err != nil || p.config.Balance && len(routes) > 1 {
		return Grant{}, routes, err
	}
	for _, c := range co.connsTo(routes) {
		if c.Codec.Info().TLS.VerifiedChains[0][0].VerifyHostname(t.Host) != nil {
			continue
		}
		if g, ok := c.lend(t.Address); ok {
			co.lenders.Put(detached(t.Address), weak.Make(c))
			return g, nil, nil
		}
	}
	return Grant{}, routes, nil
}

// lend returns a grant for another host, if c has room that its own host does not need.
func (c *Conn) lend(borrower route.Address) (Grant, bool) {
	h := c.host
	now := h.lock()
	defer h.unlock(now)
	if !c.hasRoom() || h.waiting() > 0 || c.retireIfExpired(now) {
		return Grant{}, false
	}
	h.pool.noteRequest()
	g := Grant{Borrowed: true, asked: new(borrower)}
	c.grant(&g, now)
	return g, true
}
