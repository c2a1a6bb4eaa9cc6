package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// burst returns the extra that starts size HTTP/2 requests at once, to a host
// that has streamLimit and one connection open.
func burst(name string, size int, balanced bool) extra {
	return extra{
		name: name, protocol: h2, twoCores: true, balanced: balanced, once: size > 5000,
		figures: []figure{
			{fmt.Sprintf("client CPU for %d requests at once", size), "%.2f s"},
			{"time until the last has ended", "%.2f s"},
			{"requests that failed", "%.0f"},
			{"connections opened", "%.0f"},
			{"slowest request to another host", "%.0f ms"},
			{"the same through a second transport", "%.0f ms"},
		},
		measure: func(_ context.Context, t *trial) ([]float64, error) { return t.sendBurst(size) },
	}
}

func (t *trial) sendBurst(size int) ([]float64, error) {
	addr := t.rig.nginx[h2Limited]
	if t.balanced {
		addr = withHost(addr, load.BalancedHost)
	}
	if baseline, ok := t.transport.RoundTripper.(*http.Transport); ok {
		// With no limit it dials for each request that finds no room, and runs out of files.
		baseline.MaxConnsPerHost = size / streamLimit
	}
	url := t.url(addr, smallReply)
	otherURL := t.url(t.rig.nginx[h2], smallReply)
	// The second transport shares only the process with the burst, so its
	// latency is the wait for Go's scheduler, which no transport can avoid.
	second := t.newTransport()
	defer second.Close()
	err := errors.Join(fetch(t.transport, url, nil, small), fetch(t.transport, otherURL, nil, small), fetch(second, otherURL, nil, small))
	if err != nil {
		return nil, err
	}
	runtime.GC()

	defer t.profile()()
	openedBefore := t.transport.Opened()
	stopBystander := startBystander(t.transport, otherURL)
	stopControl := startBystander(second, otherURL)
	cpuBefore := load.ProcessCPU()
	start := time.Now()
	failed, failure := inParallel(size, func() error { return fetch(t.transport, url, nil, small) })
	took := time.Since(start)
	cpu := load.ProcessCPU() - cpuBefore
	slowest, bystanderErr := stopBystander()
	slowestControl, controlErr := stopControl()
	if failed > 0 {
		fmt.Fprintf(&t.details, "  one of %s's failures: %s\n", t.client, load.Describe(failure))
	}
	opened := t.transport.Opened() - openedBefore
	return []float64{cpu.Seconds(), took.Seconds(), float64(failed), float64(opened), milliseconds(slowest), milliseconds(slowestControl)},
		errors.Join(bystanderErr, controlErr)
}

// startBystander sends a request every few milliseconds until it is stopped.
func startBystander(transport http.RoundTripper, url string) (stop func() (slowest time.Duration, err error)) {
	const pause = 5 * time.Millisecond
	var (
		slowest time.Duration
		err     error
		stopped atomic.Bool
		running sync.WaitGroup
	)
	running.Go(func() {
		for err == nil && !stopped.Load() {
			// A late wake-up counts too, or a stall between requests would go unseen.
			due := time.Now().Add(pause)
			time.Sleep(pause)
			err = fetch(transport, url, nil, small)
			slowest = max(slowest, time.Since(due))
		}
	})
	return func() (time.Duration, error) {
		stopped.Store(true)
		running.Wait()
		return slowest, err
	}
}
