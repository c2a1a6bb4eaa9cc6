package sluice

import (
	"cmp"
	"context"
	"net/http"
	"net/url"

	"github.com/sluice/sluice/codec/h1"
	"github.com/sluice/sluice/codec/h2"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

func (t *Transport) routeDialer() *route.Dialer {
	protocols := t.protocols()
	d := &route.Dialer{
		Resolver:          t.Resolver,
		DialContext:       t.DialContext,
		DialTLSContext:    t.DialTLSContext,
		TLSConfig:         route.PrepareTLS(t.TLSClientConfig, protocols.HTTP1(), protocols.HTTP2()),
		HandshakeTimeout:  t.TLSHandshakeTimeout,
		HTTP1:             protocols.HTTP1(),
		HTTP2:             protocols.HTTP2(),
		UnencryptedHTTP2:  protocols.UnencryptedHTTP2(),
		PermitWeakHTTP2:   t.http2().PermitProhibitedCipherSuites,
		ConnectHeader:     t.GetProxyConnectHeader,
		OnConnectResponse: t.OnProxyConnectResponse,
		MaxHeadBytes:      t.maxHeadBytes(),
	}
	if t.Dialer != nil {
		d.Net = *t.Dialer
	}
	if d.ConnectHeader == nil {
		header := t.ProxyConnectHeader.Clone()
		d.ConnectHeader = func(context.Context, *url.URL, string) (http.Header, error) { return header, nil }
	}
	return d
}

func (t *Transport) newPool() *pool.Pool {
	h2Config, dialer := t.http2(), t.settings.dialer
	config := pool.Config{
		MaxConnsPerHost: t.MaxConnsPerHost,
		MaxQueued:       t.MaxQueuedPerHost,
		MaxIdle:         t.MaxIdleConns,
		MaxIdlePerHost:  cmp.Or(t.MaxIdleConnsPerHost, defaultIdlePerHost),
		IdleTimeout:     max(cmp.Or(t.IdleConnTimeout, defaultIdleTimeout), 0),
		MaxLifetime:     t.MaxConnLifetime,
		KeepNoIdle:      t.MaxIdleConnsPerHost < 0 || t.MaxIdleConns < 0,
		SingleUse:       t.DisableKeepAlives,
		StrictStreams:   h2Config.StrictMaxConcurrentRequests,
	}
	config.Dial = (&connector{dialer: dialer, http1: t.http1Config(), http2: t.http2Config()}).dial
	config.Dialer = dialer
	if t.Balance {
		config.Lookup = dialer.Lookup
	}
	config.Coalesce = t.CoalesceConnections && !dialer.TLSConfig.InsecureSkipVerify && dialer.TLSConfig.ServerName == "" &&
		!route.DecidesPerHandshake(dialer.TLSConfig)
	if hook := t.OnConnEvent; hook != nil {
		config.OnEvent = func(e pool.Event) { hook(exportEvent(e)) }
	}
	return pool.New(config)
}

// A connector is the one place that chooses a connection's codec.
type connector struct {
	dialer *route.Dialer
	http1  h1.Config
	http2  h2.Config
}

func (k *connector) dial(ctx context.Context, t route.Target, c *pool.Conn) error {
	t.Start = func(link *route.Link) (err error) {
		if c.Link = link; link.HTTP2 {
			c.Codec, err = h2.NewConn(link.Wire, link.TLS, &k.http2, c)
		} else {
			c.Codec = h1.NewConn(link.Wire, link.TLS, &k.http1)
		}
		return err
	}
	_, err := k.dialer.Dial(ctx, t)
	return err
}
