package proxy_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func (s *scene) signInByRelay(decide gate) *scriptedProxy {
	s.Transport.ProxyAuth = []sluice.ProxyScheme{relayScheme}
	return s.signInAt(decide)
}

func proxyErrorIn(t *testing.T, err error) *sluice.ProxyError {
	t.Helper()
	refusal, ok := errors.AsType[*sluice.ProxyError](err)
	if !ok {
		t.Fatalf("error = %v, want one with a *ProxyError", err)
	}
	return refusal
}

func TestHandshakeStaysOnOneConnection(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInByRelay(demandRelay)
		s.mustGet()
		s.mustGet()
		s.Transport.CloseIdleConnections()
		s.mustGet()
		want := []string{"1", "1 Relay", "1 Relay", "1", "2 Relay", "2 Relay"}
		if s.tunnels() {
			want = []string{"1", "1 Relay", "1 Relay", "2 Relay", "2 Relay"}
		}
		AssertEqual(t, "what the proxy saw", p.asked.All(), want)
	})
}

func TestHandshakesUnderEveryPoolSetting(t *testing.T) {
	for name, set := range map[string]func(*sluice.Transport){
		"defaults":           func(*sluice.Transport) {},
		"DisableKeepAlives":  func(tr *sluice.Transport) { tr.DisableKeepAlives = true },
		"no idle":            func(tr *sluice.Transport) { tr.MaxIdleConnsPerHost = -1 },
		"MaxConnsPerHost":    func(tr *sluice.Transport) { tr.MaxConnsPerHost = 2 },
		"MaxRequestsPerHost": func(tr *sluice.Transport) { tr.MaxRequestsPerHost = 1 },
		"MaxConnLifetime":    func(tr *sluice.Transport) { tr.MaxConnLifetime = 1 },
		"Balance":            func(tr *sluice.Transport) { tr.Balance = true },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, H1)
			set(s.Transport)
			s.signInByRelay(demandRelay)
			s.getConcurrently(8, 8)
			AssertEqual(t, "requests run", s.runs.Load(), 64)
		})
	}
}

func TestPostSignsInAmongIdleConnectionsThatHaveNot(t *testing.T) {
	s := newScene(t, H1)
	s.signInByRelay(func(c *client, req *http.Request) bool { return req.Method == "GET" || demandRelay(c, req) })
	var held []*http.Response
	for range 10 {
		held = append(held, Send(t, s.Client, NewRequest(t, "GET", s.URL, nil)))
	}
	for _, res := range held {
		ReadBody(t, res)
	}
	s.mustPost("text", true)
}

func TestConnectionServesOneIdentity(t *testing.T) {
	s := newScene(t, H1)
	p := s.signInByRelay(demandRelay)
	s.Transport.Proxy = func(req *http.Request) (*url.URL, error) {
		return &url.URL{Scheme: "http", Host: p.Host, User: url.User(req.URL.Path[1:])}, nil
	}
	var all sync.WaitGroup
	for _, user := range []string{"ann", "bob", "ann", "bob"} {
		all.Go(func() {
			for range 20 {
				res := Must(s.Client.Get(s.URL + "/" + user))
				io.Copy(io.Discard, res.Body)
				AssertEqual(t, "user", res.Header.Get("User"), user)
			}
		})
	}
	all.Wait()

	req := NewRequest(t, "GET", s.URL+"/ann", nil)
	req.Header.Set("Proxy-Authorization", "Bearer of-somebody-else")
	ReadBody(t, Send(t, s.Client, WithTrace(req, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		AssertEqual(t, "a request with its own credentials has one of ann's connections", info.Reused, false)
	}})))
}

func TestHandshakeCannotSeeTheRequest(t *testing.T) {
	type userKey struct{}
	eachScene(t, func(t *testing.T, s *scene) {
		s.signInByRelay(demandRelay)
		s.Transport.ProxyAuth[0].Begin = func(proxy *url.URL) sluice.ProxyHandshake {
			return func(ctx context.Context, challenge string) (string, error) {
				AssertEqual(t, "value", ctx.Value(userKey{}), nil)
				return relayScheme.Begin(proxy)(ctx, challenge)
			}
		}
		req := NewRequest(t, "GET", s.URL, nil).WithContext(context.WithValue(t.Context(), userKey{}, "ann"))
		AssertEqual(t, "reply", ReadBody(t, Send(t, s.Client, req)), "origin")
	})
}

func TestBodyIsResentIfItCanBeHadAgain(t *testing.T) {
	for name, signIn := range map[string]func(*scene){
		"Digest":    func(s *scene) { s.signInAt(demandDigest(plainDigest)) },
		"handshake": func(s *scene) { s.signInByRelay(demandRelay) },
	} {
		for size, rewindable := range map[int]bool{100: false, 101: true, 4 << 20: true} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				s := newScene(t, H1)
				signIn(s)
				s.mustPost(Noise(size), rewindable)
				AssertEqual(t, "requests run", s.runs.Load(), 1)
			})
		}
		t.Run(name+"/gone", func(t *testing.T) {
			s := newScene(t, H1)
			signIn(s)
			body := SpyOn(Noise(1 << 20))
			res := Send(t, s.Client, NewRequest(t, "POST", s.URL, body))
			AssertEqual(t, "reply", fmt.Sprint(res.StatusCode, ReadBody(t, res)), "407no!")
			body.AssertClosedOnce(t)
			s.mustGet()
		})
	}
}

func TestStreamIsNotSpentOnAHandshake(t *testing.T) {
	oneRound := func(c *client, req *http.Request) bool {
		if req.Header.Get("Proxy-Authorization") == "Relay hello" {
			c.user = "me"
		}
		return c.user != "" || c.challenge("Relay")
	}
	for name, decide := range map[string]gate{"two rounds": demandRelay, "one round": oneRound} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, H1)
			var seen Journal
			s.signInByRelay(func(c *client, req *http.Request) bool {
				if c.number > 1 {
					seen.Add("%d %s %q", c.number, req.Method, req.Header.Get("Cookie"))
				}
				return decide(c, req)
			})
			s.mustGet()
			s.Transport.CloseIdleConnections()
			req := NewRequest(t, "POST", s.URL, SpyOn(Noise(1<<20)))
			req.Header.Set("Cookie", "c")
			AssertEqual(t, "reply", DigestOf(ReadBody(t, Send(t, s.Client, req))), DigestOf("origin"+Noise(1<<20)))
			AssertEqual(t, "what the proxy saw", seen.All(), []string{`2 HEAD ""`, `2 POST "c"`})
		})
	}
}

func TestCallerNeverSeesAStandIn(t *testing.T) {
	for _, offer := range []string{"Relay", "Relay more"} {
		s := newScene(t, H1)
		s.signInByRelay(func(c *client, _ *http.Request) bool { return c.challenge(offer) })
		res := Send(t, s.Client, NewRequest(t, "POST", s.URL, strings.NewReader(Noise(32<<10))))
		AssertEqual(t, "reply", fmt.Sprint(res.StatusCode, ReadBody(t, res)), "407no!")
	}

	s := newScene(t, H1)
	s.signInByRelay(func(c *client, req *http.Request) bool {
		if req.Method == "HEAD" {
			c.Close()
		}
		return c.challenge("Relay")
	})
	s.Transport.DetailedErrors = true // since a bare io.EOF cannot say
	AssertEqual(t, "Unsent", sluice.Unsent(RoundTripError(t, s.Transport, NewRequest(t, "POST", s.URL, SpyOn("text")))), true)
}

func TestPostIsNotRepeatedOnceAdmitted(t *testing.T) {
	s := newScene(t, H1)
	s.signInByRelay(func(c *client, req *http.Request) bool {
		if demandRelay(c, req) {
			s.runs.Add(1)
			c.Close()
		}
		return false
	})
	err := RoundTripError(t, s.Transport, NewRequest(t, "POST", s.URL, strings.NewReader("text")))
	AssertEqual(t, "Unsent", sluice.Unsent(err), false)
	AssertEqual(t, "requests run", s.runs.Load(), 1)
}

func TestAwkwardEndsOfAChallenge(t *testing.T) {
	endlessly := func(c net.Conn, piece string) {
		for err := error(nil); err == nil; {
			_, err = io.WriteString(c, piece)
		}
	}
	for name, finish := range map[string]func(net.Conn){
		"says close":      func(c net.Conn) { io.WriteString(c, "Connection: close\r\nContent-Length: 0\r\n\r\n") },
		"closes silently": func(c net.Conn) { io.WriteString(c, "Content-Length: 0\r\n\r\n") },
		"closes late": func(c net.Conn) {
			io.WriteString(c, "Content-Length: 0\r\n\r\n")
			c.Read(make([]byte, 1))
		},
		"cut short": func(c net.Conn) { io.WriteString(c, "Content-Length: 10\r\n\r\nabc") },
		"huge": func(c net.Conn) {
			io.WriteString(c, "Content-Length: 1000000000000\r\n\r\n")
			endlessly(c, Noise(1000))
		},
		"endless": func(c net.Conn) {
			io.WriteString(c, "Transfer-Encoding: chunked\r\n\r\n")
			endlessly(c, "3e8\r\n"+Noise(1000)+"\r\n")
		},
		"stalled": func(c net.Conn) {
			io.WriteString(c, "Content-Length: 10\r\n\r\nabc")
			io.Copy(io.Discard, c)
		},
	} {
		for offer, rest := range map[string]gate{plainDigest: demandDigest(), "Relay": demandRelay} {
			for _, method := range []string{"GET", "POST"} {
				t.Run(name+"/"+offer[:5]+"/"+method, func(t *testing.T) {
					t.Parallel()
					eachScene(t, func(t *testing.T, s *scene) {
						s.signInByRelay(func(c *client, req *http.Request) bool {
							if c.number > 1 {
								return rest(c, req)
							}
							io.WriteString(c, "HTTP/1.1 407 No\r\nProxy-Authenticate: "+offer+"\r\n")
							finish(c)
							c.Close()
							return false
						})
						AssertEqual(t, "reply", ReadBody(t, Send(t, s.Client, NewRequest(t, method, s.URL, strings.NewReader("text")))), "origintext")
						AssertEqual(t, "requests run", s.runs.Load(), 1)
					})
				})
			}
		}
	}
}

func TestHandshakeStartsAgainOnANewConnection(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInByRelay(func(c *client, req *http.Request) bool {
			if c.number == 1 && req.Header.Get("Proxy-Authorization") != "" {
				io.WriteString(c, "HTTP/1.1 407 No\r\nProxy-Authenticate: Relay 1\r\nConnection: close\r\n\r\n")
				c.Close()
				return false
			}
			return demandRelay(c, req)
		})
		s.mustGet()
		AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"1", "1 Relay", "2 Relay", "2 Relay"})
	})
}

func TestEndlessRoundsStop(t *testing.T) {
	for _, offer := range []string{"Relay more", plainDigest + ", stale=true"} {
		for _, closes := range []bool{false, true} {
			eachScene(t, func(t *testing.T, s *scene) {
				p := s.signInByRelay(func(c *client, _ *http.Request) bool {
					if !closes {
						return c.challenge(offer)
					}
					io.WriteString(c, "HTTP/1.1 407 No\r\nProxy-Authenticate: "+offer+"\r\n\r\n")
					c.Close()
					return false
				})
				AssertEqual(t, "status", s.refusal(), 407)
				AssertEqual(t, "requests", len(p.asked.All()), 6)
			})
		}
	}
}

func TestRejectedHandshakeIsFinal(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInByRelay(demandRelay)
		p.User = url.UserPassword("stranger", "s3cret")
		AssertEqual(t, "status", s.refusal(), 407)
		AssertEqual(t, "requests", len(p.asked.All()), 3)
	})
}

func TestBasicIsTheLastResortBesideProxyAuth(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInByRelay(func(c *client, req *http.Request) bool {
			return req.Header.Get("Proxy-Authorization") == "Basic bWU6czNjcmV0" || c.challenge("Relay", "Basic")
		})
		s.Transport.ProxyAuth[0].Begin = func(*url.URL) sluice.ProxyHandshake { return nil }
		s.mustGet()
		s.Transport.CloseIdleConnections()
		s.mustGet()
		AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"1", "1 Basic", "2 Basic"})
	})
}

func TestHandshakeFailures(t *testing.T) {
	for phrase, handshake := range map[string]sluice.ProxyHandshake{
		"with Relay: no ticket":    func(context.Context, string) (string, error) { return "", errors.New("no ticket") },
		"not a valid header value": func(context.Context, string) (string, error) { return "s3cret\r\nInjected: 1", nil },
	} {
		eachScene(t, func(t *testing.T, s *scene) {
			s.signInByRelay(demandRelay)
			s.Transport.ProxyAuth[0].Begin = func(*url.URL) sluice.ProxyHandshake { return handshake }
			s.Transport.DetailedErrors = true
			s.Transport.MaxConnsPerHost = 1 // so that a connection that is not given back shows
			for range 2 {
				err := AssertErrorType[*sluice.Error](t, RoundTripError(t, s.Transport, NewRequest(t, "GET", s.URL, nil)))
				AssertErrorText(t, err, phrase)
				AssertEqual(t, "phase", err.Phase, sluice.PhaseProxy)
				AssertEqual(t, "Unsent", err.Unsent(), true)
				AssertEqual(t, "the text holds the answer", strings.Contains(err.Error(), "s3cret"), false)
			}
		})
	}
}

func TestKeptConnectionIsGivenBackIfTheBodyIsLost(t *testing.T) {
	s := newScene(t, H1)
	s.Transport.MaxConnsPerHost = 1
	var midway atomic.Bool
	s.signInByRelay(func(c *client, req *http.Request) bool {
		if req.Method == "GET" {
			return true
		}
		midway.Store(req.Header.Get("Proxy-Authorization") != "")
		return c.challenge("Relay more")
	})
	lost := errors.New("lost")
	req := NewRequest(t, "POST", s.URL, SpyOn("text"))
	req.GetBody = func() (io.ReadCloser, error) {
		if midway.Load() {
			return nil, lost
		}
		return SpyOn("text"), nil
	}
	err := RoundTripError(t, s.Transport, req)
	AssertErrorIs(t, err, lost)
	AssertEqual(t, "Unsent", sluice.Unsent(err), true)
	s.mustGet()
}

func TestRefusedTunnel(t *testing.T) {
	s := newScene(t, H2)
	s.signInAt(func(c *client, req *http.Request) bool {
		if demandDigest(plainDigest)(c, req) {
			io.WriteString(c, "HTTP/1.1 403 Forbidden\r\nReason: confidential\r\n\r\n")
		}
		return false
	})
	var hooked Journal
	s.Transport.OnProxyConnectResponse = func(_ context.Context, _ *url.URL, _ *http.Request, res *http.Response) error {
		hooked.Add("%d", res.StatusCode)
		return nil
	}
	detailed := s.Transport.Clone()
	defer detailed.Close()
	detailed.DetailedErrors = true

	err := RoundTripError(t, s.Transport, NewRequest(t, "POST", s.URL, nil))
	AssertEqual(t, "Op", AssertErrorType[*net.OpError](t, err).Op, "proxyconnect")
	AssertEqual(t, "header", proxyErrorIn(t, err).Header, http.Header{"Reason": {"confidential"}})
	AssertEqual(t, "text", err.Error(), `proxyconnect tcp: proxy answered CONNECT `+s.URL[len("https://"):]+` with "403 Forbidden"`)
	AssertEqual(t, "OnProxyConnectResponse", hooked.All(), []string{"403"})

	err = RoundTripError(t, detailed, NewRequest(t, "POST", s.URL, nil))
	AssertEqual(t, "phase", AssertErrorType[*sluice.Error](t, err).Phase, sluice.PhaseProxy)
	AssertEqual(t, "status", proxyErrorIn(t, err).StatusCode, 403)
}

func TestPreconnectAndCloneSignIn(t *testing.T) {
	s := newScene(t, H2)
	p := s.startProxy("http", url.User("me"), demandRelay)
	s.use(deadProxy(t), p.URL)
	s.Transport.ProxyAuth = []sluice.ProxyScheme{relayScheme}
	clone := s.Transport.Clone()
	defer clone.Close()
	s.Transport.ProxyAuth[0].Name = "Changed"
	AssertEqual(t, "Preconnect", clone.Preconnect(t.Context(), s.URL, 1), nil)
	AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"1", "1 Relay", "1 Relay"})
	AssertEqual(t, "reply", Get(t, &http.Client{Transport: clone}, s.URL), "origin")
	AssertEqual(t, "connections", p.conns.Load(), 1)
}
