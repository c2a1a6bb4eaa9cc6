package testkit

import (
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/sluice/sluice"
)

// StartServer serves handler in mode m until cleanup. Options run before the
// start, and may change Config and TLS or replace Listener. The default is a
// loopback port and a certificate for ServerNames.
func StartServer(t testing.TB, m Mode, handler http.HandlerFunc, options ...func(*httptest.Server)) *httptest.Server {
	t.Helper()
	if m == H3 {
		t.Skip("only a Fixture speaks HTTP/3")
	}
	s := &httptest.Server{
		Config:      &http.Server{Handler: handler, Protocols: m.Protocols(), ErrorLog: log.New(io.Discard, "", 0)},
		EnableHTTP2: m == H2,
	}
	if m.IsTLS() {
		s.TLS = &tls.Config{Certificates: []tls.Certificate{ServerCert}}
	}
	for _, option := range options {
		option(s)
	}
	if s.Listener == nil {
		s.Listener = Listen(t, "127.0.0.1:0")
	}
	if m.IsTLS() {
		s.StartTLS()
	} else {
		s.Start()
	}
	t.Cleanup(func() {
		s.CloseClientConnections()
		s.Close()
	})
	return s
}

// OnListener is the StartServer option that serves on l.
func OnListener(l net.Listener) func(*httptest.Server) {
	return func(s *httptest.Server) { s.Listener = l }
}

// Listen opens a TCP port that is closed at cleanup.
func Listen(t testing.TB, addr string) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

// A Fixture is a server and a client for it. Set the fields of tr before the
// first request.
type Fixture struct {
	URL       string
	Server    *httptest.Server
	Transport *sluice.Transport
	Client    *http.Client
}

// NewFixture is StartServer and NewTransport together.
func NewFixture(t testing.TB, m Mode, handler http.HandlerFunc, options ...func(*httptest.Server)) *Fixture {
	t.Helper()
	if m == H3 {
		return HTTP3(t, handler, options...)
	}
	s := StartServer(t, m, handler, options...)
	tr := NewTransport(t, m)
	return &Fixture{URL: s.URL, Server: s, Transport: tr, Client: &http.Client{Transport: Via(tr)}}
}

// NewMemFixture is NewFixture without sockets, for a synctest bubble. Every
// host name leads to the server.
func NewMemFixture(t testing.TB, m Mode, handler http.HandlerFunc, options ...func(*httptest.Server)) *Fixture {
	t.Helper()
	l := NewMemListener()
	f := NewFixture(t, m, handler, append(options, OnListener(l))...)
	f.Transport.DialContext = l.DialContext
	return f
}

// OfferBothProtocols is the StartServer option that adds HTTP/1 to an h2 server.
func OfferBothProtocols(s *httptest.Server) {
	s.Config.Protocols.SetHTTP1(true)
	s.TLS.NextProtos = []string{"h2", "http/1.1"}
}
