package route

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http/httptrace"
	"slices"
	"strings"

	"github.com/sluice/sluice/codec"
)

const (
	alpnHTTP1 = "http/1.1"
	alpnHTTP2 = "h2"
	// sessionCacheSize is how many hosts' TLS sessions are kept.
	sessionCacheSize = 1024
)

// DecidesPerHandshake reports whether config makes a security decision that
// skipping a handshake, by resumption or coalescing, would bypass.
func DecidesPerHandshake(config *tls.Config) bool {
	return len(config.Certificates) > 0 || config.GetClientCertificate != nil ||
		config.VerifyPeerCertificate != nil || config.VerifyConnection != nil
}

// PrepareTLS returns a copy of base, which may be nil, that offers the given
// protocols and resumes sessions where that is safe.
func PrepareTLS(base *tls.Config, http1, http2 bool) *tls.Config {
	config := base.Clone()
	if config == nil {
		config = &tls.Config{}
	}
	protos := slices.DeleteFunc(slices.Clone(config.NextProtos), func(p string) bool {
		return p == alpnHTTP2 && !http2 || p == alpnHTTP1 && !http1
	})
	if http2 && !slices.Contains(protos, alpnHTTP2) {
		protos = slices.Insert(protos, 0, alpnHTTP2)
	}
	if http2 && http1 && !slices.Contains(protos, alpnHTTP1) {
		protos = append(protos, alpnHTTP1)
	}
	config.NextProtos = protos
	if config.ClientSessionCache == nil && !config.SessionTicketsDisabled && !DecidesPerHandshake(config) {
		config.ClientSessionCache = tls.NewLRUClientSessionCache(sessionCacheSize)
	}
	return config
}

// handshake puts a TLS layer on top of link.
func (d *Dialer) handshake(ctx context.Context, link *Link, host string, http1Only bool) error {
	config := d.TLSConfig.Clone()
	if config.ServerName == "" {
		config.ServerName = host
	}
	if http1Only {
		config.NextProtos = nil
	}
	if d.HandshakeTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, d.HandshakeTimeout, codec.ErrHandshakeTimeout)
		defer cancel()
	}
	conn := tls.Client(link.Conn, config)
	link.Conn = conn
	return finishHandshake(ctx, link, conn)
}

// A secureConn is a *tls.Conn, or something like one from the caller's dialer.
type secureConn interface{ ConnectionState() tls.ConnectionState }

// adoptTLS learns the state of a connection from DialTLSContext.
func adoptTLS(ctx context.Context, link *Link) error {
	if conn, ok := link.Public().(secureConn); ok {
		return finishHandshake(ctx, link, conn)
	}
	return nil
}

func finishHandshake(ctx context.Context, link *Link, conn secureConn) (err error) {
	trace := httptrace.ContextClientTrace(ctx)
	if trace != nil && trace.TLSHandshakeStart != nil {
		trace.TLSHandshakeStart()
	}
	if h, ok := conn.(interface{ HandshakeContext(context.Context) error }); ok {
		err = h.HandshakeContext(ctx)
	}
	var state tls.ConnectionState
	if err == nil {
		state = conn.ConnectionState()
		link.TLS = &state
	} else if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if trace != nil && trace.TLSHandshakeDone != nil {
		trace.TLSHandshakeDone(state, err)
	}
	return err
}

// chooseProtocol sets link.HTTP2, or fails if the peer chose what we cannot or may not speak.
func (d *Dialer) chooseProtocol(t *Target, link *Link) error {
	negotiated := ""
	if link.TLS != nil {
		negotiated = link.TLS.NegotiatedProtocol
	}
	switch {
	case negotiated == alpnHTTP2 && d.HTTP2 && !t.HTTP1Only:
		link.HTTP2 = true
		if !d.PermitWeakHTTP2 && !fitForHTTP2(link.TLS) {
			return fmt.Errorf("sluice: server chose HTTP/2 over %s with %s, which HTTP/2 prohibits; see HTTP2.PermitProhibitedCipherSuites",
				tls.VersionName(link.TLS.Version), tls.CipherSuiteName(link.TLS.CipherSuite))
		}
	case negotiated != "" && !strings.HasPrefix(negotiated, "http/1."):
		return fmt.Errorf("sluice: server negotiated protocol %q, which is not enabled or not supported", negotiated)
	case !t.TLS && link.TLS == nil && t.Forecast == ExpectHTTP2:
		link.HTTP2 = true
	case t.TLS && !d.HTTP1 && d.HTTP2 && !t.HTTP1Only:
		return errors.New("sluice: server did not negotiate HTTP/2, and Protocols excludes HTTP/1")
	}
	return nil
}

// fitForHTTP2 applies RFC 9113, section 9.2: TLS 1.2 or later, with ephemeral
// keys and an AEAD cipher. A caller's own connection may not report these.
func fitForHTTP2(state *tls.ConnectionState) bool {
	if state.Version == 0 || state.Version >= tls.VersionTLS13 {
		return true
	}
	suite := tls.CipherSuiteName(state.CipherSuite)
	return state.Version == tls.VersionTLS12 && strings.HasPrefix(suite, "TLS_ECDHE_") &&
		(strings.Contains(suite, "_GCM_") || strings.Contains(suite, "_CHACHA20_"))
}
