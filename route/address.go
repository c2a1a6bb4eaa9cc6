// Package route turns a URL into an address, an address into routes, and a
// route into a connection: it resolves, races, tunnels and shakes hands.
//
// It is part of sluice's implementation and may change in any release.
package route

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"

	"github.com/sluice/sluice/codec"
)

// An Address is everything that must be equal for two requests to share a connection.
type Address struct {
	Host, Port string // the origin's; the proxy's if it Forwards
	Proxy      string // its URL, with credentials
	TLS        bool   // the origin is https
	Forwards   bool   // the proxy takes requests for any origin, with no tunnel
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

// A Forecast is what is known of an address's protocol before dialling.
type Forecast uint8

const (
	ExpectHTTP1 Forecast = iota // or nothing suggests otherwise
	MaybeHTTP2                  // it will be offered
	ExpectHTTP2
)

// A Target is an address and what is needed to dial it.
type Target struct {
	Address
	ProxyURL *url.URL
	Forecast Forecast
	IPs      []netip.Addr // of the first hop, if already resolved
	Prefer   netip.Addr   // the one to try first, if valid
	// Start, if set, is the last step of setting a link up. Like the others, it
	// is cut short with the dial and may fail over to the next route.
	Start func(*Link) error
}

// Target returns where a request for u goes. proxy may be nil.
func (d *Dialer) Target(u, proxy *url.URL, http1Only bool) (Target, error) {
	t := Target{Address: Address{TLS: u.Scheme == "https", HTTP1Only: http1Only}, ProxyURL: proxy}
	if t.Host, t.Port = d.hostPort(u); proxy != nil {
		if defaultPort(proxy.Scheme) == "" {
			return t, fmt.Errorf("%w %q for a proxy", codec.ErrScheme, proxy.Scheme)
		}
		if proxy.Host == "" {
			return t, errors.New("sluice: no host in proxy URL")
		}
		if t.Proxy, t.Forwards = proxy.String(), !t.TLS && !isSOCKS(proxy); t.Forwards {
			t.Host, t.Port = d.hostPort(proxy)
		}
	}
	switch {
	case http1Only:
	case !t.TLS && d.UnencryptedHTTP2 && !d.HTTP1:
		t.Forecast = ExpectHTTP2
	case !t.TLS || !d.HTTP2 || d.dialsOwnTLS(&t) && proxy == nil:
	case d.HTTP1:
		t.Forecast = MaybeHTTP2
	default:
		t.Forecast = ExpectHTTP2
	}
	return t, nil
}

// FirstHop returns the host and port that the socket connects to.
func (d *Dialer) FirstHop(t *Target) (host, port string) {
	if t.ProxyURL != nil {
		return d.hostPort(t.ProxyURL)
	}
	return t.Host, t.Port
}

func (t *Target) firstHopIsTLS() bool {
	if t.ProxyURL != nil {
		return t.ProxyURL.Scheme == "https"
	}
	return t.TLS
}

// ProxyAuth returns the Proxy-Authorization value for the proxy's credentials, if any.
func (t *Target) ProxyAuth() string {
	if t.ProxyURL == nil || t.ProxyURL.User == nil {
		return ""
	}
	password, _ := t.ProxyURL.User.Password()
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(t.ProxyURL.User.Username()+":"+password))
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
	if host, port = u.Hostname(), u.Port(); port == "" {
		port = defaultPort(u.Scheme)
	}
	for i := range len(host) {
		switch c := host[i]; {
		case c >= utf8.RuneSelf:
			if ascii, err := idna.Lookup.ToASCII(host); err == nil {
				return ascii, port
			}
			return host, port
		case c == '%':
			return host, port // an IPv6 zone, whose case matters
		}
	}
	// A caller's dialer may encode anything in the name.
	if d.DialContext == nil && d.DialTLSContext == nil {
		host = strings.ToLower(host)
	}
	return host, port
}
