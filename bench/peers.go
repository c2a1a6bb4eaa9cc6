package main

import (
	"context"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

const (
	directName    = "sluice, direct"
	fasthttpName  = "fasthttp"
	socketName    = "bare socket"
	tripperName   = "bare RoundTripper"
	h2loadName    = "h2load"
	generatorName = "generator alone"
)

// A peer is one of the clients that are compared.
type peer struct {
	key   string // in -peers
	name  string
	suits func(workload) bool
	round func(context.Context, *job) (load.Result, error)
}

var peers = []peer{
	// DefaultTransport differs from the baseline only in its idle HTTP/1 connections.
	{"default", load.Default, func(w workload) bool { return w.protocol != h2 && w.direct() && w.callers > 1 && w.rate == 0 }, transportRound(load.Default)},
	{"baseline", load.Baseline, func(workload) bool { return true }, transportRound(load.Baseline)},
	{"sluice", load.Sluice, func(workload) bool { return true }, transportRound(load.Sluice)},
	{"direct", directName, func(w workload) bool { return w.variant != directUse }, directRound},
	{"fasthttp", fasthttpName, func(w workload) bool { return w.protocol != h2 && w.direct() }, fasthttpRound},
	{"socket", socketName, func(w workload) bool { return w.protocol != h2 && w.simple() }, socketRound},
	{"tripper", tripperName, func(w workload) bool { return w.protocol != h2 && w.simple() && w.target > 0 && w.upload == 0 }, tripperRound},
	{"h2load", h2loadName, func(w workload) bool { return w.protocol == h2 && w.simple() && w.rate == 0 }, h2loadRound},
	{"generator", generatorName, func(w workload) bool { return w.rate > 0 && w.direct() }, generatorRound},
}

func peerKeys() string {
	var keys []string
	for _, p := range peers {
		keys = append(keys, p.key)
	}
	return strings.Join(keys, ",")
}

// direct reports whether w means anything without net/http's types, and has
// bodies that a client may hold in memory.
func (w workload) direct() bool {
	return (w.via == clientDeadline || w.via == roundTrip) && !w.huge() && !w.newConns && w.variant == directUse
}

// simple reports whether w also needs no pool, no decoding and no streaming.
func (w workload) simple() bool {
	return w.direct() && w.hosts == 0 && w.style == plain && w.upload < 64*kB
}
