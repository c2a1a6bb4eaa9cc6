package main

import (
	"cmp"
	"context"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// A roundOrder asks a build of this program for one round of a transport,
// against servers that are already running.
type roundOrder struct {
	Workload string
	Client   string // empty means sluice
	Probe    probe

	Duration        time.Duration
	Cores           []int
	Dir             string
	Cert            load.Certificate
	Nginx, GoServer load.Addresses
	Relay           relayAddresses
}

// A roundReport answers a roundOrder.
type roundReport struct {
	load.Result
	Locks []siteList // what the probe found: all waits, or the holds of each mutex
}

// roundChild runs one round. Each gets a new process, since a process keeps
// the luck of its memory layout, and its mutex profile, for as long as it lives.
var roundChild = load.Child[roundOrder, roundReport]{Role: "round", Listen: runOrder}

// roundInChild adds the rig's servers to the order and has program run it. The
// empty name means this program.
func (r *rig) roundInChild(program string, o roundOrder) (roundReport, error) {
	o.Duration = r.duration
	o.Cores = r.cores
	o.Dir = r.dir
	o.Cert = r.cert
	o.Nginx = r.nginx
	o.GoServer = r.goServer
	o.Relay = r.relay
	child := roundChild
	child.Program = program
	report, stop, err := child.Start(o)
	if err == nil {
		stop()
	}
	return report, err
}

func runOrder(o roundOrder) (report roundReport, err error) {
	w, err := workloadNamed(o.Workload)
	if err != nil {
		return report, err
	}
	w.twoCores = w.twoCores || o.Probe == contention
	r := &rig{options: &options{duration: o.Duration}, cores: o.Cores, dir: o.Dir, cert: o.Cert, nginx: o.Nginx, goServer: o.GoServer, relay: o.Relay}
	j, err := r.prepare(w)
	if err != nil {
		return report, err
	}
	observe, locks := o.Probe.attach()
	report.Result, err = j.runTransport(context.Background(), cmp.Or(o.Client, load.Sluice), observe)
	if err != nil {
		return report, err
	}
	report.Locks = locks()
	return report, requireSuccess(report.Result)
}
