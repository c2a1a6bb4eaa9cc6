package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// buildWithTimedLocks builds this program with a sync.Mutex that reports its
// holds to a holdTimer, and returns the executable's name. No source of sluice
// or net/http changes.
func (r *rig) buildWithTimedLocks(ctx context.Context) (string, error) {
	program := filepath.Join(r.dir, "timedlocks")
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}
	_, thisFile, _, _ := runtime.Caller(0)
	source := filepath.Dir(thisFile)
	syncDir, err := exec.CommandContext(ctx, "go", "list", "-C", source, "-f", "{{.Dir}}", "sync").Output()
	if err != nil {
		return "", fmt.Errorf("timing locks needs the go command and the source in %s: %w", source, err)
	}
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {
		filepath.Join(strings.TrimSpace(string(syncDir)), "mutex.go"): filepath.Join(source, "testdata/timedlocks/mutex.go"),
		filepath.Join(source, "hook.go"):                              filepath.Join(source, "testdata/timedlocks/hook.go"),
	}})
	if err != nil {
		return "", err
	}
	overlay := filepath.Join(r.dir, "overlay.json")
	if err := os.WriteFile(overlay, replacements, 0o600); err != nil {
		return "", err
	}
	if output, err := exec.CommandContext(ctx, "go", "build", "-C", source, "-overlay", overlay, "-o", program).CombinedOutput(); err != nil {
		return "", fmt.Errorf("building with timed locks: %w\n%s", err, output)
	}
	return program, nil
}

// longHold is the length past which a hold is taken to span a pause of its
// goroutine, for I/O or by the scheduler. Such holds are counted but not timed.
const longHold = 100 * time.Microsecond

var (
	timingHolds atomic.Bool
	newestTimer atomic.Pointer[holdTimer] // heads the list of every mutex's timer
	holdEpoch   = time.Now()
)

// A holdTimer adds up the holds of one mutex, which also guards it.
type holdTimer struct {
	older   *holdTimer
	sites   map[uintptr]*lockSite // by where the mutex was locked
	current *lockSite             // nil if the present hold is not timed
	since   time.Duration
}

func newHoldTimer() *holdTimer { return &holdTimer{sites: map[uintptr]*lockSite{}} }

func (t *holdTimer) Start(lockedAt uintptr) {
	t.current = nil
	if !timingHolds.Load() {
		return
	}
	t.current = t.sites[lockedAt]
	if t.current == nil {
		t.current = new(lockSite)
		t.sites[lockedAt] = t.current
	}
	t.since = time.Since(holdEpoch)
}

func (t *holdTimer) Stop() {
	held := time.Since(holdEpoch) - t.since
	switch {
	case t.current == nil:
	case held > longHold:
		t.current.LongHolds++
	default:
		t.current.Count++
		t.current.Time += held
	}
}

// timerCost returns what an empty hold is timed as.
func timerCost() time.Duration {
	timingHolds.Store(true)
	defer timingHolds.Store(false)
	var samples []float64
	for range 15 {
		t := newHoldTimer()
		for range 1000 {
			t.Start(0)
			t.Stop()
		}
		samples = append(samples, float64(t.sites[0].Time)/float64(t.sites[0].Count))
	}
	return time.Duration(load.Median(samples))
}

// busiestMutexes returns the few mutexes that were held longest in all, less
// cost for each hold.
func busiestMutexes(cost time.Duration) []siteList {
	var mutexes []siteList
	for t := newestTimer.Load(); t != nil; t = t.older {
		sites := siteSet{}
		for pc, site := range t.sites {
			frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
			// A TLS connection's locks are each used by one goroutine at a time.
			if !strings.HasPrefix(frame.Function, "crypto/tls.") {
				site.Time = max(0, site.Time-cost*time.Duration(site.Count))
				sites.add(frame.Function, *site)
			}
		}
		if len(sites) > 0 {
			mutexes = append(mutexes, sites.sorted())
		}
	}
	slices.SortFunc(mutexes, func(a, b siteList) int { return cmp.Compare(b.total(), a.total()) })
	return mutexes[:min(3, len(mutexes))]
}
