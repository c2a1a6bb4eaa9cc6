package h1

import (
	"errors"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// A stream is one request and its response.
type stream struct {
	conn      *Conn
	method    string
	pooled    bool // the connection may be stale, so it must prove quiet before the request goes
	watcher   codec.SendWatcher
	firstByte func() // the trace's hook, or nil

	// progress is a codec.Progress. It goes from Unsent to Unanswered to
	// Reached, and back to Unsent only if the first write sends nothing.
	progress atomic.Uint32

	// The request side.
	out      *buffer.Buffer // the head and any payload, until they are sent
	upload   *upload        // nil if the request is inline
	writeErr atomic.Pointer[error]

	// The response side.
	in        input
	body      bodyState
	remaining int64 // body bytes that are due before the state changes
	excess    int64 // chunk framing beyond its allowance
	trailer   http.Header
	outcome   codec.Outcome
}

var streams = sync.Pool{New: func() any { return new(stream) }}

// An inline write must not block. Any peer reads alwaysInline bytes at once;
// more has to fit in the socket's send buffer.
const (
	alwaysInline = 4 << 10
	maxInline    = 64 << 10
	usualHead    = 2 << 10
)

// newStream encodes req's head, and its payload if the request is inline.
func newStream(c *Conn, req *codec.Request) *stream {
	s := streams.Get().(*stream)
	s.conn = c
	s.method = req.Method
	s.pooled = req.Pooled
	s.watcher = req.Watcher
	s.in = input{wire: c.wire, size: c.config.ReadBufferSize}
	s.progress.Store(uint32(codec.Unsent))
	if req.Trace != nil {
		s.firstByte = req.Trace.GotFirstResponseByte
	}

	framing := framingOf(req)
	// A server may take a body with no framing for the next request. One that
	// refuses a CONNECT may do that whatever the framing.
	if req.Close || framing == sendUnframed || req.HasBody && req.Method == http.MethodConnect {
		s.retire(codec.ByServer)
	}

	room := usualHead
	if 0 < req.Length && req.Length <= maxInline { // a longer body never shares the head's write
		room += int(req.Length)
	}
	s.out = buffer.Get(room)
	s.out.B = appendHead(s.out.B, req, framing)

	whole := !req.HasBody || req.Payload != nil && framing == sendSized
	size := len(s.out.B) + len(req.Payload)
	if whole && (size <= alwaysInline || size <= maxInline && size <= c.wire.Socket.SendCapacity()) {
		s.out.B = append(s.out.B, req.Payload...)
	} else {
		s.upload = newUpload(framing)
	}
	return s
}

// retire keeps the connection from carrying another exchange. The first reason stands.
func (s *stream) retire(why codec.CloseReason) {
	if s.outcome.Retire == "" {
		s.outcome.Retire = why
	}
}

var errUntrusted = errors.New("sluice: the response was framed doubtfully, was followed by stray bytes, or came before the request had been sent")

// Finish implements [codec.Stream].
func (s *stream) Finish() codec.Outcome {
	if s.writeErr.Load() != nil || s.upload != nil && !s.upload.complete() {
		s.retire(codec.Broken)
	}
	outcome := s.outcome
	if outcome.Retire == codec.Broken {
		outcome.Cause = errUntrusted
	}
	if outcome.Retire == "" {
		s.conn.wire.Socket.Watch()
		s.conn.setBusy(false)
		*s = stream{}
		streams.Put(s)
	}
	return outcome
}

// Abort implements [codec.Stream].
func (s *stream) Abort(error) {
	s.conn.wire.Abort()
	if s.upload != nil {
		s.upload.enter(uploadAborted)
	}
}

// Progress implements [codec.Stream].
func (s *stream) Progress() codec.Progress { return codec.Progress(s.progress.Load()) }

func (s *stream) moveProgress(from, to codec.Progress) {
	s.progress.CompareAndSwap(uint32(from), uint32(to))
}
