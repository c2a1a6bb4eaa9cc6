package exchange_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

type memoryBody interface {
	io.Reader
	Len() int
}

var memoryBodies = map[string]func(string) memoryBody{
	"bytes.Buffer":   func(s string) memoryBody { return bytes.NewBufferString(s) },
	"bytes.Reader":   func(s string) memoryBody { return bytes.NewReader([]byte(s)) },
	"strings.Reader": func(s string) memoryBody { return strings.NewReader(s) },
}

func TestBodyIsLeftUnreadUnlessItIsSent(t *testing.T) {
	for name, newBody := range memoryBodies {
		t.Run(name, func(t *testing.T) {
			EachMode(t, func(t *testing.T, m Mode) {
				f := NewFixture(t, m, ReplyDigest)
				body := newBody("text")
				RoundTripError(t, f.Transport, NewRequest(t, "POST", m.Scheme()+"://"+RefusingAddr(t), body))
				AssertEqual(t, "at the fallback", ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", f.URL, body))), DigestOf("text"))
				AssertEqual(t, "bytes left once it is sent", body.Len(), 0)
			})
		})
	}
}

func TestSmallStreamedBodySurvivesARefusal(t *testing.T) {
	for name, refuse := range map[string]PeerScript{
		"REFUSED_STREAM": {SendReset(http2.ErrCodeRefusedStream)},
		"GOAWAY":         {GoAwayBefore(http2.ErrCodeNo), AwaitClose},
	} {
		for size, survives := range map[int]bool{7: true, 64 << 10: true, 64<<10 + 1: false} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				EachMedium(t, H2Media, func(t *testing.T, m Medium) {
					p := StartPeer(t, m, append(PeerScript{TakeRequest}, refuse...))
					body := SpyOn(Noise(size))
					got := p.Do(p.Request(http.MethodPost, "/", body))
					if survives {
						WantReply{Body: "/" + Noise(size)}.Check(t, got)
					} else if !sluice.Unsent(got.Err) {
						t.Errorf("got error %v, want one that is Unsent", got.Err)
					}
					body.AssertClosedOnce(t)
				})
			})
		}
	}
}

// The first attempt's Read is still blocked when the second begins, and what it returns belongs to the second.
func TestRefusedTwoWayStreamCarriesOn(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{
			TakeHead, AwaitUpload(3), SendReset(http2.ErrCodeRefusedStream),
			TakeHead, SendOK(), TakeBody, func(c *PeerConn) { c.Play(SendData(string(c.Request.Body)), EndStream) },
		})
		body, feed := io.Pipe()
		head := p.Open(p.Request(http.MethodPost, "/", body))
		io.WriteString(feed, "one")
		reply := Await(t, head)
		io.WriteString(feed, "two")
		feed.Close()
		WantReply{Body: "onetwo"}.Check(t, reply.Finish())
	})
}

type slowCloser struct {
	io.Reader
	wait time.Duration
	err  error
}

func (c slowCloser) Close() error {
	time.Sleep(c.wait)
	return c.err
}

func TestSlowCloseOrHookCostsNeitherTheRequestNorTheConnection(t *testing.T) {
	for name, slow := range map[string]func(*http.Request) *http.Request{
		"Close": func(req *http.Request) *http.Request {
			req.Body = slowCloser{Reader: req.Body, wait: time.Second}
			return req
		},
		"WroteRequest": func(req *http.Request) *http.Request {
			return WithTrace(req, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { time.Sleep(time.Second) }})
		},
	} {
		for _, length := range []int64{-1, 4} {
			t.Run(fmt.Sprint(name, "/", length), func(t *testing.T) {
				EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
					p := StartPeer(t, m)
					req := p.Request(http.MethodPost, "/", SpyOn("text"))
					req.ContentLength = length
					reply := p.Start(slow(req))
					time.Sleep(101 * time.Millisecond)
					WithoutWaiting(t, "the request", func() { WantReply{Body: "/text"}.Check(t, <-reply) })
					p.WantNext(true)
					time.Sleep(time.Second)
				})
			})
		}
	}
}

func TestErrorFromCloseFailsTheRequestOnlyOnHTTP1(t *testing.T) {
	EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
		p := StartPeer(t, m)
		want := WantReply{Error: "bad checksum"}
		if m.IsHTTP2() {
			want = WantReply{Body: "/text"}
		}
		want.Check(t, p.Do(p.Request(http.MethodPost, "/", slowCloser{Reader: strings.NewReader("text"), err: errors.New("bad checksum")})))
	})
}
