package standard_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestMain(m *testing.M) { Main(m) }

func clientOf(rt http.RoundTripper) *http.Client { return &http.Client{Transport: rt} }

func TestSluiceCarriesItsRequests(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyProto)
		f.Transport.MaxConnsPerHost = 7
		standard := f.Transport.Standard()
		AssertEqual(t, "the same one each time", f.Transport.Standard() == standard, true)
		AssertEqual(t, "MaxConnsPerHost", standard.MaxConnsPerHost, 7)
		AssertEqual(t, "protocol", Get(t, clientOf(standard), f.URL), m.Proto())
		AssertEqual(t, "dials", f.Transport.Stats().Total.Dials, 1)

		standard.CloseIdleConnections()
		AssertEqual(t, "closes", f.Transport.Stats().Total.Closes, SimCloses{sluice.CloseByClient: 1})
		f.Transport.Shutdown(t.Context())
		err := RoundTripError(t, standard, NewRequest(t, "GET", f.URL, nil))
		AssertErrorIs(t, err, sluice.ErrClosed)
	})
}

func TestFieldsTakeEffectUntilTheFirstRequest(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		s := StartServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.WriteString(w, r.Proto+r.Header.Get("Accept-Encoding"))
		})
		tr := sluice.New()
		defer tr.Close()
		standard := tr.Standard()
		standard.Clone()
		standard.CloseIdleConnections()

		var dialled Journal
		standard.TLSClientConfig = &tls.Config{RootCAs: CA.Roots}
		standard.DialContext = DialOnly(s.Listener, &dialled)
		standard.Proxy = nil
		standard.Protocols = m.Protocols()
		tr.DisableCompression = true // and on the other of the two
		AssertEqual(t, "reply", Get(t, clientOf(standard), m.Scheme()+"://example.test:81"), m.Proto())
		AssertEqual(t, "dials", dialled.All(), []string{"tcp example.test:81"})
		AssertEqual(t, "dials by sluice", tr.Stats().Total.Dials, 1)
	})
}

// Closures from one literal share their code, and differ only in what they captured.
func TestReplacedFunctionIsNoticed(t *testing.T) {
	proxy := StartServer(t, H1, ReplyHost)
	tr := NewTransport(t, H1)
	tr.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: RefusingAddr(t)})
	tr.Standard().Proxy = http.ProxyURL(Must(url.Parse(proxy.URL)))
	AssertEqual(t, "reply", Get(t, clientOf(tr.Standard()), "http://example.test"), "example.test")
}

func TestRequestKeepsItsOwnBody(t *testing.T) {
	f := NewFixture(t, H1, ReplyDigest)
	client := clientOf(f.Transport.Standard())
	buffer := bytes.NewBufferString("text")
	_, err := client.Do(NewRequest(t, "POST", "http://"+RefusingAddr(t), buffer))
	AssertEqual(t, "Unsent", sluice.Unsent(err), true)

	req := NewRequest(t, "POST", f.URL, buffer)
	res := Send(t, client, req)
	AssertEqual(t, "upload", ReadBody(t, res), DigestOf("text"))
	AssertEqual(t, "Response.Request has the request's body and URL", res.Request.Body == req.Body && res.Request.URL == req.URL, true)
}

func TestRegisteredProtocolsAreReached(t *testing.T) {
	tr := NewTransport(t, H1)
	files := http.NewFileTransportFS(fstest.MapFS{"name": {Data: []byte("text")}})
	tr.RegisterProtocol("before", files)
	client := clientOf(tr.Standard())
	tr.RegisterProtocol("after", files)
	for _, scheme := range []string{"before", "after"} {
		AssertEqual(t, scheme, Get(t, client, scheme+":///name"), "text")
	}
}

// keptByNetHTTP has the two ways in which net/http makes a connection itself.
var keptByNetHTTP = map[string]func(*http.Transport, *http.Request) (*http.Response, error){
	"clone": func(standard *http.Transport, req *http.Request) (*http.Response, error) {
		req.Close = true
		return standard.Clone().RoundTrip(req)
	},
	"WebSocket": func(standard *http.Transport, req *http.Request) (*http.Response, error) {
		req.Close = true
		req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
		return standard.RoundTrip(req)
	},
}

func TestWhatNetHTTPKeepsHasTheSameSettings(t *testing.T) {
	for name, send := range keptByNetHTTP {
		t.Run(name, func(t *testing.T) {
			f := NewFixture(t, HTTPS1, ReplyOK)
			var asked Journal
			f.Transport.Resolver = new(SimDNS)
			f.Transport.Proxy = func(req *http.Request) (*url.URL, error) {
				asked.Add("proxy")
				return nil, nil
			}
			f.Transport.Dialer = &net.Dialer{Control: func(_, addr string, _ syscall.RawConn) error {
				asked.Add("%s", addr)
				return nil
			}}
			url := strings.Replace(f.URL, "127.0.0.1", "example.test", 1)
			AssertEqual(t, "reply", ReadBody(t, Must(send(f.Transport.Standard(), NewRequest(t, "GET", url, nil)))), "ok")
			AssertEqual(t, "hooks", asked.All(), []string{"proxy", f.Server.Listener.Addr().String()})
			AssertEqual(t, "dials by sluice", f.Transport.Stats().Total.Dials, 0)
		})
	}
}

func TestGuardHasNoWayRound(t *testing.T) {
	forbidden := errors.New("forbidden address")
	for name, tc := range map[string]struct {
		set  func(*sluice.Transport)
		want string
	}{
		"the guard refuses": {func(*sluice.Transport) {}, forbidden.Error()},
		"DialTLSContext":    {func(tr *sluice.Transport) { tr.DialTLSContext = new(tls.Dialer).DialContext }, "Control"},
		"DialContext":       {func(tr *sluice.Transport) { tr.DialContext = new(net.Dialer).DialContext }, "Control"},
	} {
		t.Run(name, func(t *testing.T) {
			f := NewFixture(t, HTTPS1, ReplyOK)
			f.Transport.Dialer = &net.Dialer{Control: func(string, string, syscall.RawConn) error { return forbidden }}
			tc.set(f.Transport)
			AssertErrorText(t, RoundTripError(t, f.Transport.Standard(), NewRequest(t, "GET", f.URL, nil)), tc.want)
			for _, send := range keptByNetHTTP {
				_, err := send(f.Transport.Standard(), NewRequest(t, "GET", f.URL, nil))
				AssertErrorText(t, err, tc.want)
			}
		})
	}
}

func TestRoutesAreRacedAndRemembered(t *testing.T) {
	for name, build := range map[string]func(*net.Dialer) http.RoundTripper{
		"Standard": func(d *net.Dialer) http.RoundTripper { return (&sluice.Transport{Dialer: d}).Standard() },
		// As in http.DefaultTransport.
		"From a plain net.Dialer": func(d *net.Dialer) http.RoundTripper { return sluice.From(&http.Transport{DialContext: d.DialContext}) },
	} {
		t.Run(name, func(t *testing.T) {
			s := StartServer(t, H1, ReplyOK)
			var dialled Journal
			client := clientOf(build(&net.Dialer{
				Resolver: ResolverOf(IPB, IPA),
				ControlContext: func(ctx context.Context, _, addr string, _ syscall.RawConn) error {
					ip := netip.MustParseAddrPort(addr).Addr().String()
					dialled.Add("%s", ip)
					if ip == IPB {
						<-ctx.Done() // a dead IP
					}
					return ctx.Err()
				},
			}))
			client.Timeout = Watchdog
			for range 2 {
				AssertEqual(t, "reply", Get(t, client, strings.Replace(s.URL, IPA, "example.test.", 1)), "ok")
				client.CloseIdleConnections()
			}
			AssertEqual(t, "dials", dialled.All(), []string{IPB, IPA, IPA})
		})
	}
}

func TestServerThatSpeaksHTTP2UnaskedIsNamed(t *testing.T) {
	const settings = "\x00\x00\x06\x04\x00\x00\x00\x00\x00" + "\x00\x03\x00\x00\x00\x64"
	err := RoundTripError(t, NewTransport(t, H1), NewRequest(t, "GET", StartTextServer(t, settings), nil))
	AssertErrorText(t, err, "the server spoke HTTP/2")
}

// The standard transport always has a DialContext, so this field alone decides, as in net/http.
func TestForceAttemptHTTP2TakesEffect(t *testing.T) {
	for name, tc := range map[string]struct {
		transport *sluice.Transport
		tlsConfig *tls.Config
		force     bool
	}{
		"turned off":                       {sluice.New(), nil, false},
		"on, beside a new TLSClientConfig": {new(sluice.Transport), new(tls.Config), true},
	} {
		t.Run(name, func(t *testing.T) {
			offered := make(chan []string, 1)
			s := StartServer(t, H2, ReplyOK, func(s *httptest.Server) {
				s.TLS.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
					offered <- hello.SupportedProtos
					return nil, errors.New("the hello is enough")
				}
			})
			defer tc.transport.Close()
			standard := tc.transport.Standard()
			standard.TLSClientConfig = tc.tlsConfig
			standard.ForceAttemptHTTP2 = tc.force
			RoundTripError(t, standard, NewRequest(t, "GET", s.URL, nil))
			AssertEqual(t, "h2 is offered", slices.Contains(Await(t, offered), "h2"), tc.force)
		})
	}
}
