package h2

import (
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// maxChunkSize is the size of the buffers that hold a long body.
const maxChunkSize = 64 << 10

// A stream is one request and its response. The connection's lock guards it.
type stream struct {
	conn      *Conn
	id        uint32
	isHead    bool
	firstByte func()
	watcher   codec.SendWatcher
	opened    time.Duration
	batch     uint64 // the batch that holds its HEADERS

	sentEnd  bool // we have sent END_STREAM
	gotEnd   bool // the server has
	closed   bool // in both directions, by those or by a reset
	released bool // the caller has called Finish or Abort
	progress codec.Progress
	err      error // why it closed early
	changed  sync.Cond

	sendWindow int64
	inflow     streamInflow

	interim     []head // 1xx heads that the caller has not yet read
	interimSize int
	final       head // its status is zero until it arrives
	empty       bool
	expected    int64 // the body's length; -1 if unknown
	received    int64
	trailer     http.Header

	chunks     []*buffer.Buffer // unread data, from chunks[0].B[start:]
	firstChunk [1]*buffer.Buffer
	start      int
	unread     int
	lent       *buffer.Buffer // what Next returned last
}

var streams = sync.Pool{New: func() any { return new(stream) }}

func (s *stream) receiving() bool { return !s.gotEnd && !s.closed }

// closeLocked takes the stream off the connection. A response that has ended
// stays whole; err is then only for the upload.
func (s *stream) closeLocked(err error) {
	if s.closed {
		return
	}
	s.closed, s.err = true, err
	delete(s.conn.streams, s.id)
	s.changed.Broadcast()
	if !s.sentEnd {
		s.conn.canUpload.Broadcast()
	}
}

// resetLocked closes the stream and tells the server.
func (s *stream) resetLocked(code http2.ErrCode, err error) {
	if !s.closed {
		s.conn.framer.WriteRSTStream(s.id, code)
		s.closeLocked(err)
	}
}

// Finish implements [codec.Stream].
func (s *stream) Finish() codec.Outcome {
	s.conn.mu.Lock()
	s.releaseLocked(codec.ErrBodyClosed)
	s.conn.mu.Unlock()
	s.lent.Free()
	*s = stream{}
	streams.Put(s)
	return codec.Outcome{}
}

// Abort implements [codec.Stream].
func (s *stream) Abort(cause error) {
	c := s.conn
	c.mu.Lock()
	wasWaiting := s.receiving() && cause != codec.ErrBodyClosed
	s.releaseLocked(cause)
	if wasWaiting {
		c.doubtIfSilentLocked(s.opened)
	}
	c.unlockAndReport()
}

func (s *stream) releaseLocked(cause error) {
	if s.released {
		return
	}
	s.released = true
	s.conn.held--
	s.resetLocked(http2.ErrCodeCancel, cause)
	s.closeWindowLocked()
}

// Progress implements [codec.Stream].
func (s *stream) Progress() codec.Progress {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.progress == codec.Unanswered && c.err != nil && s.batch > c.batchesTaken {
		return codec.Unsent
	}
	return s.progress
}

var statusLines = sync.OnceValue(func() *[1000]string {
	var lines [1000]string
	for code := range lines {
		lines[code] = strconv.Itoa(code) + " " + http.StatusText(code)
	}
	return &lines
})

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
	if h.size > limit {
		return 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
	}
	resp.Proto, resp.ProtoMajor = "HTTP/2.0", 2
	resp.StatusCode, resp.Status = h.status, statusLines()[h.status]
	resp.Header, resp.Trailer, resp.ContentLength = h.header, h.trailerKeys, h.length
	return h.size, nil
}

func (s *stream) nextHead() (h head, err error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for {
		switch {
		case len(s.interim) > 0:
			h, s.interim = s.interim[0], s.interim[1:]
			s.interimSize -= h.size
			return h, nil
		case s.final.status != 0:
			return s.final, nil
		case s.closed:
			return h, s.err
		}
		s.changed.Wait()
	}
}

// Empty implements [codec.Stream]. The field is not written after the final head.
func (s *stream) Empty() bool { return s.empty }

// Trailer implements [codec.Stream]. The field is not written after the end.
func (s *stream) Trailer() http.Header { return s.trailer }

// appendLocked buffers data from the server.
func (s *stream) appendLocked(data []byte) {
	s.unread += len(data)
	for len(data) > 0 {
		if len(s.chunks) == 0 {
			s.chunks = s.firstChunk[:0]
		}
		if len(s.chunks) == 0 || len(s.chunks[len(s.chunks)-1].Room()) == 0 {
			// With no length to go by, each chunk is as large as what is waiting.
			size := int64(s.unread)
			if s.expected >= 0 {
				size = min(4*size, s.expected-s.received)
			}
			s.chunks = append(s.chunks, buffer.Get(int(min(size, maxChunkSize))))
		}
		last := s.chunks[len(s.chunks)-1]
		n := copy(last.Room(), data)
		last.Extend(n)
		s.received += int64(n)
		data = data[n:]
	}
}

// popLocked removes the first chunk and returns it.
func (s *stream) popLocked() *buffer.Buffer {
	chunk := s.chunks[0]
	s.chunks[0] = nil
	s.chunks, s.start = s.chunks[1:], 0
	return chunk
}

// awaitDataLocked waits until there is unread data or there will be no more.
func (s *stream) awaitDataLocked() {
	for s.unread == 0 && s.receiving() {
		s.inflow.starved = true
		s.changed.Wait()
	}
}

// endErrorLocked returns io.EOF or the stream's error once nothing is left to read.
func (s *stream) endErrorLocked() error {
	switch {
	case s.unread > 0 || s.receiving():
		return nil
	case s.gotEnd:
		return io.EOF
	case s.err == io.EOF: // from a write, or a context's cause
		return io.ErrUnexpectedEOF
	}
	return s.err
}

// Read implements [codec.Stream].
func (s *stream) Read(p []byte) (n int, err error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if len(p) > 0 {
		s.awaitDataLocked()
	}
	for n < len(p) && len(s.chunks) > 0 {
		copied := copy(p[n:], s.chunks[0].B[s.start:])
		n += copied
		if s.start += copied; s.start == len(s.chunks[0].B) {
			s.popLocked().Free()
		}
	}
	s.unread -= n
	s.consumeLocked(n)
	return n, s.endErrorLocked()
}

// Next implements [codec.Stream].
func (s *stream) Next() ([]byte, error) {
	s.lent.Free()
	s.lent = nil
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.awaitDataLocked()
	if s.unread == 0 {
		return nil, s.endErrorLocked()
	}
	piece := s.chunks[0].B[s.start:]
	s.lent = s.popLocked()
	s.unread -= len(piece)
	s.consumeLocked(len(piece))
	return piece, nil
}

// Skip implements [codec.Stream]. A reset costs less than reading on.
func (s *stream) Skip() codec.Rest {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for len(s.chunks) > 0 {
		s.popLocked().Free()
	}
	if !s.released {
		s.conn.returnWindowLocked(s.unread)
	}
	if s.unread = 0; s.gotEnd {
		return codec.RestNone
	}
	s.conn.flushWindowLocked()
	return codec.RestAbandon
}

// Upgrade implements [codec.Stream]. HTTP/2 has no 101 response.
func (s *stream) Upgrade() io.ReadWriteCloser { return nil }

// AwaitClose implements [codec.Stream].
func (s *stream) AwaitClose() {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for !s.closed {
		s.changed.Wait()
	}
}
