package exchange_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestRequestIsNotModified(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		f.Transport.DisableKeepAlives = true
		body := SpyOn("text")
		req := NewRequest(t, "POST", f.URL+"/a?b", body)
		req.Host, req.Header["lower"], req.Trailer = "", []string{" padded "}, http.Header{"Sum": {"1"}}
		before := req.Clone(req.Context())
		ReadBody(t, Must(f.Transport.RoundTrip(req)))
		body.AssertClosedOnce(t)
		if !reflect.DeepEqual(req, before) {
			t.Errorf("request = %+v, was %+v", req, before)
		}
	})
}

// Retry libraries hand out one seekable body again and again.
func TestUploadHasStoppedBeforeGetBodyIsCalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dropped, reading atomic.Bool
		f := NewMemFixture(t, H1, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == "PUT" && !dropped.Swap(true) {
				time.Sleep(1500 * time.Millisecond)
				c, _, _ := http.NewResponseController(w).Hijack()
				c.Close()
				return
			}
			ReplyDigest(w, r)
		})
		Get(t, f.Client, f.URL)
		source := strings.NewReader("12345")
		body := io.NopCloser(ReadFunc(func(p []byte) (int, error) {
			reading.Store(true)
			defer reading.Store(false)
			time.Sleep(time.Second)
			return source.Read(p[:1])
		}))
		req := NewRequest(t, "PUT", f.URL, body)
		req.Header.Set("Idempotency-Key", "1")
		req.GetBody = func() (io.ReadCloser, error) {
			AssertEqual(t, "a Read is running", reading.Load(), false)
			_, err := source.Seek(0, io.SeekStart)
			return body, err
		}
		AssertEqual(t, "upload", ReadBody(t, Send(t, f.Client, req)), DigestOf("12345"))
	})
}

func TestCloseInterruptsRead(t *testing.T) {
	for _, encoding := range []string{"identity", "gzip"} {
		t.Run(encoding, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				left := make(chan struct{})
				f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Content-Encoding", encoding)
					WriteNow(w, "")
					<-r.Context().Done()
					close(left)
				})
				res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
				for range 2 {
					time.AfterFunc(time.Second, func() { res.Body.Close() })
				}
				if _, err := io.ReadAll(res.Body); err == nil {
					t.Error("an interrupted body looked complete")
				}
				Await(t, left)
			})
		})
	}
}

func TestTLSConfigIsNotModified(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyProto)
		room := []string{"http/1.1", "spare", "spare"}
		f.Transport.TLSClientConfig.NextProtos = room[:1]
		before := f.Transport.TLSClientConfig.Clone()
		Get(t, f.Client, f.URL)
		AssertEqual(t, "NextProtos' array", room, []string{"http/1.1", "spare", "spare"})
		AssertEqual(t, "the configuration is as it was", reflect.DeepEqual(f.Transport.TLSClientConfig, before), true)
	}, HTTPS1, H2)
}

func TestClosingAnUnreadBodyDrainsInTheBackground(t *testing.T) {
	for name, c := range map[string]struct {
		delay     time.Duration
		size      int
		wantConns int32
	}{
		"soon and small": {40 * time.Millisecond, 200 << 10, 1},
		"late":           {60 * time.Millisecond, 1, 2},
		"large":          {40 * time.Millisecond, 400 << 10, 2},
	} {
		t.Run(name, func(t *testing.T) {
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				var conns atomic.Int32
				var finished atomic.Bool
				f := NewMemFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
					WriteNow(w, "start")
					time.Sleep(c.delay)
					finished.Store(true)
					w.Write(make([]byte, c.size))
				}, func(s *httptest.Server) {
					s.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context { conns.Add(1); return ctx }
				})
				ctx, cancel := context.WithCancel(t.Context())
				Send(t, f.Client, NewRequest(t, "GET", f.URL, nil).WithContext(ctx)).Body.Close()
				cancel()
				AssertEqual(t, "Close waited for the server", finished.Load(), false)
				Settle()
				Get(t, f.Client, f.URL)
				AssertEqual(t, "connections", conns.Load(), c.wantConns)
			}, H1, HTTPS1)
		})
	}
}

// A slowConn takes a moment over each long write, as TLS does to encrypt it.
type slowConn struct {
	net.Conn
	writing *atomic.Bool
}

func (c slowConn) Write(p []byte) (int, error) {
	if len(p) > 4<<10 {
		c.writing.Store(true)
		defer c.writing.Store(false)
		time.Sleep(10 * time.Millisecond)
	}
	return c.Conn.Write(p)
}

func TestBufferIsTheCallersAgainAfterAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var writing atomic.Bool
		p := StartPeer(t, H1Bubble, Driven)
		p.WrapConns(func(c net.Conn) net.Conn { return slowConn{c, &writing} })
		req, cancel := p.Cancellable(http.MethodPost, "/", bytes.NewReader(LargeUpload))
		time.AfterFunc(5*time.Millisecond, cancel)
		WantCanceled(t, p.Do(req))
		AssertEqual(t, "the buffer is being written", writing.Load(), false)
		time.Sleep(time.Second)
	})
}

func TestBufferIsTheCallersAgainAfterClosingAnEmptyResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := StartPeer(t, H1Bubble, PeerScript{acceptAtTheHead(""), HandOver})
		payload := make([]byte, len(LargeUpload))
		res := p.RoundTrip(p.Request(http.MethodPost, "/", bytes.NewReader(payload))).Response
		AssertErrorText(t, res.Body.Close(), "before the whole request body had been sent")
		payload[len(payload)-1] = 'x'
		c := p.Accept()
		c.Play(TakeBody)
		AssertEqual(t, "the upload looks complete", c.Request.Complete, false)
	})
}
