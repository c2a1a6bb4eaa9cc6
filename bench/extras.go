package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

// An extra is a measurement of something other than CPU per request. It is
// made for the baseline and sluice.
type extra struct {
	name      string
	protocol  load.Protocol
	resources []resource // that nginx must serve, besides a small one
	figures   []figure
	// measure returns a value for each of figures.
	measure func(context.Context, *trial) ([]float64, error)

	twoCores bool
	balanced bool // over h2Hosts IPs
	once     bool // because it is slow, or does not vary
}

// A figure labels one value of an extra.
type figure struct{ label, format string }

var extras = []extra{
	{name: "idle/h1", protocol: h1, figures: idleFigures, measure: idleCost},
	{name: "idle/tls", protocol: h1s, figures: idleFigures, measure: idleCost},
	{name: "idle/h2", protocol: h2, resources: []resource{mediumReply, uploadReply}, figures: idleHTTP2Figures, measure: idleHTTP2Cost, once: true},
	{name: "stalled/h1", protocol: h1, resources: []resource{largeReply}, figures: stalledFigures, measure: stalledCost, once: true},
	{name: "etag/h1", protocol: h1, resources: []resource{longHeadReply}, figures: etagFigures, measure: etagCost, once: true},
	{name: "etag/h2", protocol: h2, resources: []resource{longHeadReply}, figures: etagFigures, measure: etagCost, once: true},
	{name: "allocs/h1", protocol: h1, figures: allocFigures, measure: ownAllocations, once: true},
	{name: "allocs/h2", protocol: h2, figures: allocFigures, measure: ownAllocations, once: true},

	{name: "far/h2", protocol: h2, resources: []resource{hugeReply}, figures: farFigures, measure: farDownload, once: true},
	// HTTP/1 has no window of its own, so this shows what the relay can carry.
	{name: "far/tls", protocol: h1s, resources: []resource{hugeReply}, figures: farFigures, measure: farDownload},
	{name: "fair/download", protocol: h2, figures: quietFigures, measure: downloadAfterQuietStreams, once: true},
	{name: "fair/post", protocol: h2, figures: postFigures, measure: postBehindUploads, once: true},

	burst("burst/5k", 5000, false),
	burst("burst/50k", 50000, false),
	burst("burst/balance-5k", 5000, true),
	burst("burst/balance-50k", 50000, true),

	locks("locks/h1", "h1/get"),
	locks("locks/h1-hosts", "h1/1000-hosts"),
	locks("locks/h2", "h2/get"),
	locks("locks/h2-hosts", "h2/300-hosts"),
}

// What the extras ask of nginx.
var (
	smallReply    = resource{plain, small}
	mediumReply   = resource{plain, 100 * kB}
	largeReply    = resource{plain, 20 * mB}
	hugeReply     = resource{plain, 200 * mB}
	uploadReply   = resource{afterUpload, small}
	longHeadReply = resource{longHead, small}
)

// maxExtraRounds is enough for figures that hardly vary and take seconds each.
const maxExtraRounds = 3

// extraClients are the clients that an extra is made for.
var extraClients = []string{load.Baseline, load.Sluice}

// A finding is what an extra measured, by client.
type finding struct {
	extra
	values  map[string][][]float64 // by round and figure
	details map[string]string      // of the last round
}

// value returns a client's median for the i-th figure, formatted.
func (f finding) value(client string, i int) string {
	var samples []float64
	for _, round := range f.values[client] {
		samples = append(samples, round[i])
	}
	return fmt.Sprintf(f.figures[i].format, load.Median(samples))
}

func (f finding) print(out io.Writer) {
	fmt.Fprintf(out, "\n%s\n", f.name)
	for i, figure := range f.figures {
		fmt.Fprintf(out, "  %-62s", figure.label)
		for _, client := range extraClients {
			if f.values[client] != nil {
				fmt.Fprintf(out, "  %s %-10s", client, f.value(client, i))
			}
		}
		fmt.Fprintln(out)
	}
	for _, client := range extraClients {
		fmt.Fprint(out, f.details[client])
	}
}

// A trial is one round of an extra, with a new transport.
type trial struct {
	extra
	rig       *rig
	client    string
	transport load.Transport
	details   strings.Builder // lines to print below the figures
}

func (r *rig) measureExtra(ctx context.Context, e extra) (finding, error) {
	found := finding{e, map[string][][]float64{}, map[string]string{}}
	if err := r.useCores(e.twoCores); err != nil {
		return found, err
	}
	rounds := min(r.rounds, maxExtraRounds)
	if e.once {
		rounds = 1
	}
	for range rounds {
		for _, client := range extraClients {
			if !r.hasPeer(client) {
				continue
			}
			t := &trial{extra: e, rig: r, client: client}
			values, err := t.run(ctx)
			if err != nil {
				return found, fmt.Errorf("%s: %w", client, err)
			}
			found.values[client] = append(found.values[client], values)
			found.details[client] = t.details.String()
		}
	}
	return found, nil
}

func (t *trial) run(ctx context.Context) ([]float64, error) {
	t.transport = t.newTransport()
	defer t.transport.Close()
	defer context.AfterFunc(ctx, t.transport.Close)() // so that an interrupt ends a long burst
	ctx, cancel := context.WithTimeout(ctx, 2*deadline)
	defer cancel()
	return t.measure(ctx, t)
}

func (t *trial) newTransport() load.Transport {
	settings := load.Settings{TLS: t.rig.cert.ClientConfig()}
	if t.balanced {
		for i := range h2Hosts {
			settings.Backends = append(settings.Backends, hostIP(i))
		}
	}
	return load.NewTransport(t.client, settings)
}

// profile adds what follows to the CPU profile, if one is wanted.
func (t *trial) profile() (stop func()) {
	if observe := t.rig.observer(t.client); observe != nil {
		return observe()
	}
	return func() {}
}

// url returns the URL of res at addr.
func (t *trial) url(addr string, res resource) string { return t.protocol.Origin(addr) + res.path() }

// open returns the response to a GET, with its body unread.
func (t *trial) open(ctx context.Context, url string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	return t.transport.RoundTrip(req)
}

// openAndRead is open, followed by a checked read of the body's first size bytes.
func (t *trial) openAndRead(ctx context.Context, url string, size int) (*http.Response, error) {
	resp, err := t.open(ctx, url)
	if err != nil {
		return nil, err
	}
	if _, err := io.CopyN(new(load.Checker), resp.Body, int64(size)); err != nil {
		resp.Body.Close()
		return nil, err
	}
	return resp, nil
}

// fetch sends an API call, a POST if it has a body, and checks the whole reply.
func fetch(transport http.RoundTripper, url string, body []byte, replySize int) error {
	request := load.Request{Method: http.MethodGet, URLs: []string{url}, Header: apiHeader, Body: body, Timeout: 2 * deadline, Check: true, ReplySize: replySize}
	if body != nil {
		request.Method = http.MethodPost
	}
	_, err := request.Call(transport.RoundTrip)(0)
	return err
}

var apiHeader = load.APIHeader()

// inParallel runs n copies of do at once, and returns how many failed and the
// error of one of them.
func inParallel(n int, do func() error) (failed int, err error) {
	results := make(chan error, n)
	for range n {
		go func() { results <- do() }()
	}
	for range n {
		if result := <-results; result != nil {
			failed++
			err = result
		}
	}
	return failed, err
}
