package pool

import (
	"log/slog"
	"net"
	"runtime/debug"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// An EventKind says what an Event reports.
type EventKind string

// The root package documents these.
const (
	Opened       EventKind = "opened"
	Closed       EventKind = "closed"
	DialFailed   EventKind = "dial_failed"
	RouteFailed  EventKind = "route_failed"
	LookupFailed EventKind = "lookup_failed"
	Ejected      EventKind = "ejected"
	Returned     EventKind = "returned"
)

// An Event is the start or end of a connection, a failure to make one, or a change in an IP's standing.
type Event struct {
	Kind     EventKind
	Address  route.Address
	Conn     *Conn         // set for Opened and Closed
	Peer     net.Addr      // the IP, if there is one and Conn is nil
	Duration time.Duration // of the dial or, for Closed, of the connection
	Reason   codec.CloseReason
	Err      error
}

// emit calls the hook. No caller can recover a panic on the pool's own
// goroutines, so emit logs it, as http.Server does for a handler.
func (p *Pool) emit(e Event) {
	if p.config.OnEvent == nil {
		return
	}
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("sluice: panic in OnConnEvent", "panic", cause, "stack", string(debug.Stack()))
		}
	}()
	p.config.OnEvent(e)
}

// failure returns the event for a dial that has failed.
func (d *dial) failure(err error, took time.Duration) Event {
	e := Event{Kind: DialFailed, Address: d.host.target.Address, Duration: took, Err: err}
	if step := d.tracker.Step(); step != nil {
		e.Peer = step.Peer
	}
	return e
}

// emitMishaps reports what a dial or a look-up has survived.
func (h *host) emitMishaps(tracker *route.Tracker, took time.Duration) {
	for _, m := range tracker.Mishaps() {
		e := Event{Kind: RouteFailed, Address: h.target.Address, Peer: m.Peer, Duration: took, Err: m.Err}
		if m.Phase == codec.PhaseDNS {
			e.Kind = LookupFailed
		}
		h.pool.emit(e)
	}
}
