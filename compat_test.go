package sluice_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"reflect"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
)

// These tests hold the error values, phrases and habits of http.Transport that
// widely used libraries depend on.

// assertErrorType requires err itself, not something that it wraps, to be an E.
func assertErrorType[E error](t *testing.T, err error) E {
	t.Helper()
	typed, ok := err.(E)
	if !ok {
		t.Fatalf("error is a %T (%v), want a %T", err, err, typed)
	}
	return typed
}

func assertErrorIs(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("error = %v, want one that matches %v", err, target)
	}
}

func assertTimeout(t *testing.T, err error) {
	t.Helper()
	assertEqual(t, fmt.Sprintf("Timeout() of %q", err), assertErrorType[net.Error](t, err).Timeout(), true)
	assertErrorIs(t, err, context.DeadlineExceeded)
}

func skipWithoutPOSIXErrors(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has other error numbers and texts")
	}
}

func TestCertificateErrorIsNotWrapped(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyOK)
		f.tr.TLSClientConfig.RootCAs = newAuthority().roots
		err := roundTripError(t, f.tr, newRequest(t, "GET", f.url, nil))
		assertErrorType[*tls.CertificateVerificationError](t, err)
		assertErrorText(t, err, "certificate signed by unknown authority")
	}, https1, h2)
}

func TestHTTPSToAPlainServer(t *testing.T) {
	f := newFixture(t, h1, replyOK)
	req := newRequest(t, "GET", "https://"+f.server.Listener.Addr().String(), nil)
	assertErrorType[tls.RecordHeaderError](t, roundTripError(t, f.tr, req))
	_, err := fetch(f.client, req)
	assertErrorIs(t, err, http.ErrSchemeMismatch)
}

func TestRefusedConnectionError(t *testing.T) {
	skipWithoutPOSIXErrors(t)
	eachMode(t, func(t *testing.T, m mode) {
		addr, body := refusingAddr(t), spyOn("text")
		err := assertErrorType[*net.OpError](t, roundTripError(t, newTransport(t, m), newRequest(t, "POST", m.scheme()+"://"+addr, body)))
		assertEqual(t, "text", err.Error(), "dial tcp "+addr+": connect: connection refused")
		assertErrorIs(t, err, syscall.ECONNREFUSED)
		assertErrorType[*os.SyscallError](t, err.Err) // Kubernetes and Docker look here
		body.assertClosedOnce(t)
	})
}

func TestFailedLookupError(t *testing.T) {
	tr := newTransport(t, h1)
	err := assertErrorType[*net.OpError](t, roundTripError(t, tr, newRequest(t, "GET", "http://absent.test.", nil)))
	assertEqual(t, "Op", err.Op, "dial")
	assertEqual(t, "Name", assertErrorType[*net.DNSError](t, err.Err).Name, "absent.test.")
}

func TestDialTimeoutError(t *testing.T) {
	tr := newTransport(t, h1)
	tr.Dialer = &net.Dialer{Timeout: time.Nanosecond}
	err := roundTripError(t, tr, newRequest(t, "GET", startServer(t, h1, replyOK).URL, nil))
	assertTimeout(t, err)
	assertErrorText(t, err, "i/o timeout")
}

func TestDialersErrorReachesTheCaller(t *testing.T) {
	through := func(failure error) error {
		tr := newTransport(t, h1)
		tr.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, failure }
		return roundTripError(t, tr, newRequest(t, "GET", "http://example.test", nil))
	}
	assertErrorType[*net.DNSError](t, through(&net.DNSError{Name: "example.test", IsNotFound: true}))
	assertTimeout(t, through(fmt.Errorf("tunnel: %w", context.DeadlineExceeded)))

	// Other errors are wrapped, to carry the mark that Unsent reads.
	blocked := errors.New("blocked by policy")
	assertErrorIs(t, through(blocked), blocked)
	assertEqual(t, "text", through(blocked).Error(), blocked.Error())
}

func TestBrokenHTTP1ResponseErrors(t *testing.T) {
	const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	tr := newTransport(t, h1)
	failure := func(text string) error {
		res, err := tr.RoundTrip(newRequest(t, "GET", startTextServer(t, text), nil))
		if err == nil {
			defer res.Body.Close()
			_, err = io.ReadAll(res.Body)
		}
		return err
	}
	for text, want := range map[string]error{
		"": io.EOF,
		"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nabc": io.ErrUnexpectedEOF,
		chunked + "5\r\nabc":                              io.ErrUnexpectedEOF,
		chunked + "3\r\nabc\r\n":                          io.ErrUnexpectedEOF,
	} {
		if err := failure(text); err != want {
			t.Errorf("%q: error = %#v, want %v itself", text, err, want)
		}
	}
	assertErrorIs(t, failure("HTTP/1.1 200 OK\r\nContent-Type: a\r\n"), io.ErrUnexpectedEOF)

	// Callers recognise a TLS alert by its quoted bytes, and connect-go an HTTP/2 server by the whole phrase.
	assertErrorText(t, failure("\x15\x03\x01\x00\x02\x02"), `malformed HTTP response "\x15\x03\x01\x00\x02\x02"`)
	assertErrorText(t, failure("\x00\x00\x00\x04\x00\x00\x00\x00\x00"), "net/http: HTTP/1.x transport connection broken: malformed HTTP response")
	assertErrorText(t, failure("SSH-2.0-OpenSSH\r\n"), "malformed HTTP response")
}

func TestResetError(t *testing.T) {
	skipWithoutPOSIXErrors(t)
	addr := startRawServer(t, func(c net.Conn, _ *bufio.Reader, _ *http.Request) { c.(*net.TCPConn).SetLinger(0) })
	err := roundTripError(t, newTransport(t, h1), newRequest(t, "GET", "http://"+addr, nil))
	assertEqual(t, "Op", assertErrorType[*net.OpError](t, err).Op, "read")
	assertErrorIs(t, err, syscall.ECONNRESET)
	assertErrorText(t, err, "read: connection reset") // the AWS SDK tells a read from a write by this
}

// A failingConn fails every write once failure is set.
type failingConn struct {
	net.Conn
	failure *atomic.Pointer[net.OpError]
}

func (c failingConn) Write(p []byte) (int, error) {
	if err := c.failure.Load(); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func TestSocketErrorsStayReachable(t *testing.T) {
	for _, cause := range []error{syscall.EPIPE, net.ErrClosed, os.ErrDeadlineExceeded} {
		t.Run(cause.Error(), func(t *testing.T) {
			eachModeInBubble(t, func(t *testing.T, m mode) {
				f := newMemFixture(t, m, replyDigest)
				var failure atomic.Pointer[net.OpError]
				wrapConns(f.tr, func(c net.Conn) net.Conn { return failingConn{c, &failure} })
				body := &spyBody{Reader: io.MultiReader(spyOn("text"), readFunc(func(p []byte) (int, error) {
					failure.Store(&net.OpError{Op: "write", Net: "tcp", Err: cause})
					return len(p), nil
				}))}
				err := roundTripError(t, f.tr, newRequest(t, "POST", f.url, body))
				assertErrorIs(t, err, cause)
				assertErrorText(t, err, cause.Error())
				body.assertClosedOnce(t)
			})
		})
	}
}

func TestPOSTThatLosesTheIdleCloseRace(t *testing.T) {
	addr := startRawServer(t, func(c net.Conn, rest *bufio.Reader, _ *http.Request) {
		io.WriteString(c, "HTTP/1.1 204 No Content\r\n\r\n")
		http.ReadRequest(rest)
	})
	tr := newTransport(t, h1)
	get(t, &http.Client{Transport: tr}, "http://"+addr)
	// Google Cloud Storage retries on either.
	if err := roundTripError(t, tr, newRequest(t, "POST", "http://"+addr, nil)); err != io.EOF {
		assertErrorText(t, err, "server closed idle connection")
	}
}

func TestStreamResetError(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/body" {
				writeNow(w, "start")
			}
			panic(http.ErrAbortHandler)
		})
		_, inBody := fetch(f.client, newRequest(t, "GET", f.url+"/body", nil))
		for _, err := range []error{inBody, roundTripError(t, f.tr, newRequest(t, "GET", f.url, nil))} {
			reset, _ := errors.AsType[http2.StreamError](err)
			assertEqual(t, "code", reset.Code, http2.ErrCodeInternal)
			if !regexp.MustCompile(`^stream error: stream ID \d+; INTERNAL_ERROR; received from peer$`).MatchString(fmt.Sprint(err)) {
				t.Errorf("error = %v, which connect-go cannot parse", err)
			}
		}
	}, h2, h2c)
}

func TestGoAwayError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, tr := newMemListener(), newTransport(t, h2c)
		tr.DialContext = l.DialContext
		done := fetchInBackground(&http.Client{Transport: tr}, newRequest(t, "POST", "http://example.test", nil))
		c := must(l.Accept())
		peer := http2.NewFramer(c, c)
		peer.WriteSettings()
		settle()
		peer.WriteGoAway(1, http2.ErrCodeNo, nil)
		settle()
		c.Close()
		assertErrorText(t, await(t, done), "http2: server sent GOAWAY and closed the connection")
	})
}

func TestErrorsHoldNoSecrets(t *testing.T) {
	const secret = "s3cret"
	for _, url := range []string{
		"http://" + refusingAddr(t), "gopher://example.test", "http://",
		startTextServer(t, "HTTP/1.1 200 OK\r\nSet-Cookie: "+secret+"\x00\r\n\r\n"),
		startTextServer(t, "HTTP/1.1 200 OK\r\nSet-Cookie "+secret+"\r\n\r\n"),
	} {
		req := newRequest(t, "GET", strings.Replace(url, "//", "//user:"+secret+"@", 1)+"/?key="+secret, nil)
		req.Header.Set("Authorization", secret)
		if err := roundTripError(t, newTransport(t, h1), req); strings.Contains(err.Error(), secret) {
			t.Errorf("%s: %v", url, err)
		}
	}
}

func TestRequestIsNotModified(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		f.tr.DisableKeepAlives = true
		body := spyOn("text")
		req := newRequest(t, "POST", f.url+"/a?b", body)
		req.Host, req.Header["lower"], req.Trailer = "", []string{" padded "}, http.Header{"Sum": {"1"}}
		before := req.Clone(req.Context())
		readBody(t, must(f.tr.RoundTrip(req)))
		body.assertClosedOnce(t)
		if !reflect.DeepEqual(req, before) {
			t.Errorf("request = %+v, was %+v", req, before)
		}
	})
}

// Retry libraries hand out one seekable body again and again.
func TestUploadHasStoppedBeforeGetBodyIsCalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dropped, reading atomic.Bool
		f := newMemFixture(t, h1, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == "PUT" && !dropped.Swap(true) {
				time.Sleep(1500 * time.Millisecond)
				c, _, _ := http.NewResponseController(w).Hijack()
				c.Close()
				return
			}
			replyDigest(w, r)
		})
		get(t, f.client, f.url)
		source := strings.NewReader("12345")
		body := io.NopCloser(readFunc(func(p []byte) (int, error) {
			reading.Store(true)
			defer reading.Store(false)
			time.Sleep(time.Second)
			return source.Read(p[:1])
		}))
		req := newRequest(t, "PUT", f.url, body)
		req.Header.Set("Idempotency-Key", "1")
		req.GetBody = func() (io.ReadCloser, error) {
			assertEqual(t, "a Read is running", reading.Load(), false)
			_, err := source.Seek(0, io.SeekStart)
			return body, err
		}
		assertEqual(t, "upload", readBody(t, send(t, f.client, req)), digestOf("12345"))
	})
}

func TestCloseInterruptsRead(t *testing.T) {
	for _, encoding := range []string{"identity", "gzip"} {
		t.Run(encoding, func(t *testing.T) {
			eachModeInBubble(t, func(t *testing.T, m mode) {
				left := make(chan struct{})
				f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Content-Encoding", encoding)
					writeNow(w, "")
					<-r.Context().Done()
					close(left)
				})
				res := send(t, f.client, newRequest(t, "GET", f.url, nil))
				for range 2 {
					time.AfterFunc(time.Second, func() { res.Body.Close() })
				}
				if _, err := io.ReadAll(res.Body); err == nil {
					t.Error("an interrupted body looked complete")
				}
				await(t, left)
			})
		})
	}
}

func TestUserAgent(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header["User-Agent"]) })
		assertEqual(t, "default", get(t, f.client, f.url), "[Go-http-client/"+strings.TrimPrefix(m.proto(), "HTTP/")+"]")
		for _, c := range []struct {
			values []string
			want   string
		}{{[]string{""}, "[]"}, {nil, "[]"}, {[]string{"mine", "ignored"}, "[mine]"}} {
			req := newRequest(t, "GET", f.url, nil)
			req.Header["User-Agent"] = c.values
			assertEqual(t, fmt.Sprintf("%q", c.values), readBody(t, send(t, f.client, req)), c.want)
		}
	})
}

func TestCloseIdleConnectionsIsNotTerminal(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyPeer)
		first := get(t, f.client, f.url)
		f.client.CloseIdleConnections()
		second := get(t, f.client, f.url)
		assertEqual(t, "the closed connection was used", second == first, false)
		assertEqual(t, "the new connection", get(t, f.client, f.url), second)
	})
}

func TestTLSConfigIsNotModified(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyProto)
		room := []string{"http/1.1", "spare", "spare"}
		f.tr.TLSClientConfig.NextProtos = room[:1]
		before := f.tr.TLSClientConfig.Clone()
		get(t, f.client, f.url)
		assertEqual(t, "NextProtos' array", room, []string{"http/1.1", "spare", "spare"})
		assertEqual(t, "the configuration is as it was", reflect.DeepEqual(f.tr.TLSClientConfig, before), true)
	}, https1, h2)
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
			eachModeInBubble(t, func(t *testing.T, m mode) {
				var conns atomic.Int32
				var finished atomic.Bool
				f := newMemFixture(t, m, func(w http.ResponseWriter, _ *http.Request) {
					writeNow(w, "start")
					time.Sleep(c.delay)
					finished.Store(true)
					w.Write(make([]byte, c.size))
				}, func(s *httptest.Server) {
					s.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context { conns.Add(1); return ctx }
				})
				ctx, cancel := context.WithCancel(t.Context())
				send(t, f.client, newRequest(t, "GET", f.url, nil).WithContext(ctx)).Body.Close()
				cancel()
				assertEqual(t, "Close waited for the server", finished.Load(), false)
				settle()
				get(t, f.client, f.url)
				assertEqual(t, "connections", conns.Load(), c.wantConns)
			}, h1, https1)
		})
	}
}
