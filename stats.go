package sluice

import (
	"cmp"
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
	// no connection, dial or waiter left, or two minutes later if it has had
	// failures; its counters live on in Total.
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
//	Failures     map[Phase]uint64       // failed requests, except those that their caller cancelled
//	Ejections    uint64                 // times that Balance took an IP out of service
//	IPs          map[string]IPCounts    // one host's IPs under Balance, by "ip:port"; nil in Total
type Counts = pool.Counts

// IPCounts describes one IP of a host under Balance. Its fields are
//
//	Requests uint64        // attempts sent to it
//	Failures uint64        // those that got a 5xx, were broken off, or were given up after an unusual wait
//	Streams  int           // requests in flight
//	Conns    int           // connections that take new requests
//	Latency  time.Duration // the recent geometric mean of the wait for a 2xx or 3xx head
//	Ejected  bool          // it gets only trial requests
type IPCounts = pool.IPCounts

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
	CloseRebalanced   CloseReason = "rebalanced"   // under Balance, its IP left DNS or was ejected, or another needed its place
	CloseRetired      CloseReason = "retired"      // RetireConnections was called
	CloseUpgraded     CloseReason = "upgraded"     // a 101 response handed it to the caller
)

// The reasons for which Balance ejects an IP.
const (
	EjectedFailing CloseReason = "failing" // it failed many more requests than its peers
	EjectedSlow    CloseReason = "slow"    // it answered much later than they did
)

// A ConnEventKind says what happened to a connection.
type ConnEventKind string

// The kinds of [ConnEvent].
const (
	ConnOpened   ConnEventKind = "opened"
	ConnClosed   ConnEventKind = "closed"
	DialFailed   ConnEventKind = "dial_failed"   // no route worked, or the dial was still unanswered when its request had gone
	RouteFailed  ConnEventKind = "route_failed"  // one IP failed or was silent, and another worked
	LookupFailed ConnEventKind = "lookup_failed" // DNS failed under Balance or DNSCacheTTL, and any last answer stays in use
	IPEjected    ConnEventKind = "ejected"       // Balance took an IP out of service
	IPReturned   ConnEventKind = "returned"      // an ejected IP passed its trial
)

// A ConnEvent is what [Transport.OnConnEvent] is told.
type ConnEvent struct {
	Kind       ConnEventKind
	Host       string        // "scheme://host:port", as in [Stats.Hosts]
	RemoteAddr net.Addr      // nil if no IP was chosen
	Protocol   string        // "HTTP/1.1" or "HTTP/2.0"; empty for a failure
	Duration   time.Duration // how long the dial took or, for ConnClosed, the connection's age
	Reason     CloseReason   // for ConnClosed, IPEjected and IPReturned
	Err        error         // for a failure, and for a connection that an error closed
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
	event := ConnEvent{Kind: ConnEventKind(e.Kind), Host: e.Address.String(), RemoteAddr: e.Peer, Duration: e.Duration, Reason: e.Reason, Err: e.Err}
	if e.Conn != nil {
		info := e.Conn.Codec.Info()
		event.RemoteAddr = info.NetConn.RemoteAddr()
		event.Protocol = info.Protocol
	}
	return event
}

// String formats s as a table with a row for each host and one for the total.
// It has a column for failed requests if there have been any.
func (s Stats) String() string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	endRow := func(failures string) {
		if len(s.Total.Failures) > 0 {
			fmt.Fprint(table, "\t", failures)
		}
		fmt.Fprintln(table)
	}
	row := func(name string, c Counts) {
		var all ConnCounts
		for _, conns := range append(slices.Collect(maps.Values(c.Other)), c.HTTP1, c.HTTP2) {
			all.Active += conns.Active
			all.Idle += conns.Idle
			all.Draining += conns.Draining
		}
		h1, h2 := c.HTTP1, c.HTTP2
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%v\t%d\t%d\t%d\t%d\t%d\t%s", name,
			h1.Active+h1.Idle+h1.Draining, h2.Active+h2.Idle+h2.Draining, all.Active, all.Idle, all.Draining,
			c.Dialing, c.Streams, c.Waiting, c.WaitTime.Round(time.Microsecond),
			c.Dials, c.DialFailures, c.Reuses, c.Retries, c.Leaks, formatCounts(c.Closes))
		endRow(formatCounts(c.Failures))
	}
	fmt.Fprint(table, "host\th1\th2\tactive\tidle\tdraining\tdialing\tstreams\twaiting\twaited\tdials\tfailed\treuses\tretries\tleaks\tcloses")
	endRow("failures")
	for _, name := range slices.Sorted(maps.Keys(s.Hosts)) {
		row(name, s.Hosts[name])
	}
	row("total", s.Total)
	table.Flush()
	return out.String()
}

func formatCounts[K ~string](counts map[K]uint64) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s=%d", key, counts[key]))
	}
	return cmp.Or(strings.Join(parts, " "), "-")
}
