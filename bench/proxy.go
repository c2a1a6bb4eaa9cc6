package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"runtime"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// proxyChild is a whole reverse proxy: an http.Server, a ReverseProxy and a
// transport. It returns its address.
var proxyChild = load.Child[proxyConfig, string]{Role: "proxy", Listen: listenProxy}

type proxyConfig struct {
	Client, Backend string
	Cert            load.Certificate
}

// metersPath is where the proxy reports its running totals, as a load.Result.
const metersPath = "/meters"

func listenProxy(c proxyConfig) (string, error) {
	backend, err := url.Parse(c.Backend)
	if err != nil {
		return "", err
	}
	transport := load.NewTransport(c.Client, load.Settings{TLS: c.Cert.ClientConfig()})
	proxy := &httputil.ReverseProxy{Transport: transport.RoundTripper, BufferPool: copyBuffers{}, Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(backend)
		r.SetXForwarded()
	}}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != metersPath {
			proxy.ServeHTTP(w, r)
			return
		}
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		json.NewEncoder(w).Encode(load.Result{CPU: load.ProcessCPU(), Mallocs: m.Mallocs, Opened: transport.Opened()})
	}))
	return listener.Addr().String(), nil
}

func readMeters(origin string) (meters load.Result, err error) {
	resp, err := http.Get(origin + metersPath)
	if err != nil {
		return meters, err
	}
	defer resp.Body.Close()
	err = json.NewDecoder(resp.Body).Decode(&meters)
	return meters, err
}

// proxyRound has h2load call a new proxy over HTTP/1.1 at the job's rate, and
// returns what that cost the proxy's process.
func proxyRound(ctx context.Context, j *job, client string) (load.Result, error) {
	addr, stop, err := proxyChild.Start(proxyConfig{client, j.protocol.Origin(j.rig.nginx[j.protocol]), j.rig.cert})
	if err != nil {
		return load.Result{}, err
	}
	defer stop()
	origin := h1.Origin(addr)
	command, err := h2loadArguments(j, origin+j.resource().path())
	if err != nil {
		return load.Result{}, err
	}
	// Each of h2load's clients keeps its own beat. Starting a few in each
	// millisecond of one beat spreads the arrivals.
	command = slices.Concat(j.rig.onServerCore(), command, []string{"--h1", fmt.Sprint("--clients=", j.callers),
		fmt.Sprint("--rps=", j.rate/j.callers), fmt.Sprint("--rate=", j.rate/1000), "--rate-period=1ms"})
	send := func(length time.Duration) (load.Result, error) {
		requests := max(j.callers, int(length.Seconds()*float64(j.rate)))
		return runH2load(ctx, "http/1.1", j.reply, append(command, fmt.Sprint("--requests=", requests)))
	}

	if _, err := send(j.plan.Duration / 2); err != nil {
		return load.Result{}, err
	}
	before, beforeErr := readMeters(origin)
	start := time.Now()
	// Long enough that accepting h2load's connections is a small part.
	result, err := send(3 * j.plan.Duration)
	result.Elapsed = time.Since(start)
	after, afterErr := readMeters(origin)
	result.CPU = after.CPU - before.CPU
	result.Mallocs = after.Mallocs - before.Mallocs
	result.Opened = after.Opened
	return result, errors.Join(beforeErr, err, afterErr)
}
