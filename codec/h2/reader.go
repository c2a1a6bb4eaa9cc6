package h2

import (
	"bufio"
	"cmp"
	"errors"
	"sync"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

const (
	// blockSlack is how far a header block may be over the limit and fail only its
	// stream. Keeping the connection means decoding the block, so that needs a limit too.
	blockSlack = 64 << 10
	// maxKeptFields is the longest list of fields whose space is recycled.
	maxKeptFields = 256
)

// A reader is the state of a connection's reading goroutine.
type reader struct {
	conn       *Conn
	decoder    *decoder
	*workspace // nil while it waits for a frame
}

// A workspace is what a reader needs only while frames are arriving. Sharing
// them keeps an idle connection small.
type workspace struct {
	in       *bufio.Reader
	framer   *http2.Framer // reads from in
	fields   []codec.Line
	literals literals
}

var workspaces = sync.Pool{New: func() any {
	w := &workspace{in: bufio.NewReaderSize(nil, socket.TLSRecordSize)}
	w.framer = http2.NewFramer(nil, w.in)
	w.framer.SetReuseFrames()
	return w
}}

func newReader(c *Conn) *reader {
	return &reader{conn: c, decoder: newDecoder(c.config.DecoderTableSize)}
}

func (r *reader) run() {
	var err error
	for first := true; err == nil; first = false {
		if first || r.in.Buffered() == 0 {
			r.awaitFrame()
		}
		err = r.readFrame(first)
	}
	r.conn.fail(r.explain(err))
}

// awaitFrame waits for the next frame to start, without a workspace.
func (r *reader) awaitFrame() {
	if r.workspace != nil {
		r.in.Reset(nil)
		workspaces.Put(r.workspace)
		r.workspace = nil
	}
	r.conn.wire.AwaitReadable()
	r.workspace = workspaces.Get().(*workspace)
	r.in.Reset(r)
	r.framer.SetMaxReadFrameSize(uint32(r.conn.config.MaxReadFrameSize))
}

// Read reads the wire and notes the sign of life.
func (r *reader) Read(p []byte) (int, error) {
	c := r.conn
	n, err := c.wire.Read(p)
	if n > 0 {
		c.lastRead.Store(int64(c.clock()))
		c.reads.Add(1)
	}
	return n, err
}

// explain turns the framer's errors into the connection's.
func (r *reader) explain(err error) error {
	if code, ok := err.(http2.ConnectionError); ok {
		return connError{http2.ErrCode(code), cmp.Or(r.framer.ErrorDetail(), errMalformedFrame)}
	}
	if errors.Is(err, http2.ErrFrameTooLarge) {
		return connError{http2.ErrCodeFrameSize, err}
	}
	return err
}

func (r *reader) readFrame(first bool) error {
	h, err := r.framer.ReadFrameHeader()
	switch {
	case err != nil:
		return err
	case first && h.Type != http2.FrameSettings:
		return protocolError("server's first frame is not SETTINGS")
	case h.Type == http2.FrameData && h.StreamID != 0 && !h.Flags.Has(http2.FlagDataPadded):
		return r.readPlainData(h)
	}
	return r.readWithFramer(h)
}

func (r *reader) readWithFramer(h http2.FrameHeader) error {
	if tooShort(h) {
		return connError{http2.ErrCodeFrameSize, errors.New("frame too short for its flags")}
	}
	frame, err := r.framer.ReadFrameForHeader(h)
	fault, isStreamFault := err.(http2.StreamError)
	switch {
	case isStreamFault && h.Type == http2.FrameHeaders:
		return protocolError("malformed HEADERS") // the header table is now out of step
	case isStreamFault:
		r.conn.onStreamFault(fault)
		return nil
	case err != nil:
		return err
	}
	switch f := frame.(type) {
	case *http2.DataFrame:
		return r.conn.onData(f.StreamID, f.Data(), int(f.Length)-len(f.Data()), f.StreamEnded())
	case *http2.HeadersFrame:
		return r.readBlock(f)
	}
	return r.onControl(frame)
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

// readPlainData passes a frame on piece by piece, so that a long frame on a
// slow link does not look like a stall.
func (r *reader) readPlainData(h http2.FrameHeader) error {
	left := int(h.Length)
	for {
		if _, err := r.in.Peek(min(left, 1)); err != nil {
			return err
		}
		data, _ := r.in.Peek(min(left, r.in.Buffered()))
		left -= len(data)
		err := r.conn.onData(h.StreamID, data, 0, left == 0 && h.Flags.Has(http2.FlagDataEndStream))
		r.in.Discard(len(data))
		if err != nil || left == 0 {
			return err
		}
	}
}

// readBlock gathers a header block from its frames.
func (r *reader) readBlock(first *http2.HeadersFrame) error {
	h := first.FrameHeader
	if first.HeadersEnded() {
		return r.onBlock(h, first.HeaderBlockFragment())
	}
	block := append([]byte(nil), first.HeaderBlockFragment()...)
	limit := r.conn.config.MaxHeadBytes
	for ended := false; !ended; {
		frame, err := r.framer.ReadFrame() // it lets only this stream's CONTINUATION through
		if err != nil {
			return err
		}
		more := frame.(*http2.ContinuationFrame)
		if len(block)+int(more.Length) > limit+blockSlack {
			return r.conn.blame(h.StreamID, connError{http2.ErrCodeEnhanceYourCalm, codec.HeadTooLarge(limit)})
		}
		block = append(block, more.HeaderBlockFragment()...)
		ended = more.HeadersEnded()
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
	fields, size, err := r.decoder.decode(r.fields[:0], block, limit, &r.literals)
	if err != nil {
		return c.blame(frame.StreamID, connError{http2.ErrCodeCompression, err})
	}
	var h codec.Head
	if size > int64(limit) {
		err = codec.HeadTooLarge(limit)
	} else {
		h, err = codec.BuildHead(fields)
		h.Size = int(size)
	}
	r.fields = nil
	if len(block) <= socket.TLSRecordSize && len(fields) <= maxKeptFields {
		r.fields = fields
	}
	c.onHead(frame.StreamID, h, err, frame.Flags.Has(http2.FlagHeadersEndStream))
	return nil
}
