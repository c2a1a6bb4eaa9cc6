package sluice_test

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/sluice/sluice"
)

func TestZeroValueWorks(t *testing.T) {
	var tr sluice.Transport
	defer tr.Close()
	tr.CloseIdleConnections()
	tr.CancelRequest(new(http.Request))
	assertEqual(t, "body", get(t, &http.Client{Transport: &tr}, startServer(t, h1, replyOK).URL), "ok")
}

func TestProtocolChoice(t *testing.T) {
	type switches = map[string]func(string, *tls.Conn) http.RoundTripper
	protocols := func(http1, http2, unencrypted bool) *http.Protocols {
		p := new(http.Protocols)
		p.SetHTTP1(http1)
		p.SetHTTP2(http2)
		p.SetUnencryptedHTTP2(unencrypted)
		return p
	}
	secure := startServer(t, h2, replyProto, offerBothProtocols)
	plain := startServer(t, h2c, replyProto, func(s *httptest.Server) { s.Config.Protocols.SetHTTP1(true) })
	for name, c := range map[string]struct {
		tr     *sluice.Transport
		server *httptest.Server
		want   mode
	}{
		"TLSClientConfig turns HTTP/2 off": {&sluice.Transport{}, secure, h1},
		"ForceAttemptHTTP2":                {&sluice.Transport{ForceAttemptHTTP2: true}, secure, h2},
		"empty TLSNextProto":               {&sluice.Transport{ForceAttemptHTTP2: true, TLSNextProto: switches{}}, secure, h1},
		"h2 in TLSNextProto":               {&sluice.Transport{TLSNextProto: switches{"h2": func(string, *tls.Conn) http.RoundTripper { return nil }}}, secure, h2},
		"Protocols over Force":             {&sluice.Transport{ForceAttemptHTTP2: true, Protocols: protocols(true, false, false)}, secure, h1},
		"both in Protocols":                {&sluice.Transport{Protocols: protocols(true, true, false)}, secure, h2},
		"HTTP/2 alone":                     {&sluice.Transport{Protocols: protocols(false, true, false)}, secure, h2},
		"clear text":                       {&sluice.Transport{ForceAttemptHTTP2: true}, plain, h1},
		"prior knowledge":                  {&sluice.Transport{Protocols: protocols(false, true, true)}, plain, h2},
		"HTTP/1 over prior knowledge":      {&sluice.Transport{Protocols: protocols(true, true, true)}, plain, h1},
	} {
		t.Run(name, func(t *testing.T) {
			defer c.tr.Close()
			c.tr.TLSClientConfig = &tls.Config{RootCAs: testCA.roots}
			assertEqual(t, "protocol", get(t, &http.Client{Transport: c.tr}, c.server.URL), c.want.proto())
		})
	}
}

// With no TLSClientConfig the certificate is refused, but not before the offer is made.
func TestProtocolsOfferedWithNoTLSConfig(t *testing.T) {
	offers := make(chan []string, 1)
	s := startServer(t, h2, replyOK, func(s *httptest.Server) {
		s.TLS.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			offers <- hello.SupportedProtos
			return nil, io.EOF
		}
	})
	for name, c := range map[string]struct {
		tr   *sluice.Transport
		want []string
	}{
		"zero value":   {&sluice.Transport{}, []string{"h2", "http/1.1"}},
		"New":          {sluice.New(), []string{"h2", "http/1.1"}},
		"DialContext":  {&sluice.Transport{DialContext: new(net.Dialer).DialContext}, nil},
		"HTTP/2 alone": {&sluice.Transport{Protocols: h2.protocols()}, []string{"h2"}},
	} {
		roundTripError(t, c.tr, newRequest(t, "GET", s.URL, nil))
		c.tr.Close()
		got := await(t, offers)
		if c.want == nil && len(got) == 1 && got[0] == "http/1.1" {
			continue // the same as no offer
		}
		assertEqual(t, name, got, c.want)
	}
}

func TestUnknownNegotiatedProtocolIsAnError(t *testing.T) {
	f := newFixture(t, https1, replyOK, func(s *httptest.Server) { s.TLS.NextProtos = []string{"spdy/3"} })
	f.tr.TLSClientConfig.NextProtos = []string{"spdy/3"}
	assertErrorText(t, roundTripError(t, f.tr, newRequest(t, "GET", f.url, nil)), "spdy/3")
}

func TestRegisterProtocol(t *testing.T) {
	f := newFixture(t, h1, replyDigest)
	f.tr.RegisterProtocol("file", http.NewFileTransportFS(fstest.MapFS{"a.txt": {Data: []byte("on disk")}}))
	assertEqual(t, "file", get(t, f.client, "file:///a.txt"), "on disk")

	f.tr.RegisterProtocol("http", tripFunc(func(r *http.Request) (*http.Response, error) {
		if r.URL.Path == "/mine" {
			return &http.Response{StatusCode: 200, Body: spyOn("intercepted")}, nil
		}
		if r.URL.Path == "/nibble" {
			r.Body.Read(make([]byte, 2))
			r.Body.Close()
		}
		return nil, http.ErrSkipAltProtocol
	}))
	assertEqual(t, "taken", get(t, f.client, f.url+"/mine"), "intercepted")
	for _, path := range []string{"/untouched", "/nibble"} {
		assertEqual(t, path, readBody(t, send(t, f.client, newRequest(t, "POST", f.url+path, strings.NewReader("text")))), digestOf("text"))
	}

	defer func() {
		if recover() == nil {
			t.Error("registering a scheme twice did not panic")
		}
	}()
	f.tr.RegisterProtocol("file", f.tr)
}

func TestDisableKeepAlives(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		closed := make(chan struct{}, 3)
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, strconv.FormatBool(r.Close)) },
			func(s *httptest.Server) {
				s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
					if state == http.StateClosed {
						closed <- struct{}{}
					}
				}
			})
		f.tr.DisableKeepAlives = true
		for range cap(closed) {
			assertEqual(t, "the server was told", get(t, f.client, f.url), strconv.FormatBool(!m.isHTTP2()))
			await(t, closed)
		}
	})
}

func TestMaxResponseHeaderBytes(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Padding", strings.Repeat("x", must(strconv.Atoi(r.URL.Path[1:]))))
		})
		large := send(t, &http.Client{Transport: newTransport(t, m)}, newRequest(t, "GET", f.url+"/1000000", nil))
		assertEqual(t, "under the default limit", len(large.Header.Get("Padding")), 1_000_000)
		readBody(t, large)

		f.tr.MaxResponseHeaderBytes = 8 << 10
		get(t, f.client, f.url+"/7000")
		assertErrorText(t, roundTripError(t, f.tr, newRequest(t, "GET", f.url+"/10000", nil)), "header")
		get(t, f.client, f.url+"/7000")
	})
}

func TestWriteBufferSizeBoundsReadsOfTheBody(t *testing.T) {
	data := noise(100_000)
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		f.tr.WriteBufferSize = 1000
		var largest atomic.Int64
		source := strings.NewReader(data)
		req := newRequest(t, "POST", f.url, readFunc(func(p []byte) (int, error) {
			largest.Store(max(largest.Load(), int64(len(p))))
			return source.Read(p)
		}))
		assertEqual(t, "upload", readBody(t, send(t, f.client, req)), digestOf(data))
		assertEqual(t, "largest read", largest.Load(), 1000)
	})
}

// Progress bars show these steps.
func TestStreamedBodyIsReadInStepsThatGrow(t *testing.T) {
	const k = 1 << 10
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		steps, source := make(chan int, 100), strings.NewReader(noise(256*k))
		req := newRequest(t, "POST", f.url, readFunc(func(p []byte) (int, error) {
			n, err := source.Read(p)
			steps <- n
			return n, err
		}))
		readBody(t, send(t, f.client, req))
		for _, want := range []int{32 * k, 32 * k, 32 * k, 32 * k, 64 * k, 64 * k, 0} {
			assertEqual(t, "bytes read", await(t, steps), want)
		}
	})
}

// A readSizeConn notes the largest buffer that it is asked to fill.
type readSizeConn struct {
	net.Conn
	largest *atomic.Int64
}

func (c readSizeConn) Read(p []byte) (int, error) {
	c.largest.Store(max(c.largest.Load(), int64(len(p))))
	return c.Conn.Read(p)
}

func TestReadBufferSize(t *testing.T) {
	data := noise(300_000)
	for _, size := range []int{4 << 10, 128 << 10} {
		f := newMemFixture(t, h1, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, data) })
		var largest atomic.Int64
		wrapConns(f.tr, func(c net.Conn) net.Conn { return readSizeConn{c, &largest} })
		f.tr.ReadBufferSize = size
		res := send(t, f.client, newRequest(t, "GET", f.url, nil))
		for i := 0; i < len(data); i += 100 {
			readExactly(t, res.Body, data[i:i+100])
		}
		res.Body.Close()
		assertEqual(t, "largest read", largest.Load(), int64(size))
	}
}

// wrapConns passes every connection from tr's DialContext through wrap.
func wrapConns(tr *sluice.Transport, wrap func(net.Conn) net.Conn) {
	dial := tr.DialContext
	tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return wrap(c), nil
	}
}

func TestResponseHeaderTimeout(t *testing.T) {
	const limit = time.Minute
	eachModeInBubble(t, func(t *testing.T, m mode) {
		var silences atomic.Int32
		f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			switch r.URL.Path {
			case "/hint":
				w.WriteHeader(http.StatusEarlyHints)
				fallthrough
			case "/silent":
				silences.Add(1)
				<-r.Context().Done()
				return
			case "/slow-head":
				time.Sleep(limit - time.Second)
			case "/slow-body":
				writeNow(w, "")
				time.Sleep(2 * limit)
			}
			replyOK(w, r)
		})
		f.tr.ResponseHeaderTimeout = limit
		assertEqual(t, "slow head", get(t, f.client, f.url+"/slow-head"), "ok")
		assertEqual(t, "slow body", get(t, f.client, f.url+"/slow-body"), "ok")
		slowUpload := readFunc(func([]byte) (int, error) {
			time.Sleep(2 * limit)
			return 0, io.EOF
		})
		assertEqual(t, "slow upload", readBody(t, send(t, f.client, newRequest(t, "POST", f.url, slowUpload))), "ok")

		for _, req := range []*http.Request{
			newRequest(t, "GET", f.url+"/silent", nil),
			newRequest(t, "GET", f.url+"/hint", nil),
			newRequest(t, "POST", f.url+"/silent", spyOn("streamed")),
		} {
			err := roundTripError(t, f.tr, req)
			assertTimeout(t, err)
			assertErrorText(t, err, "timeout awaiting response headers")
			assertEqual(t, "sends", silences.Swap(0), 1)
			assertEqual(t, "next response", get(t, f.client, f.url), "ok")
		}
	})
}

func TestTLSHandshakeTimeout(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		l, hungUp := newMemListener(), make(chan struct{}, 1)
		acceptEach(t, l, func(c net.Conn) {
			io.Copy(io.Discard, c)
			hungUp <- struct{}{}
		})
		tr := newTransport(t, m)
		tr.DialContext, tr.TLSHandshakeTimeout = l.DialContext, time.Minute
		err := roundTripError(t, tr, newRequest(t, "GET", "https://example.test", nil))
		assertTimeout(t, err)
		assertErrorText(t, err, "TLS handshake timeout")
		await(t, hungUp)
	}, https1)
}
