package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"time"

	pprofile "github.com/google/pprof/profile"
)

// manyProcs is the GOMAXPROCS of the mutex profile, whatever the machine has.
const manyProcs = 32

// locks returns the extra that shows how far locks let a workload scale.
func locks(name, workload string) extra {
	return extra{
		name: name, twoCores: true, once: true,
		figures: []figure{
			{fmt.Sprintf("wait for mutexes in a request, at GOMAXPROCS=%d", manyProcs), "%.1f µs"},
			{"hold of the busiest mutex in a request, on one core", "%.0f ns"},
			{"its share of the request's CPU", "%.2f%%"},
			{"the ceiling that it sets, in requests a second", "%.3g million"},
		},
		measure: func(ctx context.Context, t *trial) ([]float64, error) { return t.measureLocks(ctx, workload) },
	}
}

func (t *trial) measureLocks(ctx context.Context, workload string) ([]float64, error) {
	timedBuild, err := t.rig.buildWithTimedLocks(ctx)
	if err != nil {
		return nil, err
	}
	waits, err := t.rig.roundInChild("", roundOrder{Workload: workload, Client: t.client, Probe: contention})
	if err != nil {
		return nil, err
	}
	held, err := t.rig.roundInChild(timedBuild, roundOrder{Workload: workload, Client: t.client, Probe: holds})
	if err != nil {
		return nil, err
	}
	if len(held.Locks) == 0 {
		return nil, errors.New("no mutex was timed")
	}

	fmt.Fprintf(&t.details, "  %s: waits in a request, by where the mutex was unlocked\n", t.client)
	t.listSites(waits, waits.Locks[0])
	for i, sites := range held.Locks {
		if i == 0 || held.share(sites) >= 0.1 {
			fmt.Fprintf(&t.details, "  %s: one mutex, held for %.2f%% of a request's CPU, by where it was locked\n", t.client, held.share(sites))
			t.listSites(held, sites)
		}
	}
	wait := waits.perRequest(waits.Locks[0].total())
	hold := held.perRequest(held.Locks[0].total())
	return []float64{wait / 1000, hold, held.share(held.Locks[0]), 1000 / hold}, nil
}

// share returns the time at sites as a percentage of the round's CPU time.
func (r roundReport) share(sites siteList) float64 {
	return 100 * float64(sites.total()) / float64(r.CPU)
}

// perRequest returns a request's part of total, in nanoseconds.
func (r roundReport) perRequest(total time.Duration) float64 {
	return float64(total) / float64(r.Responses)
}

func (t *trial) listSites(r roundReport, sites siteList) {
	const most = 5
	for _, site := range sites[:min(most, len(sites))] {
		fmt.Fprintf(&t.details, "  %10.0f ns %7.3f times  %s", r.perRequest(site.Time), float64(site.Count)/float64(r.Responses), site.Function)
		if site.LongHolds > 0 {
			fmt.Fprintf(&t.details, " (%d holds over %v left out)", site.LongHolds, longHold)
		}
		fmt.Fprintln(&t.details)
	}
}

// A probe is what a round in a child finds out about locks.
type probe string

const (
	contention probe = "contention" // a mutex profile at manyProcs
	holds      probe = "holds"      // needs buildWithTimedLocks
)

// attach returns the round's load.Plan.Observe, and a function to call after
// the round for what was found.
func (p probe) attach() (observe func() (stop func()), locks func() []siteList) {
	switch p {
	case contention:
		runtime.GOMAXPROCS(manyProcs)
		return func() func() {
			runtime.SetMutexProfileFraction(1)
			return func() { runtime.SetMutexProfileFraction(0) }
		}, func() []siteList { return []siteList{contendedSites()} }
	case holds:
		cost := timerCost()
		return func() func() {
			timingHolds.Store(true)
			return func() { timingHolds.Store(false) }
		}, func() []siteList { return busiestMutexes(cost) }
	}
	return nil, func() []siteList { return nil }
}

// A lockSite is a function that uses a mutex, with its waits or its holds.
type lockSite struct {
	Function         string
	Time             time.Duration
	Count, LongHolds int64
}

// A siteList has the costliest site first.
type siteList []lockSite

func (l siteList) total() (total time.Duration) {
	for _, site := range l {
		total += site.Time
	}
	return total
}

// A siteSet sums lockSites by function.
type siteSet map[string]lockSite

func (s siteSet) add(function string, more lockSite) {
	sum := s[function]
	s[function] = lockSite{path.Base(function), sum.Time + more.Time, sum.Count + more.Count, sum.LongHolds + more.LongHolds}
}

func (s siteSet) sorted() siteList {
	return slices.SortedFunc(maps.Values(s), func(a, b lockSite) int { return cmp.Compare(b.Time, a.Time) })
}

// unlocking matches the frames between a function and its release of a mutex.
var unlocking = regexp.MustCompile(`^(internal/sync\.|sync\.|runtime\.deferreturn)`)

// contendedSites sums up the mutex profile. It leaves out the runtime's own
// locks, whose waits come of having more threads than cores, and the load's.
func contendedSites() siteList {
	var encoded bytes.Buffer
	pprof.Lookup("mutex").WriteTo(&encoded, 0)
	parsed, err := pprofile.Parse(&encoded)
	if err != nil {
		panic(err) // the runtime wrote it
	}
	sites := siteSet{}
	for _, sample := range parsed.Sample {
		var stack []string
		for _, location := range sample.Location {
			for _, line := range location.Line {
				stack = append(stack, line.Function.Name)
			}
		}
		caller := slices.IndexFunc(stack, func(function string) bool { return !unlocking.MatchString(function) })
		if caller > 0 && !strings.Contains(stack[caller], "/internal/load.") {
			sites.add(stack[caller], lockSite{Count: sample.Value[0], Time: time.Duration(sample.Value[1])})
		}
	}
	return sites.sorted()
}
