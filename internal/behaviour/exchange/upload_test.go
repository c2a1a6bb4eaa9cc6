package exchange_test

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

	. "github.com/sluice/sluice/internal/testkit"
)

func TestUploadSources(t *testing.T) {
	data := Noise(1<<20 + 1)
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
		"sized stream":    {func(_ *testing.T, s string) io.Reader { return iotest.HalfReader(SpyOn(s)) }, true},
		"unsized stream":  {func(_ *testing.T, s string) io.Reader { return SpyOn(s) }, false},
		"EOF beside data": {func(_ *testing.T, s string) io.Reader { return iotest.DataErrReader(SpyOn(s)) }, false},
		"sized file":      {fileHolding, true},
		"unsized file":    {fileHolding, false},
	}
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Declared", fmt.Sprint(r.ContentLength))
			ReplyDigest(w, r)
		})
		for name, source := range sources {
			for _, size := range []int{1, 4 << 10, 16 << 10, 64<<10 + 1, len(data)} {
				body := source.open(t, prefix+data[:size])
				ReadExactly(t, body, prefix)
				req := NewRequest(t, "PUT", f.URL, body)
				length := int64(-1)
				if source.declared {
					length, req.ContentLength = int64(size), int64(size)
				}
				res := Send(t, f.Client, req)
				AssertEqual(t, name, ReadBody(t, res), DigestOf(data[:size]))
				AssertEqual(t, name+": declared length", res.Header.Get("Declared"), fmt.Sprint(length))
			}
		}
	})
}

func fileHolding(t *testing.T, text string) io.Reader {
	path := filepath.Join(t.TempDir(), "upload")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	file := Must(os.Open(path))
	t.Cleanup(func() { file.Close() })
	return file
}

// Middleware replaces Body and leaves GetBody as it was.
func TestUploadSendsBodyRatherThanGetBody(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		req := NewRequest(t, "POST", f.URL, strings.NewReader("before"))
		body := SpyOn("after!")
		req.Body = body
		AssertEqual(t, "upload", ReadBody(t, Send(t, f.Client, req)), DigestOf("after!"))
		body.AssertClosedOnce(t)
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
		p := StartPeer(t, H1Bubble)
		var writes atomic.Int32
		p.WrapConns(func(c net.Conn) net.Conn { return writeCounter{c, &writes} })
		req := p.Request(http.MethodPost, "/", strings.NewReader("payload"))
		req.Body = &SpyBody{Reader: req.Body}
		WantReply{Body: "/payload"}.Check(t, p.Do(req))
		AssertEqual(t, "writes", writes.Load(), 1)
	})
}

func TestHeadDoesNotWaitForAWrappedBodyThatBlocks(t *testing.T) {
	EachMedium(t, H1Media, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		req := p.Request(http.MethodPost, "/", strings.NewReader("payload"))
		var feed *io.PipeWriter
		req.Body, feed = io.Pipe()
		reply := p.Start(req)
		c := p.Accept()
		c.Play(TakeHead)
		io.WriteString(feed, "payload")
		c.Play(TakeBody) // nor do the last bytes wait for long
		feed.Close()
		c.Play(AnswerHonestly)
		WantReply{Body: "/payload"}.Check(t, Await(t, reply))
	})
}

func TestHeadDoesNotWaitForAWrappedBodysEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H1Bubble)
		req := p.Request(http.MethodPost, "/", strings.NewReader("payload"))
		req.Body = io.NopCloser(io.MultiReader(req.Body, &slowReader{time.Second, http.NoBody}))
		reply := p.Start(req)
		time.Sleep(2 * time.Millisecond)
		p.WantArrivals("/", 0)
		WantReply{Body: "/payload"}.Check(t, Await(t, reply))
		time.Sleep(time.Second)
	})
}

func TestBytesThatComeBeforeAHeldHeadAreNotItsAnswer(t *testing.T) {
	for _, stray := range []string{WireOK, WireTimeout} {
		synctest.Test(t, func(t *testing.T) {
			pause := func(*PeerConn) { time.Sleep(100 * time.Microsecond) }
			p := StartPeer(t, H1Bubble, PeerScript{ServeOne, pause, Say(stray)})
			p.WantHonest("/warm")
			req := p.Request(http.MethodPost, "/", strings.NewReader("payload"))
			req.Body = io.NopCloser(&slowReader{500 * time.Microsecond, req.Body})
			WantReply{Body: "/payload"}.Check(t, p.Do(req))
			p.WantArrivals("/", 1)
		})
	}
}

// Servers reject a chunked GET, so an empty body of unknown length must go as none.
func TestEmptyStreamedBodyOnGETIsNotChunked(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "%v %s", r.TransferEncoding, Must(io.ReadAll(r.Body)))
		})
		for text, want := range map[string]string{"": "[] ", "query": "[chunked] query"} {
			body := SpyOn(text)
			AssertEqual(t, "request", ReadBody(t, Send(t, f.Client, NewRequest(t, "GET", f.URL, body))), want)
			body.AssertClosedOnce(t)
		}
	}, H1, HTTPS1)
}

func TestUploadOfTheWrongLengthFails(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		var complete Journal
		f := NewMemFixture(t, m, func(_ http.ResponseWriter, r *http.Request) {
			if body, err := io.ReadAll(r.Body); err == nil && r.Method == "POST" {
				complete.Add("%d bytes", len(body))
			}
		})
		for _, size := range []int{10, 200_000} {
			for _, surplus := range []int{-1, 1} {
				for _, body := range []io.Reader{strings.NewReader(Noise(size + surplus)), SpyOn(Noise(size + surplus))} {
					req := NewRequest(t, "POST", f.URL, body)
					req.ContentLength = int64(size)
					AssertErrorText(t, RoundTripError(t, f.Transport, req), "ContentLength")
					Get(t, f.Client, f.URL)
				}
			}
		}
		AssertEqual(t, "uploads that looked complete", complete.All(), nil)
	})
}

func TestUploadReadErrorReachesTheCaller(t *testing.T) {
	broken := errors.New("the disk is gone")
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyDigest)
		for _, before := range []int{0, 10, 200_000} {
			for _, length := range []int64{-1, 300_000} {
				body := &SpyBody{Reader: io.MultiReader(strings.NewReader(Noise(before)), iotest.ErrReader(broken))}
				req := NewRequest(t, "POST", f.URL, body)
				req.ContentLength = length
				if err := RoundTripError(t, f.Transport, req); !errors.Is(err, broken) {
					t.Errorf("after %d of %d bytes: error = %v, want the body's", before, length, err)
				}
				body.AssertClosedOnce(t)
			}
		}
	})
}

func TestUploadThatDeclaresTheLargestLengthFails(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyDigest)
		req := NewRequest(t, "POST", f.URL, SpyOn("text"))
		req.ContentLength = math.MaxInt64
		AssertErrorText(t, RoundTripError(t, f.Transport, req), "with Body length 4")
	})
}

// The kernel's error for a file must not pass for the socket's, which would
// leave client and server waiting for each other.
func TestUploadOfAnUnreadableFileFails(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		path := fileHolding(t, "text").(*os.File).Name()
		req := NewRequest(t, "PUT", f.URL, Must(os.OpenFile(path, os.O_WRONLY, 0)))
		req.ContentLength = 4
		AssertErrorText(t, Await(t, FetchInBackground(f.Client, req)), "read "+path)
	})
}

func TestRequestTrailers(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, fmt.Sprint(r.Trailer), " ", string(Must(io.ReadAll(r.Body))), " ", r.Trailer)
		})
		for _, text := range []string{"", "text"} {
			trailer := http.Header{"Sum": nil, "Early": {"1"}}
			setAtEOF := ReadFunc(func([]byte) (int, error) {
				trailer["Sum"] = []string{"a", "b"}
				return 0, io.EOF
			})
			req := NewRequest(t, "POST", f.URL, io.MultiReader(strings.NewReader(text), setAtEOF))
			req.Trailer = trailer
			AssertEqual(t, "request", ReadBody(t, Send(t, f.Client, req)), "map[Early:[] Sum:[]] "+text+" map[Early:[1] Sum:[a b]]")
		}
	})
}

func TestFullDuplex(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, EchoAsItComes)
		for _, length := range []int64{-1, int64(len("pingpong"))} {
			source, upload := io.Pipe()
			req := NewRequest(t, "POST", f.URL, source)
			req.ContentLength = length
			res := Send(t, f.Client, req) // before the body has a byte
			for _, word := range []string{"ping", "pong"} {
				io.WriteString(upload, word)
				ReadExactly(t, res.Body, word)
			}
			upload.Close()
			AssertEqual(t, "rest", ReadBody(t, res), "")
		}
	})
}

// The body is more than the pipe and the windows hold, so neither side can finish alone.
func TestLargeEchoDoesNotDeadlock(t *testing.T) {
	data := Noise(3 << 20)
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, EchoAsItComes)
		echoed := ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", f.URL, strings.NewReader(data))))
		AssertEqual(t, "the echo is whole", echoed == data, true)
	})
}

// A body that usually goes in one write with its head must not, if that write could block.
func TestSmallSendBufferDoesNotDeadlock(t *testing.T) {
	// The server sends more than its buffer holds before it reads. Unlike TCP's,
	// the bytes in a Unix socket count against the sender's buffer until they are read.
	data, greeting := Noise(60<<10), Noise(4<<20)
	l := ListenUnix(t)
	f := NewFixture(t, H1, func(w http.ResponseWriter, r *http.Request) {
		http.NewResponseController(w).EnableFullDuplex()
		WriteNow(w, greeting)
		ReplyDigest(w, r)
	}, OnListener(l))
	f.Transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
		c := Must(net.DialUnix("unix", nil, l.Addr().(*net.UnixAddr)))
		return c, c.SetWriteBuffer(4 << 10)
	}
	f.Client.Timeout = Watchdog
	got := ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", "http://example.test", strings.NewReader(data))))
	AssertEqual(t, "the answer is whole", got == greeting+DigestOf(data), true)
}

// Hand-written retry loops send one request again without rewinding it. On a
// warm connection net/http notices the spent body and turns to GetBody.
func TestRequestFromNewRequestCanBeSentAgain(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		for _, body := range []io.Reader{strings.NewReader("text"), bytes.NewBufferString("text")} {
			req := NewRequest(t, "POST", f.URL, body)
			for range 2 {
				AssertEqual(t, "upload", ReadBody(t, Send(t, f.Client, req)), DigestOf("text"))
			}
		}
	})
}
