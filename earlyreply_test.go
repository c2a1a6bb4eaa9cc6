package sluice_test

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
)

const wireTooLarge = "HTTP/1.1 413 Content Too Large\r\nContent-Length: 4\r\n\r\nstop"

func TestEarlyResponseReachesTheCaller(t *testing.T) {
	tooLarge := answerWith(413, "stop")
	for name, tc := range map[string]struct {
		media []medium
		then  peerScript
	}{
		"and the server closes":        {allMedia, peerScript{tooLarge, closeSocket}},
		"and the server resets":        {allMedia, peerScript{tooLarge, resetSocket}},
		"and the server stops reading": {allMedia, peerScript{tooLarge, handOver}},
		"and the server reads on":      {slices.Concat(h1Sockets, h2Media), peerScript{tooLarge, awaitClose}},
		"after a 100":                  {h1Media, peerScript{say("HTTP/1.1 100 Continue\r\n\r\n"), tooLarge, resetSocket}},
		"and RST_STREAM with NO_ERROR": {h2Media, peerScript{tooLarge, sendReset(http2.ErrCodeNo)}},
		"and RST_STREAM with CANCEL":   {h2Media, peerScript{tooLarge, sendReset(http2.ErrCodeCancel)}},
		"and GOAWAY":                   {h2Media, peerScript{tooLarge, goAwayAfter(http2.ErrCodeNo), closeSocket}},
	} {
		for kind, body := range map[string]func() io.Reader{
			"streamed":  func() io.Reader { return endlessUpload{} },
			"in memory": func() io.Reader { return bytes.NewReader(largeUpload) },
		} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				eachMedium(t, tc.media, func(t *testing.T, m medium) {
					// The write and the read race, so one try shows little.
					for range 2 {
						p := startPeer(t, m, append(peerScript{takeHead}, tc.then...))
						wantReply{Status: 413, Body: "stop"}.check(t, p.do(p.request(http.MethodPost, "/", body())))
						p.wantArrivals("/", 0)
						p.tr.Close()
					}
				})
			})
		}
	}
}

// largeUpload is more than a socket's buffers hold.
var largeUpload = make([]byte, 16<<20)

func TestEarlyResponseBodyCanBeReadAfterTheWriteFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h1Bubble, peerScript{takeHead, say(wireTooLarge), closeSocket})
		reply := p.roundTrip(p.request(http.MethodPost, "/", endlessUpload{}))
		time.Sleep(10 * time.Second)
		wantReply{Status: 413, Body: "stop"}.check(t, reply.finish())
	})
}

// If the connection were reused, the next request would be read as the rest of the body.
func TestUnfinishedUploadEndsAnHTTP1Connection(t *testing.T) {
	eachMedium(t, h1Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeHead, answerWith(200, "early"), awaitClose})
		body, feed := io.Pipe()
		defer feed.Close()
		wantReply{Body: "early"}.check(t, p.do(p.request(http.MethodPost, "/", body)))
		p.wantNext(false)
	})
}

// The server may still be waiting for the body that it did not ask for.
func TestBodyWithheldAfterExpectIsNotReplacedByTheNextRequest(t *testing.T) {
	eachMedium(t, h1Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, peerScript{takeHead, answerWith(403, "no"), takeBody, func(c *peerConn) {
			if body := string(c.req.body); body != "" && body != "payload" {
				t.Errorf("the server took %q for the body", body)
			}
		}})
		p.tr.ExpectContinueTimeout = time.Hour
		req := p.request(http.MethodPost, "/", strings.NewReader("payload"))
		req.Header.Set("Expect", "100-continue")
		wantReply{Status: 403, Body: "no"}.check(t, p.do(req))
		wantReply{Body: "/next"}.check(t, p.do(p.request(http.MethodPost, "/next", nil)))
	})
}

func TestUploadThatOutlastsItsResponse(t *testing.T) {
	for name, tc := range map[string]struct {
		medium   medium
		status   int
		pause    time.Duration // of the upload, once the response has ended
		complete bool
	}{
		"HTTP/1 briefly":           {h1Bubble, 200, 40 * time.Millisecond, true},
		"HTTP/1 for long":          {h1Bubble, 200, 60 * time.Millisecond, false},
		"HTTP/2 403 for long":      {h2Bubble, 403, 60 * time.Millisecond, false},
		"HTTP/2 200 for very long": {h2Bubble, 200, 5 * time.Second, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := startPeer(t, tc.medium, driven)
				body, feed := io.Pipe()
				head := p.open(p.request(http.MethodPost, "/", body))
				c := p.accept()
				c.play(takeHead, answerWith(tc.status, "early"))
				res := await(t, head).res
				defer res.Body.Close()
				fed := make(chan struct{})
				time.AfterFunc(tc.pause, func() {
					defer close(fed)
					io.WriteString(feed, "late")
					feed.Close()
				})
				must(io.ReadAll(res.Body))
				await(t, fed)
				if c.play(takeBody); c.req.complete != tc.complete {
					t.Errorf("the upload was complete: %v, want %v", c.req.complete, tc.complete)
				}
			})
		})
	}
}

func TestClosingTheResponseStopsAnHTTP2Upload(t *testing.T) {
	eachMedium(t, h2Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		body, feed := io.Pipe()
		defer feed.Close()
		reply := p.start(p.request(http.MethodPost, "/", body))
		c := p.accept()
		c.play(takeHead, answerWith(200, "early"))
		wantReply{Body: "early"}.check(t, await(t, reply))
		if c.play(takeBody); c.req.complete {
			t.Error("the upload looks complete")
		}
	})
}

// Programs return a request's buffer to a pool once they have closed its response.
func TestBufferIsTheCallersAgainAfterClose(t *testing.T) {
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		payload := make([]byte, len(largeUpload))
		reply := p.start(p.request(http.MethodPost, "/", bytes.NewReader(payload)))
		c := p.accept()
		c.play(takeHead, answerWith(200, "early"))
		wantReply{Body: "early"}.check(t, await(t, reply))
		for i := range payload {
			payload[i] = 'x'
		}
		if c.play(takeBody); c.req.complete || bytes.IndexByte(c.req.body, 'x') >= 0 {
			t.Error("the upload went on after Close")
		}
	})
}

// A handler that stops its producer on a refusal still wants to read why it was refused.
func TestRefusalOutlivesTheUploadsFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h2Bubble, driven)
		body, feed := io.Pipe()
		head := p.open(p.request(http.MethodPost, "/", body))
		c := p.accept()
		c.play(takeHead, sendHead(":status", "403"))
		reply := await(t, head)
		feed.CloseWithError(errors.New("the producer was stopped"))
		settle()
		c.play(sendData("why"), endStream)
		wantReply{Status: 403, Body: "why"}.check(t, reply.finish())
		if c.play(takeBody); c.req.complete {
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
		media  []medium
		length int64
		body   func() io.Reader
		err    string
	}{
		"read error":                     {allMedia, -1, func() io.Reader { return io.MultiReader(text(10), iotest.ErrReader(failure)) }, failure.Error()},
		"read error with data":           {allMedia, -1, func() io.Reader { return iotest.DataErrReader(io.MultiReader(text(10), iotest.ErrReader(failure))) }, failure.Error()},
		"read error at once":             {allMedia, -1, func() io.Reader { return iotest.ErrReader(failure) }, failure.Error()},
		"read error after the last byte": {allMedia, 10, func() io.Reader { return io.MultiReader(text(10), iotest.ErrReader(failure)) }, failure.Error()},
		"source cut short":               {allMedia, -1, func() io.Reader { return io.MultiReader(text(10), iotest.ErrReader(io.ErrUnexpectedEOF)) }, "unexpected EOF"},
		"short":                          {allMedia, 11, func() io.Reader { return streamed(text(10)) }, wrongLength},
		"short in memory":                {allMedia, 11, func() io.Reader { return text(10) }, wrongLength},
		"long":                           {allMedia, 9, func() io.Reader { return streamed(text(10)) }, wrongLength},
		"long in memory":                 {allMedia, 9, func() io.Reader { return text(10) }, wrongLength},
		"long and large in memory":       {allMedia, 1 << 20, func() io.Reader { return text(1<<20 + 1) }, wrongLength},
		"long by a read of its own":      {bubbles, 1 << 16, func() io.Reader { return io.MultiReader(text(1<<16), text(1)) }, wrongLength},
		"long after a pause":             {bubbles, 10, func() io.Reader { return io.MultiReader(text(10), &slowReader{40 * time.Millisecond, text(1)}) }, wrongLength},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, tc.media, func(t *testing.T, m medium) {

				blameComplete := func(c *peerConn) {
					if c.req.path == "/broken" && (c.req.complete || int64(len(c.req.body)) == tc.length) {
						t.Errorf("the server got a whole body of %d bytes", len(c.req.body))
					}
				}
				p := startPeer(t, m).onOtherConns(forever(takeRequest, blameComplete, answerHonestly))
				req := p.request(http.MethodPost, "/broken", tc.body())
				req.ContentLength = tc.length
				wantReply{Error: tc.err}.check(t, p.do(req))
				p.wantHonest("/next")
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
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		body := &eofOnClose{strings.NewReader("part"), make(chan struct{})}
		req, cancel := p.cancellable(http.MethodPost, "/", body)
		reply := p.start(req)
		c := p.accept()
		c.play(takeHead)
		cancel()
		wantCanceled(t, await(t, reply))
		await(t, body.closed)
		if c.play(takeBody); c.req.complete {
			t.Error("the upload looks complete")
		}
	})
}

// On a busy transport, the body's end comes before a watcher sees the cancel.
func TestUploadWhoseProducerStopsAtTheCancelNeverLooksComplete(t *testing.T) {
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		const warmUps = 20
		p := startPeer(t, m, append(slices.Repeat(peerScript{serveOne}, warmUps), handOver))
		body, feed := io.Pipe()
		req, cancel := p.cancellable(http.MethodPost, "/", body)
		for range warmUps {
			p.wantHonest("/warm")
		}
		reply := p.start(req)
		io.WriteString(feed, "part")
		c := p.accept()
		c.play(takeHead)
		cancel()
		feed.Close()
		wantCanceled(t, await(t, reply))
		if c.play(takeBody); c.req.complete {
			t.Error("the upload looks complete")
		}
	})
}
