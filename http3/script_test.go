package http3_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/quic-go/qpack"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/quicvarint"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/codec"
	. "github.com/sluice/sluice/internal/testkit"
)

func serveScript(t *testing.T, socket net.PacketConn, script func(*quic.Conn)) {
	transport := &quic.Transport{Conn: socket}
	listener := Must(transport.Listen(serverTLS(), nil))
	var serving sync.WaitGroup
	serving.Go(func() {
		for {
			c, err := listener.Accept(context.Background())
			if err != nil {
				return
			}
			serving.Go(func() { script(c) })
		}
	})
	t.Cleanup(func() {
		transport.Close()
		serving.Wait()
	})
}

func frame(kind uint64, payload string) []byte {
	return append(quicvarint.Append(quicvarint.Append(nil, kind), uint64(len(payload))), payload...)
}

func data(payload string) []byte { return frame(0, payload) }

func headers(namesAndValues ...string) []byte {
	var block bytes.Buffer
	encoder := qpack.NewEncoder(&block)
	for pair := range slices.Chunk(namesAndValues, 2) {
		encoder.WriteField(qpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	return frame(1, block.String())
}

// A turn is a scripted server's chance to answer a request, which it has read.
type turn struct {
	conn    *quic.Conn
	control *quic.SendStream
	*quic.Stream
}

// scriptedSite returns a site whose QUIC connection is up and has carried no request.
func scriptedSite(t *testing.T, answer func(turn)) *site {
	s := newSite(t, siteConfig{handler: echo, script: func(c *quic.Conn) {
		control := Must(c.OpenUniStream())
		control.Write(slices.Concat([]byte{0}, frame(4, "\x21\x01"), frame(0x40, "extension")))
		for {
			request, err := c.AcceptStream(context.Background())
			if err != nil {
				return
			}
			io.Copy(io.Discard, request)
			answer(turn{c, control, request})
		}
	}})
	s.Transport.MaxResponseHeaderBytes = 1000
	s.discover()
	return s
}

func sends(frames ...[]byte) func(turn) {
	return func(t turn) {
		t.Write(slices.Concat(frames...))
		t.Close()
	}
}

func resets(code quic.StreamErrorCode) func(turn) { return func(t turn) { t.CancelWrite(code) } }

func TestFailuresBeforeAResponse(t *testing.T) {
	for name, c := range map[string]struct {
		answer              func(turn)
		getMoves, postMoves bool
	}{
		"H3_REQUEST_REJECTED": {resets(0x10b), true, true},
		"GOAWAY":              {func(t turn) { t.control.Write(frame(7, "\x00")) }, true, true},
		"421":                 {sends(headers(":status", "421")), true, true},
		"H3_VERSION_FALLBACK": {resets(0x110), true, false},
		"connection closed":   {func(t turn) { t.conn.CloseWithError(0x102, "") }, true, false},
		"no head":             {sends(), true, false},
		"DATA first":          {sends(data("x")), true, false},
		"no status":           {sends(headers("a", "b")), true, false},
		"101":                 {sends(headers(":status", "101")), true, false},
		"bad value":           {sends(headers(":status", "200", "a", "b\r\nc: d")), true, false},
		"bad QPACK":           {sends(frame(1, "\x00\x00\x80")), true, false},
		"H3_INTERNAL_ERROR":   {resets(0x102), false, false},
		"head too large":      {sends(headers(":status", "200", "a", strings.Repeat("a", 1000))), false, false},
	} {
		for method, moves := range map[string]bool{http.MethodGet: c.getMoves, http.MethodPost: c.postMoves} {
			t.Run(name+"/"+method, func(t *testing.T) {
				s := scriptedSite(t, c.answer)
				got, err := Fetch(s.Client, NewRequest(t, method, s.URL+"/echo", strings.NewReader("body")))
				if moves && (got != "body" || s.ran("/echo") != 1) {
					t.Errorf("got %q and %v, want one run over TCP", got, err)
				}
				if !moves && (err == nil || sluice.Unsent(err) || s.ran("/echo") != 0) {
					t.Errorf("got %v after %d runs over TCP, want an error that is not Unsent", err, s.ran("/echo"))
				}
			})
		}
	}
}

func TestBodies(t *testing.T) {
	ok := headers(":status", "200")
	five := headers(":status", "200", "content-length", "5")
	for name, c := range map[string]struct {
		answer  func(turn)
		body    string
		trailer http.Header
		err     error
	}{
		"pieces":            {answer: sends(frame(0x21, "x"), five, data("ab"), data(""), frame(0x21, "x"), data("cde")), body: "abcde"},
		"trailers":          {answer: sends(ok, data("a"), headers("t", "v")), body: "a", trailer: http.Header{"T": {"v"}}},
		"1xx":               {answer: sends(headers(":status", "103"), ok, data("a")), body: "a"},
		"304 with a length": {answer: sends(headers(":status", "304", "content-length", "5"))},
		"short":             {answer: sends(five, data("ab")), body: "ab", err: io.ErrUnexpectedEOF},
		"missing":           {answer: sends(five), err: io.ErrUnexpectedEOF},
		"long":              {answer: sends(five, data("abcde"), data("f")), body: "abcde", err: codec.ErrMalformed},
		"cut in a frame":    {answer: sends(ok, data("abc")[:4]), body: "ab", err: io.ErrUnexpectedEOF},
		"cut in a header":   {answer: sends(ok, data("a"), []byte{0x40}), body: "a", err: io.ErrUnexpectedEOF},
		"after trailers":    {answer: sends(ok, headers("t", "v"), data("a")), err: codec.ErrMalformed},
		"second head":       {answer: sends(ok, ok), err: codec.ErrMalformed},
		"push":              {answer: sends(ok, frame(5, "\x00")), err: codec.ErrMalformed},
	} {
		t.Run(name, func(t *testing.T) {
			s := scriptedSite(t, c.answer)
			res := Send(t, s.Client, NewRequest(t, http.MethodGet, s.URL, nil))
			defer res.Body.Close()
			body, err := io.ReadAll(res.Body)
			if string(body) != c.body || !errors.Is(err, c.err) || res.Proto != overQUIC {
				t.Errorf("got %q and %v over %s, want %q and %v", body, err, res.Proto, c.body, c.err)
			}
			if diff := cmp.Diff(c.trailer, res.Trailer); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestBodyCutOffIsAnError(t *testing.T) {
	for name, cut := range map[string]func(turn){
		"reset": resets(0x100),
		"close": func(t turn) { t.conn.CloseWithError(0x100, "") },
	} {
		t.Run(name, func(t *testing.T) {
			delivered := make(chan struct{})
			s := scriptedSite(t, func(t turn) {
				t.Write(slices.Concat(headers(":status", "200"), data("a")))
				<-delivered
				cut(t)
			})
			res := Send(t, s.Client, NewRequest(t, http.MethodGet, s.URL, nil))
			defer res.Body.Close()
			close(delivered)
			if body, err := io.ReadAll(res.Body); err == nil {
				t.Errorf("got %q and no error", body)
			}
		})
	}
}

func TestRequestsThatTheServerTakesOnlyOverTCP(t *testing.T) {
	t.Run("unknown length", func(t *testing.T) {
		s := scriptedSite(t, sends(headers(":status", "200")))
		if proto, got := s.fetch(http.MethodPost, "/echo", struct{ io.Reader }{strings.NewReader("body")}); got != "body" {
			t.Errorf("got %q over %s", got, proto)
		}
	})
	t.Run("large head", func(t *testing.T) {
		s := newSite(t, siteConfig{maxHead: 1000})
		s.upgrade()
		req := NewRequest(t, http.MethodPost, s.URL, nil)
		req.Header.Set("Large", strings.Repeat("a", 2000))
		res := Send(t, s.Client, req)
		if ReadBody(t, res); res.StatusCode != http.StatusOK || res.Proto != overTCP {
			t.Errorf("got %s over %s", res.Status, res.Proto)
		}
	})
}
