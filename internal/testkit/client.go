package testkit

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"testing"

	"github.com/sluice/sluice"
)

// RoundTripError returns the error, as the transport gave it, of a request that must fail.
func RoundTripError(t testing.TB, rt http.RoundTripper, req *http.Request) error {
	t.Helper()
	res, err := rt.RoundTrip(req)
	if err == nil {
		res.Body.Close()
		t.Fatalf("got %q, want an error", res.Status)
	}
	return err
}

// FetchInBackground runs fetch and delivers its error.
func FetchInBackground(c *http.Client, req *http.Request) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := Fetch(c, req)
		done <- err
	}()
	return done
}

func WithTrace(req *http.Request, trace *httptrace.ClientTrace) *http.Request {
	return req.WithContext(httptrace.WithClientTrace(req.Context(), trace))
}

type TripFunc func(*http.Request) (*http.Response, error)

func (f TripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// WrapConns passes every connection from tr's DialContext through wrap.
func WrapConns(tr *sluice.Transport, wrap func(net.Conn) net.Conn) {
	dial := tr.DialContext
	tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return wrap(c), nil
	}
}

// NewTransport returns a transport that trusts CA and reaches a server of
// mode m. With TLS it offers both protocols, so the server chooses. It is
// closed at cleanup.
func NewTransport(t testing.TB, m Mode) *sluice.Transport {
	tr := &sluice.Transport{TLSClientConfig: &tls.Config{RootCAs: CA.Roots}, ForceAttemptHTTP2: true}
	if m == H2C {
		tr.Protocols = m.Protocols()
	}
	t.Cleanup(func() { tr.Close() })
	return tr
}

// NewRequest returns a request with the test's context.
func NewRequest(t testing.TB, method, url string, body io.Reader) *http.Request {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, body)
	if err != nil {
		t.Fatal(err)
	}
	return req
}

// Send returns the response to req with its body unread. An error is fatal.
func Send(t testing.TB, c *http.Client, req *http.Request) *http.Response {
	t.Helper()
	res, err := c.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	return res
}

// ReadBody reads res's body to its end and closes it. An error is fatal.
func ReadBody(t testing.TB, res *http.Response) string {
	t.Helper()
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	if err != nil {
		t.Fatalf("after %d bytes of the body: %v", len(body), err)
	}
	return string(body)
}

// Get returns the body at url. An error is fatal.
func Get(t testing.TB, c *http.Client, url string) string {
	t.Helper()
	return ReadBody(t, Send(t, c, NewRequest(t, http.MethodGet, url, nil)))
}

// Fetch sends req and returns the body, or what was read of it and the first
// error. Unlike get, it may be called from any goroutine.
func Fetch(c *http.Client, req *http.Request) (string, error) {
	res, err := c.Do(req)
	if err != nil {
		return "", err
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	return string(body), err
}
