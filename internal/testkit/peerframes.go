package testkit

import (
	"bytes"
	"fmt"
	"io"
	"math"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	InitialWindow    = 65535
	InitialFrameSize = 16384
)

// H2State is the peer's view of an HTTP/2 connection. As it reads, it holds
// the client to the settings and windows that it was given, in every test.
type H2State struct {
	Framer  *http2.Framer
	encoder *hpack.Encoder
	block   bytes.Buffer

	streams  map[uint32]*PeerRequest
	Untaken  []*PeerRequest
	lastID   uint32
	inForce  map[http2.SettingID]uint32 // the peer's settings, as acknowledged
	unacked  [][]http2.Setting
	OfClient map[http2.SettingID]uint32
	ConnFlow FlowLedger

	stingy bool // return no window for what is read
	deaf   bool // answer no PING

	Pings    int // from the client
	PingAcks [][8]byte
	GoAway   *http2.ErrCode
}

// A FlowLedger counts flow-controlled bytes, beyond the initial windows.
type FlowLedger struct {
	Received, granted int // from the client, and the peer's updates
	Sent, returned    int // to the client, and its updates
}

// An H2Stream is the HTTP/2 part of a PeerRequest.
type H2Stream struct {
	id              uint32
	Fields, Trailer []hpack.HeaderField
	Flow            FlowLedger
	Reset           *http2.ErrCode // by the client
	answered        bool           // the peer has ended its side
	dropped         bool           // the peer has reset it
}

// Greet reads the client's preface and sends the peer's. A script that starts
// with any other step greets with no settings.
func Greet(settings ...http2.Setting) PeerStep {
	return func(c *PeerConn) { c.Play(TakePreface, SendSettings(settings...)) }
}

func TakePreface(c *PeerConn) {
	preface := make([]byte, len(http2.ClientPreface))
	_, err := io.ReadFull(c.in, preface)
	c.Check(err)
	if string(preface) != http2.ClientPreface {
		c.Peer.T.Errorf("the client's preface is %q", preface)
	}
	c.H2State = &H2State{
		Framer:  http2.NewFramer(c.Conn, c.in),
		streams: map[uint32]*PeerRequest{},
		inForce: map[http2.SettingID]uint32{
			http2.SettingInitialWindowSize:    InitialWindow,
			http2.SettingMaxFrameSize:         InitialFrameSize,
			http2.SettingMaxConcurrentStreams: math.MaxInt32,
		},
		OfClient: map[http2.SettingID]uint32{http2.SettingInitialWindowSize: InitialWindow},
	}
	c.Framer.AllowIllegalWrites = true
	c.Framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	c.encoder = hpack.NewEncoder(&c.block)
}

func MaxStreams(n uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: n}
}

func StreamWindow(n uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingInitialWindowSize, Val: n}
}

// allowed is the most that the client may take a setting to be.
func (c *PeerConn) allowed(id http2.SettingID) int {
	most := c.inForce[id]
	for _, settings := range c.unacked {
		for _, s := range settings {
			if s.ID == id {
				most = max(most, s.Val)
			}
		}
	}
	return int(min(most, math.MaxInt32))
}

// Until reads frames until done is true.
func (c *PeerConn) Until(done func() bool) { c.Check(c.readUntil(done)) }

// UntilClosedOr is until, but the connection's end is no error.
func (c *PeerConn) UntilClosedOr(done func() bool) {
	if err := c.readUntil(done); isPeerTimeout(err) {
		c.Check(err)
	}
}

func (c *PeerConn) readUntil(done func() bool) error {
	if c.H2State == nil {
		Greet()(c)
	}
	for !done() {
		frame, err := c.Framer.ReadFrame()
		switch err.(type) {
		case nil:
			c.onFrame(frame)
		case http2.ConnectionError, http2.StreamError:
			c.blame("a malformed frame: %v (%v)", err, c.Framer.ErrorDetail())
			return err
		default:
			return err
		}
	}
	return nil
}

func (c *PeerConn) blame(format string, args ...any) {
	c.Peer.T.Errorf("on connection %d the client sent %s", c.index, fmt.Sprintf(format, args...))
}

// onFrame ignores errors in writing replies, so that what a client sent before
// it closed is still read.
func (c *PeerConn) onFrame(frame http2.Frame) {
	head := frame.Header()
	if int(head.Length) > c.allowed(http2.SettingMaxFrameSize) {
		c.blame("a frame that is too large: %v", head)
	}
	req := c.streams[head.StreamID]
	if req == nil && head.StreamID != 0 && head.Type != http2.FrameHeaders {
		// Resetting a stream that the peer made up is the client's right.
		if head.Type != http2.FrameRSTStream {
			c.blame("a frame on an idle stream: %v", head)
		}
		return
	}
	switch f := frame.(type) {
	case *http2.MetaHeadersFrame:
		c.onHeaders(req, f)
	case *http2.DataFrame:
		c.onData(req, f)
	case *http2.SettingsFrame:
		c.onSettings(f)
	case *http2.RSTStreamFrame:
		if req.Reset == nil {
			req.Reset = new(f.ErrCode)
		}
	case *http2.GoAwayFrame:
		c.GoAway = new(f.ErrCode)
	case *http2.WindowUpdateFrame:
		if req == nil {
			c.ConnFlow.returned += int(f.Increment)
		} else {
			req.Flow.returned += int(f.Increment)
		}
	case *http2.PingFrame:
		if f.IsAck() {
			c.PingAcks = append(c.PingAcks, f.Data)
			return
		}
		c.Pings++
		if !c.deaf {
			c.Framer.WritePing(true, f.Data)
		}
	}
}

func (c *PeerConn) onHeaders(req *PeerRequest, f *http2.MetaHeadersFrame) {
	if req != nil {
		if req.Complete || req.Reset != nil || !f.StreamEnded() {
			c.blame("misplaced trailers on stream %d", req.id)
		}
		req.Trailer, req.Complete = f.Fields, true
		return
	}
	if f.StreamID <= c.lastID || f.StreamID%2 == 0 {
		c.blame("stream %d after stream %d", f.StreamID, c.lastID)
	}
	if limit := c.allowed(http2.SettingMaxConcurrentStreams); len(c.streams) >= limit && c.openStreams() >= limit {
		c.blame("stream %d beyond the limit of %d", f.StreamID, limit)
	}
	req = &PeerRequest{Path: f.PseudoValue("path"), Complete: f.StreamEnded(), H2Stream: H2Stream{id: f.StreamID, Fields: f.Fields}}
	c.lastID, c.streams[req.id], c.Untaken = req.id, req, append(c.Untaken, req)
	c.noteArrival(req.Path)
}

func (c *PeerConn) openStreams() (n int) {
	for _, req := range c.streams {
		if req.Reset == nil && !req.dropped && !(req.Complete && req.answered) {
			n++
		}
	}
	return n
}

func (c *PeerConn) onData(req *PeerRequest, f *http2.DataFrame) {
	if req.Complete || req.Reset != nil {
		c.blame("DATA after it closed stream %d", req.id)
	}
	req.Body, req.Complete = append(req.Body, f.Data()...), f.StreamEnded()
	n := int(f.Length)
	if n == 0 {
		return
	}
	req.Flow.Received += n
	c.ConnFlow.Received += n
	if over := req.Flow.Received - req.Flow.granted - c.allowed(http2.SettingInitialWindowSize); over > 0 {
		c.blame("%d bytes beyond the window of stream %d", over, req.id)
	}
	if over := c.ConnFlow.Received - c.ConnFlow.granted - InitialWindow; over > 0 {
		c.blame("%d bytes beyond the connection's window", over)
	}
	if !c.stingy {
		req.Flow.granted += n
		c.ConnFlow.granted += n
		c.Framer.WriteWindowUpdate(0, uint32(n))
		if !req.Complete && !req.dropped {
			c.Framer.WriteWindowUpdate(req.id, uint32(n))
		}
	}
}

func (c *PeerConn) onSettings(f *http2.SettingsFrame) {
	if !f.IsAck() {
		for i := range f.NumSettings() {
			c.OfClient[f.Setting(i).ID] = f.Setting(i).Val
		}
		c.Framer.WriteSettingsAck()
		return
	}
	if len(c.unacked) == 0 {
		c.blame("an acknowledgement of no SETTINGS")
		return
	}
	for _, s := range c.unacked[0] {
		c.inForce[s.ID] = s.Val
		if s.ID == http2.SettingHeaderTableSize {
			c.Framer.ReadMetaHeaders.SetAllowedMaxDynamicTableSize(s.Val)
			c.Framer.ReadMetaHeaders.SetMaxDynamicTableSize(s.Val)
		}
	}
	c.unacked = c.unacked[1:]
}

// ConnRoom is how much DATA the client's connection window has room for.
func (c *PeerConn) ConnRoom() int { return InitialWindow + c.ConnFlow.returned - c.ConnFlow.Sent }

// Room is how much DATA the peer may send on the current stream.
func (c *PeerConn) Room() int {
	return min(c.ConnRoom(), int(c.OfClient[http2.SettingInitialWindowSize])+c.Request.Flow.returned-c.Request.Flow.Sent)
}

func BeStingy(c *PeerConn) { c.stingy = true }

func GoDeaf(c *PeerConn) { c.deaf = true }

// PingPong returns once the client has handled every frame sent so far, and
// the peer has read what the client sent before that.
func PingPong(c *PeerConn) {
	before := len(c.PingAcks)
	c.Check(c.Framer.WritePing(false, [8]byte{'b', 'a', 'r', 'r', 'i', 'e', 'r'}))
	c.Until(func() bool { return len(c.PingAcks) > before })
}

func SendSettings(settings ...http2.Setting) PeerStep {
	return func(c *PeerConn) {
		c.unacked = append(c.unacked, settings)
		c.Check(c.Framer.WriteSettings(settings...))
	}
}

func AwaitSettingsAck(c *PeerConn) { c.Until(func() bool { return len(c.unacked) == 0 }) }

// Encode returns the header block for alternating names and values.
func (c *PeerConn) Encode(pairs ...string) []byte {
	c.block.Reset()
	for i := 0; i < len(pairs); i += 2 {
		c.Check(c.encoder.WriteField(hpack.HeaderField{Name: pairs[i], Value: pairs[i+1]}))
	}
	return c.block.Bytes()
}

// WriteBlock sends a header block in frames of at most size bytes.
func (c *PeerConn) WriteBlock(block []byte, size int, end bool) {
	c.Request.answered = c.Request.answered || end
	n := min(size, len(block))
	c.Check(c.Framer.WriteHeaders(http2.HeadersFrameParam{StreamID: c.Request.id, BlockFragment: block[:n], EndStream: end, EndHeaders: n == len(block)}))
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(size, len(block))
		c.Check(c.Framer.WriteContinuation(c.Request.id, n == len(block), block[:n]))
	}
}

// SendHead sends a header block that leaves the stream open.
func SendHead(pairs ...string) PeerStep {
	return func(c *PeerConn) { c.WriteBlock(c.Encode(pairs...), InitialFrameSize, false) }
}

// SendLast sends a header block that ends the stream.
func SendLast(pairs ...string) PeerStep {
	return func(c *PeerConn) { c.WriteBlock(c.Encode(pairs...), InitialFrameSize, true) }
}

// SendOK sends a 200 head with further fields.
func SendOK(pairs ...string) PeerStep {
	return SendHead(append([]string{":status", "200"}, pairs...)...)
}

// SendData sends data as the client's windows allow, until it resets the stream.
func SendData(data string) PeerStep {
	return func(c *PeerConn) {
		for rest := []byte(data); len(rest) > 0; {
			c.Until(func() bool { return c.Room() > 0 || c.Request.Reset != nil })
			if c.Request.Reset != nil {
				return
			}
			n := min(len(rest), c.Room(), InitialFrameSize)
			c.WriteData(rest[:n], nil)
			rest = rest[n:]
		}
	}
}

// WriteData sends one DATA frame, whatever the windows.
func (c *PeerConn) WriteData(data, padding []byte) {
	n := len(data)
	if padding != nil {
		n += 1 + len(padding)
	}
	c.Request.Flow.Sent += n
	c.ConnFlow.Sent += n
	c.Check(c.Framer.WriteDataPadded(c.Request.id, false, data, padding))
}

// SendRawData sends one DATA frame, whatever the windows and the stream's state.
func SendRawData(data string) PeerStep {
	return func(c *PeerConn) { c.WriteData([]byte(data), nil) }
}

func EndStream(c *PeerConn) {
	c.Request.answered = true
	c.Check(c.Framer.WriteData(c.Request.id, true, nil))
}

func SendReset(code http2.ErrCode) PeerStep {
	return func(c *PeerConn) {
		c.Request.dropped = true
		c.Check(c.Framer.WriteRSTStream(c.Request.id, code))
	}
}

// GoAwayAfter sends a GOAWAY whose last stream is the current one.
func GoAwayAfter(code http2.ErrCode) PeerStep {
	return func(c *PeerConn) { c.Check(c.Framer.WriteGoAway(c.Request.id, code, nil)) }
}

// GoAwayBefore sends a GOAWAY that leaves the current stream out.
func GoAwayBefore(code http2.ErrCode) PeerStep {
	return func(c *PeerConn) { c.Check(c.Framer.WriteGoAway(max(c.Request.id, 2)-2, code, nil)) }
}

// AnnounceGoAway is the first half of a graceful shutdown, which leaves no stream out.
func AnnounceGoAway(c *PeerConn) {
	c.Check(c.Framer.WriteGoAway(math.MaxInt32, http2.ErrCodeNo, nil))
}

// GrantStream widens the current stream's window.
func GrantStream(n int) PeerStep {
	return func(c *PeerConn) {
		c.Request.Flow.granted += n
		c.Check(c.Framer.WriteWindowUpdate(c.Request.id, uint32(n)))
	}
}

// GrantConn widens the connection's window.
func GrantConn(n int) PeerStep {
	return func(c *PeerConn) {
		c.ConnFlow.granted += n
		c.Check(c.Framer.WriteWindowUpdate(0, uint32(n)))
	}
}

// ThisStream stands for the current request's stream in SendFrame.
const ThisStream = math.MaxUint32

// SendFrame sends any frame at all.
func SendFrame(kind http2.FrameType, flags http2.Flags, stream uint32, payload string) PeerStep {
	return func(c *PeerConn) {
		id := stream
		if id == ThisStream {
			id = c.Request.id
		}
		c.Check(c.Framer.WriteRawFrame(kind, flags, id, []byte(payload)))
	}
}

// AwaitUpload reads until the current request has n bytes of body.
func AwaitUpload(n int) PeerStep {
	return func(c *PeerConn) { c.Until(func() bool { return len(c.Request.Body) >= n }) }
}

// AwaitReset reads until the client resets the current stream, which must be with code.
func AwaitReset(code http2.ErrCode) PeerStep {
	return func(c *PeerConn) {
		c.Until(func() bool { return c.Request.Reset != nil })
		if *c.Request.Reset != code {
			c.blame("RST_STREAM with %v, want %v", *c.Request.Reset, code)
		}
	}
}

const (
	EndHeaders = http2.FlagHeadersEndHeaders
	// Status200 is the header block of ":status: 200".
	Status200 = "\x88"
)
