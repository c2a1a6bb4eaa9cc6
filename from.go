package sluice

import (
	"context"
	"maps"
	"net"
	"net/http"
	"slices"
)

// From returns a transport with a copy of src's configuration, and none of its
// connections or registered protocols. Finish configuring src first.
func From(src *http.Transport) *Transport {
	// src.Clone would set up net/http's HTTP/2, which modifies src's TLS configuration.
	shallow := &Transport{
		Proxy:                  src.Proxy,
		OnProxyConnectResponse: src.OnProxyConnectResponse,
		DialContext:            src.DialContext,
		DialTLSContext:         src.DialTLSContext,
		TLSClientConfig:        src.TLSClientConfig,
		TLSHandshakeTimeout:    src.TLSHandshakeTimeout,
		DisableKeepAlives:      src.DisableKeepAlives,
		DisableCompression:     src.DisableCompression,
		MaxIdleConns:           src.MaxIdleConns,
		MaxIdleConnsPerHost:    src.MaxIdleConnsPerHost,
		MaxConnsPerHost:        src.MaxConnsPerHost,
		IdleConnTimeout:        src.IdleConnTimeout,
		ResponseHeaderTimeout:  src.ResponseHeaderTimeout,
		ExpectContinueTimeout:  src.ExpectContinueTimeout,
		TLSNextProto:           src.TLSNextProto,
		ProxyConnectHeader:     src.ProxyConnectHeader,
		GetProxyConnectHeader:  src.GetProxyConnectHeader,
		MaxResponseHeaderBytes: src.MaxResponseHeaderBytes,
		WriteBufferSize:        src.WriteBufferSize,
		ReadBufferSize:         src.ReadBufferSize,
		ForceAttemptHTTP2:      src.ForceAttemptHTTP2,
		HTTP2:                  http2ConfigOf(src),
		Protocols:              src.Protocols,
	}
	//lint:ignore SA1019 programs still set these.
	dial, dialTLS := src.Dial, src.DialTLS
	if shallow.DialContext == nil && dial != nil {
		shallow.DialContext = ignoringContext(dial)
	}
	if shallow.DialTLSContext == nil && dialTLS != nil {
		shallow.DialTLSContext = ignoringContext(dialTLS)
	}
	return shallow.Clone()
}

func ignoringContext(dial func(network, addr string) (net.Conn, error)) func(context.Context, string, string) (net.Conn, error) {
	return func(_ context.Context, network, addr string) (net.Conn, error) { return dial(network, addr) }
}

// Clone returns a transport with a deep copy of t's exported fields and a pool of its own.
func (t *Transport) Clone() *Transport {
	return &Transport{
		Proxy:                  t.Proxy,
		OnProxyConnectResponse: t.OnProxyConnectResponse,
		DialContext:            t.DialContext,
		DialTLSContext:         t.DialTLSContext,
		TLSClientConfig:        t.TLSClientConfig.Clone(),
		TLSHandshakeTimeout:    t.TLSHandshakeTimeout,
		DisableKeepAlives:      t.DisableKeepAlives,
		DisableCompression:     t.DisableCompression,
		MaxIdleConns:           t.MaxIdleConns,
		MaxIdleConnsPerHost:    t.MaxIdleConnsPerHost,
		MaxConnsPerHost:        t.MaxConnsPerHost,
		IdleConnTimeout:        t.IdleConnTimeout,
		ResponseHeaderTimeout:  t.ResponseHeaderTimeout,
		ExpectContinueTimeout:  t.ExpectContinueTimeout,
		TLSNextProto:           maps.Clone(t.TLSNextProto),
		ProxyConnectHeader:     t.ProxyConnectHeader.Clone(),
		GetProxyConnectHeader:  t.GetProxyConnectHeader,
		MaxResponseHeaderBytes: t.MaxResponseHeaderBytes,
		WriteBufferSize:        t.WriteBufferSize,
		ReadBufferSize:         t.ReadBufferSize,
		ForceAttemptHTTP2:      t.ForceAttemptHTTP2,
		HTTP2:                  copyOf(t.HTTP2),
		Protocols:              copyOf(t.Protocols),

		Dialer:              copyOf(t.Dialer),
		Resolver:            t.Resolver,
		Balance:             t.Balance,
		CoalesceConnections: t.CoalesceConnections,
		MaxConnLifetime:     t.MaxConnLifetime,
		MaxQueuedPerHost:    t.MaxQueuedPerHost,
		BodyIdleTimeout:     t.BodyIdleTimeout,
		Decoders:            slices.Clone(t.Decoders),
		LeakStacks:          t.LeakStacks,
		OnConnEvent:         t.OnConnEvent,
	}
}

func copyOf[T any](p *T) *T {
	if p == nil {
		return nil
	}
	return new(*p)
}
