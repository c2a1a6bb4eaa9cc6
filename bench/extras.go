package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// An extra is a measurement of something other than CPU per request. It is
// made for the baseline and sluice.
type extra struct {
	name     string
	protocol load.Protocol
	reply    int
	figures  []figure
	// measure returns a value for each of figures.
	measure func(context.Context, *trial) ([]float64, error)
}

// A figure labels one value of an extra.
type figure struct{ label, format string }

var (
	allocFigures = []figure{{"allocations in a small GET", "%.1f"}}
	idleFigures  = []figure{{"heap and stack of an idle connection", "%.0f B"}, {"goroutines of an idle connection", "%.2f"}}
	farFigures   = []figure{{fmt.Sprintf("200 MB download, %v round trip", relayRoundTrip), "%.2f s"}}
)

var extras = []extra{
	{"idle/h1", h1, small, idleFigures, idleCost},
	{"idle/tls", h1s, small, idleFigures, idleCost},
	{"allocs/h1", h1, small, allocFigures, ownAllocations},
	{"allocs/h2", h2, small, allocFigures, ownAllocations},
	{"far/h2", h2, 200 * mB, farFigures, farDownload},
	// HTTP/1 has no window of its own, so this shows what the relay can carry.
	{"far/tls", h1s, 200 * mB, farFigures, farDownload},
}

// maxExtraRounds is enough for figures that hardly vary and take seconds each.
const maxExtraRounds = 3

// A reading is a figure's median for each client, formatted.
type reading struct {
	label  string
	values map[string]string
}

// A trial is one round of an extra, with a new transport.
type trial struct {
	extra
	rig       *rig
	client    string
	transport load.Transport
}

func (r *rig) measureExtra(ctx context.Context, e extra) ([]reading, error) {
	if err := pin(r.cores[:1]); err != nil {
		return nil, err
	}
	readings := make([]reading, len(e.figures))
	for i, f := range e.figures {
		readings[i] = reading{fmt.Sprintf("%s: %s", e.protocol, f.label), map[string]string{}}
	}
	for _, client := range []string{load.Baseline, load.Sluice} {
		if !r.hasPeer(client) {
			continue
		}
		samples := make([][]float64, len(e.figures))
		for range min(r.rounds, maxExtraRounds) {
			t := &trial{e, r, client, load.NewTransport(client, load.Settings{TLS: r.cert.ClientConfig()})}
			values, err := e.measure(ctx, t)
			t.transport.Close()
			if err != nil {
				return nil, fmt.Errorf("%s: %w", client, err)
			}
			for i, v := range values {
				samples[i] = append(samples[i], v)
			}
		}
		for i, f := range e.figures {
			readings[i].values[client] = fmt.Sprintf(f.format, load.Median(samples[i]))
		}
	}
	return readings, nil
}

// get returns a GET of size bytes from the trial's port of server.
func (t *trial) get(ctx context.Context, server load.Addresses, size int) (*http.Request, error) {
	return http.NewRequestWithContext(ctx, http.MethodGet, t.protocol.Origin(server[t.protocol])+load.PayloadPath(size), nil)
}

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
	req, err := t.get(context.Background(), t.rig.nginx, t.reply)
	if err != nil {
		return nil, err
	}
	in := new(receiver)
	call := func(uint64) (int, error) { return http.StatusOK, in.fetch(t.transport, req, t.reply) }
	plan := load.Plan{Callers: 1, WarmupCalls: 100, Duration: t.rig.duration}
	result := load.Run(ctx, plan, t.transport.Client(func() load.Call { return call }))
	return []float64{float64(result.Mallocs) / float64(result.Responses)}, requireSuccess(result)
}

// idleCost opens connections by leaving responses unread, lets them all fall
// idle, and sees how much the process has grown.
func idleCost(ctx context.Context, t *trial) ([]float64, error) {
	const conns = 500
	req, err := t.get(ctx, t.rig.nginx, t.reply)
	if err != nil {
		return nil, err
	}
	in, responses := new(receiver), make([]*http.Response, conns)
	bytesBefore, goroutinesBefore := footprint()
	for i := range responses {
		if responses[i], err = t.transport.RoundTrip(req); err != nil {
			return nil, err
		}
	}
	for _, resp := range responses {
		if err := in.finish(resp, t.reply); err != nil {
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
		defer in.finish(resp, t.reply)
	}
	if opened := t.transport.Opened(); opened != conns {
		return nil, fmt.Errorf("%d connections were opened, want %d", opened, conns)
	}
	return []float64{(bytes - bytesBefore) / conns, (goroutines - goroutinesBefore) / conns}, nil
}

// footprint returns the live heap and stacks, and the number of goroutines.
func footprint() (bytes, goroutines float64) {
	time.Sleep(50 * time.Millisecond) // for goroutines that are on their way out
	for range 3 {                     // a sync.Pool takes two collections to empty
		runtime.GC()
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse), float64(runtime.NumGoroutine())
}

// farDownload times a download through the delaying relay, on a connection
// that has carried one small response.
func farDownload(ctx context.Context, t *trial) ([]float64, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*deadline)
	defer cancel()
	if observe := t.rig.observer(t.client); observe != nil {
		defer observe()()
	}
	var took time.Duration
	for _, size := range []int{small, t.reply} {
		req, err := t.get(ctx, t.rig.relay.Distant, size)
		if err != nil {
			return nil, err
		}
		start := time.Now()
		if err := new(receiver).fetch(t.transport, req, size); err != nil {
			return nil, err
		}
		took = time.Since(start)
	}
	return []float64{took.Seconds()}, nil
}

func printReadings(out io.Writer, readings []reading) {
	for _, r := range readings {
		fmt.Fprintf(out, "  %-48s", r.label)
		for _, client := range load.Transports {
			if value, ok := r.values[client]; ok {
				fmt.Fprintf(out, "  %s %s", client, value)
			}
		}
		fmt.Fprintln(out)
	}
}
