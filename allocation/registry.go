package allocation

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/list"
)

// A registry lists the calls in flight, for Close, Shutdown and CancelRequest.
// It has a shard for each processor, so that calls seldom meet at a lock.
type registry struct {
	shards []shard

	closed  atomic.Bool
	left    atomic.Int64  // calls in shards that have closed, and 1 until all shards have
	drained chan struct{} // closed when left reaches zero
}

type shard struct {
	mu     sync.Mutex // guards the shard, and the listing of each of its calls
	calls  list.List[Call]
	poller poller
	closed bool
	_      [64]byte // keeps two shards out of one cache line
}

// A listing is a call's place in the registry.
type listing struct {
	shard     *shard
	inShard   list.Node[Call]
	inPoller  list.Node[Call]
	pollsLeft int
}

func newRegistry() *registry {
	r := &registry{shards: make([]shard, runtime.GOMAXPROCS(0)), drained: make(chan struct{})}
	r.left.Store(1)
	return r
}

// processorNumbers relies on a sync.Pool keeping an item for each processor.
var (
	processorNumbers = sync.Pool{New: func() any { return new(lastNumber.Add(1)) }}
	lastNumber       atomic.Uint32
)

// localShard returns the shard that the current processor usually gets.
func (r *registry) localShard() *shard {
	number := processorNumbers.Get().(*uint32)
	processorNumbers.Put(number)
	return &r.shards[*number%uint32(len(r.shards))]
}

// An admission is what the registry tells a new call.
type admission struct {
	polled  bool // the poller looks after its cancellation for now
	crowded bool // many other calls are being sent on this processor
}

// crowdSize is how many calls on a busy processor make a crowd.
const crowdSize = 8

// add lists c, unless the registry is closed. The poller may look after c for
// as long as pollFor.
func (r *registry) add(c *Call, pollFor time.Duration, now time.Time) (_ admission, ok bool) {
	s := r.localShard()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return admission{}, false
	}
	c.listing.shard = s
	s.calls.PushBack(&c.listing.inShard, c)
	busy := s.poller.countCall(now)
	if !busy {
		return admission{}, true
	}
	return admission{polled: s.startPolling(c, pollFor), crowded: s.calls.Len() >= crowdSize}, true
}

// remove reports whether c was the last call of a closed registry.
func (r *registry) remove(c *Call) (last bool) {
	s := c.listing.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls.Remove(&c.listing.inShard)
	if c.listing.inPoller.Listed() {
		s.poller.calls.Remove(&c.listing.inPoller)
	}
	return s.closed && r.countDown()
}

// close refuses further calls.
func (r *registry) close() {
	first := !r.closed.Swap(true)
	for i := range r.shards {
		s := &r.shards[i]
		s.mu.Lock()
		if !s.closed {
			s.closed = true
			r.left.Add(int64(s.calls.Len()))
		}
		s.mu.Unlock()
	}
	if first {
		r.countDown()
	}
}

func (r *registry) countDown() (drained bool) {
	if r.left.Add(-1) > 0 {
		return false
	}
	close(r.drained)
	return true
}

func (r *registry) matching(match func(*Call) bool) (calls []*Call) {
	for i := range r.shards {
		s := &r.shards[i]
		s.mu.Lock()
		for c := range s.calls.All {
			if match(c) {
				calls = append(calls, c)
			}
		}
		s.mu.Unlock()
	}
	return calls
}
