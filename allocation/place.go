package allocation

import (
	"net"

	"github.com/sluice/sluice/codec"
)

// A Place says how far a call has got, for an error that explains itself.
type Place struct {
	Phase    codec.Phase
	Peer     net.Addr
	Protocol string
	Reused   bool
	Attempts int
}

// Place describes the last attempt before a response. It needs Config.TrackPlace,
// and c is nil for a request that was never begun.
func (c *Call) Place() Place {
	if c == nil {
		return Place{Phase: codec.PhaseQueue}
	}
	a := c.current
	place := Place{Phase: codec.PhaseQueue, Attempts: c.attempts}
	if step := a.grant.StoppedAt; step != nil {
		place.Phase = step.Phase
		place.Peer = step.Peer
	}
	if a.info == nil {
		return place
	}
	place.Peer = a.info.NetConn.RemoteAddr()
	place.Protocol = a.info.Protocol
	place.Reused = a.grant.Reused
	place.Phase = codec.PhaseWrite
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.sendSteps&lastByteWritten != 0 {
		place.Phase = codec.PhaseWait
	}
	return place
}
