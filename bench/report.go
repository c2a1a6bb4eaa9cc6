package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

const (
	summaryPage = "performance.md"
	fullPage    = "benchmarks.md"
	chartName   = "performance.svg"
	tableStart  = "<!-- table -->"
	tableEnd    = "<!-- /table -->"
)

// headlines are the rows that the summary page and the chart show.
var headlines = []struct{ name, title string }{
	{"h1/get", "HTTP/1.1 GET, saturated"},
	{"tls/get", "HTTPS GET, saturated"},
	{"h2/get", "HTTP/2 GET, saturated"},
	{"h2/post", "HTTP/2 POST, saturated"},
	{"tls/open-2k", "HTTPS GET, 2,000 a second"},
	{"tls/open-10k", "HTTPS GET, 10,000 a second"},
	{"h2/open-2k", "HTTP/2 GET, 2,000 a second"},
	{"h2/open-10k", "HTTP/2 GET, 10,000 a second"},
	{"h1/proxy-process", "Whole reverse proxy, HTTP/1.1 backend"},
	{"h2/proxy-process", "Whole reverse proxy, HTTP/2 backend"},
	{"tls/down-100MB", "HTTPS download of 100 MB"},
	{"tls/new-conn", "HTTPS GET on a new connection"},
}

type headlineRow struct {
	row
	title string
}

// headlineRows returns those of the headlines that are among rows.
func headlineRows(rows []row) (leading []headlineRow) {
	for _, h := range headlines {
		for _, r := range rows {
			if r.name == h.name {
				leading = append(leading, headlineRow{r, h.title})
			}
		}
	}
	return leading
}

// reaches reports whether a ratio, as printed, is at least goal.
func reaches(ratio, goal float64) bool { return math.Round(ratio*100)/100 >= goal }

// overFasthttp returns fasthttp's CPU divided by sluice's, or zero if it did not run.
func (r row) overFasthttp() float64 { return r.of(load.Sluice).GainOver(r.of(fasthttpName)) }

// overDirect returns the CPU of sluice's variant divided by that of direct use, or zero if that did not run.
func (r row) overDirect() float64 {
	direct, ran := load.Find(r.summaries, directName)
	if !ran {
		return 0
	}
	return direct.GainOver(r.of(load.Sluice))
}

// verdict names what sluice falls short in, if anything.
func (r row) verdict() string {
	var faults []string
	if !reaches(r.of(load.Sluice).Gain, r.goal()) {
		faults = append(faults, "missed")
	}
	if share := r.overFasthttp(); share > 0 && !reaches(share, r.ofFasthttp) {
		faults = append(faults, fmt.Sprintf("under %v of fasthttp", r.ofFasthttp))
	}
	if !reaches(maxOverDirect, r.overDirect()) {
		faults = append(faults, fmt.Sprintf("over %v of direct use", maxOverDirect))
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
func readAroundTable(name string) (before, after string, err error) {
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

// writeDocs regenerates the pages' tables and the chart.
func writeDocs(dir string, res results) error {
	leading := headlineRows(res.rows)
	return errors.Join(
		replaceTable(filepath.Join(dir, summaryPage), summaryTable(res.setup, leading)),
		replaceTable(filepath.Join(dir, fullPage), fullTables(res)),
		os.WriteFile(filepath.Join(dir, chartName), []byte(chart(leading)), 0o666),
	)
}

func replaceTable(name, table string) error {
	before, after, err := readAroundTable(name)
	if err != nil {
		return err
	}
	return os.WriteFile(name, []byte(before+"\n"+table+"\n"+after), 0o666)
}

// markdown builds the generated part of a page.
type markdown struct{ strings.Builder }

func (m *markdown) paragraph(text string) { fmt.Fprintf(m, "\n%s\n", text) }

func (m *markdown) line(cells ...string) { fmt.Fprintf(m, "| %s |\n", strings.Join(cells, " | ")) }

// table starts a table whose first textColumns are aligned left, and the rest right.
func (m *markdown) table(textColumns int, heads ...string) {
	m.WriteString("\n")
	m.line(heads...)
	fmt.Fprintf(m, "|%s%s\n", strings.Repeat(" --- |", textColumns), strings.Repeat(" ---: |", len(heads)-textColumns))
}

func summaryTable(setup string, rows []headlineRow) string {
	var m markdown
	m.table(2, "Client CPU per request", "Row", "net/http", "sluice", "Gain")
	for _, r := range rows {
		ours := r.of(load.Sluice)
		m.line(r.title, "`"+r.name+"`", load.FormatMicros(r.of(load.Baseline).CPUMicros), load.FormatMicros(ours.CPUMicros), "**"+load.FormatGain(ours.Gain)+"**")
	}
	m.paragraph(setup)
	return m.String()
}

func fullTables(res results) string {
	var m markdown
	m.paragraph(res.setup)

	m.paragraph("## Client CPU per request")
	m.paragraph("A gain is times less CPU than net/http with enough idle connections. The floor is a bare socket on HTTP/1 and h2load on HTTP/2. In an open loop every figure includes the generator's.")
	m.table(1, "Workload", "Load", "net/http", "sluice", "Gain", "Target", "Gain over DefaultTransport", "fasthttp's gain", "Bare RoundTripper's gain", "Floor's gain", "Generator")
	for _, r := range res.rows {
		ours := r.of(load.Sluice)
		m.line("`"+r.name+"`", r.pace(), load.FormatMicros(r.of(load.Baseline).CPUMicros), load.FormatMicros(ours.CPUMicros),
			"**"+load.FormatGain(ours.Gain)+"**", fmt.Sprintf("%v×: %s", r.goal(), r.verdict()), load.FormatGain(ours.GainOver(r.of(load.Default))),
			load.FormatGain(r.of(fasthttpName).Gain), load.FormatGain(r.of(tripperName).Gain), load.FormatGain(max(r.of(socketName).Gain, r.of(h2loadName).Gain)), load.FormatMicros(r.of(generatorName).CPUMicros))
	}

	m.paragraph("## Throughput and latency")
	m.paragraph("The same rounds, as net/http → sluice. Allocations include the caller's and `http.Client`'s.")
	m.table(1, "Workload", "Requests a second", "p50", "p99", "Allocations", "Connections opened", "By DefaultTransport")
	for _, r := range res.rows {
		theirs, ours := r.of(load.Baseline), r.of(load.Sluice)
		counts := func(a, b float64) string { return load.FormatCount(a) + " → " + load.FormatCount(b) }
		times := func(a, b float64) string { return load.FormatMicros(a) + " → " + load.FormatMicros(b) }
		m.line("`"+r.name+"`", counts(theirs.PerSecond, ours.PerSecond), times(theirs.P50Micros, ours.P50Micros), times(theirs.P99Micros, ours.P99Micros),
			counts(theirs.Allocs, ours.Allocs), counts(theirs.Opened, ours.Opened), load.FormatCount(r.of(load.Default).Opened))
	}

	m.paragraph("## Memory, fairness, bursts and locks")
	m.table(2, "Row", "Measurement", "net/http", "sluice")
	for _, f := range res.findings {
		for i, figure := range f.figures {
			m.line("`"+f.name+"`", figure.label, f.value(load.Baseline, i), f.value(load.Sluice, i))
		}
	}
	for _, f := range res.findings {
		if details := f.details[load.Baseline] + f.details[load.Sluice]; details != "" {
			m.paragraph("`" + f.name + "` in detail:\n\n```\n" + details + "```")
		}
	}
	return m.String()
}

// pace describes how hard the workload presses.
func (w workload) pace() string {
	if w.rate > 0 {
		return fmt.Sprint(w.rate, " a second")
	}
	return fmt.Sprint(w.callers, " at once")
}
