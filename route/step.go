package route

import (
	"errors"
	"net"
	"slices"
	"sync"

	"github.com/sluice/sluice/codec"
)

// A Step is something that a dial does.
type Step struct {
	Phase codec.Phase
	Peer  net.Addr // nil until an IP is known
}

// A Mishap is a step that went wrong, which the dial may have survived.
type Mishap struct {
	Step
	Err error
}

var errOvertaken = errors.New("sluice: no answer by the time that another of the host's IPs had connected")

// A Tracker follows one dial, for errors and events. It is safe for concurrent
// use, and a nil one keeps nothing.
type Tracker struct {
	mu      sync.Mutex
	step    *Step
	mishaps []Mishap
}

// Step returns what the dial is doing, or was doing when it failed. It is nil at first.
func (t *Tracker) Step() *Step {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.step
}

// Mishaps returns what has gone wrong so far.
func (t *Tracker) Mishaps() []Mishap {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.mishaps)
}

func (t *Target) track(phase codec.Phase, peer net.Addr) {
	if tracker := t.Tracker; tracker != nil {
		tracker.mu.Lock()
		defer tracker.mu.Unlock()
		tracker.step = &Step{phase, peer}
	}
}

func (t *Target) trackMishap(phase codec.Phase, peer net.Addr, err error) {
	if tracker := t.Tracker; tracker != nil {
		tracker.mu.Lock()
		defer tracker.mu.Unlock()
		tracker.mishaps = append(tracker.mishaps, Mishap{Step{phase, peer}, err})
	}
}

// noteSetback records why a dial to t gave up on r.
func (d *Dialer) noteSetback(t *Target, r Route, setback Setback, cause error) {
	d.Health.Note(r, setback)
	t.trackMishap(codec.PhaseConnect, r.Peer(), cause)
}

// Peer returns the address that h's socket connects to, if sluice chooses it.
func (h Hop) Peer() net.Addr {
	if !h.IP.IsValid() {
		return nil
	}
	return net.TCPAddrFromAddrPort(h.IP)
}
