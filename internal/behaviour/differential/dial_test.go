package differential_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// beforeDial runs step ahead of each dial, with its number from 1.
func beforeDial(step func(nth int32) error) func(*http.Transport) {
	return func(t *http.Transport) {
		dial := t.DialContext
		var dials atomic.Int32
		t.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if err := step(dials.Add(1)); err != nil {
				return nil, err
			}
			return dial(ctx, network, addr)
		}
	}
}

func dialsTake(d time.Duration) func(*http.Transport) {
	return beforeDial(func(int32) error {
		time.Sleep(d)
		return nil
	})
}

// staggered starts n POSTs a millisecond apart, so that each has the same place in both playings.
func staggered(n int) func(*stage) {
	return func(s *stage) {
		done := make(chan struct{})
		for i := range n {
			go func() {
				s.do(s.request(http.MethodPost, fmt.Sprint("/post", i), nil))
				done <- struct{}{}
			}()
			time.Sleep(time.Millisecond)
		}
		for range n {
			<-done
		}
	}
}

// leavesUnread sends n requests before it reads any response.
func leavesUnread(n int) func(*stage) {
	return func(s *stage) {
		for i := range n {
			defer s.open(s.request(http.MethodGet, fmt.Sprint("/get", i), nil))()
		}
	}
}

func oneConn(t *http.Transport) { t.MaxConnsPerHost = 1 }

func TestTroubledDials(t *testing.T) {
	firstFails := beforeDial(func(nth int32) error {
		time.Sleep(50 * time.Millisecond)
		if nth == 1 {
			return errors.New("refused")
		}
		return nil
	})
	firstStalls := beforeDial(func(nth int32) error {
		if nth == 1 {
			time.Sleep(time.Hour)
			return errors.New("timed out")
		}
		return nil
	})
	compareAll(t, []scene{
		{name: "dials of ten minutes", configure: dialsTake(10 * time.Minute), caller: staggered(5)},
		{name: "first dial fails", configure: firstFails, caller: staggered(5)},
		{name: "first dial stalls", configure: firstStalls, caller: staggered(5)},
		{name: "one connection for 200 requests", configure: oneConn, caller: burst("POST", 200)},
		{name: "150 responses left unread", caller: leavesUnread(150)},
	}, H1, HTTPS1, H2)
	compareAll(t, []scene{
		{name: "first handshake is reset", server: PeerScript{Pause(50 * time.Millisecond), ResetSocket}, others: PeerScript{Pause(50 * time.Millisecond)}, caller: staggered(5)},
		{name: "first handshake stalls", server: PeerScript{Pause(time.Hour), ResetSocket}, caller: staggered(5)},
	}, HTTPS1, H2)
	large := PeerScript{Forever(TakeRequest, AnswerWith(200, Noise(60_000)))}
	compareAll(t, []scene{
		{name: "unread responses over the stream limit", server: PeerScript{Greet(MaxStreams(10))}, configure: oneConn, caller: leavesUnread(30)},
		{name: "1,100 responses left unread on one connection", configure: oneConn, caller: leavesUnread(1100)},
		{name: "100 large responses left unread on one connection", server: large, configure: oneConn, caller: leavesUnread(100)},
	}, H2)
}

func viaProxy(proxy string) func(*http.Transport) {
	return func(t *http.Transport) { t.Proxy = http.ProxyURL(Must(url.Parse(proxy))) }
}

func getSecure(s *stage) {
	req := s.request(http.MethodGet, "/get", nil)
	req.URL.Scheme = "https"
	s.do(req)
}

// The peer is the proxy, and then the origin inside the tunnel.
func TestOddProxies(t *testing.T) {
	connects := func(name string, answer ...PeerStep) scene {
		return scene{name: name, server: PeerScript{TakeHead, Repeat(1, answer...), StartTLS()}, configure: viaProxy("http://proxy.test"), caller: getSecure}
	}
	socks := func(name string, pause time.Duration, boundAddress string) scene {
		const greeting, request = 3, 7 + len("example.test")
		script := PeerScript{TakeBytes(greeting), Pause(pause), Say("\x05\x00"), TakeBytes(request), Say("\x05\x00\x00" + boundAddress + "\x00\x00")}
		return scene{name: name, server: script, others: script, configure: viaProxy("socks5://proxy.test")}
	}
	const ipv4 = "\x01\x00\x00\x00\x00"
	compareAll(t, []scene{
		connects("tunnel in HTTP/1.0", Say("HTTP/1.0 200 Connection established\r\n\r\n")),
		connects("tunnel with no reason and bare LF", Say("HTTP/1.1 200\n\n")),
		connects("tunnel with a length", Say(ok11+"Content-Length: 100\r\n\r\n")),
		connects("tunnel with a body", Say(ok11+helloSized)),
		connects("tunnel that is chunked", Say(ok11+chunked+"\r\n")),
		connects("tunnel that says close", Say(ok11+"Connection: close\r\nProxy-Connection: close\r\n\r\n")),
		connects("tunnel with a spare CRLF", Say(ok11+"\r\n\r\n")),
		connects("tunnel with a control character", Say("HTTP/1.1 200 \x01\r\n\r\n")),
		connects("tunnel answered in pieces", Say("HTTP/1.1 2"), Pause(time.Second), Say("00 OK\r\n\r"), Pause(time.Second), Say("\n")),
		connects("tunnel after 59 seconds", Pause(59*time.Second), Say(ok11+"\r\n")),
		connects("tunnel to a slow origin", Say(ok11+"\r\n"), Pause(10*time.Minute)),
		socks("SOCKS with an IPv4 address", 0, ipv4),
		socks("SOCKS with a name", 0, "\x03\x01x"),
		socks("SOCKS after two minutes", 2*time.Minute, ipv4),
		{name: "407 to a plain request", server: answers(AnswerWith(407, "who?")), configure: viaProxy("http://user:p%40ss@proxy.test")},
		{name: "proxy with an unknown scheme", configure: viaProxy("proxy://proxy.test:3128")},
		{name: "proxy with no scheme", configure: viaProxy("//proxy.test:3128")},
	}, H1)
}

// edited sends a POST that edit has changed.
func edited(edit func(*http.Request)) func(*stage) {
	return func(s *stage) {
		req := s.request(http.MethodPost, "/post", strings.NewReader("body"))
		edit(req)
		s.do(req)
	}
}

// A stutterer returns no bytes and no error many times before it reads.
type stutterer struct {
	io.Reader
	stutters int
}

func (r *stutterer) Read(p []byte) (int, error) {
	if r.stutters > 0 {
		r.stutters--
		return 0, nil
	}
	return r.Reader.Read(p)
}

type failsToClose struct{ io.Reader }

func (failsToClose) Close() error { return errors.New("already closed") }

func TestOddRequests(t *testing.T) {
	compareAll(t, []scene{
		{name: "body that stutters", caller: edited(func(r *http.Request) { r.Body = io.NopCloser(&stutterer{r.Body, 500}) })},
		{name: "body replaced, GetBody kept", caller: edited(func(r *http.Request) { r.Body = io.NopCloser(strings.NewReader("else")) })},
		{name: "GetBody that fails", caller: edited(func(r *http.Request) { r.GetBody = func() (io.ReadCloser, error) { return nil, io.ErrClosedPipe } })},
		{name: "unknown transfer coding", caller: edited(func(r *http.Request) { r.TransferEncoding = []string{"gzip"} })},
		{name: "header with no values", caller: edited(func(r *http.Request) { r.Header["X"] = nil })},
		{name: "header of 500 KB", caller: edited(func(r *http.Request) { r.Header.Set("X", strings.Repeat("v", 500_000)) })},
		{name: "host in capitals with a dot", caller: edited(func(r *http.Request) { r.URL.Host = "EXAMPLE.test.:8000" })},
		{name: "empty port", caller: edited(func(r *http.Request) { r.URL.Host = "example.test:" })},
		{name: "opaque URL", caller: edited(func(r *http.Request) { r.URL.Opaque = "//example.test:8000/post" })},
	}, H1, H2)
	compareAll(t, []scene{
		{name: "Host with a space", caller: edited(func(r *http.Request) { r.Host = "a b" })},
		{name: "framing field named as a trailer, with a length", caller: edited(func(r *http.Request) { r.Trailer = http.Header{"Content-Length": nil} })},
		{name: "empty Protocols", configure: func(t *http.Transport) { t.Protocols = new(http.Protocols) }},
	}, H1)
	compareAll(t, []scene{
		{name: "body whose Close fails", caller: edited(func(r *http.Request) { r.Body = failsToClose{r.Body} })},
		{name: "length with no body", caller: edited(func(r *http.Request) { r.Body = nil })},
	}, H2)
}

func TestOddTLS(t *testing.T) {
	// offers names the ALPN protocols of the client.
	offers := func(protocols ...string) func(*http.Transport) {
		return func(t *http.Transport) { t.TLSClientConfig.NextProtos = protocols }
	}
	cbc := func(t *http.Transport) {
		t.TLSClientConfig.MaxVersion = tls.VersionTLS12
		t.TLSClientConfig.CipherSuites = []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA}
	}
	compareAll(t, []scene{
		{name: "CBC suite", configure: cbc},
	}, HTTPS1, H2)
	compareAll(t, []scene{
		{name: "HTTP/1 under a private ALPN name", server: PeerScript{StartTLS("x-private")}, configure: offers("x-private"), caller: getSecure},
		{name: "ALPN name http/1.0", server: PeerScript{StartTLS("http/1.0")}, configure: offers("http/1.0"), caller: getSecure},
		{name: "HTTP/2 alone, and a server without ALPN", server: PeerScript{StartTLS()}, configure: func(t *http.Transport) { t.Protocols = H2.Protocols() }, caller: getSecure},
	}, H1)
}
