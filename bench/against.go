package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// A roundOrder asks a build of this program for one round of sluice, against
// servers that are already running.
type roundOrder struct {
	Workload        string
	Duration        time.Duration
	Cores           []int
	Dir             string
	Cert            load.Certificate
	Nginx, GoServer load.Addresses
	Relay           relayAddresses
}

// roundChild runs one round. Each gets a new process, since a process keeps
// the luck of its memory layout for as long as it lives.
var roundChild = load.Child[roundOrder, load.Result]{Role: "round", Listen: runOrder}

func runOrder(o roundOrder) (load.Result, error) {
	i := slices.IndexFunc(workloads, func(w workload) bool { return w.name == o.Workload })
	if i < 0 {
		return load.Result{}, fmt.Errorf("this build has no workload %s", o.Workload)
	}
	r := &rig{options: &options{duration: o.Duration}, cores: o.Cores, dir: o.Dir, cert: o.Cert, nginx: o.Nginx, goServer: o.GoServer, relay: o.Relay}
	j, err := r.prepare(workloads[i])
	if err != nil {
		return load.Result{}, err
	}
	result, err := transportRound(load.Sluice)(context.Background(), j)
	if err != nil {
		return result, err
	}
	return result, requireSuccess(result)
}

// build returns the contender for a program; the empty name means this one.
func (r *rig) build(name, program string, w workload) load.Contender {
	child := roundChild
	child.Program = program
	return load.Contender{Name: name, Round: func() (load.Result, error) {
		result, stop, err := child.Start(roundOrder{w.name, r.duration, r.cores, r.dir, r.cert, r.nginx, r.goServer, r.relay})
		if err == nil {
			stop()
		}
		return result, err
	}}
}

// compareBuilds prints how the other build's CPU per request compares with this one's.
func (r *rig) compareBuilds(ctx context.Context, out io.Writer) error {
	fmt.Fprintf(out, "\nCPU per request. A ratio above 1 means that %s costs more than this build.\n", r.against)
	const format = "  %-24s %9s %9s %6s %14s %14s %12s\n"
	fmt.Fprintf(out, format, "workload", "this", "other", "ratio", "95% interval", "middle half", "allocations")
	for _, w := range r.workloads {
		builds, err := load.Compare(ctx, []load.Contender{r.build("this build", "", w), r.build(r.against, r.against, w)}, r.rounds)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		this, other := builds[0], builds[1]
		ratios := slices.Sorted(slices.Values(this.GainsOver(other)))
		fmt.Fprintf(out, format, w.name, load.FormatMicros(this.CPUMicros), load.FormatMicros(other.CPUMicros),
			fmt.Sprintf("%.3f", load.Median(ratios)), span(ratios, outsideInterval(len(ratios))), span(ratios, len(ratios)/4),
			load.FormatCount(this.Allocs)+", "+load.FormatCount(other.Allocs))
	}
	return nil
}

// outsideInterval returns how many of n sorted samples lie on each side of the
// 95% confidence interval of their median, by the sign test. It is negative if
// they are too few to give one.
func outsideInterval(n int) int {
	return int(math.Floor((float64(n) - 1 - 1.96*math.Sqrt(float64(n))) / 2))
}

// span formats the range of sorted, without the first and last few.
func span(sorted []float64, few int) string {
	if few < 0 || len(sorted) == 0 {
		return "-"
	}
	return fmt.Sprintf("%.3f–%.3f", sorted[few], sorted[len(sorted)-1-few])
}
