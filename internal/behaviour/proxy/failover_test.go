package proxy_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func deadProxy(t *testing.T) *url.URL {
	return &url.URL{Scheme: "http", Host: RefusingAddr(t), User: url.UserPassword("dead", "s3cret")}
}

// noteDials records each address that passes Dialer.Control.
func (s *scene) noteDials() *Journal {
	var dials Journal
	s.Transport.Dialer = &net.Dialer{Control: func(_, addr string, _ syscall.RawConn) error {
		dials.Add("%s", addr)
		return nil
	}}
	return &dials
}

func TestRequestTakesTheFormOfItsRoute(t *testing.T) {
	for _, second := range []string{"http", "https", "socks5", "direct"} {
		t.Run(second, func(t *testing.T) {
			eachScene(t, func(t *testing.T, s *scene) {
				var next *url.URL
				switch second {
				case "socks5":
					next = s.startSOCKS()
				case "http", "https":
					next = s.startProxy(second, url.UserPassword("a", "b"), func(c *client, req *http.Request) bool {
						got := req.Header.Get("Proxy-Authorization")
						return got == "Basic YTpi" || got == "Own" || c.challenge()
					}).URL
				}
				s.use(deadProxy(t), &url.URL{Scheme: "socks5", Host: RefusingAddr(t)}, next, deadProxy(t))
				s.mustPost("text", false)
				AssertEqual(t, "requests run", s.runs.Load(), 1)
				if !s.tunnels() {
					req := NewRequest(t, "GET", s.URL, nil)
					req.Header.Set("Proxy-Authorization", "Own")
					AssertEqual(t, "reply", ReadBody(t, Send(t, s.Client, req)), "origin")
				}
			})
		})
	}
}

func TestRetryChangesFormWithItsRoute(t *testing.T) {
	s := newScene(t, H1)
	l := Listen(t, "127.0.0.1:0")
	AcceptEach(t, l, func(c net.Conn) {
		c.Read(make([]byte, 1))
		l.Close()
	})
	s.use(&url.URL{Scheme: "http", Host: l.Addr().String(), User: url.UserPassword("me", "s3cret")}, nil)
	s.mustGet()
}

func TestDeadProxyIsRemembered(t *testing.T) {
	for _, balance := range []bool{false, true} {
		eachScene(t, func(t *testing.T, s *scene) {
			dead := deadProxy(t)
			p := s.startProxy("http", nil, admitAll)
			s.use(dead, p.URL, nil)
			s.Transport.Balance = balance
			dials := s.noteDials()
			for range 2 {
				s.mustGet()
				s.Transport.CloseIdleConnections()
			}
			AssertEqual(t, "dials", dials.All(), []string{dead.Host, p.Host, p.Host})
		})
	}
}

func TestUnresolvableProxyIsPassedOver(t *testing.T) {
	for _, balance := range []bool{false, true} {
		eachScene(t, func(t *testing.T, s *scene) {
			s.Transport.Resolver.(*SimDNS).Set("gone.test")
			s.Transport.Balance = balance
			p := s.startProxy("http", nil, admitAll)
			s.use(&url.URL{Scheme: "http", Host: "gone.test"}, p.URL)
			s.mustGet()
			s.Transport.CloseIdleConnections()
			req := WithTrace(NewRequest(t, "GET", s.URL, nil), &httptrace.ClientTrace{DNSStart: func(info httptrace.DNSStartInfo) {
				t.Errorf("%s was looked up again", info.Host)
			}})
			ReadBody(t, Send(t, s.Client, req))
		})
	}
}

func TestRefusalIsAnAnswer(t *testing.T) {
	for status, line := range map[int]string{403: "403 No", 407: "407 No", 502: "502 No"} {
		eachScene(t, func(t *testing.T, s *scene) {
			p := s.startProxy("http", nil, func(c *client, _ *http.Request) bool {
				io.WriteString(c, "HTTP/1.1 "+line+"\r\nContent-Length: 0\r\n\r\n")
				return false
			})
			s.use(p.URL, nil)
			for range 2 {
				AssertEqual(t, "status", s.refusal(), status)
			}
			AssertEqual(t, "requests run", s.runs.Load(), 0)
		})
	}
}

func TestOriginThatHangsUpIsNotHeldAgainstTheProxy(t *testing.T) {
	s := newScene(t, H2)
	p := s.startProxy("http", nil, func(c *client, _ *http.Request) bool {
		if c.number > 2 {
			return true
		}
		io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n")
		c.Close()
		return false
	})
	s.use(p.URL, nil)
	RoundTripError(t, s.Transport, NewRequest(t, "GET", s.URL, nil))
	s.mustGet()
	AssertEqual(t, "connections to the proxy", p.conns.Load(), 3)
}

func TestProxyThatDropsOneOriginKeepsTheOthers(t *testing.T) {
	s := newScene(t, H2)
	p := s.startProxy("http", nil, func(c *client, req *http.Request) bool {
		if strings.HasPrefix(req.Host, "example.test") {
			c.Close()
		}
		return true
	})
	s.use(p.URL, nil)
	for range 2 {
		s.mustGet()
		s.Transport.CloseIdleConnections()
	}
	AssertEqual(t, "connections to the proxy", p.conns.Load(), 1)
	Get(t, s.Client, s.Server.URL)
	AssertEqual(t, "and after a request to another origin", p.conns.Load(), 2)
}

func TestNoWayRoundTheList(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		first, second := deadProxy(t), deadProxy(t)
		s.use(first, second)
		dials := s.noteDials()
		err := RoundTripError(t, s.Transport, NewRequest(t, "POST", s.URL, nil))
		AssertEqual(t, "Op", AssertErrorType[*net.OpError](t, err).Op, "proxyconnect")
		AssertEqual(t, "Unsent", sluice.Unsent(err), true)
		AssertEqual(t, "dials", dials.All(), []string{first.Host, second.Host})
	})
}

func TestListsDoNotShareConnections(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.startProxy("http", nil, admitAll)
		other := deadProxy(t)
		asAnother := &url.URL{Scheme: "http", Host: other.Host, User: url.User("another")}
		var list []*url.URL
		s.Transport.Proxies = func(*http.Request) ([]*url.URL, error) { return list, nil }
		for range 2 {
			for _, list = range [][]*url.URL{{p.URL}, {p.URL, nil}, {p.URL, other}, {p.URL, asAnother}} {
				s.mustGet()
			}
		}
		AssertEqual(t, "connections", p.conns.Load(), 4)
	})
}

// slowList returns a client with the proxies "first" and "second", which take the given times to connect.
// A negative time refuses at once. Each proxy answers with its name.
func slowList(t *testing.T, delays map[string]time.Duration) *Fixture {
	f := NewMemFixture(t, H1, func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Header.Get("Proxy-Authorization")) })
	connect := f.Transport.DialContext
	f.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		delay := delays[strings.TrimSuffix(addr, ":80")]
		if delay < 0 {
			return nil, errors.New("refused")
		}
		select {
		case <-time.After(delay):
			return connect(ctx, network, addr)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	f.Transport.Proxies = func(*http.Request) ([]*url.URL, error) {
		return []*url.URL{{Scheme: "http", Host: "first", User: url.User("1")}, {Scheme: "http", Host: "second", User: url.User("2")}}, nil
	}
	return f
}

const viaFirst, viaSecond = "Basic MTo=", "Basic Mjo="

func TestSlowProxy(t *testing.T) {
	for name, tc := range map[string]struct {
		first, second time.Duration
		want          string
	}{
		"a little slow":          {4 * time.Second, 0, viaFirst},
		"silent":                 {time.Hour, 0, viaSecond},
		"slow, but the only one": {20 * time.Second, -1, viaFirst},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := slowList(t, map[string]time.Duration{"first": tc.first, "second": tc.second})
			AssertEqual(t, name, Get(t, f.Client, f.URL), tc.want)
		})
	}
}

func TestRecoveredProxyIsUsedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		delays := map[string]time.Duration{"first": -1}
		f := slowList(t, delays)
		f.Transport.DisableKeepAlives = true
		AssertEqual(t, "while it is down", Get(t, f.Client, f.URL), viaSecond)
		delays["first"] = 0
		AssertEqual(t, "soon after", Get(t, f.Client, f.URL), viaSecond)
		time.Sleep(2 * time.Minute)
		AssertEqual(t, "later", Get(t, f.Client, f.URL), viaFirst)
	})
}

func TestFrozenProxyIsPassedOver(t *testing.T) {
	for _, callerWaits := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			f := NewMemFixture(t, H2, ReplyOK)
			frozen := NewMemListener()
			AcceptEach(t, frozen, func(c net.Conn) { io.Copy(io.Discard, c) })
			direct := f.Transport.DialContext
			f.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
				if addr == "frozen:80" {
					return frozen.DialContext(ctx, network, addr)
				}
				return direct(ctx, network, addr)
			}
			f.Transport.Proxies = func(*http.Request) ([]*url.URL, error) {
				return []*url.URL{{Scheme: "http", Host: "frozen"}, nil}, nil
			}
			if !callerWaits {
				f.Client.Timeout = time.Second
				_, err := f.Client.Get(f.URL)
				AssertTimeout(t, err)
				time.Sleep(40 * time.Second)
			}
			AssertEqual(t, "reply", Get(t, f.Client, f.URL), "ok")
		})
	}
}
