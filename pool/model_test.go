package pool

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// TestMain fixes rapid's defaults, which its flags still override: explore
// further with -rapid.seed=0 -rapid.checks=100000.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.steps": "80", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	goleak.VerifyTestMain(m)
}

// TestModel drives a pool through random events, and after each one compares
// it with a model that knows only what callers and peers have seen.
func TestModel(t *testing.T) {
	for name, balance := range map[string]bool{"plain": false, "balanced": true} {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			rapid.SyncTest(t, func(t *rapid.T) {
				m := newModel(t, balance)
				defer m.stop()
				t.Repeat(m.actions())
				if rapid.Bool().Draw(t, "drain before closing") {
					m.drain(t)
				}
				m.close(t)
			})
		}))
	}
}

var (
	errDial   = errors.New("dial failed")
	errLookup = errors.New("look-up failed")
	modelIPs  = []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3")}
)

// A model plays the callers and the network around a pool.
type model struct {
	pool     *Pool
	config   Config
	stubborn bool // dials ignore cancellation
	closed   bool
	settled  time.Time // when it last looked; the grants that it finds next are no older

	mu      sync.Mutex // for what the pool's goroutines touch between steps
	hosts   []*modelHost
	dials   []*modelDial // in progress
	conns   []*modelConn // all that there have been
	waiting []*modelRequest
	holding []*modelRequest
	made    int // requests

	dialEnded map[int]bool // by request
}

type modelHost struct {
	target      route.Target
	ips         []netip.Addr // empty makes look-ups fail
	paused      bool         // a server has allowed no streams at some time
	closedAt    time.Time    // when a connection last closed
	preconnects int          // in progress
}

type modelRequest struct {
	id     int
	host   *modelHost
	waiter *waiter
	conn   *modelConn
	grant  Grant
}

type requestID struct{}

type modelDial struct {
	ctx     context.Context
	host    *modelHost
	target  route.Target
	conn    *Conn
	request int // that started it; zero if none did
	outcome chan error
	made    *modelConn // set before a nil outcome
}

// A modelConn is both the model's record of a connection and its codec.
type modelConn struct {
	codec.Conn
	info   codec.Info
	pooled *Conn
	route  route.Route
	host   *modelHost

	limit, held, grants int
	retired, dead       bool
	closes              int
	events              []EventKind

	opened, idleSince, promisedUntil time.Time
	keepAlive                        time.Duration
	// An HTTP/2 connection that drains for long leaves MaxConnsPerHost between these times.
	countedUntil, uncountedBy time.Time
}

func (c *modelConn) Info() *codec.Info { return &c.info }
func (c *modelConn) Alive() bool       { return !c.dead }
func (c *modelConn) Close()            { c.closes++ }

func newModel(t *rapid.T, balance bool) *model {
	limit := func(name string) int { return rapid.SampledFrom([]int{0, 0, 1, 2, 3}).Draw(t, name) }
	timeout := func(name string) time.Duration {
		return rapid.SampledFrom([]time.Duration{0, time.Second, 10 * time.Second}).Draw(t, name)
	}
	rarely := func(name string) bool { return rapid.IntRange(0, 9).Draw(t, name) == 7 }
	m := &model{stubborn: rarely("stubborn dials"), dialEnded: map[int]bool{}}
	m.config = Config{
		MaxConnsPerHost: limit("MaxConnsPerHost"), MaxQueued: limit("MaxQueued"),
		MaxIdle: limit("MaxIdle"), MaxIdlePerHost: limit("MaxIdlePerHost"),
		IdleTimeout: timeout("IdleTimeout"), MaxLifetime: timeout("MaxLifetime"),
		KeepNoIdle: rarely("KeepNoIdle"), SingleUse: rarely("SingleUse"), StrictStreams: rarely("StrictStreams"),
		Balance: balance, Dial: m.dial, Lookup: m.lookup, Health: route.NewHealth(), OnEvent: m.event,
	}
	forecasts := rapid.SampledFrom([]route.Forecast{route.Exclusive, route.MaybeMultiplexed, route.Multiplexed})
	for _, name := range []string{"a", "b"}[:rapid.IntRange(1, 2).Draw(t, "hosts")] {
		target := route.Target{Address: route.Address{Host: name, Port: "80"}, Forecast: forecasts.Draw(t, "forecast")}
		m.hosts = append(m.hosts, &modelHost{target: target, ips: modelIPs})
	}
	m.pool = New(m.config)
	return m
}

func (m *model) hostAt(addr route.Address) *modelHost {
	return m.hosts[slices.IndexFunc(m.hosts, func(h *modelHost) bool { return h.target.Address == addr })]
}

func (m *model) dial(ctx context.Context, t *route.Target, owner codec.Owner) (codec.Conn, route.Reached, error) {
	d := &modelDial{ctx: ctx, host: m.hostAt(t.Address), target: *t, conn: owner.(*Conn), outcome: make(chan error)}
	d.request, _ = ctx.Value(requestID{}).(int)
	m.mu.Lock()
	m.dials = append(m.dials, d)
	// Goroutines start in any order, but a seed should replay.
	slices.SortStableFunc(m.dials, func(a, b *modelDial) int {
		return cmp.Or(cmp.Compare(a.request, b.request), cmp.Compare(a.target.Host, b.target.Host), a.target.Prefer.IP.Compare(b.target.Prefer.IP), cmp.Compare(a.conn.number, b.conn.number))
	})
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.dials = except(m.dials, d)
		m.dialEnded[d.request] = true
	}()
	cancelled := ctx.Done()
	if m.stubborn {
		cancelled = nil
	}
	select {
	case err := <-d.outcome:
		if err != nil {
			return nil, route.Reached{}, err
		}
		m.config.Health.Clear(d.made.route)
		return d.made, route.Reached{Route: d.made.route}, nil
	case <-cancelled:
		return nil, route.Reached{}, ctx.Err()
	}
}

func routeTo(ip netip.Addr) route.Route {
	return route.Route{Hop: route.Hop{IP: netip.AddrPortFrom(ip, 80)}}
}

func (m *model) lookup(_ context.Context, t *route.Target) (routes []route.Route, err error) {
	for _, ip := range m.hostAt(t.Address).ips {
		routes = append(routes, routeTo(ip))
	}
	if routes == nil {
		return nil, errLookup
	}
	return routes, nil
}

func (m *model) event(e Event) {
	if e.Conn != nil {
		c := e.Conn.Codec.(*modelConn)
		m.mu.Lock()
		defer m.mu.Unlock()
		c.events = append(c.events, e.Kind)
		if e.Kind == Closed {
			c.host.closedAt = time.Now()
		}
	}
}

func except[T comparable](items []T, item T) []T {
	return slices.DeleteFunc(items, func(other T) bool { return other == item })
}

func filter[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}

// pick draws one of items, or skips the action if there are none.
func pick[T any](t *rapid.T, what string, items []T) T {
	if len(items) == 0 {
		t.Skip("no " + what)
	}
	return items[rapid.IntRange(0, len(items)-1).Draw(t, what)]
}

func (m *model) open(keep func(*modelConn) bool) []*modelConn {
	return filter(m.conns, func(c *modelConn) bool { return c.closes == 0 && keep(c) })
}

func anyConn(*modelConn) bool             { return true }
func isMultiplexed(c *modelConn) bool     { return c.info.Multiplexed }
func isUnheld(c *modelConn) bool          { return c.held == 0 }
func isHeldExclusively(c *modelConn) bool { return !isMultiplexed(c) && c.held > 0 }

func (m *model) actions() map[string]func(*rapid.T) {
	return map[string]func(*rapid.T){
		"":        func(t *rapid.T) { m.settle(t, nil) },
		"acquire": func(t *rapid.T) { m.acquire(t, pick(t, "host", m.hosts)) },
		"burst": func(t *rapid.T) {
			h := pick(t, "host", m.hosts)
			for range rapid.IntRange(2, 7).Draw(t, "requests") {
				m.acquire(t, h)
			}
		},
		"release": func(t *rapid.T) {
			m.release(t, pick(t, "holder", m.holding), pick(t, "keep-alive", []time.Duration{0, 0, 700 * time.Millisecond}))
		},
		"release all": func(t *rapid.T) {
			for _, r := range slices.Clone(m.holding) {
				m.release(t, r, 0)
			}
		},
		"cancel":     func(t *rapid.T) { m.cancel(pick(t, "waiter", m.waiting)) },
		"cancel all": m.cancelAll,
		"cancel too late": func(t *rapid.T) {
			r := pick(t, "holder", filter(m.holding, func(r *modelRequest) bool { return r.waiter != nil }))
			m.letGo(r)
			r.waiter.cancel()
		},
		"dial succeeds": m.drawConnect,
		"dials succeed": m.connectAll,
		"dial fails":    m.failDial,
		"GOAWAY":        func(t *rapid.T) { m.retire(pick(t, "connection", m.open(anyConn))) },
		"stream limit": func(t *rapid.T) {
			pick(t, "connection", m.open(isMultiplexed)).setLimit(rapid.IntRange(0, 4).Draw(t, "limit"))
		},
		"peer hangs up":  func(t *rapid.T) { pick(t, "connection", m.open(isUnheld)).dead = true },
		"returning soon": m.promiseReturn,
		"join":           m.join,
		"time passes":    m.sleep,
		"preconnect":     m.preconnect,
		"close idle": func(t *rapid.T) {
			m.pool.CloseIdle()
			m.settle(t, nil)
			if idle := m.open(m.isIdle); len(idle) > 0 {
				t.Fatalf("%d connections are idle after CloseIdle", len(idle))
			}
		},
		"DNS changes": func(t *rapid.T) {
			pick(t, "host", m.hosts).ips = rapid.SliceOfDistinct(rapid.SampledFrom(modelIPs), rapid.ID).Draw(t, "IPs")
		},
	}
}

func (m *model) newRequest(h *modelHost) *modelRequest {
	m.made++
	return &modelRequest{id: m.made, host: h}
}

func (m *model) acquire(t *rapid.T, h *modelHost) {
	r, target, ahead := m.newRequest(h), h.target, len(m.waitersOf(h))
	var g Grant
	w, err := m.pool.enter(context.WithValue(context.Background(), requestID{}, r.id), &target, nil, time.Now(), &g)
	r.waiter = w
	switch {
	case err == ErrQueueFull && exceeds(ahead+1, m.config.MaxQueued):
	case (g.Conn == nil) == (w == nil):
		t.Fatalf("Acquire = %+v, %+v; want a grant or a waiter", g, w)
	case w != nil:
		m.waiting = append(m.waiting, r)
	case ahead > 0:
		t.Fatalf("request %d overtook %d waiters", r.id, ahead)
	default:
		m.granted(t, r, g)
	}
	m.settle(t, nil)
}

func (m *model) join(t *rapid.T) {
	c := pick(t, "connection", filter(m.conns, isMultiplexed))
	if g, ok := c.pooled.lend(route.Address{}); ok {
		if len(m.waitersOf(c.host)) > 0 {
			t.Fatal("a borrower overtook the host's own waiters")
		}
		m.granted(t, m.newRequest(c.host), g)
	}
}

func (m *model) letGo(r *modelRequest) {
	m.holding = except(m.holding, r)
	r.conn.held--
	r.conn.idleSince = time.Now()
	if !isMultiplexed(r.conn) {
		r.conn.promisedUntil = time.Time{}
	}
}

func (m *model) release(t *rapid.T, r *modelRequest, keepAlive time.Duration) {
	before := m.waitersOf(r.host)
	m.letGo(r)
	r.conn.keepAlive = cmp.Or(keepAlive, r.conn.keepAlive)
	evidence := pick(t, "evidence", []Evidence{Answered, Answered, NoEvidence, Silent, Lost})
	why := m.pool.Release(r.grant, Result{Outcome: codec.Outcome{IdleLimit: keepAlive}, Evidence: evidence})
	m.settle(t, nil)
	if why != "" && r.conn.held == 0 && r.conn.closes == 0 {
		t.Fatalf("Release said %q, and the connection stays open", why)
	}
	if m.config.Balance {
		return // a waiter with a dial to one IP may be passed by one that another IP serves
	}
	for i, later := range before {
		// Requests whose dials ended without serving them return to the queue in that order.
		if i > 0 && later.conn != nil && slices.Contains(m.waiting, before[i-1]) && !m.dialEnded[before[i-1].id] {
			t.Fatalf("request %d was served before request %d", later.id, before[i-1].id)
		}
	}
}

func (m *model) cancel(r *modelRequest) {
	m.waiting = except(m.waiting, r)
	r.waiter.cancel()
}

func (m *model) cancelAll(t *rapid.T) {
	for len(m.waiting) > 0 {
		m.cancel(m.waiting[0])
		m.settle(t, nil)
	}
}

func (m *model) drawConnect(t *rapid.T) {
	d := pick(t, "dial", m.dials)
	c := m.newConn(t, d)
	// The codec's reader may report before the dial has returned.
	if isMultiplexed(c) && rapid.Bool().Draw(t, "early settings") {
		c.setLimit(rapid.IntRange(0, 4).Draw(t, "limit"))
	}
	if rapid.IntRange(0, 9).Draw(t, "dead on arrival") == 7 {
		m.retire(c)
	}
	d.outcome <- nil
}

func (m *model) connectAll(t *rapid.T) {
	for made := 0; len(m.dials) > 0; made++ {
		if made > 100+10*m.made {
			t.Fatal("dials succeed and serve nobody")
		}
		d := m.dials[0]
		if c := m.newConn(t, d); isMultiplexed(c) {
			c.setLimit(3)
		}
		d.outcome <- nil
		m.settle(t, nil)
	}
}

// newConn prepares the connection that d is about to return.
func (m *model) newConn(t *rapid.T, d *modelDial) *modelConn {
	forecast := d.host.target.Forecast
	now := time.Now()
	c := &modelConn{pooled: d.conn, host: d.host, limit: 1, opened: now, idleSince: now}
	c.info.Protocol = "HTTP/1.1"
	if forecast == route.Multiplexed || forecast == route.MaybeMultiplexed && rapid.Bool().Draw(t, "multiplexed") {
		c.info = codec.Info{Protocol: pick(t, "protocol", []string{"HTTP/2.0", "HTTP/3.0"}), Multiplexed: true}
		c.promisedUntil = now.Add(patience)
		if d.host.paused {
			c.promisedUntil = now.Add(backgroundLimit) // at most
		}
	}
	c.route.Hop = d.target.Prefer
	switch {
	case d.target.Routes == nil:
		c.route = routeTo(pick(t, "IP", modelIPs))
	case !slices.Contains(d.target.Routes, c.route) || rapid.IntRange(0, 4).Draw(t, "falls back") == 3:
		m.config.Health.Note(c.route, route.Failed)
		c.route = pick(t, "route", d.target.Routes)
	}
	d.made = c
	m.conns = append(m.conns, c)
	return c
}

func (m *model) failDial(t *rapid.T) {
	d := pick(t, "dial", m.dials)
	for _, r := range d.target.Routes {
		m.config.Health.Note(r, route.Failed)
	}
	d.outcome <- errDial
	m.settle(t, errDial)
}

func (m *model) retire(c *modelConn) {
	c.retired = true
	c.pooled.Retire(codec.ByServer, nil)
}

func (c *modelConn) setLimit(n int) {
	if n > 0 {
		c.promisedUntil = time.Time{}
	} else if c.limit > 0 {
		c.promisedUntil = time.Now().Add(backgroundLimit) // at most
	}
	c.limit = n
	c.host.paused = c.host.paused || n == 0
	c.pooled.SetStreamLimit(n, 0)
}

func (m *model) promiseReturn(t *rapid.T) {
	const within = 50 * time.Millisecond
	c := pick(t, "connection", m.open(isHeldExclusively))
	c.promisedUntil = time.Now().Add(within)
	c.pooled.ReturningWithin(within)
}

func (m *model) pass(t *rapid.T, d time.Duration) {
	// Every timer takes its host's lock, so this orders the model's reads before their effects.
	m.pool.Stats()
	time.Sleep(d)
	m.settle(t, nil)
}

func (m *model) sleep(t *rapid.T) {
	d := pick(t, "duration", []time.Duration{10 * time.Millisecond, 300 * time.Millisecond, 600 * time.Millisecond, 6 * time.Second, 31 * time.Second})
	m.pass(t, d)
	if d > 2*patience {
		m.checkOrphans(t, d)
	}
	if d > 2*checkInterval && len(m.open(func(c *modelConn) bool { return c.dead && isUnheld(c) && !isMultiplexed(c) })) > 0 {
		t.Fatal("a dead idle connection was not closed")
	}
}

func (m *model) preconnect(t *rapid.T) {
	h, n := pick(t, "host", m.hosts), rapid.IntRange(0, 6).Draw(t, "connections")
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	h.preconnects++
	go func() {
		defer cancel()
		m.pool.Preconnect(ctx, h.target, n)
		m.mu.Lock()
		defer m.mu.Unlock()
		h.preconnects--
	}()
}

// drain has peers and callers cooperate, and so every waiter must be served.
func (m *model) drain(t *rapid.T) {
	for _, c := range m.open(isMultiplexed) {
		c.setLimit(max(c.limit, 1))
		m.settle(t, nil)
	}
	for rounds := len(m.waiting); len(m.waiting) > 0; rounds-- {
		if rounds < 0 {
			t.Fatalf("%d waiters are never served", len(m.waiting))
		}
		m.pass(t, patience) // dials may be spaced out
		m.connectAll(t)
		for len(m.holding) > 0 {
			m.release(t, m.holding[0], 0)
		}
	}
}

// close closes the pool with whatever is going on, and nothing may be left.
func (m *model) close(t *rapid.T) {
	m.closed = true
	m.pool.Close()
	m.settle(t, ErrClosed)
	m.connectAll(t)
	for len(m.holding) > 0 {
		m.release(t, m.holding[0], 0)
	}
	if _, hosts := m.pool.Stats(); len(m.waiting)+len(m.open(anyConn))+len(hosts) > 0 {
		t.Fatalf("Close left %d waiters, %d connections and %d hosts", len(m.waiting), len(m.open(anyConn)), len(hosts))
	}
}

// stop ends the bubble's goroutines, so that a failure is reported and not a deadlock.
func (m *model) stop() {
	m.pool.Close()
	for synctest.Wait(); len(m.dials) > 0; synctest.Wait() {
		m.dials[0].outcome <- errDial
	}
}
