// Package http3 adds HTTP/3 to a [sluice.Transport].
//
//	t := sluice.New()
//	http3.Enable(t, http3.Options{})
//
// Requests start on TCP. Once a server has advertised HTTP/3 with Alt-Svc, a
// QUIC connection is made in the background and takes over when it is up. If it
// fails or goes silent, requests return to TCP. The repository's docs/http3.md
// says when that helps and what it costs.
package http3

import (
	"cmp"
	"fmt"
	"net/url"
	"strconv"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/alternative"
	"github.com/sluice/sluice/route"
)

// Options configures HTTP/3. The zero value is ready to use.
type Options struct {
	// Known lists servers that speak HTTP/3 on the UDP port of the same number,
	// as "host" or "host:port". The first request starts their QUIC connection,
	// and they need not send Alt-Svc. They must still accept TCP.
	Known []string
	// Backoff is how long a server is left on TCP after QUIC has failed. It
	// doubles with each further failure, up to an hour. Zero means 10 seconds.
	Backoff time.Duration
}

const defaultBackoff = 10 * time.Second

// Enable lets t use HTTP/3. Call it once, before t's first request. It panics
// if it is called later or again, or if the options are invalid.
//
// HTTP/3 is not used through a proxy, for upgrades, or if t has its own dial
// function. A [sluice.Transport.Clone] of t needs a call of its own.
func Enable(t *sluice.Transport, o Options) {
	if t == nil {
		panic("http3: Enable needs a Transport, not nil")
	}
	if o.Backoff < 0 {
		panic("http3: Options.Backoff is negative")
	}
	var known []*url.URL
	for i, server := range o.Known {
		u, ok := parseServer(server)
		if !ok {
			panic(fmt.Sprintf(`http3: Options.Known[%d] must have the form "host" or "host:port"`, i))
		}
		known = append(known, u)
	}
	build := func(dialer *route.Dialer) alternative.Protocol {
		return newProtocol(dialer, known, cmp.Or(o.Backoff, defaultBackoff))
	}
	if !alternative.Offer(t, build) {
		panic("http3: Enable must be called once, before the Transport is first used")
	}
}

// parseServer returns the https URL of "host" or "host:port".
func parseServer(server string) (*url.URL, bool) {
	u := &url.URL{Scheme: "https", Host: server}
	if _, err := url.Parse(u.String()); err != nil || !validHost(u.Hostname()) {
		return nil, false
	}
	return u, u.Port() == "" || validPort(u.Port())
}

func validPort(port string) bool {
	n, err := strconv.ParseUint(port, 10, 16)
	return err == nil && n > 0
}
