package h2

import (
	"io"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

// A connState is a stage in a connection's life. It only moves forward, and may skip stages.
type connState uint8

const (
	connOpen     connState = iota
	connDraining           // it works, but new requests should go elsewhere
	connBroken             // a write has failed, and the reader takes what has already arrived
	connClosed             // every stream has ended
)

// enterLocked makes every change of a connection's state. The first reason stands.
func (c *Conn) enterLocked(next connState, why codec.CloseReason, err error) {
	if next <= c.state {
		return
	}
	if c.state == connOpen {
		c.retired = why
	}
	c.state = next
	c.err = err
	if next == connClosed {
		c.health.stop()
		c.eachStreamLocked(func(s *stream) { s.closeLocked(err) })
	}
}

// drainLocked steers new requests away, and leaves the running ones alone.
func (c *Conn) drainLocked(why codec.CloseReason) { c.enterLocked(connDraining, why, nil) }

// eachStreamLocked visits the active streams. The visitor may close the one it is given.
func (c *Conn) eachStreamLocked(visit func(*stream)) {
	for _, s := range c.streams {
		visit(s)
	}
	for s := range c.outflow.direct.All {
		if s.state == idle {
			visit(s)
		}
	}
}

// A streamState is one of RFC 9113, section 5.1. A frame counts as sent once
// the writer has taken it into a batch.
type streamState uint8

const (
	idle             streamState = iota // its head is queued
	open                                // both ends are sending
	halfClosedLocal                     // the request is complete
	halfClosedRemote                    // the response is complete
	closed
)

type streamEvent uint8

const (
	sendHeaders streamEvent = iota
	sendEnd
	receiveEnd
	reset // by either end, or by the end of the connection
)

// after returns the state that an event leads to.
func (state streamState) after(event streamEvent) streamState {
	switch {
	case state == idle && event == sendHeaders:
		return open
	case state == open && event == sendEnd:
		return halfClosedLocal
	case state == open && event == receiveEnd:
		return halfClosedRemote
	case state == halfClosedLocal && event == receiveEnd, state == halfClosedRemote && event == sendEnd, event == reset:
		return closed
	}
	return state
}

// receiving reports whether more of the response may come.
func (state streamState) receiving() bool { return state != halfClosedRemote && state != closed }

// advanceLocked makes every change of a stream's state.
func (s *stream) advanceLocked(event streamEvent) {
	c := s.conn
	before := s.state
	s.state = before.after(event)
	if before == idle && s.state == open {
		s.id = c.nextID
		c.nextID += 2
		if c.streams == nil {
			c.streams = map[uint32]*stream{}
		}
		c.streams[s.id] = s
	}
	if before.receiving() && !s.state.receiving() {
		s.body.end = io.EOF
		if event == reset {
			s.body.end = codec.UnexpectedEOF(s.err) // a write's error or a context's cause may be io.EOF
		}
		s.closeWindowLocked()
		s.readable.Signal()
	}
	if before != closed && s.state == closed {
		c.active--
		delete(c.streams, s.id)
		s.withdrawLocked()
		s.writable.Broadcast()
	}
}

// closeLocked ends a stream early. A response that has ended stays whole; err
// is then only for the upload.
func (s *stream) closeLocked(err error) {
	if s.state != closed {
		s.err = err
		s.advanceLocked(reset)
	}
}

// resetLocked closes a stream and tells the server, if it knows of the stream.
func (s *stream) resetLocked(code http2.ErrCode, err error) {
	if s.state != idle && s.state != closed {
		s.conn.framer.WriteRSTStream(s.id, code)
	}
	s.closeLocked(err)
}

// rejectLocked resets a stream on which the server broke the rules.
func (s *stream) rejectLocked(code http2.ErrCode, why error) {
	s.progress = codec.Reached
	s.resetLocked(code, http2.StreamError{StreamID: s.id, Code: code, Cause: why})
}
