package load

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// unknown stands for a figure that is zero or was not measured.
const unknown = "-"

// WriteTable prints a row of figures for each client.
func WriteTable(w io.Writer, summaries []Summary) {
	const row = "  %-16s %8s %9s %8s %9s %9s %7s %6s\n"
	fmt.Fprintf(w, row, "client", "req/s", "CPU/req", "less CPU", "p50", "p99", "allocs", "conns")
	for _, s := range summaries {
		fmt.Fprintf(w, row, s.Client, FormatCount(s.PerSecond), FormatMicros(s.CPUMicros), FormatGain(s.Gain),
			FormatMicros(s.P50Micros), FormatMicros(s.P99Micros), FormatCount(s.Allocs), FormatCount(s.Opened))
	}
}

// Lines lists the status codes and then the errors, each with its count.
func (o Outcomes) Lines() []string {
	var lines []string
	for _, status := range slices.Sorted(maps.Keys(o.Statuses)) {
		lines = append(lines, fmt.Sprintf("%d × status %d", o.Statuses[status], status))
	}
	for _, message := range slices.Sorted(maps.Keys(o.Errors)) {
		lines = append(lines, fmt.Sprintf("%d × error: %s", o.Errors[message], message))
	}
	return lines
}

// FormatMicros formats a number of microseconds in a unit that suits it.
func FormatMicros(us float64) string {
	unit := "µs"
	switch {
	case us == 0:
		return unknown
	case us >= 1e6:
		us, unit = us/1e6, "s"
	case us >= 1e3:
		us, unit = us/1e3, "ms"
	}
	decimals := 0
	for limit := 100.0; us < limit && decimals < 2; limit /= 10 {
		decimals++
	}
	return strconv.FormatFloat(us, 'f', decimals, 64) + " " + unit
}

// FormatGain formats a ratio.
func FormatGain(gain float64) string {
	if gain == 0 {
		return unknown
	}
	return fmt.Sprintf("%.2f×", gain)
}

// FormatCount formats a count or a rate, with a decimal only if it is small.
func FormatCount(n float64) string {
	if n == 0 {
		return unknown
	}
	if n < 10 {
		return strings.TrimSuffix(fmt.Sprintf("%.1f", n), ".0")
	}
	return fmt.Sprintf("%.0f", n)
}
