package route

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"

	"github.com/sluice/sluice/codec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{})); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func parseURL(t *testing.T, raw string) *url.URL {
	t.Helper()
	if raw == "" {
		return nil
	}
	u, err := url.Parse(raw)
	if err != nil {
		t.Fatal(err)
	}
	return u
}

func TestTargetAddress(t *testing.T) {
	for _, tc := range []struct {
		url, proxy string
		want       Address
	}{
		{"http://Example.TEST/path", "", Address{Host: "example.test", Port: "80"}},
		{"https://example.test:/", "", Address{Host: "example.test", Port: "443", TLS: true}},
		{"https://bücher.test:8443", "", Address{Host: "xn--bcher-kva.test", Port: "8443", TLS: true}},
		{"http://[FE80::1%25Eth0]", "", Address{Host: "FE80::1%Eth0", Port: "80"}},
		{"http://example.test", "http://u:p@proxy.test", Address{Host: "proxy.test", Port: "80", Proxy: "http://u:p@proxy.test", Forwards: true}},
		{"https://example.test", "http://proxy.test", Address{Host: "example.test", Port: "443", Proxy: "http://proxy.test", TLS: true}},
		{"http://example.test", "socks5://proxy.test", Address{Host: "example.test", Port: "80", Proxy: "socks5://proxy.test"}},
	} {
		target, err := new(Dialer).Target(parseURL(t, tc.url), parseURL(t, tc.proxy), false)
		if err != nil {
			t.Errorf("%s via %q: %v", tc.url, tc.proxy, err)
		}
		check(t, tc.url+" via "+tc.proxy, target.Address, tc.want)
	}
}

func TestTargetForecast(t *testing.T) {
	ownTLS := func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported }
	for name, tc := range map[string]struct {
		dialer    *Dialer
		url       string
		http1Only bool
		want      Forecast
	}{
		"clear text":      {&Dialer{HTTP1: true, HTTP2: true, UnencryptedHTTP2: true}, "http://a", false, ExpectHTTP1},
		"prior knowledge": {&Dialer{UnencryptedHTTP2: true}, "http://a", false, ExpectHTTP2},
		"both offered":    {&Dialer{HTTP1: true, HTTP2: true}, "https://a", false, MaybeHTTP2},
		"HTTP/1 alone":    {&Dialer{HTTP1: true}, "https://a", false, ExpectHTTP1},
		"HTTP/2 alone":    {&Dialer{HTTP2: true}, "https://a", false, ExpectHTTP2},
		"upgrade":         {&Dialer{HTTP1: true, HTTP2: true}, "https://a", true, ExpectHTTP1},
		"caller's TLS":    {&Dialer{HTTP1: true, HTTP2: true, DialTLSContext: ownTLS}, "https://a", false, ExpectHTTP1},
	} {
		target, err := tc.dialer.Target(parseURL(t, tc.url), nil, tc.http1Only)
		if err != nil {
			t.Errorf("%s: %v", name, err)
		}
		check(t, name, target.Forecast, tc.want)
	}
}

func parseIPs(list string) (ips []netip.Addr) {
	for field := range strings.FieldsSeq(list) {
		ip, _ := netip.ParseAddr(field) // the zero Addr is a case too
		ips = append(ips, ip)
	}
	return ips
}

func TestInterleave(t *testing.T) {
	for in, want := range map[string]string{
		"":                                "",
		"::1 ::2 ::3 127.0.0.1":           "::1 127.0.0.1 ::2 ::3",
		"127.0.0.1 127.0.0.2 ::1 ::2 ::3": "127.0.0.1 ::1 127.0.0.2 ::2 ::3",
		"::ffff:127.0.0.1 127.0.0.1 ::1":  "127.0.0.1 ::1",
		"invalid ::1 127.0.0.1 ::1":       "::1 127.0.0.1",
	} {
		check(t, in, interleave(parseIPs(in)), parseIPs(want))
	}
}

// loopback returns routes that differ by port.
func loopback(ports ...uint16) (routes []netip.AddrPort) {
	for _, port := range ports {
		routes = append(routes, netip.AddrPortFrom(netip.IPv6Loopback(), port))
	}
	return routes
}

func checkOrder(t *testing.T, s *setbacks, routes []netip.AddrPort, clean int, want ...uint16) {
	t.Helper()
	check(t, "routes with no setback", s.sort(routes), clean)
	check(t, "order", routes, loopback(want...))
}

func TestSetbacksOrderAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s setbacks
		checkOrder(t, &s, loopback(2, 1), 2, 2, 1)
		s.note(loopback(2)[0], failed)
		time.Sleep(time.Minute)
		s.note(loopback(1)[0], failed)
		s.note(loopback(3)[0], overtaken)
		checkOrder(t, &s, loopback(1, 2, 3, 5, 4), 2, 5, 4, 3, 2, 1)
		time.Sleep(time.Minute)
		checkOrder(t, &s, loopback(1, 2, 3, 4), 2, 2, 4, 3, 1)
		s.forget(loopback(1)[0])
		checkOrder(t, &s, loopback(1, 2, 3, 4), 3, 1, 2, 4, 3)
	})
}

func TestSetbacksDropTheOldestWhenFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s setbacks
		for port := range uint16(1024 + 10) {
			s.note(loopback(port)[0], failed)
			time.Sleep(time.Millisecond)
		}
		check(t, "remembered", len(s.recent), 1024)
		checkOrder(t, &s, loopback(1033, 10, 9, 0), 2, 9, 0, 10, 1033)
	})
}

// A raceRoute scripts the dial to one route.
type raceRoute struct {
	takes    time.Duration
	err      error
	stubborn bool // it ignores cancellation

	startedAt time.Duration
	peer      net.Conn
}

// runRace races scripted routes, whose ports are their indexes, and returns the winner's.
func runRace(ctx context.Context, d *Dialer, script ...*raceRoute) (int, error) {
	start := time.Now()
	var routes []netip.AddrPort
	for i, r := range script {
		r.startedAt = -1
		routes = append(routes, loopback(uint16(i))...)
	}
	d.DialContext = func(ctx context.Context, _, addr string) (conn net.Conn, err error) {
		r := script[netip.MustParseAddrPort(addr).Port()]
		if r.startedAt = time.Since(start); r.stubborn {
			ctx = context.Background()
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(r.takes):
		}
		if r.err == nil {
			conn, r.peer = net.Pipe()
		}
		return conn, r.err
	}
	_, winner, err := d.race(ctx, routes)
	synctest.Wait()
	return int(winner.Port()), err
}

func TestRaceStagger(t *testing.T) {
	const ms = time.Millisecond
	for name, tc := range map[string]struct {
		fallbackDelay time.Duration
		starts        []time.Duration
	}{
		"default":    {0, []time.Duration{0, 250 * ms, 260 * ms}},
		"own delay":  {40 * ms, []time.Duration{0, 40 * ms, 50 * ms}},
		"turned off": {-1, []time.Duration{0, 1000 * ms, 1010 * ms}},
	} {
		synctest.Test(t, func(t *testing.T) {
			script := []*raceRoute{{takes: time.Second, err: syscall.EHOSTUNREACH}, {takes: 10 * ms, err: syscall.ECONNREFUSED}, {}}
			winner, err := runRace(t.Context(), &Dialer{Net: net.Dialer{FallbackDelay: tc.fallbackDelay}}, script...)
			if winner != 2 || err != nil {
				t.Errorf("%s: route %d won, with %v", name, winner, err)
			}
			check(t, name, []time.Duration{script[0].startedAt, script[1].startedAt, script[2].startedAt}, tc.starts)
		})
	}
}

func TestRaceClosesLateLoser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, late := new(Dialer), &raceRoute{takes: time.Second, stubborn: true}
		if winner, err := runRace(t.Context(), d, late, new(raceRoute)); winner != 1 || err != nil {
			t.Fatalf("route %d won, with %v", winner, err)
		}
		time.Sleep(time.Second)
		synctest.Wait()
		late.peer.SetReadDeadline(time.Now().Add(time.Second))
		if _, err := late.peer.Read(make([]byte, 1)); err != io.EOF {
			t.Errorf("the loser's peer read %v, want EOF", err)
		}
		check(t, "the loser's setback", d.setbacks.recent[loopback(0)[0]].severity, overtaken)
	})
}

func TestRaceReturnsFirstError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := new(Dialer)
		if _, err := runRace(t.Context(), d, &raceRoute{err: syscall.ECONNREFUSED}, &raceRoute{err: syscall.ENETUNREACH}); err != syscall.ECONNREFUSED {
			t.Errorf("got %v, want the first route's error", err)
		}
		check(t, "routes with no setback", d.setbacks.sort(loopback(0, 1)), 0)
	})
}

func TestCancelledRaceBlamesNoRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(300*time.Millisecond, cancel)
		d, last := new(Dialer), new(raceRoute)
		if _, err := runRace(ctx, d, &raceRoute{takes: time.Hour}, &raceRoute{takes: time.Hour}, last); err != context.Canceled {
			t.Errorf("got %v, want context.Canceled", err)
		}
		check(t, "start of the last route", last.startedAt, -1)
		check(t, "routes with no setback", d.setbacks.sort(loopback(0, 1, 2)), 3)
	})
}

func TestBlamesRoute(t *testing.T) {
	reset := &net.OpError{Op: "read", Err: syscall.ECONNRESET}
	for name, tc := range map[string]struct {
		err  error
		want bool
	}{
		"cut off":            {io.EOF, true},
		"reset":              {reset, true},
		"reset by a proxy":   {&net.OpError{Op: "proxyconnect", Err: reset}, true},
		"handshake timeout":  {codec.ErrHandshakeTimeout, true},
		"bad certificate":    {&tls.CertificateVerificationError{Err: errors.New("expired")}, false},
		"alert":              {&net.OpError{Op: "remote error", Err: tls.AlertError(40)}, false},
		"refusal by a proxy": {&net.OpError{Op: "proxyconnect", Err: errors.New("403 Forbidden")}, false},
	} {
		check(t, name, blamesRoute(tc.err), tc.want)
	}
}

func TestPrepareTLSOffersEnabledProtocols(t *testing.T) {
	for name, tc := range map[string]struct {
		own          string
		http1, http2 bool
		want         string
	}{
		"both":              {"", true, true, "h2 http/1.1"},
		"HTTP/1 alone":      {"", true, false, ""},
		"HTTP/2 alone":      {"http/1.1", false, true, "h2"},
		"HTTP/2 turned off": {"h2 http/1.1", true, false, "http/1.1"},
		"caller's order":    {"http/1.1 h2", true, true, "http/1.1 h2"},
	} {
		base := &tls.Config{NextProtos: strings.Fields(tc.own)}
		check(t, name, PrepareTLS(base, tc.http1, tc.http2).NextProtos, strings.Fields(tc.want))
		check(t, name+": the caller's list", base.NextProtos, strings.Fields(tc.own))
	}
}
