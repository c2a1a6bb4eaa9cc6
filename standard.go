package sluice

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"sync"

	"github.com/sluice/sluice/internal/stdlib"
	"github.com/sluice/sluice/route"
)

// Standard returns a real [*http.Transport] whose requests t carries, for code
// that needs that type. Every call returns the same one.
//
//	http.DefaultTransport = sluice.New().Standard()
//
// Its fields start as t's, so configure t first. Changes to them take effect
// until the first request.
//
// net/http keeps two things for itself: WebSocket upgrades over https, and any
// Clone of the result. Those use the same TLS settings, proxy, Dialer and
// Resolver, but they are not accelerated, and t's methods do not apply to them.
// Of a list in Proxies they use only the first, and they sign in only with Basic.
func (t *Transport) Standard() *http.Transport {
	t.registerMu.Lock()
	defer t.registerMu.Unlock()
	if t.front.Load() == nil {
		t.front.Store(t.newFront())
	}
	return t.front.Load().standard
}

// A front is the http.Transport that Standard puts before a Transport.
type front struct {
	standard       *http.Transport
	initial        *Transport // standard's first settings, which show what has been changed since
	followsProxies bool       // standard's first Proxy was made from Proxies
}

func (t *Transport) newFront() *front {
	standard := new(http.Transport)
	copyFields(standard, t)
	// The next three make net/http, where it acts by itself, do as t would.
	standard.DialContext = t.dialForStandard()
	standard.ForceAttemptHTTP2 = t.attemptsHTTP2()
	standard.IdleConnTimeout = cmp.Or(t.IdleConnTimeout, defaultIdleTimeout)
	followsProxies := t.Proxies != nil && t.Proxy == nil
	if followsProxies {
		standard.Proxy = firstOf(t.Proxies)
	}
	if t.check() != nil {
		standard.DialTLSContext = nil // so that every dial reports the mistake
	}

	if registered := t.registered.Load(); registered != nil {
		for scheme := range *registered {
			forwardScheme(standard, scheme, t)
		}
	}
	standard.RegisterProtocol("http", carrier{t})
	standard.RegisterProtocol("https", carrier{t})
	return &front{standard: standard, initial: sharingFieldsOf(standard), followsProxies: followsProxies}
}

// standardIgnoresProxies reports whether net/http, where it acts by itself, might go round t.Proxies.
func (t *Transport) standardIgnoresProxies() bool {
	f := t.front.Load()
	if f == nil || t.Proxies == nil {
		return false
	}
	return !f.followsProxies || !stdlib.Same(reflect.ValueOf(&f.standard.Proxy).Elem(), reflect.ValueOf(&f.initial.Proxy).Elem())
}

// firstOf returns the Proxy function that is nearest to a Proxies function.
func firstOf(list func(*http.Request) ([]*url.URL, error)) func(*http.Request) (*url.URL, error) {
	return func(req *http.Request) (*url.URL, error) {
		proxies, err := listProxies(list, req)
		if err != nil {
			return nil, err
		}
		return proxies[0], nil
	}
}

// forwardScheme has standard hand t the requests of a scheme that t has registered.
func forwardScheme(standard *http.Transport, scheme string, t *Transport) {
	if scheme != "http" && scheme != "https" { // it has those anyway
		standard.RegisterProtocol(scheme, carrier{t})
	}
}

// dialForStandard returns the function with which net/http makes its own connections.
func (t *Transport) dialForStandard() route.DialFunc {
	dialer := sync.OnceValues(func() (*route.Dialer, error) {
		if t.standardIgnoresProxies() {
			return nil, errProxyAndProxies
		}
		return t.routeDialer(), t.check()
	})
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		d, err := dialer()
		if err != nil {
			return nil, err
		}
		return d.Connect(ctx, network, addr)
	}
}

// A carrier takes requests from an http.Transport. Its shape matters: if the
// https protocol is a struct whose only field is exported and has a method
// CloseIdleConnections, net/http calls that and sets up no HTTP/2 of its own.
type carrier struct{ Transport *Transport }

func (c carrier) RoundTrip(req *http.Request) (*http.Response, error) {
	// A request with a body is net/http's private copy. The wrapper on its body
	// would hide one that is in memory or a file, and show in Response.Request.
	if body, ok := stdlib.UntrackedBody(req.Body); ok {
		req.Body = body
	}
	return c.Transport.RoundTrip(req)
}

// effective returns t's fields, with the changes made to its standard transport, if it has one.
func (t *Transport) effective() *Transport {
	merged := new(Transport)
	copyFields(merged, t)
	f := t.front.Load()
	if f == nil {
		return merged
	}
	merged.ForceAttemptHTTP2 = t.attemptsHTTP2() // as standard began
	initial := reflect.ValueOf(f.initial).Elem()
	for field, now := range reflect.ValueOf(sharingFieldsOf(f.standard)).Elem().Fields() {
		if field.IsExported() && !stdlib.Same(now, initial.FieldByIndex(field.Index)) {
			reflect.ValueOf(merged).Elem().FieldByIndex(field.Index).Set(now)
		}
	}
	// standard has a DialContext even if t has none, so only ForceAttemptHTTP2 keeps HTTP/2 on.
	if !merged.ForceAttemptHTTP2 && merged.TLSNextProto == nil {
		merged.TLSNextProto = map[string]func(string, *tls.Conn) http.RoundTripper{}
	}
	return merged
}
