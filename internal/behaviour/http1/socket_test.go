//go:build unix

package http1_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// A seeThroughConn is a wrapper that offers what it wraps.
type seeThroughConn struct{ net.Conn }

func (c seeThroughConn) NetConn() net.Conn { return c.Conn }

// dialBlocking leaves its sockets as a call of File().Fd() does.
func dialBlocking(wrapped bool) DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		Must(c.(*net.TCPConn).SyscallConn()).Control(func(fd uintptr) { syscall.SetNonblock(int(fd), false) })
		if wrapped {
			c = seeThroughConn{c}
		}
		return c, nil
	}
}

func largeFile(t *testing.T) *os.File {
	f := Must(os.Create(filepath.Join(t.TempDir(), "upload")))
	f.Truncate(int64(len(LargeUpload)))
	return f
}

func TestBlockingSocketCanBeCancelled(t *testing.T) {
	for name, body := range map[string]func(*testing.T) io.Reader{
		"read":     func(*testing.T) io.Reader { return nil },
		"write":    func(*testing.T) io.Reader { return io.LimitReader(EndlessUpload{}, int64(len(LargeUpload))) },
		"sendfile": func(t *testing.T) io.Reader { return largeFile(t) },
	} {
		for kind, wrapped := range map[string]bool{"bare": false, "wrapped": true} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				EachMode(t, func(t *testing.T, m Mode) {
					p := StartPeer(t, Medium{Mode: m, Carrier: BareSocket}, PeerScript{ServeOne, TakeHead, HandOver})
					p.Transport.DialContext = dialBlocking(wrapped)
					p.WantHonest("/warm")
					req, cancel := p.Cancellable(http.MethodPost, "/", body(t))
					if req.Body != nil {
						req.ContentLength = int64(len(LargeUpload))
					}
					reply := p.Start(req)
					p.Accept()
					runtime.GC() // which waits for a goroutine in a raw system call
					cancel()
					WantCanceled(t, Await(t, reply))
					Eventually(t, "the connection to close", func() bool { return p.Transport.Stats().Total.HTTP1.Active == 0 })
				}, H1, HTTPS1)
			})
		}
	}
}

// The kernel wakes the writer far less often than the timeout.
func TestSlowlyReadUploadOutlastsBodyIdleTimeout(t *testing.T) {
	if runtime.GOOS != "linux" && runtime.GOOS != "darwin" {
		t.Skip("the socket's queue is unknown here")
	}
	for name, body := range map[string]func(*testing.T) io.Reader{
		"write":    func(*testing.T) io.Reader { return bytes.NewReader(LargeUpload) },
		"sendfile": func(t *testing.T) io.Reader { return largeFile(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := NewFixture(t, H1, func(w http.ResponseWriter, r *http.Request) {
				for range 60 {
					io.CopyN(io.Discard, r.Body, 32<<10)
					time.Sleep(50 * time.Millisecond)
				}
				io.Copy(io.Discard, r.Body)
				ReplyOK(w, r)
			})
			f.Transport.BodyIdleTimeout = time.Second
			req := NewRequest(t, "POST", f.URL, body(t))
			req.ContentLength = int64(len(LargeUpload))
			AssertEqual(t, "response", ReadBody(t, Send(t, f.Client, req)), "ok")
		})
	}
}
