package h2

import (
	"context"
	"sync/atomic"

	"github.com/sluice/sluice/codec"
)

// A capacity is the arguments of [codec.Owner.SetStreamLimit].
type capacity struct{ limit, ended int }

// reports is what a connection has told its owner.
type reports struct {
	owner   codec.Owner
	retired atomic.Bool
	told    capacity
	telling bool            // a goroutine is in SetStreamLimit, and will look for changes afterwards
	waiters []chan struct{} // closed when it has finished
}

// capacityLocked returns what the owner should know. Below the limit the
// owner sees room anyway, so the ended streams are not worth a call.
func (c *Conn) capacityLocked() capacity {
	switch {
	case c.peer.received == 0 || c.state != connOpen:
		return c.reports.told
	case c.held < c.peer.streamLimit:
		return capacity{limit: c.peer.streamLimit}
	}
	return capacity{limit: c.peer.streamLimit, ended: c.held - c.active}
}

func (c *Conn) report() {
	c.mu.Lock()
	c.unlockAndReport()
}

// unlockAndReport releases the lock and brings the owner up to date.
func (c *Conn) unlockAndReport() {
	r := &c.reports
	for !r.telling && r.told != c.capacityLocked() {
		now := c.capacityLocked()
		r.told = now
		r.telling = true
		c.mu.Unlock()
		r.owner.SetStreamLimit(now.limit, now.ended)
		c.mu.Lock()
		r.telling = false
		for _, waiter := range r.waiters {
			close(waiter)
		}
		r.waiters = nil
	}
	why := c.retired
	cause := c.err
	c.mu.Unlock()
	// Everyone who passes here reports until one report has got through, so
	// the retry of a failed request cannot be given this connection again.
	if why != "" && !r.retired.Load() {
		r.owner.Retire(why, cause)
		r.retired.Store(true)
	}
}

// awaitReportLocked waits for a report that is under way, and returns false if
// ctx ends first. It releases the lock meanwhile.
func (c *Conn) awaitReportLocked(ctx context.Context) bool {
	done := make(chan struct{})
	c.reports.waiters = append(c.reports.waiters, done)
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}

// unlockAfterRelease is unlock for a stream whose grant is about to go back. The
// owner must first hear that it no longer counts as ended, or it would give the
// stream's place out twice. The report under way may be too old for that, but the next is not.
func (c *Conn) unlockAfterRelease() {
	for range 2 {
		if c.reports.telling {
			c.awaitReportLocked(context.Background())
		}
	}
	c.unlock()
}
