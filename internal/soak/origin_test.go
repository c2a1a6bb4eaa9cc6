package soak

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice"
)

// A lane is a protocol and the kind of connection that carries it.
type lane struct {
	name       string
	tls, http2 bool
	wrapped    bool // the connection is not a *net.TCPConn, so it takes the portable path
	maxConns   int
}

var lanes = []lane{
	{name: "h1"},
	{name: "https1", tls: true, maxConns: 6},
	{name: "h2", tls: true, http2: true},
	{name: "h2c", http2: true, maxConns: 2},
	{name: "h1 wrapped", wrapped: true, maxConns: 6},
	{name: "https1 wrapped", tls: true, wrapped: true},
	{name: "h2 wrapped", tls: true, http2: true, wrapped: true, maxConns: 1},
}

func (l lane) protocols() *http.Protocols {
	p := new(http.Protocols)
	p.SetHTTP1(!l.http2)
	p.SetHTTP2(l.http2 && l.tls)
	p.SetUnencryptedHTTP2(l.http2 && !l.tls)
	return p
}

func (l lane) url(addr string) string {
	if l.tls {
		return "https://" + addr
	}
	return "http://" + addr
}

func (l lane) newTransport() *sluice.Transport {
	tr := &sluice.Transport{Protocols: l.protocols(), TLSClientConfig: clientTLS, MaxConnsPerHost: l.maxConns, ExpectContinueTimeout: time.Second}
	if l.wrapped {
		tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			c, err := new(net.Dialer).DialContext(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return struct{ net.Conn }{c}, nil
		}
	}
	return tr
}

// serverTLS and clientTLS borrow httptest's certificate for 127.0.0.1.
var serverTLS, clientTLS = func() (server, client *tls.Config) {
	s := httptest.NewTLSServer(nil)
	defer s.Close()
	return &tls.Config{Certificates: s.TLS.Certificates}, &tls.Config{RootCAs: s.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}
}()

func listenOnLoopback() net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	return l
}

// An origin is net/http's server, which can be restarted under load.
type origin struct {
	lane    lane
	handler http.Handler
	current atomic.Pointer[http.Server]
	running sync.WaitGroup
}

func startOrigin(l lane, handler http.Handler) *origin {
	o := &origin{lane: l, handler: handler}
	o.restart(false)
	return o
}

func (o *origin) addr() string { return o.current.Load().Addr }

// restart moves to a new server. A graceful one lets the old one drain for a while.
func (o *origin) restart(graceful bool) {
	listener := listenOnLoopback()
	s := &http.Server{
		Addr: listener.Addr().String(), Handler: o.handler, Protocols: o.lane.protocols(), TLSConfig: serverTLS.Clone(),
		HTTP2:    &http.HTTP2Config{MaxConcurrentStreams: 10}, // fewer than there are callers
		ErrorLog: log.New(io.Discard, "", 0),
	}
	o.running.Go(func() {
		defer listener.Close()
		if o.lane.tls {
			s.ServeTLS(listener, "", "")
		} else {
			s.Serve(listener)
		}
	})
	old := o.current.Swap(s)
	if old == nil {
		return
	}
	if graceful {
		ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
		defer cancel()
		old.Shutdown(ctx)
	}
	old.Close()
}

func (o *origin) stop() {
	o.current.Load().Close()
	o.running.Wait()
}
