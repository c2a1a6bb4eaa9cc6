package sluice

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
)

// Stats is a snapshot of a transport's pool. It prints as a table and
// marshals to JSON.
type Stats struct {
	// Total covers all hosts, since the transport was made.
	Total Counts `json:"total"`
	// Hosts is keyed by "scheme://host:port". A host is forgotten when it has
	// no connection, dial or waiter left; its counters live on in Total.
	Hosts map[string]Counts `json:"hosts"`
}

// Counts describes the connections to one host, or to all.
type Counts struct {
	HTTP1   ConnCounts `json:"http1"`   // open HTTP/1 connections
	HTTP2   ConnCounts `json:"http2"`   // open HTTP/2 connections
	Dialing int        `json:"dialing"` // dials in progress
	Streams int        `json:"streams"` // requests that hold a connection
	Waiting int        `json:"waiting"` // requests that wait for one

	Waits        uint64                 `json:"waits"`         // finished waits, for a dial or in the queue
	WaitTime     time.Duration          `json:"wait_time_ns"`  // their total length
	Dials        uint64                 `json:"dials"`         // dials started
	DialFailures uint64                 `json:"dial_failures"` // dials that failed on every route
	Reuses       uint64                 `json:"reuses"`        // attempts that were not a connection's first
	Retries      uint64                 `json:"retries"`       // attempts that were not a request's first
	Leaks        uint64                 `json:"leaks"`         // response bodies that were never closed
	Closes       map[CloseReason]uint64 `json:"closes"`        // closed connections
}

// ConnCounts counts open connections by state.
type ConnCounts struct {
	Active   int `json:"active"`   // in use
	Idle     int `json:"idle"`     // waiting for a request
	Draining int `json:"draining"` // in use, and closing when their requests end
}

// A CloseReason says why a connection left the pool.
type CloseReason string

// The reasons for which a connection leaves the pool.
const (
	CloseIdleTimeout  = CloseReason(codec.IdleTimeout)  // IdleConnTimeout or the server's Keep-Alive timeout passed
	CloseIdleLimit    = CloseReason(codec.IdleLimit)    // too many were idle, or another HTTP/2 connection made it needless
	CloseLifetime     = CloseReason(codec.Lifetime)     // MaxConnLifetime passed
	CloseByServer     = CloseReason(codec.ByServer)     // the server closed it, said that it would, or wrote to it while it was idle
	CloseByClient     = CloseReason(codec.ByClient)     // CloseIdleConnections, Close, Shutdown, Request.Close or DisableKeepAlives
	CloseAborted      = CloseReason(codec.Aborted)      // its HTTP/1 request was cancelled, timed out or left unread
	CloseBroken       = CloseReason(codec.Broken)       // an I/O or protocol error, or bytes after a response
	CloseUnresponsive = CloseReason(codec.Unresponsive) // an HTTP/2 ping went unanswered
	CloseRebalanced   = CloseReason(codec.Rebalanced)   // under Balance, its IP left DNS or another IP needed its place
	CloseUpgraded     = CloseReason(codec.Upgraded)     // a 101 response handed it to the caller
)

// A ConnEventKind says what happened to a connection.
type ConnEventKind string

// The kinds of [ConnEvent].
const (
	ConnOpened = ConnEventKind(pool.Opened)
	ConnClosed = ConnEventKind(pool.Closed)
	DialFailed = ConnEventKind(pool.DialFailed)
)

// A ConnEvent is what [Transport.OnConnEvent] is told.
type ConnEvent struct {
	Kind       ConnEventKind
	Host       string        // "scheme://host:port", as in [Stats.Hosts]
	RemoteAddr net.Addr      // nil for a failed dial, or a connection that has none
	Protocol   string        // "HTTP/1.1" or "HTTP/2.0"; empty for a failed dial
	Duration   time.Duration // how long the dial took or, for ConnClosed, the connection's age
	Reason     CloseReason   // for ConnClosed
	Err        error         // for DialFailed
}

// Stats returns a snapshot of the pool. Its cost grows with the number of
// connections.
func (t *Transport) Stats() Stats {
	var total pool.Counts
	var hosts map[string]*pool.Counts
	if e := t.started.Load(); e != nil {
		total, hosts = e.Pool.Stats()
	}
	s := Stats{Total: exportCounts(&total), Hosts: make(map[string]Counts, len(hosts))}
	for name, c := range hosts {
		s.Hosts[name] = exportCounts(c)
	}
	return s
}

func exportCounts(c *pool.Counts) Counts {
	closes := make(map[CloseReason]uint64, len(c.Closes))
	for reason, n := range c.Closes {
		closes[CloseReason(reason)] = n
	}
	return Counts{
		HTTP1: ConnCounts(c.HTTP1), HTTP2: ConnCounts(c.HTTP2),
		Dialing: c.Dialing, Streams: c.Streams, Waiting: c.Waiting,
		Waits: c.Waits, WaitTime: c.WaitTime, Dials: c.Dials, DialFailures: c.DialFailures,
		Reuses: c.Reuses, Retries: c.Retries, Leaks: c.Leaks, Closes: closes,
	}
}

func exportEvent(e pool.Event) ConnEvent {
	event := ConnEvent{Kind: ConnEventKind(e.Kind), Host: e.Address.String(), Duration: e.Duration, Reason: CloseReason(e.Reason), Err: e.Err}
	if e.Conn != nil {
		event.RemoteAddr, event.Protocol = e.Conn.Codec.Info().NetConn.RemoteAddr(), e.Conn.Codec.Info().Protocol
	}
	return event
}

// String formats s as a table with a row for each host and one for the total.
func (s Stats) String() string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "host\th1\th2\tactive\tidle\tdraining\tdialing\tstreams\twaiting\twaited\tdials\tfailed\treuses\tretries\tleaks\tcloses")
	row := func(name string, c Counts) {
		closes := []string{}
		for _, reason := range slices.Sorted(maps.Keys(c.Closes)) {
			closes = append(closes, fmt.Sprintf("%s=%d", reason, c.Closes[reason]))
		}
		if len(closes) == 0 {
			closes = append(closes, "-")
		}
		h1, h2 := c.HTTP1, c.HTTP2
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%v\t%d\t%d\t%d\t%d\t%d\t%s\n", name,
			h1.Active+h1.Idle+h1.Draining, h2.Active+h2.Idle+h2.Draining,
			h1.Active+h2.Active, h1.Idle+h2.Idle, h1.Draining+h2.Draining,
			c.Dialing, c.Streams, c.Waiting, c.WaitTime.Round(time.Microsecond),
			c.Dials, c.DialFailures, c.Reuses, c.Retries, c.Leaks, strings.Join(closes, " "))
	}
	for _, name := range slices.Sorted(maps.Keys(s.Hosts)) {
		row(name, s.Hosts[name])
	}
	row("total", s.Total)
	table.Flush()
	return out.String()
}
