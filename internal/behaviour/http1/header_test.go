package http1_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestBadHeaderLineIsNamedAndItsValueIsNot(t *testing.T) {
	for line, name := range map[string]string{
		"X-Token: s3cret\x00":             "X-Token",
		"X-Token s3cret":                  "X-Token",
		"X-Token=s3cret:1":                "X-Token",
		"X-Token\t: s3cret":               "X-Token",
		"X-(Token): s3cret":               "X-(Token)",
		"Set-Cookie: a=\ns3cret":          `after "Set-Cookie"`,
		"Server: a\r\n: s3cret":           `after "Server"`,
		" X-Token: s3cret":                "X-Token",
		"Content-Length: s3cret":          "Content-Length",
		"Transfer-Encoding: s3cret":       "Transfer-Encoding",
		"X-Token: a\r\n s3cret\x7f and b": "X-Token",
	} {
		synctest.Test(t, func(t *testing.T) {
			p := StartPeer(t, H1Bubble, PeerScript{TakeRequest, Say(wireSized(line+"\r\n", "ok"))})
			err := RoundTripError(t, p.Transport, p.Request(http.MethodGet, "/", nil))
			AssertErrorText(t, err, name)
			AssertEqual(t, fmt.Sprintf("%q shows the value", err), strings.Contains(err.Error(), "s3cret"), false)
		})
	}
}

func TestChangingOneHeaderLeavesTheNextAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H1Bubble, PeerScript{Forever(TakeRequest, Say(wireSized("a: 1\r\nB: 2\r\n", "")))})
		for range 3 {
			header := p.Do(p.Request(http.MethodGet, "/", nil)).Response.Header
			header.Add("A", "added")
			AssertEqual(t, "header", header, http.Header{"A": {"1", "added"}, "B": {"2"}, "Content-Length": {"0"}})
			header["B"][0] = "changed"
		}
	})
}

// Names that the last request had too are neither checked nor sorted again.
func TestEachRequestSendsItsOwnHeader(t *testing.T) {
	f := NewFixture(t, H1, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header["A"], r.Header["B"], r.Header["C"])
	})
	for _, step := range []struct {
		header http.Header
		want   string
	}{
		{http.Header{"A": {"1"}, "B": {"2"}}, "[1] [2] []"},
		{http.Header{"A": {"3"}, "B": {"4", "5"}}, "[3] [4 5] []"},
		{http.Header{"A": {"3"}, "B": {"\n"}}, `invalid header field value for "B"`},
		{http.Header{"A": {"1"}, "C": {"2"}}, "[1] [] [2]"},
		{http.Header{"A": {"1"}, "B": {"2"}, "C": {"3"}}, "[1] [2] [3]"},
		{http.Header{"A": {"1"}, "B B": {"2"}}, `invalid header field name "B B"`},
		{http.Header{"A": {"1"}, "B B": {"2"}}, `invalid header field name "B B"`},
		{http.Header{}, "[] [] []"},
	} {
		req := NewRequest(t, "GET", f.URL, nil)
		req.Header = step.header
		got, err := Fetch(f.Client, req)
		if err != nil {
			AssertErrorText(t, err, step.want)
		} else {
			AssertEqual(t, "fields", got, step.want)
		}
	}
}
