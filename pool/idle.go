package pool

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// idleOrder finds the longest idle connection of all hosts, without a lock
// that each request would have to take.
//
// A connection takes a ticket when it goes idle. Hosts are ranked by the ticket
// of their longest idle connection. Reuse leaves a rank too low, and it is
// corrected only when an eviction finds that host on top.
type idleOrder struct {
	entered, left atomic.Uint64 // how often a connection has gone idle, and stopped being idle
	limit         atomic.Int64  // on idle connections

	mu    sync.Mutex
	hosts list.Heap[host] // every host with an idle connection, and some without
}

// maxIdle returns the lesser of MaxIdle and a quarter of the files that the process may open.
func (p *Pool) maxIdle() int {
	limit := max(fileLimit()/4, 1)
	if p.config.MaxIdle > 0 {
		return min(limit, p.config.MaxIdle)
	}
	return limit
}

func (c *Conn) enterIdle(now instant) {
	h, order := c.host, &c.host.pool.idle
	c.idleSince = now
	c.idleTicket = order.entered.Add(1)
	h.idle.PushBack(&c.inIdle, c)
	if !h.inIdleOrder.Listed() {
		order.rank(h)
	}
}

func (c *Conn) leaveIdle() {
	if c.isIdle() {
		c.host.idle.Remove(&c.inIdle)
		c.host.pool.idle.left.Add(1)
	}
}

// enforceIdleLimits closes what c, by being idle, makes too many for its host.
func (c *Conn) enforceIdleLimits(now instant) {
	h := c.host
	if h.waiting() > 0 {
		h.dispatch(now) // it may be this lane's turn
	}
	switch {
	case !c.isIdle():
	case h.pool.closingIdle.Load():
		c.retire(codec.ByClient, now)
	case h.config.KeepNoIdle || h.config.SingleUse:
		c.retire(codec.IdleLimit, now)
	case h.config.MaxIdlePerHost > 0 && h.idle.Len() > h.config.MaxIdlePerHost:
		longest := h.idle.Front()
		if longest.idleSince == c.idleSince {
			longest = c // on a tie, close the one that net/http would
		}
		longest.retire(codec.IdleLimit, now)
	}
}

// rank corrects the rank of a locked host, and reports whether it is on top.
func (o *idleOrder) rank(h *host) bool {
	if h.idle.Len() == 0 {
		o.remove(h)
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	h.idleRank = h.idle.Front().idleTicket
	o.hosts.Put(&h.inIdleOrder, h)
	return o.hosts.Top() == h
}

func (o *idleOrder) remove(h *host) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.hosts.Remove(&h.inIdleOrder)
}

// count may be too low while other connections come and go, but is never too high.
func (o *idleOrder) count() int64 {
	entered := o.entered.Load()
	return int64(entered - o.left.Load())
}

func (o *idleOrder) trim() { o.trimTo(o.limit.Load()) }

// trimTo closes the longest idle connections beyond keep. No host may be locked.
func (o *idleOrder) trimTo(keep int64) {
	for o.count() > keep {
		o.mu.Lock()
		h := o.hosts.Top()
		o.mu.Unlock()
		if h == nil {
			return
		}
		now := h.lock()
		if o.rank(h) && o.count() > keep {
			h.idle.Front().retire(codec.IdleLimit, now)
		}
		h.mu.Unlock() // the close will see to h's waiters
	}
}

// filesPerDial is how many idle connections make way for a dial. Its look-up and its race need several files.
const filesPerDial = 4

// withFiles runs a dial or a look-up. While that finds the process out of
// files, it closes idle connections of any host and tries again.
func (p *Pool) withFiles(ctx context.Context, try func() error) error {
	p.idle.limit.Store(int64(p.maxIdle())) // the file limit can change
	for {
		closes := p.closer.finished.Load()
		err := try()
		if !route.OutOfFiles(err) {
			return err
		}
		p.idle.trimTo(max(p.idle.count()-filesPerDial, 0))
		select {
		case <-p.closer.done():
		case <-ctx.Done():
			return err
		}
		if p.closer.finished.Load() == closes {
			return err
		}
	}
}
