package h2

import (
	"io"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

// onHead takes a header block from the server, or the reason why it is no good.
func (c *Conn) onHead(id uint32, h codec.Head, err error, endStream bool) {
	c.mu.Lock()
	defer c.unlock()
	c.health.gotResponse()
	s := c.streams[id]
	if s == nil {
		return // such as a late answer to a request that was cancelled
	}
	c.refusals = 0
	c.outflow.bytesRead = max(c.outflow.bytesRead, s.outflow.offset)
	s.progress = codec.Reached
	if !s.state.receiving() {
		s.rejectLocked(http2.ErrCodeStreamClosed, errAfterEnd)
		return
	}
	if err == nil {
		err = s.gotHeadLocked(h, endStream)
	}
	if err != nil {
		s.rejectLocked(http2.ErrCodeProtocol, err)
		return
	}
	s.readable.Signal()
	if endStream {
		s.gotEndLocked()
	}
}

func (s *stream) gotHeadLocked(h codec.Head, endStream bool) error {
	switch {
	case s.final.Status != 0 && (h.Status != 0 || !endStream):
		return codec.Malformed("a second head, or trailers that do not end the stream")
	case s.final.Status != 0:
		s.trailer = h.Header
	case h.CheckStatus() != nil:
		return h.CheckStatus()
	case h.Status < 200 && endStream:
		return codec.Malformed("1xx response ends the stream")
	case h.Status < 200:
		return s.gotInterimLocked(h)
	case s.isHead:
		s.final = h
		s.empty = true
	default:
		if !codec.BodyAllowed(h.Status) || endStream && h.Length < 0 {
			h.Length = 0
		}
		s.final = h
		s.body.expected = h.Length
		s.empty = endStream && h.Length == 0
	}
	return nil
}

// gotInterimLocked bounds the 1xx heads that wait for the caller.
func (s *stream) gotInterimLocked(h codec.Head) error {
	limit := s.conn.config.MaxHeadBytes
	s.interim = append(s.interim, h)
	s.interimSize += h.Size
	switch {
	case s.interimSize > max(limit, blockSlack):
		return codec.HeadTooLarge(limit)
	case len(s.interim) > codec.MaxInformational:
		return codec.ErrTooManyInterim
	}
	return nil
}

// onData takes all or part of a DATA frame.
func (c *Conn) onData(id uint32, data []byte, padding int, endStream bool) error {
	p := newPiece(data)
	size := len(data) + padding
	c.mu.Lock()
	defer c.unlock()
	switch {
	case id >= c.nextID:
		return protocolError("DATA on a stream that was never opened")
	case size > c.inflow.available:
		return connError{http2.ErrCodeFlowControl, errWindowOverrun}
	}
	c.inflow.available -= size
	c.health.gotResponse()

	s := c.streams[id]
	switch {
	case s == nil: // such as a late answer to a request that was cancelled
	case !s.state.receiving():
		s.rejectLocked(http2.ErrCodeStreamClosed, errAfterEnd)
	case !s.hasRoomLocked(size):
		s.rejectLocked(http2.ErrCodeFlowControl, errWindowOverrun)
	case s.final.Status == 0:
		s.rejectLocked(http2.ErrCodeProtocol, codec.Malformed("DATA before the response's head"))
	case !codec.BodyAllowed(s.final.Status):
		s.gotDataLocked(piece{}, size, endStream)
		return nil
	case s.body.expected >= 0 && s.body.received+int64(len(data)) > s.body.expected:
		s.rejectLocked(http2.ErrCodeProtocol, errLongBody)
	default:
		s.gotDataLocked(p, padding, endStream)
		return nil
	}
	p.chunk.Free()
	c.returnWindowLocked(size)
	return nil
}

// gotDataLocked buffers p, and returns the window of the bytes that came with it but are not kept.
func (s *stream) gotDataLocked(p piece, dropped int, endStream bool) {
	s.fillWindowLocked(len(p.data) + dropped)
	if len(p.data) > 0 {
		s.body.add(p)
		s.readable.Signal()
	}
	if dropped > 0 {
		s.consumeLocked(dropped)
	}
	if endStream {
		s.gotEndLocked()
	}
}

func (s *stream) gotEndLocked() {
	switch {
	case s.body.received >= s.body.expected:
		s.advanceLocked(receiveEnd)
	case s.state == halfClosedLocal: // the server has closed it already
		s.closeLocked(io.ErrUnexpectedEOF)
	default:
		s.resetLocked(http2.ErrCodeProtocol, io.ErrUnexpectedEOF)
	}
}
