package h1_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/h1"
	"github.com/sluice/sluice/codec/socket"
)

// A cannedConn reads from a fixed source and keeps what is written.
type cannedConn struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (c *cannedConn) Read(p []byte) (int, error)  { return c.in.Read(p) }
func (c *cannedConn) Write(p []byte) (int, error) { return c.out.Write(p) }
func (c *cannedConn) Close() error                { return nil }

const maxHead = 1 << 20

// open starts req on a connection whose server sends in. The read buffer is
// the smallest there is, so that short inputs cross its end.
func open(t *testing.T, req *codec.Request, in io.Reader) (s codec.Stream, uploading bool, conn *cannedConn) {
	conn = &cannedConn{in: in}
	s, uploading, err := h1.NewConn(socket.NewWire(conn), nil, &h1.Config{ReadBufferSize: 512, MaxHeadBytes: maxHead}).Open(context.Background(), req)
	if err != nil {
		t.Fatal(err)
	}
	return s, uploading, conn
}

// A parsed is what a parser made of a response.
type parsed struct {
	Proto, Status   string
	Code            int
	Header, Trailer http.Header
	Length          int64
	Body            string
	Close           bool

	err      error
	surplus  bool // net/http left bytes unread
	reusable bool // sluice would keep the connection
}

// diff is empty if p and q are the same response, or both errors.
func (p parsed) diff(q parsed) string {
	p.err, p.surplus, p.reusable = q.err, q.surplus, q.reusable
	if reflect.DeepEqual(p, q) { // cmp would take most of the fuzzer's time
		return ""
	}
	return cmp.Diff(p, q, cmpopts.IgnoreUnexported(p), cmpopts.EquateEmpty())
}

func describe(resp *http.Response, body []byte, err error) parsed {
	if err != nil {
		return parsed{err: err}
	}
	return parsed{
		Proto: resp.Proto, Status: resp.Status, Code: resp.StatusCode, Header: resp.Header, Trailer: resp.Trailer,
		Length: resp.ContentLength, Body: string(body), Close: resp.Close,
	}
}

func readPieces(s codec.Stream) (body []byte, err error) {
	for {
		piece, err := s.Next()
		if err == io.EOF {
			return body, nil
		} else if err != nil {
			return body, err
		}
		body = append(body, piece...)
	}
}

func readWhole(s codec.Stream) ([]byte, error) { return io.ReadAll(s) }

func parseWithSluice(t *testing.T, req *http.Request, in io.Reader, read func(codec.Stream) ([]byte, error)) parsed {
	checked, err := codec.NewRequest(req)
	if err != nil {
		t.Fatal(err)
	}
	s, _, _ := open(t, checked, in)
	resp := &http.Response{StatusCode: http.StatusContinue}
	for codec.Informational(resp.StatusCode) {
		*resp = http.Response{}
		if _, err := s.ReadHead(resp, maxHead); err != nil {
			return parsed{err: err}
		}
	}
	var body []byte
	if !s.Empty() {
		body, err = read(s)
	}
	for name, values := range s.Trailer() {
		if resp.Trailer == nil {
			resp.Trailer = http.Header{}
		}
		resp.Trailer[name] = values
	}
	p := describe(resp, body, err)
	if err == nil {
		outcome := s.Finish()
		p.reusable = outcome.Retire == ""
	}
	return p
}

func parseWithNetHTTP(req *http.Request, wire []byte) parsed {
	in := bufio.NewReaderSize(bytes.NewReader(wire), len(wire)) // its limit on trailers is the buffer's size
	for {
		resp, err := http.ReadResponse(in, req)
		if err != nil {
			return parsed{err: err}
		}
		if !codec.Informational(resp.StatusCode) {
			body, err := io.ReadAll(resp.Body)
			p := describe(resp, body, err)
			p.surplus = in.Buffered() > 0
			return p
		}
	}
}

// A difference is a kind of response on which one parser fails, on purpose,
// and the other does not. Both the error and the wire must match.
type difference struct {
	name      string
	err, wire *regexp.Regexp
}

func differs(name, err, wire string) difference {
	return difference{name, regexp.MustCompile(err), regexp.MustCompile("(?is)" + wire)}
}

// stricter lists what only sluice refuses.
var stricter = []difference{
	differs("chunking in HTTP/1.0, whose framing net/http takes for the body", "HTTP/1.0 response", `HTTP/(1\.0|0\.\d) .*\ntransfer-encoding:`),
	differs("chunking under a name with a space, likewise", "space in the name", `\n[transfecodig-]* [transfecodig -]*:`),
	differs("a status with a sign", "bad status line", `HTTP/\d\.\d +[+-]`),
}

// laxer lists what only net/http refuses.
var laxer = []difference{
	differs("blank lines before the status line", "malformed HTTP (response|version)", `(^|\n\r?\n)[\r\n]+HTTP/`),
	differs("a list of equal lengths", "Content-Length", `\ncontent-length:.*,`),
	differs("equal lengths that are spelled differently", "multiple Content-Length", `\ncontent-length:\s*0`),
	differs("framing headers on a 1xx, which frame nothing", "(?i)content-length|transfer.encoding|trailer key", `HTTP/\d\.\d +1\d\d.*\n(content-length|transfer-encoding):`),
	differs("a blank fold after chunked", `unsupported transfer encoding: "(?i:chunked) +"`, blankFold.String()),
	differs("a fold inside a name, which then has a space and matches no header", "missing colon", `\n[^:\n]+\n[ \t]`),
	differs("bare LF in trailers", "trailer", `\n0+[^\n]*\r\n(.*[^\r]\n|\n)`),
	differs("space before a chunk extension", "invalid byte in chunk length", `\n[0-9a-f]+[ \t]+;`),
	differs("a chunk size padded to over 16 digits", "chunk length too large", `\n0[0-9a-f]{16}`),
	differs("more chunk extensions than net/http's limit", "too much non-data", `;|[ \t]\r\n|\n0`),
}

// blankFold matches a folded line with nothing on it, for which net/http adds
// a space to the value and sluice does not.
var blankFold = regexp.MustCompile(`\n[ \t]+\r?\n`)

func squeezeSpaces(headers ...http.Header) {
	for _, header := range headers {
		for _, values := range header {
			for i, v := range values {
				values[i] = strings.Join(strings.Fields(v), " ")
			}
		}
	}
}

func explained(by []difference, err error, wire []byte) bool {
	for _, d := range by {
		if d.err.MatchString(err.Error()) && d.wire.Match(wire) {
			return true
		}
	}
	return false
}

type fixture struct{ Method, Wire string }

func readFixtures(f testing.TB) (all []fixture) {
	files, _ := filepath.Glob("../../testdata/h1/*.json")
	if len(files) == 0 {
		f.Fatal("no fixtures")
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			f.Fatal(err)
		}
		var fixtures []fixture
		if err := json.Unmarshal(text, &fixtures); err != nil {
			f.Fatalf("%s: %v", file, err)
		}
		all = append(all, fixtures...)
	}
	return all
}

// FuzzResponse checks that a response means the same however it is split, and
// the same as it does to http.ReadResponse, but for the named differences.
func FuzzResponse(f *testing.F) {
	for _, fixture := range readFixtures(f) {
		f.Add([]byte(fixture.Wire), fixture.Method == http.MethodHead)
	}
	long := strings.Repeat("x", 600)
	f.Add([]byte("HTTP/1.1 200 OK\r\nX: "+long+"\r\nContent-Length: 600\r\n\r\n"+long+"surplus"), false)
	f.Add([]byte("HTTP/1.1 200 OK\r\nPragma: no-cache\r\nKeep-Alive: timeout=5, max=2\r\nTransfer-Encoding: chunked\r\n\r\n258\r\n"+long+"\r\n0\r\nX: "+long+"\r\n\r\n"), false)
	f.Fuzz(compareParsers)
}

// TestSplicedResponses mixes the fixtures word by word, which reaches
// combinations of headers that a fuzzer's changes to single bytes rarely do.
func TestSplicedResponses(t *testing.T) {
	var wires [][]string
	words := regexp.MustCompile(`(?s)[\w-]+|\r\n|.`)
	for _, fixture := range readFixtures(t) {
		wires = append(wires, words.FindAllString(fixture.Wire, -1))
	}
	rng := rand.New(rand.NewPCG(1, 2))
	for range *splices {
		wire := slices.Clone(wires[rng.IntN(len(wires))])
		for range 1 + rng.IntN(3) {
			donor := wires[rng.IntN(len(wires))]
			from, to := rng.IntN(len(donor)), rng.IntN(len(wire)+1)
			graft := donor[from:min(len(donor), from+rng.IntN(1<<rng.IntN(5)+1))]
			wire = slices.Replace(wire, to, min(len(wire), to+rng.IntN(2)), graft...)
		}
		compareParsers(t, []byte(strings.Join(wire, "")), rng.IntN(10) == 0)
	}
}

var splices = flag.Int("splices", 10_000, "how many responses TestSplicedResponses makes")

func compareParsers(t *testing.T, wire []byte, head bool) {
	req := &http.Request{Method: http.MethodGet, URL: &url.URL{Scheme: "http", Host: "example.test"}, Header: http.Header{}}
	if head {
		req.Method = http.MethodHead
	}
	ours := parseWithSluice(t, req, bytes.NewReader(wire), readWhole)
	for _, other := range []parsed{
		parseWithSluice(t, req, iotest.OneByteReader(bytes.NewReader(wire)), readWhole),
		parseWithSluice(t, req, iotest.DataErrReader(bytes.NewReader(wire)), readPieces),
	} {
		if diff := ours.diff(other); diff != "" {
			t.Fatalf("read in another way it differs, with errors %v and %v:\n%s", ours.err, other.err, diff)
		}
	}

	switch theirs := parseWithNetHTTP(req, wire); {
	case ours.err != nil && theirs.err != nil:
	case bytes.Contains(wire, []byte("HTTP/0.0")):
		// net/http takes that for an unset version, and so for HTTP/1.1.
	case ours.Header["Transfer-Encoding"] != nil && (head || ours.Code == http.StatusNotModified) && ours.Body == "":
		// With no body to frame, sluice passes on a coding that net/http refuses or drops.
	case ours.err != nil:
		if !explained(stricter, ours.err, wire) {
			t.Fatalf("only sluice fails on %q: %v", wire, ours.err)
		}
	case theirs.err != nil:
		if !explained(laxer, theirs.err, wire) {
			t.Fatalf("only net/http fails on %q: %v", wire, theirs.err)
		}
	default:
		if blankFold.Match(wire) {
			squeezeSpaces(ours.Header, ours.Trailer, theirs.Header, theirs.Trailer)
		}
		if diff := theirs.diff(ours); diff != "" {
			t.Fatalf("%q (-net/http +sluice):\n%s", wire, diff)
		}
		// Surplus is sure to have been read only if it fits the first buffer.
		if ours.reusable && (theirs.Close || theirs.surplus && len(wire) <= 512) {
			t.Fatalf("the connection is kept after %q", wire)
		}
	}
}
