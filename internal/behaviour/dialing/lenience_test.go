package dialing_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestReplacedDefaultResolverIsUsedAtEachLookup(t *testing.T) {
	defer func(guard *net.Resolver) { net.DefaultResolver = guard }(net.DefaultResolver)
	tr := NewTransport(t, H1)
	for range 2 {
		var asked atomic.Bool
		net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			asked.Store(true)
			return nil, errors.New("no name server")
		}}
		RoundTripError(t, tr, NewRequest(t, http.MethodGet, "http://"+SimHost("a"), nil))
		MustEqual(t, "the replacement was asked", asked.Load(), true)
	}
}

func TestContextOfAResolvedDialOutlivesIt(t *testing.T) {
	for name, ips := range map[string][]string{"one IP": {IPA}, "a race": {IPB, IPA}} {
		t.Run(name, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.DNS.Set(SimHost("a"), ips...)
				n.SetFault(IPB, SimSilent)
				n.Transport.Dialer = &net.Dialer{Timeout: time.Second}
				n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
					conn, err := n.Dial(ctx, network, addr)
					if err == nil {
						context.AfterFunc(ctx, func() { conn.Close() })
					}
					return conn, err
				}
				c := n.Start("a")
				n.Sleep(time.Minute)
				MustEqual(t, "connection", c.Finish(), 1)
				MustEqual(t, "dials in progress", n.PendingDials(), 0)
			})
		})
	}
}

func TestDialerTimeoutEndsADialFunctionAsATimeout(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimSilent)
		n.Transport.Dialer = &net.Dialer{Timeout: time.Second}
		WantTimeoutError(t, n.Start("a").Result())
	}, H1)
}

func TestHTTP2OverACBCSuite(t *testing.T) {
	suites := []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA}
	f := NewFixture(t, H2, ReplyOK, func(s *httptest.Server) {
		s.Config.HTTP2 = &http.HTTP2Config{PermitProhibitedCipherSuites: true}
		s.TLS.MaxVersion = tls.VersionTLS12
		s.TLS.CipherSuites = suites
	})
	res := Send(t, f.Client, NewRequest(t, http.MethodGet, f.URL, nil))
	ReadBody(t, res)
	MustEqual(t, "protocol", res.Proto, "HTTP/2.0")
	MustEqual(t, "suite", res.TLS.CipherSuite, suites[0])
}

func TestIPv6ZoneIsNoPartOfTheNameToVerify(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Launch(NewRequest(t, http.MethodGet, "https://[::1%25lo]", nil)).Finish()
		MustEqual(t, "dialled", n.Dialled(), []string{"::1%lo"})
	}, HTTPS1, H2)
}

func TestHTTP1IsSpokenWhenNothingElseWasAgreed(t *testing.T) {
	for name, tc := range map[string]struct {
		protos []string // the server's
		set    func(*sluice.Transport)
	}{
		"Protocols without HTTP/1": {nil, func(tr *sluice.Transport) { tr.Protocols = H2.Protocols() }},
		"a private ALPN name":      {[]string{"x-private"}, func(tr *sluice.Transport) { tr.TLSClientConfig.NextProtos = []string{"x-private"} }},
	} {
		t.Run(name, func(t *testing.T) {
			l := tls.NewListener(Listen(t, "127.0.0.1:0"), &tls.Config{Certificates: []tls.Certificate{ServerCert}, NextProtos: tc.protos})
			AcceptEach(t, l, func(c net.Conn) {
				c.Read(make([]byte, 4096))
				c.Write([]byte("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"))
			})
			tr := NewTransport(t, HTTPS1)
			tc.set(tr)
			MustEqual(t, "body", Get(t, &http.Client{Transport: tr}, "https://"+l.Addr().String()), "ok")
		})
	}
}

func TestProxyWithAnUnknownSchemeIsAnHTTPProxy(t *testing.T) {
	f := NewFixture(t, H1, func(w http.ResponseWriter, r *http.Request) { w.Write([]byte(r.RequestURI)) })
	proxy := Must(url.Parse(f.URL))
	proxy.Scheme = "proxy"
	f.Transport.Proxy = http.ProxyURL(proxy)
	MustEqual(t, "target", Get(t, f.Client, "http://example.test/a"), "http://example.test/a")
}
