package sluice_test

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice"
)

// balanceOver turns Balance on for a host "a" with these IPs, and warms it up.
func (n *simNet) balanceOver(ips ...string) {
	n.t.Helper()
	n.tr.Balance = true
	n.dns.set(simHost("a"), ips...)
	n.spread(len(ips))
}

// spread makes count calls to host "a", one at a time, and counts them by IP.
func (n *simNet) spread(count int) map[string]int {
	n.t.Helper()
	served := map[string]int{}
	for range count {
		served[n.ipOf(n.get("a"))]++
	}
	return served
}

// trickle keeps requests flowing to host "a" for d.
func (n *simNet) trickle(d time.Duration) {
	n.t.Helper()
	const gap = 500 * time.Millisecond
	for range d / gap {
		n.sleep(gap)
		n.get("a")
	}
}

// byIP groups calls that have reached the server.
func (n *simNet) byIP(calls []*simCall) map[string][]*simCall {
	n.t.Helper()
	n.wantServed(calls)
	groups := map[string][]*simCall{}
	for _, c := range calls {
		groups[n.ipOf(c.on())] = append(groups[n.ipOf(c.on())], c)
	}
	return groups
}

func (n *simNet) wantInFlight(calls []*simCall, want map[string]int) {
	n.t.Helper()
	got := map[string]int{}
	for ip, group := range n.byIP(calls) {
		got[ip] = len(group)
	}
	mustEqual(n.t, "requests in flight", got, want)
}

func (n *simNet) openTo(ip string) []int {
	return slices.DeleteFunc(n.open(), func(number int) bool { return n.ipOf(number) != ip })
}

func TestBalanceIsOffByDefault(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dns.set(simHost("a"), ipA, ipB)
		n.wantInFlight(n.startMany("a", 4), map[string]int{ipA: 4})
	})
}

func TestBalanceTakesTurnsOnATie(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB, ipC)
		for range 5 {
			mustEqual(t, "one round", n.spread(3), map[string]int{ipA: 1, ipB: 1, ipC: 1})
		}
		n.wantDials(3)
	})
}

func TestBalancePrefersFewestInFlight(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB, ipC)
		calls := n.startMany("a", 9)
		n.wantInFlight(calls, map[string]int{ipA: 3, ipB: 3, ipC: 3})
		n.finishAll(n.byIP(calls)[ipB])
		mustEqual(t, "served", n.spread(6), map[string]int{ipB: 6})
		n.wantInFlight(n.startMany("a", 6), map[string]int{ipA: 1, ipB: 4, ipC: 1})
	})
}

func TestBalanceSpreadsColdBurst(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.Balance = true
		n.dns.set(simHost("a"), ipA, ipB, ipC)
		n.dialsTake(10 * time.Millisecond)
		calls := n.startMany("a", 12)
		n.sleep(100 * time.Millisecond)
		n.wantInFlight(calls, map[string]int{ipA: 4, ipB: 4, ipC: 4})
		if n.m.isHTTP2() {
			n.wantDials(3)
		}
	})
}

func TestBalanceAddsNewIPs(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA)
		n.dns.set(simHost("a"), ipA, ipB)
		n.trickle(6 * time.Second)
		mustEqual(t, "served", n.spread(8), map[string]int{ipA: 4, ipB: 4})
	})
}

func TestBalanceDrainsRemovedIPs(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB, ipC)
		running := n.byIP(n.startMany("a", 3))
		n.finishAll(running[ipA])
		n.finishAll(running[ipB])

		n.dns.set(simHost("a"), ipA)
		n.trickle(6 * time.Second)
		mustEqual(t, "served", n.spread(4), map[string]int{ipA: 4})
		mustEqual(t, "open to the idle IP", n.openTo(ipB), nil)
		mustEqual(t, "open to the busy IP", n.openTo(ipC), simConnsOf(running[ipC]...))
		n.finishAll(running[ipC])
		mustEqual(t, "open to the drained IP", n.openTo(ipC), nil)
		n.wantCloses(simCloses{sluice.CloseRebalanced: 2})
	})
}

func TestBalanceFollowsWholesaleChange(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB)
		n.dns.set(simHost("a"), ipC, ipD)
		n.trickle(6 * time.Second)
		mustEqual(t, "served", n.spread(4), map[string]int{ipC: 2, ipD: 2})
	})
}

func TestBalanceIgnoresOrderAndRepeats(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB)
		n.dns.set(simHost("a"), ipB, ipA, ipB, "::ffff:"+ipB)
		n.trickle(6 * time.Second)
		mustEqual(t, "served", n.spread(8), map[string]int{ipA: 4, ipB: 4})
		n.wantDials(2)
	})
}

func TestBalanceKeepsLastAnswer(t *testing.T) {
	for name, spoil := range map[string]func(*simDNS){
		"error":        func(d *simDNS) { d.failWith(errors.New("name server down")) },
		"empty answer": func(d *simDNS) { d.set(simHost("a")) },
	} {
		t.Run(name, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				n.balanceOver(ipA, ipB)
				spoil(&n.dns)
				n.trickle(12 * time.Second)
				n.wantInFlight(n.startMany("a", 6), map[string]int{ipA: 3, ipB: 3})
			})
		})
	}
}

func TestBalanceLooksUpOnlyWhileInUse(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB)
		n.trickle(22 * time.Second)
		mustEqual(t, "look-ups after 22 s of requests", n.dns.lookups(), 5)
		n.sleep(6 * time.Second)
		quiet := n.dns.lookups()
		n.sleep(time.Minute)
		mustEqual(t, "look-ups after a quiet minute", n.dns.lookups(), quiet)
	})
}

func TestBalanceAvoidsDeadIPUntilItRecovers(t *testing.T) {
	for fault, modes := range map[simFault][]mode{
		simRefuses: nil,
		simSilent:  nil,
		simHangsUp: {https1, h2}, // without a handshake, the dial succeeds
	} {
		t.Run(string(fault), func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				n.setFault(ipB, fault)
				n.balanceOver(ipA, ipB, ipC)
				dials := len(n.dialled())
				mustEqual(t, "served", n.spread(20), map[string]int{ipA: 10, ipC: 10})
				n.wantDials(dials)

				n.trickle(12 * time.Second)
				if probes := len(n.dialled()) - dials; probes > 3 {
					t.Errorf("%d dials in 12 s, want one at each look-up", probes)
				}
				n.setFault(ipB, simHealthy)
				n.trickle(40 * time.Second) // a silent probe must time out first
				mustEqual(t, "served", n.spread(9), map[string]int{ipA: 3, ipB: 3, ipC: 3})
			}, modes...)
		})
	}
}

func TestBalanceRecoversWhenEveryIPWasDead(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB)
		for _, number := range n.open() {
			n.setFault(n.ipOf(number), simRefuses)
			n.hangUp(number)
		}
		for range 3 {
			n.start("a").fails(syscall.ECONNREFUSED)
		}
		n.setFault(ipB, simHealthy)
		mustEqual(t, "served", n.spread(2), map[string]int{ipB: 2})
	})
}

func TestBalanceRetriesGETOfLostBackend(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.balanceOver(ipA, ipB, ipC)
		calls := n.startMany("a", 12)
		n.setFault(ipB, simRefuses)
		for _, number := range n.openTo(ipB) {
			n.hangUp(number)
		}
		n.sleep(time.Second)
		n.wantInFlight(calls, map[string]int{ipA: 6, ipC: 6})
		n.finishAll(calls)
	})
}

func TestBalanceKeepsToTheHostLimit(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 2
		n.balanceOver(ipA, ipB, ipC)
		calls := n.startMany("a", 6)
		for i, c := range calls {
			n.wantServed(calls[:min(i+2, len(calls))])
			mustEqual(t, "open connections", len(n.open()), 2)
			c.finish()
		}
	})
}

func TestBalanceSpreadsWithFewerConnsThanIPs(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 2
		n.balanceOver(ipA, ipB, ipC)
		mustEqual(t, "served", n.spread(10), map[string]int{n.ipOf(1): 5, n.ipOf(2): 5})
	})
}

func TestBalanceGivesNewIPAPlaceAtTheLimit(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 4
		n.balanceOver(ipA)
		n.finishAll(n.startMany("a", 4))
		n.dns.set(simHost("a"), ipA, ipB)
		n.trickle(6 * time.Second)
		mustEqual(t, "served", n.spread(8), map[string]int{ipA: 4, ipB: 4})
	})
}

// Three backends on real sockets share the load, and one of them stops.
func TestBalanceUnderLoad(t *testing.T) {
	const callers, rounds = 8, 75
	eachMode(t, func(t *testing.T, m mode) {
		url, dns, servers := loopbackBackends(t, m, ipA, ipB, ipC)
		tr := newTransport(t, m)
		tr.Balance, tr.Resolver = true, dns
		client := &http.Client{Transport: tr, Timeout: watchdog}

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
						if ips[i], err = fetch(client, must(http.NewRequest(http.MethodGet, url, nil))); err != nil {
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
		load(func() { servers[ipB].Config.Close() })
		mustEqual(t, "served by the stopped backend", load(func() {})[ipB], 0)
	})
}
