package testkit

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
)

// LoopbackBackends starts a server on each of ips, all on one port. Each
// answers with its IP. It returns the URL of a host that resolves to them all.
func LoopbackBackends(t *testing.T, m Mode, ips ...string) (url string, dns *SimDNS, servers map[string]*httptest.Server) {
	t.Helper()
	listeners := ListenOnOnePort(t, ips)
	servers = map[string]*httptest.Server{}
	for i, ip := range ips {
		servers[ip] = StartServer(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, ip) }, OnListener(listeners[i]))
	}
	dns = new(SimDNS)
	dns.Set(SimHost("a"), ips...)
	_, port, _ := net.SplitHostPort(listeners[0].Addr().String())
	return m.Scheme() + "://" + SimHost("a") + ":" + port, dns, servers
}

func ListenOnOnePort(t *testing.T, ips []string) []net.Listener {
	t.Helper()
	listeners := []net.Listener{Listen(t, ips[0]+":0")}
	_, port, _ := net.SplitHostPort(listeners[0].Addr().String())
	for _, ip := range ips[1:] {
		l, err := net.Listen("tcp", ip+":"+port)
		switch {
		case errors.Is(err, syscall.EADDRNOTAVAIL):
			t.Skipf("this system has no loopback address %s", ip)
		case errors.Is(err, syscall.EADDRINUSE):
			return ListenOnOnePort(t, ips)
		case err != nil:
			t.Fatal(err)
		}
		t.Cleanup(func() { l.Close() })
		listeners = append(listeners, l)
	}
	return listeners
}

type DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// DialOnly returns a dialer that reaches l whatever it is asked for, and notes what that was.
func DialOnly(l net.Listener, asked *Journal) DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		asked.Add("%s %s", network, addr)
		return new(net.Dialer).DialContext(ctx, l.Addr().Network(), l.Addr().String())
	}
}

// ListenUnix opens a Unix socket, which the caller must close.
func ListenUnix(t testing.TB) net.Listener {
	dir := Must(os.MkdirTemp("", "")) // t.TempDir is too long for a socket's path
	t.Cleanup(func() { os.RemoveAll(dir) })
	return Must(net.Listen("unix", filepath.Join(dir, "s")))
}

// AcceptEach runs serve for each connection to l, and then closes it. Cleanup
// closes l and every connection, and waits.
func AcceptEach(t testing.TB, l net.Listener, serve func(net.Conn)) {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer context.AfterFunc(ctx, func() { c.Close() })()
				defer c.Close()
				serve(c)
			})
		}
	})
	t.Cleanup(func() {
		l.Close()
		stop()
		running.Wait()
	})
}

// StartRawServer returns the host and port of a server that reads one HTTP/1
// request head from each connection and leaves the rest to serve.
func StartRawServer(t testing.TB, serve func(c net.Conn, rest *bufio.Reader, req *http.Request)) string {
	l := Listen(t, "127.0.0.1:0")
	AcceptEach(t, l, func(c net.Conn) {
		rest := bufio.NewReader(c)
		if req, err := http.ReadRequest(rest); err == nil {
			serve(c, rest, req)
		}
	})
	return l.Addr().String()
}

// StartTextServer returns the URL of a server that answers with text and hangs up.
func StartTextServer(t testing.TB, text string) string {
	return "http://" + StartRawServer(t, func(c net.Conn, _ *bufio.Reader, req *http.Request) {
		io.Copy(io.Discard, req.Body)
		io.WriteString(c, text)
	})
}

// RefusingAddr returns a loopback address that refuses connections. It is the
// local end of a connection, so that no other listener can be given the port.
func RefusingAddr(t testing.TB) string {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	c := Must(dialer.Dial("tcp", Listen(t, "127.0.0.1:0").Addr().String()))
	t.Cleanup(func() { c.Close() })
	return c.LocalAddr().String()
}
