package sluice

import (
	"context"
	"maps"
	"net"
	"net/http"
	"reflect"
	"slices"

	"github.com/sluice/sluice/internal/stdlib"
)

// From returns a transport with a copy of src's configuration, and none of its
// connections or registered protocols. Finish configuring src first.
func From(src *http.Transport) *Transport { return sharingFieldsOf(src).Clone() }

// sharingFieldsOf is From without the deep copy. It avoids src.Clone, which
// would set up net/http's HTTP/2 and so modify src's TLS configuration.
func sharingFieldsOf(src *http.Transport) *Transport {
	t := new(Transport)
	copyFields(t, src)
	t.HTTP2 = stdlib.HTTP2Config(src)
	//lint:ignore SA1019 programs still set these.
	dial, dialTLS := src.Dial, src.DialTLS
	if t.DialContext == nil && dial != nil {
		t.DialContext = ignoringContext(dial)
	}
	if t.DialTLSContext == nil && dialTLS != nil {
		t.DialTLSContext = ignoringContext(dialTLS)
	}
	return t
}

func ignoringContext(dial func(network, addr string) (net.Conn, error)) func(context.Context, string, string) (net.Conn, error) {
	return func(_ context.Context, network, addr string) (net.Conn, error) { return dial(network, addr) }
}

// Clone returns a transport with a deep copy of t's exported fields and a pool of its own.
func (t *Transport) Clone() *Transport {
	clone := new(Transport)
	copyFields(clone, t)
	clone.TLSClientConfig = t.TLSClientConfig.Clone()
	clone.TLSNextProto = maps.Clone(t.TLSNextProto)
	clone.ProxyConnectHeader = t.ProxyConnectHeader.Clone()
	clone.HTTP2 = copyOf(t.HTTP2)
	clone.Protocols = copyOf(t.Protocols)
	clone.Dialer = copyOf(t.Dialer)
	clone.ProxyAuth = slices.Clone(t.ProxyAuth)
	clone.Decoders = slices.Clone(t.Decoders)
	return clone
}

// copyFields sets each exported field of dst to src's field of the same name, if it has one.
func copyFields[D, S Transport | http.Transport](dst *D, src *S) {
	for field, to := range reflect.ValueOf(dst).Elem().Fields() {
		if from := reflect.ValueOf(src).Elem().FieldByName(field.Name); field.IsExported() && from.IsValid() {
			to.Set(from)
		}
	}
}

func copyOf[T any](p *T) *T {
	if p == nil {
		return nil
	}
	return new(*p)
}
