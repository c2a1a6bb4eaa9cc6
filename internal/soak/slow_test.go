//go:build unix

package soak

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice"
)

// childVariable is set in the environment of the process that is stopped.
const childVariable = "SLUICE_SOAK_CHILD"

// TestSlowSoak makes everything slow and breaks nothing, so no request may fail
// or run twice unless its own caller gives it up. The requests run in a child
// process, which this one stops and continues.
func TestSlowSoak(t *testing.T) {
	if os.Getenv(childVariable) != "" {
		runSlowSoak(t)
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$",
		fmt.Sprint("-seed=", *seed), fmt.Sprint("-slow-requests=", *slowRequests), fmt.Sprint("-pause=", *longestPause))
	// Two cores are easy to starve on any machine.
	child.Env = append(os.Environ(), childVariable+"=1", "GOMAXPROCS=2")
	var output bytes.Buffer
	child.Stdout = &output
	child.Stderr = &output
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	running, ended := context.WithCancel(t.Context())
	pauses := make(chan []time.Duration)
	go func() { pauses <- keepPausing(running, child.Process) }()
	err := child.Wait()
	ended()
	made := <-pauses

	t.Logf("the child was stopped for %v, and said:\n%s", made, &output)
	if err != nil {
		t.Errorf("the child failed: %v", err)
	}
	if len(made) == 0 {
		t.Error("the child was never stopped")
	}
}

// keepPausing stops and continues p until ctx ends, and returns the pauses.
// They triple in length up to longestPause, and then start again.
func keepPausing(ctx context.Context, p *os.Process) (made []time.Duration) {
	const shortest, leastRun = 80 * time.Millisecond, 200 * time.Millisecond
	for pause := min(shortest, *longestPause); ; {
		if !sleep(ctx, max(leastRun, pause/2)) || p.Signal(syscall.SIGSTOP) != nil {
			return made
		}
		time.Sleep(pause)
		p.Signal(syscall.SIGCONT)
		made = append(made, pause)
		if pause == *longestPause {
			pause = 0
		}
		pause = min(max(3*pause, shortest), *longestPause)
	}
}

// sleep reports false if ctx ends before d has passed.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func runSlowSoak(t *testing.T) {
	s := runSoak(t, *slowRequests, (*soak).runSlowLane, (*soak).starve)
	s.report(string(lag), string(crawl), "starvations")
}

// starve keeps every core busy for a third of the time, until ctx ends.
func (s *soak) starve(ctx context.Context) {
	const spell, spinnersPerCore = 150 * time.Millisecond, 8
	for sleep(ctx, 2*spell) {
		s.tally.add("starvations")
		end := time.Now().Add(spell)
		var spinners sync.WaitGroup
		for range spinnersPerCore * runtime.GOMAXPROCS(0) {
			spinners.Go(func() {
				for time.Now().Before(end) {
				}
			})
		}
		spinners.Wait()
	}
}

// runSlowLane is a laneRunner.
func (s *soak) runSlowLane(l lane, tr *sluice.Transport, first, n int) {
	o := startOrigin(l, s)
	defer o.stop()
	r := startRelay(o, slowLink, s.seed+uint64(first), &s.tally)
	defer r.stop()
	url := l.url(r.listener.Addr().String())

	s.share(n, func(i int) error {
		x := newExchange(s.seed, first+i)
		if x.framing == beforeUpload {
			// The server may reset a connection whose upload it has not read, which is a fault.
			x.upload = -1
			x.streamUpload = false
			x.expectContinue = false
		}
		err := s.call(tr, url, x)
		givenUp := x.ending == cancelSoon || x.ending == timeOut
		if err != nil && !givenUp {
			s.fail("%s: request %d failed with no fault: %v", l.name, x.token, err)
		}
		if runs := s.records[x.token].runs.Load(); runs > 1 {
			s.fail("%s: request %d was run %d times with no fault", l.name, x.token, runs)
		}
		return err
	})
	s.drain(tr)
}
