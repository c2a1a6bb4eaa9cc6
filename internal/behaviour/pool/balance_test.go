package pool_test

import (
	"errors"
	"net/http"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestBalanceIsOffByDefault(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.WantInFlight(n.StartMany("a", 4), map[string]int{IPA: 4})
	})
}

func TestBalanceTakesTurnsOnATie(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB, IPC)
		for range 5 {
			MustEqual(t, "one round", n.Spread(3), map[string]int{IPA: 1, IPB: 1, IPC: 1})
		}
		n.WantDials(3)
	})
}

func TestBalancePrefersFewestInFlight(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB, IPC)
		calls := n.StartMany("a", 9)
		n.WantInFlight(calls, map[string]int{IPA: 3, IPB: 3, IPC: 3})
		n.FinishAll(n.ByIP(calls)[IPB])
		MustEqual(t, "served", n.Spread(6), map[string]int{IPB: 6})
		n.WantInFlight(n.StartMany("a", 6), map[string]int{IPA: 1, IPB: 4, IPC: 1})
	})
}

func TestBalanceSpreadsColdBurst(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.Balance = true
		n.DNS.Set(SimHost("a"), IPA, IPB, IPC)
		n.DialsTake(10 * time.Millisecond)
		calls := n.StartMany("a", 12)
		n.Sleep(100 * time.Millisecond)
		n.WantInFlight(calls, map[string]int{IPA: 4, IPB: 4, IPC: 4})
		if n.Mode.IsHTTP2() {
			n.WantDials(3)
		}
	})
}

func TestBalanceAddsNewIPs(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA)
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.Trickle(6 * time.Second)
		MustEqual(t, "served", n.Spread(8), map[string]int{IPA: 4, IPB: 4})
	})
}

func TestBalanceDrainsRemovedIPs(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB, IPC)
		running := n.ByIP(n.StartMany("a", 3))
		n.FinishAll(running[IPA])
		n.FinishAll(running[IPB])

		n.DNS.Set(SimHost("a"), IPA)
		n.Trickle(6 * time.Second)
		MustEqual(t, "served", n.Spread(4), map[string]int{IPA: 4})
		MustEqual(t, "open to the idle IP", n.OpenTo(IPB), nil)
		MustEqual(t, "open to the busy IP", n.OpenTo(IPC), SimConnsOf(running[IPC]...))
		n.FinishAll(running[IPC])
		MustEqual(t, "open to the drained IP", n.OpenTo(IPC), nil)
		n.WantCloses(SimCloses{sluice.CloseRebalanced: 2})
	})
}

func TestBalanceFollowsWholesaleChange(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB)
		n.DNS.Set(SimHost("a"), IPC, IPD)
		n.Trickle(6 * time.Second)
		MustEqual(t, "served", n.Spread(4), map[string]int{IPC: 2, IPD: 2})
	})
}

func TestBalanceIgnoresOrderAndRepeats(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB)
		n.DNS.Set(SimHost("a"), IPB, IPA, IPB, "::ffff:"+IPB)
		n.Trickle(6 * time.Second)
		MustEqual(t, "served", n.Spread(8), map[string]int{IPA: 4, IPB: 4})
		n.WantDials(2)
	})
}

func TestBalanceKeepsLastAnswer(t *testing.T) {
	for name, spoil := range map[string]func(*SimDNS){
		"error":        func(d *SimDNS) { d.FailWith(errors.New("name server down")) },
		"empty answer": func(d *SimDNS) { d.Set(SimHost("a")) },
	} {
		t.Run(name, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.BalanceOver(IPA, IPB)
				spoil(&n.DNS)
				n.Trickle(12 * time.Second)
				n.WantInFlight(n.StartMany("a", 6), map[string]int{IPA: 3, IPB: 3})
			})
		})
	}
}

func TestBalanceLooksUpOnlyWhileInUse(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB)
		n.Trickle(22 * time.Second)
		MustEqual(t, "look-ups after 22 s of requests", n.DNS.Lookups(), 5)
		n.Sleep(6 * time.Second)
		quiet := n.DNS.Lookups()
		n.Sleep(time.Minute)
		MustEqual(t, "look-ups after a quiet minute", n.DNS.Lookups(), quiet)
	})
}

func TestBalanceAvoidsDeadIPUntilItRecovers(t *testing.T) {
	for fault, modes := range map[SimFault][]Mode{
		SimRefuses: nil,
		SimSilent:  nil,
		SimHangsUp: {HTTPS1, H2}, // without a handshake, the dial succeeds
	} {
		t.Run(string(fault), func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.SetFault(IPB, fault)
				n.BalanceOver(IPA, IPB, IPC)
				dials := len(n.Dialled())
				MustEqual(t, "served", n.Spread(20), map[string]int{IPA: 10, IPC: 10})
				n.WantDials(dials)

				n.Trickle(12 * time.Second)
				if probes := len(n.Dialled()) - dials; probes > 3 {
					t.Errorf("%d dials in 12 s, want one at each look-up", probes)
				}
				n.SetFault(IPB, SimHealthy)
				n.Trickle(40 * time.Second) // a silent probe must time out first
				MustEqual(t, "served", n.Spread(9), map[string]int{IPA: 3, IPB: 3, IPC: 3})
			}, modes...)
		})
	}
}

func TestBalanceRecoversWhenEveryIPWasDead(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB)
		for _, number := range n.Open() {
			n.SetFault(n.IPOf(number), SimRefuses)
			n.HangUp(number)
		}
		for range 3 {
			n.Start("a").Fails(syscall.ECONNREFUSED)
		}
		n.SetFault(IPB, SimHealthy)
		MustEqual(t, "served", n.Spread(2), map[string]int{IPB: 2})
	})
}

func TestBalanceRetriesGETOfLostBackend(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA, IPB, IPC)
		calls := n.StartMany("a", 12)
		n.SetFault(IPB, SimRefuses)
		for _, number := range n.OpenTo(IPB) {
			n.HangUp(number)
		}
		n.Sleep(time.Second)
		n.WantInFlight(calls, map[string]int{IPA: 6, IPC: 6})
		n.FinishAll(calls)
	})
}

func TestBalanceKeepsToTheHostLimit(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 2
		n.BalanceOver(IPA, IPB, IPC)
		calls := n.StartMany("a", 6)
		for i, c := range calls {
			n.WantServed(calls[:min(i+2, len(calls))])
			MustEqual(t, "open connections", len(n.Open()), 2)
			c.Finish()
		}
	})
}

func TestBalanceSpreadsWithFewerConnsThanIPs(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 2
		n.BalanceOver(IPA, IPB, IPC)
		MustEqual(t, "served", n.Spread(10), map[string]int{n.IPOf(1): 5, n.IPOf(2): 5})
	})
}

func TestBalanceGivesNewIPAPlaceAtTheLimit(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 4
		n.BalanceOver(IPA)
		n.FinishAll(n.StartMany("a", 4))
		n.DNS.Set(SimHost("a"), IPA, IPB)
		n.Trickle(6 * time.Second)
		MustEqual(t, "served", n.Spread(8), map[string]int{IPA: 4, IPB: 4})
	})
}

// Three backends on real sockets share the load, and one of them stops.
func TestBalanceUnderLoad(t *testing.T) {
	const callers, rounds = 8, 75
	EachMode(t, func(t *testing.T, m Mode) {
		url, dns, servers := LoopbackBackends(t, m, IPA, IPB, IPC)
		tr := NewTransport(t, m)
		tr.Balance, tr.Resolver = true, dns
		client := &http.Client{Transport: tr, Timeout: Watchdog}

		// Requests go in rounds: a backend that the scheduler stalls would rightly lose its share.
		load := func(midway func()) map[string]int {
			served := map[string]int{}
			for round := range rounds {
				var group sync.WaitGroup
				ips := make([]string, callers)
				for i := range ips {
					if round == rounds/2 && i == callers/2 {
						group.Go(midway)
					}
					group.Go(func() {
						var err error
						ips[i], err = Fetch(client, Must(http.NewRequest(http.MethodGet, url, nil)))
						if err != nil {
							t.Error(err)
						}
					})
				}
				group.Wait()
				for _, ip := range ips {
					served[ip]++
				}
			}
			return served
		}

		if err := tr.Preconnect(t.Context(), url, 3*callers); err != nil {
			t.Fatal(err)
		}
		served := load(func() {})
		for ip := range servers {
			if even := callers * rounds / len(servers); served[ip] < even*8/10 || served[ip] > even*12/10 {
				t.Errorf("%s is not within 20%% of an even share: %v", ip, served)
			}
		}
		load(func() { servers[IPB].Config.Close() })
		MustEqual(t, "served by the stopped backend", load(func() {})[IPB], 0)
	})
}
