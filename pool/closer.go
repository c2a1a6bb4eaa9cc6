package pool

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec"
)

// A closer closes connections side by side, since each may take a moment to say goodbye.
type closer struct {
	finished atomic.Uint64 // how many have closed
	running  sync.Map      // of *Conn to a channel that closes after it and its event
}

// start closes c, whose host is locked, on a goroutine of its own.
func (k *closer) start(c *Conn) {
	h := c.host
	event := Event{Kind: Closed, Address: h.target.Address, Conn: c, Duration: time.Since(h.epoch) - c.opened, Reason: c.reason, Err: c.cause}
	done := make(chan struct{})
	k.running.Store(c, done)
	go func() {
		defer close(done)
		if event.Reason != codec.Upgraded {
			c.Codec.Close()
		}
		k.finished.Add(1)
		k.running.Delete(c) // first, or a hook that closes the transport would wait for itself
		h.pool.emit(event)
		now := h.lock()
		c.freeSlot()
		h.unlock(now)
	}()
}

// done returns a channel that closes when the closes now running have ended.
func (k *closer) done() <-chan struct{} {
	var running []chan struct{}
	for _, done := range k.running.Range {
		running = append(running, done.(chan struct{}))
	}
	all := make(chan struct{})
	go func() {
		for _, done := range running {
			<-done
		}
		close(all)
	}()
	return all
}
