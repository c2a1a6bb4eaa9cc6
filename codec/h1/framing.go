package h1

import (
	"math"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/codec"
)

// startBody acts on a final head: it decides where the body ends and whether
// the connection outlives it.
func (s *stream) startBody(resp *http.Response, header *fields) error {
	resp.Close = takeClose(resp, header)
	if err := s.chooseFraming(resp, header); err != nil {
		return err
	}
	s.obeyKeepAlive(header.Get("Keep-Alive"))
	tunnel := s.method == http.MethodConnect && resp.StatusCode/100 == 2
	if resp.Close || tunnel || resp.StatusCode < 200 {
		s.retire(codec.ByServer)
	}
	// RFC 7234, section 5.4, as net/http applies it.
	if pragma := header.Get("Pragma"); pragma != nil && pragma[0] == "no-cache" && header.Get("Cache-Control") == nil {
		resp.Header["Cache-Control"] = []string{"no-cache"}
	}
	if s.Empty() && resp.StatusCode != http.StatusSwitchingProtocols {
		s.end()
	}
	return nil
}

// chooseFraming follows RFC 9112, section 6.3. Where a head contradicts
// itself it picks as net/http does, and trusts the connection no further.
func (s *stream) chooseFraming(resp *http.Response, header *fields) error {
	length, err := header.ContentLength()
	if err != nil {
		return err
	}
	codings := header.Get("Transfer-Encoding")
	saysChunked := len(codings) == 1 && codec.Is(codings[0], "chunked")
	hasCodings := resp.ProtoAtLeast(1, 1) // HTTP/1.0 knows of none
	chunked := saysChunked && hasCodings
	if chunked || codings != nil && !hasCodings {
		delete(resp.Header, "Transfer-Encoding")
	}
	if chunked {
		resp.TransferEncoding = []string{"chunked"}
		resp.Trailer, err = header.TakeTrailerKeys()
	}

	doubtful := header.spacedLength || header.spacedChunked || codings != nil && (length >= 0 || !hasCodings)
	switch {
	case s.method == http.MethodHead:
		resp.ContentLength = length
		return err
	case resp.StatusCode == http.StatusNotModified:
		return err // like the answer to HEAD, it says only how a body would have been sent
	case codings != nil && hasCodings && !chunked:
		return codec.Malformed("unsupported transfer encoding: only a single Transfer-Encoding of chunked is known")
	case !codec.BodyAllowed(resp.StatusCode):
		// A server that frames a 204 may go on to send that body.
		doubtful = doubtful || length > 0 || chunked
	case chunked:
		delete(resp.Header, "Content-Length")
		s.body = beforeChunk
		resp.ContentLength = -1
	case header.spacedChunked:
		return codec.Malformed("a space in the name of Transfer-Encoding leaves it unclear whether the body is chunked")
	case length >= 0:
		s.remaining = length
		resp.ContentLength = length
	case saysChunked:
		return codec.Malformed("Transfer-Encoding in an HTTP/1.0 response leaves it unclear whether the body is chunked")
	default:
		s.body = untilClose
		s.remaining = math.MaxInt64
		resp.ContentLength = -1
		resp.Close = true
	}
	if doubtful && !resp.Close {
		s.retire(codec.Broken)
	}
	return err
}

// takeClose reports whether the server will close the connection. As in
// net/http, an HTTP/1.1 response then loses its Connection header.
func takeClose(resp *http.Response, header *fields) bool {
	options := header.Get("Connection")
	if len(options) == 1 && options[0] == "keep-alive" {
		return resp.ProtoMajor < 1
	}
	closes := httpguts.HeaderValuesContainsToken(options, "close")
	if !resp.ProtoAtLeast(1, 1) {
		return closes || resp.ProtoMajor < 1 || !httpguts.HeaderValuesContainsToken(options, "keep-alive")
	}
	if closes {
		delete(resp.Header, "Connection")
	}
	return closes
}

// obeyKeepAlive applies the limits that a Keep-Alive header sets.
func (s *stream) obeyKeepAlive(values []string) {
	s.conn.usesLeft--
	for _, value := range values {
		for param := range strings.SplitSeq(value, ",") {
			name, number, _ := strings.Cut(param, "=")
			name = textproto.TrimString(name)
			n, err := strconv.ParseUint(strings.Trim(number, " \t\""), 10, 31)
			switch {
			case err != nil:
			case codec.Is(name, "timeout"):
				// The margin keeps a request from crossing the server's close.
				timeout := time.Duration(n) * time.Second
				s.outcome.IdleLimit = max(timeout-min(timeout/4, time.Second), 1)
			case codec.Is(name, "max"):
				// Some servers count down and some repeat their total. This is safe for both.
				s.conn.usesLeft = min(s.conn.usesLeft, int(n)-1)
			}
		}
	}
	if s.conn.usesLeft <= 0 {
		s.retire(codec.ByServer)
	}
}
