package dialing_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// A testProxy notes what it is asked. Whatever the target, its tunnels lead to origin.
type testProxy struct {
	url     *url.URL
	origin  net.Listener
	asked   Journal
	connect string // the answer to CONNECT
}

// startProxy starts an http, https, socks5 or socks5h proxy that answers CONNECT with connect.
func startProxy(t *testing.T, scheme string, origin net.Listener, connect string) *testProxy {
	l := Listen(t, "127.0.0.1:0")
	p := &testProxy{url: &url.URL{Scheme: scheme, Host: l.Addr().String()}, origin: origin, connect: connect}
	switch scheme {
	case "http":
		AcceptEach(t, l, p.serveHTTP)
	case "https":
		AcceptEach(t, tls.NewListener(l, &tls.Config{Certificates: []tls.Certificate{CA.Issue("127.0.0.1")}}), p.serveHTTP)
	default:
		AcceptEach(t, l, p.serveSOCKS)
	}
	return p
}

const tunnelOpen = "HTTP/1.1 200 Connection established\r\n\r\n"

func (p *testProxy) serveHTTP(c net.Conn) {
	requests := bufio.NewReader(c)
	for {
		req, err := http.ReadRequest(requests)
		if err != nil {
			return
		}
		line := req.Method + " " + req.RequestURI
		if user, password, ok := (&http.Request{Header: http.Header{"Authorization": req.Header["Proxy-Authorization"]}}).BasicAuth(); ok {
			line += " as " + user + ":" + password
		}
		if tag := req.Header.Get("Tag"); tag != "" {
			line += " tag " + tag
		}
		p.asked.Add("%s", line)
		if req.Method == "CONNECT" {
			io.WriteString(c, p.connect)
			p.relay(c)
			return
		}
		fmt.Fprintf(c, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%[2]s", len(c.RemoteAddr().String()), c.RemoteAddr())
	}
}

// serveSOCKS speaks RFC 1928 and 1929, for targets given by name.
func (p *testProxy) serveSOCKS(c net.Conn) {
	read := func(n int) []byte {
		b := make([]byte, n)
		io.ReadFull(c, b)
		return b
	}
	counted := func() string { return string(read(int(read(1)[0]))) }
	const version, byPassword = 5, 2
	read(1)
	var login string
	if strings.ContainsRune(counted(), byPassword) {
		c.Write([]byte{version, byPassword})
		read(1)
		login = " as " + counted() + ":" + counted()
		c.Write([]byte{1, 0})
	} else {
		c.Write([]byte{version, 0})
	}
	read(4)
	p.asked.Add("CONNECT %s:%d%s", counted(), binary.BigEndian.Uint16(read(2)), login)
	if p.connect != tunnelOpen {
		const notAllowed = 2
		c.Write([]byte{version, notAllowed, 0, 1, 0, 0, 0, 0, 0, 0})
		return
	}
	c.Write([]byte{version, 0, 0, 1, 0, 0, 0, 0, 0, 0})
	p.relay(c)
}

func (p *testProxy) relay(c net.Conn) {
	origin, err := net.Dial("tcp", p.origin.Addr().String())
	if err != nil {
		return
	}
	go func() {
		io.Copy(origin, c)
		origin.Close()
	}()
	io.Copy(c, origin)
}

// newProxyFixture is a fixture whose url names example.test, behind a proxy.
func newProxyFixture(t *testing.T, m Mode, scheme, connect string) (*Fixture, *testProxy) {
	f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Proto, " ", r.RequestURI, r.Header["Proxy-Authorization"], r.Header["Tag"])
	})
	p := startProxy(t, scheme, f.Server.Listener, connect)
	f.URL, f.Transport.Proxy = m.Scheme()+"://example.test", http.ProxyURL(p.url)
	return f, p
}

func TestTunnels(t *testing.T) {
	for scheme, modes := range map[string][]Mode{"http": {HTTPS1, H2}, "https": {HTTPS1, H2}, "socks5": nil, "socks5h": nil} {
		for login, user := range map[string]*url.Userinfo{"": nil, " as me:p@ss/word": url.UserPassword("me", "p@ss/word")} {
			t.Run(scheme+login, func(t *testing.T) {
				EachMode(t, func(t *testing.T, m Mode) {
					f, p := newProxyFixture(t, m, scheme, tunnelOpen)
					p.url.User = user
					for range 2 {
						res := Send(t, f.Client, NewRequest(t, "GET", f.URL+":81/a?b", nil))
						AssertEqual(t, "what the origin saw", ReadBody(t, res), m.Proto()+" /a?b[] []")
						AssertEqual(t, "TLS is the origin's", res.TLS != nil && res.TLS.ServerName == "example.test", m.IsTLS())
					}
					Get(t, f.Client, f.URL+":82")
					AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"CONNECT example.test:81" + login, "CONNECT example.test:82" + login})
				}, modes...)
			})
		}
	}
}

func TestPlainRequestsGoToTheProxyInAbsoluteForm(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) {
			f, p := newProxyFixture(t, H1, scheme, tunnelOpen)
			p.url.User = url.UserPassword("me", "pw")
			f.Transport.ProxyConnectHeader = http.Header{"Tag": {"only for CONNECT"}}
			first := Get(t, f.Client, "http://user:secret@example.test/a?b#c")
			AssertEqual(t, "connection for another host", Get(t, f.Client, "http://bücher.test:81"), first)
			req := NewRequest(t, "GET", "http://example.test/", nil)
			req.Host = "virtual.test"
			ReadBody(t, Send(t, f.Client, req))
			AssertEqual(t, "what the proxy saw", p.asked.All(), []string{
				"GET http://example.test/a?b as me:pw", "GET http://xn--bcher-kva.test:81/ as me:pw", "GET http://virtual.test/ as me:pw",
			})
		})
	}
}

func TestProxyCredentialsAreNotSharedBetweenRequests(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f, p := newProxyFixture(t, m, "http", tunnelOpen)
		f.Transport.Proxy = func(r *http.Request) (*url.URL, error) {
			return &url.URL{Scheme: "http", Host: p.url.Host, User: url.UserPassword("me", r.URL.Path[1:])}, nil
		}
		Get(t, f.Client, f.URL+"/one")
		Get(t, f.Client, f.URL+"/two")
		want := []string{"CONNECT example.test:443 as me:one", "CONNECT example.test:443 as me:two"}
		if m == H1 {
			want = []string{"GET http://example.test/one as me:one", "GET http://example.test/two as me:two"}
		}
		AssertEqual(t, "what the proxy saw", p.asked.All(), want)
	}, H1, HTTPS1, H2)
}

func TestAnySuccessOpensTheTunnel(t *testing.T) {
	for _, answer := range []string{
		"HTTP/1.0 200 OK\r\n\r\n",
		"HTTP/1.1 201 Created\r\n\r\n",
		"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n",
		"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
	} {
		f, _ := newProxyFixture(t, H2, "http", answer)
		AssertEqual(t, answer, Get(t, f.Client, f.URL), "HTTP/2.0 /[] []")
	}
}

func TestRefusedTunnelIsAnError(t *testing.T) {
	for _, c := range []struct{ scheme, answer, phrase string }{
		{"http", "HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 2\r\n\r\nno", "407 Proxy Authentication Required"},
		{"http", "HTTP/1.1 302 Found\r\nLocation: /login\r\n\r\n", "302"},
		{"https", "HTTP/1.1 503\r\n\r\n", "503"},
		{"http", "nonsense\r\n\r\n", "malformed HTTP"},
		{"socks5", "no", "not allowed"},
	} {
		f, p := newProxyFixture(t, H2, c.scheme, c.answer)
		p.url.User = url.UserPassword("me", "s3cret")
		body := SpyOn("text")
		err := RoundTripError(t, f.Transport, NewRequest(t, "POST", f.URL, body))
		AssertErrorText(t, err, c.phrase)
		AssertEqual(t, "the error holds the password", strings.Contains(err.Error(), "s3cret"), false)
		AssertEqual(t, "Unsent", sluice.Unsent(err), true)
		AssertEqual(t, "attempts", len(p.asked.All()), 1)
		body.AssertClosedOnce(t)
	}
}

func TestUnreachableProxyError(t *testing.T) {
	for _, scheme := range []string{"http", "https", "socks5"} {
		f, p := newProxyFixture(t, H2, scheme, tunnelOpen)
		p.url.Host = RefusingAddr(t)
		err := AssertErrorType[*net.OpError](t, RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil)))
		AssertEqual(t, scheme+": Op", err.Op, "proxyconnect")
	}
}

func TestDialContextGetsTheProxysAddress(t *testing.T) {
	for proxy, want := range map[string]string{
		"http://proxy.test": "proxy.test:80", "https://proxy.test": "proxy.test:443", "socks5://proxy.test": "proxy.test:1080",
		"socks5h://[::1]": "[::1]:1080", "//proxy.test:3128": "proxy.test:3128",
	} {
		tr := NewTransport(t, H2)
		tr.Proxy = http.ProxyURL(Must(url.Parse(proxy)))
		tr.DialContext = func(_ context.Context, _, addr string) (net.Conn, error) { return nil, errors.New("<" + addr + ">") }
		AssertErrorText(t, RoundTripError(t, tr, NewRequest(t, "GET", "https://example.test", nil)), "<"+want+">")
	}
}

// A proxy that could speak HTTP/2 must still get its CONNECT in HTTP/1.
func TestHTTPSProxyIsNotOfferedHTTP2(t *testing.T) {
	f, p := newProxyFixture(t, H2, "https", tunnelOpen)
	l := Listen(t, "127.0.0.1:0")
	p.url.Host = l.Addr().String()
	AcceptEach(t, l, func(c net.Conn) {
		secure := tls.Server(c, &tls.Config{Certificates: []tls.Certificate{ServerCert}, NextProtos: []string{"h2", "http/1.1"}})
		if secure.Handshake() == nil && secure.ConnectionState().NegotiatedProtocol != "h2" {
			p.serveHTTP(secure)
		}
	})
	AssertEqual(t, "what the origin saw", Get(t, f.Client, f.URL), "HTTP/2.0 /[] []")
}

func TestConnectHeaders(t *testing.T) {
	f, p := newProxyFixture(t, H2, "http", tunnelOpen)
	p.url.User = url.UserPassword("me", "pw")
	f.Transport.ProxyConnectHeader = http.Header{"Tag": {"fixed"}}
	dynamic := f.Transport.Clone()
	defer dynamic.Close()
	dynamic.GetProxyConnectHeader = func(ctx context.Context, proxy *url.URL, target string) (http.Header, error) {
		return http.Header{"Tag": {fmt.Sprintf("%v %s %s", ctx.Value(tenantKey{}), proxy.Host, target)}}, nil
	}
	req := NewRequest(t, "GET", f.URL, nil).WithContext(context.WithValue(t.Context(), tenantKey{}, "acme"))
	for _, tr := range []*sluice.Transport{f.Transport, dynamic} {
		AssertEqual(t, "what the origin saw", ReadBody(t, Must(tr.RoundTrip(req))), "HTTP/2.0 /[] []")
	}
	AssertEqual(t, "what the proxy saw", p.asked.All(), []string{
		"CONNECT example.test:443 as me:pw tag fixed",
		"CONNECT example.test:443 as me:pw tag acme " + p.url.Host + " example.test:443",
	})
	AssertEqual(t, "ProxyConnectHeader afterwards", f.Transport.ProxyConnectHeader, http.Header{"Tag": {"fixed"}})
}

func TestOnProxyConnectResponseSeesARefusal(t *testing.T) {
	f, p := newProxyFixture(t, H2, "http", "HTTP/1.1 403 Forbidden\r\nReason: policy\r\nContent-Length: 7\r\n\r\nblocked")
	var seen Journal
	f.Transport.OnProxyConnectResponse = func(_ context.Context, proxy *url.URL, req *http.Request, res *http.Response) error {
		body, err := io.ReadAll(res.Body)
		seen.Add("%v %s %s %s %s %s", proxy, req.Method, req.Host, res.Status, res.Header.Get("Reason"), body)
		return err
	}
	AssertErrorText(t, RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil)), "Forbidden")
	AssertEqual(t, "calls", seen.All(), []string{p.url.String() + " CONNECT example.test:443 403 Forbidden policy blocked"})
}

func TestProxyHookErrorsReachTheCaller(t *testing.T) {
	veto := errors.New("veto")
	for name, install := range map[string]func(*sluice.Transport){
		"Proxy": func(tr *sluice.Transport) {
			tr.Proxy = func(*http.Request) (*url.URL, error) { return nil, veto }
		},
		"GetProxyConnectHeader": func(tr *sluice.Transport) {
			tr.GetProxyConnectHeader = func(context.Context, *url.URL, string) (http.Header, error) { return nil, veto }
		},
		"OnProxyConnectResponse": func(tr *sluice.Transport) {
			tr.OnProxyConnectResponse = func(context.Context, *url.URL, *http.Request, *http.Response) error { return veto }
		},
	} {
		t.Run(name, func(t *testing.T) {
			f, _ := newProxyFixture(t, H2, "http", tunnelOpen)
			install(f.Transport)
			body := SpyOn("text")
			AssertErrorIs(t, RoundTripError(t, f.Transport, NewRequest(t, "POST", f.URL, body)), veto)
			body.AssertClosedOnce(t)
		})
	}
}

// net/http reads the variables once in a process, so the test runs in a child.
func TestNewUsesTheEnvironmentsProxy(t *testing.T) {
	const inChild = "SLUICE_TEST_PROXY_ENVIRONMENT"
	if os.Getenv(inChild) == "" {
		child := exec.CommandContext(t.Context(), Must(os.Executable()), "-test.run=^"+t.Name()+"$", "-test.timeout="+Watchdog.String())
		child.Env = append(os.Environ(), inChild+"=1", "GORACE=atexit_sleep_ms=0",
			"HTTP_PROXY=plain.test:1", "HTTPS_PROXY=socks5://secure.test:2", "NO_PROXY=.internal.test")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	tr := sluice.New()
	defer tr.Close()
	tr.DialContext = func(_ context.Context, _, addr string) (net.Conn, error) { return nil, errors.New("<" + addr + ">") }
	for url, want := range map[string]string{
		"http://example.test": "<plain.test:1>", "https://example.test": "<secure.test:2>",
		"http://a.internal.test": "<a.internal.test:80>",
	} {
		AssertErrorText(t, RoundTripError(t, tr, NewRequest(t, "GET", url, nil)), want)
	}
}

func TestProxyFunctionMayAddHeaders(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Header.Get("Added")) })
		f.Transport.Proxy = func(r *http.Request) (*url.URL, error) {
			r.Header.Set("Added", "by Proxy")
			return nil, nil
		}
		AssertEqual(t, "header", Get(t, f.Client, f.URL), "by Proxy")
	})
}
