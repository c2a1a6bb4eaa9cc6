package sluice_test

import (
	"io"
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice"
)

func TestIdleLimitEvictsLongestIdleOfAllHosts(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxIdleConns = 2
		busy := n.start("busy")
		for _, name := range []string{"a", "b", "a", "c"} {
			n.get(name)
			n.sleep(time.Second)
		}
		n.wantOpen(1, 2, 4)
		busy.finish()
		n.wantOpen(1, 4)
		n.wantCloses(simCloses{sluice.CloseIdleLimit: 2})
	})
}

func TestIdleLimitEvictsLongestIdleOfOneHost(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxIdleConnsPerHost = 2
		other := n.get("other")
		calls := n.startMany("a", 4)
		for _, i := range []int{2, 0, 3, 1} {
			calls[i].finish()
			n.sleep(time.Second)
		}
		n.wantOpen(other, calls[3].on(), calls[1].on())
		n.wantCloses(simCloses{sluice.CloseIdleLimit: 2})
	})
}

func TestIdleLimitByDefaultKeepsABurst(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		for range 2 {
			n.finishAll(n.startMany("a", 150))
		}
		mustEqual(t, "dials", len(n.dialled()), 150)
	}, h1)
}

func TestIdleLimitBelowZeroKeepsNone(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxIdleConnsPerHost = -1
		mustEqual(t, "connections", []int{n.get("a"), n.get("a")}, []int{1, 2})
		n.wantOpen()
	})
}

func TestIdleTimeoutRunsForEachConn(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.IdleConnTimeout = 9 * time.Second
		n.get("a")
		n.get("b")
		busy := n.start("c")
		n.sleep(4 * time.Second)
		n.get("a")

		n.sleep(5*time.Second - time.Millisecond)
		n.wantOpen(1, 2, 3)
		n.sleep(2 * time.Millisecond)
		n.wantOpen(1, 3)
		n.sleep(4 * time.Second)
		n.wantOpen(3)

		// The clean-up has had nothing to watch, and must start again.
		n.sleep(time.Minute)
		busy.finish()
		n.sleep(9*time.Second + time.Millisecond)
		n.wantOpen()
		n.wantCloses(simCloses{sluice.CloseIdleTimeout: 3})
	})
}

func TestIdleTimeoutDefault(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		n.sleep(5*time.Minute - time.Second)
		n.wantOpen(1)
		n.sleep(2 * time.Second)
		n.wantOpen()
	})
}

func TestIdleTimeoutBelowZeroMeansNoLimit(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.IdleConnTimeout = -1
		n.get("a")
		n.sleep(time.Hour)
		mustEqual(t, "connection", n.get("a"), 1)
	})
}

func TestIdleConnClosedByServerIsDropped(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		n.get("b")
		n.hangUp(1)
		n.sleep(2*time.Second + time.Millisecond)
		n.wantOpen(2)
		n.wantCloses(simCloses{sluice.CloseByServer: 1})
	})
}

// Sockets are checked in another way than other connections are.
func TestIdleSocketClosedByServerIsDropped(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		t.Parallel()
		f := newFixture(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") })
		get(t, f.client, f.url)
		f.server.CloseClientConnections()
		eventually(t, "the host to be forgotten", func() bool { return len(f.tr.Stats().Hosts) == 0 })
		// The server's close is a reset if it had frames still to read.
		closes := f.tr.Stats().Total.Closes
		mustEqual(t, "closes", closes[sluice.CloseByServer]+closes[sluice.CloseBroken], 1)
	})
}

func TestIdleConnWithStrayBytesIsDropped(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		io.WriteString(n.conn(1).server, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
		n.sleep(2*time.Second + time.Millisecond)
		n.wantOpen()
		n.wantCloses(simCloses{sluice.CloseByServer: 1})
	}, h1)
}

func TestIdleHostIsForgotten(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		wantHosts := func(want ...string) {
			t.Helper()
			mustEqual(t, "hosts", slices.Sorted(maps.Keys(n.tr.Stats().Hosts)), want)
		}
		n.tr.IdleConnTimeout = time.Minute
		n.dns.set(simHost("dead"), ipB)
		n.setFault(ipB, simRefuses)

		n.get("expires")
		n.get("hangs-up")
		if n.start("dead").result() == nil {
			t.Fatal("a request to a dead host succeeded")
		}
		wantHosts(n.url("expires"), n.url("hangs-up"))
		n.hangUp(2)
		n.sleep(30 * time.Second)
		wantHosts(n.url("expires"))
		n.sleep(31 * time.Second)
		wantHosts()
		mustEqual(t, "dials in the total", n.tr.Stats().Total.Dials, 3)
	})
}

func (n *simNet) sendKeepAlive(value string) {
	n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Keep-Alive", value) }
}

func TestKeepAliveTimeoutIsHonouredEarly(t *testing.T) {
	const idleTimeout = time.Minute
	for header, kept := range map[string]time.Duration{
		"timeout=1":                    750 * time.Millisecond,
		"timeout=2, max=100":           1500 * time.Millisecond,
		"max=100,Timeout=5":            4 * time.Second,
		"timeout=30":                   29 * time.Second,
		"timeout=600":                  idleTimeout,
		"timeout=soon":                 idleTimeout,
		"timeout=-3":                   idleTimeout,
		"timeout=9999999999":           idleTimeout,
		"timeout=99999999999999999999": idleTimeout,
	} {
		t.Run(header, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				n.tr.IdleConnTimeout = idleTimeout
				n.get("older") // expires later, though it fell idle first
				n.sendKeepAlive(header)
				n.get("a")
				n.sleep(kept - time.Millisecond)
				n.wantOpen(1, 2)
				n.sleep(2 * time.Millisecond)
				mustEqual(t, "still open", slices.Contains(n.open(), 2), false)
			}, h1, https1)
		})
	}
}

func TestKeepAliveMaxIsHonouredEarly(t *testing.T) {
	for header, want := range map[string][]int{
		"timeout=5, max=2": {1, 1},
		"timeout=5, max=1": {1, 2},
		"max=0":            {1, 2},
		"max=many":         {1, 1},
	} {
		t.Run(header, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				n.sendKeepAlive(header)
				mustEqual(t, "connections", []int{n.get("a"), n.get("a")}, want)
			}, h1, https1)
		})
	}
}

func TestLifetimeRetiresIdleConnsWithJitter(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		const conns = 40
		n.tr.MaxConnLifetime = 100 * time.Second
		for i := range conns {
			n.get(string(rune('a'+i/10)) + string(rune('0'+i%10)))
		}
		n.sleep(90*time.Second - time.Millisecond)
		mustEqual(t, "open connections", len(n.open()), conns)
		n.sleep(5 * time.Second)
		if open := len(n.open()); open == 0 || open == conns {
			t.Errorf("at 95%% of the lifetime %d of %d connections are open, want some", open, conns)
		}
		n.sleep(5*time.Second + 2*time.Millisecond)
		n.wantOpen()
		n.wantCloses(simCloses{sluice.CloseLifetime: conns})
	}, h1, h2c)
}

func TestLifetimeLetsRequestsFinish(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnLifetime = 10 * time.Second
		slow := n.start("a")
		n.sleep(11 * time.Second)
		mustEqual(t, "a new request's connection", n.get("a"), 2)
		n.wantOpen(1, 2)
		mustEqual(t, "the slow request's connection", slow.finish(), 1)
		n.wantOpen(2)
		n.wantCloses(simCloses{sluice.CloseLifetime: 1})
	})
}

func TestLifetimeRetiresConnThatIsNeverIdle(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnLifetime, n.tr.MaxConnsPerHost = 10*time.Second, 1
		calls := n.startMany("a", 4)
		for _, c := range calls {
			n.sleep(4 * time.Second)
			c.finish()
		}
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 1, 1, 2})
	})
}

func TestLifetimeTooShortToUseStillServes(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") })
		f.tr.MaxConnLifetime, f.client.Timeout = time.Nanosecond, watchdog
		for range 3 {
			mustEqual(t, "body", get(t, f.client, f.url), "ok")
		}
		mustEqual(t, "dials", f.tr.Stats().Total.Dials, 3)
	})
}
