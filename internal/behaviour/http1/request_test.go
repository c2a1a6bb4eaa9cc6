package http1_test

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestBodyThatCouldPassForARequestEndsTheConnection(t *testing.T) {
	const inner = "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
	for name, edit := range map[string]func(*http.Request){
		"CONNECT with a length": func(r *http.Request) { r.Method = http.MethodConnect },
		"CONNECT in chunks":     func(r *http.Request) { r.Method, r.TransferEncoding = http.MethodConnect, []string{"chunked"} },
		"CONNECT with neither":  func(r *http.Request) { r.Method, r.ContentLength = http.MethodConnect, -1 },
		"POST with neither":     func(r *http.Request) { r.ContentLength, r.TransferEncoding = -1, []string{"identity"} },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H1Bubble, PeerScript{TakeHead, Pause(time.Second), AnswerWith(403, ""), AwaitClose})
				req := p.Request(http.MethodPost, "/", strings.NewReader(inner))
				edit(req)
				WantReply{Status: 403}.Check(t, p.Do(req))
				Settle()
				p.WantNext(false)
			})
		})
	}
}

func TestOddRequestsGoAsInNetHTTP(t *testing.T) {
	type seen struct{ Target, Host, Length string }
	for name, tc := range map[string]struct {
		edit func(*http.Request)
		want seen
	}{
		"socket path for a host": {func(r *http.Request) { r.Host = "/My Files/api.sock" }, seen{Target: "/"}},
		"CONNECT with no port":   {func(r *http.Request) { r.Method = http.MethodConnect }, seen{Target: "a.test", Host: "a.test"}},
		"zero length on a GET":   {func(r *http.Request) { r.Header["content-length"] = []string{"0"} }, seen{"/", "a.test", "0"}},
	} {
		t.Run(name, func(t *testing.T) {
			got := make(chan seen, 1)
			addr := StartRawServer(t, func(c net.Conn, _ *bufio.Reader, r *http.Request) {
				got <- seen{r.RequestURI, r.Host, r.Header.Get("Content-Length")}
				io.WriteString(c, WireOK)
			})
			req := NewRequest(t, "GET", "http://"+addr, nil)
			req.Host = "a.test"
			tc.edit(req)
			AssertEqual(t, "response", ReadBody(t, Must(NewTransport(t, H1).RoundTrip(req))), "ok")
			AssertEqual(t, "request", Await(t, got), tc.want)
		})
	}
}

func TestPanicInAHookLeavesTheTransportUsable(t *testing.T) {
	for name, trace := range map[string]*httptrace.ClientTrace{
		"WroteHeaderField":     {WroteHeaderField: func(string, []string) { panic("hook") }},
		"GotFirstResponseByte": {GotFirstResponseByte: func() { panic("hook") }},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, H1Media, func(t *testing.T, m Medium) {
				p := StartPeer(t, m)
				p.Transport.MaxConnsPerHost = 1
				p.WantHonest("/warm")
				func() {
					defer func() { AssertEqual(t, "panic", recover(), any("hook")) }()
					p.Transport.RoundTrip(WithTrace(p.Request(http.MethodGet, "/", nil), trace))
				}()
				p.WantHonest("/next")
			})
		})
	}
}

// A laggingConn stands for a process that is paused just after a write fails.
type laggingConn struct {
	net.Conn
	failed chan struct{}
}

func (c laggingConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if err != nil {
		close(c.failed)
	}
	return n, err
}

func (c laggingConn) Read(p []byte) (int, error) {
	<-c.failed
	time.Sleep(700 * time.Millisecond)
	return c.Conn.Read(p)
}

func TestEarlyResponseSurvivesAPauseAfterTheWriteFails(t *testing.T) {
	SkipWithoutPOSIXErrors(t)
	p := StartPeer(t, Medium{Mode: H1, Carrier: WrappedSocket}, PeerScript{TakeHead, AnswerWith(413, "too large"), CloseSocket})
	p.WrapConns(func(c net.Conn) net.Conn { return laggingConn{c, make(chan struct{})} })
	WantReply{Status: 413, Body: "too large"}.Check(t, p.Do(p.Request(http.MethodPost, "/", EndlessUpload{})))
}

var errWriteSide = errors.New("only the write side is broken")

type halfBrokenConn struct {
	net.Conn
	broken *atomic.Bool
}

func (c halfBrokenConn) Write(p []byte) (int, error) {
	if c.broken.Load() {
		return 0, errWriteSide
	}
	return c.Conn.Write(p)
}

func TestFailedWriteEndsAResponseThatWaitsForTheUpload(t *testing.T) {
	for name, start := range map[string]string{
		"no answer":    "",
		"after a 100":  "HTTP/1.1 100 Continue\r\n\r\n",
		"within a 200": WireChunked + "1\r\nx\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, H1Bubble, PeerScript{TakeHead, Say(start), AwaitClose})
				var broken atomic.Bool
				p.WrapConns(func(c net.Conn) net.Conn { return halfBrokenConn{c, &broken} })
				body, feed := io.Pipe()
				reply := p.Start(p.Request(http.MethodPost, "/", body))
				time.Sleep(time.Second)
				broken.Store(true)
				io.WriteString(feed, "more")
				WantReply{Error: errWriteSide.Error()}.Check(t, Await(t, reply))
			})
		})
	}
}

func TestUploadThatOutlivesItsResponse(t *testing.T) {
	start := func(t *testing.T, m Medium) (*Peer, *PeerConn, *io.PipeWriter) {
		p := StartPeer(t, m, PeerScript{TakeHead, AnswerWith(200, ""), HandOver})
		body, feed := io.Pipe()
		WantReply{}.Check(t, p.Do(p.Request(http.MethodPost, "/", body)))
		return p, p.Accept(), feed
	}
	t.Run("keeps the connection if it ends", func(t *testing.T) {
		EachMedium(t, H1Media, func(t *testing.T, m Medium) {
			p, c, feed := start(t, m)
			Must(io.WriteString(feed, "late"))
			feed.Close()
			c.Play(TakeBody)
			AssertEqual(t, "upload", string(c.Request.Body), "late")
			c.Release()
			Eventually(t, "an idle connection", func() bool { return p.Transport.Stats().Total.HTTP1.Idle == 1 })
			p.WantNext(true)
		})
	})
	t.Run("ends when the server closes", func(t *testing.T) {
		EachMedium(t, H1Media, func(t *testing.T, m Medium) {
			p, c, _ := start(t, m)
			c.Play(CloseSocket)
			Eventually(t, "the connection to close", func() bool { return p.Transport.Stats().Total.HTTP1.Active == 0 })
			p.WantNext(false)
		})
	})
}
