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

	. "github.com/sluice/sluice/internal/testkit"
)

// A frameCase is the frames that answer a request.
type frameCase struct {
	name, method string
	frames       PeerScript
	want         WantReply
}

// run checks the reply, and whether the connection then serves another request.
func (tc frameCase) run(t *testing.T, reused bool) {
	t.Run(tc.name, func(t *testing.T) {
		EachMedium(t, H2Media, func(t *testing.T, m Medium) {
			p := StartPeer(t, m, slices.Concat(PeerScript{TakeRequest}, tc.frames))
			tc.want.Check(t, p.Do(p.Request(tc.method, "/", nil)))
			p.WantArrivals("/", 0)
			p.WantNext(reused)
		})
	})
}

func TestHTTP2ResponsesThatWork(t *testing.T) {
	ok, body := WantReply{Body: "ok"}, SendData("ok")
	noLength := WantReply{Body: "ok", Header: http.Header{"Content-Length": nil}}
	inPieces := func(c *PeerConn) { c.WriteBlock(c.Encode(":status", "200", "x", "some value"), 1, false) }
	for _, tc := range []frameCase{
		{name: "head alone", frames: PeerScript{SendLast(":status", "200")}},
		{name: "no length", frames: PeerScript{SendOK(), body, EndStream}, want: ok},
		{name: "end on the last DATA", frames: PeerScript{SendOK("content-length", "2"), SendFrame(http2.FrameData, http2.FlagDataEndStream, ThisStream, "ok")}, want: ok},
		{name: "repeated equal length", frames: PeerScript{SendOK("content-length", "2", "content-length", "2"), body, EndStream}, want: ok},
		{name: "empty DATA", frames: PeerScript{SendOK(), SendRawData(""), body, SendRawData(""), EndStream}, want: ok},
		{name: "padded DATA", frames: PeerScript{SendOK("content-length", "2"), SendFrame(http2.FrameData, http2.FlagDataPadded, ThisStream, "\x03ok\x00\x00\x00"), EndStream}, want: ok},
		{name: "DATA of padding alone", frames: PeerScript{SendOK(), SendFrame(http2.FrameData, http2.FlagDataPadded, ThisStream, "\x01\x00"), body, EndStream}, want: ok},
		{name: "padded HEADERS with a priority", frames: PeerScript{
			SendFrame(http2.FrameHeaders, EndHeaders|http2.FlagHeadersPadded|http2.FlagHeadersPriority, ThisStream, "\x02\x00\x00\x00\x00\x10"+Status200+"\x00\x00"), body, EndStream,
		}, want: ok},
		{name: "CONTINUATION byte by byte", frames: PeerScript{inPieces, body, EndStream}, want: WantReply{Body: "ok", Header: http.Header{"X": {"some value"}}}},
		{name: "end of stream before CONTINUATION", frames: PeerScript{
			SendFrame(http2.FrameHeaders, http2.FlagHeadersEndStream, ThisStream, ""), SendFrame(http2.FrameContinuation, EndHeaders, ThisStream, Status200),
		}},
		{name: "repeated fields", frames: PeerScript{SendLast(":status", "200", "set-cookie", "a", "x", "", "set-cookie", "b")},
			want: WantReply{Header: http.Header{"Set-Cookie": {"a", "b"}, "X": {""}}}},
		{name: "announced trailer", frames: PeerScript{SendOK("trailer", "sum"), body, SendLast("sum", "7")}, want: WantReply{Body: "ok", Trailer: http.Header{"Sum": {"7"}}}},
		{name: "trailers after a length", frames: PeerScript{SendOK("content-length", "2"), body, SendLast("a", "1", "a", "2")}, want: WantReply{Body: "ok", Trailer: http.Header{"A": {"1", "2"}}}},
		{name: "trailers with no body", frames: PeerScript{SendOK(), SendLast("grpc-status", "0")}, want: WantReply{Trailer: http.Header{"Grpc-Status": {"0"}}}},
		{name: "trailers after a zero length", frames: PeerScript{SendOK("content-length", "0"), SendLast("a", "1")}, want: WantReply{Trailer: http.Header{"A": {"1"}}}},
		{name: "empty trailers", frames: PeerScript{SendOK(), body, SendLast()}, want: ok},
		{name: "1xx", frames: PeerScript{SendHead(":status", "100"), SendHead(":status", "103", "link", "</a>"), SendOK(), body, EndStream}, want: WantReply{Body: "ok", Header: http.Header{"Link": nil}}},
		{name: "length on HEAD", method: "HEAD", frames: PeerScript{SendLast(":status", "200", "content-length", "9")}},
		{name: "length on HEAD ended by DATA", method: "HEAD", frames: PeerScript{SendOK("content-length", "9"), EndStream}},
		{name: "length on 204", frames: PeerScript{SendLast(":status", "204", "content-length", "9")}, want: WantReply{Status: 204}},
		{name: "length on 304", frames: PeerScript{SendLast(":status", "304", "content-length", "9")}, want: WantReply{Status: 304}},
		{name: "length on 304 ended by DATA", frames: PeerScript{SendHead(":status", "304", "content-length", "9"), EndStream}, want: WantReply{Status: 304}},
		{name: "empty body labelled gzip", frames: PeerScript{SendLast(":status", "200", "content-encoding", "gzip")}},
		{name: "empty DATA labelled gzip", frames: PeerScript{SendOK("content-encoding", "gzip"), EndStream}},
		{name: "reset after the end", frames: PeerScript{Together(SendOK(), body, EndStream, SendReset(http2.ErrCodeInternal))}, want: ok},
		{name: "window update after the end", frames: PeerScript{SendOK(), body, EndStream, GrantStream(1)}, want: ok},
		{name: "unknown frames", frames: PeerScript{SendFrame(0xee, 0xff, 0, "x"), SendOK(), SendFrame(0xee, 0, ThisStream, "x"), body, EndStream}, want: ok},
		{name: "unknown flags", frames: PeerScript{SendOK(), SendFrame(http2.FrameData, 0x42, ThisStream, "ok"), EndStream}, want: ok},
		{name: "unknown setting", frames: PeerScript{SendSettings(http2.Setting{ID: 0x7777, Val: 1}), SendOK(), body, EndStream}, want: ok},
		{name: "PRIORITY on an idle stream", frames: PeerScript{SendFrame(http2.FramePriority, 0, 99, "\x00\x00\x00\x00\x10"), SendOK(), body, EndStream}, want: ok},
		{name: "reserved bit in a stream ID", frames: PeerScript{SendFrame(http2.FrameHeaders, EndHeaders, 1<<31|1, Status200), body, EndStream}, want: ok},
		{name: "differing lengths", frames: PeerScript{SendOK("content-length", "1", "content-length", "3"), body, EndStream}, want: noLength},
		{name: "length that is no number", frames: PeerScript{SendOK("content-length", "-2"), body, EndStream}, want: noLength},
		{name: "length announced as a trailer", frames: PeerScript{SendOK("trailer", "content-length"), body, EndStream}, want: ok},
		{name: "connection-specific fields", frames: PeerScript{
			SendLast(":status", "200", "connection", "close", "keep-alive", "5", "proxy-connection", "close", "transfer-encoding", "chunked", "upgrade", "h2"),
		}, want: WantReply{Header: http.Header{"Connection": nil, "Keep-Alive": nil, "Proxy-Connection": nil, "Transfer-Encoding": nil, "Upgrade": nil}}},
		{name: "a hundred thousand fields", frames: PeerScript{SendLast(append([]string{":status", "200"}, slices.Repeat([]string{"a", ""}, 100_000)...)...)}},
		{name: "DATA on 204", frames: PeerScript{SendHead(":status", "204"), body, EndStream}, want: WantReply{Status: 204}},
		{name: "push enabled by the server", frames: PeerScript{SendSettings(http2.Setting{ID: http2.SettingEnablePush, Val: 1}), SendOK(), body, EndStream}, want: ok},
		{name: "header list limit of zero", frames: PeerScript{SendSettings(http2.Setting{ID: http2.SettingMaxHeaderListSize}), SendOK(), body, EndStream}, want: ok},
		{name: "frames on streams that were never opened", frames: PeerScript{
			SendFrame(http2.FrameHeaders, EndHeaders, 99, Status200), SendFrame(http2.FrameHeaders, EndHeaders, 2, Status200),
			SendFrame(http2.FrameRSTStream, 0, 99, "\x00\x00\x00\x08"), SendFrame(http2.FrameWindowUpdate, 0, 99, "\x00\x00\x00\x01"),
			SendOK(), body, EndStream,
		}, want: ok},
		{name: "answer to no PING", frames: PeerScript{SendFrame(http2.FramePing, http2.FlagPingAck, 0, "12345678"), SendOK(), body, EndStream}, want: ok},
	} {
		tc.run(t, true)
	}
}

func TestHTTP2StreamErrorsSpareTheConnection(t *testing.T) {
	body := SendData("ok")
	short, malformed := WantReply{Error: CutShort}, WantReply{Error: "(?i)malformed|PROTOCOL_ERROR"}
	length := WantReply{Error: "Content-Length"}
	for _, tc := range []frameCase{
		{name: "shorter than its length", frames: PeerScript{SendOK("content-length", "3"), body, EndStream}, want: short},
		{name: "shorter and ended by trailers", frames: PeerScript{SendOK("content-length", "3"), body, SendLast("a", "1")}, want: short},
		{name: "length with no body", frames: PeerScript{SendLast(":status", "200", "content-length", "3")}, want: short},
		{name: "longer than its length", frames: PeerScript{SendOK("content-length", "1"), body, EndStream}, want: length},
		{name: "longer by a later frame", frames: PeerScript{SendOK("content-length", "2"), body, PingPong, body, EndStream}, want: length},
		{name: "longer than a zero length", frames: PeerScript{SendOK("content-length", "0"), body, EndStream}, want: length},
		{name: "reset in the body", frames: PeerScript{SendOK(), body, SendReset(http2.ErrCodeInternal)}, want: WantReply{Error: "INTERNAL_ERROR; received from peer$"}},
		{name: "NO_ERROR reset in the body", frames: PeerScript{SendOK(), body, SendReset(http2.ErrCodeNo)}, want: AnyFailure},
		{name: "NO_ERROR reset short of a length", frames: PeerScript{SendOK("content-length", "3"), body, SendReset(http2.ErrCodeNo)}, want: AnyFailure},
		{name: "DATA before the head", frames: PeerScript{body, EndStream}, want: malformed},
		{name: "DATA after a 1xx", frames: PeerScript{SendHead(":status", "103"), body, EndStream}, want: malformed},
		{name: "1xx that ends the stream", frames: PeerScript{SendLast(":status", "100")}, want: malformed},
		{name: "101", frames: PeerScript{SendHead(":status", "101")}, want: malformed},
		{name: "empty head", frames: PeerScript{SendLast()}, want: malformed},
		{name: "status that is no number", frames: PeerScript{SendLast(":status", "OK!")}, want: malformed},
		{name: "four-digit status", frames: PeerScript{SendLast(":status", "2000")}, want: malformed},
		{name: "two statuses", frames: PeerScript{SendLast(":status", "200", ":status", "404")}, want: malformed},
		{name: "status after a field", frames: PeerScript{SendLast("a", "b", ":status", "200")}, want: malformed},
		{name: "request's pseudo-header", frames: PeerScript{SendLast(":status", "200", ":path", "/")}, want: malformed},
		{name: "upper-case name", frames: PeerScript{SendLast(":status", "200", "Name", "b")}, want: malformed},
		{name: "empty name", frames: PeerScript{SendLast(":status", "200", "", "b")}, want: malformed},
		{name: "space in a name", frames: PeerScript{SendLast(":status", "200", "a b", "c")}, want: malformed},
		{name: "line break in a value", frames: PeerScript{SendLast(":status", "200", "a", "b\r\nc: d")}, want: malformed},
		{name: "NUL in a value", frames: PeerScript{SendLast(":status", "200", "a", "b\x00")}, want: malformed},
		{name: "stream window over 31 bits", frames: PeerScript{SendFrame(http2.FrameWindowUpdate, 0, ThisStream, "\x7f\xff\xff\xff")}, want: WantReply{Error: "FLOW_CONTROL_ERROR"}},
		{name: "empty stream window update", frames: PeerScript{SendFrame(http2.FrameWindowUpdate, 0, ThisStream, "\x00\x00\x00\x00")}, want: malformed},
		{name: "pseudo-header in trailers", frames: PeerScript{SendOK(), body, SendLast(":status", "200")}, want: malformed},
		{name: "trailers that do not end the stream", frames: PeerScript{SendOK(), body, SendHead("a", "1"), EndStream}, want: malformed},
	} {
		tc.run(t, true)
	}
}

func TestHTTP2ConnectionErrors(t *testing.T) {
	const protocol, size, flow, compression = http2.ErrCodeProtocol, http2.ErrCodeFrameSize, http2.ErrCodeFlowControl, http2.ErrCodeCompression
	unfinished := SendFrame(http2.FrameHeaders, 0, ThisStream, Status200)
	block := func(b string) PeerScript { return PeerScript{SendFrame(http2.FrameHeaders, EndHeaders, ThisStream, b)} }
	for name, tc := range map[string]struct {
		frames PeerScript
		code   http2.ErrCode
	}{
		"DATA on stream 0":                {PeerScript{SendFrame(http2.FrameData, 0, 0, "x")}, protocol},
		"DATA on an idle stream":          {PeerScript{SendFrame(http2.FrameData, 0, 99, "x")}, protocol},
		"PUSH_PROMISE":                    {PeerScript{SendFrame(http2.FramePushPromise, EndHeaders, ThisStream, "\x00\x00\x00\x02\x82")}, protocol},
		"CONTINUATION of nothing":         {PeerScript{SendFrame(http2.FrameContinuation, EndHeaders, ThisStream, Status200)}, protocol},
		"CONTINUATION on another stream":  {PeerScript{unfinished, SendFrame(http2.FrameContinuation, EndHeaders, 3, "")}, protocol},
		"PING inside a header block":      {PeerScript{unfinished, SendFrame(http2.FramePing, 0, 0, "12345678")}, protocol},
		"unknown frame inside a block":    {PeerScript{unfinished, SendFrame(0xee, 0, ThisStream, "")}, protocol},
		"more padding than DATA":          {PeerScript{SendOK(), SendFrame(http2.FrameData, http2.FlagDataPadded, ThisStream, "\x09x")}, protocol},
		"more padding than HEADERS":       {PeerScript{SendFrame(http2.FrameHeaders, EndHeaders|http2.FlagHeadersPadded, ThisStream, "\x09"+Status200)}, protocol},
		"PING on a stream":                {PeerScript{SendFrame(http2.FramePing, 0, ThisStream, "12345678")}, protocol},
		"short PING":                      {PeerScript{SendFrame(http2.FramePing, 0, 0, "1234")}, size},
		"short RST_STREAM":                {PeerScript{SendFrame(http2.FrameRSTStream, 0, ThisStream, "\x00")}, size},
		"short SETTINGS":                  {PeerScript{SendFrame(http2.FrameSettings, 0, 0, "\x00")}, size},
		"frame size below the least":      {PeerScript{SendSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 0})}, protocol},
		"frame size above the most":       {PeerScript{SendSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 1 << 24})}, protocol},
		"initial window over 31 bits":     {PeerScript{SendSettings(StreamWindow(1 << 31))}, flow},
		"setting that overflows a window": {PeerScript{GrantStream(1 << 30), SendSettings(StreamWindow(1<<31 - 1))}, flow},
		"connection window over 31 bits":  {PeerScript{SendFrame(http2.FrameWindowUpdate, 0, 0, "\x7f\xff\xff\xff")}, flow},
		"empty connection window update":  {PeerScript{SendFrame(http2.FrameWindowUpdate, 0, 0, "\x00\x00\x00\x00")}, protocol},
		"index 0":                         {block("\x80"), compression},
		"index beyond the table":          {block("\xbe"), compression},
		"block that ends inside a field":  {block(Status200 + "\x00\x05ab"), compression},
		"bad Huffman padding":             {block(Status200 + "\x00\x01a\x81\x00"), compression},
		"table larger than allowed":       {block("\x3f\xff\xff\xff\x7f" + Status200), compression},
		"integer that never ends":         {block(strings.Repeat("\xff", 20)), compression},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, H2Media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, Driven)
				reply := p.StartGet("/")
				c := p.Accept()
				c.Play(TakeRequest, PingPong, Together(tc.frames...))
				AnyFailure.Check(t, Await(t, reply))
				c.UntilClosedOr(func() bool { return c.GoAway != nil })
				if c.GoAway == nil || *c.GoAway != tc.code {
					t.Errorf("got GOAWAY with %v, want %v", c.GoAway, tc.code)
				}
				c.Play(AwaitClose)
				p.WantArrivals("/", 0)
				p.WantNext(false)
			})
		})
	}
}

func TestHTTP2BodyCutByTheConnection(t *testing.T) {
	for _, tc := range []frameCase{
		{name: "closed", frames: PeerScript{SendOK(), SendData("ok"), HangUp}, want: WantReply{Error: CutShort}},
		{name: "closed at its full length", frames: PeerScript{SendOK("content-length", "2"), SendData("ok"), CutOff}, want: WantReply{Error: CutShort}},
		{name: "closed inside a frame", frames: PeerScript{SendOK(), Say("\x00\x00\x09\x00\x01\x00\x00\x00\x01ok"), CutOff}, want: WantReply{Error: CutShort}},
		{name: "closed after a frame's header", frames: PeerScript{SendOK(), Say("\x00\x00\x09\x00\x01\x00\x00\x00\x01"), CutOff}, want: WantReply{Error: CutShort}},
		{name: "closed after GOAWAY", frames: PeerScript{SendOK(), GoAwayAfter(http2.ErrCodeInternal), HangUp}, want: WantReply{Error: "GOAWAY and closed.*INTERNAL_ERROR"}},
		{name: "closed after its end", frames: PeerScript{SendOK(), SendData("ok"), GoAwayAfter(http2.ErrCodeNo), EndStream, HangUp}, want: WantReply{Body: "ok"}},
	} {
		// Once the client has nothing left to write, no write error can come first.
		tc.frames = slices.Insert(tc.frames, 0, PingPong)
		tc.run(t, false)
	}
}

func TestHTTP2BodyWhereNoneIsAllowedIsNotDelivered(t *testing.T) {
	for _, tc := range []struct{ method, status string }{{"HEAD", "200"}, {"GET", "204"}, {"GET", "304"}} {
		t.Run(tc.method+" "+tc.status, func(t *testing.T) {
			EachMedium(t, H2Media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, PeerScript{TakeRequest, SendHead(":status", tc.status), SendData("poison"), EndStream})
				if got := p.Do(p.Request(tc.method, "/", nil)); got.Body != "" {
					t.Errorf("got body %q and error %v", got.Body, got.Err)
				}
				p.WantNext(true)
			})
		})
	}
}

func TestServerThatDoesNotSpeakHTTP2(t *testing.T) {
	for name, script := range map[string]PeerScript{
		"HTTP/1":                  {Say("HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n"), AwaitClose},
		"a frame before SETTINGS": {TakePreface, SendFrame(http2.FramePing, 0, 0, "12345678"), AwaitClose},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, H2Media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m).OnOtherConns(script...)
				AnyFailure.Check(t, Await(t, p.StartGet("/")))
			})
		})
	}
}

func TestHTTP2PingIsEchoed(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		_, c := DrivenHTTP2(t, m)
		c.Play(SendFrame(http2.FramePing, http2.FlagPingAck, 0, "ignoreme"), SendFrame(http2.FramePing, 0, 0, "12345678"))
		c.Until(func() bool { return len(c.PingAcks) > 0 })
		if got := string(c.PingAcks[0][:]); got != "12345678" {
			t.Errorf("the answer holds %q", got)
		}
		if push, set := c.OfClient[http2.SettingEnablePush]; !set || push != 0 {
			t.Error("the client leaves push enabled")
		}
	})
}

func TestHTTP2RequestFields(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		long := strings.Repeat("~", 3*InitialFrameSize) // takes CONTINUATION frames
		req := p.Request(http.MethodPost, "/a?b", Streamed(strings.NewReader("payload")))
		req.Host = "example.test"
		req.Header = http.Header{
			"Connection": {"keep-alive"}, "Keep-Alive": {"300"}, "Proxy-Connection": {"keep-alive"},
			"User-Agent": {""}, "Accept-Encoding": {"identity"}, "X-Long": {long},
		}
		req.Trailer = http.Header{"Sum": {long}}
		reply := p.Start(req)
		c.Play(TakeRequest, AnswerHonestly)
		WantReply{Body: "/a?bpayload"}.Check(t, Await(t, reply))
		want := []map[string]string{{
			":method": "POST", ":scheme": m.Scheme(), ":authority": "example.test", ":path": "/a?b",
			"accept-encoding": "identity", "x-long": long, "trailer": "Sum",
		}, {"sum": long}}
		if diff := cmp.Diff(want, []map[string]string{fieldMap(c.Request.Fields), fieldMap(c.Request.Trailer)}); diff != "" {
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
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		for _, sizes := range [][]uint32{{4096}, {0}, {100}, {4096}, {0, 4096}, {1 << 20}} {
			for _, size := range sizes {
				c.Play(SendSettings(http2.Setting{ID: http2.SettingHeaderTableSize, Val: size}), AwaitSettingsAck)
			}
			for range 2 {
				req := p.Request(http.MethodGet, "/", nil)
				req.Header.Set("X-Repeated", "the same value each time")
				reply := p.Start(req)
				c.Play(ServeOne)
				WantReply{Body: "/"}.Check(t, Await(t, reply))
				if got := fieldMap(c.Request.Fields)["x-repeated"]; got != req.Header.Get("X-Repeated") {
					t.Errorf("after table sizes %v the server read %q", sizes, got)
				}
			}
		}
	})
}

func TestHTTP2HeadOverTheServersLimitIsNotSent(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m, http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: 1000})
		c.Release()
		req := p.Request(http.MethodGet, "/large", nil)
		req.Header = http.Header{"A": {"indexed"}, "B": {strings.Repeat("x", 1000)}}
		WantReply{Error: "header list"}.Check(t, p.Do(req))
		// The encoder's table must hold nothing that the server never saw.
		req = p.Request(http.MethodGet, "/small", nil)
		req.Header = http.Header{"A": {"indexed"}}
		WantReply{Body: "/small"}.Check(t, p.Do(req))
		p.WantArrivals("/large")
		p.WantArrivals("/small", 0)
	})
}

// A head that nobody wants still changes the table that later heads refer to.
func TestHTTP2UnwantedHeadsKeepTheTableInStep(t *testing.T) {
	for name, tc := range map[string]struct {
		cancel bool
		head   PeerStep
	}{
		"cancelled stream": {true, SendOK("x", "from the table")},
		"malformed head":   {false, SendOK("Upper", "case", "x", "from the table")},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, H2Media, func(t *testing.T, m Medium) {
				p, c := DrivenHTTP2(t, m)
				req, cancel := p.Cancellable(http.MethodGet, "/", nil)
				first := p.Start(req)
				c.Play(TakeRequest)
				if tc.cancel {
					cancel()
					c.Play(AwaitReset(http2.ErrCodeCancel))
				}
				c.Play(tc.head, SendRawData("poison"), SendLast("y", "trailer"))
				AnyFailure.Check(t, Await(t, first))
				second := p.StartGet("/")
				c.Play(TakeRequest, SendLast(":status", "200", "x", "from the table", "y", "trailer"))
				WantReply{Header: http.Header{"X": {"from the table"}, "Y": {"trailer"}}}.Check(t, Await(t, second))
			})
		})
	}
}

// Heads that are equal on the wire differ once the table has moved on.
func TestHTTP2EqualBlocksAreDecodedAfresh(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		for _, value := range []string{"one", "two", "three"} {
			for range 3 {
				reply := p.StartGet("/")
				c.Play(TakeRequest, SendLast(":status", "200", "x", value))
				got := Await(t, reply)
				WantReply{Header: http.Header{"X": {value}}}.Check(t, got)
				got.Response.Header["X"][0] = "changed by the caller"
			}
		}
	})
}

// startStreams starts n GETs, of /0 and upwards, and reads their heads.
func startStreams(p *Peer, c *PeerConn, n int) (replies []<-chan PeerReply, streams []*PeerRequest) {
	p.T.Helper()
	for i := range n {
		replies = append(replies, p.StartGet(fmt.Sprint("/", i)))
		streams = append(streams, c.Take())
	}
	return replies, streams
}

func TestHTTP2InterleavedStreams(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		replies, streams := startStreams(p, c, 5)
		for _, s := range slices.Backward(streams) {
			c.PlayOn(s, SendOK())
		}
		for range 3 {
			for _, s := range streams {
				c.PlayOn(s, SendData(s.Path))
			}
		}
		c.PlayOn(streams[0], SendReset(http2.ErrCodeInternal))
		WantReply{Error: "INTERNAL_ERROR"}.Check(t, Await(t, replies[0]))
		for i := 1; i < len(streams); i++ {
			c.PlayOn(streams[i], EndStream)
			WantReply{Body: strings.Repeat(streams[i].Path, 3)}.Check(t, Await(t, replies[i]))
		}
	})
}

func TestHTTP2GoAwayLetsEarlierStreamsFinish(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		replies, streams := startStreams(p, c, 3)
		c.PlayOn(streams[1], GoAwayAfter(http2.ErrCodeNo), PingPong)
		WantReply{Body: "/2"}.Check(t, Await(t, replies[2]))
		p.WantArrivals("/2", 0, 1)
		p.WantNext(false)
		for i := range 2 {
			c.PlayOn(streams[i], AnswerHonestly)
			WantReply{Body: streams[i].Path}.Check(t, Await(t, replies[i]))
		}
		c.Play(AwaitClose)
	})
}

func TestHTTP2IdleConnectionClosesAfterGoAway(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		c.Play(AnnounceGoAway, AwaitClose)
		p.WantNext(false)
	})
}

// The peer itself blames a stream that is opened beyond its limit.
func TestHTTP2StreamLimit(t *testing.T) {
	for name, tc := range map[string]struct {
		change func(c *PeerConn, running []*PeerRequest)
		admits bool
	}{
		"a stream ends":           {func(c *PeerConn, s []*PeerRequest) { c.PlayOn(s[0], AnswerHonestly) }, true},
		"a stream is reset":       {func(c *PeerConn, s []*PeerRequest) { c.PlayOn(s[0], SendReset(http2.ErrCodeInternal)) }, true},
		"the limit rises":         {func(c *PeerConn, _ []*PeerRequest) { c.Play(SendSettings(MaxStreams(3))) }, true},
		"a head arrives":          {func(c *PeerConn, s []*PeerRequest) { c.PlayOn(s[0], SendOK()) }, false},
		"another setting changes": {func(c *PeerConn, _ []*PeerRequest) { c.Play(SendSettings(StreamWindow(100))) }, false},
		"the limit falls and a stream ends": {func(c *PeerConn, s []*PeerRequest) {
			c.PlayOn(s[0], SendSettings(MaxStreams(1)), AwaitSettingsAck, AnswerHonestly)
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H2Bubble, PeerScript{Greet(MaxStreams(2)), ServeOne, HandOver})
				p.Transport.MaxConnsPerHost = 1
				p.WantHonest("/warm")
				c := p.Accept()
				_, running := startStreams(p, c, 2)
				p.StartGet("/waiter")
				c.Quiesce()
				p.WantArrivals("/waiter")
				tc.change(c, running)
				c.Quiesce()
				if admitted := len(c.Untaken) > 0; admitted != tc.admits {
					t.Errorf("the waiter was sent: %v, want %v", admitted, tc.admits)
				}
			})
		})
	}
}

func TestHTTP2CancelledStreamsFreeTheirSlots(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m, MaxStreams(1))
		for range 50 {
			reply := p.Open(p.Request(http.MethodGet, "/", nil))
			c.Play(TakeRequest, SendOK(), SendData("unwanted"))
			Await(t, reply).Response.Body.Close()
			c.Play(AwaitReset(http2.ErrCodeCancel))
		}
		c.Release()
		p.WantNext(true)
	})
}

func TestHTTP2FullDuplex(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p, c := DrivenHTTP2(t, m)
		body, feed := io.Pipe()
		head := p.Open(p.Request(http.MethodPost, "/", body))
		c.Play(TakeHead, SendOK())
		reply := Await(t, head)
		for i := range 3 {
			Must(io.WriteString(feed, "?"))
			c.Play(AwaitUpload(i+1), SendData("!"))
			Must(io.ReadFull(reply.Response.Body, make([]byte, 1)))
		}
		feed.Close()
		c.Play(TakeBody, EndStream)
		WantReply{}.Check(t, reply.Finish())
		if c.Play(PingPong); !c.Request.Complete || c.Request.Reset != nil {
			t.Errorf("the upload was complete: %v; reset: %v", c.Request.Complete, c.Request.Reset)
		}
	})
}
