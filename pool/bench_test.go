package pool

import (
	"context"
	"fmt"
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
// With 10 of them in use it is the pool's work alone; going round all 10,000
// adds the processor's cache misses.
func BenchmarkAcquireRelease(b *testing.B) {
	for _, size := range []struct{ hosts, inUse int }{{10, 10}, {10_000, 10}, {10_000, 10_000}} {
		b.Run(fmt.Sprintf("hosts=%d/used=%d", size.hosts, size.inUse), func(b *testing.B) {
			p, targets := warmPool(b, size.hosts)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				acquireAndRelease(b, p, &targets[i%size.inUse])
			}
		})
	}
}

func TestReuseDoesNotAllocate(t *testing.T) {
	p, targets := warmPool(t, 1)
	if allocs := testing.AllocsPerRun(100, func() { acquireAndRelease(t, p, &targets[0]) }); allocs != 0 {
		t.Errorf("acquire and release allocate %v times", allocs)
	}
}
