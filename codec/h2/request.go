package h2

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/textproto"
	"os"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

// A pair is a field to send. Its name is lowered when it is encoded.
type pair struct{ name, value string }

// fieldOverhead is what HPACK adds to a field's size (RFC 7541, section 4.1).
const fieldOverhead = 32

var (
	errHeadOverLimit = codec.RequestError{Err: errors.New("http2: request header list larger than the server's advertised limit")}
	errNoStreamIDs   = errors.New("http2: connection has used all its stream IDs")
	errNotReading    = errors.New("http2: server has stopped reading requests")
	// The owner learns of a new limit a moment after it takes effect.
	errStreamLimit = codec.Refusal{Err: errors.New("http2: server allows no more streams"), Progress: codec.Refused}
)

// Open implements [codec.Conn].
func (c *Conn) Open(_ context.Context, req *codec.Request) (codec.Stream, bool, error) {
	var space [32]pair
	fields, err := appendRequest(space[:0], req)
	if err != nil {
		return nil, false, codec.RequestError{Err: err}
	}
	s := streams.Get().(*stream)
	s.conn, s.isHead, s.progress, s.opened = c, req.Method == http.MethodHead, codec.Unanswered, c.clock()
	s.changed.L = &c.mu
	s.watcher = req.Watcher
	if req.Trace != nil {
		s.firstByte = req.Trace.GotFirstResponseByte
	}

	c.mu.Lock()
	if err := c.admitLocked(fields); err != nil {
		c.unlockAndReport()
		return nil, false, err
	}
	if c.silence(s.opened) >= longSilence {
		c.doubtLocked(s.opened) // ahead of the request, which may be long
	}
	s.id, s.batch, s.sendWindow = c.nextID, c.batchesTaken+1, c.peerWindow
	c.nextID += 2
	c.streams[s.id] = s
	c.held++
	if !req.HasBody {
		s.endSendingLocked()
	}
	c.writeBlockLocked(s.id, fields, s.sentEnd)
	if n := len(req.Payload); n > 0 && req.Trailers == "" && n <= min(maxChunkSize, s.roomLocked()) {
		s.writeDataLocked(req.Payload, true)
	}
	s.openWindowLocked()
	uploading := !s.sentEnd
	c.mu.Unlock()

	if req.Trace != nil && req.Trace.WroteHeaderField != nil {
		for _, f := range fields {
			req.Trace.WroteHeaderField(strings.ToLower(f.name), []string{f.value})
		}
	}
	return s, uploading, nil
}

func (g *goAway) refusal() codec.Refusal {
	err := codec.Refusal{Err: fmt.Errorf("http2: server sent GOAWAY before it processed the request; %v", g), Progress: codec.Refused}
	if g.code == http2.ErrCodeNo && g.lastID > 0 {
		err.Progress = codec.TurnedOver
	}
	return err
}

// admitLocked lets a request in even after a write has failed: it stays
// unsent, and gets the reader's error, which may be a TLS alert that says why.
func (c *Conn) admitLocked(fields []pair) error {
	switch {
	case c.goAway != nil:
		return c.goAway.refusal()
	case c.err != nil:
		return c.err
	case c.nextID > math.MaxInt32:
		c.stopLocked(codec.ByServer)
		return errNoStreamIDs
	case c.queuedLocked() > maxQueued:
		c.stopLocked(codec.Unresponsive)
		return errNotReading
	case len(c.streams) >= c.peerStreamLimit:
		return errStreamLimit
	}
	return c.checkSizeLocked(fields)
}

func (c *Conn) checkSizeLocked(fields []pair) error {
	var size int64
	for _, f := range fields {
		size += int64(len(f.name) + len(f.value) + fieldOverhead)
	}
	if size > int64(c.peerHeadLimit) {
		return errHeadOverLimit
	}
	return nil
}

// appendRequest lists req's fields as RFC 9113, section 8.3.1, has them.
func appendRequest(fields []pair, req *codec.Request) ([]pair, error) {
	if req.Authority == "" {
		return nil, codec.ErrInvalidHost
	}
	fields = append(fields, pair{":authority", req.Authority}, pair{":method", req.Method})
	if req.Method != http.MethodConnect {
		path := req.Path
		if path[0] != '/' && path != "*" {
			// An opaque URL may spell out its origin.
			if path = strings.TrimPrefix(path, req.Scheme+"://"+req.Authority); !strings.HasPrefix(path, "/") {
				return nil, errors.New("http2: invalid request :path from URL.Opaque")
			}
		}
		if req.HasQuery {
			path += "?" + req.Query
		}
		fields = append(fields, pair{":path", path}, pair{":scheme", req.Scheme})
	}
	if req.Trailers != "" && req.HasBody {
		fields = append(fields, pair{"trailer", req.Trailers})
	}
	fields = appendFields(fields, req.Fields)
	if req.SendsLength() {
		fields = append(fields, pair{"content-length", strconv.FormatInt(req.Length, 10)})
	}
	if req.AcceptEncoding != "" {
		fields = append(fields, pair{"accept-encoding", req.AcceptEncoding})
	}
	if req.ProxyAuth != "" {
		fields = append(fields, pair{"proxy-authorization", req.ProxyAuth})
	}
	if agent := req.Agent("Go-http-client/2.0"); agent != "" {
		fields = append(fields, pair{"user-agent", agent})
	}
	return fields, nil
}

// appendFields leaves out what concerns only an HTTP/1 connection (section
// 8.2.2), and splits cookies so that each compresses alone (section 8.2.3).
func appendFields(fields []pair, from []codec.Field) []pair {
	for _, f := range from {
		switch name := f.Name; {
		case codec.Is(name, "Connection"), codec.Is(name, "Proxy-Connection"), codec.Is(name, "Keep-Alive"), codec.Is(name, "Upgrade"):
		case codec.Is(name, "Te"):
			if httpguts.HeaderValuesContainsToken(f.Values, "trailers") {
				fields = append(fields, pair{"te", "trailers"})
			}
		case codec.Is(name, "Cookie"):
			for _, value := range f.Values {
				for crumb := range strings.SplitSeq(value, ";") {
					if crumb = textproto.TrimString(crumb); crumb != "" {
						fields = append(fields, pair{"cookie", crumb})
					}
				}
			}
		default:
			for _, value := range f.Values {
				fields = append(fields, pair{name, textproto.TrimString(value)})
			}
		}
	}
	return fields
}

// writeBlockLocked queues a header block in as many frames as it needs.
func (c *Conn) writeBlockLocked(id uint32, fields []pair, endStream bool) {
	block := c.encoder.encode(fields)
	n := min(len(block), c.peerFrameSize)
	c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block[:n], EndStream: endStream, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), c.peerFrameSize)
		c.framer.WriteContinuation(id, n == len(block), block[:n])
	}
}

// roomLocked returns how much data the windows and the writer can take.
func (s *stream) roomLocked() int {
	return int(max(0, min(s.sendWindow, s.conn.sendWindow, int64(maxQueuedData-s.conn.queuedLocked()))))
}

// writeDataLocked queues data for which there is room.
func (s *stream) writeDataLocked(data []byte, endStream bool) {
	c := s.conn
	s.sendWindow -= int64(len(data))
	c.sendWindow -= int64(len(data))
	c.flood = floodMeter{}
	c.updatesOwed += 2 + int64(len(data))/bytesPerUpdate
	for ; len(data) > c.peerFrameSize; data = data[c.peerFrameSize:] {
		c.framer.WriteData(s.id, false, data[:c.peerFrameSize])
	}
	c.framer.WriteData(s.id, endStream, data)
	if endStream {
		s.endSendingLocked()
	}
}

func (s *stream) endSendingLocked() {
	if s.watcher != nil {
		go s.watcher.RequestSent()
	}
	if s.sentEnd = true; s.gotEnd {
		s.closeLocked(nil)
	}
}

// WriteBody implements [codec.Stream]. Open has queued the head.
func (s *stream) WriteBody(p []byte) error { return s.write(p, false) }

// WriteLast implements [codec.Stream].
func (s *stream) WriteLast(p []byte, trailer []codec.Field) error {
	fields := appendFields(nil, trailer)
	if err := s.write(p, len(fields) == 0); err != nil || len(fields) == 0 {
		return err
	}
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkSizeLocked(fields); err != nil {
		s.resetLocked(http2.ErrCodeCancel, err)
	}
	if s.closed {
		return s.err
	}
	c.writeBlockLocked(s.id, fields, true)
	s.endSendingLocked()
	return nil
}

// write queues p as the windows and the writer allow.
func (s *stream) write(p []byte, endStream bool) error {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(p) > 0 || endStream && !s.sentEnd {
		n := min(len(p), s.roomLocked())
		switch {
		case s.closed:
			return s.err
		case c.writeErr != nil:
			return c.writeErr
		case n == 0 && len(p) > 0:
			c.canUpload.Wait()
		default:
			s.writeDataLocked(p[:n], endStream && n == len(p))
			p = p[n:]
		}
	}
	return nil
}

// SendFile implements [codec.Stream].
func (s *stream) SendFile(*os.File, int64) (int64, error) { return 0, errors.ErrUnsupported }

// Uptake implements [codec.Stream].
func (s *stream) Uptake() int64 { return 0 }
