package dialing_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// A foreignTLSConn stands for another TLS library's connection.
type foreignTLSConn struct {
	net.Conn
	state tls.ConnectionState
}

func (c foreignTLSConn) ConnectionState() tls.ConnectionState { return c.state }

func TestDialTLSContext(t *testing.T) {
	for name, finish := range map[string]func(*tls.Conn) (net.Conn, error){
		"handshake done":   func(c *tls.Conn) (net.Conn, error) { return c, c.Handshake() },
		"handshake undone": func(c *tls.Conn) (net.Conn, error) { return c, nil },
		"another library": func(c *tls.Conn) (net.Conn, error) {
			err := c.Handshake()
			return foreignTLSConn{c, c.ConnectionState()}, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			EachMode(t, func(t *testing.T, m Mode) {
				f := NewFixture(t, m, ReplyProto)
				var asked Journal
				f.Transport.TLSClientConfig = nil
				f.Transport.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("wrong dialer") }
				f.Transport.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
					config := &tls.Config{RootCAs: CA.Roots, ServerName: "localhost", NextProtos: []string{"h2", "http/1.1"}}
					return finish(tls.Client(Must(DialOnly(f.Server.Listener, &asked)(ctx, network, addr)), config))
				}
				for range 2 {
					res := Send(t, f.Client, NewRequest(t, "GET", "https://example.test", nil))
					AssertEqual(t, "protocol", ReadBody(t, res), m.Proto())
					AssertEqual(t, "TLS is the dialer's", res.TLS != nil && res.TLS.ServerName == "localhost", true)
				}
				AssertEqual(t, "dials", asked.All(), []string{"tcp example.test:443"})
				AssertErrorText(t, RoundTripError(t, f.Transport, NewRequest(t, "GET", "http://example.test", nil)), "wrong dialer")
			}, HTTPS1, H2)
		})
	}
}

// A sidecar may do the TLS, so that the dialer returns a plain connection.
func TestDialTLSContextWithoutTLS(t *testing.T) {
	f := NewFixture(t, H1, ReplyOK)
	f.Transport.DialTLSContext = DialOnly(f.Server.Listener, new(Journal))
	res := Send(t, f.Client, NewRequest(t, "GET", "https://example.test", nil))
	AssertEqual(t, "body", ReadBody(t, res), "ok")
	AssertEqual(t, "TLS is nil", res.TLS == nil, true)
}

func TestClientCertificates(t *testing.T) {
	certificate := CA.Issue("client.test")
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.WriteString(w, r.TLS.PeerCertificates[0].Subject.CommonName)
		}, func(s *httptest.Server) {
			s.TLS.ClientAuth, s.TLS.ClientCAs = tls.RequireAndVerifyClientCert, CA.Roots
		})
		listed, chosen := NewTransport(t, m), NewTransport(t, m)
		listed.TLSClientConfig.Certificates = []tls.Certificate{certificate}
		chosen.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
		AssertEqual(t, "Certificates", Get(t, &http.Client{Transport: listed}, f.URL), "client.test")
		AssertEqual(t, "GetClientCertificate", Get(t, &http.Client{Transport: chosen}, f.URL), "client.test")
	}, HTTPS1, H2)
}

// In TLS 1.3 the refusal comes after the client's side of the handshake has ended.
func TestMissingClientCertificateIsNamed(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyOK, func(s *httptest.Server) { s.TLS.ClientAuth = tls.RequireAnyClientCert })
		AssertErrorText(t, RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil)), "certificate required")
	}, HTTPS1, H2)
}

func TestTheCertificateIsCheckedAgainstTheURL(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyHost)
		req := NewRequest(t, "GET", "https://other.test", nil)
		req.Host = "example.test"
		AssertErrorText(t, RoundTripError(t, f.Transport, req), "not other.test")

		for name, relax := range map[string]func(*tls.Config){
			"ServerName":         func(c *tls.Config) { c.ServerName = "localhost" },
			"InsecureSkipVerify": func(c *tls.Config) { c.InsecureSkipVerify = true },
		} {
			tr := f.Transport.Clone()
			defer tr.Close()
			relax(tr.TLSClientConfig)
			AssertEqual(t, name, Get(t, &http.Client{Transport: tr}, "https://other.test"), "other.test")
		}
	}, HTTPS1, H2)
}

func TestTLSResumption(t *testing.T) {
	for name, tc := range map[string]struct {
		set     func(*tls.Config)
		resumes bool
	}{
		"by default":             {func(*tls.Config) {}, false},
		"own cache":              {func(c *tls.Config) { c.ClientSessionCache = tls.NewLRUClientSessionCache(1) }, true},
		"own cache that forgets": {func(c *tls.Config) { c.ClientSessionCache = forgetfulSessionCache{} }, false},
	} {
		t.Run(name, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.Respond = func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, strconv.FormatBool(r.TLS.DidResume)) }
				tc.set(n.Transport.TLSClientConfig)
				ownCache := n.Transport.TLSClientConfig.ClientSessionCache
				var resumed []string
				for _, host := range []string{"a", "a", "b"} {
					resumed = append(resumed, Get(t, &http.Client{Transport: n.Transport}, n.URL(host)))
					n.Sleep(time.Second)
					n.Transport.CloseIdleConnections()
				}
				MustEqual(t, "resumed", resumed, []string{"false", strconv.FormatBool(tc.resumes), "false"})
				if n.Transport.TLSClientConfig.ClientSessionCache != ownCache {
					t.Error("the caller's tls.Config was modified")
				}
			}, HTTPS1, H2)
		})
	}
}

type forgetfulSessionCache struct{}

func (forgetfulSessionCache) Get(string) (*tls.ClientSessionState, bool) { return nil, false }

func (forgetfulSessionCache) Put(string, *tls.ClientSessionState) {}
