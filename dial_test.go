package sluice_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestDialContextGetsTheUnresolvedHost(t *testing.T) {
	certificate := testCA.issue("example.test", "xn--bcher-kva.test", "::1")
	eachMode(t, func(t *testing.T, m mode) {
		s := startServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.TLS != nil {
				w.Header().Set("Server-Name", r.TLS.ServerName)
			}
			replyHost(w, r)
		}, func(s *httptest.Server) { s.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}} })
		port := map[string]string{"http": "80", "https": "443"}[m.scheme()]
		for authority, want := range map[string]struct{ dialed, host, serverName string }{
			"example.test":      {"example.test:" + port, "example.test", "example.test"},
			"example.test:":     {"example.test:" + port, "example.test", "example.test"},
			"user@example.test": {"example.test:" + port, "example.test", "example.test"},
			"example.test.:81":  {"example.test.:81", "example.test.:81", "example.test"},
			"bücher.test:81":    {"xn--bcher-kva.test:81", "xn--bcher-kva.test:81", "xn--bcher-kva.test"},
			"[::1]":             {"[::1]:" + port, "[::1]", ""},
			"[::1]:81":          {"[::1]:81", "[::1]:81", ""},
		} {
			var asked journal
			tr := newTransport(t, m)
			tr.DialContext = dialOnly(s.Listener, &asked)
			res := send(t, &http.Client{Transport: tr}, newRequest(t, "GET", m.scheme()+"://"+authority, nil))
			assertEqual(t, authority+": Host", readBody(t, res), want.host)
			assertEqual(t, authority+": dials", asked.all(), []string{"tcp " + want.dialed})
			if m.isTLS() {
				assertEqual(t, authority+": SNI", res.Header.Get("Server-Name"), want.serverName)
			}
		}
	})
}

// Names that are not valid in DNS are common in front of custom dialers.
func TestDialContextGetsOddHostsUnchanged(t *testing.T) {
	f := newFixture(t, h1, replyHost)
	var asked journal
	f.tr.DialContext = dialOnly(f.server.Listener, &asked)
	assertEqual(t, "Host", get(t, f.client, "http://my_service"), "my_service")
	assertEqual(t, "Host without the zone", get(t, f.client, "http://[fe80::1%25eth0]:81"), "[fe80::1]:81")
	assertEqual(t, "dials", asked.all(), []string{"tcp my_service:80", "tcp [fe80::1%eth0]:81"})
}

func TestIPv6Loopback(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		l, err := net.Listen("tcp", "[::1]:0")
		if err != nil {
			t.Skipf("no IPv6 here: %v", err)
		}
		f := newFixture(t, m, replyHost, onListener(l))
		assertEqual(t, "Host", get(t, f.client, f.url), l.Addr().String())
	})
}

// A bareConn has neither deadlines nor addresses, like a stream in an SSH or
// WebSocket tunnel.
type bareConn struct{ io.ReadWriteCloser }

func (bareConn) LocalAddr() net.Addr              { return nil }
func (bareConn) RemoteAddr() net.Addr             { return nil }
func (bareConn) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (bareConn) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (bareConn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }

// A maskedConn changes every byte on the wire. It has all of a socket's
// methods, so a transport that goes round Read or Write sends nonsense.
type maskedConn struct{ *net.TCPConn }

func mask(p []byte) []byte {
	masked := make([]byte, len(p))
	for i, b := range p {
		masked[i] = ^b
	}
	return masked
}

func (c maskedConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	return copy(p, mask(p[:n])), err
}

func (c maskedConn) Write(p []byte) (int, error) { return c.TCPConn.Write(mask(p)) }

type maskedListener struct{ net.Listener }

func (l maskedListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return struct{ net.Conn }{maskedConn{c.(*net.TCPConn)}}, nil
}

func TestCustomConnections(t *testing.T) {
	kinds := map[string]func(*testing.T) (net.Listener, func() net.Conn){
		"Unix socket": func(t *testing.T) (net.Listener, func() net.Conn) {
			l := listenUnix(t)
			return l, func() net.Conn { return must(net.Dial("unix", l.Addr().String())) }
		},
		"net.Pipe": func(*testing.T) (net.Listener, func() net.Conn) {
			l := newMemListener()
			return l, func() net.Conn {
				client, server := net.Pipe()
				l.conns <- server
				return client
			}
		},
		"no deadlines or addresses": func(t *testing.T) (net.Listener, func() net.Conn) {
			l := listen(t, "127.0.0.1:0")
			return l, func() net.Conn { return bareConn{must(net.Dial("tcp", l.Addr().String()))} }
		},
		"wrapped socket": func(t *testing.T) (net.Listener, func() net.Conn) {
			l := listen(t, "127.0.0.1:0")
			return maskedListener{l}, func() net.Conn { return maskedConn{must(net.Dial("tcp", l.Addr().String())).(*net.TCPConn)} }
		},
	}
	data := noise(300_000)
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) {
			eachMode(t, func(t *testing.T, m mode) {
				l, dial := kind(t)
				f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					if r.Method == "GET" {
						replyThenStall(w, r)
					} else {
						w.Write(must(io.ReadAll(r.Body)))
					}
				}, onListener(l))
				var asked journal
				f.tr.MaxConnsPerHost = 1
				f.tr.DialContext = func(context.Context, string, string) (net.Conn, error) {
					asked.add("dial")
					return dial(), nil
				}
				url := m.scheme() + "://example.test"
				for _, text := range []string{"small", data, "", "small"} {
					echoed := readBody(t, send(t, f.client, newRequest(t, "POST", url, strings.NewReader(text))))
					assertEqual(t, "echo", digestOf(echoed), digestOf(text))
				}
				assertEqual(t, "dials", len(asked.all()), 1)

				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				res := send(t, f.client, newRequest(t, "GET", url, nil).WithContext(ctx))
				defer res.Body.Close()
				readExactly(t, res.Body, "start")
				go cancel()
				if _, err := io.ReadAll(res.Body); err != context.Canceled {
					t.Errorf("error = %v, want context.Canceled", err)
				}
			})
		})
	}
}

type tenantKey struct{}

func TestDialContextSeesTheRequestsValues(t *testing.T) {
	tr := newTransport(t, h1)
	tr.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return nil, fmt.Errorf("no route for %v", ctx.Value(tenantKey{}))
	}
	req := newRequest(t, "GET", "http://example.test", nil).WithContext(context.WithValue(t.Context(), tenantKey{}, "acme"))
	assertErrorText(t, roundTripError(t, tr, req), "no route for acme")
}

func TestDialerThatReturnsNothing(t *testing.T) {
	tr := newTransport(t, h1)
	tr.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, nil }
	tr.DialTLSContext = tr.DialContext
	for _, url := range []string{"http://example.test", "https://example.test"} {
		assertErrorText(t, roundTripError(t, tr, newRequest(t, "GET", url, nil)), "nil")
	}
}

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
			eachMode(t, func(t *testing.T, m mode) {
				f := newFixture(t, m, replyProto)
				var asked journal
				f.tr.TLSClientConfig = nil
				f.tr.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("wrong dialer") }
				f.tr.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
					config := &tls.Config{RootCAs: testCA.roots, ServerName: "localhost", NextProtos: []string{"h2", "http/1.1"}}
					return finish(tls.Client(must(dialOnly(f.server.Listener, &asked)(ctx, network, addr)), config))
				}
				for range 2 {
					res := send(t, f.client, newRequest(t, "GET", "https://example.test", nil))
					assertEqual(t, "protocol", readBody(t, res), m.proto())
					assertEqual(t, "TLS is the dialer's", res.TLS != nil && res.TLS.ServerName == "localhost", true)
				}
				assertEqual(t, "dials", asked.all(), []string{"tcp example.test:443"})
				assertErrorText(t, roundTripError(t, f.tr, newRequest(t, "GET", "http://example.test", nil)), "wrong dialer")
			}, https1, h2)
		})
	}
}

// A sidecar may do the TLS, so that the dialer returns a plain connection.
func TestDialTLSContextWithoutTLS(t *testing.T) {
	f := newFixture(t, h1, replyOK)
	f.tr.DialTLSContext = dialOnly(f.server.Listener, new(journal))
	res := send(t, f.client, newRequest(t, "GET", "https://example.test", nil))
	assertEqual(t, "body", readBody(t, res), "ok")
	assertEqual(t, "TLS is nil", res.TLS == nil, true)
}

func TestClientCertificates(t *testing.T) {
	certificate := testCA.issue("client.test")
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.WriteString(w, r.TLS.PeerCertificates[0].Subject.CommonName)
		}, func(s *httptest.Server) {
			s.TLS.ClientAuth, s.TLS.ClientCAs = tls.RequireAndVerifyClientCert, testCA.roots
		})
		listed, chosen := newTransport(t, m), newTransport(t, m)
		listed.TLSClientConfig.Certificates = []tls.Certificate{certificate}
		chosen.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
		assertEqual(t, "Certificates", get(t, &http.Client{Transport: listed}, f.url), "client.test")
		assertEqual(t, "GetClientCertificate", get(t, &http.Client{Transport: chosen}, f.url), "client.test")
	}, https1, h2)
}

// In TLS 1.3 the refusal comes after the client's side of the handshake has ended.
func TestMissingClientCertificateIsNamed(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyOK, func(s *httptest.Server) { s.TLS.ClientAuth = tls.RequireAnyClientCert })
		assertErrorText(t, roundTripError(t, f.tr, newRequest(t, "GET", f.url, nil)), "certificate required")
	}, https1, h2)
}

func TestTheCertificateIsCheckedAgainstTheURL(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyHost)
		req := newRequest(t, "GET", "https://other.test", nil)
		req.Host = "example.test"
		assertErrorText(t, roundTripError(t, f.tr, req), "not other.test")

		for name, relax := range map[string]func(*tls.Config){
			"ServerName":         func(c *tls.Config) { c.ServerName = "localhost" },
			"InsecureSkipVerify": func(c *tls.Config) { c.InsecureSkipVerify = true },
		} {
			tr := f.tr.Clone()
			defer tr.Close()
			relax(tr.TLSClientConfig)
			assertEqual(t, name, get(t, &http.Client{Transport: tr}, "https://other.test"), "other.test")
		}
	}, https1, h2)
}

// A dialer that starts a process or an RPC stream often ties it to its context.
func TestDialContextIsNotCancelledWhileTheConnectionLives(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyOK)
		dial, contexts := f.tr.DialContext, make(chan context.Context, 2)
		f.tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			contexts <- ctx
			return dial(ctx, network, addr)
		}
		ctx, cancel := context.WithCancel(t.Context())
		readBody(t, send(t, f.client, newRequest(t, "GET", f.url, nil).WithContext(ctx)))
		cancel()
		time.Sleep(time.Minute)
		if err := await(t, contexts).Err(); err != nil {
			t.Errorf("the dial's context: %v", err)
		}
	})
}

func TestDialerOptionsApply(t *testing.T) {
	f := newFixture(t, h1, replyOK)
	var controlled journal
	f.tr.Dialer = &net.Dialer{ControlContext: func(ctx context.Context, network, addr string, _ syscall.RawConn) error {
		controlled.add("%v %s %s", ctx.Value(tenantKey{}), network, addr)
		return nil
	}}
	req := newRequest(t, "GET", f.url, nil).WithContext(context.WithValue(t.Context(), tenantKey{}, "acme"))
	readBody(t, send(t, f.client, req))
	assertEqual(t, "calls", controlled.all(), []string{"acme tcp4 " + req.Host})
}

// Older programs limit a request by a deadline set in their dialer or in GotConn.
func TestDeadlineOnTheCallersSocketIsKept(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		stop := make(chan struct{})
		defer close(stop)
		f := newFixture(t, m, stallByPath(stop))
		get(t, f.client, f.url)
		req := withTrace(newRequest(t, "POST", f.url+"/head", nil), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
			info.Conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		}})
		assertErrorIs(t, await(t, fetchInBackground(f.client, req)), os.ErrDeadlineExceeded)
	})
}

// Kubernetes closes its dialer's connections when a client certificate is rotated.
func TestCallerClosesItsOwnSockets(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		stop := make(chan struct{})
		defer close(stop)
		f := newFixture(t, m, stallByPath(stop))
		conns := make(chan net.Conn, 3)
		f.tr.DialContext = new(net.Dialer).DialContext
		wrapConns(f.tr, func(c net.Conn) net.Conn { conns <- c; return c })
		get(t, f.client, f.url)
		await(t, conns).Close()

		res := send(t, f.client, newRequest(t, "GET", f.url+"/body", nil))
		defer res.Body.Close()
		readExactly(t, res.Body, "start")
		go await(t, conns).Close()
		_, err := io.ReadAll(res.Body)
		assertErrorIs(t, err, net.ErrClosed)
		assertEqual(t, "next response", get(t, f.client, f.url), "ok")
	})
}
