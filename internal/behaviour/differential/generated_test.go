package differential_test

import (
	"bufio"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// These tests send the same generated exchanges through net/http and sluice.
// The generators leave out the cases where sluice differs on purpose.

var differentialSeeds = flag.Int("differential.seeds", 150, "exchanges to generate for each differential test")

// dice make the choices of one generated exchange.
type dice struct{ *rand.Rand }

func newDice(seed int) dice { return dice{rand.New(rand.NewPCG(uint64(seed), 0))} }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

var differentialNoise = Noise(100_000)

func (d dice) body() string {
	return differentialNoise[:d.IntN(pick(d, 1, 2, 100, 100, 5000, len(differentialNoise)))]
}

func (d dice) value() string {
	return pick(d, "", "v", "a, b", "a=1; b=2", `"quoted"`, "inner  space\tand tab", "é\xff", ":colon:", strings.Repeat("long", d.IntN(1500)))
}

func (d dice) header(names ...string) http.Header {
	h := http.Header{}
	for range d.IntN(6) {
		name := pick(d, names...)
		h[name] = append(h[name], d.value())
	}
	return h
}

func (d dice) request(t *testing.T, base string) *http.Request {
	method := pick(d, "GET", "GET", "HEAD", "POST", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND", "custom")
	target := pick(d, "", "/", "/a/b", "//a", "/a%2fb", "/a b", "/ü", "/../a", "/*", "/a;b=c") + pick(d, "", "", "?", "?a=b&c", "?%zz", "?ü#f")
	var body io.Reader
	text := d.body()
	switch d.IntN(6) {
	case 0:
		body = strings.NewReader(text)
	case 1:
		body = SpyOn(text)
	case 2:
		body = http.NoBody
	}
	req := NewRequest(t, method, base+target, body)
	req.Header = d.header("Accept", "X-One", "x-two", "X_THREE", "Authorization", "Content-Type", "User-Agent", "Accept-Encoding", "Range", "Referer", "Idempotency-Key")
	for _, name := range []string{"Accept-Encoding", "Range"} {
		// net/http takes an empty one for none on HTTP/1 only; sluice does so on both.
		if req.Header.Get(name) == "" {
			req.Header.Del(name)
		}
	}
	if d.oneIn(3) {
		name, value, _ := strings.Cut(pick(d, "Connection:close", "Connection:keep-alive", "Keep-Alive:5", "Proxy-Connection:keep-alive",
			"Te:trailers", "Host:ignored", "Content-Length:3", "Transfer-Encoding:chunked", "Cookie:a=1;b=2;  c=3", "Pragma:no-cache"), ":")
		req.Header.Set(name, value)
	}
	if _, streamed := body.(*SpyBody); streamed {
		req.ContentLength = pick(d, 0, -1, int64(len(text)))
	}
	if text != "" && body != nil && body != http.NoBody {
		if d.oneIn(4) {
			req.Trailer = d.header("Sum", "X-Late")
		}
		if d.oneIn(4) {
			req.TransferEncoding = []string{"chunked"}
		}
	}
	req.Host = pick(d, req.Host, req.Host, "", "other.test", "bücher.test:81", "[::1]")
	req.Close = d.oneIn(20)
	return req
}

func (d dice) respond(w http.ResponseWriter) {
	maps.Copy(w.Header(), d.header("Set-Cookie", "X-One", "x-two", "Etag", "Content-Type", "Location", "Vary"))
	w.Header()["Date"] = nil
	body := d.body()
	switch d.IntN(5) {
	case 0:
		w.Header().Set("Content-Encoding", "gzip")
		body = GzipOf(body)
	case 1:
		w.Header().Set("Content-Encoding", pick(d, "br", "identity", "gzip, gzip"))
	}
	status := pick(d, 200, 200, 200, 201, 204, 206, 302, 304, 404, 500, 599)
	if status == 204 || status == 304 {
		// On HTTP/2, net/http believes a length on these, and sluice does not.
		w.WriteHeader(status)
		return
	}
	hasTrailer := d.oneIn(4)
	if hasTrailer && d.oneIn(2) {
		w.Header().Set("Trailer", "Sum")
	}
	if !hasTrailer && d.oneIn(2) {
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	}
	if d.oneIn(10) {
		w.WriteHeader(http.StatusEarlyHints)
	}
	w.WriteHeader(status)
	cut := d.IntN(len(body) + 1)
	WriteNow(w, body[:cut])
	io.WriteString(w, body[cut:])
	if hasTrailer {
		w.Header().Set(http.TrailerPrefix+"Sum", pick(d, "", "1", "a, b"))
	}
}

// A serverView is all that a handler can learn about a request.
type serverView struct {
	Method, Target, Proto, Host, Body string
	Header, Trailer                   http.Header
	ContentLength                     int64
	TransferEncoding                  []string
	Close                             bool
}

// A callerView is all that a caller can learn about a response.
type callerView struct {
	Status, Proto, Body        string
	StatusCode                 int
	Header, Announced, Trailer http.Header
	ContentLength              int64
	TransferEncoding           []string
	Close, Uncompressed, TLS   bool
	Failed, BodyFailed         bool
}

func viewAsCaller(rt http.RoundTripper, req *http.Request) (callerView, error) {
	return viewOf(rt.RoundTrip(req))
}

// viewOf reads and closes the response that RoundTrip returned.
func viewOf(res *http.Response, err error) (callerView, error) {
	if err != nil {
		return callerView{Failed: true}, err
	}
	defer res.Body.Close()
	announced := res.Trailer.Clone()
	body, err := io.ReadAll(res.Body)
	if err != nil {
		return callerView{BodyFailed: true}, err
	}
	return callerView{
		Status: res.Status, Proto: res.Proto, Body: DigestOf(string(body)), StatusCode: res.StatusCode,
		Header: res.Header, Announced: announced, Trailer: res.Trailer,
		ContentLength: res.ContentLength, TransferEncoding: res.TransferEncoding,
		Close: res.Close, Uncompressed: res.Uncompressed, TLS: res.TLS != nil,
	}, nil
}

// rivals returns a net/http transport for mode m and its sluice counterpart.
func rivals(t *testing.T, m Mode) (*http.Transport, *sluice.Transport) {
	standard := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: CA.Roots}, Protocols: m.Protocols()}
	ours := sluice.From(standard)
	t.Cleanup(func() {
		standard.CloseIdleConnections()
		ours.Close()
	})
	return standard, ours
}

func TestDifferentialExchanges(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		var current atomic.Int64
		seen := make(chan serverView, 1)
		s := StartServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			seen <- serverView{r.Method, r.RequestURI, r.Proto, r.Host, DigestOf(string(body)), r.Header, r.Trailer, r.ContentLength, r.TransferEncoding, r.Close}
			newDice(-int(current.Load())).respond(w)
		})
		type exchange struct {
			Server serverView
			Caller callerView
		}
		through := func(rt http.RoundTripper, seed int) exchange {
			current.Store(int64(seed))
			caller, err := viewAsCaller(rt, newDice(seed).request(t, s.URL))
			if caller.Failed {
				t.Fatalf("seed %d, %T: %v", seed, rt, err)
			}
			return exchange{Await(t, seen), caller}
		}
		standard, ours := rivals(t, m)
		for seed := range *differentialSeeds {
			if diff := cmp.Diff(through(standard, seed), through(ours, seed)); diff != "" {
				t.Errorf("seed %d (-net/http +sluice):\n%s", seed, diff)
			}
		}
	})
}

// wireResponse returns an HTTP/1 response as servers other than Go's write it.
// One in ten is cut short.
func (d dice) wireResponse() string {
	var out strings.Builder
	lineEnd := pick(d, "\r\n", "\r\n", "\r\n", "\n")
	field := func(name, value string) {
		name = pick(d, name, name, strings.ToLower(name), strings.ToUpper(name))
		out.WriteString(name + pick(d, ": ", ": ", ":", ": \t") + value + pick(d, "", "", " ") + lineEnd)
	}
	if d.oneIn(10) {
		out.WriteString(pick(d, "HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"))
	}
	version := pick(d, "HTTP/1.1", "HTTP/1.1", "HTTP/1.1", "HTTP/1.0")
	out.WriteString(version + " " + pick(d, "200 OK", "200 OK", "200", "200 ", "200 Very  well", "204 No Content", "304 Not Modified", "404 Not Found", "999 Odd") + lineEnd)
	for range d.IntN(5) {
		field(pick(d, "X-One", "Set-Cookie", "Content-Type", "X_under.score", "Www-Authenticate"), d.value())
	}
	if d.oneIn(8) {
		field("X-Folded", "one"+lineEnd+" \ttwo")
	}
	if d.oneIn(8) {
		field("Pragma", "no-cache")
	}
	if d.oneIn(3) {
		field("Connection", pick(d, "close", "keep-alive", "Keep-Alive", "foo, close"))
	}
	body := d.body()
	if d.oneIn(4) {
		field("Content-Encoding", pick(d, "gzip", "GZIP"))
		body = GzipOf(body)
	}
	switch framing := d.IntN(3); {
	case framing == 0 && version == "HTTP/1.1":
		field("Transfer-Encoding", pick(d, "chunked", "Chunked"))
		if d.oneIn(3) {
			field("Trailer", pick(d, "Sum", "sum, Other"))
		}
		out.WriteString(lineEnd)
		for body != "" {
			n := 1 + d.IntN(len(body))
			fmt.Fprintf(&out, pick(d, "%x", "%X", "%08x", "%x;a=b", "%x ")+"\r\n%s\r\n", n, body[:n])
			body = body[n:]
		}
		out.WriteString("0\r\n" + pick(d, "", "", "Sum: 1\r\n", "sum: 1\r\nSum: 2\r\nExtra:\r\n") + "\r\n")
	case framing == 1:
		length := pick(d, "", "", "00") + strconv.Itoa(len(body))
		for range pick(d, 1, 1, 1, 2) {
			field("Content-Length", length)
		}
		fallthrough
	default:
		out.WriteString(lineEnd + body)
	}
	if d.oneIn(10) {
		return out.String()[:d.IntN(out.Len())]
	}
	return out.String()
}

func TestDifferentialWireResponses(t *testing.T) {
	url := "http://" + StartRawServer(t, func(c net.Conn, _ *bufio.Reader, req *http.Request) {
		io.WriteString(c, newDice(Must(strconv.Atoi(req.URL.Path[1:]))).wireResponse())
	})
	standard, ours := rivals(t, H1)
	for seed := range 2 * *differentialSeeds {
		req := NewRequest(t, pick(newDice(-seed), "GET", "GET", "GET", "HEAD"), url+"/"+strconv.Itoa(seed), nil)
		req.Close = true
		want, wantErr := viewAsCaller(standard, req)
		got, gotErr := viewAsCaller(ours, req)
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("seed %d: %s answered with %.300q\nerrors: %v and %v\n(-net/http +sluice):\n%s",
				seed, req.Method, newDice(seed).wireResponse(), wantErr, gotErr, diff)
		}
	}
}
