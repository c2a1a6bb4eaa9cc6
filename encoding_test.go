package sluice_test

import (
	"compress/gzip"
	"encoding/hex"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/sluice/sluice"
)

func TestTransparentGzip(t *testing.T) {
	type result struct {
		Asked, Body, Encoding string
		HasLength, Decoded    bool
	}
	const text = "squeeze me"
	packed := gzipOf(text[:4]) + gzipOf(text[4:])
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
	eachMode(t, func(t *testing.T, m mode) {
		s := startServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Asked", r.Header.Get("Accept-Encoding"))
			w.Header().Set("Content-Encoding", "GZip")
			io.WriteString(w, packed)
		})
		for name, c := range cases {
			tr := newTransport(t, m)
			tr.DisableCompression = c.disable
			req := newRequest(t, c.method, s.URL, nil)
			req.Header = c.header
			res := must(tr.RoundTrip(req))
			got := result{res.Header.Get("Asked"), readBody(t, res), res.Header.Get("Content-Encoding"), res.ContentLength >= 0, res.Uncompressed}
			assertEqual(t, name, got, c.want)
			assertEqual(t, name+": Content-Length header", res.Header.Get("Content-Length") != "", c.want.HasLength)
		}
	})
}

func TestBadGzipIsAnError(t *testing.T) {
	packed := gzipOf(noise(1000))
	cases := map[string]struct {
		body string
		want error
	}{
		"/plain":    {"this is not gzip at all", gzip.ErrHeader},
		"/cut":      {packed[:500], io.ErrUnexpectedEOF},
		"/checksum": {packed[:len(packed)-8] + "00000000", gzip.ErrChecksum},
	}
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			io.WriteString(w, cases[r.URL.Path].body)
		})
		for path, c := range cases {
			if _, err := fetch(f.client, newRequest(t, "GET", f.url+path, nil)); !errors.Is(err, c.want) {
				t.Errorf("%s: error = %v, want %v", path, err, c.want)
			}
		}
	})
}

// Server-sent events and watches are often compressed, and flushed event by event.
func TestGzipStreamIsDecodedAsItArrives(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		events := make(chan string)
		defer close(events)
		f := newMemFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			writeNow(w, "")
			packer := gzip.NewWriter(w)
			for event := range events {
				io.WriteString(packer, event)
				packer.Flush()
				writeNow(w, "")
			}
		})
		res := send(t, f.client, newRequest(t, "GET", f.url, nil))
		defer res.Body.Close()
		for _, event := range []string{"one", strings.Repeat("two", 100), "3"} {
			events <- event
			readExactly(t, res.Body, event)
		}
	})
}

func TestDecodersAreAskedForAndApplied(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			asked := r.Header.Get("Accept-Encoding")
			w.Header().Set("Content-Encoding", r.URL.Path[1:])
			io.WriteString(w, map[string]string{"/hex": hex.EncodeToString([]byte(asked)), "/gzip": gzipOf(asked), "/other": asked}[r.URL.Path])
		})
		var reader spyBody
		f.tr.Decoders = []sluice.Decoder{{Encoding: "hex", NewReader: func(r io.Reader) (io.ReadCloser, error) {
			reader.Reader = hex.NewDecoder(r)
			return &reader, nil
		}}}
		for _, path := range []string{"/hex", "/gzip", "/other"} {
			assertEqual(t, path, get(t, f.client, f.url+path), "hex, gzip")
		}
		reader.assertClosedOnce(t)
	})
}
