package sluice_test

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"expvar"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/testkit"
)

func sayHello(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "hello") }

// printBody prints the body of a response.
func printBody(res *http.Response, err error) {
	if err != nil {
		log.Fatal(err)
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(body))
}

func Example() {
	server := httptest.NewServer(http.HandlerFunc(sayHello))
	defer server.Close()

	transport := sluice.New()
	defer transport.Close()
	client := &http.Client{Transport: transport}

	printBody(client.Get(server.URL))
	// Output: hello
}

// Let a library configure an http.Transport, and convert it last.
func ExampleFrom() {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.WriteString(w, r.Proto)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	configured := server.Client().Transport.(*http.Transport)

	transport := sluice.From(configured)
	defer transport.Close()
	client := &http.Client{Transport: transport}

	printBody(client.Get(server.URL))
	// Output: HTTP/2.0
}

// bearerAuth is middleware that adds a token to each request.
type bearerAuth struct {
	token string
	next  http.RoundTripper
}

func (b bearerAuth) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("Authorization", "Bearer "+b.token)
	return b.next.RoundTrip(req)
}

// Anything that wraps an http.RoundTripper wraps a Transport.
func ExampleTransport_middleware() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.WriteString(w, r.Header.Get("Authorization"))
	}))
	defer server.Close()

	transport := sluice.New()
	defer transport.Close()
	client := &http.Client{Transport: bearerAuth{token: "example", next: transport}}

	printBody(client.Get(server.URL))
	// Output: Bearer example
}

// The proxy's URL may also be https, socks5 or socks5h, and may hold credentials.
func ExampleTransport_proxy() {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "the proxy was asked for ", r.URL)
	}))
	defer proxy.Close()

	transport := sluice.New()
	defer transport.Close()
	transport.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: proxy.Listener.Addr().String()})
	client := &http.Client{Transport: transport}

	printBody(client.Get("http://example.test/page"))
	// Output: the proxy was asked for http://example.test/page
}

// VerifyConnection runs on every connection, after the usual verification.
func ExampleTransport_certificatePinning() {
	server := httptest.NewUnstartedServer(http.HandlerFunc(sayHello))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())

	errWrongKey := errors.New("the server's key is not the pinned one")
	pinnedTo := func(pin [sha256.Size]byte) *sluice.Transport {
		transport := sluice.New()
		transport.TLSClientConfig = &tls.Config{
			RootCAs: roots,
			VerifyConnection: func(state tls.ConnectionState) error {
				if sha256.Sum256(state.PeerCertificates[0].RawSubjectPublicKeyInfo) != pin {
					return errWrongKey
				}
				return nil
			},
		}
		return transport
	}

	right := pinnedTo(sha256.Sum256(server.Certificate().RawSubjectPublicKeyInfo))
	defer right.Close()
	printBody((&http.Client{Transport: right}).Get(server.URL))

	wrong := pinnedTo(sha256.Sum256([]byte("another key")))
	defer wrong.Close()
	_, err := (&http.Client{Transport: wrong}).Get(server.URL)
	fmt.Println("wrong key:", errors.Is(err, errWrongKey))
	// Output:
	// hello
	// wrong key: true
}

// Control sees each IP just before it is dialled, so neither a redirect nor a
// DNS answer gets round it. Leave Proxy nil, or it sees only the proxy's IP.
// Add any other ranges that are internal on your network, such as 100.64.0.0/10.
func ExampleTransport_refusePrivateAddresses() {
	internal := httptest.NewServer(http.HandlerFunc(sayHello))
	defer internal.Close()

	errNotPublic := errors.New("the address is not public")
	transport := sluice.New()
	defer transport.Close()
	transport.Proxy = nil
	transport.Dialer.Control = func(_, address string, _ syscall.RawConn) error {
		target, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		if ip := target.Addr().Unmap(); !ip.IsGlobalUnicast() || ip.IsPrivate() {
			return errNotPublic
		}
		return nil
	}

	_, err := (&http.Client{Transport: transport}).Get(internal.URL)
	fmt.Println("refused:", errors.Is(err, errNotPublic))
	// Output: refused: true
}

// podResolver stands for the DNS of a Kubernetes headless service.
type podResolver []netip.Addr

func (r podResolver) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return r, nil
}

// Balance spreads requests over all of a host's IPs.
func ExampleTransport_balance() {
	var ips podResolver
	pods := map[string]string{}
	for _, ip := range []string{"127.0.0.1", "127.0.0.2", "127.0.0.3"} {
		pod := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "served by ", ip)
		}))
		defer pod.Close()
		ips, pods[ip+":80"] = append(ips, netip.MustParseAddr(ip)), pod.Listener.Addr().String()
	}

	transport := &sluice.Transport{Balance: true}
	defer transport.Close()
	// A real program needs neither of these: they stand for DNS and the network.
	transport.Resolver = ips
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, pods[address])
	}
	client := &http.Client{Transport: transport}

	if err := transport.Preconnect(context.Background(), "http://service.test", len(ips)); err != nil {
		log.Fatal(err)
	}
	for range 3 {
		printBody(client.Get("http://service.test"))
	}
	// Unordered output:
	// served by 127.0.0.1
	// served by 127.0.0.2
	// served by 127.0.0.3
}

// Shutdown lets running requests finish. Close aborts any that outstay the grace period.
func ExampleTransport_Shutdown() {
	server := httptest.NewServer(http.HandlerFunc(sayHello))
	defer server.Close()
	transport := sluice.New()
	client := &http.Client{Transport: transport}
	running, err := client.Get(server.URL)

	stopped := make(chan error)
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		defer transport.Close()
		stopped <- transport.Shutdown(ctx)
	}()

	printBody(running, err)
	fmt.Println("shutdown error:", <-stopped)
	_, err = client.Get(server.URL)
	fmt.Println("closed:", errors.Is(err, sluice.ErrClosed))
	// Output:
	// hello
	// shutdown error: <nil>
	// closed: true
}

// Stats marshals to JSON, so expvar can serve it at /debug/vars.
func ExampleTransport_Stats() {
	server := httptest.NewServer(http.HandlerFunc(sayHello))
	defer server.Close()
	transport := sluice.New()
	defer transport.Close()
	client := &http.Client{Transport: transport}

	// Publish it once, with expvar.Publish("sluice", pool).
	pool := expvar.Func(func() any { return transport.Stats() })

	printBody(client.Get(server.URL))
	printBody(client.Get(server.URL))

	var scraped sluice.Stats
	if err := json.Unmarshal([]byte(pool.String()), &scraped); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d dial, %d reuse, %d idle\n", scraped.Total.Dials, scraped.Total.Reuses, scraped.Total.HTTP1.Idle)
	// Output:
	// hello
	// hello
	// 1 dial, 1 reuse, 1 idle
}

// The callbacks read the current certificate and authorities at each handshake,
// and RetireConnections makes sure that there is a new one.
func ExampleTransport_RetireConnections() {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "hello, ", r.TLS.PeerCertificates[0].Subject.CommonName)
	}))
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()

	var certificate atomic.Pointer[tls.Certificate]
	var authorities atomic.Pointer[x509.CertPool]
	transport := sluice.New()
	defer transport.Close()
	transport.TLSClientConfig = &tls.Config{
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate.Load(), nil },
		// RootCAs cannot change, so VerifyConnection does the whole check in its place.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			options := x509.VerifyOptions{DNSName: "example.com", Roots: authorities.Load(), Intermediates: x509.NewCertPool()}
			for _, intermediate := range state.PeerCertificates[1:] {
				options.Intermediates.AddCert(intermediate)
			}
			_, err := state.PeerCertificates[0].Verify(options)
			return err
		},
	}
	rotate := func(identity tls.Certificate, authority *x509.Certificate) {
		roots := x509.NewCertPool()
		roots.AddCert(authority)
		certificate.Store(&identity)
		authorities.Store(roots)
		transport.RetireConnections()
	}
	client := &http.Client{Transport: transport}

	rotate(issue("monday"), server.Certificate())
	printBody(client.Get(server.URL))
	rotate(issue("tuesday"), server.Certificate())
	printBody(client.Get(server.URL))
	rotate(issue("wednesday"), issue("another authority").Leaf)
	_, err := client.Get(server.URL)
	fmt.Println("the old authority is distrusted:", errors.As(err, new(x509.UnknownAuthorityError)))
	// Output:
	// hello, monday
	// hello, tuesday
	// the old authority is distrusted: true
}

func ExampleError() {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer server.Close()
	transport := sluice.New()
	transport.DetailedErrors = true
	transport.ResponseHeaderTimeout = 10 * time.Millisecond
	defer transport.Close()

	_, err := (&http.Client{Transport: transport}).Get(server.URL)
	if failure, ok := errors.AsType[*sluice.Error](err); ok {
		fmt.Println(failure.Phase, failure.Protocol, failure.Timeout(), sluice.Unsent(err))
	}
	// Output: wait HTTP/1.1 true false
}

// issue stands in for whatever gives the program its certificates.
func issue(name string) tls.Certificate { return testkit.CA.Issue(name) }
