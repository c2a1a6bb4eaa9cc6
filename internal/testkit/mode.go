package testkit

import (
	"net/http"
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
)

func (m Mode) IsTLS() bool { return m == HTTPS1 || m == H2 }

func (m Mode) IsHTTP2() bool { return m == H2 || m == H2C }

func (m Mode) Scheme() string {
	if m.IsTLS() {
		return "https"
	}
	return "http"
}

// Proto is the Response.Proto that m gives.
func (m Mode) Proto() string {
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
	for _, m := range modes {
		t.Run(string(m), func(t *testing.T) { test(t, m) })
	}
}

// EachModeInBubble is EachMode with every subtest in a synctest bubble.
func EachModeInBubble(t *testing.T, test func(*testing.T, Mode), modes ...Mode) {
	t.Helper()
	EachMode(t, func(t *testing.T, m Mode) {
		synctest.Test(t, func(t *testing.T) { test(t, m) })
	}, modes...)
}
