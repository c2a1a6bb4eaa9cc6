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
)

func TestResponseFields(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["x-lower"] = []string{"a", "b"}
			w.Header()["X-Empty"] = []string{""}
			w.Header()["Date"] = nil
			w.Header().Set("Content-Type", "text/tea")
			w.WriteHeader(http.StatusTeapot)
			io.WriteString(w, "short")
		})
		req := newRequest(t, "GET", f.url, nil)
		res := must(f.tr.RoundTrip(req))
		assertEqual(t, "body", readBody(t, res), "short")
		assertEqual(t, "Status", res.Status, "418 I'm a teapot")
		assertEqual(t, "StatusCode", res.StatusCode, 418)
		assertEqual(t, "Proto", res.Proto, m.proto())
		assertEqual(t, "version", fmt.Sprintf("HTTP/%d.%d", res.ProtoMajor, res.ProtoMinor), m.proto())
		assertEqual(t, "ContentLength", res.ContentLength, 5)
		assertEqual(t, "Close", res.Close, false)
		assertEqual(t, "Header", res.Header, http.Header{
			"X-Lower": {"a", "b"}, "X-Empty": {""}, "Content-Type": {"text/tea"}, "Content-Length": {"5"},
		})
		assertEqual(t, "Request is the caller's", res.Request == req, true)
		assertEqual(t, "TLS is set", res.TLS != nil && res.TLS.HandshakeComplete && len(res.TLS.VerifiedChains) == 1, m.isTLS())
	})
}

func TestDownloadSizes(t *testing.T) {
	data := noise(5 << 20)
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Peer", r.RemoteAddr)
			if r.FormValue("declared") == "true" {
				w.Header().Set("Content-Length", r.FormValue("size"))
			}
			writeNow(w, "")
			io.WriteString(w, data[:must(strconv.Atoi(r.FormValue("size")))])
		})
		peers := map[string]bool{}
		for _, size := range []int{0, 1, 4095, 4096, 16<<10 - 1, 16 << 10, 16<<10 + 1, 65535, 65536, 256<<10 + 1, len(data)} {
			for declared, length := range map[bool]int64{true: int64(size), false: -1} {
				query := fmt.Sprintf("?size=%d&declared=%t", size, declared)
				res := send(t, f.client, newRequest(t, "GET", f.url+query, nil))
				assertEqual(t, query+" ContentLength", res.ContentLength, length)
				assertEqual(t, query, digestOf(readBody(t, res)), digestOf(data[:size]))
				peers[res.Header.Get("Peer")] = true
			}
		}
		assertEqual(t, "connections", len(peers), 1)
	})
}

func TestResponseBodyIsAWellBehavedReader(t *testing.T) {
	data := noise(20_000)
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			body := data
			switch r.URL.Path {
			case "/length":
				w.Header().Set("Content-Length", strconv.Itoa(len(data)))
			case "/gzip":
				w.Header().Set("Content-Encoding", "gzip")
				body = gzipOf(data)
			}
			writeNow(w, body)
		})
		for _, path := range []string{"/length", "/stream", "/gzip"} {
			res := send(t, f.client, newRequest(t, "GET", f.url+path, nil))
			if err := iotest.TestReader(res.Body, []byte(data)); err != nil {
				t.Errorf("%s: %.200v", path, err)
			}
			if err := errors.Join(res.Body.Close(), res.Body.Close()); err != nil {
				t.Errorf("%s: Close: %v", path, err)
			}

			// io.Copy prefers a WriteTo method, which must carry on where Read stopped.
			res = send(t, f.client, newRequest(t, "GET", f.url+path, nil))
			readExactly(t, res.Body, data[:10])
			var rest bytes.Buffer
			must(io.Copy(&rest, res.Body))
			res.Body.Close()
			assertEqual(t, path+" copied", digestOf(rest.String()), digestOf(data[10:]))
		}
	})
}

// A JSON decoder stops at the last byte of its value and never sees io.EOF.
func TestReadingExactlyTheLengthKeepsTheConnection(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyPeer)
		f.tr.MaxConnsPerHost = 1
		peer := get(t, f.client, f.url)
		res := send(t, f.client, newRequest(t, "GET", f.url, nil))
		defer res.Body.Close()
		readExactly(t, res.Body, peer)
		assertEqual(t, "connection", get(t, f.client, f.url), peer)
	})
}

// Many programs never close the body of a response that has none.
func TestBodylessResponsesFreeTheConnection(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Peer", r.RemoteAddr)
			if r.Method == "HEAD" {
				w.Header().Set("Content-Length", "1234")
			}
			w.WriteHeader(must(strconv.Atoi(r.URL.Path[1:])))
		})
		f.tr.MaxConnsPerHost = 1
		peers := map[string]bool{}
		for _, c := range []struct {
			method, path string
			length       int64
		}{{"HEAD", "/200", 1234}, {"GET", "/204", 0}, {"GET", "/304", 0}, {"GET", "/200", 0}} {
			res := send(t, f.client, newRequest(t, c.method, f.url+c.path, nil))
			defer func() { assertEqual(t, c.method+c.path+" body", readBody(t, res), "") }()
			assertEqual(t, c.method+c.path+" ContentLength", res.ContentLength, c.length)
			if !m.isHTTP2() && res.Body != http.NoBody {
				t.Errorf("%s %s: body is a %T, want http.NoBody", c.method, c.path, res.Body)
			}
			peers[res.Header.Get("Peer")] = true
		}
		assertEqual(t, "connections", len(peers), 1)
	})
}

func TestResponseOutlivesLaterRequests(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			for _, name := range []string{"A", "B", "C"} {
				w.Header().Set(name, name+r.URL.Path)
			}
			io.WriteString(w, r.URL.Path)
		})
		kept := send(t, f.client, newRequest(t, "GET", f.url+"/kept", nil))
		readBody(t, kept)
		kept.Header.Add("A", "added")
		kept.Header.Add("B", "added")
		kept.Header["Content-Type"][0] = "overwritten"

		later := send(t, f.client, newRequest(t, "GET", f.url+"/next", nil))
		kept.Body.Close()
		if n, err := kept.Body.Read(make([]byte, 8)); n != 0 || err == nil {
			t.Errorf("Read of the closed body = %d, %v", n, err)
		}
		assertEqual(t, "later body", readBody(t, later), "/next")
		assertEqual(t, "later Content-Type", later.Header.Get("Content-Type"), "text/plain; charset=utf-8")
		assertEqual(t, "kept values", [][]string{kept.Header["A"], kept.Header["B"], kept.Header["C"]},
			[][]string{{"A/kept", "added"}, {"B/kept", "added"}, {"C/kept"}})
	})
}

func TestReadAfterEarlyCloseIsAnError(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyOK)
		res := send(t, f.client, newRequest(t, "GET", f.url, nil))
		res.Body.Close()
		n, err := res.Body.Read(make([]byte, 8))
		assertEqual(t, "bytes", n, 0)
		assertErrorText(t, err, "closed")
	})
}

func TestConcurrentRequestsGetTheirOwnAnswers(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		var callers sync.WaitGroup
		for caller := range 16 {
			callers.Go(func() {
				for i := range 20 {
					body := strings.Repeat(fmt.Sprint(caller, "/", i), 1+i*i*i)
					got, err := fetch(f.client, newRequest(t, "POST", f.url, strings.NewReader(body)))
					if err != nil || got != digestOf(body) {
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
		"escaped path": {func(r *http.Request) { r.URL = must(r.URL.Parse("/a%2Fb/c d?q=%20&r#fragment")) },
			func(h *head) { h.Target = "/a/b/c%20d?q=%20&r" }},
		"raw path":    {func(r *http.Request) { r.URL = must(r.URL.Parse("/a%2Fb")) }, func(h *head) { h.Target = "/a%2Fb" }},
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
	eachMode(t, func(t *testing.T, m mode) {
		seen := make(chan head, 1)
		f := newFixture(t, m, func(_ http.ResponseWriter, r *http.Request) {
			seen <- head{r.Method, r.Host, r.RequestURI, r.Header}
		})
		for name, c := range cases {
			req := newRequest(t, "GET", f.url, nil)
			req.Header.Set("User-Agent", "test")
			want := head{"GET", req.Host, "/", http.Header{"User-Agent": {"test"}, "Accept-Encoding": {"gzip"}}}
			c.change(req)
			c.want(&want)
			readBody(t, send(t, f.client, req))
			assertEqual(t, name, await(t, seen), want)
		}
	})
}

// Some servers want a header name in one exact spelling.
func TestHTTP1KeepsTheCaseOfHeaderNames(t *testing.T) {
	l := listen(t, "127.0.0.1:0")
	var lines journal
	acceptEach(t, l, func(c net.Conn) {
		for head := bufio.NewScanner(c); head.Scan() && head.Text() != ""; {
			lines.add("%s", head.Text())
		}
		io.WriteString(c, "HTTP/1.1 204 No Content\r\n\r\n")
	})
	req := newRequest(t, "GET", "http://"+l.Addr().String(), nil)
	req.Header = http.Header{"SOAPAction": {" padded "}, "User-Agent": {""}, "Accept-Encoding": {"identity"}, "x-last": {"1"}}
	readBody(t, must(newTransport(t, h1).RoundTrip(req)))
	assertEqual(t, "head", lines.all(), []string{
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
		res := must(newTransport(t, h1).RoundTrip(newRequest(t, "GET", startTextServer(t, text), nil)))
		assertEqual(t, strconv.Quote(text), result{res.Proto, readBody(t, res), res.ContentLength, res.TransferEncoding, res.Close}, want)
	}
}

func TestRequestCloseRetiresTheConnection(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Saw-Close", strconv.FormatBool(r.Close))
			replyPeer(w, r)
		})
		for name, ask := range map[string]func(*http.Request){
			"field":  func(r *http.Request) { r.Close = true },
			"header": func(r *http.Request) { r.Header.Set("Connection", "close") },
		} {
			req := newRequest(t, "GET", f.url, nil)
			ask(req)
			res := send(t, f.client, req)
			assertEqual(t, name+": the server was told", res.Header.Get("Saw-Close"), strconv.FormatBool(!m.isHTTP2()))
			if readBody(t, res) == get(t, f.client, f.url) {
				t.Errorf("%s: the connection was used again", name)
			}
		}
	})
}

func TestResponseTrailers(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.FormValue("announce") != "" {
				w.Header().Set("Trailer", "sum, Never-Sent")
			}
			body := r.FormValue("body")
			if r.FormValue("gzip") != "" {
				w.Header().Set("Content-Encoding", "gzip")
				body = gzipOf(body)
			}
			writeNow(w, body)
			w.Header().Set("Sum", "42")
			w.Header()[http.TrailerPrefix+"Surprise"] = []string{"a", "b"}
		})
		for _, query := range []string{"", "&body=text", "&body=text&gzip=1"} {
			res := send(t, f.client, newRequest(t, "GET", f.url+"?announce=1"+query, nil))
			assertEqual(t, "announced keys", res.Trailer, http.Header{"Sum": nil, "Never-Sent": nil})
			assertEqual(t, "Trailer header", res.Header["Trailer"], nil)
			copied := *res // as middleware does
			readBody(t, res)
			want := http.Header{"Sum": {"42"}, "Never-Sent": nil, "Surprise": {"a", "b"}}
			assertEqual(t, query+": trailers", res.Trailer, want)
			assertEqual(t, query+": trailers of a copied Response", copied.Trailer, want)

			res = send(t, f.client, newRequest(t, "GET", f.url+"?"+query, nil))
			readBody(t, res)
			assertEqual(t, query+": unannounced trailers", res.Trailer, http.Header{"Surprise": {"a", "b"}})
		}
	})
}

// net/http refuses some of these, though a proxy may well pass them on.
func TestHTTP2DropsHTTP1ConnectionHeaders(t *testing.T) {
	f := newFixture(t, h2, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header) })
	f.tr.DisableCompression = true
	req := newRequest(t, "GET", f.url, nil)
	req.Header = http.Header{
		"Connection": {"other"}, "Keep-Alive": {"5"}, "Proxy-Connection": {"keep-alive"}, "Upgrade": {"other"},
		"Transfer-Encoding": {"gzip"}, "Te": {"gzip, trailers"}, "User-Agent": nil,
	}
	assertEqual(t, "header", readBody(t, send(t, f.client, req)), "map[Te:[trailers]]")
}
