package sluice_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

func TestUploadSources(t *testing.T) {
	data := noise(1<<20 + 1)
	// Each source has lost a prefix, which must not be sent.
	const prefix = "skip"
	sources := map[string]struct {
		open     func(t *testing.T, text string) io.Reader
		declared bool
	}{
		"strings.Reader":  {func(_ *testing.T, s string) io.Reader { return strings.NewReader(s) }, true},
		"bytes.Reader":    {func(_ *testing.T, s string) io.Reader { return bytes.NewReader([]byte(s)) }, true},
		"bytes.Buffer":    {func(_ *testing.T, s string) io.Reader { return bytes.NewBufferString(s) }, true},
		"unsized memory":  {func(_ *testing.T, s string) io.Reader { return io.NopCloser(strings.NewReader(s)) }, false},
		"sized stream":    {func(_ *testing.T, s string) io.Reader { return iotest.HalfReader(spyOn(s)) }, true},
		"unsized stream":  {func(_ *testing.T, s string) io.Reader { return spyOn(s) }, false},
		"EOF beside data": {func(_ *testing.T, s string) io.Reader { return iotest.DataErrReader(spyOn(s)) }, false},
		"sized file":      {fileHolding, true},
		"unsized file":    {fileHolding, false},
	}
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Declared", fmt.Sprint(r.ContentLength))
			replyDigest(w, r)
		})
		for name, source := range sources {
			for _, size := range []int{1, 4 << 10, 16 << 10, 64<<10 + 1, len(data)} {
				body := source.open(t, prefix+data[:size])
				readExactly(t, body, prefix)
				req := newRequest(t, "PUT", f.url, body)
				length := int64(-1)
				if source.declared {
					length, req.ContentLength = int64(size), int64(size)
				}
				res := send(t, f.client, req)
				assertEqual(t, name, readBody(t, res), digestOf(data[:size]))
				assertEqual(t, name+": declared length", res.Header.Get("Declared"), fmt.Sprint(length))
			}
		}
	})
}

func fileHolding(t *testing.T, text string) io.Reader {
	path := filepath.Join(t.TempDir(), "upload")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	file := must(os.Open(path))
	t.Cleanup(func() { file.Close() })
	return file
}

// Middleware replaces Body and leaves GetBody as it was.
func TestUploadSendsBodyRatherThanGetBody(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		req := newRequest(t, "POST", f.url, strings.NewReader("before"))
		body := spyOn("after!")
		req.Body = body
		assertEqual(t, "upload", readBody(t, send(t, f.client, req)), digestOf("after!"))
		body.assertClosedOnce(t)
	})
}

type writeCounter struct {
	net.Conn
	writes *atomic.Int32
}

func (c writeCounter) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

func TestShortWrappedBodySharesAWriteWithItsHead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h1Bubble)
		var writes atomic.Int32
		p.wrapConns(func(c net.Conn) net.Conn { return writeCounter{c, &writes} })
		req := p.request(http.MethodPost, "/", strings.NewReader("payload"))
		req.Body = &spyBody{Reader: req.Body}
		wantReply{Body: "/payload"}.check(t, p.do(req))
		assertEqual(t, "writes", writes.Load(), 1)
	})
}

func TestHeadDoesNotWaitForAWrappedBodyThatBlocks(t *testing.T) {
	eachMedium(t, h1Media, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		req := p.request(http.MethodPost, "/", strings.NewReader("payload"))
		var feed *io.PipeWriter
		req.Body, feed = io.Pipe()
		reply := p.start(req)
		c := p.accept()
		c.play(takeHead)
		io.WriteString(feed, "payload")
		c.play(takeBody) // nor do the last bytes wait for long
		feed.Close()
		c.play(answerHonestly)
		wantReply{Body: "/payload"}.check(t, await(t, reply))
	})
}

func TestHeadDoesNotWaitForAWrappedBodysEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h1Bubble)
		req := p.request(http.MethodPost, "/", strings.NewReader("payload"))
		req.Body = io.NopCloser(io.MultiReader(req.Body, &slowReader{time.Second, http.NoBody}))
		reply := p.start(req)
		time.Sleep(2 * time.Millisecond)
		p.wantArrivals("/", 0)
		wantReply{Body: "/payload"}.check(t, await(t, reply))
		time.Sleep(time.Second)
	})
}

func TestBytesThatComeBeforeAHeldHeadAreNotItsAnswer(t *testing.T) {
	for _, stray := range []string{wireOK, wireTimeout} {
		synctest.Test(t, func(t *testing.T) {
			pause := func(*peerConn) { time.Sleep(100 * time.Microsecond) }
			p := startPeer(t, h1Bubble, peerScript{serveOne, pause, say(stray)})
			p.wantHonest("/warm")
			req := p.request(http.MethodPost, "/", strings.NewReader("payload"))
			req.Body = io.NopCloser(&slowReader{500 * time.Microsecond, req.Body})
			wantReply{Body: "/payload"}.check(t, p.do(req))
			p.wantArrivals("/", 1)
		})
	}
}

// Servers reject a chunked GET, so an empty body of unknown length must go as none.
func TestEmptyStreamedBodyOnGETIsNotChunked(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "%v %s", r.TransferEncoding, must(io.ReadAll(r.Body)))
		})
		for text, want := range map[string]string{"": "[] ", "query": "[chunked] query"} {
			body := spyOn(text)
			assertEqual(t, "request", readBody(t, send(t, f.client, newRequest(t, "GET", f.url, body))), want)
			body.assertClosedOnce(t)
		}
	}, h1, https1)
}

func TestUploadOfTheWrongLengthFails(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		var complete journal
		f := newMemFixture(t, m, func(_ http.ResponseWriter, r *http.Request) {
			if body, err := io.ReadAll(r.Body); err == nil && r.Method == "POST" {
				complete.add("%d bytes", len(body))
			}
		})
		for _, size := range []int{10, 200_000} {
			for _, surplus := range []int{-1, 1} {
				for _, body := range []io.Reader{strings.NewReader(noise(size + surplus)), spyOn(noise(size + surplus))} {
					req := newRequest(t, "POST", f.url, body)
					req.ContentLength = int64(size)
					assertErrorText(t, roundTripError(t, f.tr, req), "ContentLength")
					get(t, f.client, f.url)
				}
			}
		}
		assertEqual(t, "uploads that looked complete", complete.all(), nil)
	})
}

func TestUploadReadErrorReachesTheCaller(t *testing.T) {
	broken := errors.New("the disk is gone")
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyDigest)
		for _, before := range []int{0, 10, 200_000} {
			for _, length := range []int64{-1, 300_000} {
				body := &spyBody{Reader: io.MultiReader(strings.NewReader(noise(before)), iotest.ErrReader(broken))}
				req := newRequest(t, "POST", f.url, body)
				req.ContentLength = length
				if err := roundTripError(t, f.tr, req); !errors.Is(err, broken) {
					t.Errorf("after %d of %d bytes: error = %v, want the body's", before, length, err)
				}
				body.assertClosedOnce(t)
			}
		}
	})
}

func TestUploadThatDeclaresTheLargestLengthFails(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyDigest)
		req := newRequest(t, "POST", f.url, spyOn("text"))
		req.ContentLength = math.MaxInt64
		assertErrorText(t, roundTripError(t, f.tr, req), "with Body length 4")
	})
}

// The kernel's error for a file must not pass for the socket's, which would
// leave client and server waiting for each other.
func TestUploadOfAnUnreadableFileFails(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		path := fileHolding(t, "text").(*os.File).Name()
		req := newRequest(t, "PUT", f.url, must(os.OpenFile(path, os.O_WRONLY, 0)))
		req.ContentLength = 4
		assertErrorText(t, await(t, fetchInBackground(f.client, req)), "read "+path)
	})
}

func TestRequestTrailers(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, fmt.Sprint(r.Trailer), " ", string(must(io.ReadAll(r.Body))), " ", r.Trailer)
		})
		for _, text := range []string{"", "text"} {
			trailer := http.Header{"Sum": nil, "Early": {"1"}}
			setAtEOF := readFunc(func([]byte) (int, error) {
				trailer["Sum"] = []string{"a", "b"}
				return 0, io.EOF
			})
			req := newRequest(t, "POST", f.url, io.MultiReader(strings.NewReader(text), setAtEOF))
			req.Trailer = trailer
			assertEqual(t, "request", readBody(t, send(t, f.client, req)), "map[Early:[] Sum:[]] "+text+" map[Early:[1] Sum:[a b]]")
		}
	})
}

func TestFullDuplex(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, echoAsItComes)
		for _, length := range []int64{-1, int64(len("pingpong"))} {
			source, upload := io.Pipe()
			req := newRequest(t, "POST", f.url, source)
			req.ContentLength = length
			res := send(t, f.client, req) // before the body has a byte
			for _, word := range []string{"ping", "pong"} {
				io.WriteString(upload, word)
				readExactly(t, res.Body, word)
			}
			upload.Close()
			assertEqual(t, "rest", readBody(t, res), "")
		}
	})
}

// The body is more than the pipe and the windows hold, so neither side can finish alone.
func TestLargeEchoDoesNotDeadlock(t *testing.T) {
	data := noise(3 << 20)
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, echoAsItComes)
		echoed := readBody(t, send(t, f.client, newRequest(t, "POST", f.url, strings.NewReader(data))))
		assertEqual(t, "the echo is whole", echoed == data, true)
	})
}

// A body that usually goes in one write with its head must not, if that write could block.
func TestSmallSendBufferDoesNotDeadlock(t *testing.T) {
	// The server sends more than its buffer holds before it reads. Unlike TCP's,
	// the bytes in a Unix socket count against the sender's buffer until they are read.
	data, greeting := noise(60<<10), noise(4<<20)
	l := listenUnix(t)
	f := newFixture(t, h1, func(w http.ResponseWriter, r *http.Request) {
		http.NewResponseController(w).EnableFullDuplex()
		writeNow(w, greeting)
		replyDigest(w, r)
	}, onListener(l))
	f.tr.DialContext = func(context.Context, string, string) (net.Conn, error) {
		c := must(net.DialUnix("unix", nil, l.Addr().(*net.UnixAddr)))
		return c, c.SetWriteBuffer(4 << 10)
	}
	f.client.Timeout = watchdog
	got := readBody(t, send(t, f.client, newRequest(t, "POST", "http://example.test", strings.NewReader(data))))
	assertEqual(t, "the answer is whole", got == greeting+digestOf(data), true)
}

func echoAsItComes(w http.ResponseWriter, r *http.Request) {
	http.NewResponseController(w).EnableFullDuplex()
	writeNow(w, "")
	buf := make([]byte, 32<<10)
	for {
		n, err := r.Body.Read(buf)
		writeNow(w, string(buf[:n]))
		if err != nil {
			return
		}
	}
}

// Hand-written retry loops send one request again without rewinding it. On a
// warm connection net/http notices the spent body and turns to GetBody.
func TestRequestFromNewRequestCanBeSentAgain(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		for _, body := range []io.Reader{strings.NewReader("text"), bytes.NewBufferString("text")} {
			req := newRequest(t, "POST", f.url, body)
			for range 2 {
				assertEqual(t, "upload", readBody(t, send(t, f.client, req)), digestOf("text"))
			}
		}
	})
}
