package pool

import (
	"context"
	"slices"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

const (
	// maxOrphans is how many orphans may run for one host.
	maxOrphans = 4
	// fanOut is how many more waiters dial for themselves after each dial that lets them down.
	fanOut = 32
)

// A dialState says who wants a dial. Only dial.become changes it:
//
//	awaited ⇄ orphaned ─┬─► ended
//	probing ────────────┘
type dialState uint8

const (
	awaited  dialState = iota // by a waiter or by Preconnect
	orphaned                  // by nobody; the next request may use its connection
	probing                   // it tests a route that has had a setback
	ended                     // it has returned or been cancelled
)

// A dialNeed says how sure it is that a dial's connection will be needed.
type dialNeed uint8

const (
	needed     dialNeed = iota // the host's other connections are full
	maybeSpare                 // it may duplicate a multiplexed connection
	overdue                    // the same, and waiters have stopped counting on it
)

// A dial belongs to the pool: it may outlive the request that started it.
type dial struct {
	host        *host
	lane        *lane
	state       dialState
	need        dialNeed
	owner       *waiter // the one request that its failure fails
	preconnects int     // calls of Preconnect that wait for it
	promise     int
	started     instant
	answers     uint32 // the host's count of them at the start
	alarm       alarm
	cancelCtx   context.CancelFunc
	tracker     route.Tracker

	done chan struct{}
	err  error // set before done is closed

	inHost, inOrphans, inShared list.Node[dial]
}

func (h *host) atLimit() bool {
	return h.config.MaxConnsPerHost > 0 && h.slots >= h.config.MaxConnsPerHost
}

func (h *host) mayDial(l *lane, now instant) bool {
	strict := h.config.StrictStreams && h.forecast == route.Multiplexed && !h.config.SingleUse
	return !h.atLimit() && !h.resting(now) && !(strict && l.open+l.dials > 0)
}

// streamsPerDial returns how many waiters a new connection is expected to serve.
func (h *host) streamsPerDial() int {
	if h.forecast == route.Exclusive || h.config.SingleUse {
		return 1
	}
	return h.streamLimit
}

// dialsInDoubt returns how many dials l runs side by side before waiters share
// them. If the host is down, each waiter has to learn that from a dial of its
// own, and should not have to wait for all the others to do so first.
func (h *host) dialsInDoubt(l *lane) int {
	if l.open > 0 {
		return 0
	}
	tolerated := 1
	if h.forecast == route.Multiplexed {
		tolerated = 4 // all but one of the connections would be wasted
	}
	return fanOut * (l.failedDials + max(l.overdueDials-tolerated, 0))
}

// startDial starts a dial for l. routes may be nil.
func (h *host) startDial(ctx context.Context, l *lane, routes []route.Route, state dialState, now instant) *dial {
	d := &dial{host: h, lane: l, state: state, started: now, answers: h.history.answers, done: make(chan struct{})}
	if h.forecast != route.Multiplexed || l.failedDials+l.overdueDials > 0 || state == probing {
		d.need = maybeSpare
	}
	d.alarm.set(now+patience, now, d)
	h.dials.PushBack(&d.inHost, d)
	h.slots++
	h.counts.Dials++
	l.dials++
	l.takeTurn()

	t := h.target
	t.Prefer = l.route.Hop
	t.Tracker = &d.tracker
	switch {
	case state == probing:
		t.Routes = []route.Route{l.route}
	case l.route != route.Route{}:
		t.Routes = h.balancer.routes
	default:
		t.Routes = routes
	}
	if state != probing {
		d.setPromise(h.streamsPerDial())
	}
	c := h.newConn()
	ctx, d.cancelCtx = context.WithCancel(context.WithoutCancel(ctx))
	go d.run(ctx, &t, c, state != probing && t.Prefer != route.Hop{})
	return d
}

// newConn returns the connection that the latest dial is to fill, with that dial's slot.
func (h *host) newConn() *Conn {
	return &Conn{host: h, number: h.counts.Dials, holdsSlot: true, limit: 1, announced: unannounced, graceEnds: never, idleLimit: h.config.IdleTimeout}
}

func (d *dial) become(next dialState) {
	h := d.host
	if d.state == ended || d.state == next {
		return
	}
	if d.state == orphaned {
		h.orphans.Remove(&d.inOrphans)
	}
	d.state = next
	switch next {
	case orphaned:
		h.orphans.PushBack(&d.inOrphans, d)
	case ended:
		d.alarm.stop()
		d.setPromise(0)
		d.requeueOwner()
		h.dials.Remove(&d.inHost)
		d.lane.dials--
		d.lane.changed()
	}
}

func (d *dial) setPromise(streams int) {
	d.lane.setPromise(&d.promise, streams)
	if d.inShared.Listed() {
		d.host.sharedDials.Remove(&d.inShared)
	}
	if streams > 1 {
		d.host.sharedDials.PushBack(&d.inShared, d)
	}
}

// adopt makes a queued waiter d's owner, which takes one of the promised streams.
func (d *dial) adopt(w *waiter) {
	d.host.queued.Remove(&w.inHost)
	d.host.dialling.PushBack(&w.inHost, w)
	d.owner = w
	w.dial = d
	d.setPromise(d.promise - 1)
}

func (d *dial) requeueOwner() {
	w := d.owner
	if w == nil {
		return
	}
	d.owner = nil
	w.dial = nil
	d.host.dialling.Remove(&w.inHost)
	d.host.queued.PushFront(&w.inHost, w)
}

// disown lets d run on without its owner, which was served by another connection or gave up.
func (d *dial) disown(served bool) {
	d.requeueOwner()
	// As in net/http, a request does not count on a lone dial that would serve it alone.
	dependable := d.need != overdue && (d.host.streamsPerDial() > 1 || d.host.orphans.Len() > 0)
	switch {
	case served && dependable:
		d.setPromise(d.promise + 1)
	case d.lane.reserved == 0:
		d.setPromise(0) // it was too slow for one request, so the next had better not count on it
	}
	d.orphanIfUnwanted()
}

func (d *dial) orphanIfUnwanted() {
	if d.state == awaited && d.owner == nil && d.preconnects == 0 {
		d.become(orphaned)
	}
}

// cancel stops a running dial. It keeps its slot until it has returned.
func (d *dial) cancel() {
	d.cancelCtx()
	d.become(ended)
}

var errDialAbandoned = &codec.TimeoutError{Text: "sluice: the dial was still unanswered when its request had gone: i/o timeout"}

// giveUp cancels a dial that nobody waits for. It counts as a failure if the host
// has let it down, since a server that drops SYNs gives no other sign.
func (d *dial) giveUp() {
	h := d.host
	if d.need == overdue || d.lane.connectedAt < d.started && d.answers == h.history.answers {
		h.counts.DialFailures++
		go h.pool.emit(d.failure(errDialAbandoned, time.Since(h.epoch)-d.started))
	}
	d.cancel()
}

// cancelOrphans cancels the latest orphans beyond keep. It spares one for each
// queued waiter, who would only start another.
func (h *host) cancelOrphans(keep int) {
	for h.orphans.Len() > keep+h.queued.Len() {
		h.orphans.Back().giveUp()
	}
}

// ring runs each time d has taken another spell of patience.
func (d *dial) ring() {
	h, l := d.host, d.lane
	now := h.lock()
	defer h.unlock(now)
	d.alarm.stop()
	if d.state == ended {
		return
	}
	d.alarm.set(now+patience, now, d)
	// While other dials keep succeeding, the server is only busy, and more would not help.
	if d.need != overdue && d.state != probing && now-l.connectedAt >= patience {
		d.need = overdue
		d.setPromise(0)
		l.overdueDials++
		l.unreserve(fanOut)
		if h.balancer != nil && h.balancer.lookedUp <= d.started {
			h.balancer.lookUp(context.Background()) // the IP may have gone
		}
	}
	if d.state != awaited && now-d.started >= backgroundLimit {
		d.giveUp()
	}
	h.cancelOrphans(maxOrphans)
}

// run dials c. If t's routes are from an earlier look-up, it makes another before it fails.
func (d *dial) run(ctx context.Context, t *route.Target, c *Conn, oldRoutes bool) {
	h, p := d.host, d.host.pool
	err := p.connect(ctx, t, c)
	if err != nil && oldRoutes && ctx.Err() == nil {
		current, _ := p.lookUp(ctx, t) // if it fails, the dial's error says more
		tried := make(map[route.Hop]bool, len(t.Routes))
		for _, r := range t.Routes {
			tried[r.Hop] = true
		}
		t.Routes = slices.DeleteFunc(current, func(r route.Route) bool { return tried[r.Hop] })
		if len(t.Routes) > 0 {
			err = p.connect(ctx, t, c)
		}
	}
	took := time.Since(h.epoch) - d.started
	if err == nil {
		c.multiplexed = c.Codec.Info().Multiplexed
		h.emitMishaps(&d.tracker, took)
		p.emit(Event{Kind: Opened, Address: t.Address, Conn: c, Duration: took})
	} else if ctx.Err() == nil {
		p.emit(d.failure(err, took))
	}

	now := h.lock()
	if d.state != ended { // or the error is only the pool's own cancel
		d.err = err
	}
	if err == nil {
		d.succeed(c, now)
	} else {
		d.fail(now)
	}
	h.unlock(now)
	close(d.done)
}

func (p *Pool) connect(ctx context.Context, t *route.Target, c *Conn) error {
	return p.withFiles(ctx, func() (err error) {
		c.Codec, c.reached, err = p.config.Dial(ctx, t, c)
		return err
	})
}

func (d *dial) fail(now instant) {
	h, l, owner := d.host, d.lane, d.owner
	h.slots--
	if d.state == ended {
		return
	}
	d.cancel()
	h.counts.DialFailures++
	l.failedDials++
	l.unreserve(fanOut)
	l.checkHealth()
	if owner != nil {
		owner.grant.StoppedAt = d.tracker.Step()
		h.resolve(owner, d.err, now)
	}
}

// succeed admits c. The dial's context is not cancelled, since a caller's connection may depend on it.
func (d *dial) succeed(c *Conn, now instant) {
	h, l, owner := d.host, d.lane, d.owner
	if h.balancer != nil {
		l = h.balancer.laneFor(c.reached.Route, d.lane, now)
	}
	l.failedDials = 0
	l.overdueDials = 0
	l.connectedAt = now
	h.learnProtocol(c.multiplexed)
	// An owner that was meant for another lane keeps c, or it would only dial again.
	mayBeSpare := c.multiplexed && d.need != needed && (l == d.lane || owner == nil)
	spare := mayBeSpare && l.newest != nil && l.newest.couldServe(h.waiting())
	cancelled := d.state == ended
	probe := d.state == probing
	unusable := c.reason != "" || !l.listed()
	c.admit(l, now)
	d.become(ended)

	if owner == nil && unusable && !probe && !h.config.SingleUse {
		owner = h.firstWaiter()
	}
	switch {
	case cancelled, owner == nil && h.config.SingleUse:
		c.retire(codec.ByClient, now)
	case spare:
		c.retire(codec.IdleLimit, now)
	case owner != nil && (c.hasRoom() || c.reason != ""):
		// Even a connection that has died already goes to a waiter. The attempt
		// then counts against a retry budget, and dialling cannot go on for ever.
		h.serve(owner, c, now)
	}
	switch {
	case c.reason != "":
		c.retire(c.reason, now)
	case !l.listed():
		c.retire(codec.Rebalanced, now)
	case c.multiplexed:
		l.newest = c
	}
	if c.used {
		c.settle(now)
	} else {
		c.offer(now)
	}
}

func (h *host) learnProtocol(multiplexed bool) {
	if multiplexed {
		h.forecast = route.Multiplexed
		return
	}
	h.forecast = route.Exclusive
	for d := range h.sharedDials.All {
		d.setPromise(0)
	}
}

// couldServe reports whether c has room for n more streams and at least one, now or by its promise.
func (c *Conn) couldServe(n int) bool {
	return c.announced != 0 && c.limit+c.promise-c.streams >= max(n, 1)
}
