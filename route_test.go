package sluice_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice"
)

// getAfresh makes a call on a new connection and returns the IPs dialled for it.
func (n *simNet) getAfresh(name string) []string {
	n.t.Helper()
	n.tr.CloseIdleConnections()
	before := len(n.dialled())
	n.get(name)
	return n.dialled()[before:]
}

func TestRoutesStartStaggeredAcrossFamilies(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1 // one dial, however slow
		n.dns.set(simHost("a"), ipA, ipB, ipC, "::1")
		order := []string{ipA, "::1", ipB, ipC}
		for _, ip := range order[:3] {
			n.setFault(ip, simSilent)
		}
		c := n.start("a")
		for started := 1; started < len(order); started++ {
			n.sleep(249 * time.Millisecond)
			mustEqual(t, "dialled", n.dialled(), order[:started])
			n.sleep(time.Millisecond)
			mustEqual(t, "dialled", n.dialled(), order[:started+1])
		}
		mustEqual(t, "IP", n.ipOf(c.finish()), ipC)
		mustEqual(t, "dials in progress", n.pendingDials(), 0)
	})
}

func TestRouteThatAnswersInTimeIsAlone(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB)
		n.dialsTake(200 * time.Millisecond)
		n.get("a")
		n.sleep(time.Second)
		mustEqual(t, "dialled", n.dialled(), []string{ipA})
	})
}

func TestRouteThatLosesTheRaceHasNotFailed(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB)
		n.dialsTake(300 * time.Millisecond)
		mustEqual(t, "dialled", n.getAfresh("a"), []string{ipA, ipB})
		n.sleep(time.Second)
		n.wantOpen(1)

		n.dialsTake(0)
		n.dns.set(simHost("a"), ipB, ipA)
		mustEqual(t, "dialled", n.getAfresh("a"), []string{ipB})
		mustEqual(t, "dial failures", n.tr.Stats().Total.DialFailures, 0)
	})
}

func TestRouteFailureMovesOnAtOnce(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB, ipC)
		n.setFault(ipA, simRefuses)
		n.setFault(ipB, simRefuses)
		c := n.start("a")
		mustEqual(t, "dialled", n.dialled(), []string{ipA, ipB, ipC})
		c.finish()
	})
}

func TestRouteThatIsDeadCostsOnlyTheFirstDial(t *testing.T) {
	for fault, modes := range map[simFault][]mode{
		simRefuses: nil,
		simSilent:  nil,
		simHangsUp: nil,
		simMute:    {https1, h2}, // without a handshake, nothing times out
	} {
		t.Run(string(fault), func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				n.tr.TLSHandshakeTimeout = 100 * time.Millisecond
				n.dns.set(simHost("a"), ipA, ipB)
				n.setFault(ipA, fault)
				mustEqual(t, "dialled at first", n.getAfresh("a"), []string{ipA, ipB})
				n.sleep(119 * time.Second)
				mustEqual(t, "dialled while it is remembered", n.getAfresh("a"), []string{ipB})
				n.setFault(ipA, simHealthy)
				n.sleep(2 * time.Second)
				mustEqual(t, "dialled once it is forgotten", n.getAfresh("a"), []string{ipA})
			}, modes...)
		})
	}
}

func TestRouteThatFailedIsStillTriedLast(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB)
		n.setFault(ipA, simRefuses)
		n.get("a")
		n.setFault(ipA, simHealthy)
		n.setFault(ipB, simRefuses)
		mustEqual(t, "dialled", n.getAfresh("a"), []string{ipB, ipA})
		mustEqual(t, "dialled next", n.getAfresh("a"), []string{ipA})
	})
}

func TestRouteIsNotBlamedForACancel(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB)
		n.start("a").abandon()
		mustEqual(t, "dialled", n.getAfresh("a"), []string{ipA})
	})
}

func TestRoutesAllFail(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB)
		n.setFault(ipA, simRefuses)
		n.setFault(ipB, simRefuses)
		c := n.start("a")
		c.fails(syscall.ECONNREFUSED)
		if _, bare := c.err.(*net.OpError); !bare || !sluice.Unsent(c.err) {
			t.Errorf("got %#v, want an unsent *net.OpError", c.err)
		}
		mustEqual(t, "dialled", n.dialled(), []string{ipA, ipB})
		total := n.tr.Stats().Total
		mustEqual(t, "dials and failures", []uint64{total.Dials, total.DialFailures}, []uint64{1, 1})
	})
}

func TestRoutesAreNotTriedAfterBadCertificate(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set("uncovered.test", ipA, ipB)
		err := n.launch(newRequest(t, http.MethodGet, "https://uncovered.test", nil)).result()
		if _, bare := err.(*tls.CertificateVerificationError); !bare {
			t.Errorf("got %#v, want a *tls.CertificateVerificationError", err)
		}
		mustEqual(t, "dialled", n.dialled(), []string{ipA})
		n.wantOpen()
	}, https1, h2)
}

func TestRouteLookupFails(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("empty"))
		wantDNSError := func(name string) {
			t.Helper()
			err := n.start(name).result()
			if dns, ok := errors.AsType[*net.DNSError](err); !ok || dns.Name != simHost(name) || !sluice.Unsent(err) {
				t.Errorf("got %#v, want an unsent *net.DNSError for %s", err, simHost(name))
			}
		}
		wantDNSError("empty")
		n.dns.failWith(&net.DNSError{Err: "no such host", Name: simHost("a"), IsNotFound: true})
		wantDNSError("a")
		n.wantDials(0)
		n.dns.failWith(nil)
		n.get("a")
	}, h1, h2)
}

func TestRouteToIPLiteralNeedsNoLookup(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		for _, host := range []string{ipB, "[::1]"} {
			n.launch(newRequest(t, http.MethodGet, n.m.scheme()+"://"+host, nil)).finish()
		}
		mustEqual(t, "dialled", n.dialled(), []string{ipB, "::1"})
		mustEqual(t, "look-ups", n.dns.lookups(), 0)
	}, h1, h2)
}

// net.Resolver gives IPv4 addresses in their IPv6 form.
func TestRouteUnmapsIPv4(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), "::ffff:"+ipB)
		mustEqual(t, "dialled", n.getAfresh("a"), []string{ipB})
	}, h1)
}

// loopbackBackends starts a server on each of ips, all on one port. Each
// answers with its IP. It returns the URL of a host that resolves to them all.
func loopbackBackends(t *testing.T, m mode, ips ...string) (url string, dns *simDNS, servers map[string]*httptest.Server) {
	t.Helper()
	listeners := listenOnOnePort(t, ips)
	servers = map[string]*httptest.Server{}
	for i, ip := range ips {
		servers[ip] = startServer(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, ip) }, onListener(listeners[i]))
	}
	dns = new(simDNS)
	dns.set(simHost("a"), ips...)
	_, port, _ := net.SplitHostPort(listeners[0].Addr().String())
	return m.scheme() + "://" + simHost("a") + ":" + port, dns, servers
}

func listenOnOnePort(t *testing.T, ips []string) []net.Listener {
	t.Helper()
	listeners := []net.Listener{listen(t, ips[0]+":0")}
	_, port, _ := net.SplitHostPort(listeners[0].Addr().String())
	for _, ip := range ips[1:] {
		l, err := net.Listen("tcp", ip+":"+port)
		switch {
		case errors.Is(err, syscall.EADDRNOTAVAIL):
			t.Skipf("this system has no loopback address %s", ip)
		case errors.Is(err, syscall.EADDRINUSE):
			return listenOnOnePort(t, ips)
		case err != nil:
			t.Fatal(err)
		}
		t.Cleanup(func() { l.Close() })
		listeners = append(listeners, l)
	}
	return listeners
}

func TestRoutesOnSocketsSurviveDeadIPs(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		url, dns, servers := loopbackBackends(t, m, ipA, ipB, ipC)
		servers[ipB].Close()
		var deadDials atomic.Int32
		tr := newTransport(t, m)
		tr.Resolver, tr.DisableKeepAlives = dns, true
		tr.Dialer = &net.Dialer{ControlContext: func(ctx context.Context, _, addr string, _ syscall.RawConn) error {
			if !strings.HasPrefix(addr, ipC) {
				deadDials.Add(1)
			}
			if strings.HasPrefix(addr, ipA) {
				<-ctx.Done()
			}
			return ctx.Err()
		}}
		client := &http.Client{Transport: tr, Timeout: watchdog}
		const requests = 20
		for range requests {
			mustEqual(t, "backend", get(t, client, url), ipC)
		}
		// It is 2, unless the machine stalls for longer than the stagger.
		if dead := deadDials.Load(); dead < 2 || dead >= requests/2 {
			t.Errorf("%d requests made %d dials to the two dead IPs", requests, dead)
		}
	})
}

func TestRouteTimeoutCoversLookupAndAllRoutes(t *testing.T) {
	dns := new(simDNS)
	dns.set(simHost("a"), ipA, ipB, ipC)
	for name, resolver := range map[string]sluice.Resolver{"look-up": stuckResolver{asked: make(chan struct{}, 1)}, "routes": dns} {
		t.Run(name, func(t *testing.T) {
			tr := newTransport(t, h1)
			tr.Resolver = resolver
			tr.Dialer = &net.Dialer{Timeout: 20 * time.Millisecond, ControlContext: func(ctx context.Context, _, _ string, _ syscall.RawConn) error {
				<-ctx.Done()
				return ctx.Err()
			}}
			failed := make(chan error, 1)
			req := newRequest(t, http.MethodGet, "http://"+simHost("a"), nil)
			go func() {
				_, err := tr.RoundTrip(req)
				failed <- err
			}()
			wantTimeoutError(t, await(t, failed))
		})
	}
}

func wantTimeoutError(t *testing.T, err error) {
	t.Helper()
	if timeout, ok := err.(net.Error); !ok || !timeout.Timeout() || !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v (%[1]T), want a timeout that matches context.DeadlineExceeded", err)
	}
}
