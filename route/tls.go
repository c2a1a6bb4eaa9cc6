package route

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http/httptrace"
	"reflect"
	"slices"
	"strings"

	"github.com/sluice/sluice/codec"
)

const (
	alpnHTTP1 = "http/1.1"
	alpnHTTP2 = "h2"
)

// PrepareTLS returns a copy of base, which may be nil, that offers the given protocols.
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
	return config
}

// handshake puts a TLS layer on top of link.
func (d *Dialer) handshake(ctx context.Context, link *Link, host string, http1Only bool) error {
	config := d.TLSConfig.Clone()
	if config.ServerName == "" {
		// An IPv6 zone names an interface of this machine, which no certificate knows.
		config.ServerName, _, _ = strings.Cut(host, "%")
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
	return refuseHiddenHTTP2(ctx, link.Public())
}

type handshaker interface{ HandshakeContext(context.Context) error }

var errHiddenHTTP2 = errors.New("sluice: the server spoke HTTP/2; a connection from DialTLSContext needs the method " +
	"ConnectionState() tls.ConnectionState to use it")

// refuseHiddenHTTP2 fails a connection that has negotiated HTTP/2 but says so
// in a type of its own, as forks of crypto/tls do. It would be sent HTTP/1,
// and many servers would hang up with no hint of the cause.
func refuseHiddenHTTP2(ctx context.Context, conn net.Conn) error {
	fork, ok := conn.(handshaker)
	method := reflect.ValueOf(conn).MethodByName("ConnectionState")
	if !ok || !method.IsValid() {
		return nil
	}
	signature := method.Type()
	if signature.NumIn() != 0 || signature.NumOut() != 1 || signature.Out(0).Kind() != reflect.Struct {
		return nil
	}
	if err := fork.HandshakeContext(ctx); err != nil {
		return err
	}
	if method.Call(nil)[0].FieldByName("NegotiatedProtocol").String() == alpnHTTP2 {
		return errHiddenHTTP2
	}
	return nil
}

func finishHandshake(ctx context.Context, link *Link, conn secureConn) (err error) {
	trace := httptrace.ContextClientTrace(ctx)
	if trace != nil && trace.TLSHandshakeStart != nil {
		trace.TLSHandshakeStart()
	}
	if h, ok := conn.(handshaker); ok {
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
