package exchange_test

import (
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// A countingConn adds up the bytes written to it.
type countingConn struct {
	net.Conn
	written *atomic.Int64
}

func (c countingConn) Write(p []byte) (int, error) {
	c.written.Add(int64(len(p)))
	return c.Conn.Write(p)
}

func TestInvalidRequestIsRefusedBeforeTheWire(t *testing.T) {
	const secret = "s3cret"
	cases := map[string]struct {
		spoil  func(*http.Request)
		phrase string
	}{
		"nil URL":          {spoil: func(r *http.Request) { r.URL = nil }, phrase: "nil Request.URL"},
		"nil Header":       {spoil: func(r *http.Request) { r.Header = nil }, phrase: "nil Request.Header"},
		"scheme":           {spoil: func(r *http.Request) { r.URL.Scheme = "ftp" }, phrase: `unsupported protocol scheme "ftp"`},
		"no scheme":        {spoil: func(r *http.Request) { r.URL.Scheme = "" }, phrase: `unsupported protocol scheme ""`},
		"no host":          {spoil: func(r *http.Request) { r.URL.Host = "" }, phrase: "no Host in request URL"},
		"method":           {spoil: func(r *http.Request) { r.Method = "GET /" }, phrase: "net/http: invalid method"},
		"space in name":    {spoil: func(r *http.Request) { r.Header["A B"] = []string{secret} }, phrase: `invalid header field name "A B"`},
		"empty name":       {spoil: func(r *http.Request) { r.Header[""] = []string{secret} }, phrase: "net/http: invalid header field name"},
		"pseudo-header":    {spoil: func(r *http.Request) { r.Header[":path"] = []string{secret} }, phrase: "net/http: invalid header field name"},
		"newline in value": {spoil: func(r *http.Request) { r.Header["Key"] = []string{"fine", secret + "\n"} }, phrase: `invalid header field value for "Key"`},
		"NUL in value":     {spoil: func(r *http.Request) { r.Header.Set("Key", secret+"\x00") }, phrase: "net/http: invalid header field value"},
		"User-Agent":       {spoil: func(r *http.Request) { r.Header.Set("User-Agent", secret+"\r\nA: b") }, phrase: "net/http: invalid header field value"},
		"trailer name":     {spoil: func(r *http.Request) { r.Trailer = http.Header{"A\r\nB": nil} }, phrase: "net/http: invalid trailer"},
		"trailer value":    {spoil: func(r *http.Request) { r.Trailer = http.Header{"A": {secret + "\n"}} }, phrase: "net/http: invalid trailer"},
		"framing trailer":  {spoil: func(r *http.Request) { r.Trailer = http.Header{"Content-Length": nil} }, phrase: "Content-Length"},
		"newline in query": {spoil: func(r *http.Request) { r.URL.RawQuery = secret + "\r\nA: b" }, phrase: "URL"},
		"newline in path":  {spoil: func(r *http.Request) { r.URL.Opaque = "/\r\nA: b" }, phrase: "URL"},
		"length, no body":  {spoil: func(r *http.Request) { r.Body.Close(); r.Body, r.ContentLength = nil, 5 }, phrase: "ContentLength"},
		"Host field":       {spoil: func(r *http.Request) { r.Host = "a\r\nB: c" }, phrase: "Host"},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				f := NewMemFixture(t, m, ReplyOK)
				var written atomic.Int64
				WrapConns(f.Transport, func(c net.Conn) net.Conn { return countingConn{c, &written} })
				Get(t, f.Client, f.URL)
				Settle()
				written.Store(0)

				body := SpyOn("text")
				req := NewRequest(t, "POST", f.URL+"/?key="+secret, body)
				c.spoil(req)
				err := RoundTripError(t, f.Transport, req)
				Settle()
				AssertErrorText(t, err, c.phrase)
				AssertEqual(t, "the error gives the secret away", strings.Contains(err.Error(), secret), false)
				AssertEqual(t, "Unsent", sluice.Unsent(err), true)
				AssertEqual(t, "bytes written", written.Load(), 0)
				body.AssertClosedOnce(t)
				AssertEqual(t, "next response", Get(t, f.Client, f.URL), "ok")
			})
		})
	}
}
