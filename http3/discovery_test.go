package http3_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	quichttp "github.com/quic-go/quic-go/http3"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/http3"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestAdvertisedServerTakesOver(t *testing.T) {
	s := newSite(t, siteConfig{handler: echo})
	s.upgrade()
	large := strings.Repeat("0123456789", 300_000)
	for _, body := range []string{"", "small", large} {
		if proto, got := s.fetch(http.MethodPost, "/echo", strings.NewReader(body)); proto != overQUIC || got != body {
			t.Errorf("got %d of %d bytes over %s", len(got), len(body), proto)
		}
	}
	if got := s.totals(); got.Other[overQUIC] != (sluice.ConnCounts{Idle: 1}) || got.Dials != 2 || got.Retries != 0 {
		t.Errorf("got %+v", got)
	}
}

func TestAdvertisementsThatDoNotCount(t *testing.T) {
	check := func(t *testing.T, s *site, path string) {
		s.fetch(http.MethodGet, path, nil)
		if got := s.totals().Dials; got != 1 {
			t.Errorf("got %d dials, want TCP's alone", got)
		}
	}
	t.Run("unverified", func(t *testing.T) {
		s := newSite(t, siteConfig{})
		s.Transport.TLSClientConfig.InsecureSkipVerify = true
		check(t, s, "/")
	})
	t.Run("older than ma", func(t *testing.T) {
		s := newSite(t, siteConfig{handler: func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Age", "60") }})
		s.advertise(`h3=":%d"; ma=60`)
		check(t, s, "/old")
	})
	t.Run("421", func(t *testing.T) {
		s := newSite(t, siteConfig{handler: func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(421) }})
		check(t, s, "/misdirected")
	})
}

func TestClearEndsHTTP3(t *testing.T) {
	s := newSite(t, siteConfig{})
	s.upgrade()
	s.advertise("clear")
	s.wantProto(overQUIC)
	s.discover()
	s.wantProto(overTCP)
	s.advertise(`h3=":%d"`)
	s.awaitQUIC()
}

type resolverFunc func(host string) []netip.Addr

func (f resolverFunc) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	return f(host), nil
}

func TestOtherHostNeedsTheOriginsCertificate(t *testing.T) {
	for name, want := range map[string]string{"origin.example.test": overQUIC, "other.example.test": overTCP} {
		t.Run(name, func(t *testing.T) {
			config := serverTLS()
			config.Certificates = []tls.Certificate{CA.Issue(name)}
			s := newSite(t, siteConfig{tls: config})
			s.URL = strings.Replace(s.URL, "127.0.0.1", "origin.example.test", 1)
			s.advertise(`h3="other.example.test:%d"`)
			var askedOther atomic.Bool
			s.Transport.Resolver = resolverFunc(func(host string) []netip.Addr {
				askedOther.CompareAndSwap(false, host == "other.example.test")
				return []netip.Addr{netip.MustParseAddr("127.0.0.1")}
			})
			s.discover()
			s.wantProto(want)
			_, refused := errors.AsType[*tls.CertificateVerificationError](s.dialError())
			if !askedOther.Load() || refused != (want == overTCP) {
				t.Errorf("looked the other host up: %t; dial error: %v", askedOther.Load(), s.dialError())
			}
		})
	}
}

func TestTLSClientConfigApplies(t *testing.T) {
	mutual := func() siteConfig {
		config := serverTLS()
		config.ClientAuth = tls.RequireAndVerifyClientCert
		config.ClientCAs = CA.Roots
		return siteConfig{tls: config}
	}
	t.Run("client certificate", func(t *testing.T) {
		s := newSite(t, mutual())
		s.Transport.TLSClientConfig.Certificates = []tls.Certificate{CA.Issue("client")}
		s.upgrade()
	})
	t.Run("no client certificate", func(t *testing.T) {
		s := newSite(t, mutual())
		s.discover()
		if proto, _ := s.fetch(http.MethodPost, "/", nil); proto != overTCP || s.dialError() == nil {
			t.Errorf("got %s, and the dial error %v", proto, s.dialError())
		}
	})
	t.Run("VerifyConnection", func(t *testing.T) {
		s := newSite(t, siteConfig{})
		errPinned := errors.New("not pinned")
		s.Transport.TLSClientConfig.VerifyConnection = func(state tls.ConnectionState) error {
			return map[string]error{"h3": errPinned}[state.NegotiatedProtocol]
		}
		s.discover()
		s.wantProto(overTCP)
		if !errors.Is(s.dialError(), errPinned) {
			t.Errorf("got the dial error %v", s.dialError())
		}
	})
}

func TestGuardSeesUDP(t *testing.T) {
	type key struct{}
	for _, hook := range []string{"Control", "ControlContext"} {
		t.Run(hook, func(t *testing.T) {
			s := newSite(t, siteConfig{})
			guard := func(network, address string, _ syscall.RawConn) error {
				if network == "udp4" && address == fmt.Sprint("127.0.0.1:", s.relay.Port()) {
					return errors.ErrUnsupported
				}
				return nil
			}
			s.Transport.Dialer = &net.Dialer{Control: guard, LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
			if hook == "ControlContext" {
				s.Transport.Dialer = &net.Dialer{ControlContext: func(ctx context.Context, network, address string, c syscall.RawConn) error {
					if ctx.Value(key{}) == nil {
						t.Errorf("the %s dial lacks the request's values", network)
					}
					return guard(network, address, c)
				}}
			}
			ctx := httptrace.WithClientTrace(context.WithValue(t.Context(), key{}, true), &httptrace.ClientTrace{
				ConnectStart: func(network, _ string) {
					if network != "tcp" {
						t.Error("the request's trace saw the background dial")
					}
				},
			})
			ReadBody(t, Send(t, s.Client, NewRequest(t, http.MethodGet, s.URL, nil).WithContext(ctx)))
			s.discover()
			if !errors.Is(s.dialError(), errors.ErrUnsupported) || s.relay.FromClients.Load() != 0 {
				t.Errorf("got the dial error %v, and %d packets", s.dialError(), s.relay.FromClients.Load())
			}
		})
	}
}

// serveBoth serves TCP and QUIC on one port of each IP, and answers with the IP.
func serveBoth(t *testing.T, altSvc bool, ips ...string) (port string) {
	port = "0"
	for _, ip := range ips {
		tcp := Listen(t, ip+":"+port)
		_, port, _ = net.SplitHostPort(tcp.Addr().String())
		advertised := fmt.Sprintf(`h3=":%s"`, port)
		var handler http.HandlerFunc = func(w http.ResponseWriter, r *http.Request) {
			if altSvc {
				w.Header().Set("Alt-Svc", advertised)
			}
			fmt.Fprint(w, ip, " ", r.Proto)
		}
		StartServer(t, H2, handler, OnListener(tcp))
		serveQUIC(t, listenUDP(t, tcp.Addr().String()), &quichttp.Server{Handler: handler, TLSConfig: serverTLS()})
	}
	return port
}

func TestKnownServerNeedsNoAltSvc(t *testing.T) {
	port := serveBoth(t, false, "127.0.0.1")
	tr := NewTransport(t, H2)
	tr.Resolver = ResolverOf("127.0.0.1")
	http3.Enable(tr, http3.Options{Known: []string{"Example.Test:" + port}})
	Eventually(t, "HTTP/3", func() bool {
		return strings.HasSuffix(Get(t, &http.Client{Transport: tr}, "https://example.test:"+port), overQUIC)
	})
}

func TestBalanceSpreadsOverQUIC(t *testing.T) {
	ips := []string{"127.0.0.1", "127.0.0.2", "127.0.0.3"}
	port := serveBoth(t, true, ips...)
	tr := NewTransport(t, H2)
	tr.Balance = true
	tr.Resolver = ResolverOf(ips...)
	http3.Enable(tr, http3.Options{})
	get := func() string { return Get(t, &http.Client{Transport: tr}, "https://example.test:"+port) }
	Eventually(t, "a connection to each IP", func() bool {
		get()
		return tr.Stats().Total.Other[overQUIC].Idle == len(ips)
	})
	answers := map[string]int{}
	for range 30 {
		answers[get()]++
	}
	for _, ip := range ips {
		if answers[ip+" "+overQUIC] != 10 {
			t.Errorf("got %v", answers)
		}
	}
}

func TestEnableRefusesMistakes(t *testing.T) {
	used := sluice.New()
	used.Close()
	twice := sluice.New()
	http3.Enable(twice, http3.Options{})
	check := func(want string, tr *sluice.Transport, o http3.Options) {
		defer func() {
			if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
				t.Errorf("%+v: got the panic %q, want %q", o, got, want)
			}
		}()
		http3.Enable(tr, o)
	}
	check("not nil", nil, http3.Options{})
	check("before the Transport is first used", used, http3.Options{})
	check("called once", twice, http3.Options{})
	check("Options.Backoff", sluice.New(), http3.Options{Backoff: -time.Second})
	for _, bad := range []string{"", ":443", "https://a.test", "a.test/x", "a.test:0", "a.test:70000", "a.test:x", "*.test", "u@a.test", "a b"} {
		check("Options.Known[2]", sluice.New(), http3.Options{Known: []string{"a.test", "[::1]:8443", bad}})
	}
}
