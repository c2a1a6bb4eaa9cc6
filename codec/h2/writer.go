package h2

import (
	"encoding/binary"
	"math"
	"runtime"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

const (
	// maxKeptBatch is the largest batch whose space is recycled.
	maxKeptBatch = 1 << 20
	// fewCallers is how many held streams still leave writes unlikely to be shared.
	fewCallers = 4
)

type writerState uint8

const (
	writerResting writerState = iota // there is no goroutine, and so no stack to pay for
	writerRunning
	writerGone // for good: a write has failed, or the connection has ended
)

// A batch is the frames of one write. What goes into it is chosen under the
// lock, and then encoded and copied outside it.
type batch struct {
	turns      []turn
	firstID    uint32 // of the streams that it opens
	frameSize  int
	tableSizes []uint32 // for the encoder to apply first
	out        []byte
	block      []byte // scratch space for a header block
}

// A turn is one stream's part of a batch: its message, or a piece of its upload.
type turn struct {
	id      uint32
	watcher codec.SendWatcher // if it ends the request

	message   *message
	increment int // to add to the stream's receive window

	write    write
	uploader *stream
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (c *Conn) startWriterLocked() {
	if c.outflow.writer == writerResting && (c.hasOutputLocked() || c.state == connClosed) {
		c.outflow.writer = writerRunning
		go c.runWriter()
	}
}

// runWriter does the writing that might block, so that it never holds up a caller or the reader.
func (c *Conn) runWriter() {
	c.mu.Lock()
	for c.outflow.writer == writerRunning && c.hasOutputLocked() {
		if c.held > fewCallers && c.outflow.nextUpload() == nil {
			c.yieldLocked() // other callers are probably runnable: let them add their requests
		}
		if !c.hasOutputLocked() {
			break // it was cancelled meanwhile
		}
		bulk := c.writeBatchLocked()
		if bulk && !c.hasOutputLocked() {
			c.yieldLocked() // an upload is about to bring its next piece
		}
	}
	switch {
	case c.outflow.writer == writerGone:
		c.unlockAndReport()
	case c.state == connClosed:
		c.outflow.writer = writerGone
		c.mu.Unlock()
		c.wire.Close()
		close(c.writerDone)
	default:
		c.outflow.writer = writerResting
		c.shedIfIdleLocked()
		c.mu.Unlock()
	}
}

func (c *Conn) yieldLocked() {
	c.mu.Unlock()
	runtime.Gosched()
	c.mu.Lock()
}

// writeIfQuickLocked lets the caller of Open be the writer for one batch, which
// saves waking a thread. That is for a connection with few requests, whose
// writes would not be shared anyway, and only if the write cannot block: the
// socket has room even for all that the server may not have read.
func (c *Conn) writeIfQuickLocked(size int) {
	f := &c.outflow
	unread := f.bytesWritten - f.bytesRead + int64(c.control.Len()+size)
	if f.writer != writerResting || c.held > fewCallers || unread > f.socketRoom || f.direct.Len() > 1 || f.nextUpload() != nil {
		return
	}
	f.writer = writerRunning
	c.writeBatchLocked()
	if f.writer == writerRunning {
		f.writer = writerResting
	}
}

// writeBatchLocked sends one batch, and reports whether it was a large piece
// of an upload. It releases the lock meanwhile.
func (c *Conn) writeBatchLocked() (bulk bool) {
	f := &c.outflow
	b := batches.Get().(*batch)
	defer b.free()
	c.fillLocked(b)
	if c.reports.told != c.capacityLocked() {
		go c.report() // the owner may close the connection, which waits for the writer
	}
	c.mu.Unlock()

	uploads := b.encode(c.encoder)
	if uploads {
		c.mu.Lock()
		f.copied = f.taken
		b.wakeUploadersLocked(false)
		c.mu.Unlock()
	}
	n, err := c.send(b.out)
	for i := range b.turns {
		if watcher := b.turns[i].watcher; watcher != nil && err == nil {
			watcher.RequestSent()
		}
	}

	if err != nil {
		// The reader ends the connection, after any responses or GOAWAY that have arrived.
		c.wire.WriteFailed(err)
	}

	c.mu.Lock()
	f.bytesWritten += int64(n)
	if err == nil {
		f.written = f.taken
	} else {
		if n == 0 {
			f.unsentFrom = b.firstID
		}
		f.writer = writerGone
		close(c.writerDone)
		c.enterLocked(connBroken, codec.Broken, err)
		c.eachStreamLocked(func(s *stream) { s.writable.Broadcast() })
	}
	b.wakeUploadersLocked(true)
	return uploads && n > turnSize
}

func (b *batch) free() {
	if cap(b.out) <= maxKeptBatch {
		clear(b.turns)
		*b = batch{turns: b.turns[:0], out: b.out[:0], block: b.block}
		batches.Put(b)
	}
}

// wakeUploadersLocked wakes the callers whose wait may have ended now that
// the batch is copied, or written.
func (b *batch) wakeUploadersLocked(written bool) {
	for i := range b.turns {
		t := &b.turns[i]
		s := t.uploader
		switch {
		case s == nil:
		case s.err != nil, s.conn.state >= connBroken:
			s.writable.Broadcast()
		case t.write.last == written && !s.outflow.write.pending():
			s.writable.Broadcast()
		}
	}
}

// send writes p to the wire.
func (c *Conn) send(p []byte) (sent int, err error) {
	timeout := c.config.WriteByteTimeout
	if timeout <= 0 && !c.config.ShortWrites {
		return c.wire.Write(p)
	}
	if timeout <= 0 {
		timeout = math.MaxInt64
	}
	// TLS cannot resume after a deadline, so progress is measured by the record.
	stalled := time.AfterFunc(timeout, func() {
		c.mu.Lock()
		c.enterLocked(connBroken, codec.Broken, errWriteTimeout)
		c.mu.Unlock()
		c.wire.Abort()
	})
	for sent < len(p) && err == nil {
		stalled.Reset(timeout)
		var n int
		n, err = c.wire.Write(p[sent:min(sent+socket.TLSRecordSize, len(p))])
		sent += n
	}
	if !stalled.Stop() {
		err = errWriteTimeout
	}
	return sent, err
}

// encode turns the turns into frames, and reports whether any was of an upload.
func (b *batch) encode(e *encoder) (uploads bool) {
	for _, size := range b.tableSizes {
		e.setPeerTableSize(size)
	}
	for i := range b.turns {
		t := &b.turns[i]
		if t.message != nil {
			b.addMessage(e, t)
		} else {
			b.addWrite(e, t)
			uploads = true
		}
	}
	return uploads
}

func (b *batch) addMessage(e *encoder, t *turn) {
	m := t.message
	b.addBlock(e, t.id, m.fields, m.whole && m.body == nil)
	if m.body != nil {
		b.addData(t.id, m.body.B, true)
	}
	m.free()
	if t.increment > 0 {
		b.addFrame(http2.FrameWindowUpdate, 0, t.id, binary.BigEndian.AppendUint32(b.block[:0], uint32(t.increment)))
	}
}

func (b *batch) addWrite(e *encoder, t *turn) {
	w := &t.write
	hasTrailer := len(w.trailer) > 0
	if len(w.data) > 0 || !hasTrailer {
		b.addData(t.id, w.data, w.last && !hasTrailer)
	}
	if hasTrailer {
		b.addBlock(e, t.id, w.trailer, true)
	}
}

// addBlock adds a header block in as many frames as it needs.
func (b *batch) addBlock(e *encoder, id uint32, fields []codec.Pair, endStream bool) {
	b.block = e.encode(b.block[:0], fields)
	block := b.block
	kind := http2.FrameHeaders
	var flags http2.Flags
	if endStream {
		flags = http2.FlagHeadersEndStream
	}
	for ; len(block) > b.frameSize; block = block[b.frameSize:] {
		b.addFrame(kind, flags, id, block[:b.frameSize])
		kind = http2.FrameContinuation
		flags = 0
	}
	b.addFrame(kind, flags|http2.FlagHeadersEndHeaders, id, block)
}

func (b *batch) addData(id uint32, data []byte, endStream bool) {
	for ; len(data) > b.frameSize; data = data[b.frameSize:] {
		b.addFrame(http2.FrameData, 0, id, data[:b.frameSize])
	}
	var flags http2.Flags
	if endStream {
		flags = http2.FlagDataEndStream
	}
	b.addFrame(http2.FrameData, flags, id, data)
}

// addFrame does without a Framer, which would copy the payload a second time.
func (b *batch) addFrame(kind http2.FrameType, flags http2.Flags, id uint32, payload []byte) {
	n := len(payload)
	b.out = append(b.out, byte(n>>16), byte(n>>8), byte(n), byte(kind), byte(flags))
	b.out = binary.BigEndian.AppendUint32(b.out, id)
	b.out = append(b.out, payload...)
}
