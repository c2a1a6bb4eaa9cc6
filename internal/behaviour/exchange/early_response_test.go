package exchange_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	. "github.com/sluice/sluice/internal/testkit"
)

const wireTooLarge = "HTTP/1.1 413 Content Too Large\r\nContent-Length: 4\r\n\r\nstop"

func TestEarlyResponseReachesTheCaller(t *testing.T) {
	tooLarge := AnswerWith(413, "stop")
	for name, tc := range map[string]struct {
		media []Medium
		then  PeerScript
	}{
		"and the server closes":        {AllMedia, PeerScript{tooLarge, CloseSocket}},
		"and the server resets":        {AllMedia, PeerScript{tooLarge, ResetSocket}},
		"and the server stops reading": {AllMedia, PeerScript{tooLarge, HandOver}},
		"and the server reads on":      {slices.Concat(H1Sockets, H2Media), PeerScript{tooLarge, AwaitClose}},
		"after a 100":                  {H1Media, PeerScript{Say("HTTP/1.1 100 Continue\r\n\r\n"), tooLarge, ResetSocket}},
		"and RST_STREAM with NO_ERROR": {H2Media, PeerScript{tooLarge, SendReset(http2.ErrCodeNo)}},
		"and RST_STREAM with CANCEL":   {H2Media, PeerScript{tooLarge, SendReset(http2.ErrCodeCancel)}},
		"and GOAWAY":                   {H2Media, PeerScript{tooLarge, GoAwayAfter(http2.ErrCodeNo), CloseSocket}},
	} {
		for kind, body := range map[string]func() io.Reader{
			"streamed":  func() io.Reader { return EndlessUpload{} },
			"in memory": func() io.Reader { return bytes.NewReader(LargeUpload) },
		} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				EachMedium(t, tc.media, func(t *testing.T, m Medium) {
					// The write and the read race, so one try shows little.
					for range 2 {
						p := StartPeer(t, m, append(PeerScript{TakeHead}, tc.then...))
						WantReply{Status: 413, Body: "stop"}.Check(t, p.Do(p.Request(http.MethodPost, "/", body())))
						p.WantArrivals("/", 0)
						p.Transport.Close()
					}
				})
			})
		}
	}
}

func TestEarlyResponseBodyCanBeReadAfterTheWriteFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H1Bubble, PeerScript{TakeHead, Say(wireTooLarge), CloseSocket})
		reply := p.RoundTrip(p.Request(http.MethodPost, "/", EndlessUpload{}))
		time.Sleep(10 * time.Second)
		WantReply{Status: 413, Body: "stop"}.Check(t, reply.Finish())
	})
}

// If the connection were reused, the next request would be read as the rest of the body.
func TestUnfinishedUploadEndsAnHTTP1Connection(t *testing.T) {
	EachMedium(t, H1Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeHead, AnswerWith(200, "early"), AwaitClose})
		body, feed := io.Pipe()
		defer feed.Close()
		WantReply{Body: "early"}.Check(t, p.Do(p.Request(http.MethodPost, "/", body)))
		p.WantNext(false)
	})
}

// The server may still be waiting for the body that it did not ask for.
func TestBodyWithheldAfterExpectIsNotReplacedByTheNextRequest(t *testing.T) {
	EachMedium(t, H1Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, PeerScript{TakeHead, AnswerWith(403, "no"), TakeBody, func(c *PeerConn) {
			if body := string(c.Request.Body); body != "" && body != "payload" {
				t.Errorf("the server took %q for the body", body)
			}
		}})
		p.Transport.ExpectContinueTimeout = time.Hour
		req := p.Request(http.MethodPost, "/", strings.NewReader("payload"))
		req.Header.Set("Expect", "100-continue")
		WantReply{Status: 403, Body: "no"}.Check(t, p.Do(req))
		WantReply{Body: "/next"}.Check(t, p.Do(p.Request(http.MethodPost, "/next", nil)))
	})
}

func TestUploadThatOutlastsItsResponse(t *testing.T) {
	for name, tc := range map[string]struct {
		medium   Medium
		status   int
		pause    time.Duration // of the upload, once the response has ended
		complete bool
	}{
		"HTTP/1 briefly":           {H1Bubble, 200, 40 * time.Millisecond, true},
		"HTTP/1 200 for very long": {H1Bubble, 200, 5 * time.Second, true},
		"HTTP/1 403 briefly":       {H1Bubble, 403, 40 * time.Millisecond, true},
		"HTTP/1 403 for long":      {H1Bubble, 403, 60 * time.Millisecond, false},
		"HTTP/2 403 for long":      {H2Bubble, 403, 60 * time.Millisecond, false},
		"HTTP/2 200 for very long": {H2Bubble, 200, 5 * time.Second, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, tc.medium, Driven)
				body, feed := io.Pipe()
				head := p.Open(p.Request(http.MethodPost, "/", body))
				c := p.Accept()
				c.Play(TakeHead, AnswerWith(tc.status, "early"))
				res := Await(t, head).Response
				defer res.Body.Close()
				fed := make(chan struct{})
				time.AfterFunc(tc.pause, func() {
					defer close(fed)
					io.WriteString(feed, "late")
					feed.Close()
				})
				Must(io.ReadAll(res.Body))
				Await(t, fed)
				if c.Play(TakeBody); c.Request.Complete != tc.complete {
					t.Errorf("the upload was complete: %v, want %v", c.Request.Complete, tc.complete)
				}
			})
		})
	}
}

func TestClosingTheResponseStopsAnHTTP2Upload(t *testing.T) {
	EachMedium(t, H2Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		body, feed := io.Pipe()
		defer feed.Close()
		reply := p.Start(p.Request(http.MethodPost, "/", body))
		c := p.Accept()
		c.Play(TakeHead, AnswerWith(200, "early"))
		WantReply{Body: "early"}.Check(t, Await(t, reply))
		if c.Play(TakeBody); c.Request.Complete {
			t.Error("the upload looks complete")
		}
	})
}

// Programs return a request's buffer to a pool once they have closed its response.
func TestBufferIsTheCallersAgainAfterClose(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		payload := make([]byte, len(LargeUpload))
		reply := p.Start(p.Request(http.MethodPost, "/", bytes.NewReader(payload)))
		c := p.Accept()
		c.Play(TakeHead, AnswerWith(200, "early"))
		WantReply{Body: "early"}.Check(t, Await(t, reply))
		for i := range payload {
			payload[i] = 'x'
		}
		if c.Play(TakeBody); c.Request.Complete || bytes.IndexByte(c.Request.Body, 'x') >= 0 {
			t.Error("the upload went on after Close")
		}
	})
}

// A handler that stops its producer on a refusal still wants to read why it was refused.
func TestRefusalOutlivesTheUploadsFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H2Bubble, Driven)
		body, feed := io.Pipe()
		head := p.Open(p.Request(http.MethodPost, "/", body))
		c := p.Accept()
		c.Play(TakeHead, SendHead(":status", "403"))
		reply := Await(t, head)
		feed.CloseWithError(errors.New("the producer was stopped"))
		Settle()
		c.Play(SendData("why"), EndStream)
		WantReply{Status: 403, Body: "why"}.Check(t, reply.Finish())
		if c.Play(TakeBody); c.Request.Complete {
			t.Error("the upload looks complete")
		}
	})
}

// A slowReader waits before its first read.
type slowReader struct {
	wait time.Duration
	io.Reader
}

func (r *slowReader) Read(p []byte) (int, error) {
	time.Sleep(r.wait)
	r.wait = 0
	return r.Reader.Read(p)
}

func TestBrokenUploadNeverLooksComplete(t *testing.T) {
	failure := errors.New("the disk failed")
	text := func(n int) io.Reader { return strings.NewReader(strings.Repeat("x", n)) }
	const wrongLength = "ContentLength=.* with Body length"
	for name, tc := range map[string]struct {
		media  []Medium
		length int64
		body   func() io.Reader
		err    string
	}{
		"read error":                     {AllMedia, -1, func() io.Reader { return io.MultiReader(text(10), iotest.ErrReader(failure)) }, failure.Error()},
		"read error with data":           {AllMedia, -1, func() io.Reader { return iotest.DataErrReader(io.MultiReader(text(10), iotest.ErrReader(failure))) }, failure.Error()},
		"read error at once":             {AllMedia, -1, func() io.Reader { return iotest.ErrReader(failure) }, failure.Error()},
		"read error after the last byte": {AllMedia, 10, func() io.Reader { return io.MultiReader(text(10), iotest.ErrReader(failure)) }, failure.Error()},
		"source cut short":               {AllMedia, -1, func() io.Reader { return io.MultiReader(text(10), iotest.ErrReader(io.ErrUnexpectedEOF)) }, "unexpected EOF"},
		"short":                          {AllMedia, 11, func() io.Reader { return Streamed(text(10)) }, wrongLength},
		"short in memory":                {AllMedia, 11, func() io.Reader { return text(10) }, wrongLength},
		"long":                           {AllMedia, 9, func() io.Reader { return Streamed(text(10)) }, wrongLength},
		"long in memory":                 {AllMedia, 9, func() io.Reader { return text(10) }, wrongLength},
		"long and large in memory":       {AllMedia, 1 << 20, func() io.Reader { return text(1<<20 + 1) }, wrongLength},
		"long by a read of its own":      {Bubbles, 1 << 16, func() io.Reader { return io.MultiReader(text(1<<16), text(1)) }, wrongLength},
		"checksum error after a pause": {Bubbles, 10, func() io.Reader {
			return io.MultiReader(text(10), &slowReader{900 * time.Millisecond, iotest.ErrReader(failure)})
		}, failure.Error()},
		"long after a pause": {Bubbles, 10, func() io.Reader { return io.MultiReader(text(10), &slowReader{40 * time.Millisecond, text(1)}) }, wrongLength},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, tc.media, func(t *testing.T, m Medium) {

				blameComplete := func(c *PeerConn) {
					if c.Request.Path == "/broken" && (c.Request.Complete || int64(len(c.Request.Body)) == tc.length) {
						t.Errorf("the server got a whole body of %d bytes", len(c.Request.Body))
					}
				}
				p := StartPeer(t, m).OnOtherConns(Forever(TakeRequest, blameComplete, AnswerHonestly))
				req := p.Request(http.MethodPost, "/broken", tc.body())
				req.ContentLength = tc.length
				WantReply{Error: tc.err}.Check(t, p.Do(req))
				p.WantHonest("/next")
			})
		})
	}
}

// An eofOnClose is a request body that blocks until it is closed, and then
// reports a clean end.
type eofOnClose struct {
	sent   io.Reader
	closed chan struct{}
}

func (b *eofOnClose) Read(p []byte) (int, error) {
	if n, _ := b.sent.Read(p); n > 0 {
		return n, nil
	}
	<-b.closed
	return 0, io.EOF
}

func (b *eofOnClose) Close() error {
	close(b.closed)
	return nil
}

func TestCancelledUploadNeverLooksComplete(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		body := &eofOnClose{strings.NewReader("part"), make(chan struct{})}
		req, cancel := p.Cancellable(http.MethodPost, "/", body)
		reply := p.Start(req)
		c := p.Accept()
		c.Play(TakeHead)
		cancel()
		WantCanceled(t, Await(t, reply))
		Await(t, body.closed)
		if c.Play(TakeBody); c.Request.Complete {
			t.Error("the upload looks complete")
		}
	})
}

// On a busy transport, the body's end comes before a watcher sees the cancel.
func TestUploadWhoseProducerStopsAtTheCancelNeverLooksComplete(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		const warmUps = 20
		p := StartPeer(t, m, append(slices.Repeat(PeerScript{ServeOne}, warmUps), HandOver))
		body, feed := io.Pipe()
		req, cancel := p.Cancellable(http.MethodPost, "/", body)
		for range warmUps {
			p.WantHonest("/warm")
		}
		reply := p.Start(req)
		io.WriteString(feed, "part")
		c := p.Accept()
		c.Play(TakeHead)
		cancel()
		feed.Close()
		WantCanceled(t, Await(t, reply))
		if c.Play(TakeBody); c.Request.Complete {
			t.Error("the upload looks complete")
		}
	})
}
