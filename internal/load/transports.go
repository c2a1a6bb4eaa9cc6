package load

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice"
)

// The transports that are compared.
const (
	Default  = "DefaultTransport" // http.DefaultTransport as shipped
	Baseline = "net/http"         // the same, keeping every idle connection
	Sluice   = "sluice"           // sluice.New
)

// Transports lists the names that NewTransport knows.
var Transports = []string{Default, Baseline, Sluice}

// BalancedHost is the name that stands for Settings.Backends. The environment's
// proxy never applies to it.
const BalancedHost = "localhost"

// Settings are the changes that a load needs in every transport alike.
type Settings struct {
	TLS               *tls.Config
	Proxy             *url.URL                // replaces the environment's, if set
	WrapConn          func(net.Conn) net.Conn // is applied in DialContext, if set
	DisableKeepAlives bool
	// Backends, if set, are the IPs of BalancedHost. sluice balances over them;
	// net/http, which cannot, dials each in turn.
	Backends []netip.Addr
}

// A Transport is a RoundTripper that counts its connections.
type Transport struct {
	http.RoundTripper
	Opened func() int64
	Close  func()
}

// NewTransport returns a new transport of the kind that name stands for.
func NewTransport(name string, s Settings) Transport {
	if name == Sluice {
		return newSluice(s)
	}
	t := http.DefaultTransport.(*http.Transport).Clone()
	if name == Baseline {
		t.MaxIdleConns, t.MaxIdleConnsPerHost = 0, 1<<20
	}
	t.TLSClientConfig, t.DisableKeepAlives, t.Proxy = s.TLS.Clone(), s.DisableKeepAlives, s.proxy()
	if s.Backends != nil {
		t.DialContext = dialInTurn(t.DialContext, s.Backends)
	}
	opened := new(atomic.Int64)
	t.DialContext = afterDial(t.DialContext, func(c net.Conn) net.Conn {
		opened.Add(1)
		if s.WrapConn != nil {
			return s.WrapConn(c)
		}
		return c
	})
	return Transport{t, opened.Load, t.CloseIdleConnections}
}

func newSluice(s Settings) Transport {
	t := sluice.New()
	t.TLSClientConfig, t.DisableKeepAlives, t.Proxy = s.TLS.Clone(), s.DisableKeepAlives, s.proxy()
	if s.WrapConn != nil {
		t.DialContext = afterDial(t.Dialer.DialContext, s.WrapConn)
	}
	if s.Backends != nil {
		t.Balance = true
		t.Resolver = fixedResolver(s.Backends)
	}
	opened := func() int64 {
		total := t.Stats().Total
		return int64(total.Dials - total.DialFailures)
	}
	return Transport{t, opened, func() { t.Close() }}
}

// Client returns a client that makes its calls with newCall and owns t.
func (t Transport) Client(newCall func() Call) Client {
	return Client{NewCall: newCall, Opened: t.Opened, Close: t.Close}
}

func (s Settings) proxy() func(*http.Request) (*url.URL, error) {
	if s.Proxy != nil {
		return http.ProxyURL(s.Proxy)
	}
	return http.ProxyFromEnvironment
}

type dialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

func afterDial(dial dialFunc, then func(net.Conn) net.Conn) dialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return then(c), nil
	}
}

func dialInTurn(dial dialFunc, backends []netip.Addr) dialFunc {
	var turn atomic.Uint64
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if port, found := strings.CutPrefix(addr, BalancedHost+":"); found {
			addr = net.JoinHostPort(backends[turn.Add(1)%uint64(len(backends))].String(), port)
		}
		return dial(ctx, network, addr)
	}
}

type fixedResolver []netip.Addr

func (r fixedResolver) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return slices.Clone(r), nil
}
