// Package alternative lets another module give a Transport a further protocol.
//
// An alternative is a multiplexed protocol that an https origin may speak beside
// HTTP/1 and HTTP/2. Its connection is made while the ordinary ones carry the
// requests, takes over once it is up, and is dropped when it retires itself.
package alternative

import (
	"net/http"

	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

// A Protocol is one transport's alternative. It is safe for concurrent use. It
// hears only of origins that are reached with TLS, no proxy and sluice's own sockets.
type Protocol interface {
	pool.Alternative
	// Observe sees the final head of each response from origin, on any protocol,
	// and keeps no reference to it. It reports whether a dial may have become due.
	Observe(origin route.Address, resp *http.Response) bool
}

// A Builder makes a protocol when its transport is first used. The dialer has
// the transport's resolver, socket options, TLS configuration and limit on heads.
type Builder func(*route.Dialer) Protocol

// Offer gives a *sluice.Transport its alternative. It returns false if the
// transport has one already or has been used. The root package sets it.
var Offer func(transport http.RoundTripper, build Builder) bool
