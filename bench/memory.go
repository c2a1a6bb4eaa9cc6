package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"time"

	"github.com/sluice/sluice/internal/load"
)

var (
	allocFigures     = []figure{{"allocations in a small GET", "%.1f"}}
	idleFigures      = []figure{{"heap and stack of an idle connection", "%.0f B"}, {"goroutines of an idle connection", "%.2f"}}
	idleHTTP2Figures = append(idleFigures, figure{"heap and stack, once it has carried 100 kB each way", "%.0f B"})
	stalledFigures   = []figure{{"heap and stack of a response whose reader has stalled", "%.0f B"}, {"the same once it is closed, and still kept", "%.0f B"}}
	etagFigures      = []figure{{"heap that a kept ETag holds of a 4.8 kB head", "%.0f B"}}
)

// A receiver checks and closes responses, and allocates nothing.
type receiver struct {
	checker load.Checker
	buffer  [32 << 10]byte
}

func (r *receiver) finish(resp *http.Response, size int) error {
	defer resp.Body.Close()
	if err := load.RequireOK(resp.StatusCode); err != nil {
		return err
	}
	r.checker = load.Checker{}
	if err := load.ReadInto(&r.checker, resp.Body, r.buffer[:]); err != nil {
		return err
	}
	return r.checker.End(size)
}

func (r *receiver) fetch(transport http.RoundTripper, req *http.Request, size int) error {
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	return r.finish(resp, size)
}

// ownAllocations counts the allocations of RoundTrip, Read and Close alone, by
// sending one request again and again.
func ownAllocations(ctx context.Context, t *trial) ([]float64, error) {
	req, err := http.NewRequest(http.MethodGet, t.url(t.rig.nginx[t.protocol], smallReply), nil)
	if err != nil {
		return nil, err
	}
	in := new(receiver)
	call := func(uint64) (int, error) { return http.StatusOK, in.fetch(t.transport, req, small) }
	plan := load.Plan{Callers: 1, WarmupCalls: 100, Duration: t.rig.duration}
	result := load.Run(ctx, plan, t.transport.Client(func() load.Call { return call }))
	return []float64{float64(result.Mallocs) / float64(result.Responses)}, requireSuccess(result)
}

// idleCost opens connections by leaving responses unread, lets them all fall
// idle, and sees how much the process has grown.
func idleCost(ctx context.Context, t *trial) ([]float64, error) {
	const conns = 500
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, t.url(t.rig.nginx[t.protocol], smallReply), nil)
	if err != nil {
		return nil, err
	}
	in, responses := new(receiver), make([]*http.Response, conns)
	bytesBefore, goroutinesBefore := footprint()
	for i := range responses {
		responses[i], err = t.transport.RoundTrip(req)
		if err != nil {
			return nil, err
		}
	}
	for _, resp := range responses {
		if err := in.finish(resp, small); err != nil {
			return nil, err
		}
	}
	clear(responses)
	bytes, goroutines := footprint()
	runtime.KeepAlive(in)
	runtime.KeepAlive(responses)

	// Had the transport dropped any, using as many again would dial.
	for range conns {
		resp, err := t.transport.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		defer in.finish(resp, small)
	}
	if opened := t.transport.Opened(); opened != conns {
		return nil, fmt.Errorf("%d connections were opened, want %d", opened, conns)
	}
	return []float64{(bytes - bytesBefore) / conns, (goroutines - goroutinesBefore) / conns}, nil
}

// idleHTTP2Cost opens a connection to each of many hosts, and weighs them idle
// after some concurrent API calls, and again after a download and an upload.
func idleHTTP2Cost(ctx context.Context, t *trial) ([]float64, error) {
	upload := load.Payload(mediumReply.size)
	calls := func(addr string) error {
		call := func() error { return fetch(t.transport, t.url(addr, smallReply), nil, small) }
		if err := call(); err != nil { // alone, so that the rest share its connection
			return err
		}
		_, err := inParallel(10, call)
		return err
	}
	transfers := func(addr string) error {
		return errors.Join(fetch(t.transport, t.url(addr, mediumReply), nil, mediumReply.size), fetch(t.transport, t.url(addr, uploadReply), upload, small))
	}

	var bytes, goroutines []float64
	bytesBefore, goroutinesBefore := footprint()
	// The last pass would dial, had the transport dropped a connection.
	for _, use := range []func(addr string) error{calls, transfers, calls} {
		for i := range h2Hosts {
			if err := errors.Join(ctx.Err(), use(hostAddress(t.rig.nginx[h2], i))); err != nil {
				return nil, err
			}
		}
		bytesNow, goroutinesNow := footprint()
		bytes = append(bytes, (bytesNow-bytesBefore)/h2Hosts)
		goroutines = append(goroutines, (goroutinesNow-goroutinesBefore)/h2Hosts)
	}
	if opened := t.transport.Opened(); opened != h2Hosts {
		return nil, fmt.Errorf("%d connections were opened, want %d", opened, h2Hosts)
	}
	return []float64{bytes[0], goroutines[0], bytes[1]}, nil
}

// stalledCost reads the start of long responses as fast as it can, and stops.
func stalledCost(ctx context.Context, t *trial) ([]float64, error) {
	const count = 100
	responses := make([]*http.Response, 0, count)
	before, _ := footprint()
	for range count {
		resp, err := t.openAndRead(ctx, t.url(t.rig.nginx[t.protocol], largeReply), 2*mB)
		if err != nil {
			return nil, err
		}
		responses = append(responses, resp)
	}
	stalled, _ := footprint()
	for _, resp := range responses {
		resp.Body.Close()
	}
	closed, _ := footprint()
	runtime.KeepAlive(responses)
	return []float64{(stalled - before) / count, (closed - before) / count}, nil
}

// etagCost keeps one header value of each response, as a cache does, and sees
// how much is freed when it lets them go.
func etagCost(ctx context.Context, t *trial) ([]float64, error) {
	const count = 5000
	in, etags := new(receiver), make([]string, count)
	for i := range etags {
		resp, err := t.open(ctx, t.url(t.rig.nginx[t.protocol], longHeadReply))
		if err != nil {
			return nil, err
		}
		if err := in.finish(resp, small); err != nil {
			return nil, err
		}
		etags[i] = resp.Header.Get("Etag")
		if etags[i] == "" {
			return nil, errors.New("a response has no ETag")
		}
	}
	kept, _ := footprint()
	clear(etags)
	dropped, _ := footprint()
	runtime.KeepAlive(etags)
	return []float64{(kept - dropped) / count}, nil
}

// footprint returns the live heap and stacks, and the number of goroutines.
func footprint() (bytes, goroutines float64) {
	time.Sleep(100 * time.Millisecond) // for goroutines and drains that are ending
	for range 3 {                      // a sync.Pool takes two collections to empty
		runtime.GC()
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse), float64(runtime.NumGoroutine())
}
