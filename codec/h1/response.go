package h1

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// ReadHead implements [codec.Stream].
func (s *stream) ReadHead(resp *http.Response, limit int) (int, error) {
	if s.in == nil {
		if err := s.awaitFirstByte(); err != nil {
			return 0, err
		}
	}
	blank, err := s.seekStatusLine(limit)
	if err != nil {
		return 0, err
	}
	block, lines, err := s.readBlock(limit-blank, 1, true)
	if err != nil {
		return 0, err
	}
	statusLine, rest := cutLine(block)
	if err := parseStatusLine(resp, asString(statusLine)); err != nil {
		return 0, err
	}
	header, err := parseFields(rest, lines-1)
	if err != nil {
		return 0, err
	}
	resp.Header = header.Header
	if !codec.Informational(resp.StatusCode) {
		err = s.chooseFraming(resp, &header)
	}
	return blank + len(block), err
}

func (s *stream) awaitFirstByte() error {
	s.in = buffer.Get(s.conn.config.ReadBufferSize)
	if err := s.fill(); err != nil {
		// A failed write explains an empty read, but a TLS alert explains the write.
		if writeErr := s.writeErr.Load(); writeErr != nil && (err == io.EOF || errors.Is(err, net.ErrClosed)) {
			return *writeErr
		}
		return err
	}
	if s.pooled && !s.wrote.Load() {
		return codec.ErrStrayBytes // the upload has yet to send the head
	}
	s.answered.Store(true)
	if s.firstByte != nil {
		s.firstByte()
	}
	return nil
}

// seekStatusLine skips blank lines and returns their size. It fails as soon
// as what follows cannot be HTTP, since another protocol may never send a
// blank line.
func (s *stream) seekStatusLine(limit int) (skipped int, err error) {
	const prefix = "HTTP/"
	for skipped <= limit {
		switch b := s.buffered(); {
		case len(b) > 0 && (b[0] == '\r' || b[0] == '\n'):
			s.start++
			skipped++
		case len(b) >= len(prefix) && string(b[:len(prefix)]) == prefix:
			return skipped, nil
		case !strings.HasPrefix(prefix, string(b)):
			line, _ := cutLine(b)
			return 0, codec.NotHTTP(string(line))
		default:
			if err := s.fill(); err != nil {
				return 0, unexpectedEOF(err)
			}
		}
	}
	return 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
}

// errNotBuffered ends a read that was told not to block.
var errNotBuffered = errors.New("not buffered")

// readBlock returns a private copy of the lines up to and including the next
// blank one, and how many come before that one. All but startLines are fields.
func (s *stream) readBlock(limit, startLines int, block bool) (text []byte, lines int, err error) {
	maxLines := codec.MaxFields(s.conn.config.MaxHeadBytes) + startLines
	lineStart, searched := 0, 0
	for {
		b := s.buffered()
		for {
			i := bytes.IndexByte(b[searched:], '\n')
			if i < 0 {
				break
			}
			end := searched + i + 1
			if end > limit {
				return nil, 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
			}
			if size := end - lineStart; size == 1 || size == 2 && b[lineStart] == '\r' {
				s.start += end
				text = make([]byte, end)
				copy(text, b)
				return text, lines, nil
			}
			if lines++; lines > maxLines {
				return nil, 0, codec.ErrTooManyFields
			}
			lineStart, searched = end, end
		}
		if searched = len(b); searched >= limit {
			return nil, 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
		}
		if !block {
			return nil, 0, errNotBuffered
		}
		if err := s.fill(); err != nil {
			return nil, 0, unexpectedEOF(err)
		}
	}
}

func unexpectedEOF(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}

// cutLine splits b after its first line, which it returns without CRLF or LF.
func cutLine(b []byte) (line, rest []byte) {
	end := bytes.IndexByte(b, '\n')
	if end < 0 {
		return b, nil
	}
	if line = b[:end]; end > 0 && b[end-1] == '\r' {
		line = b[:end-1]
	}
	return line, b[end+1:]
}

// asString is for bytes of a private block that will not change again.
func asString(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

func parseStatusLine(resp *http.Response, line string) error {
	proto, status, _ := strings.Cut(line, " ")
	for strings.HasPrefix(status, " ") {
		status = status[1:]
	}
	code, _, _ := strings.Cut(status, " ")
	var versionOK, codeOK bool
	resp.Proto, resp.Status = proto, status
	resp.ProtoMajor, resp.ProtoMinor, versionOK = http.ParseHTTPVersion(proto)
	resp.StatusCode, codeOK = codec.ParseStatus(code)
	if !versionOK || !codeOK || !codec.ValidValue(status) {
		return codec.Malformed("bad status line " + codec.Excerpt(line))
	}
	return nil
}

// parseFields parses a private block of the given number of lines. It tidies
// the block in place, so that every name and value can be a part of it.
func parseFields(block []byte, lines int) (codec.HeaderBuilder, error) {
	header := codec.NewHeaderBuilder(lines)
	for {
		line, rest := cutLine(block)
		if len(line) == 0 {
			return header, nil
		}
		for rest[0] == ' ' || rest[0] == '\t' { // an obsolete fold: join the lines
			var more []byte
			more, rest = cutLine(rest)
			line = append(append(bytes.TrimRight(line, " \t"), ' '), bytes.Trim(more, " \t")...)
		}
		block = rest
		name, ok := canonicalizeName(line)
		if !ok {
			return header, codec.Malformed("bad header line")
		}
		value := asString(line[len(name)+1:])
		if !codec.ValidValue(value) {
			return header, codec.Malformed("control character in the value of " + codec.Excerpt(name))
		}
		header.Add(name, textproto.TrimString(value))
	}
}

// canonicalizeName returns the name that line starts with, in canonical case.
func canonicalizeName(line []byte) (name string, ok bool) {
	startsWord, wrongCase := true, false
	for i, c := range line {
		switch {
		case 'a' <= c && c <= 'z':
			wrongCase = wrongCase || startsWord
		case 'A' <= c && c <= 'Z':
			wrongCase = wrongCase || !startsWord
		case c == ':':
			if wrongCase {
				fixCase(line[:i])
			}
			return asString(line[:i]), i > 0
		case c == ' ':
			return spacedName(line)
		case c != '-' && !httpguts.IsTokenRune(rune(c)):
			return "", false
		}
		startsWord = c == '-'
	}
	return "", false
}

func fixCase(name []byte) {
	startsWord := true
	for i, c := range name {
		if startsWord && 'a' <= c && c <= 'z' || !startsWord && 'A' <= c && c <= 'Z' {
			name[i] = c ^ 0x20
		}
		startsWord = c == '-'
	}
}

// spacedName keeps a name with spaces as it is, so that it matches no real
// header. If it would frame the body without them, the response is ambiguous.
func spacedName(line []byte) (name string, ok bool) {
	name, _, ok = strings.Cut(asString(line), ":")
	bare := strings.ReplaceAll(name, " ", "")
	return name, ok && name[0] != ' ' && httpguts.ValidHeaderFieldName(bare) &&
		!codec.Is(bare, "Content-Length") && !codec.Is(bare, "Transfer-Encoding")
}

// chooseFraming decides where the body ends (RFC 9112, section 6.3) and
// whether the connection outlives it.
func (s *stream) chooseFraming(resp *http.Response, header *codec.HeaderBuilder) error {
	length, err := header.ContentLength()
	if err != nil {
		return err
	}
	// Without a body, the header only says how one would have been sent.
	chunked, err := takeChunked(resp, header)
	if err != nil && !s.isHead && resp.StatusCode != http.StatusNotModified {
		return err
	}
	err = nil
	s.readConnectionHeaders(resp, header)
	// RFC 7234, section 5.4, as net/http applies it.
	if pragma := header.Get("Pragma"); pragma != nil && pragma[0] == "no-cache" && header.Get("Cache-Control") == nil {
		resp.Header["Cache-Control"] = []string{"no-cache"}
	}
	connected := s.isConnect && resp.StatusCode/100 == 2
	switch {
	case s.isHead:
		resp.ContentLength = length
	case !codec.BodyAllowed(resp.StatusCode):
		// A server that frames a 204 may go on to send that body.
		s.outcome.Broken = resp.StatusCode == http.StatusNoContent && (length > 0 || chunked)
	case connected && s.tunnels, length < 0 && !chunked:
		s.framing, s.remaining, resp.ContentLength, resp.Close = untilClose, math.MaxInt64, -1, true
	case length >= 0 && chunked:
		return codec.Malformed("both Content-Length and Transfer-Encoding")
	case chunked:
		s.framing, resp.ContentLength = beforeChunk, -1
	default:
		s.remaining, resp.ContentLength = length, length
	}
	// An idle timer's 408 may not say that it closes the connection, and only that tells it from a handler's.
	if resp.StatusCode == http.StatusRequestTimeout && s.pooled && !resp.Close && !chunked && s.remaining <= int64(len(s.buffered())) {
		resp.Close = s.readErr != nil || s.conn.endsSoon()
	}
	if resp.Close || connected || resp.StatusCode < 200 {
		s.outcome.Closing = true
	}
	if chunked {
		resp.TransferEncoding = []string{"chunked"}
		resp.Trailer, err = header.TakeTrailerKeys()
	}
	if s.Empty() && resp.StatusCode != http.StatusSwitchingProtocols {
		s.end()
	}
	return err
}

// takeChunked removes Transfer-Encoding and reports whether it was there.
func takeChunked(resp *http.Response, header *codec.HeaderBuilder) (bool, error) {
	codings := header.Get("Transfer-Encoding")
	switch {
	case codings == nil:
		return false, nil
	case len(codings) > 1 || !codec.Is(codings[0], "chunked"):
		return false, codec.Malformed("unsupported transfer encoding " + codec.Excerpt(strings.Join(codings, ", ")))
	case !resp.ProtoAtLeast(1, 1):
		return false, codec.Malformed("Transfer-Encoding in an HTTP/1.0 response")
	}
	delete(resp.Header, "Transfer-Encoding")
	return true, nil
}

func (s *stream) readConnectionHeaders(resp *http.Response, header *codec.HeaderBuilder) {
	options := header.Get("Connection")
	keepAlive := len(options) == 1 && options[0] == "keep-alive"
	resp.Close = !keepAlive && httpguts.HeaderValuesContainsToken(options, "close")
	if !resp.ProtoAtLeast(1, 1) {
		resp.Close = resp.Close || resp.ProtoMajor < 1 || !httpguts.HeaderValuesContainsToken(options, "keep-alive")
	} else if resp.Close {
		delete(resp.Header, "Connection")
	}

	s.conn.usesLeft--
	for _, value := range header.Get("Keep-Alive") {
		for param := range strings.SplitSeq(value, ",") {
			name, number, _ := strings.Cut(param, "=")
			n, err := strconv.ParseUint(strings.Trim(number, " \t\""), 10, 31)
			switch name = textproto.TrimString(name); {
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
		s.outcome.Closing = true
	}
}
