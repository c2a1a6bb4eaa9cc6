package differential_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// delays lie on both sides of every duration that either transport has built in.
var delays = []time.Duration{3 * time.Millisecond, 70 * time.Millisecond, 1500 * time.Millisecond, 20 * time.Second, 11 * time.Minute}

// forEachDelay compares the scenes that build makes for each of delays.
func forEachDelay(t *testing.T, build func(time.Duration) []scene, modes ...Mode) {
	for _, d := range delays {
		t.Run(d.String(), func(t *testing.T) { compareAll(t, build(d), modes...) })
	}
}

// beginResponse sends the head of a response of unknown length, on either protocol.
func beginResponse(status int) PeerStep {
	return func(c *PeerConn) {
		if c.Peer.IsHTTP2() {
			c.Play(SendHead(":status", fmt.Sprint(status)))
		} else {
			c.Play(Say(fmt.Sprintf("HTTP/1.1 %d Status\r\n%s\r\n", status, chunked)))
		}
	}
}

func sendPiece(text string) PeerStep {
	return func(c *PeerConn) {
		if c.Peer.IsHTTP2() {
			c.Play(SendData(text))
		} else {
			c.Play(Say(fmt.Sprintf("%x\r\n%s\r\n", len(text), text)))
		}
	}
}

func endResponse(c *PeerConn) {
	if c.Peer.IsHTTP2() {
		c.Play(EndStream)
	} else {
		c.Play(Say("0\r\n\r\n"))
	}
}

func TestSlowServers(t *testing.T) {
	forEachDelay(t, func(d time.Duration) []scene {
		busy := PeerScript{ServeOne, TakeRequest, Pause(d), AnswerHonestly}
		return []scene{
			{name: "slow to start", server: PeerScript{Pause(d)}, others: PeerScript{Pause(d)}, caller: burst("POST", 4)},
			{name: "slow to answer", server: busy, caller: inTurn(warm, post(10))},
			{name: "busy after a rest", server: PeerScript{ServeOne, Pause(time.Minute + d)}, caller: inTurn(warm, wait(time.Minute), post(10))},
			{name: "busy at a GET after a rest", server: PeerScript{ServeOne, Pause(time.Minute + d), TakeRequest, AnswerWith(200, "first run")}, caller: inTurn(warm, wait(time.Minute), get)},
			{name: "slow to answer beside a cancel", server: busy, caller: inTurn(warm, besideACancel(post(10)))},
			{name: "slow to read", server: PeerScript{TakeHead, TakeBodySlowly(100_000, d), AnswerHonestly}, caller: post(600_000)},
			{name: "slow in the body", server: answers(beginResponse(200), Repeat(3, Pause(d), sendPiece("piece")), Pause(d), endResponse)},
			{name: "slow link", link: Link{Delay: d}, caller: inTurn(warm, wait(time.Minute), post(100_000), burst("POST", 4))},
			{name: "slow to ask for the body", server: PeerScript{TakeHead, Pause(d), sendContinue, TakeBody, AnswerHonestly}, caller: postExpecting, configure: waitsToContinue},
			{name: "never asks for the body", server: PeerScript{TakeHead, Pause(d), TakeBody, AnswerHonestly}, caller: postExpecting, configure: waitsToContinue},
		}
	}, H1, H2)
}

func TestNarrowLinks(t *testing.T) {
	wide := PeerScript{func(c *PeerConn) {
		if c.Peer.IsHTTP2() {
			c.Play(Greet(StreamWindow(4<<20)), GrantConn(4<<20))
		}
	}}
	compareAll(t, []scene{
		{name: "1 MB at 50 KB/s", server: wide, link: Link{BytesPerSecond: 50_000}, caller: inTurn(warm, wait(time.Minute), post(1<<20))},
		{name: "50 KB at 300 B/s", server: wide, link: Link{BytesPerSecond: 300}, caller: inTurn(warm, wait(time.Minute), besideACancel(post(50_000)))},
		{name: "burst at 1 KB/s", link: Link{BytesPerSecond: 1000, Delay: time.Second}, caller: burst("POST", 20)},
	}, H1, H2)
}

func sendContinue(c *PeerConn) {
	if c.Peer.IsHTTP2() {
		c.Play(SendHead(":status", "100"))
	} else {
		c.Play(Say("HTTP/1.1 100 Continue\r\n\r\n"))
	}
}

func waitsToContinue(t *http.Transport) { t.ExpectContinueTimeout = time.Second }

func postExpecting(s *stage) {
	req := s.request(http.MethodPost, "/post", strings.NewReader("body"))
	req.Header.Set("Expect", "100-continue")
	s.do(req)
}

// besideACancel runs caller while another request is sent and given up.
func besideACancel(caller func(*stage)) func(*stage) {
	return func(s *stage) {
		defer time.AfterFunc(time.Millisecond, func() {
			client := http.Client{Transport: s.transport, Timeout: 50 * time.Millisecond}
			Fetch(&client, s.request(http.MethodGet, "/given-up", nil))
		}).Stop()
		caller(s)
	}
}

func TestEarlyResponses(t *testing.T) {
	forEachDelay(t, func(d time.Duration) []scene {
		readsOn := Repeat(1, TakeBodySlowly(200_000, d), noteUpload)
		return []scene{
			{name: "200 begun before the upload is read", server: PeerScript{TakeHead, beginResponse(200), readsOn, endResponse}, caller: post(600_000)},
			{name: "200 ended before the upload is read", server: PeerScript{TakeHead, AnswerWith(200, "early"), readsOn}, caller: post(600_000)},
			{name: "200 begun before the upload is made", server: PeerScript{TakeHead, beginResponse(200), TakeBody, noteUpload, endResponse}, caller: postFrom(slowBody{read: d}, -1)},
			{name: "413 with the upload unread", server: PeerScript{TakeHead, AnswerWith(413, "too large"), Pause(d), CloseSocket}, caller: post(600_000)},
			{name: "413 with a slow body", server: PeerScript{TakeHead, beginResponse(413), Pause(d), sendPiece("too large"), endResponse, AwaitClose}, caller: inTurn(post(600_000), closeIdle)},
			{name: "401 in place of 100", server: PeerScript{TakeHead, Pause(d), AnswerWith(401, "who?"), Pause(time.Millisecond), HangUp}, caller: postExpecting, configure: waitsToContinue},
			{name: "200 in place of 100", server: PeerScript{TakeHead, beginResponse(200), Pause(d), TakeBody, noteUpload, endResponse}, caller: postExpecting, configure: waitsToContinue},
		}
	}, H1, H2C)
}

func closeIdle(s *stage) {
	time.Sleep(time.Second)
	(&http.Client{Transport: s.transport}).CloseIdleConnections()
}

// A slowBody is a request body of slowBodySize bytes that pauses.
type slowBody struct {
	read, end, close time.Duration // before each piece, before io.EOF, and in Close
	sent             int
}

const slowBodySize = 3000

func (b *slowBody) Read(p []byte) (int, error) {
	if b.sent == slowBodySize {
		time.Sleep(b.end)
		return 0, io.EOF
	}
	time.Sleep(b.read)
	n := copy(p, strings.Repeat("x", min(1000, slowBodySize-b.sent)))
	b.sent += n
	return n, nil
}

func (b *slowBody) Close() error {
	time.Sleep(b.close)
	return nil
}

func postFrom(body slowBody, length int64) func(*stage) {
	return sendFrom(http.MethodPost, body, length)
}

func sendFrom(method string, body slowBody, length int64) func(*stage) {
	return func(s *stage) {
		req := s.request(method, "/post", new(body))
		req.ContentLength = length
		s.do(req)
	}
}

// postWithHooks sends a POST whose every trace hook takes d.
func postWithHooks(d time.Duration) func(*stage) {
	return func(s *stage) {
		pause := func() { time.Sleep(d) }
		s.do(WithTrace(s.request(http.MethodPost, "/traced", strings.NewReader("body")), &httptrace.ClientTrace{
			GetConn:              func(string) { pause() },
			GotConn:              func(httptrace.GotConnInfo) { pause() },
			TLSHandshakeStart:    pause,
			TLSHandshakeDone:     func(tls.ConnectionState, error) { pause() },
			WroteRequest:         func(httptrace.WroteRequestInfo) { pause() },
			GotFirstResponseByte: pause,
			PutIdleConn:          func(error) { pause() },
			Got1xxResponse: func(int, textproto.MIMEHeader) error {
				pause()
				return nil
			},
		}))
	}
}

func TestSlowCallers(t *testing.T) {
	forEachDelay(t, func(d time.Duration) []scene {
		return []scene{
			{name: "slow body of known length", caller: postFrom(slowBody{read: d}, slowBodySize)},
			{name: "slow body of unknown length", caller: postFrom(slowBody{read: d}, -1)},
			{name: "slow body on a GET", caller: sendFrom(http.MethodGet, slowBody{read: d}, 0)},
			{name: "slow end of the body", caller: postFrom(slowBody{end: d}, slowBodySize)},
			{name: "slow Close", caller: postFrom(slowBody{close: d}, slowBodySize)},
			{name: "slow Close of a body of unknown length", caller: postFrom(slowBody{close: d}, -1)},
			{name: "slow body under ResponseHeaderTimeout", caller: postFrom(slowBody{read: d}, -1), configure: func(t *http.Transport) { t.ResponseHeaderTimeout = time.Millisecond }},
			{name: "slow hooks", caller: postWithHooks(d)},
			{name: "slow hooks on a warm connection", caller: inTurn(warm, wait(time.Minute), postWithHooks(d))},
			{name: "slow hooks and a 100", server: answers(sendContinue, AnswerHonestly), caller: postWithHooks(d)},
			{name: "slow reader", server: answers(AnswerWith(200, Noise(600_000))), caller: readsAfter(d), configure: func(t *http.Transport) { t.IdleConnTimeout = time.Second }},
		}
	}, H1, H2)
}

func readsAfter(d time.Duration) func(*stage) {
	return func(s *stage) {
		finish := s.open(s.request(http.MethodGet, "/get", nil))
		time.Sleep(d)
		finish()
	}
}
