package route

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"net/url"
	"slices"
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
		target, err := new(Dialer).Target(parseURL(t, tc.url), []*url.URL{parseURL(t, tc.proxy)}, false)
		if err != nil {
			t.Errorf("%s via %q: %v", tc.url, tc.proxy, err)
		}
		check(t, tc.url+" via "+tc.proxy, target.Address, tc.want)
	}
}

func TestTargetForecast(t *testing.T) {
	speaking := func(http1, http2, unencrypted bool) *Dialer {
		d := new(Dialer)
		d.Protocols.SetHTTP1(http1)
		d.Protocols.SetHTTP2(http2)
		d.Protocols.SetUnencryptedHTTP2(unencrypted)
		return d
	}
	ownTLS := speaking(true, true, false)
	ownTLS.DialTLSContext = func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported }
	for name, tc := range map[string]struct {
		dialer    *Dialer
		url       string
		http1Only bool
		want      Forecast
	}{
		"clear text":      {speaking(true, true, true), "http://a", false, Exclusive},
		"prior knowledge": {speaking(false, false, true), "http://a", false, Multiplexed},
		"both offered":    {speaking(true, true, false), "https://a", false, MaybeMultiplexed},
		"HTTP/1 alone":    {speaking(true, false, false), "https://a", false, Exclusive},
		"HTTP/2 alone":    {speaking(false, true, false), "https://a", false, Multiplexed},
		"upgrade":         {speaking(true, true, false), "https://a", true, Exclusive},
		"caller's TLS":    {ownTLS, "https://a", false, Exclusive},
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
func loopback(ports ...uint16) (routes []Route) {
	for _, port := range ports {
		routes = append(routes, Route{Hop: Hop{IP: netip.AddrPortFrom(netip.IPv6Loopback(), port)}})
	}
	return routes
}

func checkOrder(t *testing.T, s *Health, routes []Route, clean int, want ...uint16) {
	t.Helper()
	check(t, "routes with no setback", len(slices.DeleteFunc(slices.Clone(routes), func(r Route) bool { return s.Of(r) != None })), clean)
	check(t, "order", s.order(routes, Hop{}), loopback(want...))
}

func TestSetbacksOrderAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewHealth()
		checkOrder(t, s, loopback(2, 1), 2, 2, 1)
		s.Note(loopback(2)[0], Failed)
		time.Sleep(time.Minute)
		s.Note(loopback(1)[0], Failed)
		s.Note(loopback(3)[0], Overtaken)
		checkOrder(t, s, loopback(1, 2, 3, 5, 4), 2, 5, 4, 3, 2, 1)
		time.Sleep(time.Minute)
		checkOrder(t, s, loopback(1, 2, 3, 4), 2, 2, 4, 3, 1)
		s.Clear(loopback(1)[0])
		checkOrder(t, s, loopback(1, 2, 3, 4), 3, 1, 2, 4, 3)
	})
}

func TestAGoodDialDoesNotEndAnEjection(t *testing.T) {
	s := NewHealth()
	r := loopback(0)[0]
	s.Note(r, Failing)
	s.Note(r, Failed)
	check(t, "after a failed dial", s.Of(r), Failed)
	s.Clear(r)
	check(t, "after a good dial", s.Of(r), Failing)
	s.Readmit(r)
	check(t, "after its trial", s.Of(r), None)
}

func TestSetbacksDropTheOldestWhenFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewHealth()
		for port := range uint16(1024 + 10) {
			s.Note(loopback(port)[0], Failed)
			time.Sleep(time.Millisecond)
		}
		checkOrder(t, s, loopback(1033, 10, 9, 0), 2, 9, 0, 10, 1033)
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
	d.Health = NewHealth()
	var routes []Route
	for i, r := range script {
		r.startedAt = -1
		routes = append(routes, loopback(uint16(i))...)
	}
	d.DialContext = func(ctx context.Context, _, addr string) (conn net.Conn, err error) {
		r := script[netip.MustParseAddrPort(addr).Port()]
		r.startedAt = time.Since(start)
		if r.stubborn {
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
	_, winner, err := d.race(ctx, new(Target), routes)
	synctest.Wait()
	return int(winner.IP.Port()), err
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
		check(t, "the loser's setback", d.Health.Of(loopback(0)[0]), Overtaken)
	})
}

func TestRaceReturnsFirstError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := new(Dialer)
		if _, err := runRace(t.Context(), d, &raceRoute{err: syscall.ECONNREFUSED}, &raceRoute{err: syscall.ENETUNREACH}); err != syscall.ECONNREFUSED {
			t.Errorf("got %v, want the first route's error", err)
		}
		checkOrder(t, d.Health, loopback(0, 1), 0, 0, 1)
	})
}

func TestRaceOutOfFilesBlamesNoRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := new(Dialer)
		if _, err := runRace(t.Context(), d, &raceRoute{err: syscall.ENETUNREACH}, &raceRoute{err: syscall.EMFILE}, &raceRoute{err: syscall.ENFILE}); !OutOfFiles(err) {
			t.Errorf("got %v, want the error that the pool can cure", err)
		}
		checkOrder(t, d.Health, loopback(0, 1, 2), 2, 1, 2, 0)
	})
}

func TestCancelledRaceBlamesNoRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(300*time.Millisecond, cancel)
		d, last := new(Dialer), new(raceRoute)
		if _, err := runRace(ctx, d, &raceRoute{takes: time.Hour}, &raceRoute{takes: time.Hour}, last); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want context.Canceled", err)
		}
		check(t, "start of the last route", last.startedAt, -1)
		checkOrder(t, d.Health, loopback(0, 1, 2), 3, 0, 1, 2)
	})
}

func TestCutOff(t *testing.T) {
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
		check(t, name, cutOff(tc.err), tc.want)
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
