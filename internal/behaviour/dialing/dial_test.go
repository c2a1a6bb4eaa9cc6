package dialing_test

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

	. "github.com/sluice/sluice/internal/testkit"
)

func TestDialContextGetsTheUnresolvedHost(t *testing.T) {
	certificate := CA.Issue("example.test", "xn--bcher-kva.test", "::1")
	EachMode(t, func(t *testing.T, m Mode) {
		s := StartServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.TLS != nil {
				w.Header().Set("Server-Name", r.TLS.ServerName)
			}
			ReplyHost(w, r)
		}, func(s *httptest.Server) { s.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}} })
		port := map[string]string{"http": "80", "https": "443"}[m.Scheme()]
		for authority, want := range map[string]struct{ dialed, host, serverName string }{
			"example.test":      {"example.test:" + port, "example.test", "example.test"},
			"example.test:":     {"example.test:" + port, "example.test", "example.test"},
			"user@example.test": {"example.test:" + port, "example.test", "example.test"},
			"example.test.:81":  {"example.test.:81", "example.test.:81", "example.test"},
			"bücher.test:81":    {"xn--bcher-kva.test:81", "xn--bcher-kva.test:81", "xn--bcher-kva.test"},
			"[::1]":             {"[::1]:" + port, "[::1]", ""},
			"[::1]:81":          {"[::1]:81", "[::1]:81", ""},
		} {
			var asked Journal
			tr := NewTransport(t, m)
			tr.DialContext = DialOnly(s.Listener, &asked)
			res := Send(t, &http.Client{Transport: tr}, NewRequest(t, "GET", m.Scheme()+"://"+authority, nil))
			AssertEqual(t, authority+": Host", ReadBody(t, res), want.host)
			AssertEqual(t, authority+": dials", asked.All(), []string{"tcp " + want.dialed})
			if m.IsTLS() {
				AssertEqual(t, authority+": SNI", res.Header.Get("Server-Name"), want.serverName)
			}
		}
	})
}

// Names that are not valid in DNS are common in front of custom dialers.
func TestDialContextGetsOddHostsUnchanged(t *testing.T) {
	f := NewFixture(t, H1, ReplyHost)
	var asked Journal
	f.Transport.DialContext = DialOnly(f.Server.Listener, &asked)
	AssertEqual(t, "Host", Get(t, f.Client, "http://my_service"), "my_service")
	AssertEqual(t, "Host without the zone", Get(t, f.Client, "http://[fe80::1%25eth0]:81"), "[fe80::1]:81")
	AssertEqual(t, "dials", asked.All(), []string{"tcp my_service:80", "tcp [fe80::1%eth0]:81"})
}

func TestIPv6Loopback(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		l, err := net.Listen("tcp", "[::1]:0")
		if err != nil {
			t.Skipf("no IPv6 here: %v", err)
		}
		f := NewFixture(t, m, ReplyHost, OnListener(l))
		AssertEqual(t, "Host", Get(t, f.Client, f.URL), l.Addr().String())
	})
}

// A bareConn has neither deadlines nor addresses, like a stream in an SSH or
// WebSocket tunnel.
type bareConn struct{ io.ReadWriteCloser }

func (bareConn) LocalAddr() net.Addr { return nil }

func (bareConn) RemoteAddr() net.Addr { return nil }

func (bareConn) SetDeadline(time.Time) error { return errors.ErrUnsupported }

func (bareConn) SetReadDeadline(time.Time) error { return errors.ErrUnsupported }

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
			l := ListenUnix(t)
			return l, func() net.Conn { return Must(net.Dial("unix", l.Addr().String())) }
		},
		"net.Pipe": func(*testing.T) (net.Listener, func() net.Conn) {
			l := NewMemListener()
			return l, func() net.Conn {
				client, server := net.Pipe()
				l.Conns <- server
				return client
			}
		},
		"no deadlines or addresses": func(t *testing.T) (net.Listener, func() net.Conn) {
			l := Listen(t, "127.0.0.1:0")
			return l, func() net.Conn { return bareConn{Must(net.Dial("tcp", l.Addr().String()))} }
		},
		"wrapped socket": func(t *testing.T) (net.Listener, func() net.Conn) {
			l := Listen(t, "127.0.0.1:0")
			return maskedListener{l}, func() net.Conn { return maskedConn{Must(net.Dial("tcp", l.Addr().String())).(*net.TCPConn)} }
		},
	}
	data := Noise(300_000)
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) {
			EachMode(t, func(t *testing.T, m Mode) {
				l, dial := kind(t)
				f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					if r.Method == "GET" {
						ReplyThenStall(w, r)
					} else {
						w.Write(Must(io.ReadAll(r.Body)))
					}
				}, OnListener(l))
				var asked Journal
				f.Transport.MaxConnsPerHost = 1
				f.Transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
					asked.Add("dial")
					return dial(), nil
				}
				url := m.Scheme() + "://example.test"
				for _, text := range []string{"small", data, "", "small"} {
					echoed := ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", url, strings.NewReader(text))))
					AssertEqual(t, "echo", DigestOf(echoed), DigestOf(text))
				}
				AssertEqual(t, "dials", len(asked.All()), 1)

				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				res := Send(t, f.Client, NewRequest(t, "GET", url, nil).WithContext(ctx))
				defer res.Body.Close()
				ReadExactly(t, res.Body, "start")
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
	tr := NewTransport(t, H1)
	tr.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return nil, fmt.Errorf("no route for %v", ctx.Value(tenantKey{}))
	}
	req := NewRequest(t, "GET", "http://example.test", nil).WithContext(context.WithValue(t.Context(), tenantKey{}, "acme"))
	AssertErrorText(t, RoundTripError(t, tr, req), "no route for acme")
}

func TestDialerThatReturnsNothing(t *testing.T) {
	tr := NewTransport(t, H1)
	tr.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, nil }
	tr.DialTLSContext = tr.DialContext
	for _, url := range []string{"http://example.test", "https://example.test"} {
		AssertErrorText(t, RoundTripError(t, tr, NewRequest(t, "GET", url, nil)), "nil")
	}
}

// A dialer that starts a process or an RPC stream often ties it to its context.
func TestDialContextIsNotCancelledWhileTheConnectionLives(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyOK)
		dial, contexts := f.Transport.DialContext, make(chan context.Context, 2)
		f.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			contexts <- ctx
			return dial(ctx, network, addr)
		}
		ctx, cancel := context.WithCancel(t.Context())
		ReadBody(t, Send(t, f.Client, NewRequest(t, "GET", f.URL, nil).WithContext(ctx)))
		cancel()
		time.Sleep(time.Minute)
		if err := Await(t, contexts).Err(); err != nil {
			t.Errorf("the dial's context: %v", err)
		}
	})
}

func TestDialerOptionsApply(t *testing.T) {
	f := NewFixture(t, H1, ReplyOK)
	var controlled Journal
	f.Transport.Dialer = &net.Dialer{ControlContext: func(ctx context.Context, network, addr string, _ syscall.RawConn) error {
		controlled.Add("%v %s %s", ctx.Value(tenantKey{}), network, addr)
		return nil
	}}
	req := NewRequest(t, "GET", f.URL, nil).WithContext(context.WithValue(t.Context(), tenantKey{}, "acme"))
	ReadBody(t, Send(t, f.Client, req))
	AssertEqual(t, "calls", controlled.All(), []string{"acme tcp4 " + req.Host})
}

// Older programs limit a request by a deadline set in their dialer or in GotConn.
func TestDeadlineOnTheCallersSocketIsKept(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		stop := make(chan struct{})
		defer close(stop)
		f := NewFixture(t, m, StallByPath(stop))
		Get(t, f.Client, f.URL)
		req := WithTrace(NewRequest(t, "POST", f.URL+"/head", nil), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
			info.Conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		}})
		AssertErrorIs(t, Await(t, FetchInBackground(f.Client, req)), os.ErrDeadlineExceeded)
	})
}

// Kubernetes closes its dialer's connections when a client certificate is rotated.
func TestCallerClosesItsOwnSockets(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		stop := make(chan struct{})
		defer close(stop)
		f := NewFixture(t, m, StallByPath(stop))
		conns := make(chan net.Conn, 3)
		f.Transport.DialContext = new(net.Dialer).DialContext
		WrapConns(f.Transport, func(c net.Conn) net.Conn { conns <- c; return c })
		Get(t, f.Client, f.URL)
		Await(t, conns).Close()

		res := Send(t, f.Client, NewRequest(t, "GET", f.URL+"/body", nil))
		defer res.Body.Close()
		ReadExactly(t, res.Body, "start")
		go Await(t, conns).Close()
		_, err := io.ReadAll(res.Body)
		AssertErrorIs(t, err, net.ErrClosed)
		AssertEqual(t, "next response", Get(t, f.Client, f.URL), "ok")
	})
}
