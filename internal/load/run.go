// Package load sends the same HTTP load through several clients and measures
// what it costs them. It serves cmd/sluice-compare and the benchmark.
package load

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// A Call makes one request and consumes its response. No two calls of a run
// get the same seq.
type Call func(seq uint64) (status int, err error)

// A Client is an HTTP client under load.
type Client struct {
	// NewCall returns a Call for the use of one goroutine.
	NewCall func() Call
	// Opened returns the number of connections opened so far.
	Opened func() int64
	// Close closes the client's connections.
	Close func()
}

// A Plan says how hard and how long to load a client. Unless NewAlarm is set,
// the loop is closed: each caller sends its next request when the previous one
// has ended.
type Plan struct {
	Callers int
	// Rate limits the requests a second of all callers together. Zero means no limit.
	Rate float64
	// NewAlarm, if set, makes the loop open: requests start evenly at Rate,
	// however many are still running. Callers only open the connections.
	NewAlarm func() (Alarm, error)
	// The warm-up is WarmupCalls requests, in which connections open, and
	// then Warmup, in which spare dials finish and the client settles.
	WarmupCalls int
	Warmup      time.Duration
	// Duration is the least time that is measured.
	Duration time.Duration
	// Observe, if set, is called as the measured time starts, and its result
	// as it ends.
	Observe func() (stop func())
}

// Run loads client as planned and closes it. The CPU time and allocations are
// the whole process's, so nothing else may run meanwhile. When ctx ends no
// further request starts.
func Run(ctx context.Context, plan Plan, client Client) Result {
	defer client.Close()
	runtime.GC() // the previous client's garbage is not this one's cost

	r := &run{Plan: plan, epoch: time.Now(), done: make(chan struct{}), stopObserving: func() {}}
	if plan.Rate > 0 {
		r.interval = time.Duration(float64(time.Second) / plan.Rate)
		r.nextSlot = r.interval
	}
	defer context.AfterFunc(ctx, r.stop)()

	// One request goes ahead, so that the rest find an HTTP/2 connection
	// rather than each dialling their own.
	first := client.NewCall()
	r.tally.record(first(r.seq.Add(1)))
	r.advance()

	calls := []Call{first}
	for range plan.Callers - 1 {
		calls = append(calls, client.NewCall())
	}
	if plan.NewAlarm != nil {
		r.runOpenLoop(calls, client.NewCall)
	} else {
		r.runClosedLoop(calls)
	}
	<-r.done

	return Result{
		Responses: r.latency.count(),
		Elapsed:   r.end.time - r.start.time,
		CPU:       r.end.cpu - r.start.cpu,
		Mallocs:   r.end.mallocs - r.start.mallocs,
		P50:       r.latency.quantile(0.50),
		P99:       r.latency.quantile(0.99),
		Opened:    client.Opened(),
		Outcomes:  r.tally.outcomes(),
	}
}

// The stages of a run. The load does not pause between them, since a pause
// would cost a client with few idle slots its connections. Instead a caller
// moves the run on as its request ends, so that even when requests are few and
// long the measured time holds whole ones.
const (
	opening int32 = iota
	warming
	measuring
	finished
)

// run is the state that the callers of one Run share.
type run struct {
	Plan
	epoch    time.Time
	interval time.Duration // between requests, under a rate limit
	done     chan struct{} // closed once end is set

	seq      atomic.Uint64
	stage    atomic.Int32
	stageEnd atomic.Int64 // a time.Duration since epoch
	tally    tally
	latency  histogram

	mu            sync.Mutex // guards what follows, and changes of stage
	nextSlot      time.Duration
	start, end    meters
	stopObserving func()
}

// meters is a reading of the process's running totals.
type meters struct {
	time, cpu time.Duration
	mallocs   uint64
}

func (r *run) readMeters() meters {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return meters{r.now(), ProcessCPU(), m.Mallocs}
}

// now reads only the monotonic clock, at half the cost of time.Now.
func (r *run) now() time.Duration { return time.Since(r.epoch) }

func (r *run) runClosedLoop(calls []Call) {
	var callers sync.WaitGroup
	for _, call := range calls {
		callers.Go(func() { r.work(call) })
	}
	callers.Wait()
}

// work is one caller's closed loop.
func (r *run) work(call Call) {
	for now := r.now(); r.stage.Load() != finished; {
		if r.interval > 0 {
			if !r.pace(now) {
				return
			}
			now = r.now()
		}
		now = r.request(call, now)
		if int64(now) >= r.stageEnd.Load() {
			r.advance()
			now = r.now()
		}
	}
}

// request makes and records a request whose latency counts from start, and
// returns when it ended.
func (r *run) request(call Call, start time.Duration) (end time.Duration) {
	status, err := call(r.seq.Add(1))
	end = r.now()
	r.tally.record(status, err)
	if err == nil && r.stage.Load() == measuring {
		r.latency.add(end - start)
	}
	return end
}

// advance leaves each stage that is over.
func (r *run) advance() {
	r.mu.Lock()
	defer r.mu.Unlock()
	over := func(stage int32) bool { return r.stage.Load() == stage && int64(r.now()) >= r.stageEnd.Load() }
	enter := func(stage int32, length time.Duration) {
		r.stageEnd.Store(int64(r.now() + length))
		r.stage.Store(stage)
	}
	if over(measuring) {
		r.finish()
	}
	if over(opening) && r.seq.Load() >= uint64(r.WarmupCalls) {
		enter(warming, r.Warmup)
	}
	if over(warming) {
		if r.Observe != nil {
			r.stopObserving = r.Observe()
		}
		r.start = r.readMeters()
		enter(measuring, r.Duration)
	}
}

// stop ends the run early.
func (r *run) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.finish()
}

// finish ends the run. The caller holds mu.
func (r *run) finish() {
	if r.stage.Swap(finished) != finished {
		r.end = r.readMeters()
		r.stopObserving()
		close(r.done)
	}
}

// pace waits for the next free slot under the rate limit, and reports whether
// the run is still going. Slots that pass unused are not made up for.
func (r *run) pace(now time.Duration) bool {
	r.mu.Lock()
	slot := max(now, r.nextSlot)
	r.nextSlot = slot + r.interval
	r.mu.Unlock()
	select {
	case <-time.After(slot - now):
		return true
	case <-r.done:
		return false
	}
}
