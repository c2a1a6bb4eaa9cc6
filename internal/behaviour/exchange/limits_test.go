package exchange_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/net/http2"

	. "github.com/sluice/sluice/internal/testkit"
)

// allocatedBy returns the bytes that the process allocates while f runs, which
// no peak of the heap can exceed.
func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// rawFrame returns a frame as it is on the wire.
func rawFrame(kind http2.FrameType, flags http2.Flags, stream uint32, payload string) string {
	var wire strings.Builder
	http2.NewFramer(&wire, nil).WriteRawFrame(kind, flags, stream, []byte(payload))
	return wire.String()
}

// rawBlock returns the frames of a header block on stream 1.
func rawBlock(block string, flags http2.Flags) string {
	var wire strings.Builder
	kind := http2.FrameHeaders
	for ; len(block) > InitialFrameSize; block, kind, flags = block[InitialFrameSize:], http2.FrameContinuation, 0 {
		wire.WriteString(rawFrame(kind, flags, 1, block[:InitialFrameSize]))
	}
	return wire.String() + rawFrame(kind, flags|EndHeaders, 1, block)
}

// rawField returns a field that HPACK neither compresses nor indexes.
func rawField(name, value string) string {
	field := []byte{0}
	for _, s := range []string{name, value} {
		if n := len(s); n < 127 {
			field = append(field, byte(n))
		} else {
			field = append(field, 127)
			for n -= 127; n >= 128; n >>= 7 {
				field = append(field, byte(n)|128)
			}
			field = append(field, byte(n))
		}
		field = append(field, s...)
	}
	return string(field)
}

var (
	rawHead      = rawBlock(Status200, 0)
	rawOpenBlock = rawFrame(http2.FrameHeaders, 0, 1, Status200)
	rawHint      = rawBlock(rawField(":status", "103"), 0)
	rawEnd       = rawFrame(http2.FrameData, http2.FlagDataEndStream, 1, "")
	rawPing      = rawFrame(http2.FramePing, 0, 0, "12345678")
	rawSettings  = rawFrame(http2.FrameSettings, 0, 0, "")
)

const (
	wireStatus = "HTTP/1.1 200 OK\r\n"
	wireHint   = "HTTP/1.1 103 Early Hints\r\n\r\n"
	wireEnd    = "Content-Length: 0\r\n\r\n"

	errHeadBytes     = "exceeded.*MaxResponseHeaderBytes"
	errUnreadReplies = "without reading the replies"
)

// floodLimit is where a flood gives up. Every limit must trip long before.
const floodLimit = 64 << 20

// flood sends start and then unit over and over, until the client closes. It
// reads nothing, and allocates nothing once it is made.
func flood(start, unit string) PeerStep {
	batch := bytes.Repeat([]byte(unit), max(1, 32<<10/len(unit)))
	return func(c *PeerConn) {
		Say(start)(c)
		for sent := 0; sent < floodLimit; sent += len(batch) {
			_, err := c.Conn.Write(batch)
			c.Check(err)
		}
		CloseSocket(c)
	}
}

func TestFloodsEndInAnErrorUnderAMemoryCap(t *testing.T) {
	const small, large = 8 << 20, 96 << 20 // caps for floods that may not, and may, fill a 10 MiB head
	kilobyte := strings.Repeat("x", 1024)
	more := func(block string) string { return rawFrame(http2.FrameContinuation, 0, 1, block) }
	h1Floods, h2Floods := []Medium{{Mode: H1, Carrier: BareSocket}, {Mode: HTTPS1, Carrier: WrappedSocket}}, []Medium{{Mode: H2C, Carrier: BareSocket}, {Mode: H2, Carrier: WrappedSocket}}
	for name, tc := range map[string]struct {
		media       []Medium
		start, unit string
		err         string
		memoryCap   uint64
	}{
		"blank lines":           {h1Floods, "", "\r\n", errHeadBytes, small},
		"status line":           {h1Floods, "HTTP/1.1 200 ", "x", errHeadBytes, large},
		"one value":             {h1Floods, wireStatus + "X: ", "x", errHeadBytes, large},
		"large fields":          {h1Floods, wireStatus, "X: " + kilobyte + "\r\n", errHeadBytes, large},
		"tiny fields":           {h1Floods, wireStatus, "a:\n", errHeadBytes, large},
		"folds":                 {h1Floods, wireStatus + "X: a\r\n", " a\r\n", errHeadBytes, large},
		"1xx":                   {h1Floods, "", wireHint, "too many 1xx", small},
		"large 1xx":             {h1Floods, "", "HTTP/1.1 103 Early Hints\r\nX: " + strings.Repeat(kilobyte, 64) + "\r\n\r\n", errHeadBytes, large},
		"chunk size":            {h1Floods, WireChunked, "0", "chunk size line too long", small},
		"one chunk extension":   {h1Floods, WireChunked + "1;", "x", "chunk size line too long", small},
		"many chunk extensions": {h1Floods, WireChunked, "1;" + kilobyte + "\r\nx\r\n", "chunk extensions too large", small},
		"one trailer":           {h1Floods, WireChunked + "0\r\nX: ", "x", errHeadBytes, large},
		"tiny trailers":         {h1Floods, WireChunked + "0\r\n", "a:\n", errHeadBytes, large},

		"CONTINUATION":             {h2Floods, rawOpenBlock, more(rawField("x", kilobyte)), errHeadBytes, large},
		"CONTINUATION in trailers": {h2Floods, rawHead + rawFrame(http2.FrameHeaders, http2.FlagHeadersEndStream, 1, ""), more(rawField("x", kilobyte)), errHeadBytes, large},
		"one endless literal":      {h2Floods, rawOpenBlock + more("\x00\x01x\x7f\xff\xff\xff\x7f"), more(kilobyte), errHeadBytes, large},
		"indexed fields":           {h2Floods, rawOpenBlock, more(strings.Repeat("\x90", 1024)), errHeadBytes, large},
		"HPACK bomb":               {h2Floods, rawBlock(Status200+"\x40"+rawField("x", strings.Repeat("x", 4000))[1:]+strings.Repeat("\xbe", 60_000), 0), rawPing, errHeadBytes, large},
		"1xx heads":                {h2Floods, "", rawHint, "too many 1xx", small},
		"PING":                     {h2Floods, "", rawPing, errUnreadReplies, large},
		"SETTINGS":                 {h2Floods, "", rawSettings, errUnreadReplies, large},
		"one huge frame":           {h2Floods, rawHead + "\xff\xff\xff\x00\x00\x00\x00\x00\x01", "x", "frame too large", small},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, tc.media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, PeerScript{TakeRequest, flood(tc.start, tc.unit)})
				var got PeerReply
				used := allocatedBy(func() { got = p.Do(p.Request(http.MethodGet, "/", nil)) })
				WantReply{Error: tc.err}.Check(t, got)
				if used > tc.memoryCap {
					t.Errorf("%d MiB allocated, want at most %d", used>>20, tc.memoryCap>>20)
				}
				p.WantArrivals("/", 0)
			})
		})
	}
}

// A server that keeps a request moving may ping as it likes, if it reads the answers.
func TestUnreadPingAnswersAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unit := strings.Repeat(rawPing, 1000) + rawFrame(http2.FrameData, 0, 1, "x")
		p := StartPeer(t, H2Bubble, PeerScript{TakeRequest, flood(rawHead, unit)})
		WantReply{Error: errUnreadReplies}.Check(t, Await(t, p.StartGet("/")))
	})
}

// A sizedResponse is a kind of response that is valid at any size, up to a limit.
type sizedResponse struct {
	name   string
	medium Medium
	wire   func(n int) string
	usual  int    // a size that is large for real servers; 0 if its cost is not measured
	limit  int    // the largest that works; 0 if that is not tested
	err    string // for one more
}

// numbered joins unit(0) to unit(n-1).
func numbered(n int, unit func(i int) string) string {
	var b strings.Builder
	for i := range n {
		b.WriteString(unit(i))
	}
	return b.String()
}

func sizedResponses() []sizedResponse {
	const maxHead = 10 << 20
	x := func(n int) string { return strings.Repeat("x", n) }
	line := func(i int) string { return fmt.Sprintf("X-%d: v\r\n", i) }
	field := func(i int) string { return rawField(fmt.Sprint("x-", i), "v") }
	last := http2.FlagHeadersEndStream
	return []sizedResponse{
		{"head bytes", H1Bubble, func(n int) string {
			return wireStatus + "X:" + x(n-len(wireStatus+"X:\r\n"+wireEnd)) + "\r\n" + wireEnd
		}, 400_000, maxHead, errHeadBytes},
		{"fields", H1Bubble, func(n int) string { return wireStatus + numbered(n-1, line) + wireEnd }, 5000, 0, ""},
		{"values of one name", H1Bubble, func(n int) string { return wireStatus + strings.Repeat("X: v\r\n", n) + wireEnd }, 5000, 0, ""},
		{"folds", H1Bubble, func(n int) string { return wireStatus + "X: v\r\n" + strings.Repeat(" more\r\n", n) + wireEnd }, 5000, 0, ""},
		{"equal lengths", H1Bubble, func(n int) string { return wireStatus + "Content-Length: 0" + strings.Repeat(",0", n) + "\r\n\r\n" }, 5000, 0, ""},
		{"1xx", H1Bubble, func(n int) string { return strings.Repeat(wireHint, n) + wireStatus + wireEnd }, 100, 1000, "too many 1xx"},
		{"chunks", H1Bubble, func(n int) string { return WireChunked + strings.Repeat("1\r\nx\r\n", n) + "0\r\n\r\n" }, 20_000, 0, ""},
		{"signed chunks", H1Bubble, func(n int) string {
			return WireChunked + strings.Repeat("1;chunk-signature="+x(64)+"\r\nx\r\n", n) + "0\r\n\r\n"
		}, 2000, 0, ""},
		{"chunk size line", H1Bubble, func(n int) string { return WireChunked + "1;" + x(n-len("1;")) + "\r\nx\r\n0\r\n\r\n" }, 0, 4 << 10, "chunk size line too long"},
		{"KiB of chunk extensions", H1Bubble, func(n int) string {
			return WireChunked + strings.Repeat("1;"+x(1024+128+2-len("1;\r"))+"\r\nx\r\n", n) + "0\r\n\r\n"
		}, 0, 64, "chunk extensions too large"},
		{"trailer bytes", H1Bubble, func(n int) string { return WireChunked + "0\r\nX:" + x(n-len("X:\r\n\r\n")) + "\r\n\r\n" }, 400_000, maxHead, errHeadBytes},
		{"trailer fields", H1Bubble, func(n int) string { return WireChunked + "0\r\n" + numbered(n, line) + "\r\n" }, 5000, 0, ""},

		// HTTP/2 counts 32 bytes for each field besides its name and value.
		{"head bytes", H2Bubble, func(n int) string { return rawBlock(Status200+rawField("x", x(n-len(":status200x")-2*32)), last) }, 400_000, maxHead, errHeadBytes},
		{"fields", H2Bubble, func(n int) string { return rawBlock(Status200+numbered(n, field), last) }, 5000, 0, ""},
		{"values of one name", H2Bubble, func(n int) string { return rawBlock(Status200+strings.Repeat(rawField("x", "v"), n), last) }, 5000, 0, ""},
		{"trailer fields", H2Bubble, func(n int) string { return rawHead + rawBlock(numbered(n, field), last) }, 5000, 0, ""},
		{"1xx", H2Bubble, func(n int) string { return strings.Repeat(rawHint, n) + rawHead + rawEnd }, 100, 1000, "too many 1xx"},
		{"one-byte CONTINUATION", H2Bubble, func(n int) string {
			block := rawField("x", x(n))
			piece := func(i int) string { return rawFrame(http2.FrameContinuation, 0, 1, block[i:i+1]) }
			return rawOpenBlock + numbered(len(block), piece) + rawFrame(http2.FrameContinuation, EndHeaders, 1, "") + rawEnd
		}, 900, 0, ""},
		{"empty CONTINUATION", H2Bubble, func(n int) string {
			return rawOpenBlock + strings.Repeat(rawFrame(http2.FrameContinuation, 0, 1, ""), n) + rawFrame(http2.FrameContinuation, EndHeaders, 1, rawField("x", "v")) + rawEnd
		}, 900, 0, ""},
		{"one-byte DATA", H2Bubble, func(n int) string { return rawHead + strings.Repeat(rawFrame(http2.FrameData, 0, 1, "x"), n) + rawEnd }, 10_000, 0, ""},
		{"PING", H2Bubble, func(n int) string { return rawHead + strings.Repeat(rawPing, n) + rawEnd }, 900, 0, ""},
		{"SETTINGS", H2Bubble, func(n int) string { return rawHead + strings.Repeat(rawSettings, n) + rawEnd }, 900, 0, ""},
		{"frame size", H2Bubble, func(n int) string { return rawHead + rawFrame(0xee, 0, 0, x(n)) + rawEnd }, 0, 256 << 10, "frame too large"},
	}
}

// fetchWire returns the reply to a GET that is answered with wire, and the
// bytes allocated on the way.
func fetchWire(t *testing.T, m Medium, wire string) (got PeerReply, allocated uint64) {
	raw := []byte(wire)
	write := func(c *PeerConn) { c.Conn.Write(raw) }
	script := PeerScript{TakeRequest, write, AwaitClose}
	if m.IsHTTP2() {
		script = slices.Insert(script, 1, PingPong)
	}
	p := StartPeer(t, m, script)
	allocated = allocatedBy(func() {
		got = p.RoundTrip(p.Request(http.MethodGet, "/", nil))
		// All that can arrive does so first. Otherwise the cost would depend on the
		// scheduler, since the race detector drops recycled buffers at random.
		synctest.Wait()
		got = got.Finish()
	})
	return got, allocated
}

func TestLimitsAreExact(t *testing.T) {
	for _, r := range sizedResponses() {
		if r.limit == 0 {
			continue
		}
		t.Run(r.name, func(t *testing.T) {
			EachMedium(t, []Medium{r.medium}, func(t *testing.T, m Medium) {
				if got, _ := fetchWire(t, m, r.wire(r.limit)); got.Err != nil {
					t.Errorf("at the limit of %d: %v", r.limit, got.Err)
				}
				got, _ := fetchWire(t, m, r.wire(r.limit+1))
				WantReply{Error: r.err}.Check(t, got)
			})
		})
	}
}

// At ten times the size, quadratic copying would allocate a hundred times as
// much. Buffers that double can make linear cost look up to twice as large.
func TestCostIsLinearBelowTheLimits(t *testing.T) {
	for _, r := range sizedResponses() {
		if r.usual == 0 {
			continue
		}
		t.Run(r.name, func(t *testing.T) {
			EachMedium(t, []Medium{r.medium}, func(t *testing.T, m Medium) {
				var cost [2]uint64
				for i, n := range []int{r.usual, 10 * r.usual} {
					runtime.GC() // twice, which empties the buffer pools
					runtime.GC()
					var got PeerReply
					got, cost[i] = fetchWire(t, m, r.wire(n))
					if got.Err != nil {
						t.Fatalf("at size %d: %v", n, got.Err)
					}
				}
				if cost[1] > 25*cost[0] {
					t.Errorf("%d bytes allocated at size %d, and %d at ten times that", cost[0], r.usual, cost[1])
				}
			})
		})
	}
}

// BenchmarkLargeResponses shows that time is linear too: MB/s holds up at ten
// times the size.
func BenchmarkLargeResponses(b *testing.B) {
	for _, r := range sizedResponses() {
		if r.usual == 0 {
			continue
		}
		for _, n := range []int{r.usual, 10 * r.usual} {
			b.Run(fmt.Sprintf("%s/%s/%d", r.medium.Mode, r.name, n), func(b *testing.B) {
				wire := r.wire(n)
				p := StartPeer(b, r.medium).OnOtherConns(TakeRequest, Say(wire), AwaitClose)
				p.Transport.DisableKeepAlives = true
				b.SetBytes(int64(len(wire)))
				for b.Loop() {
					if got := p.Do(p.Request(http.MethodGet, "/", nil)); got.Err != nil {
						b.Fatal(got.Err)
					}
				}
			})
		}
	}
}

func TestHeadLimitCountsInterimHeadsThatNoHookTook(t *testing.T) {
	value := strings.Repeat("x", 600)
	for _, hooked := range []bool{false, true} {
		t.Run(fmt.Sprint("hooked=", hooked), func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				hint := Say("HTTP/1.1 103 Early Hints\r\nX: " + value + "\r\n\r\n")
				if m.IsHTTP2() {
					hint = SendHead(":status", "103", "x", value)
				}
				p := StartPeer(t, m, PeerScript{TakeRequest, hint, hint, hint, AnswerWith(200, "ok")})
				p.Transport.MaxResponseHeaderBytes = 1000
				req, want := p.Request(http.MethodGet, "/", nil), WantReply{Error: errHeadBytes}
				if hooked {
					take := func(int, textproto.MIMEHeader) error { return nil }
					req = req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{Got1xxResponse: take}))
					want = WantReply{Body: "ok"}
				}
				want.Check(t, p.Do(req))
			})
		})
	}
}

func TestSmallHeadLimitStillAllowsManyFields(t *testing.T) {
	for n, want := range map[int]WantReply{2500: {}, 3000: {Error: errHeadBytes}} {
		synctest.Test(t, func(t *testing.T) {
			p := StartPeer(t, H1Bubble, PeerScript{TakeRequest, Say(wireStatus + strings.Repeat("a:\n", n-1) + wireEnd)})
			p.Transport.MaxResponseHeaderBytes = 8 << 10
			want.Check(t, p.Do(p.Request(http.MethodGet, "/", nil)))
		})
	}
}

// A slow reader of many tiny frames must not cost a buffer for each.
func TestUnreadTinyFramesCostAboutTheirSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, Driven)
		head := p.Open(p.Request(http.MethodGet, "/", nil))
		c := p.Accept()
		c.Play(TakeRequest, SendOK())
		res := Await(t, head).Response
		defer res.Body.Close()
		wire := bytes.Repeat([]byte(rawFrame(http2.FrameData, 0, 1, "x")), 200_000)
		used := allocatedBy(func() {
			for piece := range slices.Chunk(wire, 16<<10) { // so that the pipe's own buffer does not grow
				Must(c.Conn.Write(piece))
				synctest.Wait()
			}
			c.Play(EndStream, PingPong)
		})
		if n, err := io.Copy(io.Discard, res.Body); n != 200_000 || err != nil || used > 1<<20 {
			t.Errorf("%d bytes took %d to hold; error %v", n, used, err)
		}
	})
}

func TestHTTP2ConnectionCarriesAtMostAThousandStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{Greet(MaxStreams(1 << 30)), ServeOne, IgnoreRequests})
		p.WantHonest("/warm")
		for range 1000 {
			p.StartGet("/held")
		}
		synctest.Wait()
		p.WantArrivals("/held", make([]int, 1000)...)
		p.WantNext(false)
	})
}
