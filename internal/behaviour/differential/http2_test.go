package differential_test

import (
	"fmt"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
	"golang.org/x/net/http2"
)

// answers is a script that plays steps after reading the first request.
func answers(steps ...PeerStep) PeerScript { return append(PeerScript{TakeRequest}, steps...) }

// helloWith answers the first request with a 200 that has further fields.
func helloWith(pairs ...string) PeerScript {
	return answers(SendOK(pairs...), SendData("hello"), EndStream)
}

// helloAs answers the first request with the given :status.
func helloAs(status string) PeerScript {
	return answers(SendHead(":status", status), SendData("hello"), EndStream)
}

// amid plays steps in the middle of the first response.
func amid(steps ...PeerStep) PeerScript {
	return answers(SendOK(), SendData("hel"), Repeat(1, steps...), SendData("lo"), EndStream)
}

func setting(id http2.SettingID, value uint32) PeerScript {
	return PeerScript{Greet(http2.Setting{ID: id, Val: value})}
}

func TestOddHTTP2Settings(t *testing.T) {
	// This peer reads no frame, or it would acknowledge the client's SETTINGS again.
	acknowledgesFirst := PeerScript{
		TakePreface, SendFrame(http2.FrameSettings, http2.FlagSettingsAck, 0, ""), SendSettings(), Pause(time.Millisecond),
		SendFrame(http2.FrameHeaders, EndHeaders|http2.FlagHeadersEndStream, 1, Status200), Pause(time.Millisecond), CloseSocket,
	}
	compareAll(t, []scene{
		{name: "ENABLE_PUSH=1", server: setting(http2.SettingEnablePush, 1)},
		{name: "unknown setting", server: setting(0xf0f0, math.MaxUint32)},
		{name: "no header table", server: setting(http2.SettingHeaderTableSize, 0), caller: inTurn(warm, get)},
		{name: "largest header table", server: setting(http2.SettingHeaderTableSize, math.MaxUint32), caller: inTurn(warm, get)},
		{name: "largest frames", server: setting(http2.SettingMaxFrameSize, 1<<24-1), caller: inTurn(warm, post(100_000))},
		{name: "largest stream limit", server: setting(http2.SettingMaxConcurrentStreams, math.MaxUint32)},
		{name: "header list of zero", server: setting(http2.SettingMaxHeaderListSize, 0), caller: inTurn(warm, get)},
		{name: "window of one byte", server: PeerScript{Greet(StreamWindow(1))}, caller: inTurn(warm, post(15_000))},
		{name: "largest window", server: PeerScript{Greet(StreamWindow(math.MaxInt32))}, caller: inTurn(warm, post(100_000))},
		{name: "window that opens after a minute", server: PeerScript{Greet(StreamWindow(0)), ServeOne, TakeHead, Pause(time.Minute), SendSettings(StreamWindow(1000)), TakeBody, AnswerHonestly}, caller: inTurn(warm, post(5000))},
		{name: "setting given twice", server: PeerScript{Greet(MaxStreams(1), MaxStreams(100))}},
		{name: "acknowledgement before SETTINGS", server: acknowledgesFirst},
		{name: "SETTINGS after 20 seconds", server: PeerScript{Pause(20 * time.Second)}, caller: post(10)},
		{name: "SETTINGS after 10 minutes", server: PeerScript{Pause(10 * time.Minute)}, others: PeerScript{Pause(10 * time.Minute)}, caller: burst("POST", 5)},
		{name: "no streams for a while", server: PeerScript{Greet(), TakeRequest, SendSettings(MaxStreams(0)), AnswerHonestly, Pause(time.Minute), SendSettings(MaxStreams(10))}, caller: inTurn(warm, wait(time.Second), get)},
		{name: "one stream at a time", server: PeerScript{Greet(MaxStreams(1))}, others: PeerScript{Greet(MaxStreams(1))}, caller: inTurn(warm, burst("GET", 10))},
	}, H2C)
}

func TestOddHTTP2Frames(t *testing.T) {
	const cancel, one, priority = "\x00\x00\x00\x08", "\x00\x00\x00\x01", "\x00\x00\x00\x00\x10"
	ping := SendFrame(http2.FramePing, 0, 0, "12345678")
	compareAll(t, []scene{
		{name: "unknown frames", server: amid(SendFrame(0xfa, 0xff, 0, "x"), SendFrame(0xfb, 0, ThisStream, ""), SendFrame(0xfc, 0, 98, "x"))},
		{name: "ALTSVC and ORIGIN", server: amid(SendFrame(0xa, 0, 0, "\x00\x00h3=\":443\""), SendFrame(0xc, 0, 0, ""))},
		{name: "PRIORITY", server: amid(SendFrame(http2.FramePriority, 0, ThisStream, priority), SendFrame(http2.FramePriority, 0, 99, priority))},
		{name: "RST_STREAM on an unopened stream", server: amid(SendFrame(http2.FrameRSTStream, 0, 99, cancel))},
		{name: "RST_STREAM on an even stream", server: amid(SendFrame(http2.FrameRSTStream, 0, 2, cancel))},
		{name: "WINDOW_UPDATE on an unopened stream", server: amid(SendFrame(http2.FrameWindowUpdate, 0, 99, one))},
		{name: "empty WINDOW_UPDATE on an unopened stream", server: amid(SendFrame(http2.FrameWindowUpdate, 0, 99, "\x00\x00\x00\x00"))},
		{name: "HEADERS on an unopened stream", server: amid(SendFrame(http2.FrameHeaders, EndHeaders, 2, Status200))},
		{name: "DATA on an even stream", server: PeerScript{ServeOne, Repeat(1, amid(SendFrame(http2.FrameData, 0, 2, "x"))...)}, caller: inTurn(warm, get)},
		{name: "answer to no ping", server: amid(SendFrame(http2.FramePing, http2.FlagPingAck, 0, "12345678"))},
		{name: "12,000 pings", server: amid(Repeat(12_000, PingPong))},
		{name: "a ping each second for four hours", server: amid(Repeat(4*3600, ping, Pause(time.Second)))},
		{name: "12,000 empty DATA frames", server: amid(Repeat(12_000, SendRawData("")))},
		{name: "12,000 window updates", server: amid(Repeat(12_000, GrantConn(1)))},
		{name: "12,000 unknown frames", server: amid(Repeat(12_000, SendFrame(0xfa, 0, 0, "")))},
		{name: "DATA of one byte", server: amid(Repeat(20_000, SendData("x")))},
		{name: "padding alone", server: amid(Repeat(100, func(c *PeerConn) { c.WriteData(nil, make([]byte, 255)) }))},
		{name: "1 MB with no regard for the window", server: amid(Repeat(64, SendRawData(Noise(16<<10)))), caller: readsLate},
		{name: "head in pieces of one byte", server: answers(func(c *PeerConn) { c.WriteBlock(c.Encode(":status", "200", "x", strings.Repeat("v", 500)), 1, true) })},
		{name: "200 empty CONTINUATION frames", server: answers(SendFrame(http2.FrameHeaders, http2.FlagHeadersEndStream, ThisStream, Status200), Repeat(200, SendFrame(http2.FrameContinuation, 0, ThisStream, "")), SendFrame(http2.FrameContinuation, EndHeaders, ThisStream, ""))},
		{name: "head with padding and priority", server: answers(SendFrame(http2.FrameHeaders, EndHeaders|http2.FlagHeadersPadded|http2.FlagHeadersPriority, ThisStream, "\x02"+priority+Status200+"\x00\x00"), EndStream)},
		{name: "table resized twice", server: answers(SendFrame(http2.FrameHeaders, EndHeaders, ThisStream, "\x20\x3f\xe1\x1f"+Status200), EndStream)},
		{name: "table resized after a field", server: answers(SendFrame(http2.FrameHeaders, EndHeaders, ThisStream, Status200+"\x3f\xe1\x1f"), EndStream)},
		{name: "DATA after the end", server: answers(AnswerHonestly, SendRawData("more"))},
		{name: "end given twice", server: answers(AnswerHonestly, EndStream)},
		{name: "trailers after the end", server: answers(AnswerHonestly, SendLast("sum", "1"))},
		{name: "garbage after the end", server: answers(AnswerHonestly, Say("HTTP/1.1 400 Bad Request\r\n\r\n"), HangUp), caller: readsLate},
		{name: "closed after the end", server: answers(AnswerHonestly, CloseSocket), caller: readsLate},
	}, H2C)
}

func TestOddHTTP2Heads(t *testing.T) {
	compareAll(t, []scene{
		{name: ":status of two digits", server: helloAs("20")},
		{name: ":status of four digits", server: helloAs("1000")},
		{name: ":status with a leading zero", server: helloAs("0200")},
		{name: ":status with a sign", server: helloAs("+200")},
		{name: ":status 999", server: helloAs("999")},
		{name: ":status 101 before the response", server: answers(SendHead(":status", "101"), AnswerHonestly)},
		{name: ":status 102 each second for an hour", server: answers(Repeat(3600, SendHead(":status", "102"), Pause(time.Second)), AnswerHonestly)},
		{name: "204 with DATA", server: helloAs("204")},
		{name: "304 with DATA", server: helloAs("304")},
		{name: "204 with a late end", server: answers(SendHead(":status", "204"), Pause(time.Second), EndStream)},
		{name: "HEAD with DATA", server: helloWith(), caller: head},
		{name: "HEAD with a late end", server: answers(SendOK("content-length", "5"), Pause(time.Second), EndStream), caller: head},
		{name: "HEAD with a length that is no number", server: answers(SendLast(":status", "200", "content-length", "x")), caller: head},
		{name: "content-length twice", server: helloWith("content-length", "5", "content-length", "5")},
		{name: "content-length as a list", server: helloWith("content-length", "5, 5")},
		{name: "content-length that is empty", server: helloWith("content-length", "")},
		{name: "content-length of -1", server: helloWith("content-length", "-1")},
		{name: "content-length that is no number", server: helloWith("content-length", "five")},
		{name: "content-length fields that differ", server: helloWith("content-length", "5", "content-length", "7")},
		{name: "connection fields", server: helloWith("connection", "keep-alive", "keep-alive", "timeout=5", "upgrade", "h2", "proxy-connection", "close")},
		{name: "connection: close", server: helloWith("connection", "close")},
		{name: "transfer-encoding", server: helloWith("transfer-encoding", "chunked")},
		{name: "spaces around a value", server: helloWith("x", " v\t")},
		{name: "framing fields announced as trailers", server: helloWith("trailer", "Content-Length, Trailer")},
		{name: "framing fields in the trailers", server: answers(SendOK(), SendData("hello"), SendLast("content-length", "x", "trailer", "y"))},
		{name: "empty trailers", server: answers(SendOK(), SendData("hello"), SendLast())},
		{name: "trailers with no body", server: answers(SendOK("trailer", "sum"), SendLast("sum", "1"))},
		{name: "100,000 fields in a block", server: helloWith(strings.Fields(strings.Repeat("x v ", 100_000))...)},
	}, H2C)
}

// readsLate lets the server send all that it will before the response is read.
func readsLate(s *stage) {
	finish := s.open(s.request(http.MethodGet, "/get", nil))
	time.Sleep(time.Minute)
	finish()
}

// refusesFor turns every request away until the bubble's clock has run for d.
func refusesFor(d time.Duration, refuse PeerStep) PeerScript {
	bubbleStart := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	return PeerScript{Forever(TakeRequest, func(c *PeerConn) {
		if time.Since(bubbleStart) < d {
			refuse(c)
		} else {
			AnswerHonestly(c)
		}
	})}
}

// turnsAway sends GOAWAY, before it has served a request, on each of the first n connections.
func turnsAway(n int) PeerScript {
	return PeerScript{func(c *PeerConn) {
		if c.Peer.ConnCount() <= n {
			c.Play(TakeRequest, GoAwayBefore(http2.ErrCodeNo), HangUp)
		}
	}}
}

func TestHTTP2ServersThatRefuseForAWhile(t *testing.T) {
	refuses := func(d time.Duration) PeerScript { return refusesFor(d, SendReset(http2.ErrCodeRefusedStream)) }
	everywhere := func(name string, script PeerScript) scene {
		return scene{name: name, server: script, others: script}
	}
	compareAll(t, []scene{
		everywhere("REFUSED_STREAM for 100 ms", refuses(100*time.Millisecond)),
		everywhere("REFUSED_STREAM for 2 seconds", refuses(2*time.Second)),
		everywhere("REFUSED_STREAM for 30 seconds", refuses(30*time.Second)),
		everywhere("GOAWAY on 3 new connections", turnsAway(3)),
		everywhere("GOAWAY on 12 new connections", turnsAway(12)),
		everywhere("GOAWAY on 100 new connections", turnsAway(100)),
	}, H2C)
}

// net/http survives only some codes at each point, so each point must have some such code.
func TestEveryHTTP2ErrorCode(t *testing.T) {
	type code = http2.ErrCode
	points := map[string]func(code) PeerScript{
		"RST_STREAM for the request":  func(c code) PeerScript { return answers(SendReset(c)) },
		"RST_STREAM after the end":    func(c code) PeerScript { return answers(AnswerHonestly, SendReset(c)) },
		"RST_STREAM in the upload":    func(c code) PeerScript { return PeerScript{TakeHead, AnswerWith(200, "early"), SendReset(c)} },
		"GOAWAY without the request":  func(c code) PeerScript { return answers(GoAwayBefore(c)) },
		"GOAWAY before the head":      func(c code) PeerScript { return answers(GoAwayAfter(c), Pause(time.Minute), AnswerHonestly) },
		"GOAWAY in the upload":        func(c code) PeerScript { return PeerScript{TakeHead, GoAwayAfter(c), TakeBody, AnswerHonestly} },
		"GOAWAY in the body":          func(c code) PeerScript { return amid(AnnounceGoAway, GoAwayAfter(c)) },
		"GOAWAY that lowers its mark": func(c code) PeerScript { return answers(AnnounceGoAway, GoAwayBefore(c)) },
		"GOAWAY after the end":        func(c code) PeerScript { return answers(AnswerHonestly, GoAwayAfter(c), CloseSocket) },
	}
	for point, script := range points {
		t.Run(point, func(t *testing.T) {
			telling := false
			for c := range http2.ErrCodeHTTP11Required + 2 {
				fresh := scene{name: fmt.Sprintf("%s, %v", point, c), server: script(c), caller: post(70_000)}
				reused := scene{name: fresh.name, server: append(PeerScript{ServeOne}, script(c)...), caller: inTurn(warm, get)}
				t.Run(c.String(), func(t *testing.T) {
					telling = fresh.compare(t, H2C) || telling
					reused.compare(t, H2C)
				})
			}
			if !telling {
				t.Error("net/http survives no code here")
			}
		})
	}
}
