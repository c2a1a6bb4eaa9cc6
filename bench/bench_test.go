package main

import (
	"encoding/xml"
	"errors"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	pprofile "github.com/google/pprof/profile"

	"github.com/sluice/sluice"
)

func TestMain(m *testing.M) {
	runIfChild()
	m.Run()
}

// pagesOf returns a directory in which both pages hold text.
func pagesOf(t *testing.T, text string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for _, page := range []string{summaryPage, fullPage} {
		if err := os.WriteFile(filepath.Join(dir, page), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func readFile(t *testing.T, dir, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// output runs the benchmark and returns what it printed.
func output(t *testing.T, args ...string) string {
	t.Helper()
	var out strings.Builder
	if err := run(t.Context(), args, &out); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	return out.String()
}

// Every response is checked, so a run that ends well has exercised each peer
// and each of nginx's locations.
func TestShortRunWritesPagesChartAndProfile(t *testing.T) {
	leading := map[string]string{"h2/post": "HTTP/2 POST, saturated", "tls/open-2k": "HTTPS GET, 2,000 a second", "h2/proxy-process": "Whole reverse proxy, HTTP/2 backend"}
	names := []string{"h1/post", "h1/gzip-json", "h1/chunked", "h1/slow-backend", "h1/reverse-proxy", "tls/connect-proxy", "h2/go-server"}
	names = slices.AppendSeq(names, maps.Keys(leading))
	dir := pagesOf(t, "above\n"+tableStart+"\nstale\n"+tableEnd+"\nbelow\n")
	output(t, "-run", "allocs/h1|"+strings.Join(names, "|"), "-rounds", "1", "-duration", "200ms", "-write", dir, "-cpuprofile", filepath.Join(dir, "cpu"))

	summary := string(readFile(t, dir, summaryPage))
	full := string(readFile(t, dir, fullPage))
	for _, page := range []string{summary, full} {
		if !strings.HasPrefix(page, "above\n"+tableStart) || !strings.HasSuffix(page, tableEnd+"\nbelow\n") || strings.Contains(page, "stale") {
			t.Errorf("want only the table replaced, got\n%s", page)
		}
	}
	if !strings.Contains(full, "| `allocs/h1` | allocations in a small GET |") {
		t.Errorf("the extra is missing from\n%s", full)
	}
	var svg struct {
		Text []string `xml:"text"`
	}
	if err := xml.Unmarshal(readFile(t, dir, chartName), &svg); err != nil {
		t.Fatal(err)
	}
	labels := strings.Join(svg.Text, " ")
	for _, name := range names {
		gain := gainOn(full, name)
		title, leads := leading[name]
		switch {
		case gain == "":
			t.Errorf("%s is missing from\n%s", name, full)
		case leads && (gainOn(summary, name) != gain || !strings.Contains(labels, title+" "+gain)):
			t.Errorf("%s has gain %s, but the chart says %s and the summary\n%s", name, gain, labels, summary)
		case !leads && gainOn(summary, name) != "":
			t.Errorf("%s is in the summary", name)
		}
	}
	if _, err := pprofile.ParseData(readFile(t, dir, "cpu")); err != nil {
		t.Error(err)
	}
}

// gainOn returns the gain that a page gives for a row, if any.
func gainOn(page, name string) string {
	_, cells, _ := strings.Cut(page, "`"+name+"`")
	_, gain, _ := strings.Cut(cells, "**")
	gain, _, _ = strings.Cut(gain, "**")
	return gain
}

func TestEveryHeadlineIsAWorkload(t *testing.T) {
	for _, h := range headlines {
		if _, err := workloadNamed(h.name); err != nil {
			t.Error(err)
		}
	}
}

// The baseline's figures are the ones that can be foretold.
func TestExtrasMeasureTheBaseline(t *testing.T) {
	for name, want := range map[string]string{
		"idle/h1":          `goroutines of an idle connection +net/http 2\.0`,
		"idle/h2":          `goroutines of an idle connection +net/http 1\.0`,
		"stalled/h1":       `has stalled +net/http \d{4,5} B`,
		"etag/h2":          `kept ETag .* net/http \d\d B`,
		"fair/download":    `quiet streams.* net/http \d+\.\d\d s`,
		"fair/post":        `slowest +net/http \d+\.\d ms`,
		"burst/balance-5k": `requests that failed +net/http 0 `,
		"locks/h1":         `one mutex.*\n(.* ns .*\n)*.* ns +[01]\.\d+ times  http\.\(\*Transport\)\.tryPutIdleConn`,
	} {
		if out := output(t, "-run", "^"+name+"$", "-peers", "baseline", "-rounds", "1", "-duration", "50ms"); !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("want %s, got\n%s", want, out)
		}
	}
}

func TestAgainstRunsTheOtherBuild(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	args := []string{"-run", "h2/tiny", "-rounds", "2", "-duration", "10ms", "-against"}
	if out := output(t, append(args, self)...); !regexp.MustCompile(`h2/tiny .* µs .* µs +\d+\.\d{3} `).MatchString(out) {
		t.Errorf("want a ratio, got\n%s", out)
	}
	missing := filepath.Join(t.TempDir(), "missing")
	if err := run(t.Context(), append(args, missing), io.Discard); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("got %v, want the other build to be missed", err)
	}
}

// The ranks are those of the sign test's tables.
func TestIntervalOfTheMedian(t *testing.T) {
	for samples, want := range map[int]int{5: -1, 6: 0, 10: 1, 20: 5, 40: 13, 100: 39} {
		if got := outsideInterval(samples); got != want {
			t.Errorf("of %d samples %d are left out on each side, want %d", samples, got, want)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for want, args := range map[string][]string{
		"matches none":     {"-run", "h3"},
		`no client "curl"`: {"-peers", "sluice,curl"},
		"must be positive": {"-rounds", "0"},
		"needs the marker": {"-write", pagesOf(t, tableEnd+tableStart)},
		"-write needs":     {"-write", t.TempDir(), "-peers", "sluice"},
	} {
		if _, err := parseOptions(args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

func TestH2loadFailuresAreNoticed(t *testing.T) {
	const report = `Application protocol: h2
requests: 10 total, 10 started, 10 done, 10 succeeded, 0 failed, 0 errored, 0 timeout
status codes: 10 2xx, 0 3xx, 0 4xx, 0 5xx
traffic: 3.71KB (3799) total, 1010B (1010) headers (space savings 38.41%), 2.50KB (2560) data
`
	if result, err := parseH2load(report, "h2", 256, time.Second); err != nil || result.Responses != 10 {
		t.Errorf("got %+v, %v; want 10 responses", result, err)
	}
	for good, bad := range map[string]string{": h2": ": http/1.1", "0 failed": "10 failed", "0 3xx": "1 3xx", "(2560)": "(2559)"} {
		if _, err := parseH2load(strings.Replace(report, good, bad, 1), "h2", 256, time.Second); err == nil {
			t.Errorf("no error for %q", bad)
		}
	}
}

func TestVariantIsComparedWithDirectUse(t *testing.T) {
	out := output(t, "-run", "^h1/standard-post$", "-peers", "sluice,direct", "-rounds", "1", "-duration", "50ms")
	if !regexp.MustCompile(`sluice, direct .* µs .*\n.* \d\.\d{3} times the CPU of direct use`).MatchString(out) {
		t.Errorf("want both clients and their ratio, got\n%s", out)
	}
	if _, ok := standard.of(sluice.New()).(*http.Transport); !ok {
		t.Error("the standard variant does not go through an http.Transport")
	}
}
