package h1

import (
	"bytes"
	"errors"
	"net/http"
	"strings"

	"github.com/sluice/sluice/codec"
)

// ReadHead implements [codec.Stream].
func (s *stream) ReadHead(resp *http.Response, limit int) (int, error) {
	if s.Progress() != codec.Reached {
		if err := s.awaitFirstByte(); err != nil {
			return 0, err
		}
	}
	blank, err := s.seekStatusLine(limit)
	if err != nil {
		return 0, err
	}
	block, lines, err := s.readBlock(limit-blank, mayBlock)
	if err != nil {
		return 0, err
	}
	statusLine, rest := cutLine(block)
	if err := parseStatusLine(resp, statusLine); err != nil {
		return 0, err
	}
	header, err := parseFields(rest, lines-1)
	if err != nil {
		return 0, err
	}
	resp.Header = header.Header
	if !codec.Informational(resp.StatusCode) {
		err = s.startBody(resp, &header)
	}
	return blank + len(block), err
}

func (s *stream) awaitFirstByte() error {
	if s.upload == nil {
		if err := s.sendInline(); err != nil {
			return err
		}
	}
	if err := s.in.fill(); err != nil {
		return s.explainByWrite(err)
	}
	if s.pooled && s.Progress() == codec.Unsent {
		return codec.ErrStrayBytes // the upload has yet to send the head
	}
	s.progress.Store(uint32(codec.Reached))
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
		have := s.in.unread()
		start := have[:min(len(have), len(prefix))]
		switch {
		case string(start) == prefix:
			return skipped, nil
		case len(have) > 0 && (have[0] == '\r' || have[0] == '\n'):
			s.in.consume(1)
			skipped++
		case !strings.HasPrefix(prefix, string(start)):
			line, _ := cutLine(have)
			return 0, codec.NotHTTP(string(line))
		default:
			if err := s.fillMore(); err != nil {
				return 0, err
			}
		}
	}
	return 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
}

// fillMore reads on in a response that cannot end here.
func (s *stream) fillMore() error { return s.explainByWrite(codec.UnexpectedEOF(s.in.fill())) }

// A patience says whether a step of parsing may read from the wire.
type patience bool

const (
	mayBlock     patience = true
	bufferedOnly patience = false // it gives errNotBuffered instead
)

var errNotBuffered = errors.New("not buffered")

// readBlock consumes the lines up to and including the next blank one, and
// returns them and how many come before that one.
func (s *stream) readBlock(limit int, wait patience) (block []byte, lines int, err error) {
	var lineStart, searched int
	for {
		have := s.in.unread()
		have = have[:min(len(have), max(limit, 0))]
		for {
			i := bytes.IndexByte(have[searched:], '\n')
			if i < 0 {
				break
			}
			searched += i + 1
			line := have[lineStart:searched]
			if string(line) == "\r\n" || len(line) == 1 {
				return s.in.consume(searched), lines, nil
			}
			lines++
			lineStart = searched
		}
		searched = len(have)
		if searched >= limit {
			return nil, 0, codec.HeadTooLarge(s.conn.config.MaxHeadBytes)
		}
		if wait == bufferedOnly {
			return nil, 0, errNotBuffered
		}
		if err := s.fillMore(); err != nil {
			return nil, 0, err
		}
	}
}

// cutLine splits b after its first line, which it returns without CRLF or LF.
func cutLine(b []byte) (line, rest []byte) {
	end := bytes.IndexByte(b, '\n')
	if end < 0 {
		return b, nil
	}
	if end > 0 && b[end-1] == '\r' {
		return b[:end-1], b[end+1:]
	}
	return b[:end], b[end+1:]
}

func parseStatusLine(resp *http.Response, text []byte) error {
	line := "HTTP/1.1 200 OK" // which needs no copy
	if string(text) != line {
		line = string(text)
	}
	proto, status, _ := strings.Cut(line, " ")
	resp.Proto = proto
	resp.Status = strings.TrimLeft(status, " ")
	code, _, _ := strings.Cut(resp.Status, " ")
	var versionOK, codeOK bool
	resp.ProtoMajor, resp.ProtoMinor, versionOK = http.ParseHTTPVersion(proto)
	resp.StatusCode, codeOK = codec.ParseStatus(code)
	if !versionOK || !codeOK {
		return codec.Malformed("bad status line " + codec.Excerpt(line))
	}
	return nil
}
