package pool

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/route"
)

// Preconnect dials until t's host has n connections, as far as limits and
// protocol make that useful, and waits for the dials.
func (p *Pool) Preconnect(ctx context.Context, t route.Target, n int) (err error) {
	if n < 0 {
		return fmt.Errorf("sluice: Preconnect needs a number of connections that is not negative, not %d", n)
	}
	if p.config.SingleUse || p.config.KeepNoIdle {
		n = 0
	}
	n = min(n, p.maxIdle())
	if p.config.MaxIdlePerHost > 0 {
		n = min(n, p.config.MaxIdlePerHost)
	}
	var routes []route.Route
	if p.config.Balance && n > 0 {
		routes, err = p.lookUp(ctx, &t)
	}
	// The first round may be needed to learn the protocol.
	for round := 0; round < 2 && err == nil; round++ {
		var dials []*dial
		dials, err = p.startPreconnect(ctx, &t, n, routes)
		if err == nil {
			err = awaitDials(ctx, dials)
		}
	}
	if p.closed.Load() {
		return ErrClosed
	}
	return err
}

// startPreconnect starts the dials that are missing, and returns those to wait for.
func (p *Pool) startPreconnect(ctx context.Context, t *route.Target, n int, routes []route.Route) (dials []*dial, err error) {
	at := time.Now()
	h := p.lockHost(t, at)
	now := h.clock(at)
	defer h.unlock(now)
	if n == 0 || ctx.Err() != nil || p.closed.Load() {
		return nil, context.Cause(ctx)
	}
	p.noteRequest()
	if h.balancer != nil {
		h.balancer.setRoutes(routes, now)
		h.balancer.lookedUp = now
	}
	missing := n
	for l := range h.lanes.All {
		missing -= l.open
	}
	for h.dials.Len() < missing && !h.atLimit() {
		l := h.emptiestLane()
		if h.forecast != route.Exclusive && l.open+l.dials > 0 {
			break
		}
		h.startDial(ctx, l, nil, awaited, now)
	}
	for d := range h.dials.All {
		if d.state != probing && len(dials) < missing {
			d.preconnects++
			d.become(awaited)
			dials = append(dials, d)
		}
	}
	return dials, nil
}

// emptiestLane returns the healthy lane with the fewest connections and dials.
func (h *host) emptiestLane() *lane {
	best := h.lanes.Top()
	for l := range h.lanes.All {
		if l.setback == best.setback && l.open+l.dials < best.open+best.dials {
			best = l
		}
	}
	return best
}

// awaitDials waits for dials from startPreconnect, and returns the first error.
func awaitDials(ctx context.Context, dials []*dial) (err error) {
	for _, d := range dials {
		select {
		case <-d.done:
			if err == nil {
				err = d.err
			}
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		now := d.host.lock()
		d.preconnects--
		d.orphanIfUnwanted()
		d.host.cancelOrphans(maxOrphans)
		d.host.unlock(now)
	}
	return err
}
