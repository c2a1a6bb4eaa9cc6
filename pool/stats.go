package pool

import (
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/bounded"
	"github.com/sluice/sluice/route"
)

// Counts describes the connections to one host, or to all.
type Counts struct {
	HTTP1 ConnCounts `json:"http1"` // open HTTP/1 connections
	HTTP2 ConnCounts `json:"http2"` // open HTTP/2 connections
	// Other has the open connections of any further protocol, by its name in Response.Proto.
	Other map[string]ConnCounts `json:"other,omitempty"`

	Dialing int `json:"dialing"` // dials in progress
	Streams int `json:"streams"` // requests that hold a connection
	Waiting int `json:"waiting"` // requests that wait for one

	Waits        uint64                       `json:"waits"`         // finished waits, for a dial or in the queue
	WaitTime     time.Duration                `json:"wait_time_ns"`  // their total length
	Dials        uint64                       `json:"dials"`         // dials started
	DialFailures uint64                       `json:"dial_failures"` // dials that failed on every route
	Reuses       uint64                       `json:"reuses"`        // attempts that were not a connection's first
	Retries      uint64                       `json:"retries"`       // attempts that were not a request's first
	Leaks        uint64                       `json:"leaks"`         // response bodies that were never closed
	Closes       map[codec.CloseReason]uint64 `json:"closes"`        // closed connections
	// Failures counts failed requests by phase, leaving out those that their caller cancelled.
	Failures map[codec.Phase]uint64 `json:"failures,omitempty"`

	Ejections uint64 `json:"ejections,omitempty"` // times that Balance took an IP out of service
	// IPs describes one host's IPs under Balance, by "ip:port".
	IPs map[string]IPCounts `json:"ips,omitempty"`
}

// ConnCounts counts open connections by state.
type ConnCounts struct {
	Active   int `json:"active"`   // in use
	Idle     int `json:"idle"`     // waiting for a request
	Draining int `json:"draining"` // in use, and closing when their requests end
}

// addTo adds n to a count in a map that it makes if need be.
func addTo[K comparable](counts *map[K]uint64, key K, n uint64) {
	if *counts == nil {
		*counts = map[K]uint64{}
	}
	(*counts)[key] += n
}

// add adds other's counters, but not its gauges.
func (c *Counts) add(other *Counts) {
	c.Waits += other.Waits
	c.WaitTime += other.WaitTime
	c.Dials += other.Dials
	c.DialFailures += other.DialFailures
	c.Reuses += other.Reuses
	c.Retries += other.Retries
	c.Leaks += other.Leaks
	c.Ejections += other.Ejections
	for why, n := range other.Closes {
		addTo(&c.Closes, why, n)
	}
	for phase, n := range other.Failures {
		addTo(&c.Failures, phase, n)
	}
}

// addHost adds h's counters and gauges.
func (c *Counts) addHost(h *host) {
	c.add(&h.counts)
	c.Dialing += h.dials.Len()
	c.Waiting += h.waiting() + h.gate.queue.Len()
	for conn := range h.conns.All {
		c.Streams += conn.streams
		protocol := conn.Codec.Info().Protocol
		switch protocol {
		case "HTTP/1.1":
			c.HTTP1 = c.HTTP1.with(conn)
		case "HTTP/2.0":
			c.HTTP2 = c.HTTP2.with(conn)
		default:
			if c.Other == nil {
				c.Other = map[string]ConnCounts{}
			}
			c.Other[protocol] = c.Other[protocol].with(conn)
		}
	}
}

func (counts ConnCounts) with(c *Conn) ConnCounts {
	switch {
	case c.state == draining:
		counts.Draining++
	case c.streams == 0:
		counts.Idle++
	default:
		counts.Active++
	}
	return counts
}

// forgotten has the counters of the hosts that have left the pool, which it numbers from 1.
type forgotten struct {
	mu     sync.Mutex
	hosts  uint64
	counts Counts
	// failing keeps the counters of those that had failures, by name. A host
	// that refuses every dial is never in the pool for long.
	failing *bounded.Map[string, *failingHost]
}

const maxFailingHosts = 256

type failingHost struct {
	counts   Counts
	failedAt time.Time
}

func (f *failingHost) isRecent() bool { return time.Since(f.failedAt) < route.SetbackMemory }

func (f *forgotten) add(h *host) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.addLocked(h.target.Address, &h.counts)
	f.hosts++
	h.forgottenAs = f.hosts
}

func (f *forgotten) addLocked(addr route.Address, more *Counts) {
	f.counts.add(more)
	name := addr.String()
	kept, _ := f.failing.Get(name)
	if kept == nil || !kept.isRecent() {
		kept = new(failingHost)
	}
	kept.counts.add(more)
	if more.DialFailures > 0 || more.Ejections > 0 || len(more.Failures) > 0 {
		kept.failedAt = time.Now()
		f.failing.Put(name, kept)
	}
}

// Stats returns the counts in total and by Address.String. It locks one host at a time.
func (p *Pool) Stats() (total Counts, byName map[string]*Counts) {
	var hosts []*host
	for _, h := range p.hosts.Range {
		hosts = append(hosts, h.(*host))
	}
	byName = make(map[string]*Counts, len(hosts))
	p.forgotten.mu.Lock()
	total.add(&p.forgotten.counts)
	counted := p.forgotten.hosts
	for name, kept := range p.forgotten.failing.All {
		if kept.isRecent() && !p.closed.Load() {
			byName[name] = new(Counts)
			byName[name].add(&kept.counts)
		}
	}
	p.forgotten.mu.Unlock()

	for _, h := range hosts {
		name := h.target.Address.String()
		h.mu.Lock()
		if h.forgottenAs == 0 || h.forgottenAs > counted {
			if byName[name] == nil {
				byName[name] = new(Counts)
			}
			byName[name].addHost(h)
			byName[name].addIPs(h)
			total.addHost(h)
		}
		h.mu.Unlock()
	}
	return total, byName
}

// CountRetry records a retry to addr.
func (p *Pool) CountRetry(addr route.Address) { p.count(addr, &Counts{Retries: 1}) }

// CountLeak records a leaked response body from addr.
func (p *Pool) CountLeak(addr route.Address) { p.count(addr, &Counts{Leaks: 1}) }

// CountFailure records a request to addr that failed in the given phase.
func (p *Pool) CountFailure(addr route.Address, phase codec.Phase) {
	p.count(addr, &Counts{Failures: map[codec.Phase]uint64{phase: 1}})
}

func (p *Pool) count(addr route.Address, more *Counts) {
	if h := p.find(addr); h != nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.forgottenAs == 0 {
			h.counts.add(more)
			return
		}
	}
	p.forgotten.mu.Lock()
	defer p.forgotten.mu.Unlock()
	p.forgotten.addLocked(addr, more)
}
