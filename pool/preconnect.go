package pool

import (
	"context"
	"fmt"
	"net/netip"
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
	for _, limit := range []int{p.config.MaxIdle, p.config.MaxIdlePerHost} {
		if limit > 0 {
			n = min(n, limit)
		}
	}
	var ips []netip.Addr
	var healthy int
	if p.config.Lookup != nil && n > 0 {
		if ips, healthy, err = p.config.Lookup(ctx, t); err != nil {
			return err
		}
	}
	// The first round may be needed to learn the protocol.
	for round := 0; round < 2 && err == nil; round++ {
		var dials []*dial
		if dials, err = p.startPreconnect(ctx, &t, n, ips, healthy); err == nil {
			err = p.awaitDials(ctx, dials)
		}
	}
	return err
}

// startPreconnect returns the host's dials, pinned.
func (p *Pool) startPreconnect(ctx context.Context, t *route.Target, n int, ips []netip.Addr, healthy int) (dials []*dial, err error) {
	now := time.Now()
	p.mu.Lock()
	defer p.unlock()
	if p.closed {
		return nil, ErrClosed
	}
	if n == 0 || ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	p.closingIdle = false
	h := p.host(t)
	if len(h.lanes) == 0 {
		p.setLanes(h, ips, healthy)
		h.nextLookup = now.Add(lookupInterval)
	}
	ready := 0
	for _, l := range h.lanes {
		ready += l.open
	}
	for ready+h.dials.Len() < n && !p.atLimit(h) {
		fewest := h.nextLane()
		for _, l := range h.lanes {
			if !l.down && l.open+l.dials < fewest.open+fewest.dials {
				fewest = l
			}
		}
		if p.sharesDials(h) && fewest.open+fewest.dials > 0 {
			break
		}
		p.startDial(ctx, h, fewest, false, now)
	}
	for d := range h.dials.All {
		if !d.probe && ready+len(dials) < n {
			if d.pins++; d.inOrphans.Listed() {
				h.orphans.Remove(&d.inOrphans)
			}
			dials = append(dials, d)
		}
	}
	p.dispatch(h, now)
	return dials, nil
}

// awaitDials waits for pinned dials, unpins them and returns the first error.
func (p *Pool) awaitDials(ctx context.Context, dials []*dial) (err error) {
	for _, d := range dials {
		select {
		case <-d.done:
			if err == nil {
				err = d.err
			}
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	p.mu.Lock()
	defer p.unlock()
	for _, d := range dials {
		if d.pins--; d.waiter == nil {
			d.host.orphan(d)
			d.host.cancelOrphans(maxOrphans)
		}
	}
	if p.closed {
		return ErrClosed
	}
	return err
}
