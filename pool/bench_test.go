package pool

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// warmPool returns a pool with one idle connection to each of its targets.
func warmPool(tb testing.TB, hosts int) (*Pool, []route.Target) {
	p := New(Config{IdleTimeout: 5 * time.Minute, Dial: func(context.Context, *route.Target, codec.Owner) (codec.Conn, route.Reached, error) {
		return new(modelConn), route.Reached{}, nil
	}})
	tb.Cleanup(func() { <-p.Close() })
	targets := make([]route.Target, hosts)
	for i := range targets {
		targets[i].Address = route.Address{Host: fmt.Sprintf("host%05d.example.test", i), Port: "443", TLS: true}
		if err := p.Preconnect(tb.Context(), targets[i], 1); err != nil {
			tb.Fatal(err)
		}
	}
	return p, targets
}

func acquireAndRelease(tb testing.TB, p *Pool, t *route.Target) {
	g, _ := p.Acquire(context.Background(), t, time.Now())
	if g.Conn == nil {
		tb.Fatal("no idle connection")
	}
	p.Release(g, Result{})
}

// BenchmarkAcquireRelease shows what other hosts in the pool cost a request.
// With 10 of them in use it is the pool's work alone; going round thousands
// adds the processor's cache misses.
func BenchmarkAcquireRelease(b *testing.B) {
	many := min(10_000, New(Config{}).maxIdle())
	for _, size := range []struct{ hosts, inUse int }{{10, 10}, {many, 10}, {many, many}} {
		b.Run(fmt.Sprintf("hosts=%d/used=%d", size.hosts, size.inUse), func(b *testing.B) {
			p, targets := warmPool(b, size.hosts)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				acquireAndRelease(b, p, &targets[i%size.inUse])
			}
		})
	}
}

// BenchmarkBurst shows that the cost of a waiter does not grow with their number.
func BenchmarkBurst(b *testing.B) {
	for _, burst := range []burst{
		{name: "exclusive", ips: 1},
		{name: "100 streams", ips: 1, streams: 100},
		{name: "5 streams", ips: 1, streams: 5},
		{name: "100 streams to 300 IPs", ips: 300, streams: 100},
		{name: "host down", ips: 1, streams: 100, err: errors.ErrUnsupported},
	} {
		for _, waiters := range []int{5_000, 50_000} {
			b.Run(fmt.Sprintf("%s/%d", burst.name, waiters), func(b *testing.B) {
				for b.Loop() {
					burst.run(b, waiters)
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*waiters), "ns/waiter")
			})
		}
	}
}

type burst struct {
	name         string
	ips, streams int
	err          error // of every dial
}

// run queues waiters before any dial ends, and holds every grant until all are served.
func (s burst) run(b *testing.B, waiters int) {
	queued := make(chan struct{})
	config := Config{Balance: s.ips > 1, Health: route.NewHealth()}
	config.Lookup = func(context.Context, *route.Target) (routes []route.Route, _ error) {
		for i := range s.ips {
			routes = append(routes, routeTo(netip.AddrFrom4([4]byte{127, 1, byte(i >> 8), byte(i)})))
		}
		return routes, nil
	}
	config.Dial = func(_ context.Context, t *route.Target, owner codec.Owner) (codec.Conn, route.Reached, error) {
		<-queued
		if s.streams > 0 && s.err == nil {
			go owner.SetStreamLimit(s.streams, 0)
		}
		return &modelConn{info: codec.Info{Multiplexed: s.streams > 0}}, route.Reached{Route: route.Route{Hop: t.Prefer}}, s.err
	}
	p := New(config)
	var target route.Target
	if s.streams > 0 {
		target.Forecast = route.MaybeMultiplexed
	}
	all := make([]*waiter, waiters)
	for i := range all {
		all[i], _ = p.enter(b.Context(), &target, nil, time.Now(), new(Grant))
	}
	close(queued)
	for _, w := range all {
		<-w.ready
		if w.err != s.err {
			b.Fatal(w.err)
		}
	}
	for _, w := range all {
		if w.err == nil {
			p.Release(w.grant, Result{Evidence: Answered})
		}
	}
	<-p.Close()
}

func TestReuseDoesNotAllocate(t *testing.T) {
	p, targets := warmPool(t, 1)
	if allocs := testing.AllocsPerRun(100, func() { acquireAndRelease(t, p, &targets[0]) }); allocs != 0 {
		t.Errorf("acquire and release allocate %v times", allocs)
	}
}
