package soak

import (
	"context"
	"flag"
	"log/slog"
	"maps"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice"
	"go.uber.org/goleak"
)

var (
	requests = flag.Int("requests", 14_000, "how many requests the soak sends")
	seed     = flag.Uint64("seed", 1, "the seed of the soak's requests and faults")

	slowRequests = flag.Int("slow-requests", 2000, "how many requests the slow soak sends")
	longestPause = flag.Duration("pause", 700*time.Millisecond, "the longest time for which the slow soak is stopped")
)

const (
	callers      = 16  // in each lane
	restartEvery = 700 // requests
	calmRequests = 50  // in each lane, once the faults have stopped
	maxFailures  = 20
	heapSlack    = 2 << 20 // the runtime keeps some of what it grew
	watchdog     = time.Minute
)

// A soak is one run.
type soak struct {
	t        *testing.T
	seed     uint64
	records  []record // by token
	tally    tally
	failures atomic.Int64
	finished atomic.Int64
}

// A record is what became of one request.
type record struct {
	runs   atomic.Int32 // by the server
	unsent bool         // by the client's account
}

// A tally counts events by name.
type tally struct {
	mu     sync.Mutex
	counts map[string]uint64
}

func (t *tally) add(event string) { t.addN(event, 1) }

func (t *tally) addN(event string, n uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[event] += n
}

func (s *soak) fail(format string, args ...any) {
	if s.failures.Add(1) <= maxFailures {
		s.t.Errorf(format, args...)
	}
}

// TestSoak breaks connections and restarts servers. Requests may fail, but no
// answer may be wrong and nothing may leak.
func TestSoak(t *testing.T) {
	s := runSoak(t, *requests, (*soak).runFaultyLane)
	s.report(string(split), string(stall), string(reset), string(truncate), "restarts", "retries", "leaks reclaimed", "errors")
}

// A laneRunner sends the n requests whose tokens start at first, and drains tr.
type laneRunner func(s *soak, l lane, tr *sluice.Transport, first, n int)

// runSoak shares requests out among the lanes, and checks what they leave behind.
// Each of nuisances runs beside the lanes, until its context ends.
func runSoak(t *testing.T, requests int, runLane laneRunner, nuisances ...func(*soak, context.Context)) *soak {
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.DiscardHandler)) // bodies are leaked on purpose

	perLane := (requests+len(lanes)-1)/len(lanes) + calmRequests
	s := &soak{t: t, seed: *seed, records: make([]record, perLane*len(lanes)), tally: tally{counts: map[string]uint64{}}}
	goroutines, sockets, heap := goleak.IgnoreCurrent(), openSockets(), liveHeap()

	// The transports are not closed, which would hide what they had lost track of.
	transports := make([]*sluice.Transport, len(lanes))
	var running sync.WaitGroup
	for i, l := range lanes {
		transports[i] = l.newTransport()
		running.Go(func() { runLane(s, l, transports[i], i*perLane, perLane) })
	}
	ctx, stop := context.WithCancel(t.Context())
	var annoying sync.WaitGroup
	for _, nuisance := range nuisances {
		annoying.Go(func() { nuisance(s, ctx) })
	}
	s.watch(&running)
	stop()
	annoying.Wait()

	for token := range s.records {
		if r := &s.records[token]; r.unsent && r.runs.Load() > 0 {
			s.fail("request %d was run, though its error was Unsent", token)
		}
	}
	goleak.VerifyNone(t, goroutines)
	socketsAfter, heapAfter := openSockets(), liveHeap()
	if socketsAfter != sockets {
		t.Errorf("%d sockets are open, and %d were at the start", socketsAfter, sockets)
	}
	if heapAfter > heap+heapSlack {
		t.Errorf("the heap grew from %d to %d KiB", heap>>10, heapAfter>>10)
	}
	runtime.KeepAlive(transports)
	t.Logf("seed %d, %d requests; sockets %d then %d; heap %d then %d KiB", s.seed, s.finished.Load(), sockets, socketsAfter, heap>>10, heapAfter>>10)
	return s
}

// report logs the tally, and fails a run that was too tame or too broken to show anything.
func (s *soak) report(mustHave ...string) {
	counts := s.tally.counts
	for _, event := range slices.Sorted(maps.Keys(counts)) {
		s.t.Logf("%9d %s", counts[event], event)
	}
	for _, event := range mustHave {
		if counts[event] == 0 {
			s.t.Errorf("the run had no %s", event)
		}
	}
	if counts["answers"] < 3*counts["errors"] {
		s.t.Error("more than a quarter of the requests failed")
	}
}

// watch waits for the lanes, and ends the process if they stop making progress.
func (s *soak) watch(lanes *sync.WaitGroup) {
	done := make(chan struct{})
	go func() {
		lanes.Wait()
		close(done)
	}()
	for seen, since := int64(0), time.Now(); time.Since(since) < watchdog; {
		select {
		case <-done:
			return
		case <-time.After(50 * time.Millisecond):
		}
		if now := s.finished.Load(); now > seen {
			seen, since = now, time.Now()
		} else {
			runtime.GC() // leaked bodies may hold every connection, with nobody left to allocate
		}
	}
	pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
	panic("hang: the soak has stopped making progress")
}

// share calls send for each number below n, from many goroutines, and tallies the results.
func (s *soak) share(n int, send func(i int) error) {
	var next atomic.Int64
	var calling sync.WaitGroup
	for range callers {
		calling.Go(func() {
			for s.failures.Load() < maxFailures {
				i := int(next.Add(1)) - 1
				if i >= n {
					return
				}
				if err := send(i); err != nil {
					s.tally.add("errors")
				} else {
					s.tally.add("answers")
				}
				s.finished.Add(1)
			}
		})
	}
	calling.Wait()
}

// runFaultyLane is a laneRunner. Its last requests meet no faults, and must succeed.
func (s *soak) runFaultyLane(l lane, tr *sluice.Transport, first, n int) {
	o := startOrigin(l, s)
	defer o.stop()
	r := startRelay(o, breakingLink, s.seed+uint64(first), &s.tally)
	defer r.stop()
	url := l.url(r.listener.Addr().String())

	s.share(n-calmRequests, func(i int) error {
		if i%restartEvery == restartEvery-1 {
			s.tally.add("restarts")
			o.restart(i/restartEvery%2 == 0)
		}
		return s.call(tr, url, newExchange(s.seed, first+i))
	})

	r.calm.Store(true)
	s.drain(tr)
	for token := first + n - calmRequests; token < first+n; token++ {
		x := newExchange(s.seed, token)
		x.ending = readAll
		if x.framing == beforeUpload {
			continue // the server may reset the connection, and the relay then loses the answer
		}
		if err := s.call(tr, url, x); err != nil {
			s.fail("%s: request %d failed with no fault: %v", l.name, token, err)
		}
		s.finished.Add(1)
	}
	s.drain(tr)
	stats := tr.Stats().Total
	s.tally.addN("retries", stats.Retries)
	s.tally.addN("leaks reclaimed", stats.Leaks)
}

// drain waits until tr has let go of everything. If it never does, watch reports it.
func (s *soak) drain(tr *sluice.Transport) {
	for holdsAnything(tr.Stats().Total) {
		tr.CloseIdleConnections()
		time.Sleep(5 * time.Millisecond)
	}
}

func holdsAnything(c sluice.Counts) bool {
	var none sluice.ConnCounts
	return c.HTTP1 != none || c.HTTP2 != none || len(c.Other)+c.Dialing+c.Streams+c.Waiting > 0
}

// openSockets counts the process's sockets where /proc lists them, and is 0 elsewhere.
func openSockets() (n int) {
	files, _ := os.ReadDir("/proc/self/fd")
	for _, f := range files {
		if target, _ := os.Readlink("/proc/self/fd/" + f.Name()); strings.HasPrefix(target, "socket:") {
			n++
		}
	}
	return n
}

func liveHeap() uint64 {
	runtime.GC() // twice, which empties every sync.Pool
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.HeapAlloc
}
