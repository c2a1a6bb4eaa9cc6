package main

import (
	"encoding/xml"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	pprofile "github.com/google/pprof/profile"
)

func TestMain(m *testing.M) {
	runIfChild()
	m.Run()
}

func pageIn(t *testing.T, text string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, pageName), []byte(text), 0o600); err != nil {
		t.Fatal(err)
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
func TestShortRunWritesPageChartAndProfile(t *testing.T) {
	names := []string{"h1/post", "h1/gzip-json", "h1/chunked", "h1/slow-backend", "h1/reverse-proxy", "tls/connect-proxy", "h2/post", "h2/go-server", "tls/open-2k"}
	dir := pageIn(t, "above\n"+tableStart+"\nstale\n"+tableEnd+"\nbelow\n")
	var out strings.Builder
	err := run(t.Context(), []string{"-run", "allocs/h1|idle/h1|" + strings.Join(names, "|"), "-rounds", "1", "-duration", "200ms",
		"-write", dir, "-cpuprofile", filepath.Join(dir, "cpu")}, &out)
	if err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}

	page := string(readFile(t, dir, pageName))
	if !strings.HasPrefix(page, "above\n"+tableStart) || !strings.HasSuffix(page, tableEnd+"\nbelow\n") || strings.Contains(page, "stale") {
		t.Errorf("want only the table replaced, got\n%s", page)
	}
	var svg struct {
		Text []string `xml:"text"`
	}
	if err := xml.Unmarshal(readFile(t, dir, chartName), &svg); err != nil {
		t.Fatal(err)
	}
	labels := strings.Join(svg.Text, " ")
	for _, name := range names {
		_, cells, _ := strings.Cut(page, "`"+name+"`")
		_, gain, _ := strings.Cut(cells, "**")
		gain, _, _ = strings.Cut(gain, "**")
		if gain == "" || !strings.Contains(labels, name+" "+gain) {
			t.Errorf("%s has gain %q in the table, but the chart says %s", name, gain, labels)
		}
	}
	if _, err := pprofile.ParseData(readFile(t, dir, "cpu")); err != nil {
		t.Error(err)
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
		"needs the marker": {"-write", pageIn(t, tableEnd+tableStart)},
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
	if result, err := parseH2load(report, 256, time.Second); err != nil || result.Responses != 10 {
		t.Errorf("got %+v, %v; want 10 responses", result, err)
	}
	for good, bad := range map[string]string{": h2": ": http/1.1", "0 failed": "10 failed", "0 3xx": "1 3xx", "(2560)": "(2559)"} {
		if _, err := parseH2load(strings.Replace(report, good, bad, 1), 256, time.Second); err == nil {
			t.Errorf("no error for %q", bad)
		}
	}
}
