package proxy_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// A scene is a client, and an origin called example.test that its proxies lead to.
type scene struct {
	*Fixture
	t    *testing.T
	runs atomic.Int32 // requests that the origin has had
}

// newScene starts an origin that answers with the body and any Proxy-Authorization that it gets.
func newScene(t *testing.T, m Mode) *scene {
	s := &scene{t: t}
	s.Fixture = NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		body, _ := io.ReadAll(r.Body)
		if !strings.HasPrefix(r.RequestURI, "/") {
			io.WriteString(w, "absolute URL at the ")
		}
		fmt.Fprintf(w, "origin%s%s", r.Header.Get("Proxy-Authorization"), body)
	})
	s.URL = strings.Replace(s.URL, "127.0.0.1", "example.test", 1)
	s.Transport.Resolver = new(SimDNS)
	return s
}

// eachScene runs test with requests that are forwarded, and with tunnels.
func eachScene(t *testing.T, test func(*testing.T, *scene)) {
	EachMode(t, func(t *testing.T, m Mode) { test(t, newScene(t, m)) }, H1, HTTPS1, H2)
}

func (s *scene) tunnels() bool { return strings.HasPrefix(s.URL, "https") }

func (s *scene) use(proxies ...*url.URL) {
	s.Transport.Proxies = func(*http.Request) ([]*url.URL, error) { return proxies, nil }
}

func (s *scene) mustGet() {
	s.t.Helper()
	AssertEqual(s.t, "reply", Get(s.t, s.Client, s.URL+"/a?b"), "origin")
}

// mustPost sends a body whose reader's type is hidden, with or without a way to get it again.
func (s *scene) mustPost(body string, rewindable bool) {
	s.t.Helper()
	req := NewRequest(s.t, "POST", s.URL, Streamed(strings.NewReader(body)))
	if rewindable {
		req.GetBody = func() (io.ReadCloser, error) { return SpyOn(body), nil }
	}
	AssertEqual(s.t, "reply", DigestOf(ReadBody(s.t, Send(s.t, s.Client, req))), DigestOf("origin"+body))
}

// refusal returns the status with which a proxy turns a POST away, as a response or as an error.
func (s *scene) refusal() int {
	s.t.Helper()
	res, err := s.Client.Post(s.URL, "", strings.NewReader("text"))
	if !s.tunnels() {
		Must(res, err).Body.Close()
		return res.StatusCode
	}
	AssertEqual(s.t, "Unsent", sluice.Unsent(err), true)
	return proxyErrorIn(s.t, err).StatusCode
}

// A client is a connection, as a scripted proxy sees it.
type client struct {
	net.Conn
	number int32
	user   string // once it has signed in
	round  int    // of a handshake
	method string // of the request in hand
}

// A gate decides on a request. It lets it through, or has answered it.
type gate func(c *client, req *http.Request) (admit bool)

func admitAll(*client, *http.Request) bool { return true }

// challenge answers with a 407.
func (c *client) challenge(offers ...string) (admit bool) {
	head := "HTTP/1.1 407 Who Are You\r\n"
	for _, offer := range offers {
		head += "Proxy-Authenticate: " + offer + "\r\n"
	}
	c.reply(head, "no!")
	return false
}

func (c *client) reply(head, body string) {
	head += fmt.Sprintf("Content-Length: %d\r\n\r\n", len(body))
	if c.method == "HEAD" {
		body = ""
	}
	io.WriteString(c, head+body)
}

// A scriptedProxy is an HTTP proxy that leads to its scene's origin.
type scriptedProxy struct {
	*url.URL
	asked Journal // "connection scheme" of each request's credentials
	conns atomic.Int32
}

func (s *scene) startProxy(scheme string, user *url.Userinfo, decide gate) *scriptedProxy {
	return s.serveProxy(Listen(s.t, "127.0.0.1:0"), scheme, user, decide)
}

func (s *scene) serveProxy(l net.Listener, scheme string, user *url.Userinfo, decide gate) *scriptedProxy {
	p := &scriptedProxy{URL: &url.URL{Scheme: scheme, Host: l.Addr().String(), User: user}}
	if scheme == "https" {
		l = tls.NewListener(l, &tls.Config{Certificates: []tls.Certificate{ServerCert}})
	}
	AcceptEach(s.t, l, func(conn net.Conn) {
		c := &client{Conn: conn, number: p.conns.Add(1)}
		requests := bufio.NewReader(conn)
		for {
			req, err := http.ReadRequest(requests)
			if err != nil {
				return
			}
			body, err := io.ReadAll(req.Body)
			if err != nil {
				return
			}
			req.Body = io.NopCloser(strings.NewReader(string(body)))
			c.method = req.Method
			scheme, _, _ := strings.Cut(req.Header.Get("Proxy-Authorization"), " ")
			p.asked.Add("%s", strings.TrimSpace(fmt.Sprint(c.number, " ", scheme)))
			switch {
			case !decide(c, req):
			case req.Method == "CONNECT":
				io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n")
				s.relay(c)
				return
			case !req.URL.IsAbs():
				io.WriteString(c, "HTTP/1.1 400 Not For A Proxy\r\nContent-Length: 0\r\n\r\n")
			default:
				s.runs.Add(1)
				c.reply("HTTP/1.1 200 OK\r\nUser: "+c.user+"\r\n", "origin"+string(body))
			}
			if req.Close {
				return
			}
		}
	})
	return p
}

// signInAt starts a proxy, and has the client use it with a user and password.
func (s *scene) signInAt(decide gate) *scriptedProxy {
	p := s.startProxy("http", url.UserPassword("me", "s3cret"), decide)
	s.Transport.Proxy = http.ProxyURL(p.URL)
	return p
}

// startSOCKS starts a SOCKS5 proxy that asks for no password and takes a target by name.
func (s *scene) startSOCKS() *url.URL {
	l := Listen(s.t, "127.0.0.1:0")
	AcceptEach(s.t, l, func(c net.Conn) {
		message := make([]byte, 512)
		for _, reply := range []string{"\x05\x00", "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00"} {
			c.Read(message)
			io.WriteString(c, reply)
		}
		s.relay(c)
	})
	return &url.URL{Scheme: "socks5", Host: l.Addr().String()}
}

func (s *scene) relay(c net.Conn) {
	origin, err := net.Dial("tcp", s.Server.Listener.Addr().String())
	if err != nil {
		return
	}
	go func() {
		io.Copy(origin, c)
		origin.Close()
	}()
	io.Copy(c, origin)
}

// relayScheme is a scheme like NTLM. The client says hello, and then must
// return the number of the connection, with its name.
var relayScheme = sluice.ProxyScheme{Name: "Relay", Begin: func(proxy *url.URL) sluice.ProxyHandshake {
	return func(_ context.Context, challenge string) (string, error) {
		if challenge == "" {
			return "hello", nil
		}
		return challenge + "/" + proxy.User.Username(), nil
	}
}}

func demandRelay(c *client, req *http.Request) bool {
	answer := req.Header.Get("Proxy-Authorization")
	user, proven := strings.CutPrefix(answer, fmt.Sprint("Relay ", c.number, "/"))
	switch {
	case c.user != "" && answer == "":
		return true
	case c.round == 0 && answer == "Relay hello":
		c.round++
		return c.challenge(fmt.Sprint("Relay ", c.number))
	case c.round == 1 && proven && user != "stranger":
		c.round++
		c.user = user
		return true
	}
	return c.challenge(`Basic realm="r", relay`)
}
