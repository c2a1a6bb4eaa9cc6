package http2_test

import (
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	. "github.com/sluice/sluice/internal/testkit"
	"golang.org/x/net/http2"
)

func TestServerThatRequiresHTTP1GetsIt(t *testing.T) {
	const code = http2.ErrCodeHTTP11Required
	for name, tc := range map[string]struct {
		method string
		demand func(*http2.Framer) (hangUp bool)
	}{
		"RST_STREAM":                 {"POST", func(f *http2.Framer) bool { return f.WriteRSTStream(1, code) != nil }},
		"GOAWAY without the request": {"POST", func(f *http2.Framer) bool { return f.WriteGoAway(0, code, nil) != nil }},
		"GOAWAY with the request":    {"GET", func(f *http2.Framer) bool { return f.WriteGoAway(1, code, nil) == nil }},
	} {
		t.Run(name, func(t *testing.T) {
			var overHTTP2 atomic.Int32
			serveHTTP2 := func(_ *http.Server, c *tls.Conn, _ http.Handler) {
				io.CopyN(io.Discard, c, int64(len(http2.ClientPreface)))
				framer := http2.NewFramer(c, c)
				framer.WriteSettings()
				for {
					frame, err := framer.ReadFrame()
					if err != nil {
						return
					}
					if frame.Header().Type == http2.FrameHeaders {
						overHTTP2.Add(1)
						if tc.demand(framer) {
							c.CloseWrite()
						}
					}
				}
			}
			f := NewFixture(t, HTTPS1, ReplyProto, func(s *httptest.Server) {
				s.TLS.NextProtos = []string{"h2", "http/1.1"}
				s.Config.Protocols = nil
				s.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": serveHTTP2}
			})
			for range 2 {
				req := NewRequest(t, tc.method, f.URL, strings.NewReader("payload"))
				AssertEqual(t, "protocol", ReadBody(t, Send(t, f.Client, req)), "HTTP/1.1")
			}
			AssertEqual(t, "requests over HTTP/2", overHTTP2.Load(), 1)
		})
	}
}

func TestDemandForHTTP1ThatCannotBeMetIsAStreamError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble).OnOtherConns(Forever(TakeRequest, SendReset(http2.ErrCodeHTTP11Required)))
		got := p.Do(p.Request(http.MethodPost, "/", nil))
		WantReply{Error: "^stream error: .*; HTTP_1_1_REQUIRED; received from peer$"}.Check(t, got)
		streamErr, _ := errors.AsType[http2.StreamError](got.Err)
		AssertEqual(t, "code", streamErr.Code, http2.ErrCodeHTTP11Required)
	})
}
