package h2

import (
	"cmp"
	"math"
	"time"
)

// A stream's receive window starts at baseWindow, and widens if its reader
// keeps up. A window that holds no data costs no memory, so the budget is on
// what is buffered: over it, no window widens and the wide ones narrow again.
const (
	baseWindow   = 256 << 10
	wideWindow   = 4 << 20 // the first step up, and net/http's fixed size
	maxWindow    = 32 << 20
	bufferBudget = 64 << 20

	// defaultConnWindow is the hard limit on what a connection's unfinished responses buffer.
	defaultConnWindow = 1 << 30
	// connUpdateSize is how much is consumed before the connection's window is topped up.
	connUpdateSize = 1 << 20
	// wideStarts is how many streams start wide after a large response, since
	// widening on demand costs a round trip.
	wideStarts = bufferBudget / wideWindow
)

// connInflow is a connection's receive window. Its parts add up to a constant.
type connInflow struct {
	available int // what the server may still send
	buffered  int // unread, of responses that have not ended
	consumed  int // not yet returned to the server

	updateAt     int
	streamWindow int // what each stream starts with
	wideStarts   int // how many are left
}

func newConnInflow(config *Config) connInflow {
	window := initialWindow + min(cmp.Or(config.ConnWindow, defaultConnWindow), math.MaxInt32-initialWindow)
	return connInflow{
		available:    window,
		updateAt:     min(connUpdateSize, window/4),
		streamWindow: cmp.Or(config.StreamWindow, baseWindow),
	}
}

// streamInflow is a stream's receive window.
type streamInflow struct {
	size      int // available + unread + consumed
	available int
	consumed  int

	// Since the window was last considered for widening:
	since   time.Duration
	flowed  int
	starved bool // the reader has had to wait for data
}

func (c *Conn) mayWidenLocked() bool {
	return c.config.StreamWindow == 0 && c.inflow.buffered < bufferBudget
}

// returnWindowLocked gives the server back n bytes of the connection's window.
// It saves small amounts up, unless the server is running short.
func (c *Conn) returnWindowLocked(n int) {
	f := &c.inflow
	f.consumed += n
	if f.consumed >= f.updateAt || f.available < f.updateAt {
		c.flushWindowLocked()
	}
}

func (c *Conn) flushWindowLocked() {
	f := &c.inflow
	if f.consumed > 0 {
		c.framer.WriteWindowUpdate(0, uint32(f.consumed))
		f.available += f.consumed
		f.consumed = 0
	}
}

// openWindowLocked sets up the window of a stream whose head is being sent.
// It returns the increment that must follow the head, if any.
func (s *stream) openWindowLocked() (increment int) {
	shared := &s.conn.inflow
	size := shared.streamWindow
	if shared.wideStarts > 0 && s.conn.mayWidenLocked() {
		shared.wideStarts--
		size = wideWindow
	}
	s.inflow = streamInflow{size: size, available: size, since: s.opened}
	return size - shared.streamWindow
}

// hasRoomLocked reports whether the stream takes n more bytes. A server that
// ignores small windows works with net/http, so it gets as much room here.
func (s *stream) hasRoomLocked(n int) bool {
	return n <= s.inflow.available || s.conn.config.StreamWindow == 0 && s.body.unread+n <= wideWindow
}

// fillWindowLocked counts n bytes that have arrived for the stream's buffer.
func (s *stream) fillWindowLocked(n int) {
	s.inflow.available -= n
	s.conn.inflow.buffered += n
}

// consumeLocked returns the window of n bytes that have left the stream's buffer.
func (s *stream) consumeLocked(n int) {
	if !s.state.receiving() {
		return // closeWindowLocked has returned it all
	}
	c := s.conn
	c.inflow.buffered -= n
	c.returnWindowLocked(n)

	f := &s.inflow
	f.consumed += n
	f.flowed += n
	if !c.mayWidenLocked() {
		s.resizeLocked(max(f.size-f.consumed, c.inflow.streamWindow))
	}
	if f.consumed == 0 || f.consumed < f.size/4 {
		return
	}
	if c.mayWidenLocked() && f.flowed >= f.size/2 {
		s.widenLocked()
	}
	c.framer.WriteWindowUpdate(s.id, uint32(f.consumed))
	f.available += f.consumed
	f.consumed = 0
}

// widenLocked takes the first step up if the reader keeps up. Further steps
// need proof that the window is what holds the transfer back: half of it has
// flowed within a few round trips.
func (s *stream) widenLocked() {
	f := &s.inflow
	now := s.conn.clock()
	switch {
	case f.size < wideWindow && (f.starved || s.body.unread < f.size/2):
		s.resizeLocked(wideWindow)
	case f.starved && now-f.since < 3*s.conn.health.rtt:
		s.resizeLocked(min(4*f.size, maxWindow))
	}
	f.since = now
	f.flowed = 0
	f.starved = false
}

// resizeLocked changes the window's size by changing what the next update returns.
func (s *stream) resizeLocked(size int) {
	s.inflow.consumed += size - s.inflow.size
	s.inflow.size = size
}

// closeWindowLocked is for a stream that will receive no more. What it holds
// unread stops counting, so that no number of finished responses stalls the rest.
func (s *stream) closeWindowLocked() {
	c := s.conn
	c.inflow.buffered -= s.body.unread
	c.returnWindowLocked(s.body.unread)
	if s.body.received > baseWindow {
		c.inflow.wideStarts = wideStarts
	}
}
