package route

import (
	"context"
	"net"
	"net/netip"
	"net/url"
	"strconv"

	"github.com/sluice/sluice/codec"
)

// A Route is one way to reach an address: a proxy, if any, and an IP.
type Route struct {
	Proxy *url.URL // nil if the route is direct
	Hop
}

// A Hop is where a route's socket connects. It tells routes apart.
type Hop struct {
	Name string         // "host:port" of the proxy or, if there is none, the origin
	IP   netip.AddrPort // zero if the caller's dial function chooses it
}

func (d *Dialer) lookUpWithTimeout(ctx context.Context, t *Target) ([]Route, error) {
	ctx, cancel := d.withTimeout(ctx, t)
	defer cancel()
	return d.routesVia(ctx, t, t.ProxyURL)
}

// plan returns the routes that a dial tries, best first.
func (d *Dialer) plan(ctx context.Context, t *Target) ([]Route, error) {
	routes := t.Routes
	if routes == nil {
		var err error
		routes, err = d.routesVia(ctx, t, t.ProxyURL)
		if err != nil {
			return nil, err
		}
	}
	return d.Health.order(routes, t.Prefer), nil
}

// routesVia returns the routes to t through one proxy, or through none.
func (d *Dialer) routesVia(ctx context.Context, t *Target, proxy *url.URL) ([]Route, error) {
	host, portText := d.hopVia(t, proxy)
	r := Route{Proxy: proxy, Hop: Hop{Name: net.JoinHostPort(host, portText)}}
	if !d.choosesIP(t, proxy) {
		return []Route{r}, nil
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, r.hopError(dialError(&net.AddrError{Err: "invalid port", Addr: portText}))
	}
	t.track(codec.PhaseDNS, nil)
	ips, err := d.ipsOf(ctx, t, host)
	if err != nil {
		return nil, r.hopError(dialError(err))
	}
	routes := make([]Route, len(ips))
	for i, ip := range ips {
		r.IP = netip.AddrPortFrom(ip, uint16(port))
		routes[i] = r
	}
	return routes, nil
}

// choosesIP reports whether sluice resolves the first hop, rather than the caller's dial function.
func (d *Dialer) choosesIP(t *Target, proxy *url.URL) bool {
	host, _ := d.hopVia(t, proxy)
	return host != "" && !d.dialsOwnTLS(t, proxy) && (d.DialContext == nil || d.Resolver != nil)
}

func dialError(err error) error { return &net.OpError{Op: "dial", Net: "tcp", Err: err} }

// hopError marks a failure to reach a proxy, so that it is not taken for the origin's.
func (r Route) hopError(err error) error {
	if r.Proxy == nil {
		return err
	}
	return &net.OpError{Op: "proxyconnect", Net: "tcp", Err: err}
}
