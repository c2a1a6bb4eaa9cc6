package proxy_test

import (
	"crypto/md5"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/icholy/digest"

	. "github.com/sluice/sluice/internal/testkit"
)

// isSigned checks req's Digest for the password s3cret, by the formulas of RFC 7616.
func isSigned(req *http.Request) (_ *digest.Credentials, ok bool) {
	c, err := digest.ParseCredentials(req.Header.Get("Proxy-Authorization"))
	if err != nil {
		return &digest.Credentials{}, false
	}
	hash := func(parts ...string) string {
		text := []byte(strings.Join(parts, ":"))
		if strings.EqualFold(c.Algorithm, "SHA-256") {
			return fmt.Sprintf("%x", sha256.Sum256(text))
		}
		return fmt.Sprintf("%x", md5.Sum(text))
	}
	user := hash(c.Username, c.Realm, "s3cret")
	request := hash(req.Method, req.RequestURI)
	if c.QOP == "auth-int" {
		request = hash(req.Method, req.RequestURI, hash(string(Must(io.ReadAll(req.Body)))))
	}
	if c.QOP == "" {
		return c, c.Response == hash(user, c.Nonce, request)
	}
	return c, c.Response == hash(user, c.Nonce, fmt.Sprintf("%08x", c.Nc), c.Cnonce, c.QOP, request)
}

const plainDigest = `Digest realm="r", nonce="n", qop="auth"`

func demandDigest(offers ...string) gate {
	return func(c *client, req *http.Request) bool {
		signed, ok := isSigned(req)
		return ok && signed.Nonce == "n" || c.challenge(offers...)
	}
}

func TestDigestIsAnsweredAndRemembered(t *testing.T) {
	for name, offers := range map[string][]string{
		"MD5":               {plainDigest},
		"SHA-256":           {plainDigest + ", algorithm=SHA-256"},
		"no qop":            {`Digest realm="r", nonce="n"`},
		"auth-int":          {`Digest realm="r", nonce="n", qop="auth-int"`},
		"list of qops":      {`Digest realm="r", nonce="n", qop="other, auth"`},
		"other letter case": {`dIGEST Realm = "r",NONCE=n,	Qop="AUTH", ALGORITHM=sha-256`},
		"in one header":     {`Negotiate abc==, Basic realm="a, Digest nonce=\"x\"",, ` + plainDigest + `, NTLM`},
		"unknown algorithm": {`Digest realm="r", nonce="x", algorithm=future`, `Basic realm="r"`, plainDigest},
	} {
		t.Run(name, func(t *testing.T) {
			eachScene(t, func(t *testing.T, s *scene) {
				p := s.signInAt(demandDigest(offers...))
				s.mustGet()
				s.Transport.CloseIdleConnections()
				AssertEqual(t, "reply", ReadBody(t, Must(s.Client.Post(s.URL, "", strings.NewReader("text")))), "origintext")
				AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"1 Basic", "1 Digest", "2 Digest"})
			})
		})
	}
}

func TestWrongPasswordIsNotRepeated(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInAt(demandDigest(plainDigest, `Basic realm="r"`))
		p.User = url.UserPassword("me", "wrong")
		AssertEqual(t, "status", s.refusal(), 407)
		AssertEqual(t, "requests", len(p.asked.All()), 2)
	})
}

func TestNoBasicOnceDigestHasBeenAskedFor(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInAt(func(c *client, req *http.Request) bool {
			if c.number == 1 {
				return demandDigest(plainDigest)(c, req)
			}
			return c.challenge(`Basic realm="r"`)
		})
		s.mustGet()
		s.Transport.CloseIdleConnections()
		s.refusal()
		p.User = url.UserPassword("another", "s3cret")
		s.refusal()
		AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"1 Basic", "1 Digest", "2 Digest", "3"})
	})
}

func TestStaleNonceIsReplaced(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		var seen Journal
		s.signInAt(func(c *client, req *http.Request) bool {
			signed, ok := isSigned(req)
			seen.Add("%s/%d", signed.Nonce, signed.Nc)
			switch {
			case !ok:
				return c.challenge(`Digest realm="r", nonce="a", qop="auth"`)
			case signed.Nonce == "a":
				return c.challenge(`Digest realm="r", nonce="b", qop="auth", stale=TRUE`)
			case signed.Nonce == "b" && signed.Nc > 1:
				return c.challenge(`Digest realm="r", nonce="c", qop="auth", stale=true`)
			}
			return true
		})
		for range 3 {
			s.mustGet()
			s.Transport.CloseIdleConnections()
		}
		AssertEqual(t, "nonces and counts", seen.All(), []string{"/0", "a/1", "b/1", "b/2", "c/1", "c/2"})
	})
}

func (s *scene) getConcurrently(callers, each int) {
	var all sync.WaitGroup
	for range callers {
		all.Go(func() {
			for range each {
				reply, err := Fetch(s.Client, NewRequest(s.t, "GET", s.URL, nil))
				if reply != "origin" {
					s.t.Errorf("got %q, %v", reply, err)
					return
				}
			}
		})
	}
	all.Wait()
}

func TestNoNonceCountIsUsedTwice(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		var counts Journal
		s.Transport.DisableKeepAlives = true
		s.signInAt(func(c *client, req *http.Request) bool {
			signed, ok := isSigned(req)
			if ok {
				counts.Add("%d", signed.Nc)
			}
			return ok || c.challenge(plainDigest)
		})
		s.getConcurrently(16, 4)
		all := slices.Sorted(slices.Values(counts.All()))
		AssertEqual(t, "counts with no duplicates", slices.Compact(slices.Clone(all)), all)
	})
}

// Like Squid, this proxy takes counts only in order, and tells all who were refused the same new nonce.
func TestProxyThatWantsCountsInOrder(t *testing.T) {
	s := newScene(t, H1)
	var mu sync.Mutex
	lastCount := map[string]int{}
	issued := 0
	s.signInAt(func(c *client, req *http.Request) bool {
		mu.Lock()
		defer mu.Unlock()
		signed, ok := isSigned(req)
		if ok && signed.Nc == lastCount[signed.Nonce]+1 {
			lastCount[signed.Nonce]++
			return true
		}
		nonce := "shared"
		if !ok {
			issued++
			nonce = fmt.Sprint(issued)
		}
		lastCount["shared"] = -1 // it never works
		return c.challenge(fmt.Sprintf(`Digest realm="r", nonce=%q, qop="auth", stale=%t`, nonce, ok))
	})
	s.getConcurrently(16, 50)
}

func TestEachOfAProxysMachinesHasItsOwnNonce(t *testing.T) {
	s := newScene(t, H1)
	s.Transport.Balance = true
	s.Transport.Resolver.(*SimDNS).Set("proxy.test", IPA, IPB)
	var port string
	for _, l := range ListenOnOnePort(t, []string{IPA, IPB}) {
		port = s.serveProxy(l, "http", nil, func(c *client, req *http.Request) bool {
			signed, ok := isSigned(req)
			own := l.Addr().String()
			return ok && signed.Nonce == own || c.challenge(fmt.Sprintf("Digest nonce=%q, qop=auth", own))
		}).Port()
	}
	s.use(&url.URL{Scheme: "http", Host: "proxy.test:" + port, User: url.UserPassword("me", "s3cret")})
	for range 10 {
		s.mustPost("text", false)
	}
	AssertEqual(t, "challenges", s.Transport.Stats().Total.Retries, 2)
}

func TestAuthIntCannotSignAStream(t *testing.T) {
	s := newScene(t, H1)
	s.signInAt(demandDigest(`Digest realm="r", nonce="n", qop="auth-int"`))
	res := Send(t, s.Client, NewRequest(t, "POST", s.URL, SpyOn("text")))
	AssertEqual(t, "reply", fmt.Sprint(res.StatusCode, ReadBody(t, res)), "407no!")
}

func TestCallersOwnCredentialsAreLeftAlone(t *testing.T) {
	eachScene(t, func(t *testing.T, s *scene) {
		p := s.signInAt(demandDigest(plainDigest))
		req := NewRequest(t, "GET", s.URL, nil)
		if s.tunnels() {
			p.User = nil
			s.Transport.ProxyConnectHeader = http.Header{"Proxy-Authorization": {"Bearer token"}}
		} else {
			req.Header.Set("Proxy-Authorization", "Bearer token")
		}
		Fetch(s.Client, req)
		AssertEqual(t, "what the proxy saw", p.asked.All(), []string{"1 Bearer"})
	})
}

func TestOriginsChallengeIsNotAnswered(t *testing.T) {
	var seen Journal
	s := newScene(t, H1)
	s.Server = StartServer(t, H1, func(w http.ResponseWriter, r *http.Request) {
		seen.Add("%q", r.Header["Proxy-Authorization"])
		w.Header().Set("Proxy-Authenticate", plainDigest)
		w.WriteHeader(407)
	})
	s.use(deadProxy(t), nil)
	res := Send(t, s.Client, NewRequest(t, "GET", s.Server.URL, nil))
	ReadBody(t, res)
	AssertEqual(t, "status", res.StatusCode, 407)
	AssertEqual(t, "credentials at the origin", seen.All(), []string{"[]"})
}
