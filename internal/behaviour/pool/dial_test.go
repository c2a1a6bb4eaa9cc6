package pool_test

import (
	"context"
	"net"
	"syscall"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestColdBurstToHTTP2SharesOneDial(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(100 * time.Millisecond)
		calls := n.StartMany("a", 50)
		n.Sleep(101 * time.Millisecond)
		n.WantServed(calls)
		n.FinishAll(calls)
		n.Sleep(time.Minute)
		n.WantDials(1)
	}, H2, H2C)
}

func TestColdBurstToHTTP1DialsSideBySide(t *testing.T) {
	sideBySide := func(t *testing.T, n *SimNet) {
		n.DialsTake(100 * time.Millisecond)
		calls := n.StartMany("a", 8)
		n.WantDials(8)
		n.Sleep(101 * time.Millisecond)
		n.WantServed(calls)
	}
	t.Run("clear text", func(t *testing.T) { EachSim(t, sideBySide, H1) })
	t.Run("HTTP2 off", func(t *testing.T) {
		EachSim(t, func(t *testing.T, n *SimNet) {
			n.Transport.ForceAttemptHTTP2 = false
			sideBySide(t, n)
		}, HTTPS1)
	})
	t.Run("DialTLSContext", func(t *testing.T) {
		EachSim(t, func(t *testing.T, n *SimNet) {
			n.DialOwnTLS()
			sideBySide(t, n)
		}, HTTPS1)
	})
}

func TestColdBurstFansOutOnceHostAnswersInHTTP1(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(100 * time.Millisecond)
		calls := n.StartMany("a", 6)
		n.WantDials(1)
		n.Sleep(101 * time.Millisecond)
		n.WantDials(6)
		n.Sleep(100 * time.Millisecond)
		n.WantServed(calls)
		n.StartMany("a", 3)
		n.WantDials(9)
	}, HTTPS1)
}

func TestSlowFirstDialDoesNotHoldTheOthers(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialDelay = func(nth int) time.Duration {
			if nth == 1 {
				return 10 * time.Second
			}
			return 0
		}
		calls := n.StartMany("a", 6)
		n.Sleep(499 * time.Millisecond)
		n.WantDials(1)
		n.Sleep(2 * time.Millisecond)
		n.WantDials(2)
		n.WantServed(calls)
		n.FinishAll(calls)

		// The slow dial's connection is needless by the time that it comes.
		n.Sleep(10 * time.Second)
		n.WantOpen(1)
	}, H2, H2C)
}

func TestSlowDialsOfUnknownProtocolFanOut(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(5 * time.Second)
		calls := n.StartMany("a", 6)
		n.Sleep(999 * time.Millisecond)
		n.WantDials(2)
		n.Sleep(2 * time.Millisecond)
		n.WantDials(6)
		n.Sleep(5 * time.Second)
		n.WantServed(calls)
		if n.Mode.IsHTTP2() {
			n.WantOpen(1)
		}
	}, HTTPS1, H2)
}

func TestSlowDialsOfKnownHTTP2StayFew(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(5 * time.Second)
		calls := n.StartMany("a", 20)
		n.Sleep(1999 * time.Millisecond)
		n.WantDials(4) // one for each 500 ms
		n.FinishAll(calls)
		n.Sleep(10 * time.Second)
		n.WantOpen(1)
	}, H2C)
}

func TestStreamLimitOpensOnlyTheConnsNeeded(t *testing.T) {
	EachSimWith(t, SimStreamLimit(4), func(t *testing.T, n *SimNet) {
		n.DialsTake(100 * time.Millisecond)
		calls := n.StartMany("a", 18)
		n.Sleep(201 * time.Millisecond)
		n.WantServed(calls)
		n.WantDials(5)

		calls = append(calls, n.StartMany("a", 7)...)
		n.Sleep(101 * time.Millisecond)
		n.WantServed(calls)
		n.WantDials(7)
		n.FinishAll(calls)
		MustEqual(t, "retries", n.Transport.Stats().Total.Retries, 0)
	}, H2, H2C)
}

func TestNewHTTP2ConnCarriesOneRequestUntilSettings(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimMute)
		calls := n.StartMany("a", 5)
		n.Sleep(100 * time.Millisecond)
		c := n.Transport.Stats().Total
		MustEqual(t, "streams and waiters", []int{c.Streams, c.Waiting}, []int{1, 4})

		n.Listener.Conns <- SimServerConn{Conn: n.Conn(1).Server, Number: 1}
		n.Sleep(time.Millisecond)
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 1, 1, 1, 1})
	}, H2C)
}

func TestSharedDialFailureReachesEveryWaiter(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(100 * time.Millisecond)
		n.SetFault(IPA, SimRefuses)
		calls := n.StartMany("a", 20)
		n.Sleep(time.Second)
		for _, c := range calls {
			MustEqual(t, "ended", c.Ended(), true)
			c.Fails(syscall.ECONNREFUSED)
		}
	})
}

func TestDialOutlivesCancelledRequest(t *testing.T) {
	type key struct{}
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(100 * time.Millisecond)
		n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if ctx.Value(key{}) != "value" {
				t.Error("the dial's context lacks the request's values")
			}
			return n.Dial(ctx, network, addr)
		}
		n.Launch(n.Request("a").WithContext(context.WithValue(t.Context(), key{}, "value"))).Abandon()
		n.Sleep(time.Second)
		n.WantOpen(1)
		MustEqual(t, "connection", n.Get("a"), 1)
		n.WantDials(1)
	})
}

func TestAbandonedDialsAreFewAndEnd(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimSilent)
		calls := n.StartMany("a", 12)
		n.Sleep(2 * time.Second)
		MustEqual(t, "dials in progress", n.PendingDials(), 12)
		for _, c := range calls {
			c.Abandon()
		}
		MustEqual(t, "dials in progress", n.PendingDials(), 4)
		n.Sleep(30*time.Second + time.Millisecond)
		MustEqual(t, "dials in progress", n.PendingDials(), 0)
		n.Sleep(2 * time.Minute) // for which Stats keeps a host that has failed
		MustEqual(t, "hosts", n.Transport.Stats().Hosts, nil)
	}, H1, HTTPS1, H2)
}

func TestAwaitedDialHasNoTimeLimitOfItsOwn(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(time.Minute)
		c := n.Start("a")
		n.Sleep(time.Minute)
		c.Finish()
	})
}

// The host comes back while dials to it hang with nobody waiting.
func TestAbandonedDialDoesNotHoldUpNewRequest(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimSilent)
		n.Start("a").Abandon()
		n.Sleep(2 * time.Second)
		n.SetFault(IPA, SimHealthy)
		c := n.Start("a")
		n.Sleep(1001 * time.Millisecond)
		n.WantServed([]*SimCall{c})
	})
}
