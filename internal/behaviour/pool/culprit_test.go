package pool_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

type failures = map[sluice.Phase]uint64

func eventsOf(n *SimNet, kind sluice.ConnEventKind) []sluice.ConnEvent {
	return slices.DeleteFunc(n.Seen(), func(e sluice.ConnEvent) bool { return e.Kind != kind })
}

// timeOut makes a request that gives up after 100 ms.
func timeOut(n *SimNet, host string) *SimCall {
	ctx, cancel := context.WithTimeout(n.T.Context(), 100*time.Millisecond)
	defer cancel()
	call := n.Launch(n.Request(host).WithContext(ctx))
	call.Fails(context.DeadlineExceeded)
	return call
}

func TestFailingHostStaysInStatsForAWhile(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimRefuses)
		for range 20 {
			n.Start("a").Fails(syscall.ECONNREFUSED)
		}
		n.Transport.CloseIdleConnections()
		n.Sleep(time.Minute)
		host := n.Transport.Stats().Hosts[n.URL("a")]
		MustEqual(t, "dial failures", host.DialFailures, 20)
		MustEqual(t, "failures", host.Failures, failures{sluice.PhaseConnect: 20})
		if table := n.Transport.Stats().String(); !strings.Contains(table, "connect=20") {
			t.Errorf("the table leaves the failures out:\n%s", table)
		}
		n.Sleep(time.Minute)
		MustEqual(t, "hosts", len(n.Transport.Stats().Hosts), 0)
		MustEqual(t, "failures in all", n.Transport.Stats().Total.Failures, failures{sluice.PhaseConnect: 20})
	})
}

func TestFailingHostsInStatsAreBounded(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimRefuses)
		for i := range 300 {
			n.Start(fmt.Sprint("host", i)).Fails(syscall.ECONNREFUSED)
		}
		hosts := n.Transport.Stats().Hosts
		MustEqual(t, "hosts", len(hosts), 256)
		MustEqual(t, "the latest one's failures", hosts[n.URL("host299")].DialFailures, 1)
	}, H1)
}

func TestFailuresAreCountedByPhase(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Start("a").Abandon() // which is no failure
		timeOut(n, "a")
		n.Respond = func(w http.ResponseWriter, _ *http.Request) {
			WriteNow(w, "start")
			panic(http.ErrAbortHandler)
		}
		if n.Start("a").Answer() == nil {
			t.Fatal("the cut body had no error")
		}
		MustEqual(t, "failures", n.Transport.Stats().Hosts[n.URL("a")].Failures, failures{sluice.PhaseWait: 1, sluice.PhaseBody: 1})
	})
}

func TestHostThatDropsSYNsIsNamed(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimSilent)
		for range 30 {
			timeOut(n, "a")
		}
		host := n.Transport.Stats().Hosts[n.URL("a")]
		MustEqual(t, "failures", host.Failures, failures{sluice.PhaseConnect: 30})
		events := eventsOf(n, sluice.DialFailed)
		if host.DialFailures == 0 || len(events) != int(host.DialFailures) {
			t.Fatalf("%d dial failures and %d events", host.DialFailures, len(events))
		}
		MustEqual(t, "peer", events[0].RemoteAddr.String(), IPA+":8000")
		WantTimeoutError(t, events[0].Err)
	})
}

func TestDeadIPAmongSeveralIsNamed(t *testing.T) {
	for _, fault := range []SimFault{SimRefuses, SimSilent} {
		EachSim(t, func(t *testing.T, n *SimNet) {
			n.DNS.Set(SimHost("a"), IPB, IPA)
			n.SetFault(IPB, fault)
			n.Get("a")
			events := eventsOf(n, sluice.RouteFailed)
			MustEqual(t, "events", len(events), 1)
			MustEqual(t, "peer", events[0].RemoteAddr.String(), IPB+":8000")
			MustEqual(t, "has an error", events[0].Err != nil, true)
		})
	}
}

func TestFailedLookupUnderBalanceIsAnEvent(t *testing.T) {
	for _, ttl := range []time.Duration{0, time.Second} {
		EachSim(t, func(t *testing.T, n *SimNet) {
			n.Transport.Balance = true
			n.Transport.DNSCacheTTL = ttl
			n.Get("a")
			down := errors.New("DNS is down")
			n.DNS.FailWith(down)
			n.Sleep(5 * time.Second)
			n.Get("a")
			events := eventsOf(n, sluice.LookupFailed)
			MustEqual(t, "events", len(events), 1)
			AssertErrorIs(t, events[0].Err, down)
		})
	}
}

func TestBrokenConnectionsEventHasItsError(t *testing.T) {
	EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
		garbage := Say("garbage\r\n\r\n")
		if m.IsHTTP2() {
			garbage = SendFrame(http2.FramePing, 0, 0, "short")
		}
		p := StartPeer(t, m, PeerScript{TakeRequest, garbage, AwaitClose})
		closed := make(chan sluice.ConnEvent, 1)
		p.Transport.OnConnEvent = func(e sluice.ConnEvent) {
			if e.Kind == sluice.ConnClosed {
				closed <- e
			}
		}
		err := p.Do(p.Request(http.MethodPost, "/", nil)).Err
		event := Await(t, closed)
		MustEqual(t, "reason", event.Reason, sluice.CloseBroken)
		AssertErrorText(t, event.Err, err.Error())
	})
}
