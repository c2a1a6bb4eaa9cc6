package h1

import (
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// A stream is one request and its response.
type stream struct {
	conn   *Conn
	pooled bool // the request may go only if the connection proves quiet

	// The upload side. For a request that is not uploading, the response side
	// owns it too and sends out at its first read.
	out        *buffer.Buffer // the head and any payload, until they are sent
	inline     bool           // out is the whole request, and is not yet sent
	chunkedOut bool
	watcher    codec.SendWatcher
	wrote      atomic.Bool
	writing    atomic.Bool // a piece of the body is being written
	writeErr   atomic.Pointer[error]

	// The response side.
	answered    atomic.Bool // a byte of the response has come
	isHead      bool
	isConnect   bool
	tunnels     bool // a CONNECT whose body is the tunnel's outgoing half
	framing     framing
	outcome     outcome
	in          *buffer.Buffer // unread bytes are in.B[start:]
	start       int
	remaining   int64 // body bytes due before the end or the next chunk
	excess      int64 // chunk framing beyond its allowance
	readErr     error // what the wire returned after the bytes in the buffer
	recent      int   // body bytes read from the wire since recentSince
	recentSince time.Time
	trailer     http.Header
	firstByte   func()
}

var streams = sync.Pool{New: func() any { return new(stream) }}

// Send sends an inline request from inside the first read of its response.
func (s *stream) Send() bool {
	s.inline = false
	defer s.requestSent()
	// After a failed write the server may still have answered, unless it saw
	// nothing of the request.
	return s.writeHead(nil) == nil || s.wrote.Load()
}

// send sends an inline request and reads the first bytes of the response.
func (s *stream) send(p []byte) (int, error) {
	wire := s.conn.wire
	if !s.pooled {
		s.Send()
		return wire.Read(p)
	}
	if err := wire.SendIfQuiet(s); err != nil {
		return 0, err
	}
	if !s.wrote.Load() {
		return 0, *s.writeErr.Load()
	}
	return wire.Read(p)
}

// read reads at least one byte from the wire, or returns an error.
func (s *stream) read(p []byte) (n int, err error) {
	if s.inline {
		n, s.readErr = s.send(p)
	}
	for tries := 0; n == 0 && s.readErr == nil; tries++ {
		if tries == 100 {
			return 0, io.ErrNoProgress
		}
		n, s.readErr = s.conn.wire.Read(p)
	}
	if n > 0 {
		return n, nil
	}
	return 0, s.readErr
}

func (s *stream) buffered() []byte { return s.in.B[s.start:] }

// fill adds bytes from the wire to the buffer, which it grows if it is full.
func (s *stream) fill() error {
	old, unread := s.in, s.buffered()
	if len(unread) == cap(old.B) {
		s.in = buffer.Get(2 * len(unread))
		s.in.B = append(s.in.B, unread...)
		old.Free()
	} else if s.start > 0 {
		old.B = append(old.B[:0], unread...)
	}
	s.start = 0
	n, err := s.read(s.in.Room())
	s.in.Extend(n)
	return err
}

// Finish implements [codec.Stream].
func (s *stream) Finish() codec.Outcome {
	switch {
	case s.outcome.Closing:
		return codec.Outcome{Retire: codec.ByServer}
	case s.outcome.Broken || s.writeErr.Load() != nil:
		return codec.Outcome{Retire: codec.Broken}
	}
	outcome := codec.Outcome{IdleLimit: s.outcome.IdleLimit}
	s.conn.rest()
	*s = stream{}
	streams.Put(s)
	return outcome
}

// AwaitClose implements [codec.Stream].
func (s *stream) AwaitClose() {}

// Uptake implements [codec.Stream].
func (s *stream) Uptake() int64 { return s.conn.wire.Uptake() }

type outcome struct {
	Closing, Broken bool
	IdleLimit       time.Duration
}

// Abort implements [codec.Stream].
func (s *stream) Abort(error) { s.conn.wire.Abort() }

// Progress implements [codec.Stream].
func (s *stream) Progress() codec.Progress {
	switch {
	case s.answered.Load():
		return codec.Reached
	case s.wrote.Load():
		return codec.Unanswered
	}
	return codec.Unsent
}

func (s *stream) failWrite(err error) {
	s.writeErr.Store(&err)
	s.conn.wire.WriteFailed(err)
}
