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

// Counts describes the connections to one host, or to all. Its fields are
//
//	HTTP1, HTTP2 ConnCounts             // open connections
//	Other        map[string]ConnCounts  // those of any further protocol, by Response.Proto
//	Dialing      int                    // dials in progress
//	Streams      int                    // requests that hold a connection
//	Waiting      int                    // requests that wait for one
//	Waits        uint64                 // finished waits, for a dial or in the queue
//	WaitTime     time.Duration          // their total length
//	Dials        uint64                 // dials started
//	DialFailures uint64                 // dials that failed on every route
//	Reuses       uint64                 // attempts that were not a connection's first
//	Retries      uint64                 // attempts that were not a request's first
//	Leaks        uint64                 // response bodies that were never closed
//	Closes       map[CloseReason]uint64 // closed connections
type Counts = pool.Counts

// ConnCounts counts open connections by state. Its fields are
//
//	Active   int // in use
//	Idle     int // waiting for a request
//	Draining int // in use, and closing when their requests end
type ConnCounts = pool.ConnCounts

// A CloseReason is a string that says why a connection left the pool.
type CloseReason = codec.CloseReason

// The reasons for which a connection leaves the pool.
const (
	CloseIdleTimeout  CloseReason = "idle_timeout" // IdleConnTimeout or the server's Keep-Alive timeout passed
	CloseIdleLimit    CloseReason = "idle_limit"   // too many were idle, or another HTTP/2 connection made it needless
	CloseLifetime     CloseReason = "lifetime"     // MaxConnLifetime passed
	CloseByServer     CloseReason = "server"       // the server closed it, said that it would, or wrote to it while it was idle
	CloseByClient     CloseReason = "client"       // CloseIdleConnections, Close, Shutdown, Request.Close or DisableKeepAlives
	CloseAborted      CloseReason = "aborted"      // its HTTP/1 request was cancelled, timed out or left unread
	CloseBroken       CloseReason = "broken"       // an I/O or protocol error, or bytes after a response
	CloseUnresponsive CloseReason = "unresponsive" // an HTTP/2 ping went unanswered
	CloseRebalanced   CloseReason = "rebalanced"   // under Balance, its IP left DNS or another IP needed its place
	CloseUpgraded     CloseReason = "upgraded"     // a 101 response handed it to the caller
)

// A ConnEventKind says what happened to a connection.
type ConnEventKind string

// The kinds of [ConnEvent].
const (
	ConnOpened ConnEventKind = "opened"
	ConnClosed ConnEventKind = "closed"
	DialFailed ConnEventKind = "dial_failed"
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

// exportCounts gives c a Closes map, which callers may add to and JSON shows as {}.
func exportCounts(c *Counts) Counts {
	if c.Closes == nil {
		c.Closes = map[CloseReason]uint64{}
	}
	return *c
}

func exportEvent(e pool.Event) ConnEvent {
	event := ConnEvent{Kind: ConnEventKind(e.Kind), Host: e.Address.String(), Duration: e.Duration, Reason: e.Reason, Err: e.Err}
	if e.Conn != nil {
		info := e.Conn.Codec.Info()
		event.RemoteAddr = info.NetConn.RemoteAddr()
		event.Protocol = info.Protocol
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
