package h2

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

const (
	maxEmptyContinuations = 100
	maxIdleFrames         = 10_000 // in a row, within floodWindow
	floodWindow           = 10 * time.Second
	maxQueuedReplies      = 10_000
	// bytesPerUpdate is the least data that a server is expected to return window for at a time.
	bytesPerUpdate = 128
)

func floodError(what string, limit int) error {
	return connError{http2.ErrCodeEnhanceYourCalm, fmt.Errorf("server sent too many %s (over %d)", what, limit)}
}

// A floodMeter counts frames that advance no request.
type floodMeter struct {
	frames int
	since  time.Duration
}

func (c *Conn) countIdleFrameLocked() error {
	now := time.Duration(c.lastRead.Load())
	if c.flood.frames == 0 || now-c.flood.since > floodWindow {
		c.flood = floodMeter{since: now}
	}
	if c.flood.frames++; c.flood.frames > maxIdleFrames {
		return floodError("frames that advance no request", maxIdleFrames)
	}
	if c.queuedReplies > maxQueuedReplies {
		return floodError("PING and SETTINGS frames without reading the replies", maxQueuedReplies)
	}
	return nil
}

// A reader is the state of a connection's reading goroutine.
type reader struct {
	conn        *Conn
	in          *bufio.Reader
	framer      *http2.Framer
	decoder     *decoder
	fields      []field
	gotSettings bool
	gotAck      bool // of our settings
}

func newReader(c *Conn) *reader {
	r := &reader{conn: c, decoder: newDecoder(c.config.DecoderTableSize)}
	r.in = bufio.NewReaderSize(r, tlsRecordSize)
	r.framer = http2.NewFramer(nil, r.in)
	r.framer.SetMaxReadFrameSize(uint32(c.config.MaxReadFrameSize))
	r.framer.SetReuseFrames()
	return r
}

// Read reads the wire and notes the sign of life.
func (r *reader) Read(p []byte) (int, error) {
	n, err := r.conn.wire.Read(p)
	if n > 0 {
		r.conn.lastRead.Store(int64(r.conn.clock()))
		r.conn.signsOfLife.Add(1)
	}
	return n, err
}

func (r *reader) run() {
	var err error
	for err == nil {
		err = r.readFrame()
	}
	if code, ok := err.(http2.ConnectionError); ok {
		err = connError{http2.ErrCode(code), cmp.Or(r.framer.ErrorDetail(), errors.New("malformed frame"))}
	} else if errors.Is(err, http2.ErrFrameTooLarge) {
		err = connError{http2.ErrCodeFrameSize, err}
	}
	r.conn.fail(err)
}

func (r *reader) readFrame() error {
	h, err := r.framer.ReadFrameHeader()
	if err != nil {
		return err
	}
	if !r.gotSettings && (h.Type != http2.FrameSettings || h.Flags.Has(http2.FlagSettingsAck)) {
		return protocolError("server's first frame is not SETTINGS")
	}
	// Plain DATA and HEADERS are nearly all traffic. They are read in place.
	switch {
	case h.StreamID == 0:
	case h.Type == http2.FrameData && !h.Flags.Has(http2.FlagDataPadded):
		return r.readPlainData(h)
	case h.Type == http2.FrameHeaders && h.Flags&^http2.FlagHeadersEndStream == http2.FlagHeadersEndHeaders && int(h.Length) <= r.in.Size():
		block, err := r.in.Peek(int(h.Length))
		if err != nil {
			return err
		}
		defer r.in.Discard(len(block))
		return r.onBlock(h, block)
	}

	if tooShort(h) {
		return connError{http2.ErrCodeFrameSize, errors.New("frame too short for its flags")}
	}
	frame, err := r.framer.ReadFrameForHeader(h)
	if fault, ok := err.(http2.StreamError); ok {
		if h.Type == http2.FrameHeaders {
			return protocolError("malformed HEADERS") // the header table is now out of step
		}
		return r.onControl(func() error { return r.conn.onStreamFaultLocked(fault) })
	} else if err != nil {
		return err
	}
	switch f := frame.(type) {
	case *http2.DataFrame:
		return r.conn.onData(f.StreamID, f.Data(), int(f.Length)-len(f.Data()), f.StreamEnded())
	case *http2.HeadersFrame:
		return r.readLongBlock(f)
	case *http2.SettingsFrame:
		return r.onSettings(f)
	case *http2.RSTStreamFrame:
		r.conn.countError("recv_rststream_" + f.ErrCode.String())
		return r.onControl(func() error { return r.conn.onResetLocked(f) })
	case *http2.GoAwayFrame:
		if f.ErrCode != http2.ErrCodeNo {
			r.conn.countError("recv_goaway_" + f.ErrCode.String())
		}
		return r.onControl(func() error { return r.conn.onGoAwayLocked(f) })
	case *http2.WindowUpdateFrame:
		return r.conn.onWindowUpdate(f)
	case *http2.PingFrame:
		return r.onControl(func() error { return r.conn.onPingLocked(f) })
	case *http2.PushPromiseFrame:
		return protocolError("PUSH_PROMISE, though push is disabled")
	}
	return r.onControl(func() error { return nil })
}

// tooShort finds the frames that the framer would report as a lost connection.
func tooShort(h http2.FrameHeader) bool {
	var need uint32
	if (h.Type == http2.FrameData || h.Type == http2.FrameHeaders) && h.Flags.Has(http2.FlagDataPadded) {
		need = 1
	}
	if h.Type == http2.FrameHeaders && h.Flags.Has(http2.FlagHeadersPriority) {
		need += 5
	}
	return h.Length < need
}

// onControl counts a frame that carries no response and handles it under the lock.
func (r *reader) onControl(handle func() error) error {
	c := r.conn
	c.mu.Lock()
	err := c.countIdleFrameLocked()
	if err == nil {
		err = handle()
	}
	c.unlockAndReport()
	return err
}

// readPlainData passes a frame on piece by piece, as it arrives.
func (r *reader) readPlainData(h http2.FrameHeader) error {
	for left := int(h.Length); ; {
		if _, err := r.in.Peek(min(left, 1)); err != nil {
			return err
		}
		piece, _ := r.in.Peek(min(left, r.in.Buffered()))
		left -= len(piece)
		err := r.conn.onData(h.StreamID, piece, 0, left == 0 && h.Flags.Has(http2.FlagDataEndStream))
		if r.in.Discard(len(piece)); err != nil || left == 0 {
			return err
		}
	}
}

// streamLocked returns the stream that a frame names, or nil if it has closed.
func (c *Conn) streamLocked(id uint32) (*stream, error) {
	if id >= c.nextID || id%2 == 0 {
		return nil, protocolError("frame on a stream that was never opened")
	}
	return c.streams[id], nil
}

var (
	errAfterEnd      = errors.New("frame after END_STREAM")
	errWindowOverrun = errors.New("server overran the flow-control window")
)

func (c *Conn) onData(id uint32, data []byte, padding int, endStream bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.streamLocked(id)
	if err != nil {
		return err
	}
	size := len(data) + padding
	if c.inflow.available -= size; c.inflow.available < 0 {
		return connError{http2.ErrCodeFlowControl, errWindowOverrun}
	}
	switch {
	case s == nil:
	case s.gotEnd:
		s.rejectLocked(http2.ErrCodeStreamClosed, errAfterEnd)
	case size > s.inflow.available:
		s.rejectLocked(http2.ErrCodeFlowControl, errWindowOverrun)
	default:
		if err := s.gotDataLocked(data, endStream); err != nil {
			s.rejectLocked(http2.ErrCodeProtocol, err)
			break
		}
		if s.inflow.available -= size; padding > 0 {
			s.consumeLocked(padding)
		}
		if len(data) == 0 && !endStream {
			return c.countIdleFrameLocked()
		}
		c.flood, c.health.pings = floodMeter{}, 0
		return nil
	}
	if c.returnWindowLocked(size); len(data) == 0 {
		return c.countIdleFrameLocked()
	}
	return nil
}

// readLongBlock gathers a header block from its frames.
func (r *reader) readLongBlock(first *http2.HeadersFrame) error {
	h, block := first.FrameHeader, append([]byte(nil), first.HeaderBlockFragment()...)
	// A block somewhat over the limit fails only its stream. Decoding any
	// block is the price of keeping the connection, so there is a limit to that too.
	limit := int64(r.conn.config.MaxHeadBytes) + maxKeptBlock
	for ended, empty := first.HeadersEnded(), 0; !ended; {
		frame, err := r.framer.ReadFrame() // it lets only this stream's CONTINUATION through
		if err != nil {
			return err
		}
		more := frame.(*http2.ContinuationFrame)
		if more.Length == 0 {
			if empty++; empty > maxEmptyContinuations {
				return r.conn.blame(h.StreamID, floodError("empty CONTINUATION frames", maxEmptyContinuations))
			}
		}
		if int64(len(block))+int64(more.Length) > limit {
			return r.conn.blame(h.StreamID, connError{http2.ErrCodeEnhanceYourCalm, codec.HeadTooLarge(r.conn.config.MaxHeadBytes)})
		}
		block, ended = append(block, more.HeaderBlockFragment()...), more.HeadersEnded()
	}
	return r.onBlock(h, block)
}

// blame keeps the request whose response ends the connection from being retried.
func (c *Conn) blame(id uint32, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.streams[id]; s != nil {
		s.progress = codec.Reached
	}
	return err
}

func (r *reader) onBlock(frame http2.FrameHeader, block []byte) error {
	c := r.conn
	limit := c.config.MaxHeadBytes
	maxFields := codec.MaxFields(limit)
	fields, size, err := r.decoder.decode(r.fields[:0], block, maxFields+2)
	if len(fields) > 0 && fields[0].name.text == ":status" {
		maxFields++
	}
	if err != nil {
		return c.blame(frame.StreamID, connError{http2.ErrCodeCompression, err})
	}
	var h head
	switch {
	case size > int64(limit):
		err = codec.HeadTooLarge(limit)
	case len(fields) > maxFields:
		err = codec.ErrTooManyFields
	default:
		h, err = buildHead(fields)
		h.size = int(size)
	}
	if len(block) <= tlsRecordSize && len(fields) <= 256 {
		r.fields = fields
	} else {
		r.fields = nil
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	s, idErr := c.streamLocked(frame.StreamID)
	switch {
	case idErr != nil:
		return idErr
	case s == nil:
		return c.countIdleFrameLocked()
	case s.gotEnd:
		s.rejectLocked(http2.ErrCodeStreamClosed, errAfterEnd)
		return nil
	case err == nil:
		err = s.gotHeadLocked(h, frame.Flags.Has(http2.FlagHeadersEndStream))
	}
	if s.progress = codec.Reached; err != nil {
		s.rejectLocked(http2.ErrCodeProtocol, err)
	}
	c.flood, c.health.pings, c.refusals = floodMeter{}, 0, 0
	return nil
}
