package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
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

// Every response is checked, so a run that ends well has exercised each peer
// and each of nginx's locations.
func TestShortRunWritesPageChartAndProfile(t *testing.T) {
	names := []string{"h1/post", "h1/gzip-json", "h1/chunked", "h1/slow-backend", "h1/reverse-proxy", "tls/connect-proxy", "h2/post", "h2/go-server"}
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
