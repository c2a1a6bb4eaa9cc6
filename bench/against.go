package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/sluice/sluice/internal/load"
)

// build returns the contender for a program; the empty name means this one.
func (r *rig) build(name, program string, w workload) load.Contender {
	return load.Contender{Name: name, Round: func() (load.Result, error) {
		report, err := r.roundInChild(program, roundOrder{Workload: w.name})
		return report.Result, err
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
