package route

import (
	"net"
	"sync/atomic"

	"github.com/sluice/sluice/codec"
)

// A Step is what a dial is doing, or was doing when it failed.
type Step struct {
	Phase codec.Phase
	Peer  net.Addr // nil until an IP is known
}

// A Tracker holds a dial's latest step, for any goroutine to load.
type Tracker = atomic.Pointer[Step]

func (t *Target) track(phase codec.Phase, peer net.Addr) {
	if t.Tracker != nil {
		t.Tracker.Store(&Step{phase, peer})
	}
}

// peer returns the address that h's socket connects to, if sluice chooses it.
func (h Hop) peer() net.Addr {
	if !h.IP.IsValid() {
		return nil
	}
	return net.TCPAddrFromAddrPort(h.IP)
}
