package allocation

import (
	"cmp"
	"context"
	"errors"
	"net"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

// A Place says how far a call has got, for an error that explains itself.
type Place struct {
	Phase    codec.Phase
	Peer     net.Addr
	Protocol string
	Reused   bool
	Attempts int
}

// Place describes the call's last attempt. c is nil for a request that was never begun.
func (c *Call) Place() Place {
	if c == nil {
		return Place{Phase: codec.PhaseQueue}
	}
	a := c.current
	place := Place{Phase: a.phaseReached(), Attempts: c.attempts}
	if step := a.grant.StoppedAt; step != nil {
		place.Peer = step.Peer
	}
	if a.info != nil {
		place.Peer = a.info.NetConn.RemoteAddr()
		place.Protocol = a.info.Protocol
		place.Reused = a.grant.Reused
	}
	return place
}

func (a *StreamAllocation) phaseReached() codec.Phase {
	if step := a.grant.StoppedAt; step != nil {
		return step.Phase
	}
	return cmp.Or(a.reached, codec.PhaseQueue)
}

// countFailure counts a failed request, unless its caller or its transport called it off.
func (e *Engine) countFailure(addr route.Address, phase codec.Phase, err error) {
	if !errors.Is(err, context.Canceled) && !errors.Is(err, pool.ErrClosed) {
		e.Pool.CountFailure(addr, phase)
	}
}
