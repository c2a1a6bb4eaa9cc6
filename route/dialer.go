package route

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

// A DialFunc makes a connection.
type DialFunc func(ctx context.Context, network, addr string) (net.Conn, error)

// A Resolver finds a host's IP addresses. [*net.Resolver] is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// A Dialer makes links. Its fields must not change once it is in use.
type Dialer struct {
	Net            net.Dialer
	Resolver       Resolver // nil means Net's
	DialContext    DialFunc
	DialTLSContext DialFunc

	TLSConfig        *tls.Config // from PrepareTLS
	HandshakeTimeout time.Duration
	HTTP1, HTTP2     bool
	UnencryptedHTTP2 bool
	PermitWeakHTTP2  bool

	ConnectHeader     func(ctx context.Context, proxy *url.URL, target string) (http.Header, error)
	OnConnectResponse func(ctx context.Context, proxy *url.URL, req *http.Request, resp *http.Response) error
	MaxHeadBytes      int

	setbacks setbacks
}

// A Link is a connection to an address, ready for its codec.
type Link struct {
	*socket.Wire
	TLS   *tls.ConnectionState // nil in clear text
	HTTP2 bool
	Route netip.AddrPort // of the first hop; zero if the caller's dialer chose it
	// HasAlternative reports whether the host has another route, with no recent setback.
	HasAlternative bool
}

func (d *Dialer) dialsOwnTLS(t *Target) bool { return d.DialTLSContext != nil && t.firstHopIsTLS() }

// Resolves reports whether t's routes are IPs, rather than left to the caller's dialer.
func (d *Dialer) Resolves(t *Target) bool {
	host, _ := d.FirstHop(t)
	return host != "" && !d.dialsOwnTLS(t) && (d.DialContext == nil || d.Resolver != nil)
}

// Dial connects to t by the first route that works.
func (d *Dialer) Dial(ctx context.Context, t Target) (*Link, error) {
	if !d.Resolves(&t) {
		host, port := d.FirstHop(&t)
		conn, err := d.connect(ctx, net.JoinHostPort(host, port), d.dialsOwnTLS(&t))
		if err != nil {
			return nil, t.hopError(err)
		}
		return d.establish(ctx, &t, &Link{Wire: socket.NewWire(conn)})
	}

	connectCtx, cancel := d.withTimeout(ctx)
	defer cancel()
	routes, err := d.routes(connectCtx, &t)
	if err != nil {
		return nil, t.hopError(err)
	}
	for {
		conn, winner, err := d.race(connectCtx, routes)
		if err != nil {
			return nil, t.hopError(err)
		}
		routes = slices.DeleteFunc(routes, func(r netip.AddrPort) bool { return r == winner })
		link, err := d.establish(ctx, &t, &Link{Wire: socket.NewWire(conn), Route: winner})
		if err == nil {
			d.setbacks.forget(winner)
			link.HasAlternative = d.setbacks.sort(routes) > 0
			return link, nil
		}
		if ctx.Err() != nil || !blamesRoute(err) {
			return nil, err
		}
		d.setbacks.note(winner, failed)
		if len(routes) == 0 || connectCtx.Err() != nil {
			return nil, err
		}
		d.setbacks.sort(routes)
	}
}

// Blame makes link's route the last to be tried.
func (d *Dialer) Blame(link *Link) { d.setbacks.note(link.Route, failed) }

// blamesRoute reports whether another IP might do better. A peer that
// answers, even with a bad certificate or a refusal, speaks for the host.
func blamesRoute(err error) bool {
	if op, ok := err.(*net.OpError); ok && (op.Op == "proxyconnect" || op.Op == "socks connect") {
		err = op.Err
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op == "read" || op.Op == "write"
	}
	return err == io.EOF || err == io.ErrUnexpectedEOF || err == io.ErrClosedPipe || err == codec.ErrHandshakeTimeout
}

func (d *Dialer) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if d.Net.Timeout > 0 {
		return context.WithTimeout(ctx, d.Net.Timeout)
	}
	return ctx, func() {}
}

// connect makes one connection to addr.
func (d *Dialer) connect(ctx context.Context, addr string, ownTLS bool) (net.Conn, error) {
	dial := d.DialContext
	if ownTLS {
		dial = d.DialTLSContext
	} else if dial == nil {
		dial = d.Net.DialContext
	}
	conn, err := dial(ctx, "tcp", addr)
	if conn == nil && err == nil {
		err = errors.New("sluice: the dial function returned (nil, nil)")
	}
	return conn, err
}

// hopError marks a failure to reach a proxy, so that it is not taken for the origin's.
func (t *Target) hopError(err error) error {
	if t.ProxyURL == nil {
		return err
	}
	return &net.OpError{Op: "proxyconnect", Net: "tcp", Err: err}
}

// establish builds the layers above a new socket, and closes it on failure.
func (d *Dialer) establish(ctx context.Context, t *Target, link *Link) (*Link, error) {
	stop := context.AfterFunc(ctx, link.Abort)
	err := d.addLayers(ctx, t, link)
	if err == nil && t.Start != nil {
		err = t.Start(link)
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		link.Abort()
		return nil, err
	}
	return link, nil
}

func (d *Dialer) addLayers(ctx context.Context, t *Target, link *Link) error {
	if t.firstHopIsTLS() {
		var err error
		if host, _ := d.FirstHop(t); d.DialTLSContext != nil {
			err = adoptTLS(ctx, link)
		} else {
			err = d.handshake(ctx, link, host, t.HTTP1Only || t.ProxyURL != nil)
		}
		if err != nil {
			return t.hopError(err)
		}
	}
	if t.ProxyURL != nil && !t.Forwards {
		if err := d.tunnel(ctx, t, link); err != nil {
			return err
		}
		if t.TLS {
			if err := d.handshake(ctx, link, t.Host, t.HTTP1Only); err != nil {
				return err
			}
		}
	}
	return d.chooseProtocol(t, link)
}
