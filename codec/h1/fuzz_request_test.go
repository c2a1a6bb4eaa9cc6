package h1_test

import (
	"bufio"
	"io"
	"net/http"
	"net/textproto"
	"net/url"
	"reflect"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice/codec"
)

// The bits of FuzzRequest's options.
const (
	unknownLength = 1 << iota
	forceChunked
	asTrailer // the field goes in the trailers too
	closeAfter
	viaProxy
	inMemory
)

// A message is what a request means.
type message struct {
	Method, Host, Path, Query string
	Header, Trailer           http.Header
	Body                      string
	Close                     bool
}

// FuzzRequest checks that whatever passes validation is read back by
// http.ReadRequest as the same request, with no byte left over.
func FuzzRequest(f *testing.F) {
	const smuggled = "\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
	f.Add("GET", "example.test", "/", "", "Accept", "*/*", "", uint8(0))
	f.Add("", "[fe80::1%eth0]:80", "no slash", "a=b c", "x-lower", " padded\t", "", uint8(closeAfter))
	f.Add("POST", "bücher.test", "/ü/%2f", "#", "Sum", "7", "body", uint8(unknownLength|asTrailer))
	f.Add("PUT", "example.test:8080", "//a", "q", "content-length", "1", smuggled, uint8(inMemory|viaProxy))
	f.Add("DELETE", "example.test", "/", "", "Transfer-Encoding", "chunked", "0"+smuggled, uint8(forceChunked|inMemory))
	f.Add("OPTIONS", "example.test", "*", "", "Connection", "close", "", uint8(0))
	f.Add("OPTIONS", "example.test", "*", "q", "A", "b", "", uint8(0))
	f.Add("GET", "example.test", smuggled, "", "user-agent", "", "", uint8(0))
	f.Add("GET", "example.test", "/", smuggled, "Pragma", "no-cache", "", uint8(0))
	f.Add("GET", "example.test"+smuggled, "/", "", "A", "b", "", uint8(0))
	f.Add("GET", "example.test", "/", "", "A", "b"+smuggled, "", uint8(0))
	f.Add("GET", "example.test", "/", "", "A: b\r\nC", "d", "", uint8(0))
	f.Add("GET / HTTP/1.1"+smuggled, "example.test", "/", "", "A", "b", "", uint8(0))
	f.Fuzz(func(t *testing.T, method, host, path, query, name, value, body string, options uint8) {
		if method == http.MethodConnect {
			t.Skip("what follows a CONNECT is a tunnel, not a body")
		}
		req := &http.Request{
			Method: method, URL: &url.URL{Scheme: "http", Host: "origin.test", Path: path, RawQuery: query}, Host: host,
			Header: http.Header{name: {value, value}}, Close: options&closeAfter != 0,
		}
		if body != "" {
			req.Body, req.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
		}
		if body != "" && options&unknownLength != 0 {
			req.ContentLength = -1
		}
		if options&forceChunked != 0 {
			req.TransferEncoding = []string{"chunked"}
		}
		if options&asTrailer != 0 {
			req.Trailer = http.Header{name: {value}}
		}
		checked, err := codec.NewRequest(req)
		if err != nil {
			return
		}
		// A Host header may hold more than a URL's host can, which is for the proxy to refuse.
		origin, err := url.Parse("http://" + checked.Authority)
		checked.ViaProxy = options&viaProxy != 0 && checked.Authority != "" && err == nil && origin.Host == checked.Authority
		if options&inMemory != 0 && checked.Length > 0 {
			checked.Payload = []byte(body)
		}
		want := meaning(req, checked, body)
		wire := write(t, req, checked, body)
		if got := readBack(t, wire); !reflect.DeepEqual(want, got) { // cmp would take most of the fuzzer's time
			t.Fatalf("%q (-sent +read):\n%s", wire, cmp.Diff(want, got))
		}
	})
}

// write returns the bytes that the codec sends for a request.
func write(t *testing.T, req *http.Request, checked *codec.Request, body string) string {
	s, uploading, conn := open(t, checked, strings.NewReader(""))
	if !uploading {
		s.ReadHead(new(http.Response), maxHead) // sends the request, and finds no response
		return conn.out.String()
	}
	trailer, err := codec.TrailerFields(req.Trailer)
	if err == nil && (!checked.HasBody || len(body)%2 == 0) { // or else the head goes with the first piece
		err = s.WriteBody(nil)
	}
	if err == nil && checked.HasBody {
		err = s.WriteBody([]byte(body[:len(body)/2]))
		if err == nil {
			err = s.WriteLast([]byte(body[len(body)/2:]), trailer)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return conn.out.String()
}

// meaning returns what a server should make of req, which has one header name.
func meaning(req *http.Request, checked *codec.Request, body string) message {
	m := message{
		Method: req.Method, Host: checked.Authority, Path: req.URL.Path, Query: strings.ReplaceAll(req.URL.RawQuery, " ", "%20"),
		Header: http.Header{"User-Agent": {"Go-http-client/1.1"}}, Body: body, Close: checked.Close,
	}
	if m.Method == "" {
		m.Method = http.MethodGet
	}
	if asterisk := m.Path == "*" && m.Query == ""; !asterisk && !strings.HasPrefix(m.Path, "/") {
		m.Path = "/" + m.Path
	}
	if req.Close && !checked.SaysClose {
		m.Header.Add("Connection", "close")
	}
	for name, values := range req.Header {
		switch name, value := http.CanonicalHeaderKey(name), textproto.TrimString(values[0]); name {
		case "Host", "Content-Length", "Transfer-Encoding", "Trailer":
		case "User-Agent":
			if m.Header.Set(name, value); value == "" {
				m.Header.Del(name)
			}
		default:
			m.Header[name] = append(m.Header[name], value, value)
			if name == "Pragma" && value == "no-cache" {
				m.Header.Set("Cache-Control", value) // http.ReadRequest adds it
			}
		}
	}
	if chunked := body != "" && (req.ContentLength < 0 || req.TransferEncoding != nil); chunked {
		for name, values := range req.Trailer {
			m.Trailer = http.Header{http.CanonicalHeaderKey(name): {textproto.TrimString(values[0])}}
		}
	}
	return m
}

func readBack(t *testing.T, wire string) message {
	in := bufio.NewReaderSize(strings.NewReader(wire), len(wire))
	req, err := http.ReadRequest(in)
	if err != nil {
		t.Fatalf("%q: %v", wire, err)
	}
	body, err := io.ReadAll(req.Body)
	if err != nil || in.Buffered() > 0 {
		t.Fatalf("%q leaves %d bytes, with error %v", wire, in.Buffered(), err)
	}
	req.Header.Del("Content-Length")
	return message{req.Method, req.Host, req.URL.Path, req.URL.RawQuery, req.Header, req.Trailer, string(body), req.Close}
}
