package pool_test

import (
	"io"
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestIdleLimitEvictsLongestIdleOfAllHosts(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxIdleConns = 2
		busy := n.Start("busy")
		for _, name := range []string{"a", "b", "a", "c"} {
			n.Get(name)
			n.Sleep(time.Second)
		}
		n.WantOpen(1, 2, 4)
		busy.Finish()
		n.WantOpen(1, 4)
		n.WantCloses(SimCloses{sluice.CloseIdleLimit: 2})
	})
}

func TestIdleLimitEvictsLongestIdleOfOneHost(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxIdleConnsPerHost = 2
		other := n.Get("other")
		calls := n.StartMany("a", 4)
		for _, i := range []int{2, 0, 3, 1} {
			calls[i].Finish()
			n.Sleep(time.Second)
		}
		n.WantOpen(other, calls[3].On(), calls[1].On())
		n.WantCloses(SimCloses{sluice.CloseIdleLimit: 2})
	})
}

func TestIdleLimitByDefaultKeepsABurst(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		for range 2 {
			n.FinishAll(n.StartMany("a", 150))
		}
		MustEqual(t, "dials", len(n.Dialled()), 150)
	}, H1)
}

func TestIdleLimitBelowZeroKeepsNone(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxIdleConnsPerHost = -1
		MustEqual(t, "connections", []int{n.Get("a"), n.Get("a")}, []int{1, 2})
		n.WantOpen()
	})
}

func TestIdleTimeoutRunsForEachConn(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.IdleConnTimeout = 9 * time.Second
		n.Get("a")
		n.Get("b")
		busy := n.Start("c")
		n.Sleep(4 * time.Second)
		n.Get("a")

		n.Sleep(5*time.Second - time.Millisecond)
		n.WantOpen(1, 2, 3)
		n.Sleep(2 * time.Millisecond)
		n.WantOpen(1, 3)
		n.Sleep(4 * time.Second)
		n.WantOpen(3)

		// The clean-up has had nothing to watch, and must start again.
		n.Sleep(time.Minute)
		busy.Finish()
		n.Sleep(9*time.Second + time.Millisecond)
		n.WantOpen()
		n.WantCloses(SimCloses{sluice.CloseIdleTimeout: 3})
	})
}

func TestIdleTimeoutDefault(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Sleep(5*time.Minute - time.Second)
		n.WantOpen(1)
		n.Sleep(2 * time.Second)
		n.WantOpen()
	})
}

func TestIdleTimeoutBelowZeroMeansNoLimit(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.IdleConnTimeout = -1
		n.Get("a")
		n.Sleep(time.Hour)
		MustEqual(t, "connection", n.Get("a"), 1)
	})
}

func TestIdleConnClosedByServerIsDropped(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Get("b")
		n.HangUp(1)
		n.Sleep(2*time.Second + time.Millisecond)
		n.WantOpen(2)
		n.WantCloses(SimCloses{sluice.CloseByServer: 1})
	})
}

// Sockets are checked in another way than other connections are.
func TestIdleSocketClosedByServerIsDropped(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		t.Parallel()
		f := NewFixture(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") })
		Get(t, f.Client, f.URL)
		f.Server.CloseClientConnections()
		Eventually(t, "the host to be forgotten", func() bool { return len(f.Transport.Stats().Hosts) == 0 })
		// The server's close is a reset if it had frames still to read.
		closes := f.Transport.Stats().Total.Closes
		MustEqual(t, "closes", closes[sluice.CloseByServer]+closes[sluice.CloseBroken], 1)
	})
}

func TestIdleConnWithStrayBytesIsDropped(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		io.WriteString(n.Conn(1).Server, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
		n.Sleep(2*time.Second + time.Millisecond)
		n.WantOpen()
		n.WantCloses(SimCloses{sluice.CloseByServer: 1})
	}, H1)
}

func TestIdleHostIsForgotten(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		wantHosts := func(want ...string) {
			t.Helper()
			MustEqual(t, "hosts", slices.Sorted(maps.Keys(n.Transport.Stats().Hosts)), want)
		}
		n.Transport.IdleConnTimeout = time.Minute
		n.DNS.Set(SimHost("dead"), IPB)
		n.SetFault(IPB, SimRefuses)

		n.Get("expires")
		n.Get("hangs-up")
		if n.Start("dead").Result() == nil {
			t.Fatal("a request to a dead host succeeded")
		}
		wantHosts(n.URL("dead"), n.URL("expires"), n.URL("hangs-up"))
		n.HangUp(2)
		n.Sleep(30 * time.Second)
		wantHosts(n.URL("dead"), n.URL("expires"))
		n.Sleep(31 * time.Second)
		wantHosts(n.URL("dead"))
		n.Sleep(time.Minute)
		wantHosts()
		MustEqual(t, "dials in the total", n.Transport.Stats().Total.Dials, 3)
	})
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
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.Transport.IdleConnTimeout = idleTimeout
				n.Get("older") // expires later, though it fell idle first
				n.SendKeepAlive(header)
				n.Get("a")
				n.Sleep(kept - time.Millisecond)
				n.WantOpen(1, 2)
				n.Sleep(2 * time.Millisecond)
				MustEqual(t, "still open", slices.Contains(n.Open(), 2), false)
			}, H1, HTTPS1)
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
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.SendKeepAlive(header)
				MustEqual(t, "connections", []int{n.Get("a"), n.Get("a")}, want)
			}, H1, HTTPS1)
		})
	}
}

func TestLifetimeRetiresIdleConnsWithJitter(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		const conns = 40
		n.Transport.MaxConnLifetime = 100 * time.Second
		for i := range conns {
			n.Get(string(rune('a'+i/10)) + string(rune('0'+i%10)))
		}
		n.Sleep(90*time.Second - time.Millisecond)
		MustEqual(t, "open connections", len(n.Open()), conns)
		n.Sleep(5 * time.Second)
		if open := len(n.Open()); open == 0 || open == conns {
			t.Errorf("at 95%% of the lifetime %d of %d connections are open, want some", open, conns)
		}
		n.Sleep(5*time.Second + 2*time.Millisecond)
		n.WantOpen()
		n.WantCloses(SimCloses{sluice.CloseLifetime: conns})
	}, H1, H2C)
}

func TestLifetimeLetsRequestsFinish(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnLifetime = 10 * time.Second
		slow := n.Start("a")
		n.Sleep(11 * time.Second)
		MustEqual(t, "a new request's connection", n.Get("a"), 2)
		n.WantOpen(1, 2)
		MustEqual(t, "the slow request's connection", slow.Finish(), 1)
		n.WantOpen(2)
		n.WantCloses(SimCloses{sluice.CloseLifetime: 1})
	})
}

func TestLifetimeRetiresConnThatIsNeverIdle(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnLifetime, n.Transport.MaxConnsPerHost = 10*time.Second, 1
		calls := n.StartMany("a", 4)
		for _, c := range calls {
			n.Sleep(4 * time.Second)
			c.Finish()
		}
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 1, 1, 2})
	})
}

func TestLifetimeTooShortToUseStillServes(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") })
		f.Transport.MaxConnLifetime, f.Client.Timeout = time.Nanosecond, Watchdog
		for range 3 {
			MustEqual(t, "body", Get(t, f.Client, f.URL), "ok")
		}
		MustEqual(t, "dials", f.Transport.Stats().Total.Dials, 3)
	})
}
