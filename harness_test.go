package sluice_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	// Look-ups read the hosts file and reach no DNS server, whatever a test gets wrong.
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("tests make no DNS queries")
	}}
	goleak.VerifyTestMain(m)
}

// watchdog is how long a test waits for something before it calls it a hang.
const watchdog = 30 * time.Second

// A mode is a protocol, with or without TLS.
type mode string

const (
	h1     mode = "h1"
	https1 mode = "https1"
	h2     mode = "h2"
	h2c    mode = "h2c"
)

func (m mode) isTLS() bool   { return m == https1 || m == h2 }
func (m mode) isHTTP2() bool { return m == h2 || m == h2c }

func (m mode) scheme() string {
	if m.isTLS() {
		return "https"
	}
	return "http"
}

// proto is the Response.Proto that m gives.
func (m mode) proto() string {
	if m.isHTTP2() {
		return "HTTP/2.0"
	}
	return "HTTP/1.1"
}

// protocols is the set that holds m's protocol alone.
func (m mode) protocols() *http.Protocols {
	p := new(http.Protocols)
	p.SetHTTP1(!m.isHTTP2())
	p.SetHTTP2(m == h2)
	p.SetUnencryptedHTTP2(m == h2c)
	return p
}

// eachMode runs test as a subtest for each of modes, or for all four.
func eachMode(t *testing.T, test func(*testing.T, mode), modes ...mode) {
	t.Helper()
	if len(modes) == 0 {
		modes = []mode{h1, https1, h2, h2c}
	}
	for _, m := range modes {
		t.Run(string(m), func(t *testing.T) { test(t, m) })
	}
}

// newTransport returns a transport that trusts testCA and reaches a server of
// mode m. With TLS it offers both protocols, so the server chooses. It is
// closed at cleanup.
func newTransport(t testing.TB, m mode) *sluice.Transport {
	tr := &sluice.Transport{TLSClientConfig: &tls.Config{RootCAs: testCA.roots}, ForceAttemptHTTP2: true}
	if m == h2c {
		tr.Protocols = m.protocols()
	}
	t.Cleanup(func() { tr.Close() })
	return tr
}

// startServer serves handler in mode m until cleanup. Options run before the
// start, and may change Config and TLS or replace Listener. The default is a
// loopback port and a certificate for serverNames.
func startServer(t testing.TB, m mode, handler http.HandlerFunc, options ...func(*httptest.Server)) *httptest.Server {
	t.Helper()
	s := &httptest.Server{
		Config:      &http.Server{Handler: handler, Protocols: m.protocols(), ErrorLog: log.New(io.Discard, "", 0)},
		EnableHTTP2: m == h2,
	}
	if m.isTLS() {
		s.TLS = &tls.Config{Certificates: []tls.Certificate{serverCert}}
	}
	for _, option := range options {
		option(s)
	}
	if s.Listener == nil {
		s.Listener = listen(t, "127.0.0.1:0")
	}
	if m.isTLS() {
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

// onListener is the startServer option that serves on l.
func onListener(l net.Listener) func(*httptest.Server) {
	return func(s *httptest.Server) { s.Listener = l }
}

// listen opens a TCP port that is closed at cleanup.
func listen(t testing.TB, addr string) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

// A fixture is a server and a client for it. Set the fields of tr before the
// first request.
type fixture struct {
	url    string
	server *httptest.Server
	tr     *sluice.Transport
	client *http.Client
}

// newFixture is startServer and newTransport together.
func newFixture(t testing.TB, m mode, handler http.HandlerFunc, options ...func(*httptest.Server)) *fixture {
	t.Helper()
	s := startServer(t, m, handler, options...)
	tr := newTransport(t, m)
	return &fixture{url: s.URL, server: s, tr: tr, client: &http.Client{Transport: tr}}
}

// newMemFixture is newFixture without sockets, for a synctest bubble. Every
// host name leads to the server.
func newMemFixture(t testing.TB, m mode, handler http.HandlerFunc, options ...func(*httptest.Server)) *fixture {
	t.Helper()
	l := newMemListener()
	f := newFixture(t, m, handler, append(options, onListener(l))...)
	f.tr.DialContext = l.DialContext
	return f
}

// newRequest returns a request with the test's context.
func newRequest(t testing.TB, method, url string, body io.Reader) *http.Request {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, body)
	if err != nil {
		t.Fatal(err)
	}
	return req
}

// send returns the response to req with its body unread. An error is fatal.
func send(t testing.TB, c *http.Client, req *http.Request) *http.Response {
	t.Helper()
	res, err := c.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	return res
}

// readBody reads res's body to its end and closes it. An error is fatal.
func readBody(t testing.TB, res *http.Response) string {
	t.Helper()
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	if err != nil {
		t.Fatalf("after %d bytes of the body: %v", len(body), err)
	}
	return string(body)
}

// get returns the body at url. An error is fatal.
func get(t testing.TB, c *http.Client, url string) string {
	t.Helper()
	return readBody(t, send(t, c, newRequest(t, http.MethodGet, url, nil)))
}

// fetch sends req and returns the body, or what was read of it and the first
// error. Unlike get, it may be called from any goroutine.
func fetch(c *http.Client, req *http.Request) (string, error) {
	res, err := c.Do(req)
	if err != nil {
		return "", err
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	return string(body), err
}

// await returns the next value from c, and fails the test if none comes.
func await[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(watchdog):
		t.Fatal("hang: nothing was received")
		panic("unreachable")
	}
}

// eventually waits for a condition that no event announces.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(watchdog); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("hang: waiting for %s", what)
		}
	}
}

var (
	// testCA is the authority that newTransport trusts.
	testCA = newAuthority()
	// serverNames are the names and IPs in serverCert, startServer's default.
	serverNames = []string{"example.test", "*.example.test", "localhost", "127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4", "::1"}
	serverCert  = testCA.issue(serverNames...)
)

// An authority issues certificates that are valid on the real clock and on
// synctest's, which starts in 2000.
type authority struct {
	self  tls.Certificate
	roots *x509.CertPool
}

func newAuthority() *authority {
	ca := &authority{roots: x509.NewCertPool()}
	ca.self = ca.sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "sluice test authority"},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	ca.roots.AddCert(ca.self.Leaf)
	return ca
}

// issue returns a server and client certificate for host names and IPs. The
// first is also its common name.
func (ca *authority) issue(names ...string) tls.Certificate {
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: names[0]},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	return ca.sign(template)
}

// sign makes a key and certifies it. The authority's first certificate signs itself.
func (ca *authority) sign(template *x509.Certificate) tls.Certificate {
	template.NotBefore = time.Date(1990, 1, 1, 0, 0, 0, 0, time.UTC)
	template.NotAfter = time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	parent, parentKey := ca.self.Leaf, ca.self.PrivateKey
	if parent == nil {
		parent, parentKey = template, key
	}
	der := must(x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

// must is for set-up steps that fail only if the test itself is wrong.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A memListener is a net.Listener whose connections are in memory, so that a
// synctest bubble can block on them. Make it inside the bubble.
type memListener struct {
	conns  chan net.Conn
	closed chan struct{}
	close  sync.Once
}

func newMemListener() *memListener {
	return &memListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

// DialContext connects to l, whatever the address.
func (l *memListener) DialContext(ctx context.Context, _, _ string) (net.Conn, error) {
	client, server := memPipe()
	var err error
	select {
	case l.conns <- server:
		return client, nil
	case <-l.closed:
		err = net.ErrClosed
	case <-ctx.Done():
		err = ctx.Err()
	}
	client.Close()
	server.Close()
	return nil, &net.OpError{Op: "dial", Net: "memory", Err: err}
}

func (l *memListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *memListener) Close() error {
	l.close.Do(func() { close(l.closed) })
	return nil
}

func (l *memListener) Addr() net.Addr { return memAddr{} }

type memAddr struct{}

func (memAddr) Network() string { return "memory" }
func (memAddr) String() string  { return "example.test:8000" }
