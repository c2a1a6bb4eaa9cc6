package sluice_test

import (
	"bytes"
	"fmt"
	"io"
	"math"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	initialWindow    = 65535
	initialFrameSize = 16384
)

// h2State is the peer's view of an HTTP/2 connection. As it reads, it holds
// the client to the settings and windows that it was given, in every test.
type h2State struct {
	framer  *http2.Framer
	encoder *hpack.Encoder
	block   bytes.Buffer

	streams  map[uint32]*peerRequest
	untaken  []*peerRequest
	lastID   uint32
	inForce  map[http2.SettingID]uint32 // the peer's settings, as acknowledged
	unacked  [][]http2.Setting
	ofClient map[http2.SettingID]uint32
	connFlow flowLedger

	stingy bool // return no window for what is read
	deaf   bool // answer no PING

	pings    int // from the client
	pingAcks [][8]byte
	goAway   *http2.ErrCode
}

// A flowLedger counts flow-controlled bytes, beyond the initial windows.
type flowLedger struct {
	received, granted int // from the client, and the peer's updates
	sent, returned    int // to the client, and its updates
}

// An h2Stream is the HTTP/2 part of a peerRequest.
type h2Stream struct {
	id              uint32
	fields, trailer []hpack.HeaderField
	flow            flowLedger
	reset           *http2.ErrCode // by the client
	answered        bool           // the peer has ended its side
	dropped         bool           // the peer has reset it
}

// greet reads the client's preface and sends the peer's. A script that starts
// with any other step greets with no settings.
func greet(settings ...http2.Setting) peerStep {
	return func(c *peerConn) { c.play(takePreface, sendSettings(settings...)) }
}

func takePreface(c *peerConn) {
	preface := make([]byte, len(http2.ClientPreface))
	_, err := io.ReadFull(c.in, preface)
	c.check(err)
	if string(preface) != http2.ClientPreface {
		c.peer.t.Errorf("the client's preface is %q", preface)
	}
	c.h2State = &h2State{
		framer:  http2.NewFramer(c.conn, c.in),
		streams: map[uint32]*peerRequest{},
		inForce: map[http2.SettingID]uint32{
			http2.SettingInitialWindowSize:    initialWindow,
			http2.SettingMaxFrameSize:         initialFrameSize,
			http2.SettingMaxConcurrentStreams: math.MaxInt32,
		},
		ofClient: map[http2.SettingID]uint32{http2.SettingInitialWindowSize: initialWindow},
	}
	c.framer.AllowIllegalWrites = true
	c.framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	c.encoder = hpack.NewEncoder(&c.block)
}

func maxStreams(n uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: n}
}

func streamWindow(n uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingInitialWindowSize, Val: n}
}

// allowed is the most that the client may take a setting to be.
func (c *peerConn) allowed(id http2.SettingID) int {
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

// until reads frames until done is true.
func (c *peerConn) until(done func() bool) { c.check(c.readUntil(done)) }

// untilClosedOr is until, but the connection's end is no error.
func (c *peerConn) untilClosedOr(done func() bool) {
	if err := c.readUntil(done); isPeerTimeout(err) {
		c.check(err)
	}
}

func (c *peerConn) readUntil(done func() bool) error {
	if c.h2State == nil {
		greet()(c)
	}
	for !done() {
		frame, err := c.framer.ReadFrame()
		switch err.(type) {
		case nil:
			c.onFrame(frame)
		case http2.ConnectionError, http2.StreamError:
			c.blame("a malformed frame: %v (%v)", err, c.framer.ErrorDetail())
			return err
		default:
			return err
		}
	}
	return nil
}

func (c *peerConn) blame(format string, args ...any) {
	c.peer.t.Errorf("on connection %d the client sent %s", c.index, fmt.Sprintf(format, args...))
}

// onFrame ignores errors in writing replies, so that what a client sent before
// it closed is still read.
func (c *peerConn) onFrame(frame http2.Frame) {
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
		if req.reset == nil {
			req.reset = new(f.ErrCode)
		}
	case *http2.GoAwayFrame:
		c.goAway = new(f.ErrCode)
	case *http2.WindowUpdateFrame:
		if req == nil {
			c.connFlow.returned += int(f.Increment)
		} else {
			req.flow.returned += int(f.Increment)
		}
	case *http2.PingFrame:
		if f.IsAck() {
			c.pingAcks = append(c.pingAcks, f.Data)
			return
		}
		c.pings++
		if !c.deaf {
			c.framer.WritePing(true, f.Data)
		}
	}
}

func (c *peerConn) onHeaders(req *peerRequest, f *http2.MetaHeadersFrame) {
	if req != nil {
		if req.complete || req.reset != nil || !f.StreamEnded() {
			c.blame("misplaced trailers on stream %d", req.id)
		}
		req.trailer, req.complete = f.Fields, true
		return
	}
	if f.StreamID <= c.lastID || f.StreamID%2 == 0 {
		c.blame("stream %d after stream %d", f.StreamID, c.lastID)
	}
	if limit := c.allowed(http2.SettingMaxConcurrentStreams); len(c.streams) >= limit && c.openStreams() >= limit {
		c.blame("stream %d beyond the limit of %d", f.StreamID, limit)
	}
	req = &peerRequest{path: f.PseudoValue("path"), complete: f.StreamEnded(), h2Stream: h2Stream{id: f.StreamID, fields: f.Fields}}
	c.lastID, c.streams[req.id], c.untaken = req.id, req, append(c.untaken, req)
	c.noteArrival(req.path)
}

func (c *peerConn) openStreams() (n int) {
	for _, req := range c.streams {
		if req.reset == nil && !req.dropped && !(req.complete && req.answered) {
			n++
		}
	}
	return n
}

func (c *peerConn) onData(req *peerRequest, f *http2.DataFrame) {
	if req.complete || req.reset != nil {
		c.blame("DATA after it closed stream %d", req.id)
	}
	req.body, req.complete = append(req.body, f.Data()...), f.StreamEnded()
	n := int(f.Length)
	if n == 0 {
		return
	}
	req.flow.received += n
	c.connFlow.received += n
	if over := req.flow.received - req.flow.granted - c.allowed(http2.SettingInitialWindowSize); over > 0 {
		c.blame("%d bytes beyond the window of stream %d", over, req.id)
	}
	if over := c.connFlow.received - c.connFlow.granted - initialWindow; over > 0 {
		c.blame("%d bytes beyond the connection's window", over)
	}
	if !c.stingy {
		req.flow.granted += n
		c.connFlow.granted += n
		c.framer.WriteWindowUpdate(0, uint32(n))
		if !req.complete && !req.dropped {
			c.framer.WriteWindowUpdate(req.id, uint32(n))
		}
	}
}

func (c *peerConn) onSettings(f *http2.SettingsFrame) {
	if !f.IsAck() {
		for i := range f.NumSettings() {
			c.ofClient[f.Setting(i).ID] = f.Setting(i).Val
		}
		c.framer.WriteSettingsAck()
		return
	}
	if len(c.unacked) == 0 {
		c.blame("an acknowledgement of no SETTINGS")
		return
	}
	for _, s := range c.unacked[0] {
		c.inForce[s.ID] = s.Val
		if s.ID == http2.SettingHeaderTableSize {
			c.framer.ReadMetaHeaders.SetAllowedMaxDynamicTableSize(s.Val)
			c.framer.ReadMetaHeaders.SetMaxDynamicTableSize(s.Val)
		}
	}
	c.unacked = c.unacked[1:]
}

// connRoom is how much DATA the client's connection window has room for.
func (c *peerConn) connRoom() int { return initialWindow + c.connFlow.returned - c.connFlow.sent }

// room is how much DATA the peer may send on the current stream.
func (c *peerConn) room() int {
	return min(c.connRoom(), int(c.ofClient[http2.SettingInitialWindowSize])+c.req.flow.returned-c.req.flow.sent)
}

func beStingy(c *peerConn) { c.stingy = true }
func goDeaf(c *peerConn)   { c.deaf = true }

// pingPong returns once the client has handled every frame sent so far, and
// the peer has read what the client sent before that.
func pingPong(c *peerConn) {
	before := len(c.pingAcks)
	c.check(c.framer.WritePing(false, [8]byte{'b', 'a', 'r', 'r', 'i', 'e', 'r'}))
	c.until(func() bool { return len(c.pingAcks) > before })
}

func sendSettings(settings ...http2.Setting) peerStep {
	return func(c *peerConn) {
		c.unacked = append(c.unacked, settings)
		c.check(c.framer.WriteSettings(settings...))
	}
}

func awaitSettingsAck(c *peerConn) { c.until(func() bool { return len(c.unacked) == 0 }) }

// encode returns the header block for alternating names and values.
func (c *peerConn) encode(pairs ...string) []byte {
	c.block.Reset()
	for i := 0; i < len(pairs); i += 2 {
		c.check(c.encoder.WriteField(hpack.HeaderField{Name: pairs[i], Value: pairs[i+1]}))
	}
	return c.block.Bytes()
}

// writeBlock sends a header block in frames of at most size bytes.
func (c *peerConn) writeBlock(block []byte, size int, end bool) {
	c.req.answered = c.req.answered || end
	n := min(size, len(block))
	c.check(c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: c.req.id, BlockFragment: block[:n], EndStream: end, EndHeaders: n == len(block)}))
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(size, len(block))
		c.check(c.framer.WriteContinuation(c.req.id, n == len(block), block[:n]))
	}
}

// sendHead sends a header block that leaves the stream open.
func sendHead(pairs ...string) peerStep {
	return func(c *peerConn) { c.writeBlock(c.encode(pairs...), initialFrameSize, false) }
}

// sendLast sends a header block that ends the stream.
func sendLast(pairs ...string) peerStep {
	return func(c *peerConn) { c.writeBlock(c.encode(pairs...), initialFrameSize, true) }
}

// sendOK sends a 200 head with further fields.
func sendOK(pairs ...string) peerStep {
	return sendHead(append([]string{":status", "200"}, pairs...)...)
}

// sendData sends data as the client's windows allow, until it resets the stream.
func sendData(data string) peerStep {
	return func(c *peerConn) {
		for rest := []byte(data); len(rest) > 0; {
			c.until(func() bool { return c.room() > 0 || c.req.reset != nil })
			if c.req.reset != nil {
				return
			}
			n := min(len(rest), c.room(), initialFrameSize)
			c.writeData(rest[:n], nil)
			rest = rest[n:]
		}
	}
}

// writeData sends one DATA frame, whatever the windows.
func (c *peerConn) writeData(data, padding []byte) {
	n := len(data)
	if padding != nil {
		n += 1 + len(padding)
	}
	c.req.flow.sent += n
	c.connFlow.sent += n
	c.check(c.framer.WriteDataPadded(c.req.id, false, data, padding))
}

// sendRawData sends one DATA frame, whatever the windows and the stream's state.
func sendRawData(data string) peerStep {
	return func(c *peerConn) { c.writeData([]byte(data), nil) }
}

func endStream(c *peerConn) {
	c.req.answered = true
	c.check(c.framer.WriteData(c.req.id, true, nil))
}

func sendReset(code http2.ErrCode) peerStep {
	return func(c *peerConn) {
		c.req.dropped = true
		c.check(c.framer.WriteRSTStream(c.req.id, code))
	}
}

// goAwayAfter sends a GOAWAY whose last stream is the current one.
func goAwayAfter(code http2.ErrCode) peerStep {
	return func(c *peerConn) { c.check(c.framer.WriteGoAway(c.req.id, code, nil)) }
}

// goAwayBefore sends a GOAWAY that leaves the current stream out.
func goAwayBefore(code http2.ErrCode) peerStep {
	return func(c *peerConn) { c.check(c.framer.WriteGoAway(max(c.req.id, 2)-2, code, nil)) }
}

// announceGoAway is the first half of a graceful shutdown, which leaves no stream out.
func announceGoAway(c *peerConn) {
	c.check(c.framer.WriteGoAway(math.MaxInt32, http2.ErrCodeNo, nil))
}

// grantStream widens the current stream's window.
func grantStream(n int) peerStep {
	return func(c *peerConn) {
		c.req.flow.granted += n
		c.check(c.framer.WriteWindowUpdate(c.req.id, uint32(n)))
	}
}

// grantConn widens the connection's window.
func grantConn(n int) peerStep {
	return func(c *peerConn) {
		c.connFlow.granted += n
		c.check(c.framer.WriteWindowUpdate(0, uint32(n)))
	}
}

// thisStream stands for the current request's stream in sendFrame.
const thisStream = math.MaxUint32

// sendFrame sends any frame at all.
func sendFrame(kind http2.FrameType, flags http2.Flags, stream uint32, payload string) peerStep {
	return func(c *peerConn) {
		id := stream
		if id == thisStream {
			id = c.req.id
		}
		c.check(c.framer.WriteRawFrame(kind, flags, id, []byte(payload)))
	}
}

// awaitUpload reads until the current request has n bytes of body.
func awaitUpload(n int) peerStep {
	return func(c *peerConn) { c.until(func() bool { return len(c.req.body) >= n }) }
}

// awaitReset reads until the client resets the current stream, which must be with code.
func awaitReset(code http2.ErrCode) peerStep {
	return func(c *peerConn) {
		c.until(func() bool { return c.req.reset != nil })
		if *c.req.reset != code {
			c.blame("RST_STREAM with %v, want %v", *c.req.reset, code)
		}
	}
}
