package sluice_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestMain(m *testing.M) { Main(m) }

func TestResponseFields(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["x-lower"] = []string{"a", "b"}
			w.Header()["X-Empty"] = []string{""}
			w.Header()["Date"] = nil
			w.Header().Set("Content-Type", "text/tea")
			w.WriteHeader(http.StatusTeapot)
			io.WriteString(w, "short")
		})
		req := NewRequest(t, "GET", f.URL, nil)
		res := Must(f.Transport.RoundTrip(req))
		AssertEqual(t, "body", ReadBody(t, res), "short")
		AssertEqual(t, "Status", res.Status, "418 I'm a teapot")
		AssertEqual(t, "StatusCode", res.StatusCode, 418)
		AssertEqual(t, "Proto", res.Proto, m.Proto())
		AssertEqual(t, "version", fmt.Sprintf("HTTP/%d.%d", res.ProtoMajor, res.ProtoMinor), m.Proto())
		AssertEqual(t, "ContentLength", res.ContentLength, 5)
		AssertEqual(t, "Close", res.Close, false)
		AssertEqual(t, "Header", res.Header, http.Header{
			"X-Lower": {"a", "b"}, "X-Empty": {""}, "Content-Type": {"text/tea"}, "Content-Length": {"5"},
		})
		AssertEqual(t, "Request is the caller's", res.Request == req, true)
		AssertEqual(t, "TLS is set", res.TLS != nil && res.TLS.HandshakeComplete && len(res.TLS.VerifiedChains) == 1, m.IsTLS())
	})
}

func TestDownloadSizes(t *testing.T) {
	data := Noise(5 << 20)
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Peer", r.RemoteAddr)
			if r.FormValue("declared") == "true" {
				w.Header().Set("Content-Length", r.FormValue("size"))
			}
			WriteNow(w, "")
			io.WriteString(w, data[:Must(strconv.Atoi(r.FormValue("size")))])
		})
		peers := map[string]bool{}
		for _, size := range []int{0, 1, 4095, 4096, 16<<10 - 1, 16 << 10, 16<<10 + 1, 65535, 65536, 256<<10 + 1, len(data)} {
			for declared, length := range map[bool]int64{true: int64(size), false: -1} {
				query := fmt.Sprintf("?size=%d&declared=%t", size, declared)
				res := Send(t, f.Client, NewRequest(t, "GET", f.URL+query, nil))
				AssertEqual(t, query+" ContentLength", res.ContentLength, length)
				AssertEqual(t, query, DigestOf(ReadBody(t, res)), DigestOf(data[:size]))
				peers[res.Header.Get("Peer")] = true
			}
		}
		AssertEqual(t, "connections", len(peers), 1)
	})
}

func TestResponseBodyIsAWellBehavedReader(t *testing.T) {
	data := Noise(20_000)
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			body := data
			switch r.URL.Path {
			case "/length":
				w.Header().Set("Content-Length", strconv.Itoa(len(data)))
			case "/gzip":
				w.Header().Set("Content-Encoding", "gzip")
				body = GzipOf(data)
			}
			WriteNow(w, body)
		})
		for _, path := range []string{"/length", "/stream", "/gzip"} {
			res := Send(t, f.Client, NewRequest(t, "GET", f.URL+path, nil))
			if err := iotest.TestReader(res.Body, []byte(data)); err != nil {
				t.Errorf("%s: %.200v", path, err)
			}
			if err := errors.Join(res.Body.Close(), res.Body.Close()); err != nil {
				t.Errorf("%s: Close: %v", path, err)
			}

			// io.Copy prefers a WriteTo method, which must carry on where Read stopped.
			res = Send(t, f.Client, NewRequest(t, "GET", f.URL+path, nil))
			ReadExactly(t, res.Body, data[:10])
			var rest bytes.Buffer
			Must(io.Copy(&rest, res.Body))
			res.Body.Close()
			AssertEqual(t, path+" copied", DigestOf(rest.String()), DigestOf(data[10:]))
		}
	})
}

// A JSON decoder stops at the last byte of its value and never sees io.EOF.
func TestReadingExactlyTheLengthKeepsTheConnection(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyPeer)
		f.Transport.MaxConnsPerHost = 1
		peer := Get(t, f.Client, f.URL)
		res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
		defer res.Body.Close()
		ReadExactly(t, res.Body, peer)
		AssertEqual(t, "connection", Get(t, f.Client, f.URL), peer)
	})
}

// Many programs never close the body of a response that has none.
func TestBodylessResponsesFreeTheConnection(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Peer", r.RemoteAddr)
			if r.Method == "HEAD" {
				w.Header().Set("Content-Length", "1234")
			}
			w.WriteHeader(Must(strconv.Atoi(r.URL.Path[1:])))
		})
		f.Transport.MaxConnsPerHost = 1
		peers := map[string]bool{}
		for _, c := range []struct {
			method, path string
			length       int64
		}{{"HEAD", "/200", 1234}, {"GET", "/204", 0}, {"GET", "/304", 0}, {"GET", "/200", 0}} {
			res := Send(t, f.Client, NewRequest(t, c.method, f.URL+c.path, nil))
			defer func() { AssertEqual(t, c.method+c.path+" body", ReadBody(t, res), "") }()
			AssertEqual(t, c.method+c.path+" ContentLength", res.ContentLength, c.length)
			if !m.IsHTTP2() && res.Body != http.NoBody {
				t.Errorf("%s %s: body is a %T, want http.NoBody", c.method, c.path, res.Body)
			}
			peers[res.Header.Get("Peer")] = true
		}
		AssertEqual(t, "connections", len(peers), 1)
	})
}

func TestResponseOutlivesLaterRequests(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			for _, name := range []string{"A", "B", "C"} {
				w.Header().Set(name, name+r.URL.Path)
			}
			io.WriteString(w, r.URL.Path)
		})
		kept := Send(t, f.Client, NewRequest(t, "GET", f.URL+"/kept", nil))
		ReadBody(t, kept)
		kept.Header.Add("A", "added")
		kept.Header.Add("B", "added")
		kept.Header["Content-Type"][0] = "overwritten"

		later := Send(t, f.Client, NewRequest(t, "GET", f.URL+"/next", nil))
		kept.Body.Close()
		if n, err := kept.Body.Read(make([]byte, 8)); n != 0 || err == nil {
			t.Errorf("Read of the closed body = %d, %v", n, err)
		}
		AssertEqual(t, "later body", ReadBody(t, later), "/next")
		AssertEqual(t, "later Content-Type", later.Header.Get("Content-Type"), "text/plain; charset=utf-8")
		AssertEqual(t, "kept values", [][]string{kept.Header["A"], kept.Header["B"], kept.Header["C"]},
			[][]string{{"A/kept", "added"}, {"B/kept", "added"}, {"C/kept"}})
	})
}

func TestReadAfterEarlyCloseIsAnError(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyOK)
		res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
		res.Body.Close()
		n, err := res.Body.Read(make([]byte, 8))
		AssertEqual(t, "bytes", n, 0)
		AssertErrorText(t, err, "closed")
	})
}

func TestConcurrentRequestsGetTheirOwnAnswers(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		var callers sync.WaitGroup
		for caller := range 16 {
			callers.Go(func() {
				for i := range 20 {
					body := strings.Repeat(fmt.Sprint(caller, "/", i), 1+i*i*i)
					got, err := Fetch(f.Client, NewRequest(t, "POST", f.URL, strings.NewReader(body)))
					if err != nil || got != DigestOf(body) {
						t.Errorf("caller %d, request %d: %q, %v", caller, i, got, err)
					}
				}
			})
		}
		callers.Wait()
	})
}

func TestRequestHeadOnTheServer(t *testing.T) {
	type head struct {
		Method, Host, Target string
		Header               http.Header
	}
	large := strings.Repeat("0123456789~", 10_000)
	cases := map[string]struct {
		change func(*http.Request)
		want   func(*head)
	}{
		"no method":      {func(r *http.Request) { r.Method = "" }, func(*head) {}},
		"unusual method": {func(r *http.Request) { r.Method = "m-Search" }, func(h *head) { h.Method = "m-Search" }},
		"empty POST": {func(r *http.Request) { r.Method = "POST" },
			func(h *head) { h.Method, h.Header["Content-Length"] = "POST", []string{"0"} }},
		"Host field":  {func(r *http.Request) { r.Host = "other.test:99" }, func(h *head) { h.Host = "other.test:99" }},
		"IDNA Host":   {func(r *http.Request) { r.Host = "bücher.test" }, func(h *head) { h.Host = "xn--bcher-kva.test" }},
		"Host header": {func(r *http.Request) { r.Header.Set("Host", "ignored.test") }, func(*head) {}},
		"framing headers": {func(r *http.Request) {
			r.Header.Set("Content-Length", "7")
			r.Header.Set("Transfer-Encoding", "chunked")
		}, func(*head) {}},
		"escaped path": {func(r *http.Request) { r.URL = Must(r.URL.Parse("/a%2Fb/c d?q=%20&r#fragment")) },
			func(h *head) { h.Target = "/a/b/c%20d?q=%20&r" }},
		"raw path":    {func(r *http.Request) { r.URL = Must(r.URL.Parse("/a%2Fb")) }, func(h *head) { h.Target = "/a%2Fb" }},
		"empty query": {func(r *http.Request) { r.URL.ForceQuery = true }, func(h *head) { h.Target = "/?" }},
		"opaque":      {func(r *http.Request) { r.URL.Opaque = "/%41" }, func(h *head) { h.Target = "/%41" }},
		"values": {func(r *http.Request) {
			r.Header["x-lower"], r.Header["Many"], r.Header["Blank"], r.Header["Absent"] = []string{"é\tè"}, []string{"b", "a"}, []string{""}, nil
		}, func(h *head) {
			h.Header["X-Lower"], h.Header["Many"], h.Header["Blank"] = []string{"é\tè"}, []string{"b", "a"}, []string{""}
		}},
		"cookies": {func(r *http.Request) { r.Header.Set("Cookie", "a=1; b=2") }, func(h *head) { h.Header.Set("Cookie", "a=1; b=2") }},
		"large":   {func(r *http.Request) { r.Header.Set("Large", large) }, func(h *head) { h.Header.Set("Large", large) }},
	}
	EachMode(t, func(t *testing.T, m Mode) {
		seen := make(chan head, 1)
		f := NewFixture(t, m, func(_ http.ResponseWriter, r *http.Request) {
			seen <- head{r.Method, r.Host, r.RequestURI, r.Header}
		})
		for name, c := range cases {
			req := NewRequest(t, "GET", f.URL, nil)
			req.Header.Set("User-Agent", "test")
			want := head{"GET", req.Host, "/", http.Header{"User-Agent": {"test"}, "Accept-Encoding": {"gzip"}}}
			c.change(req)
			c.want(&want)
			ReadBody(t, Send(t, f.Client, req))
			AssertEqual(t, name, Await(t, seen), want)
		}
	})
}

// Some servers want a header name in one exact spelling.
func TestHTTP1KeepsTheCaseOfHeaderNames(t *testing.T) {
	l := Listen(t, "127.0.0.1:0")
	var lines Journal
	AcceptEach(t, l, func(c net.Conn) {
		for head := bufio.NewScanner(c); head.Scan() && head.Text() != ""; {
			lines.Add("%s", head.Text())
		}
		io.WriteString(c, "HTTP/1.1 204 No Content\r\n\r\n")
	})
	req := NewRequest(t, "GET", "http://"+l.Addr().String(), nil)
	req.Header = http.Header{"SOAPAction": {" padded "}, "User-Agent": {""}, "Accept-Encoding": {"identity"}, "x-last": {"1"}}
	ReadBody(t, Must(NewTransport(t, H1).RoundTrip(req)))
	AssertEqual(t, "head", lines.All(), []string{
		"GET / HTTP/1.1", "Host: " + req.Host, "Accept-Encoding: identity", "SOAPAction: padded", "x-last: 1",
	})
}

func TestHTTP1Framing(t *testing.T) {
	type result struct {
		Proto, Body string
		Length      int64
		Encoding    []string
		Close       bool
	}
	for text, want := range map[string]result{
		"HTTP/1.1 200 OK\r\n\r\nto the end":                                           {"HTTP/1.1", "to the end", -1, nil, true},
		"HTTP/1.0 200 OK\r\n\r\nto the end":                                           {"HTTP/1.0", "to the end", -1, nil, true},
		"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok":                              {"HTTP/1.0", "ok", 2, nil, true},
		"HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 2\r\n\r\nok":    {"HTTP/1.0", "ok", 2, nil, false},
		"HTTP/1.1 200 OK\r\nConnection: x, Close\r\nContent-Length: 2\r\n\r\nok":      {"HTTP/1.1", "ok", 2, nil, true},
		"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nok\r\n0\r\n\r\n": {"HTTP/1.1", "ok", -1, []string{"chunked"}, false},
	} {
		res := Must(NewTransport(t, H1).RoundTrip(NewRequest(t, "GET", StartTextServer(t, text), nil)))
		AssertEqual(t, strconv.Quote(text), result{res.Proto, ReadBody(t, res), res.ContentLength, res.TransferEncoding, res.Close}, want)
	}
}

func TestRequestCloseRetiresTheConnection(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Saw-Close", strconv.FormatBool(r.Close))
			ReplyPeer(w, r)
		})
		for name, ask := range map[string]func(*http.Request){
			"field":  func(r *http.Request) { r.Close = true },
			"header": func(r *http.Request) { r.Header.Set("Connection", "close") },
		} {
			req := NewRequest(t, "GET", f.URL, nil)
			ask(req)
			res := Send(t, f.Client, req)
			AssertEqual(t, name+": the server was told", res.Header.Get("Saw-Close"), strconv.FormatBool(!m.IsHTTP2()))
			if ReadBody(t, res) == Get(t, f.Client, f.URL) {
				t.Errorf("%s: the connection was used again", name)
			}
		}
	})
}

func TestResponseTrailers(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.FormValue("announce") != "" {
				w.Header().Set("Trailer", "sum, Never-Sent")
			}
			body := r.FormValue("body")
			if r.FormValue("gzip") != "" {
				w.Header().Set("Content-Encoding", "gzip")
				body = GzipOf(body)
			}
			WriteNow(w, body)
			w.Header().Set("Sum", "42")
			w.Header()[http.TrailerPrefix+"Surprise"] = []string{"a", "b"}
		})
		for _, query := range []string{"", "&body=text", "&body=text&gzip=1"} {
			res := Send(t, f.Client, NewRequest(t, "GET", f.URL+"?announce=1"+query, nil))
			AssertEqual(t, "announced keys", res.Trailer, http.Header{"Sum": nil, "Never-Sent": nil})
			AssertEqual(t, "Trailer header", res.Header["Trailer"], nil)
			copied := *res // as middleware does
			ReadBody(t, res)
			want := http.Header{"Sum": {"42"}, "Never-Sent": nil, "Surprise": {"a", "b"}}
			AssertEqual(t, query+": trailers", res.Trailer, want)
			AssertEqual(t, query+": trailers of a copied Response", copied.Trailer, want)

			res = Send(t, f.Client, NewRequest(t, "GET", f.URL+"?"+query, nil))
			ReadBody(t, res)
			AssertEqual(t, query+": unannounced trailers", res.Trailer, http.Header{"Surprise": {"a", "b"}})
		}
	})
}

// net/http refuses some of these, though a proxy may well pass them on.
func TestHTTP2DropsHTTP1ConnectionHeaders(t *testing.T) {
	f := NewFixture(t, H2, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header) })
	f.Transport.DisableCompression = true
	req := NewRequest(t, "GET", f.URL, nil)
	req.Header = http.Header{
		"Connection": {"other"}, "Keep-Alive": {"5"}, "Proxy-Connection": {"keep-alive"}, "Upgrade": {"other"},
		"Transfer-Encoding": {"gzip"}, "Te": {"gzip, trailers"}, "User-Agent": nil,
	}
	AssertEqual(t, "header", ReadBody(t, Send(t, f.Client, req)), "map[Te:[trailers]]")
}
