package testkit

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"testing/synctest"
)

// A Mode is a protocol, with or without TLS.
type Mode string

const (
	H1     Mode = "h1"
	HTTPS1 Mode = "https1"
	H2     Mode = "h2"
	H2C    Mode = "h2c"
	// H3 is HTTP/3 beside HTTP/2, and needs HTTP3 to be set.
	H3 Mode = "h3"
)

// HTTP3 is set by a file that the http3 module lays over this package, so that
// this module does not depend on QUIC. EachMode then runs H3 alone, for the
// tests that cover both HTTP/1 and HTTP/2 on real sockets.
var HTTP3 func(testing.TB, http.HandlerFunc, ...func(*httptest.Server)) *Fixture

func (m Mode) IsTLS() bool { return m == HTTPS1 || m == H2 || m == H3 }

// IsHTTP2 is true of H3 too, which must behave as HTTP/2 does.
func (m Mode) IsHTTP2() bool { return m == H2 || m == H2C || m == H3 }

func (m Mode) Scheme() string {
	if m.IsTLS() {
		return "https"
	}
	return "http"
}

// Proto is the Response.Proto that m gives.
func (m Mode) Proto() string {
	if m == H3 {
		return "HTTP/3.0"
	}
	if m.IsHTTP2() {
		return "HTTP/2.0"
	}
	return "HTTP/1.1"
}

// Protocols is the set that holds m's protocol alone.
func (m Mode) Protocols() *http.Protocols {
	p := new(http.Protocols)
	p.SetHTTP1(!m.IsHTTP2())
	p.SetHTTP2(m == H2)
	p.SetUnencryptedHTTP2(m == H2C)
	return p
}

// EachMode runs test as a subtest for each of modes, or for all four.
func EachMode(t *testing.T, test func(*testing.T, Mode), modes ...Mode) {
	t.Helper()
	if len(modes) == 0 {
		modes = []Mode{H1, HTTPS1, H2, H2C}
	}
	if HTTP3 != nil {
		if !slices.ContainsFunc(modes, Mode.IsHTTP2) || !slices.Contains(modes, H1) && !slices.Contains(modes, HTTPS1) {
			return
		}
		modes = []Mode{H3}
	}
	for _, m := range modes {
		t.Run(string(m), func(t *testing.T) { test(t, m) })
	}
}

// EachModeInBubble is EachMode with every subtest in a synctest bubble.
func EachModeInBubble(t *testing.T, test func(*testing.T, Mode), modes ...Mode) {
	t.Helper()
	if HTTP3 != nil {
		return // a bubble has no UDP
	}
	EachMode(t, func(t *testing.T, m Mode) {
		synctest.Test(t, func(t *testing.T) { test(t, m) })
	}, modes...)
}
