package h2

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

// A stream is one request and its response. The connection's lock guards it.
type stream struct {
	conn      *Conn
	isHead    bool
	firstByte func()
	watcher   codec.SendWatcher
	opened    time.Duration

	state    streamState
	id       uint32 // zero if it has never left idle
	progress codec.Progress
	err      error // why it closed early, or was released
	released bool  // its caller has called Finish or Abort

	readable sync.Cond // the response side waits on it
	writable sync.Cond // the upload does, and AwaitClose
	inflow   streamInflow
	outflow  streamOutflow

	interim     []codec.Head // 1xx heads that the caller has not yet read
	interimSize int
	final       codec.Head // its status is zero until it arrives
	empty       bool       // the final head ended the response
	body        body
	trailer     http.Header
}

var streams = sync.Pool{New: func() any { return new(stream) }}

func newStream(c *Conn, req *codec.Request) *stream {
	s := streams.Get().(*stream)
	s.conn = c
	s.isHead = req.Method == http.MethodHead
	s.watcher = req.Watcher
	s.opened = c.clock()
	s.progress = codec.Unsent
	s.readable.L = &c.mu
	s.writable.L = &c.mu
	if req.Trace != nil {
		s.firstByte = req.Trace.GotFirstResponseByte
	}
	return s
}

// Finish implements [codec.Stream].
func (s *stream) Finish() codec.Outcome {
	c := s.conn
	c.mu.Lock()
	s.releaseLocked(codec.ErrBodyClosed)
	inBatch := s.outflow.batch > c.outflow.written
	c.unlockAfterRelease()
	if !inBatch {
		s.body.current.Free()
		*s = stream{}
		streams.Put(s)
	}
	return codec.Outcome{}
}

// Abort implements [codec.Stream].
func (s *stream) Abort(cause error) {
	c := s.conn
	c.mu.Lock()
	defer c.unlockAfterRelease()
	if s.state.receiving() && cause != codec.ErrBodyClosed {
		c.probeIfSilentLocked(s.opened)
	}
	s.releaseLocked(cause)
	if s.body.unread > 0 {
		c.flushWindowLocked()
	}
}

func (s *stream) releaseLocked(cause error) {
	if s.released {
		return
	}
	s.released = true
	s.resetLocked(http2.ErrCodeCancel, cause)
	if s.err == nil {
		// It closed in good order, but its last piece may be in a blocked write.
		s.err = cause
		s.writable.Broadcast()
	}
	s.conn.held--
	s.conn.shedIfIdleLocked()
}

// shedIfIdleLocked drops what a burst of requests has left on a connection that now has none.
func (c *Conn) shedIfIdleLocked() {
	if c.held > 0 {
		return
	}
	const fewStreams, fewFrames = 8, 256
	if c.mostHeld > fewStreams {
		c.streams = nil // a map never shrinks
		c.mostHeld = 0
	}
	if c.control.Len() == 0 && c.control.Cap() > fewFrames {
		c.control = bytes.Buffer{}
	}
}

// Progress implements [codec.Stream].
func (s *stream) Progress() codec.Progress {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.progress == codec.Unanswered && c.state == connClosed && c.outflow.written < c.outflow.taken {
		// The write that holds the head is about to fail, perhaps before its first byte.
		c.mu.Unlock()
		select {
		case <-c.writerDone:
		case <-time.After(socket.LingerTime):
		}
		c.mu.Lock()
	}
	if s.progress == codec.Unanswered && s.id >= c.outflow.unsentFrom {
		return codec.Unsent
	}
	return s.progress
}

// ReadHead implements [codec.Stream].
func (s *stream) ReadHead(resp *http.Response, limit int) (int, error) {
	h, err := s.nextHead()
	if err != nil {
		return 0, err
	}
	if s.firstByte != nil {
		s.firstByte()
		s.firstByte = nil
	}
	if h.Size > limit {
		return 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
	}
	resp.Proto = "HTTP/2.0"
	resp.ProtoMajor = 2
	h.Fill(resp)
	return h.Size, nil
}

func (s *stream) nextHead() (codec.Head, error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for {
		switch {
		case len(s.interim) > 0:
			h := s.interim[0]
			s.interim = s.interim[1:]
			s.interimSize -= h.Size
			return h, nil
		case s.final.Status != 0:
			return s.final, nil
		case s.state == closed:
			return codec.Head{}, s.err
		}
		s.readable.Wait()
	}
}

// Empty implements [codec.Stream]. The field is not written after the final head.
func (s *stream) Empty() bool { return s.empty }

// Trailer implements [codec.Stream]. The field is not written after the end.
func (s *stream) Trailer() http.Header { return s.trailer }

// Upgrade implements [codec.Stream]. HTTP/2 has no 101 response.
func (s *stream) Upgrade() io.ReadWriteCloser { return nil }

// AwaitClose implements [codec.Stream].
func (s *stream) AwaitClose() {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for s.err == nil && (s.state != closed || s.outflow.batch > s.conn.outflow.written) && s.conn.state < connBroken {
		s.writable.Wait()
	}
}
