package allocation

import (
	"time"

	"github.com/sluice/sluice/internal/list"
)

const (
	// pollInterval is how often a poller looks for cancelled calls.
	pollInterval = 5 * time.Millisecond
	// maxPolls of a call cost about as much as watching it.
	maxPolls = 10
	// busyCalls in one interval are enough to pay for the timer.
	busyCalls = 25
)

// A poller stands in for the watchers of a busy shard's young calls. Watching a
// context costs allocations, and watching Request.Cancel costs a goroutine, yet
// most calls are over before either could matter. So one timer looks at them
// all, and only those that last get a watcher. The shard's lock guards it.
type poller struct {
	calls list.List[Call]
	timer *time.Timer
	armed bool

	intervalStart time.Time
	begun         int // calls since intervalStart
	begunBefore   int // calls in the interval just before
}

// countCall notes a new call, and reports whether the shard is busy.
func (p *poller) countCall(now time.Time) (busy bool) {
	elapsed := now.Sub(p.intervalStart)
	if elapsed >= pollInterval {
		p.begunBefore = p.begun
		if elapsed >= 2*pollInterval {
			p.begunBefore = 0
		}
		p.intervalStart = now
		p.begun = 0
	}
	p.begun++
	return p.begunBefore >= busyCalls
}

// startPolling reports whether the poller took c. If so, it hands c to a watcher
// two intervals before limit at the latest. The shard's lock is held.
func (s *shard) startPolling(c *Call, limit time.Duration) bool {
	c.listing.pollsLeft = int(min(maxPolls, limit/pollInterval-2))
	if c.listing.pollsLeft <= 0 {
		return false
	}
	s.poller.calls.PushBack(&c.listing.inPoller, c)
	s.armPoller()
	return true
}

func (s *shard) armPoller() {
	p := &s.poller
	switch {
	case p.timer == nil:
		p.timer = time.AfterFunc(pollInterval, s.poll)
	case !p.armed:
		p.timer.Reset(pollInterval)
	}
	p.armed = true
}

func (s *shard) poll() {
	var young, old []*Call
	s.mu.Lock()
	for c := range s.poller.calls.All {
		c.listing.pollsLeft--
		if c.listing.pollsLeft > 0 {
			young = append(young, c)
		} else {
			s.poller.calls.Remove(&c.listing.inPoller)
			old = append(old, c)
		}
	}
	s.poller.armed = false
	if len(young) > 0 {
		s.armPoller()
	}
	s.mu.Unlock()

	// A context is the caller's code, so the lock is not held for these.
	for _, c := range old {
		c.watch()
	}
	for _, c := range young {
		if c.cancellation() != nil {
			go c.abortIfCancelled() // closing a connection may take a while
		}
	}
}
