package sluice_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A frameCase is the frames that answer a request.
type frameCase struct {
	name, method string
	frames       peerScript
	want         wantReply
}

// run checks the reply, and whether the connection then serves another request.
func (tc frameCase) run(t *testing.T, reused bool) {
	t.Run(tc.name, func(t *testing.T) {
		eachMedium(t, h2Media, func(t *testing.T, m medium) {
			p := startPeer(t, m, slices.Concat(peerScript{takeRequest}, tc.frames))
			tc.want.check(t, p.do(p.request(tc.method, "/", nil)))
			p.wantArrivals("/", 0)
			p.wantNext(reused)
		})
	})
}

const (
	endHeaders = http2.FlagHeadersEndHeaders
	// status200 is the header block of ":status: 200".
	status200 = "\x88"
)

func TestHTTP2ResponsesThatWork(t *testing.T) {
	ok, body := wantReply{Body: "ok"}, sendData("ok")
	inPieces := func(c *peerConn) { c.writeBlock(c.encode(":status", "200", "x", "some value"), 1, false) }
	for _, tc := range []frameCase{
		{name: "head alone", frames: peerScript{sendLast(":status", "200")}},
		{name: "no length", frames: peerScript{sendOK(), body, endStream}, want: ok},
		{name: "end on the last DATA", frames: peerScript{sendOK("content-length", "2"), sendFrame(http2.FrameData, http2.FlagDataEndStream, thisStream, "ok")}, want: ok},
		{name: "repeated equal length", frames: peerScript{sendOK("content-length", "2", "content-length", "2"), body, endStream}, want: ok},
		{name: "empty DATA", frames: peerScript{sendOK(), sendRawData(""), body, sendRawData(""), endStream}, want: ok},
		{name: "padded DATA", frames: peerScript{sendOK("content-length", "2"), sendFrame(http2.FrameData, http2.FlagDataPadded, thisStream, "\x03ok\x00\x00\x00"), endStream}, want: ok},
		{name: "DATA of padding alone", frames: peerScript{sendOK(), sendFrame(http2.FrameData, http2.FlagDataPadded, thisStream, "\x01\x00"), body, endStream}, want: ok},
		{name: "padded HEADERS with a priority", frames: peerScript{
			sendFrame(http2.FrameHeaders, endHeaders|http2.FlagHeadersPadded|http2.FlagHeadersPriority, thisStream, "\x02\x00\x00\x00\x00\x10"+status200+"\x00\x00"), body, endStream,
		}, want: ok},
		{name: "CONTINUATION byte by byte", frames: peerScript{inPieces, body, endStream}, want: wantReply{Body: "ok", Header: http.Header{"X": {"some value"}}}},
		{name: "end of stream before CONTINUATION", frames: peerScript{
			sendFrame(http2.FrameHeaders, http2.FlagHeadersEndStream, thisStream, ""), sendFrame(http2.FrameContinuation, endHeaders, thisStream, status200),
		}},
		{name: "repeated fields", frames: peerScript{sendLast(":status", "200", "set-cookie", "a", "x", "", "set-cookie", "b")},
			want: wantReply{Header: http.Header{"Set-Cookie": {"a", "b"}, "X": {""}}}},
		{name: "announced trailer", frames: peerScript{sendOK("trailer", "sum"), body, sendLast("sum", "7")}, want: wantReply{Body: "ok", Trailer: http.Header{"Sum": {"7"}}}},
		{name: "trailers after a length", frames: peerScript{sendOK("content-length", "2"), body, sendLast("a", "1", "a", "2")}, want: wantReply{Body: "ok", Trailer: http.Header{"A": {"1", "2"}}}},
		{name: "trailers with no body", frames: peerScript{sendOK(), sendLast("grpc-status", "0")}, want: wantReply{Trailer: http.Header{"Grpc-Status": {"0"}}}},
		{name: "trailers after a zero length", frames: peerScript{sendOK("content-length", "0"), sendLast("a", "1")}, want: wantReply{Trailer: http.Header{"A": {"1"}}}},
		{name: "empty trailers", frames: peerScript{sendOK(), body, sendLast()}, want: ok},
		{name: "1xx", frames: peerScript{sendHead(":status", "100"), sendHead(":status", "103", "link", "</a>"), sendOK(), body, endStream}, want: wantReply{Body: "ok", Header: http.Header{"Link": nil}}},
		{name: "length on HEAD", method: "HEAD", frames: peerScript{sendLast(":status", "200", "content-length", "9")}},
		{name: "length on HEAD ended by DATA", method: "HEAD", frames: peerScript{sendOK("content-length", "9"), endStream}},
		{name: "length on 204", frames: peerScript{sendLast(":status", "204", "content-length", "9")}, want: wantReply{Status: 204}},
		{name: "length on 304", frames: peerScript{sendLast(":status", "304", "content-length", "9")}, want: wantReply{Status: 304}},
		{name: "length on 304 ended by DATA", frames: peerScript{sendHead(":status", "304", "content-length", "9"), endStream}, want: wantReply{Status: 304}},
		{name: "empty body labelled gzip", frames: peerScript{sendLast(":status", "200", "content-encoding", "gzip")}},
		{name: "empty DATA labelled gzip", frames: peerScript{sendOK("content-encoding", "gzip"), endStream}},
		{name: "reset after the end", frames: peerScript{together(sendOK(), body, endStream, sendReset(http2.ErrCodeInternal))}, want: ok},
		{name: "window update after the end", frames: peerScript{sendOK(), body, endStream, grantStream(1)}, want: ok},
		{name: "unknown frames", frames: peerScript{sendFrame(0xee, 0xff, 0, "x"), sendOK(), sendFrame(0xee, 0, thisStream, "x"), body, endStream}, want: ok},
		{name: "unknown flags", frames: peerScript{sendOK(), sendFrame(http2.FrameData, 0x42, thisStream, "ok"), endStream}, want: ok},
		{name: "unknown setting", frames: peerScript{sendSettings(http2.Setting{ID: 0x7777, Val: 1}), sendOK(), body, endStream}, want: ok},
		{name: "PRIORITY on an idle stream", frames: peerScript{sendFrame(http2.FramePriority, 0, 99, "\x00\x00\x00\x00\x10"), sendOK(), body, endStream}, want: ok},
		{name: "reserved bit in a stream ID", frames: peerScript{sendFrame(http2.FrameHeaders, endHeaders, 1<<31|1, status200), body, endStream}, want: ok},
		{name: "answer to no PING", frames: peerScript{sendFrame(http2.FramePing, http2.FlagPingAck, 0, "12345678"), sendOK(), body, endStream}, want: ok},
	} {
		tc.run(t, true)
	}
}

func TestHTTP2StreamErrorsSpareTheConnection(t *testing.T) {
	body := sendData("ok")
	short, malformed := wantReply{Error: cutShort}, wantReply{Error: "(?i)malformed|PROTOCOL_ERROR"}
	length := wantReply{Error: "Content-Length"}
	for _, tc := range []frameCase{
		{name: "shorter than its length", frames: peerScript{sendOK("content-length", "3"), body, endStream}, want: short},
		{name: "shorter and ended by trailers", frames: peerScript{sendOK("content-length", "3"), body, sendLast("a", "1")}, want: short},
		{name: "length with no body", frames: peerScript{sendLast(":status", "200", "content-length", "3")}, want: short},
		{name: "longer than its length", frames: peerScript{sendOK("content-length", "1"), body, endStream}, want: length},
		{name: "longer by a later frame", frames: peerScript{sendOK("content-length", "2"), body, pingPong, body, endStream}, want: length},
		{name: "longer than a zero length", frames: peerScript{sendOK("content-length", "0"), body, endStream}, want: length},
		{name: "differing lengths", frames: peerScript{sendOK("content-length", "2", "content-length", "3"), body, endStream}, want: length},
		{name: "length that is no number", frames: peerScript{sendOK("content-length", "-2"), body, endStream}, want: length},
		{name: "reset in the body", frames: peerScript{sendOK(), body, sendReset(http2.ErrCodeInternal)}, want: wantReply{Error: "INTERNAL_ERROR; received from peer$"}},
		{name: "NO_ERROR reset in the body", frames: peerScript{sendOK(), body, sendReset(http2.ErrCodeNo)}, want: anyFailure},
		{name: "NO_ERROR reset short of a length", frames: peerScript{sendOK("content-length", "3"), body, sendReset(http2.ErrCodeNo)}, want: anyFailure},
		{name: "DATA before the head", frames: peerScript{body, endStream}, want: malformed},
		{name: "DATA after a 1xx", frames: peerScript{sendHead(":status", "103"), body, endStream}, want: malformed},
		{name: "1xx that ends the stream", frames: peerScript{sendLast(":status", "100")}, want: malformed},
		{name: "101", frames: peerScript{sendHead(":status", "101")}, want: malformed},
		{name: "empty head", frames: peerScript{sendLast()}, want: malformed},
		{name: "status that is no number", frames: peerScript{sendLast(":status", "OK!")}, want: malformed},
		{name: "four-digit status", frames: peerScript{sendLast(":status", "2000")}, want: malformed},
		{name: "two statuses", frames: peerScript{sendLast(":status", "200", ":status", "404")}, want: malformed},
		{name: "status after a field", frames: peerScript{sendLast("a", "b", ":status", "200")}, want: malformed},
		{name: "request's pseudo-header", frames: peerScript{sendLast(":status", "200", ":path", "/")}, want: malformed},
		{name: "upper-case name", frames: peerScript{sendLast(":status", "200", "Name", "b")}, want: malformed},
		{name: "empty name", frames: peerScript{sendLast(":status", "200", "", "b")}, want: malformed},
		{name: "space in a name", frames: peerScript{sendLast(":status", "200", "a b", "c")}, want: malformed},
		{name: "line break in a value", frames: peerScript{sendLast(":status", "200", "a", "b\r\nc: d")}, want: malformed},
		{name: "NUL in a value", frames: peerScript{sendLast(":status", "200", "a", "b\x00")}, want: malformed},
		{name: "stream window over 31 bits", frames: peerScript{sendFrame(http2.FrameWindowUpdate, 0, thisStream, "\x7f\xff\xff\xff")}, want: wantReply{Error: "FLOW_CONTROL_ERROR"}},
		{name: "empty stream window update", frames: peerScript{sendFrame(http2.FrameWindowUpdate, 0, thisStream, "\x00\x00\x00\x00")}, want: malformed},
		{name: "pseudo-header in trailers", frames: peerScript{sendOK(), body, sendLast(":status", "200")}, want: malformed},
		{name: "trailers that do not end the stream", frames: peerScript{sendOK(), body, sendHead("a", "1"), endStream}, want: malformed},
	} {
		tc.run(t, true)
	}
}

func TestHTTP2ConnectionErrors(t *testing.T) {
	const protocol, size, flow, compression = http2.ErrCodeProtocol, http2.ErrCodeFrameSize, http2.ErrCodeFlowControl, http2.ErrCodeCompression
	unfinished := sendFrame(http2.FrameHeaders, 0, thisStream, status200)
	block := func(b string) peerScript { return peerScript{sendFrame(http2.FrameHeaders, endHeaders, thisStream, b)} }
	for name, tc := range map[string]struct {
		frames peerScript
		code   http2.ErrCode
	}{
		"DATA on stream 0":                {peerScript{sendFrame(http2.FrameData, 0, 0, "x")}, protocol},
		"DATA on an idle stream":          {peerScript{sendFrame(http2.FrameData, 0, 99, "x")}, protocol},
		"HEADERS on an idle stream":       {peerScript{sendFrame(http2.FrameHeaders, endHeaders, 99, status200)}, protocol},
		"HEADERS on an even stream":       {peerScript{sendFrame(http2.FrameHeaders, endHeaders, 2, status200)}, protocol},
		"RST_STREAM on an idle stream":    {peerScript{sendFrame(http2.FrameRSTStream, 0, 99, "\x00\x00\x00\x08")}, protocol},
		"WINDOW_UPDATE on an idle stream": {peerScript{sendFrame(http2.FrameWindowUpdate, 0, 99, "\x00\x00\x00\x01")}, protocol},
		"PUSH_PROMISE":                    {peerScript{sendFrame(http2.FramePushPromise, endHeaders, thisStream, "\x00\x00\x00\x02\x82")}, protocol},
		"CONTINUATION of nothing":         {peerScript{sendFrame(http2.FrameContinuation, endHeaders, thisStream, status200)}, protocol},
		"CONTINUATION on another stream":  {peerScript{unfinished, sendFrame(http2.FrameContinuation, endHeaders, 3, "")}, protocol},
		"PING inside a header block":      {peerScript{unfinished, sendFrame(http2.FramePing, 0, 0, "12345678")}, protocol},
		"unknown frame inside a block":    {peerScript{unfinished, sendFrame(0xee, 0, thisStream, "")}, protocol},
		"more padding than DATA":          {peerScript{sendOK(), sendFrame(http2.FrameData, http2.FlagDataPadded, thisStream, "\x09x")}, protocol},
		"more padding than HEADERS":       {peerScript{sendFrame(http2.FrameHeaders, endHeaders|http2.FlagHeadersPadded, thisStream, "\x09"+status200)}, protocol},
		"PING on a stream":                {peerScript{sendFrame(http2.FramePing, 0, thisStream, "12345678")}, protocol},
		"short PING":                      {peerScript{sendFrame(http2.FramePing, 0, 0, "1234")}, size},
		"short RST_STREAM":                {peerScript{sendFrame(http2.FrameRSTStream, 0, thisStream, "\x00")}, size},
		"short SETTINGS":                  {peerScript{sendFrame(http2.FrameSettings, 0, 0, "\x00")}, size},
		"push enabled by the server":      {peerScript{sendSettings(http2.Setting{ID: http2.SettingEnablePush, Val: 1})}, protocol},
		"frame size below the least":      {peerScript{sendSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 0})}, protocol},
		"frame size above the most":       {peerScript{sendSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 1 << 24})}, protocol},
		"initial window over 31 bits":     {peerScript{sendSettings(streamWindow(1 << 31))}, flow},
		"setting that overflows a window": {peerScript{grantStream(1 << 30), sendSettings(streamWindow(1<<31 - 1))}, flow},
		"connection window over 31 bits":  {peerScript{sendFrame(http2.FrameWindowUpdate, 0, 0, "\x7f\xff\xff\xff")}, flow},
		"empty connection window update":  {peerScript{sendFrame(http2.FrameWindowUpdate, 0, 0, "\x00\x00\x00\x00")}, protocol},
		"index 0":                         {block("\x80"), compression},
		"index beyond the table":          {block("\xbe"), compression},
		"block that ends inside a field":  {block(status200 + "\x00\x05ab"), compression},
		"bad Huffman padding":             {block(status200 + "\x00\x01a\x81\x00"), compression},
		"table larger than allowed":       {block("\x3f\xff\xff\xff\x7f" + status200), compression},
		"integer that never ends":         {block(strings.Repeat("\xff", 20)), compression},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, h2Media, func(t *testing.T, m medium) {
				p := startPeer(t, m, driven)
				reply := p.startGet("/")
				c := p.accept()
				c.play(takeRequest, pingPong, together(tc.frames...))
				anyFailure.check(t, await(t, reply))
				c.untilClosedOr(func() bool { return c.goAway != nil })
				if c.goAway == nil || *c.goAway != tc.code {
					t.Errorf("got GOAWAY with %v, want %v", c.goAway, tc.code)
				}
				c.play(awaitClose)
				p.wantArrivals("/", 0)
				p.wantNext(false)
			})
		})
	}
}

func TestHTTP2BodyCutByTheConnection(t *testing.T) {
	for _, tc := range []frameCase{
		{name: "closed", frames: peerScript{sendOK(), sendData("ok"), hangUp}, want: wantReply{Error: cutShort}},
		{name: "closed at its full length", frames: peerScript{sendOK("content-length", "2"), sendData("ok"), cutOff}, want: wantReply{Error: cutShort}},
		{name: "closed inside a frame", frames: peerScript{sendOK(), say("\x00\x00\x09\x00\x01\x00\x00\x00\x01ok"), cutOff}, want: wantReply{Error: cutShort}},
		{name: "closed after a frame's header", frames: peerScript{sendOK(), say("\x00\x00\x09\x00\x01\x00\x00\x00\x01"), cutOff}, want: wantReply{Error: cutShort}},
		{name: "closed after GOAWAY", frames: peerScript{sendOK(), goAwayAfter(http2.ErrCodeInternal), hangUp}, want: wantReply{Error: "GOAWAY and closed.*INTERNAL_ERROR"}},
		{name: "closed after its end", frames: peerScript{sendOK(), sendData("ok"), goAwayAfter(http2.ErrCodeNo), endStream, hangUp}, want: wantReply{Body: "ok"}},
	} {
		// Once the client has nothing left to write, no write error can come first.
		tc.frames = slices.Insert(tc.frames, 0, pingPong)
		tc.run(t, false)
	}
}

func TestHTTP2BodyWhereNoneIsAllowedIsNotDelivered(t *testing.T) {
	for _, tc := range []struct{ method, status string }{{"HEAD", "200"}, {"GET", "204"}, {"GET", "304"}} {
		t.Run(tc.method+" "+tc.status, func(t *testing.T) {
			eachMedium(t, h2Media, func(t *testing.T, m medium) {
				p := startPeer(t, m, peerScript{takeRequest, sendHead(":status", tc.status), sendData("poison"), endStream})
				if got := p.do(p.request(tc.method, "/", nil)); got.body != "" {
					t.Errorf("got body %q and error %v", got.body, got.err)
				}
				p.wantNext(true)
			})
		})
	}
}

func TestServerThatDoesNotSpeakHTTP2(t *testing.T) {
	for name, script := range map[string]peerScript{
		"HTTP/1":                  {say("HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n"), awaitClose},
		"a frame before SETTINGS": {takePreface, sendFrame(http2.FramePing, 0, 0, "12345678"), awaitClose},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, h2Media, func(t *testing.T, m medium) {
				p := startPeer(t, m).onOtherConns(script...)
				anyFailure.check(t, await(t, p.startGet("/")))
			})
		})
	}
}

// drivenHTTP2 returns a peer and its connection, which has served one request
// and on which the client has acknowledged settings.
func drivenHTTP2(t *testing.T, m medium, settings ...http2.Setting) (*peer, *peerConn) {
	t.Helper()
	p := startPeer(t, m, peerScript{greet(settings...), serveOne, awaitSettingsAck, handOver})
	p.wantHonest("/warm")
	return p, p.accept()
}

func TestHTTP2PingIsEchoed(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		_, c := drivenHTTP2(t, m)
		c.play(sendFrame(http2.FramePing, http2.FlagPingAck, 0, "ignoreme"), sendFrame(http2.FramePing, 0, 0, "12345678"))
		c.until(func() bool { return len(c.pingAcks) > 0 })
		if got := string(c.pingAcks[0][:]); got != "12345678" {
			t.Errorf("the answer holds %q", got)
		}
		if push, set := c.ofClient[http2.SettingEnablePush]; !set || push != 0 {
			t.Error("the client leaves push enabled")
		}
	})
}

func TestHTTP2RequestFields(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		long := strings.Repeat("~", 3*initialFrameSize) // takes CONTINUATION frames
		req := p.request(http.MethodPost, "/a?b", streamed(strings.NewReader("payload")))
		req.Host = "example.test"
		req.Header = http.Header{
			"Connection": {"keep-alive"}, "Keep-Alive": {"300"}, "Proxy-Connection": {"keep-alive"},
			"User-Agent": {""}, "Accept-Encoding": {"identity"}, "X-Long": {long},
		}
		req.Trailer = http.Header{"Sum": {long}}
		reply := p.start(req)
		c.play(takeRequest, answerHonestly)
		wantReply{Body: "/a?bpayload"}.check(t, await(t, reply))
		want := []map[string]string{{
			":method": "POST", ":scheme": m.scheme(), ":authority": "example.test", ":path": "/a?b",
			"accept-encoding": "identity", "x-long": long, "trailer": "Sum",
		}, {"sum": long}}
		if diff := cmp.Diff(want, []map[string]string{fieldMap(c.req.fields), fieldMap(c.req.trailer)}); diff != "" {
			t.Errorf("head and trailers (-want +got):\n%.2000s", diff)
		}
	})
}

func fieldMap(fields []hpack.HeaderField) map[string]string {
	m := map[string]string{}
	for _, f := range fields {
		m[f.Name] += f.Value
	}
	return m
}

func TestHTTP2HeaderTableFollowsSettings(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		for _, sizes := range [][]uint32{{4096}, {0}, {100}, {4096}, {0, 4096}, {1 << 20}} {
			for _, size := range sizes {
				c.play(sendSettings(http2.Setting{ID: http2.SettingHeaderTableSize, Val: size}), awaitSettingsAck)
			}
			for range 2 {
				req := p.request(http.MethodGet, "/", nil)
				req.Header.Set("X-Repeated", "the same value each time")
				reply := p.start(req)
				c.play(serveOne)
				wantReply{Body: "/"}.check(t, await(t, reply))
				if got := fieldMap(c.req.fields)["x-repeated"]; got != req.Header.Get("X-Repeated") {
					t.Errorf("after table sizes %v the server read %q", sizes, got)
				}
			}
		}
	})
}

func TestHTTP2HeadOverTheServersLimitIsNotSent(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m, http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: 1000})
		c.release()
		req := p.request(http.MethodGet, "/large", nil)
		req.Header = http.Header{"A": {"indexed"}, "B": {strings.Repeat("x", 1000)}}
		wantReply{Error: "header list"}.check(t, p.do(req))
		// The encoder's table must hold nothing that the server never saw.
		req = p.request(http.MethodGet, "/small", nil)
		req.Header = http.Header{"A": {"indexed"}}
		wantReply{Body: "/small"}.check(t, p.do(req))
		p.wantArrivals("/large")
		p.wantArrivals("/small", 0)
	})
}

// A head that nobody wants still changes the table that later heads refer to.
func TestHTTP2UnwantedHeadsKeepTheTableInStep(t *testing.T) {
	for name, tc := range map[string]struct {
		cancel bool
		head   peerStep
	}{
		"cancelled stream": {true, sendOK("x", "from the table")},
		"malformed head":   {false, sendOK("Upper", "case", "x", "from the table")},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, h2Media, func(t *testing.T, m medium) {
				p, c := drivenHTTP2(t, m)
				req, cancel := p.cancellable(http.MethodGet, "/", nil)
				first := p.start(req)
				c.play(takeRequest)
				if tc.cancel {
					cancel()
					c.play(awaitReset(http2.ErrCodeCancel))
				}
				c.play(tc.head, sendRawData("poison"), sendLast("y", "trailer"))
				anyFailure.check(t, await(t, first))
				second := p.startGet("/")
				c.play(takeRequest, sendLast(":status", "200", "x", "from the table", "y", "trailer"))
				wantReply{Header: http.Header{"X": {"from the table"}, "Y": {"trailer"}}}.check(t, await(t, second))
			})
		})
	}
}

// Heads that are equal on the wire differ once the table has moved on.
func TestHTTP2EqualBlocksAreDecodedAfresh(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		for _, value := range []string{"one", "two", "three"} {
			for range 3 {
				reply := p.startGet("/")
				c.play(takeRequest, sendLast(":status", "200", "x", value))
				got := await(t, reply)
				wantReply{Header: http.Header{"X": {value}}}.check(t, got)
				got.res.Header["X"][0] = "changed by the caller"
			}
		}
	})
}

// startStreams starts n GETs, of /0 and upwards, and reads their heads.
func startStreams(p *peer, c *peerConn, n int) (replies []<-chan peerReply, streams []*peerRequest) {
	p.t.Helper()
	for i := range n {
		replies = append(replies, p.startGet(fmt.Sprint("/", i)))
		streams = append(streams, c.take())
	}
	return replies, streams
}

func TestHTTP2InterleavedStreams(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		replies, streams := startStreams(p, c, 5)
		for _, s := range slices.Backward(streams) {
			c.playOn(s, sendOK())
		}
		for range 3 {
			for _, s := range streams {
				c.playOn(s, sendData(s.path))
			}
		}
		c.playOn(streams[0], sendReset(http2.ErrCodeInternal))
		wantReply{Error: "INTERNAL_ERROR"}.check(t, await(t, replies[0]))
		for i := 1; i < len(streams); i++ {
			c.playOn(streams[i], endStream)
			wantReply{Body: strings.Repeat(streams[i].path, 3)}.check(t, await(t, replies[i]))
		}
	})
}

func TestHTTP2GoAwayLetsEarlierStreamsFinish(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		replies, streams := startStreams(p, c, 3)
		c.playOn(streams[1], goAwayAfter(http2.ErrCodeNo), pingPong)
		wantReply{Body: "/2"}.check(t, await(t, replies[2]))
		p.wantArrivals("/2", 0, 1)
		p.wantNext(false)
		for i := range 2 {
			c.playOn(streams[i], answerHonestly)
			wantReply{Body: streams[i].path}.check(t, await(t, replies[i]))
		}
		c.play(awaitClose)
	})
}

func TestHTTP2IdleConnectionClosesAfterGoAway(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		c.play(announceGoAway, awaitClose)
		p.wantNext(false)
	})
}

// The peer itself blames a stream that is opened beyond its limit.
func TestHTTP2StreamLimit(t *testing.T) {
	for name, tc := range map[string]struct {
		change func(c *peerConn, running []*peerRequest)
		admits bool
	}{
		"a stream ends":           {func(c *peerConn, s []*peerRequest) { c.playOn(s[0], answerHonestly) }, true},
		"a stream is reset":       {func(c *peerConn, s []*peerRequest) { c.playOn(s[0], sendReset(http2.ErrCodeInternal)) }, true},
		"the limit rises":         {func(c *peerConn, _ []*peerRequest) { c.play(sendSettings(maxStreams(3))) }, true},
		"a head arrives":          {func(c *peerConn, s []*peerRequest) { c.playOn(s[0], sendOK()) }, false},
		"another setting changes": {func(c *peerConn, _ []*peerRequest) { c.play(sendSettings(streamWindow(100))) }, false},
		"the limit falls and a stream ends": {func(c *peerConn, s []*peerRequest) {
			c.playOn(s[0], sendSettings(maxStreams(1)), awaitSettingsAck, answerHonestly)
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := startPeer(t, h2Bubble, peerScript{greet(maxStreams(2)), serveOne, handOver})
				p.tr.MaxConnsPerHost = 1
				p.wantHonest("/warm")
				c := p.accept()
				_, running := startStreams(p, c, 2)
				p.startGet("/waiter")
				c.quiesce()
				p.wantArrivals("/waiter")
				tc.change(c, running)
				c.quiesce()
				if admitted := len(c.untaken) > 0; admitted != tc.admits {
					t.Errorf("the waiter was sent: %v, want %v", admitted, tc.admits)
				}
			})
		})
	}
}

// quiesce, in a bubble, reads all that the client is going to send for now.
func (c *peerConn) quiesce() {
	for before := -1; before != c.connFlow.received; {
		before = c.connFlow.received
		synctest.Wait()
		c.play(pingPong)
	}
}

func TestHTTP2CancelledStreamsFreeTheirSlots(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m, maxStreams(1))
		for range 50 {
			reply := p.open(p.request(http.MethodGet, "/", nil))
			c.play(takeRequest, sendOK(), sendData("unwanted"))
			await(t, reply).res.Body.Close()
			c.play(awaitReset(http2.ErrCodeCancel))
		}
		c.release()
		p.wantNext(true)
	})
}

func TestHTTP2FullDuplex(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p, c := drivenHTTP2(t, m)
		body, feed := io.Pipe()
		head := p.open(p.request(http.MethodPost, "/", body))
		c.play(takeHead, sendOK())
		reply := await(t, head)
		for i := range 3 {
			must(io.WriteString(feed, "?"))
			c.play(awaitUpload(i+1), sendData("!"))
			must(io.ReadFull(reply.res.Body, make([]byte, 1)))
		}
		feed.Close()
		c.play(takeBody, endStream)
		wantReply{}.check(t, reply.finish())
		if c.play(pingPong); !c.req.complete || c.req.reset != nil {
			t.Errorf("the upload was complete: %v; reset: %v", c.req.complete, c.req.reset)
		}
	})
}
