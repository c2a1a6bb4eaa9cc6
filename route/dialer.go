package route

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
	"github.com/sluice/sluice/route/signin"
)

// A DialFunc makes a connection.
type DialFunc func(ctx context.Context, network, addr string) (net.Conn, error)

// A Dialer makes links. Its fields must not change once it is in use.
type Dialer struct {
	Net            net.Dialer
	Resolver       Resolver // nil means Net's
	DialContext    DialFunc
	DialTLSContext DialFunc
	Health         *Health
	DNSCache       *DNSCache // may be nil

	TLSConfig        *tls.Config // from PrepareTLS
	HandshakeTimeout time.Duration
	Protocols        http.Protocols

	ConnectHeader     func(ctx context.Context, proxy *url.URL, target string) (http.Header, error)
	OnConnectResponse func(ctx context.Context, proxy *url.URL, req *http.Request, resp *http.Response) error
	MaxHeadBytes      int
	Logins            *signin.Memory
}

// A Link is a connection to an address, ready for its codec.
type Link struct {
	*socket.Wire
	TLS *tls.ConnectionState // nil in clear text
}

// Reached is where a dial ended up.
type Reached struct {
	Route
	// HasAlternative is set if the address has another route with no recent setback.
	HasAlternative bool
}

// visit connects through v's proxy, as many times as it takes to sign in.
func (d *Dialer) visit(ctx context.Context, v *visit, start func(*Link) error) (reached Reached, err error) {
	err = d.dialAfresh(ctx, &v.Target, func(ctx context.Context) error {
		reached, err = d.tryRoutes(ctx, v, start)
		for err == errRedial { // each follows a challenge, and the login limits those
			reached, err = d.tryRoutes(ctx, v, start)
		}
		return err
	})
	return reached, err
}

// tryRoutes connects by the first of v's IPs that works.
func (d *Dialer) tryRoutes(ctx context.Context, v *visit, start func(*Link) error) (Reached, error) {
	t := &v.Target
	v.contact = unreached
	connectCtx, cancel := d.withTimeout(ctx, t)
	defer cancel()
	routes, err := d.plan(connectCtx, t)
	if err != nil {
		return Reached{}, err
	}
	for {
		t.track(codec.PhaseConnect, routes[0].Peer())
		conn, winner, err := d.raceInTime(connectCtx, v, routes)
		if err != nil {
			return Reached{}, err
		}
		routes = slices.DeleteFunc(routes, func(r Route) bool { return r == winner })
		routes = d.Health.order(routes, Hop{})
		v.contact = max(v.contact, accepted)
		err = d.establish(ctx, v, winner, &Link{Wire: socket.NewWire(conn)}, start)
		if err == nil {
			d.Health.Clear(winner)
			return Reached{Route: winner, HasAlternative: len(routes) > 0 && d.Health.Of(routes[0]) == None}, nil
		}
		if err == errRedial {
			t.Prefer = winner.Hop // another of the proxy's machines would not know the nonce
		}
		if ctx.Err() == nil && (winner.Proxy == nil || cutOff(err)) {
			d.noteSetback(t, winner, Failed, err)
		}
		// A peer that answers, even with a bad certificate or a refusal, speaks for the host.
		if !cutOff(err) && ctx.Err() == nil {
			v.contact = rejected
		}
		if !cutOff(err) || len(routes) == 0 || connectCtx.Err() != nil {
			return Reached{}, err
		}
	}
}

// Connect opens a bare socket to addr by the first route that works. It is a [DialFunc].
func (d *Dialer) Connect(ctx context.Context, network, addr string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(addr)
	t := &Target{Address: Address{Host: host, Port: port}}
	switch {
	case network == "tcp" && err == nil:
	case d.DialContext != nil:
		return d.DialContext(ctx, network, addr)
	default:
		return d.Net.DialContext(ctx, network, addr)
	}
	ctx, cancel := d.withTimeout(ctx, t)
	defer cancel()
	routes, err := d.plan(ctx, t)
	if err != nil {
		return nil, err
	}
	conn, _, err := d.race(ctx, t, routes)
	return conn, err
}

// cutOff reports whether a handshake failed because the peer hung up or said nothing.
func cutOff(err error) bool {
	if op, ok := err.(*net.OpError); ok && (op.Op == "proxyconnect" || op.Op == "socks connect") {
		err = op.Err
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op == "read" || op.Op == "write"
	}
	return err == io.EOF || err == io.ErrUnexpectedEOF || err == io.ErrClosedPipe || err == codec.ErrHandshakeTimeout || err == errConnectTimeout
}

// OutOfFiles reports whether err comes from EMFILE or ENFILE. It goes by the
// text, since a [net.DNSError] keeps nothing else of its cause.
func OutOfFiles(err error) bool {
	return err != nil && strings.Contains(err.Error(), "too many open files")
}

// withTimeout applies Net.Timeout, unless the whole dial is left to the caller's function.
func (d *Dialer) withTimeout(ctx context.Context, t *Target) (context.Context, context.CancelFunc) {
	if d.Net.Timeout > 0 && d.choosesIP(t, t.ProxyURL) {
		return context.WithTimeout(ctx, d.Net.Timeout)
	}
	return ctx, func() {}
}

// connect opens r's socket. It is the only place where one is opened.
func (d *Dialer) connect(ctx context.Context, t *Target, r Route) (conn net.Conn, err error) {
	addr := r.Name
	if r.IP.IsValid() {
		addr = r.IP.String()
	}
	switch {
	case d.dialsOwnTLS(t, r.Proxy):
		conn, err = d.DialTLSContext.call(ctx, addr)
	case d.DialContext != nil:
		conn, err = d.DialContext.call(ctx, addr)
	default:
		conn, err = d.Net.DialContext(ctx, "tcp", addr)
	}
	if err == nil {
		return conn, nil
	}
	if ctx.Err() != context.Canceled && !OutOfFiles(err) {
		d.noteSetback(t, r, Failed, err)
	}
	return nil, r.hopError(err)
}

// call runs a caller's dial function. Its connection may depend on the context
// that it was given, so that context follows ctx only until the function returns.
func (dial DialFunc) call(ctx context.Context, addr string) (net.Conn, error) {
	own, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { cancel(ctx.Err()) })
	conn, err := dial(own, "tcp", addr)
	inTime := stop()
	switch {
	case conn == nil && err == nil:
		err = errors.New("sluice: the dial function returned (nil, nil)")
	case inTime:
	case err == nil:
		conn.Close()
		err = dialError(ctx.Err())
	case ctx.Err() == context.DeadlineExceeded:
		err = dialError(ctx.Err()) // the function saw only a cancel
	}
	if err != nil {
		cancel(err)
		return nil, err
	}
	return conn, nil
}

// establish builds the layers above a new socket, and closes it on failure.
func (d *Dialer) establish(ctx context.Context, v *visit, r Route, link *Link, start func(*Link) error) error {
	stop := context.AfterFunc(ctx, link.Abort)
	err := d.addLayers(ctx, v, r, link)
	if err == nil {
		err = start(link)
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		link.Abort()
	}
	return err
}

func (d *Dialer) addLayers(ctx context.Context, v *visit, r Route, link *Link) error {
	t := &v.Target
	peer := r.Peer()
	// A caller's own type of connection need not implement RemoteAddr, since net/http does not call it.
	if tcp, ok := link.Public().(*net.TCPConn); ok {
		peer = tcp.RemoteAddr()
	}
	if t.hopIsTLS(r.Proxy) {
		t.track(codec.PhaseTLS, peer)
	}
	var err error
	switch {
	case d.dialsOwnTLS(t, r.Proxy):
		err = adoptTLS(ctx, link)
	case t.hopIsTLS(r.Proxy):
		host, _ := d.hopVia(t, r.Proxy)
		err = d.handshake(ctx, link, host, t.HTTP1Only || r.Proxy != nil)
	}
	if err != nil {
		return r.hopError(err)
	}
	if r.Proxy == nil || t.forwardsVia(r.Proxy) {
		return nil
	}
	t.track(codec.PhaseProxy, peer)
	err = d.tunnel(ctx, v, r, link)
	if err != nil || !t.TLS {
		return err
	}
	t.track(codec.PhaseTLS, peer)
	return d.handshake(ctx, link, t.Host, t.HTTP1Only)
}
