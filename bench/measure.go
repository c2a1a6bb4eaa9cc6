package main

import (
	"context"
	"fmt"
	"net/http"
	"runtime/debug"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// A job is a workload made ready to run.
type job struct {
	workload
	rig     *rig
	request *load.Request
	plan    load.Plan
}

// measure runs w through each chosen peer that it suits.
func (r *rig) measure(ctx context.Context, w workload) ([]load.Summary, error) {
	j, err := r.prepare(w)
	if err != nil {
		return nil, err
	}
	var contenders []load.Contender
	for _, p := range r.peers {
		if p.suits(w) {
			contenders = append(contenders, load.Contender{Name: p.name, Round: func() (load.Result, error) {
				result, err := p.round(ctx, j)
				if err == nil {
					err = requireSuccess(result)
				}
				return result, err
			}})
		}
	}
	rounds := r.rounds
	if w.via == proxyProcess {
		rounds *= 3 // one round differs from the next by about as much as the clients do
	}
	return load.Compare(ctx, contenders, rounds)
}

func requireSuccess(result load.Result) error {
	if len(result.Outcomes.Errors) > 0 || result.Responses == 0 {
		return fmt.Errorf("requests failed: %s", strings.Join(result.Outcomes.Lines(), "; "))
	}
	return nil
}

// prepare moves this process to the workload's cores, and builds its job.
func (r *rig) prepare(w workload) (j *job, err error) {
	if err := r.useCores(w.twoCores); err != nil {
		return nil, err
	}
	debug.FreeOSMemory() // or the runtime would return the last workload's during this one

	request := &load.Request{
		Method: http.MethodGet, Header: w.headers.header(),
		UniquePath: true, SendID: w.headers != noHeaders,
		Check: true, ReplySize: w.reply, Copy: w.copy,
	}
	if w.via != roundTrip && w.via != clientTimeout {
		request.Timeout = deadline
	}
	server := r.nginx
	if w.goServer {
		server = r.goServer
	}
	for i := range max(w.hosts, 1) {
		request.URLs = append(request.URLs, w.protocol.Origin(hostAddress(server[w.protocol], i))+w.resource().path())
	}
	if w.upload > 0 {
		request.Method = http.MethodPost
		request.Header.Set("Content-Type", "application/json")
		if w.fromFile {
			request.File, err = r.payloadFile(w.upload)
		} else {
			request.Body = load.Payload(w.upload)
		}
	}
	plan := load.Plan{Callers: w.callers, Duration: r.duration}
	if !w.huge() { // for those, the request that goes ahead is warm-up enough
		plan.WarmupCalls, plan.Warmup = 3*max(w.callers, w.hosts), r.duration/4
	}
	if w.rate > 0 {
		plan.Rate = float64(w.rate)
		plan.NewAlarm = newAlarm
		// A slow row runs longer, so that its rounds hold some garbage collections.
		plan.Duration *= time.Duration(max(1, 4000/w.rate))
	}
	return &job{w, r, request, plan}, err
}
