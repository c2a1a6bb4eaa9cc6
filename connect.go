package sluice

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/h1"
	"github.com/sluice/sluice/codec/h2"
	"github.com/sluice/sluice/internal/alternative"
	"github.com/sluice/sluice/internal/stdlib"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
	"github.com/sluice/sluice/route/signin"
)

func (t *Transport) routeDialer() *route.Dialer {
	protocols := t.protocols()
	d := &route.Dialer{
		Resolver:          t.Resolver,
		DialContext:       t.DialContext,
		DialTLSContext:    t.DialTLSContext,
		TLSConfig:         route.PrepareTLS(t.TLSClientConfig, protocols.HTTP1(), protocols.HTTP2()),
		HandshakeTimeout:  t.TLSHandshakeTimeout,
		Protocols:         protocols,
		Health:            route.NewHealth(),
		ConnectHeader:     t.GetProxyConnectHeader,
		OnConnectResponse: t.OnProxyConnectResponse,
		MaxHeadBytes:      t.maxHeadBytes(),
		Logins:            signin.NewMemory(slices.Clone(t.ProxyAuth)),
	}
	if t.DNSCacheTTL > 0 {
		d.DNSCache = route.NewDNSCache(t.DNSCacheTTL)
	}
	if t.Dialer != nil {
		d.Net = *t.Dialer
	}
	// With the net.Dialer behind such a function in hand, sluice can race routes as it does for Dialer.
	if plain := stdlib.DialerOf(t.DialContext); plain != nil {
		d.Net = *plain
		d.DialContext = nil
	}
	if d.ConnectHeader == nil {
		header := t.ProxyConnectHeader.Clone()
		d.ConnectHeader = func(context.Context, *url.URL, string) (http.Header, error) { return header, nil }
	}
	return d
}

func (t *Transport) newPool() *pool.Pool {
	dialer := t.settings.dialer
	k := &connector{dialer: dialer, http1: t.http1Config(), http2: t.http2Config(), nextProtos: slices.Collect(maps.Keys(t.TLSNextProto))}
	config := pool.Config{
		MaxConnsPerHost: t.MaxConnsPerHost,
		MaxRequests:     t.MaxRequestsPerHost,
		MaxQueued:       t.MaxQueuedPerHost,
		MaxIdle:         t.MaxIdleConns,
		MaxIdlePerHost:  cmp.Or(t.MaxIdleConnsPerHost, defaultIdlePerHost),
		IdleTimeout:     max(cmp.Or(t.IdleConnTimeout, defaultIdleTimeout), 0),
		MaxLifetime:     t.MaxConnLifetime,
		KeepNoIdle:      t.MaxIdleConnsPerHost < 0 || t.MaxIdleConns < 0,
		SingleUse:       t.DisableKeepAlives,
		StrictStreams:   t.http2().StrictMaxConcurrentRequests,
		Balance:         t.Balance,
		Coalesce:        t.CoalesceConnections && trustsCertificateAlone(dialer.TLSConfig),
		Dial:            k.dial,
		Lookup:          dialer.Lookup,
		Health:          dialer.Health,
	}
	if t.settings.alternative != nil {
		config.Alternative = t.settings.alternative
	}
	if hook := t.OnConnEvent; hook != nil {
		config.OnEvent = func(e pool.Event) { hook(exportEvent(e)) }
	}
	return pool.New(config)
}

// trustsCertificateAlone reports whether a handshake decides nothing but that
// the certificate covers the host, so that coalescing may skip it.
func trustsCertificateAlone(config *tls.Config) bool {
	return !config.InsecureSkipVerify && config.ServerName == "" &&
		len(config.Certificates) == 0 && config.GetClientCertificate == nil &&
		config.VerifyPeerCertificate == nil && config.VerifyConnection == nil
}

// A connector is the one place that chooses a connection's codec.
type connector struct {
	dialer     *route.Dialer
	http1      h1.Config
	http2      h2.Config
	nextProtos []string // the keys of TLSNextProto
}

func (k *connector) dial(ctx context.Context, t *route.Target, owner codec.Owner) (codec.Conn, route.Reached, error) {
	var conn codec.Conn
	reached, err := k.dialer.Dial(ctx, t, func(link *route.Link) (err error) {
		conn, err = k.start(t, link, owner)
		return err
	})
	return conn, reached, err
}

// start speaks HTTP/2 if both sides know to. Otherwise, like net/http, it tries
// HTTP/1, whatever Protocols says and whatever private name ALPN gave it.
func (k *connector) start(t *route.Target, link *route.Link, owner codec.Owner) (codec.Conn, error) {
	negotiated := ""
	if link.TLS != nil {
		negotiated = link.TLS.NegotiatedProtocol
	}
	priorKnowledge := !t.TLS && link.TLS == nil && t.Forecast == route.Multiplexed
	switch {
	case priorKnowledge, negotiated == "h2" && k.dialer.Protocols.HTTP2() && !t.HTTP1Only:
		return h2.NewConn(link.Wire, link.TLS, &k.http2, owner)
	case negotiated != "" && slices.Contains(k.nextProtos, negotiated):
		return nil, fmt.Errorf("sluice: server negotiated protocol %q, and functions in TLSNextProto are not called", negotiated)
	}
	return h1.NewConn(link.Wire, link.TLS, &k.http1), nil
}

func init() {
	alternative.Offer = func(t http.RoundTripper, build alternative.Builder) bool {
		return t.(*Transport).offered.CompareAndSwap(nil, &build)
	}
}

// startAlternative builds the protocol that t has been offered, if any, and refuses later offers.
func (t *Transport) startAlternative(dialer *route.Dialer) alternative.Protocol {
	build := t.offered.Swap(new(alternative.Builder))
	// A caller's dial function decides where bytes go, and an alternative would go round it.
	if build == nil || dialer.DialContext != nil || dialer.DialTLSContext != nil {
		return nil
	}
	return directOnly{(*build)(dialer)}
}

// directOnly keeps an alternative from clear text, proxies and upgrades.
type directOnly struct{ alternative.Protocol }

func (p directOnly) Due(addr route.Address, via route.Hop) bool {
	return addr.IsDirectTLS() && p.Protocol.Due(addr, via)
}

func (p directOnly) Observe(origin route.Address, resp *http.Response) bool {
	return origin.IsDirectTLS() && p.Protocol.Observe(origin, resp)
}
