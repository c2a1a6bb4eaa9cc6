// Package route turns a URL into an address, an address into routes, and a
// route into a connection: it resolves, races, tunnels and shakes hands.
//
// An [Address] is what requests must have in common to share a connection. A
// [Route] is one way there: a proxy, if any, and the IP of the first hop. A
// [Setback] is a reason to avoid a route, and [Health] is the one record of them.
// A [Link] is a socket with its tunnel and TLS, ready for a codec. A visit is
// the part of a dial that goes through one proxy of a list, and a [Forwarding]
// is a request that a proxy takes with no tunnel.
//
// It is part of sluice's implementation and may change in any release.
package route

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"

	"github.com/sluice/sluice/codec"
)

// An Address is everything that must be equal for two requests to share a connection.
type Address struct {
	Host, Port string // the origin's; the first proxy's if it Forwards
	Proxy      string // the URL of each in the list, with credentials
	TLS        bool   // the origin is https
	Forwards   bool   // every proxy takes requests for any origin, with no tunnel
	OwnLogin   bool   // its requests bring their own credentials for a proxy
	HTTP1Only  bool
}

// String names the address's host. It leaves out the proxy and its credentials.
func (a Address) String() string {
	scheme := "http://"
	if a.TLS {
		scheme = "https://"
	}
	return scheme + net.JoinHostPort(a.Host, a.Port)
}

// IsDirectTLS reports whether a is an https origin that is reached with no proxy, in any protocol.
func (a Address) IsDirectTLS() bool { return a.TLS && a.Proxy == "" && !a.HTTP1Only }

// A Forecast says whether an address's connections are expected to carry many streams at once.
type Forecast uint8

const (
	Exclusive        Forecast = iota // one at a time, or nothing suggests otherwise
	MaybeMultiplexed                 // a multiplexed protocol will be offered
	Multiplexed
)

// A Target is an address and what is needed to dial it.
type Target struct {
	Address
	Proxies  []*url.URL // in the order to try them; nil among them means direct
	ProxyURL *url.URL   // the first of them or, during a dial, the one being tried
	Forecast Forecast
	Routes   []Route  // spares a dial its look-up; never modified
	Tracker  *Tracker // told of each step of a dial, unless nil
	Prefer   Hop      // the route to try first, if any
}

// Target returns where a request for u goes. With no proxies, it goes direct.
func (d *Dialer) Target(u *url.URL, proxies []*url.URL, http1Only bool) (Target, error) {
	t := Target{Address: Address{TLS: u.Scheme == "https", HTTP1Only: http1Only}}
	t.Host, t.Port = d.hostPort(u)
	if len(proxies) > 1 || len(proxies) == 1 && proxies[0] != nil {
		if err := d.addProxies(&t, proxies); err != nil {
			return t, err
		}
	}
	t.Forecast = d.forecast(&t)
	return t, nil
}

// addProxies gives t copies, since the pool dials with them long after the request has gone.
func (d *Dialer) addProxies(t *Target, proxies []*url.URL) error {
	t.Proxies = make([]*url.URL, len(proxies))
	t.Forwards = true
	var key strings.Builder
	for i, proxy := range proxies {
		t.Forwards = t.Forwards && t.forwardsVia(proxy)
		if i > 0 {
			key.WriteByte('\n')
		}
		if proxy == nil {
			continue
		}
		// As in net/http, any other scheme means an HTTP proxy, but implies no port.
		if defaultPort(proxy.Scheme) == "" && proxy.Port() == "" {
			return fmt.Errorf("%w %q for a proxy", codec.ErrScheme, proxy.Scheme)
		}
		if proxy.Host == "" {
			return errors.New("sluice: no host in proxy URL")
		}
		t.Proxies[i] = new(*proxy)
		key.WriteString(proxy.String())
	}
	t.Proxy = key.String()
	t.ProxyURL = t.Proxies[0]
	if t.Forwards {
		t.Host, t.Port = d.hostPort(t.ProxyURL)
	}
	return nil
}

// forwardsVia reports whether proxy, which may be nil, takes t's requests with no tunnel.
func (t *Target) forwardsVia(proxy *url.URL) bool { return !t.TLS && forwards(proxy) }

// forwards reports whether proxy, which may be nil, takes plain HTTP requests with no tunnel.
func forwards(proxy *url.URL) bool { return proxy != nil && !isSOCKS(proxy) }

func (d *Dialer) forecast(t *Target) Forecast {
	switch {
	case t.HTTP1Only:
		return Exclusive
	case !t.TLS && d.Protocols.UnencryptedHTTP2() && !d.Protocols.HTTP1():
		return Multiplexed
	case !t.TLS || !d.Protocols.HTTP2():
		return Exclusive
	case d.DialTLSContext != nil && t.ProxyURL == nil:
		return Exclusive // what the caller's function offers is unknown
	case d.Protocols.HTTP1():
		return MaybeMultiplexed
	}
	return Multiplexed
}

// FirstHop returns the host and port that the socket connects to.
func (d *Dialer) FirstHop(t *Target) (host, port string) { return d.hopVia(t, t.ProxyURL) }

func (d *Dialer) hopVia(t *Target, proxy *url.URL) (host, port string) {
	if proxy != nil {
		return d.hostPort(proxy)
	}
	return t.Host, t.Port
}

func (t *Target) hopIsTLS(proxy *url.URL) bool {
	if proxy != nil {
		return proxy.Scheme == "https"
	}
	return t.TLS
}

func (d *Dialer) dialsOwnTLS(t *Target, proxy *url.URL) bool {
	return d.DialTLSContext != nil && t.hopIsTLS(proxy)
}

func isSOCKS(proxy *url.URL) bool { return proxy.Scheme == "socks5" || proxy.Scheme == "socks5h" }

func defaultPort(scheme string) string {
	switch scheme {
	case "http", "":
		return "80"
	case "https":
		return "443"
	case "socks5", "socks5h":
		return "1080"
	}
	return ""
}

func (d *Dialer) hostPort(u *url.URL) (host, port string) {
	host = u.Hostname()
	port = u.Port()
	if port == "" {
		port = defaultPort(u.Scheme)
	}
	for i := range len(host) {
		switch {
		case host[i] >= utf8.RuneSelf:
			if ascii, err := idna.Lookup.ToASCII(host); err == nil {
				return ascii, port
			}
			return host, port
		case host[i] == '%':
			return host, port // an IPv6 zone, whose case matters
		}
	}
	// A caller's dialer may encode anything in the name.
	if d.DialContext == nil && d.DialTLSContext == nil {
		host = strings.ToLower(host)
	}
	return host, port
}
