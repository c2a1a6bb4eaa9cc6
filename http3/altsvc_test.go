package http3

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/route"
)

func TestParseAltSvc(t *testing.T) {
	for fields, want := range map[string]string{
		`h3=":443"`: ":443 24h0m0s",
		`h3=":443"; ma=2592000,h3-29=":443"; ma=2592000`:                 ":443 720h0m0s",
		`quic=":443"; ma=60; v="46,43;h3=\":1\"", h3="Alt.Example:8443"`: "alt.example:8443 24h0m0s",
		"h2=\":443\"\n h3 = \"[::1]:1\" ;\tMA = \"60\" ; persist=1;":     "::1:1 1m0s",
		`,, h3=":1";ma=1, h3=":0x", h3=:2`:                               ":1 1s :2 24h0m0s",
		`h3="\:44\3"; ma=99999999999999999999`:                           ":443 596523h14m7s",
		strings.Repeat(`h3=":1";ma=1,`, 9):                               ":1 1s :1 1s :1 1s :1 1s",

		"h3=\":443\"\nClear": "",
		`h3=":443"; ma=0`:    "",
		`h3-29=":443"`:       "",

		``:                 "ignored",
		`h3`:               "ignored",
		`h3=":443`:         "ignored",
		`h3="443"`:         "ignored",
		`h3=":0"`:          "ignored",
		`h3=":65536"`:      "ignored",
		`h3="a/b:1"`:       "ignored",
		`h3=":443"; ma=-1`: "ignored",
	} {
		services, ok := parseAltSvc(strings.Split(fields, "\n"))
		var got []string
		for _, s := range services {
			got = append(got, fmt.Sprintf("%s:%s %v", s.host, s.port, s.maxAge))
		}
		if !ok {
			got = append(got, "ignored")
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: got %q, want %q", fields, got, want)
		}
	}
}

func observe(p *protocol, host string, header http.Header) route.Address {
	origin := route.Address{Host: host, Port: "443", TLS: true}
	p.Observe(origin, &http.Response{Header: header, TLS: &tls.ConnectionState{VerifiedChains: [][]*x509.Certificate{nil}}})
	return origin
}

// wantChange checks that Due keeps its answer for exactly d.
func wantChange(t *testing.T, p *protocol, origin route.Address, from bool, d time.Duration) {
	t.Helper()
	time.Sleep(d - time.Nanosecond)
	before := p.Due(origin, route.Hop{})
	time.Sleep(time.Nanosecond)
	if after := p.Due(origin, route.Hop{}); before != from || after == from {
		t.Errorf("around %v, Due went from %t to %t", d, before, after)
	}
}

func TestAdvertisementExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProtocol(nil, nil, defaultBackoff)
		header := http.Header{"Alt-Svc": {`h3=":443"; ma=60`}, "Age": {"20"}}
		observe(p, "a.test", header)
		time.Sleep(10 * time.Second)
		wantChange(t, p, observe(p, "a.test", header), true, 40*time.Second)
	})
}

func TestBackoffGrows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProtocol(nil, nil, 10*time.Minute)
		header := http.Header{"Alt-Svc": {`h3=":443"`}}
		to := path{origin: observe(p, "a.test", header)}
		for _, minutes := range []time.Duration{10, 20, 40, 60, 60} {
			p.noteFailure(to, time.Second)
			observe(p, "a.test", http.Header{"Alt-Svc": {"clear"}})
			observe(p, "a.test", header)
			wantChange(t, p, to.origin, false, minutes*time.Minute)
		}
		p.noteFailure(to, provenAfter)
		wantChange(t, p, to.origin, false, 10*time.Minute)
	})
}

func TestAdvertisementsAreBounded(t *testing.T) {
	p := newProtocol(nil, nil, defaultBackoff)
	var origins []route.Address
	for i := range maxRemembered + 1 {
		origins = append(origins, observe(p, fmt.Sprint(i, ".test"), http.Header{"Alt-Svc": {`h3=":443"`}}))
	}
	if p.Due(origins[0], route.Hop{}) || !p.Due(origins[1], route.Hop{}) {
		t.Error("the oldest advertisement, alone, should have been forgotten")
	}
}
