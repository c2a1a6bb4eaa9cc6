package allocation

import (
	"net/http"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
)

// Watching a context costs allocations, and watching Request.Cancel costs a
// goroutine. On a busy transport most calls are over before that could matter,
// so one timer polls the young calls and starts watching those that last.
const (
	pollInterval = 5 * time.Millisecond
	// pollFor is the age by which polling a call has cost about as much as watching it.
	pollFor = 50 * time.Millisecond
	// busyGap is the time between calls below which they share the timer's cost.
	busyGap = time.Millisecond
)

// A transport is crowded when this many calls are in flight and they begin this close together.
const (
	crowdSize = 8
	crowdGap  = 100 * time.Microsecond
)

// A registry lists the calls in flight.
type registry struct {
	mu        sync.Mutex
	young     callList // not yet watched
	others    callList
	count     int
	lastBegin time.Time
	poller    *time.Timer
	polling   bool
	drained   chan struct{} // not nil once closed; itself closed when no call is left
}

// A callList is linked through its calls.
type callList struct{ head *Call }

// listed is a call's place in the registry, whose lock guards it.
type listed struct {
	list       *callList
	prev, next *Call
	watchAt    time.Time
}

func (l *callList) add(c *Call) {
	c.listed.list, c.listed.prev, c.listed.next = l, nil, l.head
	if l.head != nil {
		l.head.listed.prev = c
	}
	l.head = c
}

func (l *callList) remove(c *Call) {
	at := c.listed
	if at.prev != nil {
		at.prev.listed.next = at.next
	} else {
		l.head = at.next
	}
	if at.next != nil {
		at.next.listed.prev = at.prev
	}
	c.listed = listed{}
}

// add lists c unless the registry is closed. If c needs watching and watchNow
// is false, the registry sees to it before a timeout that is timeLeft away.
func (r *registry) add(c *Call, needsWatch bool, timeLeft time.Duration, now time.Time) (ok, watchNow bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.drained != nil {
		return false, false
	}
	// A bubble's clock stands still while a test waits for a cancel to take effect.
	gap := now.Sub(r.lastBegin)
	busy := !c.inBubble && gap < busyGap
	r.count++
	c.crowded = busy && gap < crowdGap && r.count >= crowdSize
	if r.lastBegin = now; !needsWatch || !busy || timeLeft <= 2*pollInterval {
		r.others.add(c)
		return true, needsWatch
	}
	r.young.add(c)
	c.listed.watchAt = now.Add(min(pollFor, timeLeft-2*pollInterval))
	if r.poller == nil {
		r.poller = time.AfterFunc(pollInterval, r.poll)
	} else if !r.polling {
		r.poller.Reset(pollInterval)
	}
	r.polling = true
	return true, false
}

// remove reports whether c was the last call of a closed registry.
func (r *registry) remove(c *Call) (last bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c.listed.list.remove(c)
	r.count--
	return r.drained != nil && r.signalIfDrained()
}

func (r *registry) signalIfDrained() bool {
	if r.count > 0 {
		return false
	}
	if r.poller != nil {
		r.poller.Stop()
	}
	close(r.drained)
	return true
}

// close refuses further calls, and returns a channel that closes when none is left.
func (r *registry) close() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.drained == nil {
		r.drained = make(chan struct{})
		r.signalIfDrained()
	}
	return r.drained
}

func (r *registry) isClosed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.drained != nil
}

func (r *registry) poll() {
	now := time.Now()
	var newer, older []*Call
	r.mu.Lock()
	for c := r.young.head; c != nil; {
		next := c.listed.next
		if now.After(c.listed.watchAt) {
			r.young.remove(c)
			r.others.add(c)
			older = append(older, c)
		} else {
			newer = append(newer, c)
		}
		c = next
	}
	if r.polling = r.young.head != nil; r.polling {
		r.poller.Reset(pollInterval)
	}
	r.mu.Unlock()

	for _, c := range older {
		c.watch()
	}
	for _, c := range newer {
		if cause := c.cancellation(); cause != nil {
			go c.abort(cause) // closing a connection may take a while
		}
	}
}

func (r *registry) matching(match func(*Call) bool) (calls []*Call) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, first := range []*Call{r.young.head, r.others.head} {
		for c := first; c != nil; c = c.listed.next {
			if match(c) {
				calls = append(calls, c)
			}
		}
	}
	return calls
}

// CancelRequest aborts the calls for req.
func (e *Engine) CancelRequest(req *http.Request) {
	// http.Client closes Request.Cancel first. That is watched already, so a
	// wave of timeouts does not search the list once for each.
	if isClosed(cancelChannel(req)) {
		return
	}
	for _, c := range e.calls.matching(func(c *Call) bool { return c.req == req }) {
		c.abort(codec.ErrCanceled)
	}
}
