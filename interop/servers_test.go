//go:build linux

package interop

import (
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"sync"
	"syscall"
	"testing"
)

// A protocol is one way to speak HTTP.
type protocol struct{ TLS, HTTP2 bool }

var (
	h1     = protocol{}
	https1 = protocol{TLS: true}
	h2     = protocol{TLS: true, HTTP2: true}
	h2c    = protocol{HTTP2: true}

	allProtocols   = []protocol{h1, https1, h2, h2c}
	http1Protocols = []protocol{h1, https1}
	http2Protocols = []protocol{h2, h2c}
	tlsProtocols   = []protocol{https1, h2}
)

func (p protocol) String() string {
	return map[protocol]string{h1: "h1", https1: "https1", h2: "h2", h2c: "h2c"}[p]
}

func (p protocol) url(addr string) string {
	if p.TLS {
		return "https://" + addr
	}
	return "http://" + addr
}

// only returns the set that holds p alone.
func (p protocol) only() *http.Protocols {
	set := new(http.Protocols)
	set.SetHTTP1(!p.HTTP2)
	set.SetHTTP2(p == h2)
	set.SetUnencryptedHTTP2(p == h2c)
	return set
}

// A feature is something that a scenario needs from a server.
type feature int

const (
	serving      feature = iota // serves the document root, and echoes POST /app/echo
	compression                 // sends /text.txt in gzip
	clientCerts                 // obeys settings.RequireClientCert
	requestLimit                // obeys settings.MaxRequests
	streamLimit                 // obeys settings.MaxStreams
	idleTimeout                 // obeys settings.IdleSeconds
	reloading                   // reloads at its reloadSignal, and sends settings.Generation
)

// A server is a program and the protocols over which it has each feature.
type server struct {
	program
	features map[feature][]protocol
}

var nginx = server{
	program{
		name: "nginx", debianPackage: "nginx-light", config: "nginx.conf", reloadSignal: syscall.SIGHUP,
		command: "nginx -e stderr -p {{.Dir}} -c {{.Dir}}/config",
	},
	map[feature][]protocol{
		serving: allProtocols, compression: allProtocols, clientCerts: tlsProtocols, requestLimit: allProtocols,
		streamLimit: http2Protocols, idleTimeout: allProtocols, reloading: allProtocols,
	},
}

var servers = []server{nginx, {
	program{
		name: "apache", debianPackage: "apache2", config: "apache.conf", reloadSignal: syscall.SIGUSR1,
		command: "apache2 -DFOREGROUND -f {{.Dir}}/config",
	},
	map[feature][]protocol{
		serving: allProtocols, compression: allProtocols, clientCerts: tlsProtocols, requestLimit: http1Protocols,
		streamLimit: http2Protocols, idleTimeout: allProtocols, reloading: allProtocols,
	},
}, {
	program{
		name: "haproxy", debianPackage: "haproxy", config: "haproxy.conf", reloadSignal: syscall.SIGUSR2,
		command: "haproxy -W -db -f {{.Dir}}/config",
	},
	map[feature][]protocol{
		serving: allProtocols, compression: allProtocols, clientCerts: tlsProtocols,
		streamLimit: http2Protocols, idleTimeout: allProtocols, reloading: allProtocols,
	},
}, {
	program{
		name: "h2o", debianPackage: "h2o", config: "h2o.conf", reloadSignal: syscall.SIGHUP,
		command: "h2o -m master -c {{.Dir}}/config",
	},
	map[feature][]protocol{
		serving: allProtocols, compression: allProtocols, idleTimeout: allProtocols, reloading: allProtocols,
	},
}, {
	// Padding and a small header table take sluice where other servers do not.
	program{
		name: "nghttpd", debianPackage: "nghttp2-server",
		command: `nghttpd --address=127.0.0.1 --htdocs={{.Site}}/www --echo-upload --padding=32 --header-table-size=128
			--max-concurrent-streams={{or .MaxStreams 100}} {{if .RequireClientCert}}--verify-client{{end}}
			{{if .TLS}}{{.Port}} {{.Site}}/server.pem {{.Site}}/server.pem{{else}}--no-tls {{.Port}}{{end}}`,
	},
	map[feature][]protocol{serving: http2Protocols, clientCerts: {h2}, streamLimit: http2Protocols},
}}

// A peer is a running server.
type peer struct {
	*process
	url string
}

func (s server) start(t *testing.T, with settings) peer {
	t.Helper()
	with.Backend = serveGo(t, h1, site.handler()).Listener.Addr().String()
	proc := s.program.start(t, with)
	return peer{proc, with.url(proc.Addr())}
}

// againstServers runs scenario against each server, over each protocol with
// which it has the feature. The protocols of one server run at once, because
// most of their time is spent waiting for it.
func againstServers(t *testing.T, needs feature, with settings, scenario func(*testing.T, peer)) {
	t.Parallel()
	for _, s := range servers {
		var runs sync.WaitGroup
		for _, p := range s.features[needs] {
			with := with
			with.protocol = p
			runs.Go(func() {
				t.Run(s.name+"/"+p.String(), func(t *testing.T) { scenario(t, s.start(t, with)) })
			})
		}
		runs.Wait()
	}
}

// serveGo serves handler over p with Go's own server. Like most, it accepts
// HTTP/1 beside HTTP/2.
func serveGo(t *testing.T, p protocol, handler http.Handler) *httptest.Server {
	s := httptest.NewUnstartedServer(handler)
	t.Cleanup(s.Close)
	s.Config.Protocols = p.only()
	s.Config.Protocols.SetHTTP1(true)
	if !p.TLS {
		s.Start()
		return s
	}
	s.TLS = &tls.Config{Certificates: []tls.Certificate{site.serverCert}, NextProtos: []string{"http/1.1"}}
	if p.HTTP2 {
		s.TLS.NextProtos = []string{"h2", "http/1.1"}
	}
	s.StartTLS()
	return s
}

func overProtocols(t *testing.T, protocols []protocol, test func(*testing.T, protocol)) {
	for _, p := range protocols {
		t.Run(p.String(), func(t *testing.T) { test(t, p) })
	}
}
