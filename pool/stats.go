package pool

import (
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// An EventKind says what an Event reports.
type EventKind string

// The kinds of event.
const (
	Opened     EventKind = "opened"
	Closed     EventKind = "closed"
	DialFailed EventKind = "dial_failed"
)

// An Event is the start or end of a connection.
type Event struct {
	Kind     EventKind
	Address  route.Address
	Conn     *Conn         // nil for a failed dial
	Duration time.Duration // of the dial or, for Closed, of the connection
	Reason   codec.CloseReason
	Err      error
}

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
}

// ConnCounts counts open connections by state.
type ConnCounts struct {
	Active   int `json:"active"`   // in use
	Idle     int `json:"idle"`     // waiting for a request
	Draining int `json:"draining"` // in use, and closing when their requests end
}

func (c *Counts) countClose(why codec.CloseReason, n uint64) {
	if c.Closes == nil {
		c.Closes = map[codec.CloseReason]uint64{}
	}
	c.Closes[why] += n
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
	for why, n := range other.Closes {
		c.countClose(why, n)
	}
}

// addHost adds h's counters and gauges.
func (c *Counts) addHost(h *host) {
	c.add(&h.counts)
	c.Dialing += h.dials.Len()
	c.Waiting += h.waiting()
	for conn := range h.conns.All {
		byState := &c.HTTP1
		if conn.Codec.Info().Multiplexed {
			byState = &c.HTTP2
		}
		switch c.Streams += conn.streams; {
		case conn.state == draining:
			byState.Draining++
		case conn.streams == 0:
			byState.Idle++
		default:
			byState.Active++
		}
	}
}

// Stats returns the counts in total and by Address.String.
func (p *Pool) Stats() (total Counts, hosts map[string]*Counts) {
	p.mu.Lock()
	defer p.mu.Unlock()
	total.add(&p.forgotten)
	hosts = make(map[string]*Counts, len(p.hosts))
	for addr, h := range p.hosts {
		name := addr.String()
		if hosts[name] == nil {
			hosts[name] = new(Counts)
		}
		hosts[name].addHost(h)
		total.addHost(h)
	}
	return total, hosts
}

// CountRetry records a retry to addr.
func (p *Pool) CountRetry(addr route.Address) { p.count(addr, &Counts{Retries: 1}) }

// CountLeak records a leaked response body from addr.
func (p *Pool) CountLeak(addr route.Address) { p.count(addr, &Counts{Leaks: 1}) }

func (p *Pool) count(addr route.Address, more *Counts) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.hosts[addr]; h != nil {
		h.counts.add(more)
	} else {
		p.forgotten.add(more)
	}
}
