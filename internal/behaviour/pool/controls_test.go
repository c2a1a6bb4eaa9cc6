package pool_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func arrived(calls []*SimCall) []bool {
	var on []bool
	for _, conn := range SimConnsOf(calls...) {
		on = append(on, conn != 0)
	}
	return on
}

func TestRequestLimitQueuesInOrderAndSheds(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxRequestsPerHost = 2
		n.Transport.MaxQueuedPerHost = 3
		calls := n.StartMany("a", 5)
		MustEqual(t, "at the server", arrived(calls), []bool{true, true, false, false, false})
		MustEqual(t, "waiting", n.Transport.Stats().Total.Waiting, 3)
		shed := n.Start("a")
		shed.Fails(sluice.ErrQueueFull)
		MustEqual(t, "Unsent", sluice.Unsent(shed.Result()), true)
		n.Get("b")

		calls[2].Abandon()
		calls[0].Finish()
		MustEqual(t, "at the server", arrived(calls[3:]), []bool{true, false})
		calls[1].Abandon()
		n.FinishAll(calls[3:])
		MustEqual(t, "places once all have left", arrived(n.StartMany("a", 3)), []bool{true, true, false})
	})
}

func TestRequestLimitCausesNoSpareDials(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxRequestsPerHost = 2
		n.FinishAll(n.StartMany("a", 20))
		n.WantDials(2)
	}, H1)
}

func TestRequestLimitGetsBackThePlacesOfFailedDials(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxRequestsPerHost = 1
		n.SetFault(IPA, SimRefuses)
		for _, c := range n.StartMany("a", 3) {
			c.Fails(syscall.ECONNREFUSED)
		}
		n.SetFault(IPA, SimHealthy)
		n.Get("a")
	})
}

func TestRetireConnectionsSparesRunningRequests(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 2
		n.Transport.RetireConnections() // before any request
		watch := n.Start("a")
		idle := n.Get("b")
		n.Transport.RetireConnections()
		for _, host := range []string{"a", "b"} {
			if conn := n.Get(host); conn <= idle {
				t.Errorf("host %s was reached on the old connection %d", host, conn)
			}
		}
		MustEqual(t, "the watch's connection", watch.Finish(), 1)
		n.WantCloses(SimCloses{sluice.CloseRetired: 2})
	})
}

// A handshake that began earlier may have used the old certificate.
func TestRetireConnectionsStartsRunningDialsAgain(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialDelay = func(int) time.Duration { return 100 * time.Millisecond }
		call := n.Start("a")
		n.Transport.RetireConnections()
		call.Finish()
		n.WantDials(2)
		MustEqual(t, "dial failures", n.Transport.Stats().Total.DialFailures, 0)
	})
}

func TestRetiredWatchDoesNotBlockItsHost(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		watch := n.Start("a")
		n.Transport.RetireConnections()
		MustEqual(t, "connection", n.Get("a"), 2)
		watch.Finish()
	}, H2)
}
