package main

import (
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

const (
	pageName   = "performance.md"
	chartName  = "performance.svg"
	tableStart = "<!-- table -->"
	tableEnd   = "<!-- /table -->"
)

// reaches reports whether a ratio, as printed, is at least goal.
func reaches(ratio, goal float64) bool { return math.Round(ratio*100)/100 >= goal }

// overFasthttp returns fasthttp's CPU divided by sluice's, or zero if it did not run.
func (r row) overFasthttp() float64 { return r.of(load.Sluice).GainOver(r.of(fasthttpName)) }

// verdict names what sluice falls short in, if anything.
func (r row) verdict() string {
	var faults []string
	if !reaches(r.of(load.Sluice).Gain, r.goal()) {
		faults = append(faults, "missed")
	}
	if share := r.overFasthttp(); share > 0 && !reaches(share, r.ofFasthttp) {
		faults = append(faults, fmt.Sprintf("under %v of fasthttp", r.ofFasthttp))
	}
	if r.of(load.Sluice).P99Micros > r.of(load.Baseline).P99Micros {
		faults = append(faults, "higher p99")
	}
	if faults == nil {
		return "met"
	}
	return strings.Join(faults, ", ")
}

func printVerdicts(out io.Writer, rows []row) {
	fmt.Fprintf(out, "\nsluice's CPU per request, as times less than %s's and than fasthttp's\n", load.Baseline)
	for _, r := range rows {
		fmt.Fprintf(out, "  %-24s %7s %7s  target %-5s %s\n", r.name, load.FormatGain(r.of(load.Sluice).Gain), load.FormatGain(r.overFasthttp()),
			fmt.Sprint(r.goal(), "×"), r.verdict())
	}
}

// readAroundTable returns the page up to and from the table, with the markers.
func readAroundTable(dir string) (before, after string, err error) {
	name := filepath.Join(dir, pageName)
	page, err := os.ReadFile(name)
	if err != nil {
		return "", "", err
	}
	before, rest, _ := strings.Cut(string(page), tableStart)
	_, after, found := strings.Cut(rest, tableEnd)
	if !found {
		return "", "", fmt.Errorf("%s needs the marker %s and, after it, %s", name, tableStart, tableEnd)
	}
	return before + tableStart, tableEnd + after, nil
}

// writeDocs regenerates the page's tables and the chart.
func writeDocs(dir string, res results) error {
	before, after, err := readAroundTable(dir)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, pageName), []byte(before+markdown(res)+after), 0o666); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, chartName), []byte(chart(res.rows)), 0o666)
}

func markdown(res results) string {
	var out strings.Builder
	line := func(cells ...string) { fmt.Fprintf(&out, "| %s |\n", strings.Join(cells, " | ")) }
	table := func(caption string, heads ...string) {
		fmt.Fprintf(&out, "\n%s\n\n", caption)
		line(heads...)
		fmt.Fprintf(&out, "| --- |%s\n", strings.Repeat(" ---: |", len(heads)-1))
	}
	fmt.Fprintf(&out, "\n\n%s\n", res.setup)

	table("Client CPU per request. A gain is times less CPU than net/http with enough idle connections. The floor is a bare socket on HTTP/1 and h2load on HTTP/2.",
		"Workload", "Callers", "net/http", "sluice", "Gain", "Target", "Gain over DefaultTransport", "fasthttp's gain", "Floor's gain")
	for _, r := range res.rows {
		ours := r.of(load.Sluice)
		line("`"+r.name+"`", fmt.Sprint(r.callers), load.FormatMicros(r.of(load.Baseline).CPUMicros), load.FormatMicros(ours.CPUMicros),
			"**"+load.FormatGain(ours.Gain)+"**", fmt.Sprintf("%v×: %s", r.goal(), r.verdict()), load.FormatGain(ours.GainOver(r.of(load.Default))),
			load.FormatGain(r.of(fasthttpName).Gain), load.FormatGain(max(r.of(socketName).Gain, r.of(h2loadName).Gain)))
	}

	table("The same rounds, as net/http → sluice. Allocations include the caller's and `http.Client`'s.",
		"Workload", "Requests a second", "p50", "p99", "Allocations", "Connections opened", "By DefaultTransport")
	for _, r := range res.rows {
		theirs, ours := r.of(load.Baseline), r.of(load.Sluice)
		counts := func(a, b float64) string { return load.FormatCount(a) + " → " + load.FormatCount(b) }
		times := func(a, b float64) string { return load.FormatMicros(a) + " → " + load.FormatMicros(b) }
		line("`"+r.name+"`", counts(theirs.PerSecond, ours.PerSecond), times(theirs.P50Micros, ours.P50Micros), times(theirs.P99Micros, ours.P99Micros),
			counts(theirs.Allocs, ours.Allocs), counts(theirs.Opened, ours.Opened), load.FormatCount(r.of(load.Default).Opened))
	}

	if len(res.readings) > 0 {
		table("The transport alone.", "Measurement", "net/http", "sluice")
		for _, r := range res.readings {
			line(r.label, r.values[load.Baseline], r.values[load.Sluice])
		}
	}
	return out.String() + "\n"
}
