//go:build linux

package interop

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"sync"
	"testing"

	"github.com/sluice/sluice"
)

// A client talks to one server, and checks the status, protocol and hash of
// every answer. Its transport may be configured until the first request.
type client struct {
	http.Client
	transport *sluice.Transport
	protocol  protocol
	base      string
}

func newClient(t *testing.T, p protocol, base string) *client {
	transport := sluice.New()
	t.Cleanup(func() { transport.Close() })
	transport.Proxy = nil
	transport.TLSClientConfig = &tls.Config{RootCAs: site.roots}
	if p != h2 { // which the defaults must negotiate
		transport.Protocols = p.only()
	}
	return &client{http.Client{Transport: transport, Timeout: watchdog}, transport, p, base}
}

func (p peer) client(t *testing.T) *client { return newClient(t, p.protocol, p.url) }

// exchange sends a request that must be answered with status and the body want.
func (c *client) exchange(method, path string, header http.Header, body io.Reader, status int, want []byte) (*http.Response, error) {
	req, err := http.NewRequest(method, c.base+path, body)
	if err != nil {
		return nil, err
	}
	if header != nil {
		req.Header = header
	}
	res, err := c.Do(req)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	hash := sha256.New()
	n, err := io.Copy(hash, res.Body)
	switch {
	case err != nil:
		err = fmt.Errorf("after %d bytes: %w", n, err)
	case res.StatusCode != status:
		err = fmt.Errorf("status %d, want %d", res.StatusCode, status)
	case (protocol{TLS: res.TLS != nil, HTTP2: res.ProtoMajor == 2}) != c.protocol:
		err = fmt.Errorf("answered in %s (TLS: %t), want %v", res.Proto, res.TLS != nil, c.protocol)
	case [sha256.Size]byte(hash.Sum(nil)) != sha256.Sum256(want):
		err = fmt.Errorf("the hash of the %d bytes received is not that of the %d expected", n, len(want))
	default:
		return res, nil
	}
	return res, fmt.Errorf("%s %s: %w", method, path, err)
}

func (c *client) get(path string, want []byte) (*http.Response, error) {
	return c.exchange(http.MethodGet, path, nil, nil, http.StatusOK, want)
}

func (c *client) getSmall() error {
	_, err := c.get("/small.bin", smallFile)
	return err
}

func (c *client) getLarge() error {
	_, err := c.get("/large.bin", largeFile)
	return err
}

// echo uploads data, with its length, and expects it back.
func (c *client) echo(data []byte) error {
	return c.echoFrom(bytes.NewReader(data), nil, data)
}

func (c *client) echoFrom(body io.Reader, header http.Header, want []byte) error {
	_, err := c.exchange(http.MethodPost, "/app/echo", header, body, http.StatusOK, want)
	return err
}

func (c *client) totals() sluice.Counts { return c.transport.Stats().Total }

// concurrently has each of the callers send its rounds of requests, and gives
// each request a body of its own.
func concurrently(t *testing.T, callers, rounds int, request func(body []byte) error) {
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			for round := range rounds {
				if err := request(fmt.Appendf(nil, "caller %d, round %d", caller, round)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
}
