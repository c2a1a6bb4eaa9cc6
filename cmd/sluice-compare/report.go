package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

// A comparison is the clients' figures for one endpoint.
type comparison struct {
	Method   string         `json:"method,omitempty"`
	URL      string         `json:"url,omitempty"` // empty for the built-in server
	Protocol string         `json:"protocol"`
	Callers  int            `json:"callers"`
	Rate     int            `json:"rate_limit,omitempty"`
	Clients  []load.Summary `json:"clients"`
}

// A report prints comparisons as they come or, as JSON, at the end.
type report struct {
	stdout, stderr io.Writer
	asJSON         bool

	Comparisons []comparison `json:"comparisons"`
}

const legend = `
net/http is DefaultTransport with enough idle connections, and "less CPU" compares with it.
Figures are medians of %d interleaved rounds, each with a new client. CPU/req and allocs are
the whole client's, building the request included; conns is connections opened in a round.
`

const rateCaveat = `Under a rate limit req/s shows the limit, and much of CPU/req is the process waking up.
If the endpoint can take it, try -rate 0 -callers 32.
`

func (r *report) add(c comparison) {
	r.Comparisons = append(r.Comparisons, c)
	if r.asJSON {
		return
	}
	if c.URL == "" {
		fmt.Fprintln(r.stdout, c.Protocol)
	} else {
		fmt.Fprintf(r.stdout, "%s %s over %s\n", c.Method, c.URL, c.Protocol)
	}
	load.WriteTable(r.stdout, c.Clients)
	if failed, _ := c.failures(); c.URL != "" || failed > 0 {
		fmt.Fprintln(r.stdout, "\nOutcomes, warm-up included")
		for _, s := range c.Clients {
			fmt.Fprintf(r.stdout, "  %-16s %s\n", s.Client, strings.Join(s.Lines(), "\n"+strings.Repeat(" ", 19)))
		}
	}
}

// finish ends the output, and returns an error if any request failed.
func (r *report) finish() error {
	if r.asJSON {
		encoder := json.NewEncoder(r.stdout)
		encoder.SetIndent("", "  ")
		if err := encoder.Encode(r); err != nil {
			return err
		}
	} else {
		fmt.Fprintf(r.stdout, legend, rounds)
		if r.Comparisons[0].Rate > 0 {
			fmt.Fprint(r.stdout, rateCaveat)
		}
	}
	for _, c := range r.Comparisons {
		if failed, sent := c.failures(); failed > 0 {
			return fmt.Errorf("%d of %d requests over %s failed or got a 5xx status", failed, sent, c.Protocol)
		}
	}
	return nil
}

func (c comparison) failures() (failed, sent int64) {
	for _, s := range c.Clients {
		for _, n := range s.Errors {
			failed, sent = failed+n, sent+n
		}
		for status, n := range s.Statuses {
			sent += n
			if status >= 500 {
				failed += n
			}
		}
	}
	return failed, sent
}
