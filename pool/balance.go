package pool

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice/sluice/codec"
)

// lookupInterval is how often a balanced host that is in use is looked up.
const lookupInterval = 5 * time.Second

func (l *lane) load() int { return l.streams + l.dials + l.reserved }

// before orders lanes: those that are up, then by least in flight, then by
// whose last turn is longest ago.
func (l *lane) before(other *lane) bool {
	switch {
	case l.down != other.down:
		return other.down
	case l.load() != other.load():
		return l.load() < other.load()
	}
	return l.lastTurn < other.lastTurn
}

func (h *host) nextLane() *lane {
	best := h.lanes[0]
	for _, l := range h.lanes[1:] {
		if l.before(best) {
			best = l
		}
	}
	return best
}

func (p *Pool) takeTurn(l *lane) {
	p.turn++
	l.lastTurn = p.turn
}

// routesFor returns the IPs that a dial for l may fall back on.
func (h *host) routesFor(l *lane, probe bool) []netip.Addr {
	if probe {
		return []netip.Addr{l.ip}
	}
	ips := make([]netip.Addr, len(h.lanes))
	for i, other := range h.lanes {
		ips[i] = other.ip
	}
	return ips
}

// placeInLane moves a new connection to the lane of the IP that it reached,
// and reports whether there still is one.
func (h *host) placeInLane(c *Conn) bool {
	if !c.lane.ip.IsValid() {
		return true
	}
	reached := c.Link.Route.Addr()
	c.lane.down = c.lane.ip != reached
	i := slices.IndexFunc(h.lanes, func(l *lane) bool { return l.ip == reached })
	if i >= 0 {
		c.lane = h.lanes[i]
		c.lane.down = false
	}
	return i >= 0
}

// refresh looks h up in the background, if that is due. Requests drive it, so
// a host that is not in use costs nothing.
func (p *Pool) refresh(ctx context.Context, h *host, now time.Time) {
	if h.cancelLookup != nil || len(h.lanes) > 0 && now.Before(h.nextLookup) {
		return
	}
	if len(h.lanes) > 0 {
		ctx = context.Background() // no request waits for it, so none should see it in its trace
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), orphanLifetime)
	h.cancelLookup = cancel
	go func() {
		defer cancel()
		ips, healthy, err := p.config.Lookup(ctx, h.target)
		now := time.Now()
		p.mu.Lock()
		defer p.unlock()
		h.cancelLookup, h.nextLookup = nil, now.Add(lookupInterval)
		switch {
		case p.closed || p.hosts[h.target.Address] != h:
			return
		case len(h.lanes) == 0 && err != nil:
			h.counts.Dials++
			h.counts.DialFailures++
			p.failWaiters(h, err, now)
		case len(h.lanes) == 0:
			p.setLanes(h, ips, healthy)
		default:
			if err == nil {
				p.setLanes(h, ips, healthy)
			}
			p.probeDownLanes(h, now)
			p.evenOut(h)
		}
		p.dispatch(h, now)
	}()
}

// setLanes adds a lane for each new IP and drains those of the IPs that have gone.
func (p *Pool) setLanes(h *host, ips []netip.Addr, healthy int) {
	h.replan()
	old := make(map[netip.Addr]*lane, len(h.lanes))
	for _, l := range h.lanes {
		old[l.ip] = l
	}
	h.lanes = make([]*lane, len(ips))
	// A host whose connections last one request is forgotten after each, so
	// each start is on a different IP.
	p.starts++
	for i, ip := range ips {
		l := old[ip]
		if delete(old, ip); l == nil {
			l = &lane{ip: ip, down: i >= healthy}
			if i != int(p.starts%uint(max(healthy, 1))) {
				p.takeTurn(l)
			}
		}
		h.lanes[i] = l
	}
	for c := range h.conns.All {
		if old[c.lane.ip] == c.lane {
			p.retire(c, codec.Rebalanced)
		}
	}
}

// probeDownLanes dials the lanes that are down, so that no request has to find out.
func (p *Pool) probeDownLanes(h *host, now time.Time) {
	for _, l := range h.lanes {
		switch {
		case !l.down || l.dials > 0:
		case p.atLimit(h):
			l.down = false // there is no slot for a probe, so the next dial will be one
		default:
			p.startDial(context.Background(), h, l, true, now)
		}
	}
}

// evenOut frees slots at MaxConnsPerHost for the lanes that have too few.
func (p *Pool) evenOut(h *host) {
	if !p.atLimit(h) {
		return
	}
	up := 0
	for _, l := range h.lanes {
		if !l.down {
			up++
		}
	}
	if up == 0 {
		return
	}
	// A lane keeps its share rounded up, unless that leaves another short of it rounded down.
	floor := p.config.MaxConnsPerHost / up
	short := 0
	for _, l := range h.lanes {
		if !l.down {
			short += max(floor-l.open-l.dials, 0)
		}
	}
	for _, keep := range []int{floor + 1, max(floor, 1)} {
		for c := range h.conns.All {
			if c.state == open && c.lane.open > keep && (short > 0 || keep > floor) {
				p.retire(c, codec.Rebalanced)
				short--
			}
		}
	}
}
