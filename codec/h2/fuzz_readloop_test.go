package h2

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

// A gatedConn delivers fixed bytes, in reads of a fixed size, once its gate is open.
type gatedConn struct {
	net.Conn
	gate     chan struct{}
	in       io.Reader
	readSize int
}

func (c *gatedConn) Read(p []byte) (int, error) {
	<-c.gate
	time.Sleep(time.Microsecond) // in a bubble, this lets every caller catch up
	return c.in.Read(p[:min(len(p), c.readSize)])
}
func (c *gatedConn) Write(p []byte) (int, error) { return len(p), nil }
func (c *gatedConn) Close() error                { return nil }

type idleOwner struct{}

func (idleOwner) SetStreamLimit(int, int)         {}
func (idleOwner) Retire(codec.CloseReason, error) {}

// shortFrame is a frame in the form that expand takes: one byte each for type,
// flags, stream and length, so that most mutations still give frames.
func shortFrame(kind http2.FrameType, flags http2.Flags, stream byte, payload string) []byte {
	return append([]byte{byte(kind), byte(flags), stream, byte(len(payload))}, payload...)
}

// expand returns a server's SETTINGS and then the given short frames.
func expand(short []byte) []byte {
	var wire bytes.Buffer
	framer := http2.NewFramer(&wire, nil)
	framer.WriteSettings()
	for len(short) >= 4 {
		end := min(4+int(short[3]), len(short))
		framer.WriteRawFrame(http2.FrameType(short[0]%12), http2.Flags(short[1]), uint32(short[2]%10), short[4:end])
		short = short[end:]
	}
	return wire.Bytes()
}

func literalBlock(pairs ...string) string {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(pairs, 2) {
		encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1], Sensitive: true})
	}
	return block.String()
}

// sentBody returns the DATA of a stream, and whether the server ended it.
func sentBody(wire []byte, id uint32) (body []byte, ended bool) {
	framer := http2.NewFramer(nil, bytes.NewReader(wire))
	framer.SetMaxReadFrameSize(initialFrameSize)
	for !ended {
		frame, err := framer.ReadFrame()
		if _, onlyStream := err.(http2.StreamError); onlyStream {
			continue
		} else if err != nil {
			return body, false
		}
		if frame.Header().StreamID != id {
			continue
		}
		switch f := frame.(type) {
		case *http2.DataFrame:
			body, ended = append(body, f.Data()...), f.StreamEnded()
		case *http2.HeadersFrame:
			ended = f.StreamEnded()
		case *http2.RSTStreamFrame:
			return body, false
		}
	}
	return body, true
}

// FuzzReadLoop plays frames, and then raw bytes, to a connection with four open
// streams. The bubble fails on a hang or a goroutine left behind. A body that
// ends in io.EOF must be what the server sent, and of the length it declared.
func FuzzReadLoop(f *testing.F) {
	const end, whole, padded = http2.FlagDataEndStream, http2.FlagHeadersEndHeaders, http2.FlagDataPadded
	head := func(stream byte, flags http2.Flags, pairs ...string) []byte {
		return shortFrame(http2.FrameHeaders, flags|whole, stream, literalBlock(pairs...))
	}
	data := func(stream byte, flags http2.Flags, text string) []byte {
		return shortFrame(http2.FrameData, flags, stream, text)
	}
	for _, frames := range [][][]byte{
		{head(1, 0, ":status", "200", "content-length", "2"), data(1, end, "ok"), head(3, end, ":status", "200", "content-length", "9")},
		{head(1, 0, ":status", "200", "content-length", "3"), data(1, end, "ok"), head(5, 0, ":status", "200", "content-length", "1"), data(5, end, "ok")},
		{head(1, 0, ":status", "103"), head(1, 0, ":status", "200", "trailer", "a"), data(1, padded, "\x01ok\x00"), head(1, end, "a", "b")},
		{shortFrame(http2.FrameHeaders, end, 1, ""), shortFrame(http2.FrameContinuation, whole, 1, "\x88\x40\x01a\x01b"), shortFrame(http2.FrameHeaders, whole, 5, "\x88\xbe")},
		{head(5, end, ":status", "413"), shortFrame(http2.FrameRSTStream, 0, 5, "\x00\x00\x00\x00"), shortFrame(http2.FrameRSTStream, 0, 1, "\x00\x00\x00\x07")},
		{shortFrame(http2.FrameWindowUpdate, 0, 0, "\x00\x01\x00\x00"), shortFrame(http2.FrameWindowUpdate, 0, 5, "\x00\x01\x00\x00"), head(5, end, ":status", "204")},
		{shortFrame(http2.FrameSettings, 0, 0, "\x00\x04\x00\x00\x00\x01\x00\x01\x00\x00\x00\x00"), shortFrame(http2.FrameSettings, 1, 0, ""), shortFrame(http2.FramePing, 0, 0, "12345678")},
		{head(7, 0, ":status", "200"), data(7, 0, "unwanted"), data(7, 0, "and late"), shortFrame(http2.FrameGoAway, 0, 0, "\x00\x00\x00\x01\x00\x00\x00\x00"), head(1, end, ":status", "304")},
	} {
		f.Add(slices.Concat(frames...), []byte{}, uint8(0))
		f.Add(slices.Concat(frames...), []byte("\x00\x00\x04\x00\x01\x00\x00\x00\x01cut"), uint8(255))
	}
	f.Fuzz(func(t *testing.T, frames, raw []byte, readSize uint8) {
		wire := append(expand(frames), raw...)
		synctest.Test(t, func(t *testing.T) { playToConn(t, wire, 1+int(readSize)) })
	})
}

func playToConn(t *testing.T, wire []byte, readSize int) {
	server := &gatedConn{gate: make(chan struct{}), in: bytes.NewReader(wire), readSize: readSize}
	// The windows are small, so that short inputs can use them up.
	c, err := NewConn(socket.NewWire(server), nil, &Config{
		MaxHeadBytes: 1000, DecoderTableSize: initialTableSize, EncoderTableSize: initialTableSize,
		MaxReadFrameSize: initialFrameSize, StreamWindow: 200, PingTimeout: time.Minute,
	}, idleOwner{})
	if err != nil {
		t.Fatal(err)
	}
	window := c.inflow.available
	var callers sync.WaitGroup
	for i, method := range []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodGet} {
		post := method == http.MethodPost
		req := &codec.Request{Method: method, Scheme: "https", Authority: "example.test", Path: "/", HasBody: post}
		s, _, err := c.Open(context.Background(), req)
		if err != nil {
			t.Fatal(err)
		}
		callers.Go(func() {
			var upload sync.WaitGroup
			if post {
				upload.Go(func() { s.WriteLast(overWindow, nil) })
			}
			readResponse(t, s, method, wire, uint32(2*i+1))
			s.Abort(codec.ErrBodyClosed)
			upload.Wait()
		})
	}
	synctest.Wait() // until the streams have their IDs
	close(server.gate)
	callers.Wait()
	<-c.writerDone // the connection ends with its input
	synctest.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.streams) != 0 || c.active != 0 || c.held != 0 || c.inflow.buffered != 0 {
		t.Errorf("%d streams are open, %d active and %d held, with %d bytes buffered", len(c.streams), c.active, c.held, c.inflow.buffered)
	}
	if back := c.inflow.available + c.inflow.consumed; back != window {
		t.Errorf("%d bytes of a window of %d came back", back, window)
	}
}

var overWindow = make([]byte, initialWindow+100)

func readResponse(t *testing.T, s codec.Stream, method string, wire []byte, id uint32) {
	resp := http.Response{StatusCode: http.StatusContinue}
	for codec.Informational(resp.StatusCode) {
		if _, err := s.ReadHead(&resp, 1000); err != nil {
			return
		}
	}
	if id == 7 {
		s.Skip() // this caller does not want its body
		return
	}
	body, err := io.ReadAll(s)
	if err != nil {
		return
	}
	sent, ended := sentBody(wire, id)
	if !codec.BodyAllowed(resp.StatusCode) {
		sent = nil
	}
	if !ended || !bytes.Equal(body, sent) {
		t.Errorf("stream %d gave %q and io.EOF, but the server sent %q and ended it: %v", id, body, sent, ended)
	}
	want := resp.ContentLength
	if method == http.MethodHead || s.Empty() {
		want = 0
	}
	if want >= 0 && int64(len(body)) != want {
		t.Errorf("stream %d gave %d bytes, want %d", id, len(body), want)
	}
}
