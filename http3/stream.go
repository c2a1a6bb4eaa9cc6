package http3

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
)

const (
	// maxPayload is the largest body that is queued with its head.
	maxPayload = 16 << 10
	// maxWrite is the most of an upload that is written at once, so that its progress shows.
	maxWrite = 32 << 10
)

// A stream is one exchange, as a [codec.Stream]. This file has its life and its request.
type stream struct {
	conn       *conn
	quic       *quic.Stream
	replayable bool
	watcher    codec.SendWatcher

	source source
	response

	unsentHead []byte // for the upload to write first
	uptake     atomic.Int64

	// The connection's lock guards the rest.
	progress codec.Progress // Reached only with a final head
	cause    error          // why it was aborted
	inConn   list.Node[stream]
}

// Open queues a request, or as much of it as flow control allows at once.
func (c *conn) Open(ctx context.Context, req *codec.Request) (_ codec.Stream, uploading bool, err error) {
	m := newMessage()
	defer m.free()
	m.fields, err = codec.AppendRequest(m.fields, req, "Go-http-client/3.0")
	if err != nil {
		return nil, false, codec.RequestError{Err: err}
	}
	if err := c.suits(req, m); err != nil {
		c.retire(codec.Broken, err) // or the pool would send the request back here
		return nil, false, refusal(err)
	}
	if !req.Replayable {
		if err := c.confirm(ctx); err != nil {
			return nil, false, refusal(err)
		}
	}
	s := &stream{conn: c, replayable: req.Replayable, watcher: req.Watcher, progress: codec.Unsent}
	s.in.source = &s.source
	s.isHead = req.Method == http.MethodHead
	if req.Trace != nil {
		s.firstByte = req.Trace.GotFirstResponseByte
	}
	// The hook runs before there is a stream, so that a panic in it leaks none.
	if req.Trace != nil && req.Trace.WroteHeaderField != nil {
		for _, f := range m.fields {
			req.Trace.WroteHeaderField(strings.ToLower(f.Name), []string{f.Value})
		}
	}
	if err := c.openStream(s); err != nil {
		return nil, false, refusal(err)
	}
	s.quic.SetReceiveFinalSizeCallback(s.source.onFinalSize)

	m.addHeaders()
	head := len(m.frames)
	whole := !req.HasBody
	if n := len(req.Payload); 0 < n && n <= maxPayload && req.Trailers == "" {
		m.frames = append(appendFrameHeader(m.frames, frameData, n), req.Payload...)
		whole = true
	}
	if whole && s.tryWrite(m.frames) {
		s.endRequest()
		return s, false, nil
	}
	s.unsentHead = bytes.Clone(m.frames[:head])
	return s, true, nil
}

// suits returns an error for a request that this server may take only over TCP.
func (c *conn) suits(req *codec.Request, m *message) error {
	switch {
	case uint64(codec.ListSize(m.fields)) > c.headLimit:
		return errHeadOverLimit
	case req.Length < 0 && c.needsLength:
		return errNeedsLength
	}
	return nil
}

// tryWrite queues all of p or, if the stream cannot take it now, nothing.
func (s *stream) tryWrite(p []byte) bool {
	if s.beginWriting() != nil {
		return false
	}
	if s.quic.TryWriteAll(p) == nil {
		return true
	}
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if s.progress == codec.Unanswered {
		s.progress = codec.Unsent
	}
	return false
}

// beginWriting precedes the first byte, after which the request may have arrived.
func (s *stream) beginWriting() error {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if s.cause == nil && s.progress == codec.Unsent {
		s.progress = codec.Unanswered
	}
	return s.cause
}

func (s *stream) endRequest() error {
	err := s.quic.Close()
	if err == nil && s.watcher != nil {
		s.watcher.RequestSent()
	}
	return err
}

func (s *stream) write(p []byte) error {
	for len(p) > 0 {
		n, err := s.quic.Write(p[:min(len(p), maxWrite)])
		s.uptake.Add(int64(n))
		if err != nil {
			return err
		}
		p = p[n:]
	}
	return nil
}

func (s *stream) WriteBody(p []byte) error {
	if head := s.unsentHead; head != nil {
		s.unsentHead = nil
		if err := s.beginWriting(); err != nil {
			return err
		}
		if err := s.write(head); err != nil {
			return err
		}
	}
	if len(p) == 0 {
		return nil
	}
	if err := s.write(appendFrameHeader(make([]byte, 0, maxFrameHeader), frameData, len(p))); err != nil {
		return err
	}
	return s.write(p)
}

func (s *stream) WriteLast(p []byte, trailer []codec.Field) error {
	if err := s.WriteBody(p); err != nil {
		return err
	}
	m := newMessage()
	defer m.free()
	m.fields = codec.AppendFields(m.fields, trailer)
	if len(m.fields) > 0 {
		m.addHeaders()
	}
	if err := s.write(m.frames); err != nil {
		return err
	}
	if s.source.complete.Load() {
		s.conn.mu.Lock()
		s.conn.closeAt = time.Now().Add(linger)
		s.conn.mu.Unlock()
	}
	return s.endRequest()
}

func (s *stream) SendFile(*os.File, int64) (int64, error) { return 0, errors.ErrUnsupported }
func (s *stream) Uptake() int64                           { return s.uptake.Load() }
func (s *stream) Upgrade() io.ReadWriteCloser             { return nil } // ReadHead refuses a 101

// AwaitClose returns once the request's side has ended, by either party's doing.
func (s *stream) AwaitClose() { <-s.quic.Context().Done() }

func (s *stream) Finish() codec.Outcome {
	s.leave(nil)
	if !s.in.atEnd() {
		// A response that can have no body is whole without its end, which is
		// probably on its way. To stop the stream now might cancel the handler.
		s.source.guard()
		time.AfterFunc(linger, func() { s.quic.CancelRead(codeNoError) })
	}
	if !errors.Is(context.Cause(s.quic.Context()), quic.ErrStreamClosed) {
		s.quic.CancelWrite(codeCancelled) // the server has stopped the upload, or it never began
	}
	s.in.buffer.Free()
	s.in = input{err: io.EOF}
	return codec.Outcome{}
}

func (s *stream) Abort(cause error) {
	s.leave(cause)
	s.cancel()
}

func (s *stream) leave(cause error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if s.cause == nil {
		s.cause = cause
	}
	if s.inConn.Listed() {
		s.conn.streams.Remove(&s.inConn)
	}
}

func (s *stream) cancel() {
	s.quic.CancelWrite(codeCancelled)
	s.quic.CancelRead(codeCancelled)
}

func (s *stream) Progress() codec.Progress {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	return s.progress
}
