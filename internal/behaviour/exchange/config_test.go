package exchange_test

import (
	"crypto/tls"
	"fmt"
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
	. "github.com/sluice/sluice/internal/testkit"
)

func TestZeroValueWorks(t *testing.T) {
	var tr sluice.Transport
	defer tr.Close()
	tr.CloseIdleConnections()
	tr.CancelRequest(new(http.Request))
	AssertEqual(t, "body", Get(t, &http.Client{Transport: &tr}, StartServer(t, H1, ReplyOK).URL), "ok")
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
	secure := StartServer(t, H2, ReplyProto, OfferBothProtocols)
	plain := StartServer(t, H2C, ReplyProto, func(s *httptest.Server) { s.Config.Protocols.SetHTTP1(true) })
	for name, c := range map[string]struct {
		tr     *sluice.Transport
		server *httptest.Server
		want   Mode
	}{
		"TLSClientConfig turns HTTP/2 off": {&sluice.Transport{}, secure, H1},
		"ForceAttemptHTTP2":                {&sluice.Transport{ForceAttemptHTTP2: true}, secure, H2},
		"empty TLSNextProto":               {&sluice.Transport{ForceAttemptHTTP2: true, TLSNextProto: switches{}}, secure, H1},
		"h2 in TLSNextProto":               {&sluice.Transport{TLSNextProto: switches{"h2": func(string, *tls.Conn) http.RoundTripper { return nil }}}, secure, H2},
		"nil h2 in TLSNextProto":           {&sluice.Transport{ForceAttemptHTTP2: true, TLSNextProto: switches{"h2": nil}}, secure, H1},
		"empty Protocols":                  {&sluice.Transport{ForceAttemptHTTP2: true, Protocols: new(http.Protocols)}, secure, H1},
		"Protocols over Force":             {&sluice.Transport{ForceAttemptHTTP2: true, Protocols: protocols(true, false, false)}, secure, H1},
		"both in Protocols":                {&sluice.Transport{Protocols: protocols(true, true, false)}, secure, H2},
		"HTTP/2 alone":                     {&sluice.Transport{Protocols: protocols(false, true, false)}, secure, H2},
		"clear text":                       {&sluice.Transport{ForceAttemptHTTP2: true}, plain, H1},
		"prior knowledge":                  {&sluice.Transport{Protocols: protocols(false, true, true)}, plain, H2},
		"HTTP/1 over prior knowledge":      {&sluice.Transport{Protocols: protocols(true, true, true)}, plain, H1},
	} {
		t.Run(name, func(t *testing.T) {
			defer c.tr.Close()
			c.tr.TLSClientConfig = &tls.Config{RootCAs: CA.Roots}
			AssertEqual(t, "protocol", Get(t, &http.Client{Transport: c.tr}, c.server.URL), c.want.Proto())
		})
	}
}

// With no TLSClientConfig the certificate is refused, but not before the offer is made.
func TestProtocolsOfferedWithNoTLSConfig(t *testing.T) {
	offers := make(chan []string, 1)
	s := StartServer(t, H2, ReplyOK, func(s *httptest.Server) {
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
		"HTTP/2 alone": {&sluice.Transport{Protocols: H2.Protocols()}, []string{"h2"}},
	} {
		RoundTripError(t, c.tr, NewRequest(t, "GET", s.URL, nil))
		c.tr.Close()
		got := Await(t, offers)
		if c.want == nil && len(got) == 1 && got[0] == "http/1.1" {
			continue // the same as no offer
		}
		AssertEqual(t, name, got, c.want)
	}
}

func TestProtocolLeftToTLSNextProtoIsAnError(t *testing.T) {
	f := NewFixture(t, HTTPS1, ReplyOK, func(s *httptest.Server) { s.TLS.NextProtos = []string{"spdy/3"} })
	f.Transport.TLSClientConfig.NextProtos = []string{"spdy/3"}
	f.Transport.TLSNextProto = map[string]func(string, *tls.Conn) http.RoundTripper{"spdy/3": func(string, *tls.Conn) http.RoundTripper { return nil }}
	AssertErrorText(t, RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil)), "spdy/3")
}

func TestRegisterProtocol(t *testing.T) {
	f := NewFixture(t, H1, ReplyDigest)
	f.Transport.RegisterProtocol("file", http.NewFileTransportFS(fstest.MapFS{"a.txt": {Data: []byte("on disk")}}))
	AssertEqual(t, "file", Get(t, f.Client, "file:///a.txt"), "on disk")

	f.Transport.RegisterProtocol("http", TripFunc(func(r *http.Request) (*http.Response, error) {
		if r.URL.Path == "/mine" {
			return &http.Response{StatusCode: 200, Body: SpyOn("intercepted")}, nil
		}
		if r.URL.Path == "/nibble" {
			r.Body.Read(make([]byte, 2))
			r.Body.Close()
		}
		return nil, http.ErrSkipAltProtocol
	}))
	AssertEqual(t, "taken", Get(t, f.Client, f.URL+"/mine"), "intercepted")
	for _, path := range []string{"/untouched", "/nibble"} {
		AssertEqual(t, path, ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", f.URL+path, strings.NewReader("text")))), DigestOf("text"))
	}

	defer func() {
		if recover() == nil {
			t.Error("registering a scheme twice did not panic")
		}
	}()
	f.Transport.RegisterProtocol("file", f.Transport)
}

func TestDisableKeepAlives(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		closed := make(chan struct{}, 3)
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, strconv.FormatBool(r.Close)) },
			func(s *httptest.Server) {
				s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
					if state == http.StateClosed {
						closed <- struct{}{}
					}
				}
			})
		f.Transport.DisableKeepAlives = true
		for range cap(closed) {
			AssertEqual(t, "the server was told", Get(t, f.Client, f.URL), strconv.FormatBool(!m.IsHTTP2()))
			Await(t, closed)
		}
	})
}

func TestMaxResponseHeaderBytes(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Padding", strings.Repeat("x", Must(strconv.Atoi(r.URL.Path[1:]))))
		})
		large := Send(t, &http.Client{Transport: NewTransport(t, m)}, NewRequest(t, "GET", f.URL+"/1000000", nil))
		AssertEqual(t, "under the default limit", len(large.Header.Get("Padding")), 1_000_000)
		ReadBody(t, large)

		f.Transport.MaxResponseHeaderBytes = 8 << 10
		Get(t, f.Client, f.URL+"/7000")
		AssertErrorText(t, RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL+"/10000", nil)), "header")
		Get(t, f.Client, f.URL+"/7000")
	})
}

func TestWriteBufferSizeBoundsReadsOfTheBody(t *testing.T) {
	data := Noise(100_000)
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		f.Transport.WriteBufferSize = 1000
		var largest atomic.Int64
		source := strings.NewReader(data)
		req := NewRequest(t, "POST", f.URL, ReadFunc(func(p []byte) (int, error) {
			largest.Store(max(largest.Load(), int64(len(p))))
			return source.Read(p)
		}))
		AssertEqual(t, "upload", ReadBody(t, Send(t, f.Client, req)), DigestOf(data))
		AssertEqual(t, "largest read", largest.Load(), 1000)
	})
}

// Progress bars show these steps.
func TestStreamedBodyIsReadInStepsThatGrow(t *testing.T) {
	const k = 1 << 10
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		steps, source := make(chan int, 100), strings.NewReader(Noise(256*k))
		req := NewRequest(t, "POST", f.URL, ReadFunc(func(p []byte) (int, error) {
			n, err := source.Read(p)
			steps <- n
			return n, err
		}))
		ReadBody(t, Send(t, f.Client, req))
		for _, want := range []int{32 * k, 32 * k, 32 * k, 32 * k, 64 * k, 64 * k, 0} {
			AssertEqual(t, "bytes read", Await(t, steps), want)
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
	data := Noise(300_000)
	for _, size := range []int{4 << 10, 128 << 10} {
		f := NewMemFixture(t, H1, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, data) })
		var largest atomic.Int64
		WrapConns(f.Transport, func(c net.Conn) net.Conn { return readSizeConn{c, &largest} })
		f.Transport.ReadBufferSize = size
		res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
		for i := 0; i < len(data); i += 100 {
			ReadExactly(t, res.Body, data[i:i+100])
		}
		res.Body.Close()
		AssertEqual(t, "largest read", largest.Load(), int64(size))
	}
}

func TestResponseHeaderTimeout(t *testing.T) {
	const limit = time.Minute
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		var silences atomic.Int32
		f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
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
				WriteNow(w, "")
				time.Sleep(2 * limit)
			}
			ReplyOK(w, r)
		})
		f.Transport.ResponseHeaderTimeout = limit
		AssertEqual(t, "slow head", Get(t, f.Client, f.URL+"/slow-head"), "ok")
		AssertEqual(t, "slow body", Get(t, f.Client, f.URL+"/slow-body"), "ok")
		slowUpload := ReadFunc(func([]byte) (int, error) {
			time.Sleep(2 * limit)
			return 0, io.EOF
		})
		AssertEqual(t, "slow upload", ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", f.URL, slowUpload))), "ok")

		for _, req := range []*http.Request{
			NewRequest(t, "GET", f.URL+"/silent", nil),
			NewRequest(t, "GET", f.URL+"/hint", nil),
			NewRequest(t, "POST", f.URL+"/silent", SpyOn("streamed")),
		} {
			err := RoundTripError(t, f.Transport, req)
			AssertTimeout(t, err)
			AssertErrorText(t, err, "timeout awaiting response headers")
			AssertEqual(t, "sends", silences.Swap(0), 1)
			AssertEqual(t, "next response", Get(t, f.Client, f.URL), "ok")
		}
	})
}

func TestTLSHandshakeTimeout(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		l, hungUp := NewMemListener(), make(chan struct{}, 1)
		AcceptEach(t, l, func(c net.Conn) {
			io.Copy(io.Discard, c)
			hungUp <- struct{}{}
		})
		tr := NewTransport(t, m)
		tr.DialContext, tr.TLSHandshakeTimeout = l.DialContext, time.Minute
		err := RoundTripError(t, tr, NewRequest(t, "GET", "https://example.test", nil))
		AssertTimeout(t, err)
		AssertErrorText(t, err, "TLS handshake timeout")
		Await(t, hungUp)
	}, HTTPS1)
}

func TestUserAgent(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header["User-Agent"]) })
		AssertEqual(t, "default", Get(t, f.Client, f.URL), "[Go-http-client/"+strings.TrimPrefix(m.Proto(), "HTTP/")+"]")
		for _, c := range []struct {
			values []string
			want   string
		}{{[]string{""}, "[]"}, {nil, "[]"}, {[]string{"mine", "ignored"}, "[mine]"}} {
			req := NewRequest(t, "GET", f.URL, nil)
			req.Header["User-Agent"] = c.values
			AssertEqual(t, fmt.Sprintf("%q", c.values), ReadBody(t, Send(t, f.Client, req)), c.want)
		}
	})
}
