package h2

import (
	"io"
	"net/http"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

// A head is a decoded header block: a response's head, or its trailers.
type head struct {
	status      int // zero for trailers
	header      http.Header
	trailerKeys http.Header
	length      int64
	size        int
}

// connectionSpecific reports whether a canonical name is of a field that means
// nothing in HTTP/2 (RFC 9113, section 8.2.2), and would mislead a proxy.
func connectionSpecific(name string) bool {
	switch name {
	case "Connection", "Keep-Alive", "Proxy-Connection", "Transfer-Encoding", "Upgrade":
		return true
	}
	return false
}

// buildHead checks a block's fields (RFC 9113, section 8.3.2).
func buildHead(fields []field) (h head, err error) {
	if len(fields) > 0 && fields[0].name.text == ":status" {
		text := fields[0].value.text
		status, ok := codec.ParseStatus(text)
		if !ok || status < 100 {
			return h, codec.Malformed("bad :status " + codec.Excerpt(text))
		}
		h.status = status
		fields = fields[1:]
	}
	final := h.status >= 200
	header := codec.NewHeaderBuilder(len(fields))
	for i := range fields {
		f := &fields[i]
		switch {
		case f.name.invalid || f.name.text[0] == ':':
			return h, codec.Malformed("invalid or misplaced header name " + codec.Excerpt(f.name.text))
		case f.value.invalid:
			return h, codec.Malformed("control character in the value of " + codec.Excerpt(f.name.text))
		case !final || !connectionSpecific(f.name.text):
			header.Add(f.name.text, f.value.text)
		}
	}
	h.header = header.Header
	if !final {
		return h, nil
	}
	// The frames say where the body ends and what the trailers are, so fields
	// that make no sense can only be dropped.
	h.length, err = header.ContentLength()
	if err != nil {
		delete(h.header, "Content-Length")
		h.length = -1
	}
	h.trailerKeys, _ = header.TakeTrailerKeys()
	return h, nil
}

// onHead takes a header block from the server, or the reason why it is no good.
func (c *Conn) onHead(id uint32, h head, err error, endStream bool) {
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

func (s *stream) gotHeadLocked(h head, endStream bool) error {
	switch {
	case s.final.status != 0 && (h.status != 0 || !endStream):
		return codec.Malformed("a second head, or trailers that do not end the stream")
	case s.final.status != 0:
		s.trailer = h.header
	case h.status == 0:
		return codec.Malformed("missing :status")
	case h.status == http.StatusSwitchingProtocols:
		return codec.Malformed("status 101 in HTTP/2")
	case h.status < 200 && endStream:
		return codec.Malformed("1xx response ends the stream")
	case h.status < 200:
		return s.gotInterimLocked(h)
	case s.isHead:
		s.final = h
		s.empty = true
	default:
		if !codec.BodyAllowed(h.status) || endStream && h.length < 0 {
			h.length = 0
		}
		s.final = h
		s.body.expected = h.length
		s.empty = endStream && h.length == 0
	}
	return nil
}

// gotInterimLocked bounds the 1xx heads that wait for the caller.
func (s *stream) gotInterimLocked(h head) error {
	limit := s.conn.config.MaxHeadBytes
	s.interim = append(s.interim, h)
	s.interimSize += h.size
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
	case s.final.status == 0:
		s.rejectLocked(http2.ErrCodeProtocol, codec.Malformed("DATA before the response's head"))
	case !codec.BodyAllowed(s.final.status):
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
