package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/load"
)

const (
	sickRate    = 400 // requests a second
	sickTimeout = 500 * time.Millisecond
	sickWarmUp  = time.Second
	maxWarmUps  = 5
	haproxyName = "haproxy"
)

var sickClients = []string{load.Sluice, load.Baseline, haproxyName}

// A sickness is a row of the table: what one backend does, and under which load.
type sickness struct {
	name     string
	handler  http.HandlerFunc
	backends int
	callers  int           // that are always busy; zero means sickRate
	length   time.Duration // of the measurement
	lasts    time.Duration // zero if it never ends
	describe func(*sickRun) string
}

var sicknesses = []sickness{
	{name: "answers 503 at once: failed", handler: unavailable, backends: 8, length: 6 * time.Second, describe: (*sickRun).failedShare},
	{name: "resets each request: failed", handler: reset, backends: 8, length: 6 * time.Second, describe: (*sickRun).failedShare},
	{name: "takes 150 ms: its share, p99", handler: answerAfter(150 * time.Millisecond), backends: 8, length: 6 * time.Second, describe: (*sickRun).shareAndTail},
	{name: "hangs: failed", handler: answerAfter(time.Minute), backends: 8, length: 6 * time.Second, describe: (*sickRun).failedShare},
	{name: "503 for 2 s: back to its share after", handler: unavailable, backends: 8, length: 15 * time.Second, lasts: 2 * time.Second, describe: (*sickRun).recovery},
	{name: "503, one of three, 30 busy callers: failed", handler: unavailable, backends: 3, callers: 30, length: 3 * time.Second, describe: (*sickRun).failedShare},
}

// compareSickness prints the table in Markdown.
func compareSickness(ctx context.Context, out io.Writer) error {
	cert, err := load.NewCertificate()
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "| One backend | Protocol | %s |\n| --- | --- |%s\n", strings.Join(sickClients, " | "), strings.Repeat(" --- |", len(sickClients)))
	for _, s := range sicknesses {
		protocols := []load.Protocol{h1, h2}
		cells := make([]string, len(protocols)*len(sickClients))
		errs := make([]error, len(cells))
		var runs sync.WaitGroup
		for i := range cells {
			runs.Go(func() {
				cells[i], errs[i] = s.measure(ctx, sickClients[i%len(sickClients)], protocols[i/len(sickClients)], cert)
			})
			if s.callers > 0 {
				runs.Wait() // busy callers would take each other's CPU
			}
		}
		runs.Wait()
		if err := errors.Join(append(errs, ctx.Err())...); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		fmt.Fprintf(out, "| %s | HTTP/1 | %s |\n", s.name, strings.Join(cells[:len(sickClients)], " | "))
		fmt.Fprintf(out, "| | HTTP/2 | %s |\n", strings.Join(cells[len(sickClients):], " | "))
	}
	return nil
}

// A sickRun is one client's requests to a fleet of its own.
type sickRun struct {
	sickness
	transport http.RoundTripper
	url       string

	mu        sync.Mutex
	latencies []time.Duration
	failed    int
	lastErr   error
	visits    []time.Duration // when the sick backend got requests, since it fell sick
}

// measure warms a client up, makes the backend that it has used most sick, and describes what follows.
func (s sickness) measure(ctx context.Context, client string, protocol load.Protocol, cert load.Certificate) (string, error) {
	f, err := startFleet(s.backends, protocol, cert)
	if err != nil {
		return "", err
	}
	defer f.server.Close()
	run := &sickRun{sickness: s, url: protocol.Origin(load.BalancedHost + ":" + f.port)}
	settings := load.Settings{TLS: cert.ClientConfig(), Backends: f.ips}
	transportName := client
	if client == haproxyName {
		addr, stop, err := startHAProxy(ctx, f, protocol)
		if err != nil {
			return "", err
		}
		defer stop()
		transportName = load.Baseline
		settings = load.Settings{}
		run.url = h1.Origin(addr)
	}
	transport := load.NewTransport(transportName, settings)
	defer transport.Close()
	run.transport = transport

	if err := run.warmUp(ctx); err != nil {
		return "", fmt.Errorf("%s: %w", client, err)
	}
	f.sickenBusiest(s)
	run.send(ctx, s.length)
	run.visits = f.sickVisits()
	return s.describe(run), nil
}

// warmUp sends requests until a spell passes with no failure. On a busy
// machine, starting all the clients at once can outlast their timeout.
func (r *sickRun) warmUp(ctx context.Context) error {
	for range maxWarmUps {
		r.failed = 0
		r.send(ctx, sickWarmUp)
		r.latencies = nil
		if r.failed == 0 {
			return nil
		}
	}
	return fmt.Errorf("%d requests failed while every backend was healthy: %w", r.failed, r.lastErr)
}

func (r *sickRun) send(ctx context.Context, length time.Duration) {
	var requests sync.WaitGroup
	defer requests.Wait()
	start := time.Now()
	for range r.callers {
		requests.Go(func() {
			for time.Since(start) < length && ctx.Err() == nil {
				r.post(ctx)
			}
		})
	}
	for due := time.Duration(0); r.callers == 0 && due < length && ctx.Err() == nil; due += time.Second / sickRate {
		time.Sleep(due - time.Since(start))
		requests.Go(func() { r.post(ctx) })
	}
}

func (r *sickRun) post(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, sickTimeout)
	defer cancel()
	start := time.Now()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.url, strings.NewReader("payload"))
	var resp *http.Response
	if err == nil {
		resp, err = r.transport.RoundTrip(req)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, resp.Body)
		resp.Body.Close()
	}
	if err == nil && resp.StatusCode != http.StatusOK {
		err = errors.New(resp.Status)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.latencies = append(r.latencies, time.Since(start))
	if err != nil {
		r.failed++
		r.lastErr = err
	}
}

func (r *sickRun) percent(n int) string {
	return fmt.Sprintf("%.2f%%", 100*float64(n)/float64(len(r.latencies)))
}

func (r *sickRun) failedShare() string { return r.percent(r.failed) }

func (r *sickRun) shareAndTail() string {
	slices.Sort(r.latencies)
	return fmt.Sprintf("%s, %.0f ms", r.percent(len(r.visits)), milliseconds(r.latencies[len(r.latencies)*99/100]))
}

// recovery gives the time from the end of the sickness to the start of the
// first second in which the backend has nine tenths of an even share.
func (r *sickRun) recovery() string {
	enough := sickRate / r.backends * 9 / 10
	for i, at := range r.visits {
		if at >= r.lasts && i+enough < len(r.visits) && r.visits[i+enough]-at <= time.Second {
			return fmt.Sprintf("%.1f s (%s failed)", (at - r.lasts).Seconds(), r.failedShare())
		}
	}
	return fmt.Sprintf("never (%s failed)", r.failedShare())
}
