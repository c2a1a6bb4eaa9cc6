package dialing_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestRoutesStartStaggeredAcrossFamilies(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1 // one dial, however slow
		n.DNS.Set(SimHost("a"), IPA, IPB, IPC, "::1")
		order := []string{IPA, "::1", IPB, IPC}
		for _, ip := range order[:3] {
			n.SetFault(ip, SimSilent)
		}
		c := n.Start("a")
		for started := 1; started < len(order); started++ {
			n.Sleep(249 * time.Millisecond)
			MustEqual(t, "dialled", n.Dialled(), order[:started])
			n.Sleep(time.Millisecond)
			MustEqual(t, "dialled", n.Dialled(), order[:started+1])
		}
		MustEqual(t, "IP", n.IPOf(c.Finish()), IPC)
		MustEqual(t, "dials in progress", n.PendingDials(), 0)
	})
}

func TestRouteThatAnswersInTimeIsAlone(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.DialsTake(200 * time.Millisecond)
		n.Get("a")
		n.Sleep(time.Second)
		MustEqual(t, "dialled", n.Dialled(), []string{IPA})
	})
}

func TestRouteThatLosesTheRaceHasNotFailed(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.DialsTake(300 * time.Millisecond)
		MustEqual(t, "dialled", n.GetAfresh("a"), []string{IPA, IPB})
		n.Sleep(time.Second)
		n.WantOpen(1)

		n.DialsTake(0)
		n.DNS.Set(SimHost("a"), IPB, IPA)
		MustEqual(t, "dialled", n.GetAfresh("a"), []string{IPB})
		MustEqual(t, "dial failures", n.Transport.Stats().Total.DialFailures, 0)
	})
}

func TestRouteFailureMovesOnAtOnce(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB, IPC)
		n.SetFault(IPA, SimRefuses)
		n.SetFault(IPB, SimRefuses)
		c := n.Start("a")
		MustEqual(t, "dialled", n.Dialled(), []string{IPA, IPB, IPC})
		c.Finish()
	})
}

func TestRouteThatIsDeadCostsOnlyTheFirstDial(t *testing.T) {
	for fault, modes := range map[SimFault][]Mode{
		SimRefuses: nil,
		SimSilent:  nil,
		SimHangsUp: nil,
		SimMute:    {HTTPS1, H2}, // without a handshake, nothing times out
	} {
		t.Run(string(fault), func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.Transport.TLSHandshakeTimeout = 100 * time.Millisecond
				n.DNS.Set(SimHost("a"), IPA, IPB)
				n.SetFault(IPA, fault)
				MustEqual(t, "dialled at first", n.GetAfresh("a"), []string{IPA, IPB})
				n.Sleep(119 * time.Second)
				MustEqual(t, "dialled while it is remembered", n.GetAfresh("a"), []string{IPB})
				n.SetFault(IPA, SimHealthy)
				n.Sleep(2 * time.Second)
				MustEqual(t, "dialled once it is forgotten", n.GetAfresh("a"), []string{IPA})
			}, modes...)
		})
	}
}

func TestRouteThatFailedIsStillTriedLast(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.SetFault(IPA, SimRefuses)
		n.Get("a")
		n.SetFault(IPA, SimHealthy)
		n.SetFault(IPB, SimRefuses)
		MustEqual(t, "dialled", n.GetAfresh("a"), []string{IPB, IPA})
		MustEqual(t, "dialled next", n.GetAfresh("a"), []string{IPA})
	})
}

func TestRouteIsNotBlamedForACancel(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.Start("a").Abandon()
		MustEqual(t, "dialled", n.GetAfresh("a"), []string{IPA})
	})
}

func TestRoutesAllFail(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.SetFault(IPA, SimRefuses)
		n.SetFault(IPB, SimRefuses)
		c := n.Start("a")
		c.Fails(syscall.ECONNREFUSED)
		if _, bare := c.Err.(*net.OpError); !bare || !sluice.Unsent(c.Err) {
			t.Errorf("got %#v, want an unsent *net.OpError", c.Err)
		}
		MustEqual(t, "dialled", n.Dialled(), []string{IPA, IPB})
		total := n.Transport.Stats().Total
		MustEqual(t, "dials and failures", []uint64{total.Dials, total.DialFailures}, []uint64{1, 1})
	})
}

func TestRoutesAreNotTriedAfterBadCertificate(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set("uncovered.test", IPA, IPB)
		err := n.Launch(NewRequest(t, http.MethodGet, "https://uncovered.test", nil)).Result()
		if _, bare := err.(*tls.CertificateVerificationError); !bare {
			t.Errorf("got %#v, want a *tls.CertificateVerificationError", err)
		}
		MustEqual(t, "dialled", n.Dialled(), []string{IPA})
		n.WantOpen()
	}, HTTPS1, H2)
}

func TestRouteLookupFails(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("empty"))
		wantDNSError := func(name string) {
			t.Helper()
			err := n.Start(name).Result()
			if dns, ok := errors.AsType[*net.DNSError](err); !ok || dns.Name != SimHost(name) || !sluice.Unsent(err) {
				t.Errorf("got %#v, want an unsent *net.DNSError for %s", err, SimHost(name))
			}
		}
		wantDNSError("empty")
		n.DNS.FailWith(&net.DNSError{Err: "no such host", Name: SimHost("a"), IsNotFound: true})
		wantDNSError("a")
		n.WantDials(0)
		n.DNS.FailWith(nil)
		n.Get("a")
	}, H1, H2)
}

func TestRouteToIPLiteralNeedsNoLookup(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		for _, host := range []string{IPB, "[::1]"} {
			n.Launch(NewRequest(t, http.MethodGet, n.Mode.Scheme()+"://"+host, nil)).Finish()
		}
		MustEqual(t, "dialled", n.Dialled(), []string{IPB, "::1"})
		MustEqual(t, "look-ups", n.DNS.Lookups(), 0)
	}, H1, H2)
}

// net.Resolver gives IPv4 addresses in their IPv6 form.
func TestRouteUnmapsIPv4(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), "::ffff:"+IPB)
		MustEqual(t, "dialled", n.GetAfresh("a"), []string{IPB})
	}, H1)
}

func TestRoutesOnSocketsSurviveDeadIPs(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		url, dns, servers := LoopbackBackends(t, m, IPA, IPB, IPC)
		servers[IPB].Close()
		var deadDials atomic.Int32
		tr := NewTransport(t, m)
		tr.Resolver, tr.DisableKeepAlives = dns, true
		tr.Dialer = &net.Dialer{ControlContext: func(ctx context.Context, _, addr string, _ syscall.RawConn) error {
			if !strings.HasPrefix(addr, IPC) {
				deadDials.Add(1)
			}
			if strings.HasPrefix(addr, IPA) {
				<-ctx.Done()
			}
			return ctx.Err()
		}}
		client := &http.Client{Transport: tr, Timeout: Watchdog}
		const requests = 20
		for range requests {
			MustEqual(t, "backend", Get(t, client, url), IPC)
		}
		// It is 2, unless the machine stalls for longer than the stagger.
		if dead := deadDials.Load(); dead < 2 || dead >= requests/2 {
			t.Errorf("%d requests made %d dials to the two dead IPs", requests, dead)
		}
	})
}

func TestRouteTimeoutCoversLookupAndAllRoutes(t *testing.T) {
	dns := new(SimDNS)
	dns.Set(SimHost("a"), IPA, IPB, IPC)
	for name, resolver := range map[string]sluice.Resolver{"look-up": StuckResolver{Asked: make(chan struct{}, 1)}, "routes": dns} {
		t.Run(name, func(t *testing.T) {
			tr := NewTransport(t, H1)
			tr.Resolver = resolver
			tr.Dialer = &net.Dialer{Timeout: 20 * time.Millisecond, ControlContext: func(ctx context.Context, _, _ string, _ syscall.RawConn) error {
				<-ctx.Done()
				return ctx.Err()
			}}
			failed := make(chan error, 1)
			req := NewRequest(t, http.MethodGet, "http://"+SimHost("a"), nil)
			go func() {
				_, err := tr.RoundTrip(req)
				failed <- err
			}()
			WantTimeoutError(t, Await(t, failed))
		})
	}
}
