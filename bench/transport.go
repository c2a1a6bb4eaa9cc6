package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/load"
)

// transportRound returns the round of a peer that is an http.RoundTripper.
func transportRound(name string) func(context.Context, *job) (load.Result, error) {
	return func(ctx context.Context, j *job) (load.Result, error) {
		return j.runTransport(ctx, name, j.rig.observer(name))
	}
}

// runTransport runs one round through a new transport of the named kind.
func (j *job) runTransport(ctx context.Context, name string, observe func() (stop func())) (load.Result, error) {
	if j.via == proxyProcess {
		return proxyRound(ctx, j, name)
	}
	transport := load.NewTransport(name, j.settings())
	if t, ok := transport.RoundTripper.(*sluice.Transport); ok {
		transport.RoundTripper = j.variant.of(t)
	}
	plan := j.plan
	plan.Observe = observe
	return load.Run(ctx, plan, transport.Client(func() load.Call {
		return j.request.Call(j.via.sender(transport.RoundTripper))
	})), nil
}

// directRound is sluice's round without the workload's variant.
func directRound(ctx context.Context, j *job) (load.Result, error) {
	direct := *j
	direct.variant = directUse
	return direct.runTransport(ctx, load.Sluice, nil)
}

func (v variant) of(t *sluice.Transport) http.RoundTripper {
	t.DetailedErrors = v == detailedErrors
	if v == standard {
		return t.Standard()
	}
	return t
}

func (j *job) settings() load.Settings {
	s := load.Settings{TLS: j.rig.cert.ClientConfig(), DisableKeepAlives: j.newConns}
	if j.resume {
		s.TLS.ClientSessionCache = tls.NewLRUClientSessionCache(0)
	} else {
		s.TLS.SessionTicketsDisabled = true
	}
	switch j.via {
	case connectProxy:
		s.Proxy = &url.URL{Scheme: "http", Host: j.rig.relay.Proxy}
	case wrappedConn:
		s.WrapConn = func(c net.Conn) net.Conn { return struct{ net.Conn }{c} }
	}
	return s
}

// sender returns the function through which one caller reaches transport.
func (a approach) sender(transport http.RoundTripper) func(*http.Request) (*http.Response, error) {
	client := &http.Client{Transport: transport}
	switch a {
	case roundTrip:
		return transport.RoundTrip
	case reverseProxy:
		return newProxyFront(transport).send
	case clientTimeout:
		client.Timeout = deadline
	case middleware:
		client.Transport = tracer{transport}
	}
	return client.Do
}

// tracer does to a request and its response what tracing middleware does.
type tracer struct{ next http.RoundTripper }

type spanKey struct{}

func (t tracer) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(context.WithValue(req.Context(), spanKey{}, req.URL))
	req.Header.Set("Traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-"+req.Header.Get(load.IDHeader)+"-01")
	if req.Body != nil {
		req.Body = &struct{ io.ReadCloser }{req.Body} // to count bytes; it hides that they are in memory
	}
	resp, err := t.next.RoundTrip(req)
	if err == nil {
		resp.Body = &struct{ io.ReadCloser }{resp.Body}
	}
	return resp, err
}

// A proxyFront stands in for the server in front of a ReverseProxy, whose cost
// does not depend on the transport. It serves one request at a time.
type proxyFront struct {
	proxy    httputil.ReverseProxy
	response http.Response
	body     bytes.Buffer
}

func newProxyFront(transport http.RoundTripper) *proxyFront {
	f := new(proxyFront)
	f.proxy = httputil.ReverseProxy{Transport: transport, BufferPool: copyBuffers{}, Rewrite: (*httputil.ProxyRequest).SetXForwarded}
	f.response = http.Response{Header: http.Header{}, Body: io.NopCloser(&f.body)}
	return f
}

func (f *proxyFront) send(req *http.Request) (*http.Response, error) {
	clear(f.response.Header)
	f.body.Reset()
	req.RemoteAddr = "127.0.0.1:50000"
	f.proxy.ServeHTTP(f, req)
	return &f.response, nil
}

func (f *proxyFront) Header() http.Header         { return f.response.Header }
func (f *proxyFront) WriteHeader(status int)      { f.response.StatusCode = status }
func (f *proxyFront) Write(p []byte) (int, error) { return f.body.Write(p) }

// copyBuffers spares ReverseProxy a 32 KiB allocation for each response.
type copyBuffers struct{}

type copyBuffer = [32 << 10]byte

var copyBufferPool = sync.Pool{New: func() any { return new(copyBuffer) }}

func (copyBuffers) Get() []byte  { return copyBufferPool.Get().(*copyBuffer)[:] }
func (copyBuffers) Put(b []byte) { copyBufferPool.Put((*copyBuffer)(b)) }
