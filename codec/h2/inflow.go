package h2

import "time"

// Every stream may hold baseWindow of unread data, and the connection's window
// has room for all of them at once, so unread streams never stall the others.
// Larger windows come out of a shared budget.
const (
	baseWindow   = 256 << 10
	wideWindow   = 4 << 20 // the first step up
	maxWindow    = 32 << 20
	sharedBudget = 64 << 20

	// connUpdateSize is how much is consumed before the connection's window is topped up.
	connUpdateSize = 1 << 20
	// wideStarts is how many streams start wide after a large response, since
	// growing on demand costs a round trip.
	wideStarts = 64
	// fastEnough is a time for half a window that earns the first step up on any path.
	fastEnough = 100 * time.Millisecond
	// tooSlow is a time for half a window after which a stream starts to give back what it borrowed.
	tooSlow = 2 * time.Second
)

// connInflow is a connection's receive window.
type connInflow struct {
	available    int // what the peer may still send
	consumed     int // what has been read or discarded but not yet returned
	updateAt     int
	streamWindow int  // what each stream starts with
	grows        bool // whether streams may get more
	lent         int  // the part of sharedBudget in use
	wideStarts   int
}

func newConnInflow(config *Config) connInflow {
	f := connInflow{available: config.ConnWindow, streamWindow: config.StreamWindow}
	if f.streamWindow == 0 {
		f.streamWindow, f.grows = baseWindow, true
	}
	if f.available == 0 {
		f.available = int(min(int64(MaxStreams)*int64(f.streamWindow)+sharedBudget+connUpdateSize, 1<<30))
	}
	f.updateAt = min(connUpdateSize, f.available/4)
	return f
}

// streamInflow is a stream's receive window.
type streamInflow struct {
	size      int // available + unread + consumed
	available int
	consumed  int

	// Since the window was last considered for growth:
	since   time.Duration
	flowed  int
	starved bool // the reader has had to wait for data
}

// returnWindowLocked gives the peer back n bytes of the connection's window.
// It saves small amounts up, unless the peer is running short.
func (c *Conn) returnWindowLocked(n int) {
	f := &c.inflow
	if f.consumed += n; f.consumed >= f.updateAt || f.available < f.updateAt {
		c.flushWindowLocked()
	}
}

func (c *Conn) flushWindowLocked() {
	if f := &c.inflow; f.consumed > 0 {
		c.framer.WriteWindowUpdate(0, uint32(f.consumed))
		f.available += f.consumed
		f.consumed = 0
	}
}

// openWindowLocked sets up the window of a stream whose head has been queued.
func (s *stream) openWindowLocked() {
	shared := &s.conn.inflow
	s.inflow = streamInflow{size: shared.streamWindow, available: shared.streamWindow, since: s.opened}
	if shared.wideStarts > 0 && shared.lent+wideWindow <= sharedBudget/2 {
		shared.wideStarts--
		s.resizeLocked(wideWindow)
		s.updateWindowLocked()
	}
}

// consumeLocked returns the window of n bytes that have left the stream's buffer.
func (s *stream) consumeLocked(n int) {
	if s.released {
		return // Abort has returned it all
	}
	s.conn.returnWindowLocked(n)
	f := &s.inflow
	f.consumed += n
	f.flowed += n
	if borrowed := f.size - s.conn.inflow.streamWindow; borrowed > 0 && s.conn.clock()-f.since > tooSlow {
		s.resizeLocked(f.size - min(borrowed, f.consumed))
	}
	if !s.receiving() || f.consumed == 0 || f.consumed < f.size/4 {
		return
	}
	if s.conn.inflow.grows && f.flowed >= f.size/2 {
		s.growLocked()
	}
	s.updateWindowLocked()
}

// growLocked widens a window that holds the transfer back: the reader keeps
// up, and half the window has flowed in about a round trip.
func (s *stream) growLocked() {
	f, now := &s.inflow, s.conn.clock()
	switch {
	case f.size < wideWindow && (f.starved || s.unread < f.size/2) && now-f.since < max(8*s.conn.health.rtt, fastEnough):
		s.resizeLocked(wideWindow)
	case f.starved && now-f.since < 3*s.conn.health.rtt:
		s.resizeLocked(min(4*f.size, maxWindow))
	}
	f.since, f.flowed, f.starved = now, 0, false
}

// resizeLocked borrows what the budget allows towards a window of the given
// size, or repays it out of what has been consumed.
func (s *stream) resizeLocked(size int) {
	shared, f := &s.conn.inflow, &s.inflow
	more := min(size-f.size, sharedBudget-shared.lent)
	shared.lent += more
	f.size += more
	f.consumed += more
}

func (s *stream) updateWindowLocked() {
	f := &s.inflow
	s.conn.framer.WriteWindowUpdate(s.id, uint32(f.consumed))
	f.available += f.consumed
	f.consumed = 0
}

// closeWindowLocked returns all that the stream holds of the connection's window and budget.
func (s *stream) closeWindowLocked() {
	shared := &s.conn.inflow
	shared.lent -= s.inflow.size - shared.streamWindow
	if shared.grows && s.received > baseWindow {
		shared.wideStarts = wideStarts
	}
	if s.unread > 0 {
		shared.consumed += s.unread
		s.conn.flushWindowLocked()
	}
}
