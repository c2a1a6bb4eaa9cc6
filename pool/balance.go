package pool

import (
	"context"
	"slices"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// A balancer keeps a host's lanes in step with DNS. Until a look-up succeeds,
// the host has the one lane that it would have without Balance.
type balancer struct {
	host     *host
	routes   []route.Route // the last answer; replaced, never changed
	lanes    map[route.Hop]*lane
	withRoom list.Heap[lane] // the best on top
	benched  list.Heap[lane] // those not in service, the first due on top
	turns    uint64
	peers    [maxPeers]*conduct // room for peersOf

	lookedUp     instant            // when the last look-up ended
	cancelLookup context.CancelFunc // not nil during a look-up
}

func newBalancer(h *host, first *lane) *balancer {
	first.conduct = new(conduct)
	return &balancer{
		host:     h,
		lanes:    map[route.Hop]*lane{{}: first},
		withRoom: list.NewHeap((*lane).before),
		benched:  list.NewHeap(func(a, b *lane) bool { return a.conduct.due.Before(b.conduct.due) }),
		lookedUp: -2 * lookupInterval,
	}
}

// refresh starts the trials and the look-up that are due. Requests drive it, so a host that is not in use costs nothing.
func (b *balancer) refresh(ctx context.Context, now instant) {
	b.inviteDue(now)
	age := now - b.lookedUp
	switch {
	case b.cancelLookup != nil || age < lookupInterval:
	case age <= lookupInterval+patience:
		b.lookUp(context.Background()) // no request waits for it, so none should see it in its trace
	default:
		// The host is new or has been quiet, and its old IPs may be someone else's by now.
		b.host.heldUntil = now + patience
		b.lookUp(ctx)
	}
}

// lookUp starts a look-up, unless one is running. If that fails, the lanes stay as they are.
func (b *balancer) lookUp(ctx context.Context) {
	if b.cancelLookup != nil {
		return
	}
	h := b.host
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), backgroundLimit)
	b.cancelLookup = cancel
	go func() {
		defer cancel()
		t := h.target
		t.Tracker = new(route.Tracker)
		routes, err := h.pool.lookUp(ctx, &t)
		h.emitMishaps(t.Tracker, 0) // which the DNS cache has covered up
		if err != nil && ctx.Err() != context.Canceled {
			h.pool.emit(Event{Kind: LookupFailed, Address: h.target.Address, Err: err})
		}
		now := h.lock()
		defer h.unlock(now)
		b.cancelLookup = nil
		b.lookedUp = now
		h.heldUntil = 0
		if h.forgottenAs != 0 || h.pool.closed.Load() {
			return
		}
		first := b.routes == nil
		if err == nil {
			b.setRoutes(routes, now)
		}
		if !first {
			b.probe(now)
			b.evenOut(now)
		}
	}()
}

func (p *Pool) lookUp(ctx context.Context, t *route.Target) (routes []route.Route, err error) {
	err = p.withFiles(ctx, func() (err error) {
		routes, err = p.config.Lookup(ctx, t)
		return err
	})
	return routes, err
}

// setRoutes adds a lane for each new route and drains those of the routes that have gone.
func (b *balancer) setRoutes(routes []route.Route, now instant) {
	h := b.host
	gone := b.lanes
	b.routes = routes
	b.lanes = make(map[route.Hop]*lane, len(routes))
	first := b.firstTurn(routes)
	for i := range routes {
		r := routes[(first+i)%len(routes)]
		if l := gone[r.Hop]; l != nil {
			b.lanes[r.Hop] = l
			delete(gone, r.Hop)
			l.checkHealth()
		} else {
			b.addLane(r)
		}
	}
	b.inviteDue(now)
	if len(gone) == 0 {
		return
	}
	for _, l := range gone {
		l.unreserve(l.reserved)
		h.lanes.Remove(&l.inLanes)
		b.withRoom.Remove(&l.inWithRoom)
		b.benched.Remove(&l.inBenched)
	}
	for c := range h.conns.All {
		if !c.lane.listed() {
			c.retire(codec.Rebalanced, now)
		}
	}
	// A dial to an IP that has gone may never end, so its owner gets another.
	for w := h.dialling.Back(); w != nil; {
		d := w.dial
		w = w.inHost.Prev()
		if !d.lane.listed() {
			d.disown(false)
		}
	}
}

// firstTurn returns the index of the route to start with. A host whose connections
// last one request is forgotten after each, so each start is on a different IP.
func (b *balancer) firstTurn(routes []route.Route) (first int) {
	for range routes {
		first = int(b.host.pool.firstTurns.Add(1) % uint64(len(routes)))
		if !b.host.config.Health.Of(routes[first]).Ejects() {
			break
		}
	}
	return first
}

func (b *balancer) addLane(r route.Route) {
	l := newLane(b.host, r)
	l.conduct = b.host.conductOf(r)
	b.lanes[r.Hop] = l
	b.host.lanes.Put(&l.inLanes, l)
	l.takeTurn()
	l.stand(l.conduct.standing)
}

// laneFor returns the lane of the route that a dial for another lane, or the same, has reached.
func (b *balancer) laneFor(reached route.Route, aimed *lane, now instant) *lane {
	aimed.checkHealth()
	l := b.lanes[reached.Hop]
	switch {
	case l != nil:
		l.checkHealth()
		return l
	case !aimed.listed():
		return aimed // DNS has changed since the dial began
	}
	// The dial has had a newer answer than the balancer.
	b.lookUp(context.Background())
	b.setRoutes(append(slices.Clip(b.routes), reached), now)
	return b.lanes[reached.Hop]
}

// probe dials the routes whose dials have had a setback, so that no request has to find out whether they have recovered.
func (b *balancer) probe(now instant) {
	h := b.host
	for _, r := range b.routes {
		l := b.lanes[r.Hop]
		switch {
		case l.setback == route.None || l.setback.Ejects() || l.dials > 0 || l.promised > 0:
		case h.atLimit():
			// There is no slot for a probe, so the next dial will be one.
			h.config.Health.Clear(r)
			l.checkHealth()
		default:
			h.startDial(context.Background(), l, nil, probing, now)
		}
	}
}

// evenOut frees slots at MaxConnsPerHost for the lanes that have too few.
func (b *balancer) evenOut(now instant) {
	h := b.host
	if !h.atLimit() {
		return
	}
	var healthy []*lane
	for _, l := range b.lanes {
		if l.setback == route.None {
			healthy = append(healthy, l)
		}
	}
	if len(healthy) == 0 {
		return
	}
	// A lane keeps its share rounded up, unless that leaves another short of it rounded down.
	share := h.config.MaxConnsPerHost / len(healthy)
	short := 0
	for _, l := range healthy {
		short += max(share-l.open-l.dials, 0)
	}
	for _, keep := range []int{share + 1, max(share, 1)} {
		for c := range h.conns.All {
			if c.state == open && c.lane.open > keep && (short > 0 || keep > share) {
				c.retire(codec.Rebalanced, now)
				short--
			}
		}
	}
}
