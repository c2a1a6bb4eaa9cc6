package exchange_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// acceptAtTheHead answers 200 before it has read any of the body.
func acceptAtTheHead(reply string) PeerStep {
	return func(c *PeerConn) {
		c.Play(TakeHead)
		if c.Peer.IsHTTP2() && reply == "" {
			c.Play(SendLast(":status", "200"))
		} else {
			c.Play(AnswerWith(200, reply))
		}
	}
}

// The caller does what callers do: it reads, closes, and cancels its context.
func TestAcceptedUploadFinishesThoughTheResponseIsClosed(t *testing.T) {
	payload := Noise(2 << 20)
	for name, body := range map[string]func() io.Reader{
		"in memory": func() io.Reader { return strings.NewReader(payload) },
		"streamed":  func() io.Reader { return SpyOn(payload) },
	} {
		for _, reply := range []string{"", "early"} {
			t.Run(name+"/"+reply, func(t *testing.T) {
				EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
					got := make(chan string, 1)
					report := func(c *PeerConn) { got <- DigestOf(string(c.Request.Body)) }
					p := StartPeer(t, m, PeerScript{acceptAtTheHead(reply), TakeBodySlowly(32<<10, 50*time.Millisecond), report})
					req, cancel := p.Cancellable(http.MethodPost, "/", body())
					req.ContentLength = int64(len(payload))
					res := Send(t, &http.Client{Transport: p.Transport, Timeout: time.Minute}, req)
					AssertEqual(t, "reply", string(Must(io.ReadAll(res.Body))), reply)
					if err := res.Body.Close(); err != nil {
						t.Error(err)
					}
					cancel()
					AssertEqual(t, "upload", Await(t, got), DigestOf(payload))
					Settle()
					p.WantNext(true)
				})
			})
		}
	}
}

// An *os.File that is given to http.Post is such a stream.
func TestAcceptedStreamOfUnknownLengthFinishes(t *testing.T) {
	payload := Noise(2 << 20)
	for _, reply := range []string{"", "early"} {
		t.Run(reply, func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				got := make(chan string, 1)
				report := func(c *PeerConn) { got <- DigestOf(string(c.Request.Body)) }
				p := StartPeer(t, m, PeerScript{acceptAtTheHead(reply), Pause(time.Millisecond), TakeBodySlowly(32<<10, 50*time.Millisecond), report})
				req, cancel := p.Cancellable(http.MethodPost, "/", SpyOn(payload))
				res := p.RoundTrip(req).Response
				AssertEqual(t, "reply", string(Must(io.ReadAll(res.Body))), reply)
				if err := res.Body.Close(); err != nil {
					t.Error(err)
				}
				cancel()
				AssertEqual(t, "upload", Await(t, got), DigestOf(payload))
			})
		})
	}
}

func TestClosingAWholeHTTP1ResponseLeavesAQuietStreamRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H1Bubble, PeerScript{acceptAtTheHead("early"), HandOver})
		body, feed := io.Pipe()
		res := p.RoundTrip(p.Request(http.MethodPost, "/", body)).Response
		AssertEqual(t, "reply", string(Must(io.ReadAll(res.Body))), "early")
		if err := res.Body.Close(); err != nil {
			t.Error(err)
		}
		time.Sleep(10 * time.Second)
		io.WriteString(feed, "late")
		feed.Close()
		c := p.Accept()
		c.Play(TakeBody)
		AssertEqual(t, "upload", []any{string(c.Request.Body), c.Request.Complete}, []any{"late", true})
	})
}

func TestClosingAnEmptyResponseLeavesAStreamRunning(t *testing.T) {
	for _, timeout := range []time.Duration{0, 20 * time.Second} {
		EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
			p := StartPeer(t, m, PeerScript{acceptAtTheHead(""), HandOver})
			body, feed := io.Pipe()
			res := Send(t, &http.Client{Transport: p.Transport, Timeout: timeout}, p.Request(http.MethodPost, "/", body))
			closed := make(chan error, 1)
			go func() { closed <- res.Body.Close() }()
			time.Sleep(60 * time.Millisecond) // it takes a moment to tell a quiet stream from a busy one
			WithoutWaiting(t, "Close", func() { <-closed })
			time.Sleep(10 * time.Second)
			io.WriteString(feed, "late")
			feed.Close()
			c := p.Accept()
			c.Play(TakeBody)
			AssertEqual(t, "upload", []any{string(c.Request.Body), c.Request.Complete}, []any{"late", true})
		})
	}
}

func TestStreamBehindAnEmptyResponseStillEnds(t *testing.T) {
	for name, tc := range map[string]struct {
		script  PeerScript
		timeout time.Duration
	}{
		"at Client.Timeout":      {PeerScript{acceptAtTheHead(""), HandOver}, 5 * time.Second},
		"when the server closes": {PeerScript{acceptAtTheHead(""), Pause(time.Second), CloseSocket}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, tc.script)
				client := &http.Client{Transport: p.Transport, Timeout: tc.timeout}
				body, feed := io.Pipe()
				Send(t, client, p.Request(http.MethodPost, "/", body)).Body.Close()
				time.Sleep(6 * time.Second)
				AssertEqual(t, "streams", p.Transport.Stats().Total.Streams, 0)
				_, err := io.WriteString(feed, "late")
				AssertErrorIs(t, err, io.ErrClosedPipe)
			})
		})
	}
}

func TestCloseReportsAnAcceptedUploadThatWasCut(t *testing.T) {
	const cut = "before the whole request body had been sent"
	failure := errors.New("the disk failed")
	for name, tc := range map[string]struct {
		then   PeerStep
		length int64
		body   func() io.Reader
		want   string
	}{
		"the server stops reading": {HandOver, 1 << 30, func() io.Reader { return EndlessUpload{} }, cut},
		"no end is in sight":       {TakeBodySlowly(32<<10, 50*time.Millisecond), -1, func() io.Reader { return EndlessUpload{} }, cut},
		"the body fails":           {TakeBody, 10, func() io.Reader { return &slowReader{500 * time.Millisecond, iotest.ErrReader(failure)} }, failure.Error()},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, PeerScript{acceptAtTheHead("early"), tc.then})
				req := p.Request(http.MethodPost, "/", tc.body())
				req.ContentLength = tc.length
				res := p.RoundTrip(req).Response
				AssertEqual(t, "reply", string(Must(io.ReadAll(res.Body))), "early")
				AssertErrorText(t, res.Body.Close(), tc.want)
				time.Sleep(time.Minute) // the peer reads what was on its way
			})
		})
	}
}

// A lateConn's writes take effect at once but return late, as on starved cores.
type lateConn struct {
	net.Conn
	delay time.Duration
}

func (c lateConn) Write(p []byte) (int, error) {
	defer time.Sleep(c.delay)
	return c.Conn.Write(p)
}

func TestUploadThatTheServerHasIsNotReportedCut(t *testing.T) {
	EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
		p := StartPeer(t, m)
		p.WrapConns(func(c net.Conn) net.Conn { return lateConn{c, 300 * time.Millisecond} })
		res := p.RoundTrip(p.Request(http.MethodPost, "/", SpyOn("text"))).Response
		AssertEqual(t, "reply", string(Must(io.ReadAll(res.Body))), "/text")
		if err := res.Body.Close(); err != nil {
			t.Error(err)
		}
		Settle()
		p.WantNext(true)
		time.Sleep(time.Second)
	})
}

// A body of unknown length has its end in sight once it has been read to the end.
func TestLastPieceOfAnAcceptedStreamIsWaitedFor(t *testing.T) {
	for _, reply := range []string{"", "early"} {
		t.Run(reply, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const pause = 300 * time.Millisecond
				p := StartPeer(t, H2Bubble, PeerScript{Greet(StreamWindow(0)), AwaitSettingsAck, acceptAtTheHead(reply), Pause(pause), GrantStream(4), HandOver})
				body := &slowReader{time.Millisecond, iotest.DataErrReader(strings.NewReader("text"))}
				req, cancel := p.Cancellable(http.MethodPost, "/", body)
				res := p.RoundTrip(req).Response
				Must(io.ReadAll(res.Body))
				time.Sleep(2 * time.Millisecond)
				if err := res.Body.Close(); err != nil {
					t.Error(err)
				}
				cancel()
				c := p.Accept()
				c.Play(TakeBody)
				AssertEqual(t, "upload", []any{string(c.Request.Body), c.Request.Complete}, []any{"text", true})
			})
		})
	}
}

func TestClosingAnUnreadResponseSparesALastWriteThatMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		payload := Noise(1 << 20)
		p := StartPeer(t, H2Bubble, PeerScript{TakeHead, SendOK(), TakeBodySlowly(32<<10, 10*time.Millisecond), HandOver})
		if err := p.RoundTrip(p.Request(http.MethodPost, "/", strings.NewReader(payload))).Response.Body.Close(); err != nil {
			t.Error(err)
		}
		AssertEqual(t, "upload", DigestOf(string(p.Accept().Request.Body)), DigestOf(payload))
	})
}

func TestClosingAnUnreadRefusalStopsALastWriteThatMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, PeerScript{TakeHead, SendHead(":status", "403"), TakeBodySlowly(32<<10, 10*time.Millisecond), HandOver})
		p.RoundTrip(p.Request(http.MethodPost, "/", strings.NewReader(Noise(1<<20)))).Response.Body.Close()
		AssertEqual(t, "the upload is complete", p.Accept().Request.Complete, false)
	})
}
