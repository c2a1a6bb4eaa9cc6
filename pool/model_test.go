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
}

type modelHost struct {
	target      route.Target
	ips         []netip.Addr // empty makes look-ups fail
	preconnects int          // in progress
}

type modelRequest struct {
	id     int
	host   *modelHost
	waiter *Waiter
	conn   *modelConn
}

type requestID struct{}

type modelDial struct {
	ctx     context.Context
	host    *modelHost
	target  route.Target
	conn    *Conn
	request int // that started it; zero if none did
	outcome chan error
}

// A modelConn is both the model's record of a connection and its codec.
type modelConn struct {
	codec.Conn
	info   codec.Info
	pooled *Conn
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
	m := &model{stubborn: rarely("stubborn dials")}
	m.config = Config{
		MaxConnsPerHost: limit("MaxConnsPerHost"), MaxQueued: limit("MaxQueued"),
		MaxIdle: limit("MaxIdle"), MaxIdlePerHost: limit("MaxIdlePerHost"),
		IdleTimeout: timeout("IdleTimeout"), MaxLifetime: timeout("MaxLifetime"),
		KeepNoIdle: rarely("KeepNoIdle"), SingleUse: rarely("SingleUse"), StrictStreams: rarely("StrictStreams"),
		Dial: m.dial, OnEvent: m.event,
	}
	if balance {
		m.config.Lookup = m.lookup
	}
	forecasts := rapid.SampledFrom([]route.Forecast{route.ExpectHTTP1, route.MaybeHTTP2, route.ExpectHTTP2})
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

func (m *model) dial(ctx context.Context, t route.Target, c *Conn) error {
	d := &modelDial{ctx: ctx, host: m.hostAt(t.Address), target: t, conn: c, outcome: make(chan error)}
	d.request, _ = ctx.Value(requestID{}).(int)
	m.mu.Lock()
	m.dials = append(m.dials, d)
	// Goroutines start in any order, but a seed should replay.
	slices.SortStableFunc(m.dials, func(a, b *modelDial) int {
		return cmp.Or(cmp.Compare(a.request, b.request), cmp.Compare(a.target.Host, b.target.Host), a.target.Prefer.Compare(b.target.Prefer))
	})
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.dials = except(m.dials, d)
	}()
	if m.stubborn {
		return <-d.outcome
	}
	select {
	case err := <-d.outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m *model) lookup(_ context.Context, t route.Target) ([]netip.Addr, int, error) {
	ips := m.hostAt(t.Address).ips
	if len(ips) == 0 {
		return nil, 0, errLookup
	}
	return slices.Clone(ips), len(ips), nil
}

func (m *model) event(e Event) {
	if e.Conn != nil {
		c := e.Conn.Codec.(*modelConn)
		c.events = append(c.events, e.Kind)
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

func anyConn(*modelConn) bool      { return true }
func isHTTP2(c *modelConn) bool    { return c.pooled.Codec.Info().Multiplexed }
func isUnheld(c *modelConn) bool   { return c.held == 0 }
func isOwnHTTP1(c *modelConn) bool { return !isHTTP2(c) && c.held > 0 }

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
			m.pool.Cancel(r.waiter)
		},
		"dial succeeds": m.drawConnect,
		"dials succeed": m.connectAll,
		"dial fails":    m.failDial,
		"GOAWAY":        func(t *rapid.T) { m.retire(pick(t, "connection", m.open(anyConn))) },
		"stream limit": func(t *rapid.T) {
			pick(t, "connection", m.open(isHTTP2)).setLimit(rapid.IntRange(0, 4).Draw(t, "limit"))
		},
		"peer hangs up":  func(t *rapid.T) { pick(t, "connection", m.open(isUnheld)).dead = true },
		"drop idle":      func(t *rapid.T) { m.pool.DropIdle(pick(t, "connection", m.conns).pooled) },
		"returning soon": m.promiseReturn,
		"join":           m.join,
		"time passes":    m.sleep,
		"preconnect":     m.preconnect,
		"close idle": func(t *rapid.T) {
			m.pool.CloseIdle()
			m.settle(t, nil)
			if idle := m.open(isUnheld); len(idle) > 0 {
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
	g, w := m.pool.enter(context.WithValue(context.Background(), requestID{}, r.id), &target, time.Now())
	switch r.waiter = w; {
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
	c := pick(t, "connection", filter(m.conns, isHTTP2))
	if g, ok := m.pool.Join(c.pooled, time.Now()); ok {
		if len(m.waitersOf(c.host)) > 0 {
			t.Fatal("Join overtook the host's own waiters")
		}
		m.granted(t, m.newRequest(c.host), g)
	}
}

func (m *model) letGo(r *modelRequest) {
	m.holding = except(m.holding, r)
	r.conn.held--
	r.conn.idleSince = time.Now()
	if !isHTTP2(r.conn) {
		r.conn.promisedUntil = time.Time{}
	}
}

func (m *model) release(t *rapid.T, r *modelRequest, keepAlive time.Duration) {
	before := m.waitersOf(r.host)
	m.letGo(r)
	r.conn.keepAlive = cmp.Or(keepAlive, r.conn.keepAlive)
	if why := m.pool.Release(Grant{Conn: r.conn.pooled}, Result{Outcome: codec.Outcome{IdleLimit: keepAlive}}); why == "" && r.conn.closes > 0 {
		t.Fatal("Release closed the connection and gave no reason")
	}
	m.settle(t, nil)
	if m.config.Lookup != nil {
		return // a waiter with a dial to one IP may be passed by one that another IP serves
	}
	for i, later := range before {
		if i > 0 && later.conn != nil && slices.Contains(m.waiting, before[i-1]) {
			t.Fatalf("request %d was served before request %d", later.id, before[i-1].id)
		}
	}
}

func (m *model) cancel(r *modelRequest) {
	m.waiting = except(m.waiting, r)
	m.pool.Cancel(r.waiter)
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
	if isHTTP2(c) && rapid.Bool().Draw(t, "early settings") {
		c.setLimit(rapid.IntRange(0, 4).Draw(t, "limit"))
	}
	if rapid.IntRange(0, 9).Draw(t, "dead on arrival") == 7 {
		m.retire(c)
	}
	d.outcome <- nil
}

func (m *model) connectAll(t *rapid.T) {
	for len(m.dials) > 0 {
		d := m.dials[0]
		if c := m.newConn(t, d); isHTTP2(c) {
			c.setLimit(3)
		}
		d.outcome <- nil
		m.settle(t, nil)
	}
}

// newConn prepares the connection that d is about to return.
func (m *model) newConn(t *rapid.T, d *modelDial) *modelConn {
	forecast := d.host.target.Forecast
	link := &route.Link{HTTP2: forecast == route.ExpectHTTP2 || forecast == route.MaybeHTTP2 && rapid.Bool().Draw(t, "HTTP/2")}
	if ip := d.target.Prefer; ip.IsValid() {
		if rapid.IntRange(0, 4).Draw(t, "falls back") == 3 {
			ip = pick(t, "IP", d.target.IPs)
		}
		link.Route = netip.AddrPortFrom(ip, 80)
	}
	now := time.Now()
	c := &modelConn{pooled: d.conn, host: d.host, limit: 1, opened: now, idleSince: now}
	c.info.Multiplexed = link.HTTP2
	if link.HTTP2 {
		c.promisedUntil = now.Add(patience)
	}
	d.conn.Link, d.conn.Codec = link, c
	m.conns = append(m.conns, c)
	return c
}

func (m *model) failDial(t *rapid.T) {
	pick(t, "dial", m.dials).outcome <- errDial
	m.settle(t, errDial)
}

func (m *model) retire(c *modelConn) {
	c.retired = true
	c.pooled.Retire(codec.ByServer)
}

func (c *modelConn) setLimit(n int) {
	c.limit, c.promisedUntil = n, time.Time{}
	c.pooled.SetStreamLimit(n, 0)
}

func (m *model) promiseReturn(t *rapid.T) {
	const within = 50 * time.Millisecond
	c := pick(t, "connection", m.open(isOwnHTTP1))
	c.promisedUntil = time.Now().Add(within)
	c.pooled.ReturningWithin(within)
}

func (m *model) sleep(t *rapid.T) {
	d := pick(t, "duration", []time.Duration{10 * time.Millisecond, 300 * time.Millisecond, 600 * time.Millisecond, 6 * time.Second, 31 * time.Second})
	// Every timer takes the pool's lock, so this orders the model's reads before their effects.
	m.pool.Knows(route.Address{})
	time.Sleep(d)
	m.settle(t, nil)
	if d > patience {
		m.checkOrphans(t, d)
	}
	if d > 2*probeInterval && len(m.open(func(c *modelConn) bool { return c.dead && isUnheld(c) && !isHTTP2(c) })) > 0 {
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
	for _, c := range m.open(isHTTP2) {
		c.setLimit(max(c.limit, 1))
		m.settle(t, nil)
	}
	for rounds := len(m.waiting); len(m.waiting) > 0; rounds-- {
		if rounds < 0 {
			t.Fatalf("%d waiters are never served", len(m.waiting))
		}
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
	if _, hosts := m.pool.Stats(); len(m.waiting)+len(m.open(anyConn))+len(hosts) > 0 || !m.pool.sweepAt.IsZero() {
		t.Fatalf("Close left %d waiters, %d connections, %d hosts and a sweep at %v", len(m.waiting), len(m.open(anyConn)), len(hosts), m.pool.sweepAt)
	}
}

// stop ends the bubble's goroutines, so that a failure is reported and not a deadlock.
func (m *model) stop() {
	m.pool.Close()
	for synctest.Wait(); len(m.dials) > 0; synctest.Wait() {
		m.dials[0].outcome <- errDial
	}
}
