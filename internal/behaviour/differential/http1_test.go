package differential_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

const (
	ok11       = "HTTP/1.1 200 OK\r\n"
	ok10       = "HTTP/1.0 200 OK\r\n"
	chunked    = "Transfer-Encoding: chunked\r\n"
	gzipped    = "Content-Encoding: gzip\r\n"
	helloSized = "Content-Length: 5\r\n\r\nhello"
	helloChunk = "\r\n5\r\nhello\r\n0\r\n"
)

// says answers the first request with wire, and keeps the connection.
func says(wire string) PeerScript { return PeerScript{TakeRequest, Say(wire)} }

// saysLast answers the first request with wire, and closes the connection.
func saysLast(wire string) PeerScript { return PeerScript{TakeRequest, Say(wire), HangUp} }

// sized ends a head with the length of body, and adds body.
func sized(body string) string { return fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body) }

func TestOddHTTP1Heads(t *testing.T) {
	compareAll(t, []scene{
		{name: "control character in the reason", server: says("HTTP/1.1 200 O\x01K\r\n" + helloSized)},
		{name: "NUL after the reason", server: says("HTTP/1.1 200 OK\x00\r\n" + helloSized)},
		{name: "two CRs after the reason", server: says("HTTP/1.1 200 OK\r\r\n" + helloSized)},
		{name: "Latin-1 reason", server: says("HTTP/1.1 200 tr\xe8s bien\r\n" + helloSized)},
		{name: "spaces before the status", server: says("HTTP/1.1   200 OK\r\n" + helloSized)},
		{name: "signed status", server: says("HTTP/1.1 +20 OK\r\n" + helloSized)},
		{name: "status 000", server: says("HTTP/1.1 000 None\r\n" + helloSized)},
		{name: "status 099", server: says("HTTP/1.1 099 Low\r\n" + helloSized)},
		{name: "version 0.9", server: saysLast("HTTP/0.9 200 OK\r\n" + helloSized)},
		{name: "version 1.2", server: says("HTTP/1.2 200 OK\r\n" + chunked + helloChunk + "\r\n")},
		{name: "version 2.0", server: says("HTTP/2.0 200 OK\r\n" + helloSized)},
		{name: "space in a name", server: says(ok11 + "X Y: z\r\n" + helloSized)},
		{name: "space before a colon", server: says(ok11 + "Server : z\r\n" + helloSized)},
		{name: "fold of nothing", server: says(ok11 + "X: a\r\n \r\n" + helloSized)},
		{name: "fold after an empty value", server: says(ok11 + "X:\r\n a\r\n" + helloSized)},
		{name: "folded length", server: says(ok11 + "Content-Length:\r\n 5\r\n\r\nhello")},
		{name: "value of 5 MB", server: says(ok11 + "X: " + strings.Repeat("v", 5<<20) + "\r\n" + helloSized)},
		{name: "100,000 fields", server: says(ok11 + strings.Repeat("X: v\r\n", 100_000) + helloSized)},
		{name: "1,500 fields under a small limit", server: says(ok11 + strings.Repeat("X: v\r\n", 1500) + helloSized), configure: func(t *http.Transport) { t.MaxResponseHeaderBytes = 16 << 10 }},
		{name: "Keep-Alive with no time", server: says(ok11 + "Keep-Alive: timeout=0, max=0\r\n" + helloSized)},
		{name: "Keep-Alive with nonsense", server: says(ok11 + "Keep-Alive: timeout=-1, max, =\r\n" + helloSized)},
		{name: "close and keep-alive", server: saysLast(ok11 + "Connection: keep-alive\r\nConnection: close\r\n" + helloSized)},
		{name: "upgrade that is only offered", server: says(ok11 + "Connection: Upgrade\r\nUpgrade: h2,h2c\r\n" + helloSized)},
		{name: "101 with no protocol", server: saysLast("HTTP/1.1 101 Switching Protocols\r\n\r\n")},
		{name: "100 with a length", server: says("HTTP/1.1 100 Continue\r\nContent-Length: 0\r\n\r\n" + ok11 + helloSized)},
		{name: "100 that says close", server: says("HTTP/1.0 100 Continue\r\nConnection: close\r\n\r\n" + ok11 + helloSized)},
		{name: "102 each second for an hour", server: PeerScript{TakeRequest, Repeat(3600, Say("HTTP/1.1 102 Processing\r\n\r\n"), Pause(time.Second)), AnswerHonestly}},
		{name: "408 on a new connection", server: saysLast("HTTP/1.1 408 Timeout\r\nConnection: close\r\n" + helloSized)},
		{name: "408 from a handler", server: PeerScript{ServeOne, TakeRequest, AnswerWith(408, "late")}, caller: inTurn(warm, get)},
		{name: "421", server: PeerScript{TakeRequest, AnswerWith(421, "not here")}},
	}, H1)
}

func TestOddHTTP1Framing(t *testing.T) {
	compareAll(t, []scene{
		{name: "length beside chunked", server: says(ok11 + "Content-Length: 3\r\n" + chunked + helloChunk + "\r\n")},
		{name: "zero length beside chunked", server: says(ok11 + chunked + "Content-Length: 0\r\n" + helloChunk + "\r\n")},
		{name: "length beside chunked on HEAD", server: says(ok11 + chunked + "Content-Length: 5\r\n\r\n"), caller: head},
		{name: "chunks in HTTP/1.0", server: saysLast(ok10 + chunked + helloChunk + "\r\n")},
		{name: "chunked in HTTP/1.0, with a length and no chunks", server: saysLast(ok10 + chunked + helloSized)},
		{name: "identity coding in HTTP/1.0", server: saysLast(ok10 + "Transfer-Encoding: identity\r\n" + helloSized)},
		{name: "chunked on an HTTP/1.0 204", server: saysLast("HTTP/1.0 204 No Content\r\n" + chunked + "\r\n")},
		{name: "chunked on an HTTP/1.0 HEAD", server: saysLast(ok10 + chunked + "\r\n"), caller: head},
		{name: "space before the colon of a length", server: saysLast(ok11 + "Content-Length : 5\r\n\r\nhello")},
		{name: "spaced length beside a real one", server: says(ok11 + "Content-Length : 5\r\n" + helloSized)},
		{name: "spaced length on HEAD", server: says(ok11 + "Content-Length : 5\r\n\r\n"), caller: head},
		{name: "space inside the name of a length", server: says(ok11 + "Content- Length: 9\r\n" + helloSized)},
		{name: "space before the colon of chunked", server: saysLast(ok11 + "Transfer-Encoding : chunked\r\n" + helloChunk + "\r\n")},
		{name: "control character in a chunk extension", server: says(ok11 + chunked + "\r\n5;a=\x01\r\nhello\r\n0\r\n\r\n")},
		{name: "long chunk extensions", server: says(ok11 + chunked + "\r\n" + strings.Repeat("1;"+strings.Repeat("e", 4000)+"\r\nx\r\n", 4) + "0\r\n\r\n")},
		{name: "signed chunks", server: says(ok11 + chunked + "\r\n" + strings.Repeat("64;sig="+strings.Repeat("e", 200)+"\r\n"+Noise(100)+"\r\n", 2000) + "0\r\n\r\n")},
		{name: "chunk extensions of twice the data", server: says(ok11 + chunked + "\r\n" + strings.Repeat("3e8;"+strings.Repeat("e", 1900)+"\r\n"+Noise(1000)+"\r\n", 200) + "0\r\n\r\n")},
		{name: "chunks of one byte", server: says(ok11 + chunked + "\r\n" + strings.Repeat("1\r\nx\r\n", 50_000) + "0\r\n\r\n")},
		{name: "chunk size of 16 digits", server: says(ok11 + chunked + "\r\n0000000000000005\t\r\nhello\r\n000;end\r\n\r\n")},
		{name: "length in the trailers", server: says(ok11 + chunked + helloChunk + "Content-Length: 9\r\n\r\n")},
		{name: "spaced length in the trailers", server: says(ok11 + chunked + helloChunk + "Content-Length : 5\r\n\r\n")},
		{name: "folded trailer", server: says(ok11 + chunked + helloChunk + "Sum: a\r\n b\r\n\r\n")},
		{name: "trailers announced without chunks", server: says(ok11 + "Trailer: Content-Length\r\n" + helloSized)},
		{name: "odd trailer names announced", server: says(ok11 + "Trailer: ,a b,,sum\r\n" + chunked + helloChunk + "\r\n")},
		{name: "204 with a body", server: says("HTTP/1.1 204 No Content\r\n" + helloSized)},
		{name: "204 with a last chunk", server: says("HTTP/1.1 204 No Content\r\n" + chunked + "\r\n0\r\n\r\n")},
		{name: "304 with a body", server: says("HTTP/1.1 304 Not Modified\r\n" + helloSized)},
		{name: "205 with a body", server: says("HTTP/1.1 205 Reset Content\r\n" + helloSized)},
		{name: "HEAD with a body", server: says(ok11 + helloSized), caller: head},
		{name: "CRLF after the body", server: says(ok11 + helloSized + "\r\n")},
		{name: "late CRLF after the body", server: PeerScript{ServeOne, Pause(time.Millisecond), Say("\r\n")}},
		{name: "no close_notify after a body with no length", server: PeerScript{TakeRequest, Say(ok11 + "\r\nhello"), CutOff}},
	}, H1, HTTPS1)
}

func TestOddContentCodings(t *testing.T) {
	// encoded answers with body and one Content-Encoding field for each of codings.
	encoded := func(body string, codings ...string) PeerScript {
		return PeerScript{TakeRequest, func(c *PeerConn) {
			var pairs []string
			wire := ok11
			for _, coding := range codings {
				pairs = append(pairs, "content-encoding", coding)
				wire += "Content-Encoding: " + coding + "\r\n"
			}
			if c.Peer.IsHTTP2() {
				c.Play(SendOK(pairs...), SendData(body), EndStream)
			} else {
				c.Play(Say(wire + sized(body)))
			}
		}}
	}
	hello := GzipOf("hello")
	compareAll(t, []scene{
		{name: "gzip named twice", server: encoded(hello, "gzip", "gzip")},
		{name: "gzip named and applied twice", server: encoded(GzipOf(hello), "gzip", "gzip")},
		{name: "gzip, then identity", server: encoded(hello, "gzip", "identity")},
		{name: "gzip, then an empty field", server: encoded(hello, "gzip", "")},
		{name: "gzip, then a charset", server: encoded(hello, "gzip", "UTF-8")},
		{name: "identity, then gzip", server: encoded(hello, "identity", "gzip")},
		{name: "x-gzip", server: encoded(hello, "x-gzip")},
		{name: "x-gzip on a plain body", server: encoded("hello, plainly", "x-gzip")},
		{name: "gzip in two members", server: encoded(hello+hello, "gzip")},
		{name: "gzip with an empty member", server: encoded(GzipOf("")+hello+GzipOf(""), "gzip")},
		{name: "gzip with reserved flags", server: encoded(hello[:3]+"\xe0"+hello[4:], "gzip")},
		{name: "gzip with a name", server: encoded(hello[:3]+"\x08"+hello[4:10]+"caf\xe9\x00"+hello[10:], "gzip")},
		{name: "gzip on an empty body", server: encoded("", "gzip")},
		{name: "gzip that was not asked for", server: encoded(hello, "gzip"), configure: func(t *http.Transport) { t.DisableCompression = true }},
		{name: "deflate", server: encoded("raw", "deflate")},
	}, H1, H2C)
}

func TestHTTP1ConnectionsThatEnd(t *testing.T) {
	dropsSecond := PeerScript{TakeRequest, Pause(time.Second), AnswerHonestly, TakeHead, CloseSocket}
	compareAll(t, []scene{
		{name: "closed after each response", server: PeerScript{ServeOne, HangUp}, others: PeerScript{ServeOne, HangUp}, caller: inTurn(warm, wait(time.Millisecond), post(10))},
		{name: "closed at the second request", server: dropsSecond, caller: inTurn(warm, get)},
		{name: "reset long after the second request", server: PeerScript{ServeOne, TakeHead, Pause(time.Minute), ResetSocket}, caller: inTurn(warm, get)},
		{name: "30 connections closed at the second request", server: dropsSecond, others: dropsSecond, caller: inTurn(burst("GET", 30), get), configure: func(t *http.Transport) { t.MaxIdleConnsPerHost = 30 }},
		{name: "408 while idle", server: PeerScript{ServeOne, Pause(time.Second), Say(WireTimeout), HangUp}, caller: inTurn(warm, wait(2*time.Second), post(10))},
	}, H1, HTTPS1)
}
