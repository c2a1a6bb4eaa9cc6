// Package sluice is a drop-in replacement for [http.Transport] that spends
// less CPU on each request and whose connection pool looks after itself.
//
//	client := &http.Client{Transport: sluice.New()}
//
// It speaks HTTP/1.1 and HTTP/2, directly or through HTTP, HTTPS and SOCKS5
// proxies. [From] converts an existing [http.Transport], and
// [Transport.Standard] puts sluice inside one.
package sluice

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/internal/alternative"
	"github.com/sluice/sluice/route"
	"github.com/sluice/sluice/route/signin"
)

// Transport is an [http.RoundTripper] with a connection pool. The zero value
// is ready to use, and its methods are safe for concurrent use.
//
// The fields are read once, at the first request. The first group has the
// names, types and meanings of the fields of [http.Transport].
type Transport struct {
	// Proxy chooses the proxy for a request: an http, https, socks5 or
	// socks5h URL, or nil for none.
	Proxy func(*http.Request) (*url.URL, error)
	// OnProxyConnectResponse sees a proxy's answer to CONNECT, after any rounds
	// of signing in, before its status is checked. An error fails the dial.
	OnProxyConnectResponse func(ctx context.Context, proxyURL *url.URL, connectReq *http.Request, connectRes *http.Response) error
	// DialContext makes connections in place of Dialer. It gets the unresolved
	// host and port, or one IP and port at a time if Resolver is set.
	DialContext func(ctx context.Context, network, addr string) (net.Conn, error)
	// DialTLSContext makes TLS connections to https origins and proxies. It
	// always gets the unresolved host and port.
	DialTLSContext func(ctx context.Context, network, addr string) (net.Conn, error)
	// TLSClientConfig configures TLS. It is never modified.
	TLSClientConfig *tls.Config
	// TLSHandshakeTimeout limits a TLS handshake. Zero means no limit.
	TLSHandshakeTimeout time.Duration
	// DisableKeepAlives uses each connection for one request.
	DisableKeepAlives bool
	// DisableCompression stops the transport from asking for, and decoding,
	// compressed responses.
	DisableCompression bool
	// MaxIdleConns limits idle connections over all hosts. Zero means no limit.
	MaxIdleConns int
	// MaxIdleConnsPerHost limits the idle connections to one host.
	// Zero means 1024, and a negative number keeps none.
	MaxIdleConnsPerHost int
	// MaxConnsPerHost limits the connections to one host, dials included.
	// Further requests wait, first in first out. An HTTP/2 connection that
	// takes no new streams stops counting after 500 ms. Zero means no limit.
	MaxConnsPerHost int
	// IdleConnTimeout is how long an idle connection is kept.
	// Zero means 5 minutes, and a negative duration means no limit.
	IdleConnTimeout time.Duration
	// ResponseHeaderTimeout limits the wait for the response's head once the
	// request is written. Zero means no limit.
	ResponseHeaderTimeout time.Duration
	// ExpectContinueTimeout is how long the body of a request with
	// "Expect: 100-continue" waits for the server's consent. Zero sends it at once.
	ExpectContinueTimeout time.Duration
	// TLSNextProto is read only as a switch: a non-nil map turns HTTP/2 on if
	// its "h2" entry is not nil and off if not. Its functions are never called.
	TLSNextProto map[string]func(authority string, c *tls.Conn) http.RoundTripper
	// ProxyConnectHeader is sent to proxies with CONNECT.
	ProxyConnectHeader http.Header
	// GetProxyConnectHeader replaces ProxyConnectHeader with a header for each tunnel.
	GetProxyConnectHeader func(ctx context.Context, proxyURL *url.URL, target string) (http.Header, error)
	// MaxResponseHeaderBytes limits a response's head, and its trailers.
	// Zero means 10 MiB.
	MaxResponseHeaderBytes int64
	// WriteBufferSize is the most of a streamed request body that is read and
	// written at a time. Zero means 64 KiB.
	WriteBufferSize int
	// ReadBufferSize is the size of the buffer that an HTTP/1 response is read
	// through, rounded up to a power of two. Zero means 8 KiB. io.Copy reads
	// through at least 32 KiB.
	ReadBufferSize int
	// ForceAttemptHTTP2 keeps HTTP/2 on when DialContext, DialTLSContext or
	// TLSClientConfig is set.
	ForceAttemptHTTP2 bool
	// HTTP2 configures HTTP/2 connections.
	HTTP2 *http.HTTP2Config
	// Protocols is the set of protocols to use. With UnencryptedHTTP2 and
	// without HTTP1, http:// URLs use HTTP/2 with prior knowledge.
	Protocols *http.Protocols

	// Proxies lists the proxies for a request, in which nil means direct. A later
	// one is used only if those before it cannot be reached. An empty list is an
	// error, and so is setting Proxy too, which [New] does.
	Proxies func(*http.Request) ([]*url.URL, error)
	// ProxyAuth are ways to sign in to an HTTP proxy, such as NTLM, in order of
	// preference. Digest and Basic are built in, and come after them.
	ProxyAuth []ProxyScheme
	// Dialer holds the socket options for each route's dial, unless
	// DialContext is set. Its Timeout covers the look-up and all routes.
	Dialer *net.Dialer
	// Resolver looks hosts up. Nil means Dialer's resolver or the system's.
	Resolver Resolver
	// DNSCacheTTL is how long a look-up is kept. After that it is still used
	// while DNS is down, and before that it is renewed if none of its IPs
	// answers. Zero means no cache.
	DNSCacheTTL time.Duration
	// Balance spreads requests over all of a host's IPs, by fewest in flight,
	// and follows changes in DNS.
	Balance bool
	// CoalesceConnections lets an HTTP/2 connection serve other hosts that
	// resolve to its IP and that its verified certificate covers. Leave it off
	// for servers that route by SNI: they would give wrong answers.
	CoalesceConnections bool
	// MaxConnLifetime retires a connection at 90% to 100% of this age.
	// Requests in flight finish. Zero means no limit.
	MaxConnLifetime time.Duration
	// MaxRequestsPerHost limits the requests in flight to one host, on any
	// protocol, until their responses end. Further ones wait, first in first
	// out. It turns CoalesceConnections off. Zero means no limit.
	MaxRequestsPerHost int
	// MaxQueuedPerHost is how many requests may wait at a host's limits
	// or, if there are none, for its dials. Further ones fail with
	// [ErrQueueFull]. Zero means no limit.
	MaxQueuedPerHost int
	// BodyIdleTimeout fails a request when a read of the response body, or a
	// write of the request body, makes no progress for this long. Time spent
	// in the caller's code does not count. Zero means no limit.
	BodyIdleTimeout time.Duration
	// Decoders are content codings to ask for and decode besides gzip.
	Decoders []Decoder
	// DetailedErrors makes every error from RoundTrip and from reading a
	// response's body an [*Error], which says where the request failed. Leave it
	// off if the program compares errors with == or asserts their types.
	DetailedErrors bool
	// LeakStacks adds the stack of the request's caller to the warning about a
	// response body that was never closed. It costs a stack walk per request.
	LeakStacks bool
	// OnConnEvent is told of each connection opened or closed, and each failed
	// dial, route or look-up. It is called from many goroutines, with no lock held, and should
	// return quickly.
	OnConnEvent func(ConnEvent)

	startOnce sync.Once
	started   atomic.Pointer[allocation.Engine]
	settings  settings
	offered   atomic.Pointer[alternative.Builder]

	registerMu sync.Mutex // for setting the next two
	front      atomic.Pointer[front]
	registered atomic.Pointer[map[string]http.RoundTripper] // replaced, never changed
}

// A Resolver finds a host's IP addresses. [*net.Resolver] is one. Its method is
//
//	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
type Resolver = route.Resolver

// A ProxyScheme signs a connection in to a proxy, in one or more rounds. Its fields are
//
//	Name  string // the scheme's name in Proxy-Authenticate, such as "NTLM"
//	Begin func(proxy *url.URL) ProxyHandshake
//
// Begin is called for each connection, from any goroutine, and may return nil to
// decline. It sees no request: the identity is the user in the proxy's URL, or
// the same for all requests. So no connection ever serves two.
type ProxyScheme = signin.Scheme

// A ProxyHandshake answers a proxy's challenges on one connection. It is
//
//	func(ctx context.Context, challenge string) (answer string, err error)
//
// Both strings are what follows the scheme's name in the header. The first
// challenge is usually empty. ctx has no values. An error fails the request.
type ProxyHandshake = signin.Handshake

// A Decoder undoes one content coding. The packages under decoders/ provide
// zstd and brotli. Its fields are
//
//	Encoding  string // the coding's name in Accept-Encoding and Content-Encoding
//	NewReader func(r io.Reader) (io.ReadCloser, error)
//
// NewReader is called at the first read of a body that is not empty. Its reader
// is closed once, and never during a Read.
type Decoder = allocation.Decoder

// New returns the counterpart of [http.DefaultTransport]: it uses the
// environment's proxy and HTTP/2, and has the same dial, handshake and
// 100-continue timeouts.
func New() *Transport {
	return &Transport{
		Proxy:                 http.ProxyFromEnvironment,
		Dialer:                &net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second},
		ForceAttemptHTTP2:     true,
		MaxIdleConns:          1024,
		TLSHandshakeTimeout:   10 * time.Second,
		ExpectContinueTimeout: time.Second,
	}
}

// RegisterProtocol sends requests with the given URL scheme to rt, which may
// hand one back by returning [http.ErrSkipAltProtocol]. It panics if the
// scheme is already registered.
func (t *Transport) RegisterProtocol(scheme string, rt http.RoundTripper) {
	t.registerMu.Lock()
	defer t.registerMu.Unlock()
	next := map[string]http.RoundTripper{}
	if old := t.registered.Load(); old != nil {
		maps.Copy(next, *old)
	}
	if _, taken := next[scheme]; taken {
		panic("sluice: protocol " + scheme + " already registered")
	}
	next[scheme] = rt
	t.registered.Store(&next)
	if f := t.front.Load(); f != nil {
		forwardScheme(f.standard, scheme, t)
	}
}

// CancelRequest cancels req if it is in flight, on either protocol.
// New code should cancel the request's context instead.
func (t *Transport) CancelRequest(req *http.Request) {
	if e := t.started.Load(); e != nil {
		e.CancelRequest(req)
	}
}

// CloseIdleConnections closes the connections that no request is using, and
// those that fall idle before the next request. The transport stays usable.
func (t *Transport) CloseIdleConnections() {
	if e := t.started.Load(); e != nil {
		<-e.Pool.CloseIdle()
	}
}

// RetireConnections lets running requests finish on the connections that they
// have, and gives later ones new connections. Call it after a change that only
// a new handshake would see, such as a rotated certificate.
func (t *Transport) RetireConnections() {
	if e := t.started.Load(); e != nil {
		e.Pool.RetireAll()
	}
}

// Close fails running and future requests with [ErrClosed] and closes every
// connection. It always returns nil.
func (t *Transport) Close() error {
	t.engine().Close()
	return nil
}

// Shutdown fails future requests with [ErrClosed], waits until the running
// ones have ended, response bodies included, and closes every connection.
// If ctx ends first it returns ctx's error and leaves those requests running;
// call [Transport.Close] to abort them.
func (t *Transport) Shutdown(ctx context.Context) error {
	return t.engine().Shutdown(ctx)
}

// Preconnect dials until there are n connections to the host of rawURL, and
// waits for them. It stops at MaxConnsPerHost and MaxIdleConnsPerHost, and at
// one HTTP/2 connection (with Balance, one for each IP).
func (t *Transport) Preconnect(ctx context.Context, rawURL string, n int) error {
	e := t.engine()
	if t.settings.err != nil {
		return t.settings.err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, rawURL, nil)
	if err != nil {
		return withoutURL(err)
	}
	proxies, err := t.settings.proxiesFor(req, new([1]*url.URL))
	if err != nil {
		return err
	}
	target, err := t.settings.targetFor(req.URL, proxies, false)
	if err != nil {
		return err
	}
	return e.Preconnect(ctx, target, n)
}

// engine returns the machinery behind t, and builds it at first use.
func (t *Transport) engine() *allocation.Engine {
	t.startOnce.Do(func() {
		fields := t.effective()
		fields.settings = fields.readSettings()
		fields.settings.alternative = t.startAlternative(fields.settings.dialer)
		t.settings = fields.settings
		if t.standardIgnoresProxies() {
			t.settings.err = errProxyAndProxies
		}
		t.started.Store(allocation.NewEngine(fields.newPool(), fields.engineConfig()))
	})
	return t.started.Load()
}
