package http3

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sluice/sluice/codec"
)

// skipLimit bounds Skip's wait for a lost packet of a response whose end has arrived.
const skipLimit = 5 * time.Millisecond

// A response is the part of a stream that only its reader uses.
type response struct {
	in        input
	isHead    bool
	firstByte func()

	noBody    bool  // its status allows none
	expected  int64 // of the declared length, what has yet to be framed; negative if there is none
	frameLeft int64
	trailer   http.Header
	err       error // what ended the body
}

func (s *stream) ReadHead(resp *http.Response, limit int) (int, error) {
	head, err := s.readHead(limit)
	if err != nil {
		return 0, s.explain(codec.UnexpectedEOF(err))
	}
	if s.firstByte != nil {
		s.firstByte()
		s.firstByte = nil
	}
	if !codec.Informational(head.Status) {
		if err := s.answer(); err != nil {
			return 0, err
		}
		s.noBody = !codec.BodyAllowed(head.Status)
		if s.noBody && !s.isHead {
			head.Length = 0
		}
		s.expected = head.Length
	}
	resp.Proto = "HTTP/3.0"
	resp.ProtoMajor = 3
	head.Fill(resp)
	return head.Size, nil
}

func (s *stream) readHead(limit int) (head codec.Head, err error) {
	kind, length, err := s.in.nextFrame()
	if err != nil {
		return head, err
	}
	if kind != frameHeaders {
		return head, errMisplaced
	}
	head, err = s.readBlock(length, limit)
	if err != nil {
		return head, err
	}
	if head.Status == http.StatusMisdirectedRequest {
		return head, errMisdirected
	}
	return head, head.CheckStatus()
}

func (s *stream) readBlock(length int64, limit int) (codec.Head, error) {
	tooLarge := codec.HeadTooLarge(s.conn.protocol.dialer.MaxHeadBytes)
	if length > int64(limit) {
		return codec.Head{}, tooLarge
	}
	block, err := s.in.takeAll(length)
	if err != nil {
		return codec.Head{}, err
	}
	return decodeHead(block, limit, tooLarge)
}

// answer notes the final head, unless the stream has been given up.
func (s *stream) answer() error {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if s.cause == nil {
		s.progress = codec.Reached
		s.conn.answered = true
	}
	return s.cause
}

// explain returns the caller's error for a failed read, and draws the conclusions.
// Where HTTP/3 may be what is wrong, the connection retires, so that a retry uses TCP.
func (s *stream) explain(err error) error {
	c := s.conn
	c.mu.Lock()
	cause := s.cause
	answered := s.progress == codec.Reached
	c.mu.Unlock()
	reset, isReset := errors.AsType[*quic.StreamError](err)
	_, tooLarge := errors.AsType[codec.HeadTooLarge](err)
	if isReset {
		err = fmt.Errorf("http3: %w", err)
	}
	switch {
	case cause != nil:
		return cause
	case errors.Is(err, os.ErrDeadlineExceeded): // Skip's
	case refusesHandshake(err) && !answered:
		s.setProgress(codec.Refused)
		return c.lost(err)
	case !isReset && !tooLarge && !isFaultOfResponse(err):
		return c.lost(err)
	case answered:
	case err == errMisdirected, isReset && reset.ErrorCode == codeRejected:
		// After a 421, any request may go elsewhere (RFC 7838, section 6).
		s.setProgress(codec.Refused)
		c.retire(codec.Broken, err)
	case tooLarge, isReset && reset.ErrorCode != codeVersionFallback:
		s.setProgress(codec.Reached)
	default:
		c.retire(codec.Broken, err)
	}
	return err
}

// refusesHandshake reports whether err is the server's alert about the client's
// certificate. A server reads no request before its handshake has ended (RFC 9001, section 5.7).
func refusesHandshake(err error) bool {
	const badCertificate, unknownCA, certificateRequired = 0x12a, 0x130, 0x174
	e, ok := errors.AsType[*quic.TransportError](err)
	return ok && e.Remote && (badCertificate <= e.ErrorCode && e.ErrorCode <= unknownCA || e.ErrorCode == certificateRequired)
}

func isFaultOfResponse(err error) bool {
	return err == io.ErrUnexpectedEOF || err == errMisdirected || errors.Is(err, codec.ErrMalformed)
}

func (s *stream) setProgress(progress codec.Progress) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.progress = progress
}

func (s *stream) Empty() bool          { return s.isHead || s.noBody || s.expected <= 0 && s.in.atEnd() }
func (s *stream) Trailer() http.Header { return s.trailer }

func (s *stream) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, s.err
	}
	piece, err := s.next(int64(len(p)))
	n := copy(p, piece)
	if err == nil && s.frameLeft == 0 && s.in.atEnd() {
		_, err = s.next(1) // it cannot block, and spares the caller a call
	}
	return n, err
}

func (s *stream) Next() ([]byte, error) { return s.next(math.MaxInt64) }

// next returns between 1 and most bytes of the body, or what has ended it.
func (s *stream) next(most int64) ([]byte, error) {
	for s.err == nil {
		var piece []byte
		var err error
		if s.frameLeft == 0 {
			err = s.readBodyFrame()
		} else {
			piece, err = s.in.take(min(most, s.frameLeft))
			s.frameLeft -= int64(len(piece))
			err = codec.UnexpectedEOF(err)
		}
		switch {
		case err == io.EOF:
			s.err = err
		case err != nil:
			s.err = s.explain(err)
		case len(piece) > 0:
			return piece, nil
		}
	}
	return nil, s.err
}

// readBodyFrame starts the next DATA frame, or reads the trailers, or finds the end.
func (s *stream) readBodyFrame() error {
	kind, length, err := s.in.nextFrame()
	switch {
	case err == io.EOF && s.expected > 0:
		return io.ErrUnexpectedEOF
	case err != nil:
		return err
	case s.trailer != nil || kind != frameData && kind != frameHeaders:
		return errMisplaced
	case kind == frameHeaders:
		block, err := s.readBlock(length, s.conn.protocol.dialer.MaxHeadBytes)
		if err == nil && block.Status != 0 {
			return codec.Malformed("a second head")
		}
		s.trailer = block.Header
		return err
	case s.expected < 0:
	case length > s.expected:
		return errLongBody
	default:
		s.expected -= length
	}
	s.frameLeft = length
	return nil
}

// Skip reads on only if the server has sent everything. Otherwise a reset costs nothing.
func (s *stream) Skip() codec.Rest {
	if !s.source.complete.Load() {
		return codec.RestAbandon
	}
	if s.in.err == nil {
		s.quic.SetReadDeadline(time.Now().Add(skipLimit))
	}
	for {
		if _, err := s.Next(); err == io.EOF {
			return codec.RestNone
		} else if err != nil {
			return codec.RestAbandon
		}
	}
}
