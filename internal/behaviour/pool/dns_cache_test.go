package pool_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// eachCachedSim runs test with a DNS cache, and a dial for each request.
func eachCachedSim(t *testing.T, test func(*testing.T, *SimNet)) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.DNSCacheTTL = time.Minute
		n.Transport.DisableKeepAlives = true
		test(t, n)
	}, H1, H2)
}

// A slowDNS takes a while over each look-up.
type slowDNS struct {
	sluice.Resolver
	delay *atomic.Int64
}

func (d slowDNS) LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error) {
	select {
	case <-time.After(time.Duration(d.delay.Load())):
		return d.Resolver.LookupNetIP(ctx, network, host)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func slowDown(n *SimNet) (setDelay func(time.Duration)) {
	delay := new(atomic.Int64)
	n.Transport.Resolver = slowDNS{n.Transport.Resolver, delay}
	return func(d time.Duration) { delay.Store(int64(d)) }
}

func TestDNSCacheKeepsAnAnswerForItsTTL(t *testing.T) {
	eachCachedSim(t, func(t *testing.T, n *SimNet) {
		slowDown(n)(100 * time.Millisecond)
		n.FinishAll(n.StartMany("a", 10))
		n.Sleep(59 * time.Second)
		n.Get("a")
		MustEqual(t, "look-ups", n.DNS.Lookups(), 1)
		n.DNS.Set(SimHost("a"), IPB)
		n.Sleep(time.Second)
		MustEqual(t, "IP", n.IPOf(n.Get("a")), IPB)
	})
}

func TestDNSCacheSharesALookupThatItsStarterLeaves(t *testing.T) {
	eachCachedSim(t, func(t *testing.T, n *SimNet) {
		slowDown(n)(time.Second)
		calls := n.StartMany("a", 2)
		calls[0].Abandon()
		n.Transport.CloseIdleConnections() // which cancels its dial
		calls[1].Finish()
		MustEqual(t, "look-ups", n.DNS.Lookups(), 1)
	})
}

func TestDNSCacheRidesOutAnOutage(t *testing.T) {
	eachCachedSim(t, func(t *testing.T, n *SimNet) {
		setDelay := slowDown(n)
		n.Get("a")
		n.Sleep(time.Hour)
		down := &net.DNSError{Err: "server misbehaving", IsTemporary: true}
		n.DNS.FailWith(down)
		n.Get("a")
		MustEqual(t, "events", len(eventsOf(n, sluice.LookupFailed)), 1)
		n.Start("unknown").Fails(down)

		setDelay(time.Hour)
		silent := n.Start("a")
		n.Sleep(300 * time.Millisecond)
		MustEqual(t, "reached the server while DNS is silent", silent.On() != 0, true)
		silent.Finish()
		MustEqual(t, "events with the silence", len(eventsOf(n, sluice.LookupFailed)), 2)
	})
}

func TestDNSCacheForgetsANameThatHasGone(t *testing.T) {
	eachCachedSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Sleep(time.Minute)
		n.DNS.Set(SimHost("a"))
		AssertErrorText(t, n.Start("a").Result(), "no such host")
	})
}

func TestDNSCacheLooksUpAgainBeforeFailing(t *testing.T) {
	for _, fault := range []SimFault{SimRefuses, SimSilent, SimHangsUp} {
		for _, balance := range []bool{false, true} {
			t.Run(fmt.Sprint(fault, "/Balance=", balance), func(t *testing.T) {
				EachSim(t, func(t *testing.T, n *SimNet) {
					n.Transport.DNSCacheTTL = time.Hour
					n.Transport.Balance = balance
					n.Get("a")
					n.Transport.CloseIdleConnections()
					n.DNS.Set(SimHost("a"), IPB)
					n.SetFault(IPA, fault)
					call := n.Start("a")
					n.Sleep(time.Second)
					MustEqual(t, "reached the server", call.On() != 0, true)
					MustEqual(t, "IP", n.IPOf(call.Finish()), IPB)
				}, HTTPS1, H2)
			})
		}
	}
}

func TestDialerTimeoutEndsALookupOfTheDNSCache(t *testing.T) {
	eachCachedSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.Dialer = &net.Dialer{Timeout: time.Second}
		setDelay := slowDown(n)
		n.Get("a")
		setDelay(time.Hour)
		n.SetFault(IPA, SimRefuses)
		refused := n.Start("a")
		n.Sleep(2 * time.Second)
		MustEqual(t, "the refused request has ended", refused.Ended(), true)

		// The next request does not join the look-up that hung.
		setDelay(0)
		n.DNS.Set(SimHost("a"), IPB)
		MustEqual(t, "IP", n.IPOf(n.Get("a")), IPB)
	})
}
