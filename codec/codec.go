// Package codec is the seam between sluice and its protocols. A protocol
// implements [Conn] and [Stream], and reports to an [Owner]; nothing above this
// package knows more of it than that. The package also holds what protocols
// have in common: the checked form of a request, header rules and errors.
//
// A head is the status or request line and the header fields. An exchange is
// one request and its response. An upload is a request body that is written
// after Open has returned.
//
// It is part of sluice's implementation and may change in any release.
package codec

import (
	"context"
	"crypto/tls"
	"net"
)

// A Conn speaks one protocol on one connection.
type Conn interface {
	// Info describes the connection. The result never changes.
	Info() *Info
	// Open starts an exchange, and keeps no reference to req. If it has to
	// wait, it gives up when ctx ends. If the request has a body that Open did
	// not take from req.Payload, uploading is true and the caller must write it.
	//
	// After an error nothing has been sent. A [Refusal] or a [RequestError]
	// blames the server or the request; any other error, the connection.
	Open(ctx context.Context, req *Request) (s Stream, uploading bool, err error)
	// Alive reports, without blocking, whether an idle connection may still be
	// usable. A connection that tells its Owner when it dies can always say yes.
	Alive() bool
	// Close closes the connection and fails its streams. It may take a moment
	// to say goodbye to the server.
	Close()
}

// Info is a connection's description of itself.
type Info struct {
	// Protocol is what its responses have in Proto, such as "HTTP/2.0".
	Protocol string
	// Multiplexed connections carry many streams at once, survive an aborted
	// one, and report to their Owner. The others carry one stream at a time.
	Multiplexed bool
	// TLS is nil in clear text.
	TLS *tls.ConnectionState
	// NetConn is what httptrace is shown, and knows the peer's address. It is
	// never nil, and sluice neither reads nor writes it.
	NetConn net.Conn
}

// An Owner is told what a multiplexed connection can take. Its methods are
// called from any goroutine with no lock held, perhaps before the dial returns.
type Owner interface {
	// SetStreamLimit says that the server allows limit streams at once. Of the
	// streams that callers still hold, ended are over as far as the server is
	// concerned, and so do not count. Calls must not overlap.
	SetStreamLimit(limit, ended int)
	// Retire says that the connection takes no new streams. The first reason
	// stands. cause is the error behind it, if there is one.
	Retire(why CloseReason, cause error)
}

// A CloseReason says why a connection left the pool.
type CloseReason string

// The root package documents these.
const (
	IdleTimeout  CloseReason = "idle_timeout"
	IdleLimit    CloseReason = "idle_limit"
	Lifetime     CloseReason = "lifetime"
	ByServer     CloseReason = "server"
	ByClient     CloseReason = "client"
	Aborted      CloseReason = "aborted"
	Broken       CloseReason = "broken"
	Unresponsive CloseReason = "unresponsive"
	Rebalanced   CloseReason = "rebalanced"
	Retired      CloseReason = "retired"
	Upgraded     CloseReason = "upgraded" // the caller has it now, so it stays open
)
