package http3

import (
	"hash/maphash"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/bounded"
	"github.com/sluice/sluice/route"
)

const (
	// maxRemembered bounds the advertisements that are kept, and the rests.
	maxRemembered = 1024
	// minGap is the least time between two dials of one path, and between two readings of one advertisement.
	minGap     = time.Second
	maxBackoff = time.Hour
	// provenAfter is how long a connection must last for its path's earlier failures to be forgotten.
	provenAfter = time.Minute
)

// A protocol is one transport's HTTP/3. It decides when and where to dial.
type protocol struct {
	dialer  *route.Dialer
	backoff time.Duration
	known   map[route.Address]bool
	seed    maphash.Seed

	advertised *bounded.Map[route.Address, advertisement]
	rests      *bounded.Map[path, rest]

	mu    sync.Mutex
	conns map[route.Address][]*conn // until they close
}

// An advertisement is an origin's latest Alt-Svc.
type advertisement struct {
	services []service
	digest   uint64 // of its fields
	seen     time.Time
	age      time.Duration // of its response, when it was seen
}

// A path is what fails as one: an origin or, with Balance, one of its IPs.
type path struct {
	origin route.Address
	via    route.Hop
}

// A rest is a time for which a path is not dialled.
type rest struct {
	until    time.Time
	failures int // in a row
}

func newProtocol(dialer *route.Dialer, known []*url.URL, backoff time.Duration) *protocol {
	p := &protocol{
		dialer: dialer, backoff: backoff, known: map[route.Address]bool{}, seed: maphash.MakeSeed(),
		advertised: bounded.New[route.Address, advertisement](maxRemembered),
		rests:      bounded.New[path, rest](maxRemembered),
		conns:      map[route.Address][]*conn{},
	}
	for _, u := range known {
		target, _ := dialer.Target(u, nil, false) // only a proxy can be wrong
		p.known[target.Address] = true
	}
	return p
}

// Observe takes note of a response's Alt-Svc.
func (p *protocol) Observe(origin route.Address, resp *http.Response) bool {
	fields := resp.Header["Alt-Svc"]
	verified := resp.TLS != nil && len(resp.TLS.VerifiedChains) > 0
	if len(fields) == 0 || !verified || resp.StatusCode == http.StatusMisdirectedRequest {
		return false
	}
	next := advertisement{seen: time.Now()}
	next.age, _ = parseSeconds(resp.Header.Get("Age"))
	for _, field := range fields {
		next.digest = next.digest*31 + maphash.String(p.seed, field)
	}
	last, _ := p.advertised.Get(origin)
	if last.digest == next.digest && last.age == next.age && next.seen.Sub(last.seen) < minGap {
		return false
	}
	var ok bool
	next.services, ok = parseAltSvc(fields)
	if !ok {
		return false
	}
	// The address is part of a URL, which may be long and secret.
	origin.Host = strings.Clone(origin.Host)
	origin.Port = strings.Clone(origin.Port)
	p.advertised.Put(origin, next)
	p.retireWithdrawn(origin)
	return len(next.services) > 0
}

// retireWithdrawn retires the connections to endpoints that origin no longer
// lists. One whose advertisement has merely expired may stay (RFC 7838, section 2.2).
func (p *protocol) retireWithdrawn(origin route.Address) {
	latest, ok := p.advertised.Get(origin)
	if !ok || p.known[origin] {
		return
	}
	p.mu.Lock()
	conns := slices.Clone(p.conns[origin])
	p.mu.Unlock()
	for _, c := range conns {
		if !slices.ContainsFunc(latest.services, func(s service) bool { return s.endpoint == c.endpoint }) {
			c.retire(codec.ByServer, errWithdrawn)
		}
	}
}

// endpoints returns where origin can be dialled now, best first.
func (p *protocol) endpoints(origin route.Address) (endpoints []endpoint) {
	latest, _ := p.advertised.Get(origin)
	for _, s := range latest.services {
		if latest.age+time.Since(latest.seen) < s.maxAge {
			endpoints = append(endpoints, s.endpoint)
		}
	}
	if len(endpoints) == 0 && p.known[origin] {
		return []endpoint{{port: origin.Port}}
	}
	return endpoints
}

// Due reports whether origin speaks HTTP/3 and is not being left alone.
func (p *protocol) Due(origin route.Address, via route.Hop) bool {
	r, resting := p.rests.Get(path{origin, via})
	if resting && time.Now().Before(r.until) {
		return false
	}
	return len(p.endpoints(origin)) > 0
}

// noteDial spaces dials out, however their connections end. It returns the path's failures in a row.
func (p *protocol) noteDial(to path) int {
	r, _ := p.rests.Get(to)
	r.until = time.Now().Add(min(minGap, p.backoff))
	p.rests.Put(to, r)
	return r.failures
}

// noteFailure leaves a path alone for a growing time. lasted is the age of the connection, if there was one.
func (p *protocol) noteFailure(to path, lasted time.Duration) {
	r, _ := p.rests.Get(to)
	if lasted >= provenAfter {
		r.failures = 0
	}
	pause := p.backoff
	for i := 0; i < r.failures && pause < maxBackoff; i++ {
		pause = min(2*pause, maxBackoff)
	}
	p.rests.Put(to, rest{until: time.Now().Add(pause), failures: r.failures + 1})
}

func (p *protocol) add(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns[c.path.origin] = append(p.conns[c.path.origin], c)
}

func (p *protocol) remove(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	origin := c.path.origin
	p.conns[origin] = slices.DeleteFunc(p.conns[origin], func(other *conn) bool { return other == c })
	if len(p.conns[origin]) == 0 {
		delete(p.conns, origin)
	}
}
