package h2

import (
	"errors"
	"os"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
)

const (
	// turnSize is the most that an upload sends at a time while others wait.
	turnSize = 16 << 10
	// A batch takes no more heads, or no more of the uploads, once it has this
	// much of them. What is in a batch is beyond recall, and ahead of all else.
	maxBatchHeads = 128 << 10
	maxBatchData  = 128 << 10
)

// connOutflow decides what a connection sends next. A stream with something
// to send is in one of its queues, unless the stream's own window is shut.
type connOutflow struct {
	window int64
	sent   int64 // of all uploads

	direct list.List[stream] // heads, and ends of uploads, which need no more window
	brief  list.List[stream] // writes that one turn can finish
	bulk   list.List[stream] // longer writes
	// The last two take turns, so a small request waits for one large upload, not all.
	servedLast *list.List[stream]

	writer writerState
	// Batches are numbered from 1. These are the latest to have reached each stage.
	taken, copied, written int64

	bytesWritten int64
	bytesRead    int64  // how many of them a response has proved that the server read
	socketRoom   int64  // how many can wait unread without blocking a write
	unsentFrom   uint32 // the first stream ID of a batch that failed before its first byte
}

// streamOutflow is the sending side of a stream.
type streamOutflow struct {
	granted, sent int64 // the server's window updates, and our DATA

	queue    *list.List[stream] // nil if it is in none
	node     list.Node[stream]
	settings int64 // how many SETTINGS frames had come when it joined the direct queue

	offset  int64    // bytesWritten before its head
	message *message // until the writer takes it
	write   write    // what is left of the call of WriteBody or WriteLast
	batch   int64    // the last to take part of a write
}

// A write is a piece of an upload. The data belongs to the caller, who waits.
type write struct {
	data    []byte
	last    bool
	trailer []codec.Pair
}

func (w *write) pending() bool { return len(w.data) > 0 || w.last }

func (s *stream) sendWindowLocked() int64 {
	return s.conn.peer.window + s.outflow.granted - s.outflow.sent
}

// roomLocked returns how much data both windows allow. It may be negative.
func (s *stream) roomLocked() int64 { return min(s.sendWindowLocked(), s.conn.outflow.window) }

func (s *stream) spendLocked(n int) {
	s.outflow.sent += int64(n)
	s.conn.outflow.window -= int64(n)
	s.conn.outflow.sent += int64(n)
}

// scheduleLocked puts the stream in the queue where it belongs, if it is in none.
func (s *stream) scheduleLocked() {
	shared := &s.conn.outflow
	f := &s.outflow
	switch {
	case f.queue != nil || s.state == closed:
		return
	case s.state == idle, f.write.last && len(f.write.data) == 0:
		f.queue = &shared.direct
		f.settings = s.conn.peer.received
	case len(f.write.data) == 0 || s.sendWindowLocked() <= 0:
		return
	case len(f.write.data) <= turnSize && f.sent < turnSize:
		f.queue = &shared.brief
	default:
		f.queue = &shared.bulk
	}
	f.queue.PushBack(&f.node, s)
}

func (s *stream) dequeueLocked() {
	if f := &s.outflow; f.queue != nil {
		f.queue.Remove(&f.node)
		f.queue = nil
	}
}

// withdrawLocked takes back what a closed stream had yet to send.
func (s *stream) withdrawLocked() {
	s.dequeueLocked()
	if m := s.outflow.message; m != nil {
		s.conn.outflow.window += int64(len(m.payload()))
		s.outflow.message = nil
		m.free()
	}
}

// nextUpload returns the stream whose turn it is to use the connection's window, or nil.
func (f *connOutflow) nextUpload() *stream {
	switch {
	case f.window <= 0:
		return nil
	case f.bulk.Len() == 0, f.brief.Len() > 0 && f.servedLast != &f.brief:
		return f.brief.Front()
	}
	return f.bulk.Front()
}

func (c *Conn) hasOutputLocked() bool {
	return c.outflow.direct.Len() > 0 || c.control.Len() > 0 ||
		c.peer.acknowledged < c.peer.received || c.outflow.nextUpload() != nil
}

// fillLocked takes into b what is to be sent next.
func (c *Conn) fillLocked(b *batch) {
	f := &c.outflow
	f.taken++
	c.acknowledgeLocked(b)
	b.firstID = c.nextID
	b.out = append(b.out, c.control.Bytes()...)
	c.control.Reset()
	c.replies = 0

	for size := 0; size < maxBatchHeads; {
		s := f.direct.Front()
		if s == nil || s.outflow.settings > c.peer.acknowledged {
			break
		}
		s.dequeueLocked()
		if s.state == idle {
			size += s.outflow.message.size + len(s.outflow.message.payload())
			b.turns = append(b.turns, s.takeHeadLocked())
		} else {
			b.turns = append(b.turns, s.takeWriteLocked(0))
		}
	}
	if c.peer.acknowledged < c.peer.received {
		return
	}
	for room := maxBatchData; room > 0; {
		s := f.nextUpload()
		if s == nil {
			break
		}
		f.servedLast = s.outflow.queue
		s.dequeueLocked()
		n := min(room, len(s.outflow.write.data), int(max(s.roomLocked(), 0)))
		if f.nextUpload() != nil {
			n = min(n, turnSize)
		}
		if n > 0 { // or SETTINGS have shut its window since it was queued
			b.turns = append(b.turns, s.takeWriteLocked(n))
			room -= n
		}
	}
}

// acknowledgeLocked answers the server's SETTINGS frames. The server applies
// a frame when it reads the answer, so a request that was admitted under the
// old settings goes before the answer, and whatever uses the new ones after it.
func (c *Conn) acknowledgeLocked(b *batch) {
	peer := &c.peer
	due := peer.received
	if first := c.outflow.direct.Front(); first != nil {
		due = first.outflow.settings
	}
	answering := peer.acknowledged < due
	for ; peer.acknowledged < due; peer.acknowledged++ {
		c.framer.WriteSettingsAck()
	}
	if due == peer.received {
		b.frameSize = peer.frameSize
		b.tableSizes = peer.tableSizes
		peer.tableSizes = nil
		return
	}
	// Until the last answer, keep to what is valid under any of the frames.
	b.frameSize = initialFrameSize
	if answering && len(peer.tableSizes) > 0 {
		b.tableSizes = []uint32{0}
	}
}

// takeHeadLocked opens the stream.
func (s *stream) takeHeadLocked() turn {
	s.advanceLocked(sendHeaders)
	s.progress = codec.Unanswered
	s.outflow.offset = s.conn.outflow.bytesWritten
	t := turn{id: s.id, message: s.outflow.message, increment: s.openWindowLocked()}
	s.outflow.message = nil
	if t.message.whole {
		t.watcher = s.watcher
		s.advanceLocked(sendEnd)
	}
	s.scheduleLocked()
	return t
}

// takeWriteLocked takes n bytes of the pending write, and its end if they are the last.
func (s *stream) takeWriteLocked(n int) turn {
	f := &s.outflow
	f.batch = s.conn.outflow.taken
	s.spendLocked(n)
	t := turn{id: s.id, uploader: s, write: f.write}
	if n < len(f.write.data) {
		t.write = write{data: f.write.data[:n]}
		f.write.data = f.write.data[n:]
		s.scheduleLocked()
		return t
	}
	f.write = write{}
	if t.write.last {
		t.watcher = s.watcher
		s.advanceLocked(sendEnd)
	}
	return t
}

// WriteBody implements [codec.Stream]. Open has queued the head.
func (s *stream) WriteBody(p []byte) error { return s.send(write{data: p}) }

// WriteLast implements [codec.Stream].
func (s *stream) WriteLast(p []byte, trailer []codec.Field) error {
	return s.send(write{data: p, last: true, trailer: codec.AppendFields(nil, trailer)})
}

// send waits until the writer has copied w. It waits for the last piece to be
// written too, or the connection might be closed with the upload still in it.
func (s *stream) send(w write) error {
	if !w.pending() {
		return nil
	}
	c := s.conn
	f := &s.outflow
	c.mu.Lock()
	defer c.unlock()
	if !c.peer.takesHead(codec.ListSize(w.trailer)) {
		s.resetLocked(http2.ErrCodeCancel, errHeadOverLimit)
	}
	f.write = w
	s.scheduleLocked()
	c.startWriterLocked()
	for {
		switch {
		case f.batch > c.outflow.copied:
			// The writer is reading the caller's bytes, which takes only a moment.
		case !f.write.pending() && (!w.last || f.batch <= c.outflow.written):
			return nil
		case s.err != nil:
			return s.err
		case c.state >= connBroken && (f.write.pending() || c.outflow.writer == writerGone):
			return c.err
		}
		s.writable.Wait()
	}
}

// SendFile implements [codec.Stream].
func (s *stream) SendFile(*os.File, int64) (int64, error) { return 0, errors.ErrUnsupported }

// Uptake implements [codec.Stream]. An upload that waits only for its turn
// shares in the progress of what is ahead of it. One whose own window is shut does not.
func (s *stream) Uptake() int64 {
	c := s.conn
	wire := c.wire.Uptake()
	c.mu.Lock()
	defer c.mu.Unlock()
	f := &s.outflow
	uptake := f.sent
	waitsItsTurn := s.state == idle || s.sendWindowLocked() > 0
	if waitsItsTurn {
		uptake += c.outflow.sent
	}
	needsNoWindow := s.state == idle || len(f.write.data) == 0
	if needsNoWindow || s.roomLocked() > 0 || f.batch == c.outflow.taken {
		uptake += wire
	}
	return uptake
}
