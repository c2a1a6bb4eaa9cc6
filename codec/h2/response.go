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

// buildHead checks a block's fields (RFC 9113, section 8.3.2).
func buildHead(fields []field) (h head, err error) {
	if len(fields) > 0 && fields[0].name.text == ":status" {
		var ok bool
		if h.status, ok = codec.ParseStatus(fields[0].value.text); !ok || h.status < 100 {
			return h, codec.Malformed("bad :status " + codec.Excerpt(fields[0].value.text))
		}
		fields = fields[1:]
	}
	header := codec.NewHeaderBuilder(len(fields))
	for i := range fields {
		switch f := &fields[i]; {
		case f.name.invalid || f.name.text[0] == ':':
			return h, codec.Malformed("invalid or misplaced header name " + codec.Excerpt(f.name.text))
		case f.value.invalid:
			return h, codec.Malformed("control character in the value of " + codec.Excerpt(f.name.text))
		case f.name.text != "Transfer-Encoding": // which means nothing here, and would mislead a proxy
			header.Add(f.name.text, f.value.text)
		}
	}
	if h.header = header.Header; h.status < 200 {
		return h, nil
	}
	if h.length, err = header.ContentLength(); err != nil {
		return h, err
	}
	h.trailerKeys, err = header.TakeTrailerKeys()
	return h, err
}

// rejectLocked resets a stream on which the server broke the rules.
func (s *stream) rejectLocked(code http2.ErrCode, why error) {
	s.progress = codec.Reached
	s.resetLocked(code, http2.StreamError{StreamID: s.id, Code: code, Cause: why})
}

// gotHeadLocked takes a header block from the server.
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
		if s.interimSize += h.size; s.interimSize > max(s.conn.config.MaxHeadBytes, maxKeptBlock) {
			return codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
		}
		if s.interim = append(s.interim, h); len(s.interim) > codec.MaxInformational {
			return codec.ErrTooManyInterim
		}
	default:
		if !s.isHead && (!codec.BodyAllowed(h.status) || endStream && h.length < 0) {
			h.length = 0
		}
		if s.final, s.expected = h, h.length; s.isHead {
			s.expected = 0
		}
		s.empty = s.isHead || endStream && s.expected == 0
	}
	s.changed.Broadcast()
	if endStream {
		s.gotEndLocked()
	}
	return nil
}

var errLongBody = codec.Malformed("server replied with more than declared Content-Length")

// gotDataLocked takes data that the stream's window has room for.
func (s *stream) gotDataLocked(data []byte, endStream bool) error {
	switch {
	case s.final.status == 0:
		return codec.Malformed("DATA before the response's head")
	case s.expected >= 0 && s.received+int64(len(data)) > s.expected:
		return errLongBody
	}
	s.appendLocked(data)
	s.changed.Broadcast()
	if endStream {
		s.gotEndLocked()
	}
	return nil
}

func (s *stream) gotEndLocked() {
	if s.received < s.expected {
		if s.sentEnd {
			s.closeLocked(io.ErrUnexpectedEOF)
		}
		s.resetLocked(http2.ErrCodeProtocol, io.ErrUnexpectedEOF)
		return
	}
	if s.gotEnd = true; s.sentEnd {
		s.closeLocked(nil)
	}
}
