package differential_test

import (
	"net/http"
	"net/http/httptrace"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// A timeout that the caller sets must cover no more than it does in net/http.
func TestCallersTimeoutsThatDoNotApply(t *testing.T) {
	const limit, longer = time.Second, 10 * time.Second
	header := func(t *http.Transport) { t.ResponseHeaderTimeout = limit }
	handshake := func(t *http.Transport) { t.TLSHandshakeTimeout = limit }
	idle := func(t *http.Transport) { t.IdleConnTimeout = limit }
	slowResponse := answers(beginResponse(200), Pause(longer), sendPiece("late"), endResponse)
	compareAll(t, []scene{
		{name: "header timeout and a slow dial", configure: both(header, dialsTake(longer))},
		{name: "header timeout and a slow response body", configure: header, server: slowResponse},
		{name: "header timeout and a queue", configure: both(header, oneConn), server: PeerScript{Forever(TakeRequest, Pause(limit/2), AnswerHonestly)}, caller: staggered(5)},
		{name: "header timeout and a slow reader of the upload", configure: header, server: PeerScript{TakeHead, Pause(longer), TakeBody, AnswerHonestly}, caller: post(600_000)},
		{name: "header timeout and the wait for 100", configure: both(header, func(t *http.Transport) { t.ExpectContinueTimeout = longer }), caller: postExpecting},
		{name: "header timeout and a slow Close", configure: header, server: answers(Pause(limit/2), AnswerHonestly), caller: postFrom(slowBody{close: longer}, slowBodySize)},
		{name: "header timeout and slow hooks", configure: header, caller: postWithHooks(limit * 3 / 4)},
		{name: "header timeout and a slow WroteRequest", configure: header, caller: getWithSlowWroteRequest(longer)},
		{name: "handshake timeout and a slow dial", configure: both(handshake, dialsTake(longer))},
		{name: "idle timeout and a slow answer", configure: idle, server: answers(Pause(longer), AnswerHonestly), caller: post(10)},
		{name: "idle timeout and a slow response body", configure: idle, server: slowResponse},
		{name: "idle timeout and a slow upload", configure: idle, caller: postFrom(slowBody{read: longer}, -1)},
		{name: "no keep-alives and a burst", configure: both(oneConn, func(t *http.Transport) { t.DisableKeepAlives = true }), caller: staggered(5)},
	}, HTTPS1, H2)

	http2Config := func(config http.HTTP2Config) func(*http.Transport) {
		return func(t *http.Transport) { t.HTTP2 = &config }
	}
	pings := http2Config(http.HTTP2Config{SendPingTimeout: limit, PingTimeout: limit})
	compareAll(t, []scene{
		{name: "ping timeout and a slow upload", configure: pings, caller: postFrom(slowBody{read: longer}, -1)},
		{name: "ping timeout and a slow reader", configure: pings, server: answers(AnswerWith(200, Noise(600_000))), caller: readsAfter(longer)},
		{name: "ping timeout and a server that trickles", configure: pings, server: amid(Repeat(20, Pause(limit/2), SendData(".")))},
		{name: "PingTimeout alone and a busy server", configure: http2Config(http.HTTP2Config{PingTimeout: limit}), server: PeerScript{ServeOne, Pause(time.Minute + longer)}, caller: inTurn(warm, wait(time.Minute), post(10))},
		{name: "write timeout and a closed window", configure: http2Config(http.HTTP2Config{WriteByteTimeout: limit}), server: PeerScript{TakeHead, Pause(longer), TakeBody, AnswerHonestly}, caller: post(600_000)},
		{name: "strict stream limit", configure: http2Config(http.HTTP2Config{StrictMaxConcurrentRequests: true}), server: PeerScript{Greet(MaxStreams(2))}, caller: inTurn(warm, leavesUnread(10))},
	}, H2)
}

func getWithSlowWroteRequest(d time.Duration) func(*stage) {
	return func(s *stage) {
		trace := &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { time.Sleep(d) }}
		s.do(WithTrace(s.request(http.MethodGet, "/get", nil), trace))
	}
}

func both(first, second func(*http.Transport)) func(*http.Transport) {
	return func(t *http.Transport) {
		first(t)
		second(t)
	}
}
