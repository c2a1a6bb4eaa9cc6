package exchange_test

import (
	"compress/gzip"
	"encoding/hex"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestTransparentGzip(t *testing.T) {
	type result struct {
		Asked, Body, Encoding string
		HasLength, Decoded    bool
	}
	const text = "squeeze me"
	packed := GzipOf(text[:4]) + GzipOf(text[4:])
	cases := map[string]struct {
		method  string
		header  http.Header
		disable bool
		want    result
	}{
		"default":            {"GET", http.Header{}, false, result{"gzip", text, "", false, true}},
		"caller asks":        {"GET", http.Header{"Accept-Encoding": {"gzip, br"}}, false, result{"gzip, br", packed, "GZip", true, false}},
		"range":              {"GET", http.Header{"Range": {"bytes=0-"}}, false, result{"", packed, "GZip", true, false}},
		"HEAD":               {"HEAD", http.Header{}, false, result{"", "", "GZip", true, false}},
		"DisableCompression": {"GET", http.Header{}, true, result{"", packed, "GZip", true, false}},
	}
	EachMode(t, func(t *testing.T, m Mode) {
		s := StartServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Asked", r.Header.Get("Accept-Encoding"))
			w.Header().Set("Content-Encoding", "GZip")
			io.WriteString(w, packed)
		})
		for name, c := range cases {
			tr := NewTransport(t, m)
			tr.DisableCompression = c.disable
			req := NewRequest(t, c.method, s.URL, nil)
			req.Header = c.header
			res := Must(tr.RoundTrip(req))
			got := result{res.Header.Get("Asked"), ReadBody(t, res), res.Header.Get("Content-Encoding"), res.ContentLength >= 0, res.Uncompressed}
			AssertEqual(t, name, got, c.want)
			AssertEqual(t, name+": Content-Length header", res.Header.Get("Content-Length") != "", c.want.HasLength)
		}
	})
}

func TestBadGzipIsAnError(t *testing.T) {
	packed := GzipOf(Noise(1000))
	cases := map[string]struct {
		body string
		want error
	}{
		"/plain":    {"this is not gzip at all", gzip.ErrHeader},
		"/cut":      {packed[:500], io.ErrUnexpectedEOF},
		"/checksum": {packed[:len(packed)-8] + "00000000", gzip.ErrChecksum},
	}
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			io.WriteString(w, cases[r.URL.Path].body)
		})
		for path, c := range cases {
			if _, err := Fetch(f.Client, NewRequest(t, "GET", f.URL+path, nil)); !errors.Is(err, c.want) {
				t.Errorf("%s: error = %v, want %v", path, err, c.want)
			}
		}
	})
}

// Server-sent events and watches are often compressed, and flushed event by event.
func TestGzipStreamIsDecodedAsItArrives(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		events := make(chan string)
		defer close(events)
		f := NewMemFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			WriteNow(w, "")
			packer := gzip.NewWriter(w)
			for event := range events {
				io.WriteString(packer, event)
				packer.Flush()
				WriteNow(w, "")
			}
		})
		res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
		defer res.Body.Close()
		for _, event := range []string{"one", strings.Repeat("two", 100), "3"} {
			events <- event
			ReadExactly(t, res.Body, event)
		}
	})
}

func TestDecodersAreAskedForAndApplied(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			asked := r.Header.Get("Accept-Encoding")
			w.Header().Set("Content-Encoding", r.URL.Path[1:])
			io.WriteString(w, map[string]string{"/hex": hex.EncodeToString([]byte(asked)), "/gzip": GzipOf(asked), "/other": asked}[r.URL.Path])
		})
		var reader SpyBody
		f.Transport.Decoders = []sluice.Decoder{{Encoding: "hex", NewReader: func(r io.Reader) (io.ReadCloser, error) {
			reader.Reader = hex.NewDecoder(r)
			return &reader, nil
		}}}
		for _, path := range []string{"/hex", "/gzip", "/other"} {
			AssertEqual(t, path, Get(t, f.Client, f.URL+path), "hex, gzip")
		}
		reader.AssertClosedOnce(t)
	})
}

func TestSloppyGzipIsDecoded(t *testing.T) {
	const text = "squeeze me"
	once := GzipOf(text)
	for name, tc := range map[string]struct {
		codings []string
		body    string
		want    WantReply
	}{
		"a newline after it":        {[]string{"gzip"}, once + "\n", WantReply{Body: text}},
		"a comment after it":        {[]string{"gzip"}, once + "<!-- served in 0.02 s -->\r\n", WantReply{Body: text}},
		"padding after two":         {[]string{"gzip"}, once + once + "\x00\x00\x00\x00", WantReply{Body: text + text}},
		"a second member cut off":   {[]string{"gzip"}, once + once[:1], WantReply{Error: CutShort}},
		"far too much after it":     {[]string{"gzip"}, once + strings.Repeat("x", 300<<10), WantReply{Error: "data after the end"}},
		"named twice, used once":    {[]string{"gzip", "gzip"}, once, WantReply{Body: text}},
		"named twice, used twice":   {[]string{"gzip", "GZIP"}, GzipOf(once), WantReply{Body: text}},
		"named once, of an archive": {[]string{"gzip"}, GzipOf(once), WantReply{Body: once}},
		"beside identity":           {[]string{"gzip", "identity"}, once, WantReply{Body: text}},
	} {
		t.Run(name, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				f := NewMemFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
					w.Header()["Content-Encoding"] = tc.codings
					io.WriteString(w, tc.body)
				})
				res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
				tc.want.Check(t, PeerReply{Response: res}.Finish())
			}, H1, H2)
		})
	}
}
