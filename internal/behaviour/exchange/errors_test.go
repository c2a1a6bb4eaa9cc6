package exchange_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	. "github.com/sluice/sluice/internal/testkit"
)

// These tests hold the error values and phrases of http.Transport that widely
// used libraries depend on.

func TestCertificateErrorIsNotWrapped(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyOK)
		f.Transport.TLSClientConfig.RootCAs = NewAuthority().Roots
		err := RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil))
		AssertErrorType[*tls.CertificateVerificationError](t, err)
		AssertErrorText(t, err, "certificate signed by unknown authority")
	}, HTTPS1, H2)
}

func TestHTTPSToAPlainServer(t *testing.T) {
	f := NewFixture(t, H1, ReplyOK)
	req := NewRequest(t, "GET", "https://"+f.Server.Listener.Addr().String(), nil)
	AssertErrorType[tls.RecordHeaderError](t, RoundTripError(t, f.Transport, req))
	_, err := Fetch(f.Client, req)
	AssertErrorIs(t, err, http.ErrSchemeMismatch)
}

func TestRefusedConnectionError(t *testing.T) {
	SkipWithoutPOSIXErrors(t)
	EachMode(t, func(t *testing.T, m Mode) {
		addr, body := RefusingAddr(t), SpyOn("text")
		err := AssertErrorType[*net.OpError](t, RoundTripError(t, NewTransport(t, m), NewRequest(t, "POST", m.Scheme()+"://"+addr, body)))
		AssertEqual(t, "text", err.Error(), "dial tcp "+addr+": connect: connection refused")
		AssertErrorIs(t, err, syscall.ECONNREFUSED)
		AssertErrorType[*os.SyscallError](t, err.Err) // Kubernetes and Docker look here
		body.AssertClosedOnce(t)
	})
}

func TestFailedLookupError(t *testing.T) {
	tr := NewTransport(t, H1)
	err := AssertErrorType[*net.OpError](t, RoundTripError(t, tr, NewRequest(t, "GET", "http://absent.test.", nil)))
	AssertEqual(t, "Op", err.Op, "dial")
	AssertEqual(t, "Name", AssertErrorType[*net.DNSError](t, err.Err).Name, "absent.test.")
}

func TestDialTimeoutError(t *testing.T) {
	tr := NewTransport(t, H1)
	tr.Dialer = &net.Dialer{Timeout: time.Nanosecond}
	err := RoundTripError(t, tr, NewRequest(t, "GET", StartServer(t, H1, ReplyOK).URL, nil))
	AssertTimeout(t, err)
	AssertErrorText(t, err, "i/o timeout")
}

func TestDialersErrorReachesTheCaller(t *testing.T) {
	through := func(failure error) error {
		tr := NewTransport(t, H1)
		tr.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, failure }
		return RoundTripError(t, tr, NewRequest(t, "GET", "http://example.test", nil))
	}
	AssertErrorType[*net.DNSError](t, through(&net.DNSError{Name: "example.test", IsNotFound: true}))
	AssertTimeout(t, through(fmt.Errorf("tunnel: %w", context.DeadlineExceeded)))

	// Other errors are wrapped, to carry the mark that Unsent reads.
	blocked := errors.New("blocked by policy")
	AssertErrorIs(t, through(blocked), blocked)
	AssertEqual(t, "text", through(blocked).Error(), blocked.Error())
}

func TestBrokenHTTP1ResponseErrors(t *testing.T) {
	const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	tr := NewTransport(t, H1)
	failure := func(text string) error {
		res, err := tr.RoundTrip(NewRequest(t, "GET", StartTextServer(t, text), nil))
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
	AssertErrorIs(t, failure("HTTP/1.1 200 OK\r\nContent-Type: a\r\n"), io.ErrUnexpectedEOF)

	// Callers recognise a TLS alert by its quoted bytes, and connect-go an HTTP/2 server by the whole phrase.
	AssertErrorText(t, failure("\x15\x03\x01\x00\x02\x02"), `malformed HTTP response "\x15\x03\x01\x00\x02\x02"`)
	AssertErrorText(t, failure("\x00\x00\x00\x04\x00\x00\x00\x00\x00"), "net/http: HTTP/1.x transport connection broken: malformed HTTP response")
	AssertErrorText(t, failure("SSH-2.0-OpenSSH\r\n"), "malformed HTTP response")
}

func TestResetError(t *testing.T) {
	SkipWithoutPOSIXErrors(t)
	addr := StartRawServer(t, func(c net.Conn, _ *bufio.Reader, _ *http.Request) { c.(*net.TCPConn).SetLinger(0) })
	err := RoundTripError(t, NewTransport(t, H1), NewRequest(t, "GET", "http://"+addr, nil))
	AssertEqual(t, "Op", AssertErrorType[*net.OpError](t, err).Op, "read")
	AssertErrorIs(t, err, syscall.ECONNRESET)
	AssertErrorText(t, err, "read: connection reset") // the AWS SDK tells a read from a write by this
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
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				f := NewMemFixture(t, m, ReplyDigest)
				var failure atomic.Pointer[net.OpError]
				WrapConns(f.Transport, func(c net.Conn) net.Conn { return failingConn{c, &failure} })
				body := &SpyBody{Reader: io.MultiReader(SpyOn("text"), ReadFunc(func(p []byte) (int, error) {
					failure.Store(&net.OpError{Op: "write", Net: "tcp", Err: cause})
					return len(p), nil
				}))}
				err := RoundTripError(t, f.Transport, NewRequest(t, "POST", f.URL, body))
				AssertErrorIs(t, err, cause)
				AssertErrorText(t, err, cause.Error())
				body.AssertClosedOnce(t)
			})
		})
	}
}

func TestPOSTThatLosesTheIdleCloseRace(t *testing.T) {
	addr := StartRawServer(t, func(c net.Conn, rest *bufio.Reader, _ *http.Request) {
		io.WriteString(c, "HTTP/1.1 204 No Content\r\n\r\n")
		http.ReadRequest(rest)
	})
	tr := NewTransport(t, H1)
	Get(t, &http.Client{Transport: tr}, "http://"+addr)
	// Google Cloud Storage retries on either.
	if err := RoundTripError(t, tr, NewRequest(t, "POST", "http://"+addr, nil)); err != io.EOF {
		AssertErrorText(t, err, "server closed idle connection")
	}
}

func TestStreamResetError(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/body" {
				WriteNow(w, "start")
			}
			panic(http.ErrAbortHandler)
		})
		_, inBody := Fetch(f.Client, NewRequest(t, "GET", f.URL+"/body", nil))
		for _, err := range []error{inBody, RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil))} {
			reset, _ := errors.AsType[http2.StreamError](err)
			AssertEqual(t, "code", reset.Code, http2.ErrCodeInternal)
			if !regexp.MustCompile(`^stream error: stream ID \d+; INTERNAL_ERROR; received from peer$`).MatchString(fmt.Sprint(err)) {
				t.Errorf("error = %v, which connect-go cannot parse", err)
			}
		}
	}, H2, H2C)
}

func TestGoAwayError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, tr := NewMemListener(), NewTransport(t, H2C)
		tr.DialContext = l.DialContext
		done := FetchInBackground(&http.Client{Transport: tr}, NewRequest(t, "POST", "http://example.test", nil))
		c := Must(l.Accept())
		peer := http2.NewFramer(c, c)
		peer.WriteSettings()
		Settle()
		peer.WriteGoAway(1, http2.ErrCodeNo, nil)
		Settle()
		c.Close()
		AssertErrorText(t, Await(t, done), "http2: server sent GOAWAY and closed the connection")
	})
}

func TestErrorsHoldNoSecrets(t *testing.T) {
	const secret = "s3cret"
	for _, url := range []string{
		"http://" + RefusingAddr(t), "gopher://example.test", "http://",
		StartTextServer(t, "HTTP/1.1 200 OK\r\nSet-Cookie: "+secret+"\x00\r\n\r\n"),
		StartTextServer(t, "HTTP/1.1 200 OK\r\nSet-Cookie "+secret+"\r\n\r\n"),
	} {
		req := NewRequest(t, "GET", strings.Replace(url, "//", "//user:"+secret+"@", 1)+"/?key="+secret, nil)
		req.Header.Set("Authorization", secret)
		if err := RoundTripError(t, NewTransport(t, H1), req); strings.Contains(err.Error(), secret) {
			t.Errorf("%s: %v", url, err)
		}
	}
}
