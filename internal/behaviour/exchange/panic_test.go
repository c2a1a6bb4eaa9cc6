package exchange_test

import (
	"context"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// Servers recover from a handler's panic, so the transport has to go on working.
func TestPanicInAHookLeaksNothing(t *testing.T) {
	for name, trace := range map[string]*httptrace.ClientTrace{
		"GetConn":              {GetConn: func(string) { panic("hook") }},
		"GotConn":              {GotConn: func(httptrace.GotConnInfo) { panic("hook") }},
		"WroteHeaderField":     {WroteHeaderField: func(string, []string) { panic("hook") }},
		"WroteHeaders":         {WroteHeaders: func() { panic("hook") }},
		"WroteRequest":         {WroteRequest: func(httptrace.WroteRequestInfo) { panic("hook") }},
		"GotFirstResponseByte": {GotFirstResponseByte: func() { panic("hook") }},
		"Got1xxResponse":       {Got1xxResponse: func(int, textproto.MIMEHeader) error { panic("hook") }},
	} {
		t.Run(name, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					w.WriteHeader(http.StatusEarlyHints)
					ReplyOK(w, r)
				}, SimStreamLimit(1))
				f.Transport.MaxConnsPerHost = 1
				Get(t, f.Client, f.URL)
				func() {
					defer func() { AssertEqual(t, "recovered", recover(), "hook") }()
					Fetch(f.Client, WithTrace(NewRequest(t, "GET", f.URL, nil), trace))
				}()
				AssertEqual(t, "streams", f.Transport.Stats().Total.Streams, 0)
				AssertEqual(t, "next response", Get(t, f.Client, f.URL), "ok")
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				if err := f.Transport.Shutdown(ctx); err != nil {
					t.Errorf("Shutdown: %v", err)
				}
			})
		})
	}
}
