//go:build linux

package interop

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"strings"
	"testing"
)

// A forkedConn has its own type of state, as uTLS's connection does.
type forkedConn struct{ *tls.Conn }

type forkedState tls.ConnectionState

func (c forkedConn) ConnectionState() forkedState { return forkedState(c.Conn.ConnectionState()) }

// HTTP/2 is negotiated inside DialTLSContext, on a connection that sluice cannot use for it.
func TestHiddenHTTP2IsNamed(t *testing.T) {
	t.Parallel()
	for _, s := range servers {
		t.Run(s.name, func(t *testing.T) {
			p := s.start(t, settings{protocol: h2})
			assertHTTP2IsNamed(t, p, func(c *tls.Conn) net.Conn { return forkedConn{c} })
			// With no state to read, only the server's SETTINGS frame tells. The others hang up without one.
			if slices.Contains([]string{"nginx", "apache", "nghttpd"}, s.name) {
				assertHTTP2IsNamed(t, p, func(c *tls.Conn) net.Conn { return struct{ net.Conn }{c} })
			}
		})
	}
}

func assertHTTP2IsNamed(t *testing.T, p peer, wrap func(*tls.Conn) net.Conn) {
	t.Helper()
	c := p.client(t)
	dialer := tls.Dialer{Config: &tls.Config{RootCAs: site.roots, NextProtos: []string{"h2", "http/1.1"}}}
	c.transport.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return wrap(conn.(*tls.Conn)), nil
	}
	if err := c.getSmall(); err == nil || !strings.Contains(err.Error(), "the server spoke HTTP/2") {
		t.Errorf("got %v, want an error that says that the server spoke HTTP/2", err)
	}
}
