package http3

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net/netip"
	"reflect"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

const (
	alpn = "h3"
	// attemptLimit bounds the look-up of an endpoint, and the handshake with one IP. No request waits for either.
	attemptLimit = 5 * time.Second
	// maxAttempts is how many IPs one dial tries. The next dial starts with the others.
	maxAttempts = 4
)

var quicConfig = &quic.Config{
	// The shorter of the two sides' idle timeouts applies. This one is about
	// what TCP takes to give up, so that it is the server's that decides.
	MaxIdleTimeout:  15 * time.Minute,
	KeepAlivePeriod: 10 * time.Second,
	// Each stream's window bounds memory. A small one for the connection would let unread responses block the others.
	InitialConnectionReceiveWindow: 1 << 30,
	MaxConnectionReceiveWindow:     1 << 30,
	MaxIncomingStreams:             -1,
	// If a path stopped carrying the larger packets, uploads would stall while pings still passed.
	DisablePathMTUDiscovery: true,
}

// A candidate is one IP of an endpoint.
type candidate struct {
	endpoint
	ip netip.AddrPort
}

// Dial connects to the first of origin's endpoints that works.
func (p *protocol) Dial(ctx context.Context, origin route.Address, via route.Hop, owner codec.Owner) (codec.Conn, error) {
	to := path{origin, via}
	failures := p.noteDial(to)
	ctx, takeBack := borrowValues(ctx)
	defer takeBack()
	candidates, err := p.candidates(ctx, to)
	for i := 0; i < min(len(candidates), maxAttempts) && ctx.Err() == nil; i++ {
		var c *conn
		c, err = p.connect(ctx, to, candidates[(failures*maxAttempts+i)%len(candidates)])
		if err == nil {
			c.start(owner)
			p.add(c)
			p.retireWithdrawn(origin)
			return c, nil
		}
	}
	if ctx.Err() == nil {
		p.noteFailure(to, 0)
	}
	return nil, fmt.Errorf("http3: %w", cmp.Or(ctx.Err(), err, errWithdrawn))
}

// candidates looks a path's endpoints up. Its error is the last look-up's that failed.
func (p *protocol) candidates(ctx context.Context, to path) (found []candidate, err error) {
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	for _, e := range p.endpoints(to.origin) {
		host := cmp.Or(e.host, to.origin.Host)
		if host == to.origin.Host && to.via.IP.IsValid() {
			port, _ := strconv.ParseUint(e.port, 10, 16) // it has been checked
			found = append(found, candidate{e, netip.AddrPortFrom(to.via.IP.Addr(), uint16(port))})
			continue
		}
		routes, lookupErr := p.dialer.Lookup(ctx, &route.Target{Address: route.Address{Host: host, Port: e.port, TLS: true}})
		err = cmp.Or(lookupErr, err)
		for _, r := range routes {
			found = append(found, candidate{e, r.IP})
		}
	}
	return found, err
}

// connect returns a connection that is ready for requests.
func (p *protocol) connect(ctx context.Context, to path, at candidate) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	s, err := dialSocket(ctx, p.dialer.Net, at.ip)
	if err != nil {
		return nil, err
	}
	c := &conn{protocol: p, path: to, endpoint: at.endpoint, socket: s, transport: &quic.Transport{Conn: s}, opened: time.Now()}
	// Dial, unlike DialEarly, sends no 0-RTT data.
	c.quic, err = c.transport.Dial(ctx, s.RemoteAddr(), p.tlsConfig(to.origin), quicConfig)
	if err == nil {
		stop := context.AfterFunc(ctx, func() { c.quic.CloseWithError(codeNoError, "") })
		err = c.exchangeSettings()
		if err == nil {
			err = c.awaitAcceptance(ctx)
		}
		if !stop() {
			err = context.Cause(ctx)
		}
	}
	if err != nil {
		c.disconnect()
		return nil, fmt.Errorf("handshake with %v: %w", at.ip, err)
	}
	return c, nil
}

// awaitAcceptance lets the server refuse the client's certificate, which it sees
// after the client's handshake has ended and perhaps after sending its settings.
func (c *conn) awaitAcceptance(ctx context.Context) error {
	c.sleep(c.quic.ConnectionStats().SmoothedRTT)
	// The first packet may be the refusal itself.
	for range 2 {
		if err := c.echo(ctx); err != nil {
			return err
		}
	}
	return context.Cause(c.quic.Context())
}

// tlsConfig checks the certificate for the origin, wherever the endpoint is (RFC 7838, section 2.1).
func (p *protocol) tlsConfig(origin route.Address) *tls.Config {
	config := p.dialer.TLSConfig.Clone()
	if config.ServerName == "" {
		config.ServerName, _, _ = strings.Cut(origin.Host, "%") // without an IPv6 zone
	}
	config.NextProtos = []string{alpn}
	config.ClientSessionCache = nil // QUIC's tickets would displace TCP's
	return config
}

// borrowedValues shows a dial the values of the request that prompted it, which
// a guard or a resolver may need, but not its trace: the request is not waiting.
type borrowedValues struct {
	context.Context
	source *atomic.Pointer[context.Context]
}

// borrowValues returns a context that ends with ctx. QUIC keeps it for as long
// as the connection, so takeBack makes it let go of the request.
func borrowValues(ctx context.Context) (_ context.Context, takeBack func()) {
	own, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, cancel)
	b := borrowedValues{own, new(atomic.Pointer[context.Context])}
	b.source.Store(&ctx)
	return b, func() {
		stop()
		cancel()
		b.source.Store(nil)
	}
}

func (b borrowedValues) Value(key any) any {
	source := b.source.Load()
	if source == nil || key == nil {
		return nil
	}
	switch reflect.TypeOf(key).PkgPath() {
	case "net/http/httptrace", "internal/nettrace":
		return nil
	}
	return (*source).Value(key)
}
