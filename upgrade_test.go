package sluice_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"
)

// switchToEcho upgrades a request that asks for it. It greets in the same
// write as the 101, echoes until EOF and then takes its leave.
func switchToEcho(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		replyProto(w, r)
		return
	}
	c, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	defer c.Close()
	io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello")
	io.Copy(c, buffered)
	io.WriteString(c, "bye")
}

type halfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// upgradeToEcho returns the connection that switchToEcho serves, past its greeting.
func upgradeToEcho(ctx context.Context, t *testing.T, f *fixture) halfCloser {
	t.Helper()
	req := newRequest(t, "GET", f.url, nil).WithContext(ctx)
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
	res := send(t, f.client, req)
	t.Cleanup(func() { res.Body.Close() })
	conn, ok := res.Body.(halfCloser)
	if !ok {
		t.Fatalf("%s has a %T body, which lacks Write or CloseWrite", res.Status, res.Body)
	}
	readExactly(t, conn, "hello")
	return conn
}

func TestUpgradeHandsOverTheConnection(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, switchToEcho)
		f.tr.MaxConnsPerHost = 1
		ctx, cancel := context.WithCancel(t.Context())
		conn := upgradeToEcho(ctx, t, f)

		// WebSocket libraries cancel the handshake's context as soon as it is done.
		cancel()
		assertEqual(t, "a request beside it", get(t, f.client, f.url), "HTTP/1.1")
		f.tr.CloseIdleConnections()
		must(io.WriteString(conn, "ping"))
		readExactly(t, conn, "ping")
		if err := conn.CloseWrite(); err != nil {
			t.Fatal(err)
		}
		assertEqual(t, "rest", string(must(io.ReadAll(conn))), "bye")
	}, h1, https1)
}

func TestUpgradedConnectionOutlivesTimeouts(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, switchToEcho)
		f.tr.ResponseHeaderTimeout, f.tr.IdleConnTimeout, f.tr.TLSHandshakeTimeout = time.Second, time.Second, time.Second
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		conn := upgradeToEcho(ctx, t, f)
		time.Sleep(time.Hour)
		must(io.WriteString(conn, "ping"))
		readExactly(t, conn, "ping")

		time.AfterFunc(time.Second, func() { conn.Close() })
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			t.Error("a Read that Close interrupted succeeded")
		}
	}, h1, https1)
}

// offerBothProtocols is the startServer option that adds HTTP/1 to an h2 server.
func offerBothProtocols(s *httptest.Server) {
	s.Config.Protocols.SetHTTP1(true)
	s.TLS.NextProtos = []string{"h2", "http/1.1"}
}

func TestUpgradeUsesHTTP1BesideHTTP2(t *testing.T) {
	f := newFixture(t, h2, switchToEcho, offerBothProtocols)
	assertEqual(t, "before", get(t, f.client, f.url), "HTTP/2.0")
	upgradeToEcho(t.Context(), t, f)
	assertEqual(t, "after", get(t, f.client, f.url), "HTTP/2.0")
}

func TestConnectRequestIsATwoWayStream(t *testing.T) {
	const target = "example.test:443"
	tunnel := func(t *testing.T, rt http.RoundTripper, proxy string) {
		source, upload := io.Pipe()
		defer upload.Close()
		res := must(rt.RoundTrip(&http.Request{Method: "CONNECT", URL: must(url.Parse(proxy)), Host: target, Header: http.Header{}, Body: source}))
		defer res.Body.Close()
		assertEqual(t, "target", res.Header.Get("Target"), target)
		for _, word := range []string{"ping", "pong"} {
			io.WriteString(upload, word)
			readExactly(t, res.Body, word)
		}
	}
	t.Run("h1", func(t *testing.T) {
		tunnel(t, newTransport(t, h1), "http://"+startRawServer(t, func(c net.Conn, rest *bufio.Reader, req *http.Request) {
			io.WriteString(c, "HTTP/1.1 200 OK\r\nTarget: "+req.RequestURI+"\r\n\r\n")
			io.Copy(c, rest)
		}))
	})
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Target", r.RequestURI)
			echoAsItComes(w, r)
		})
		tunnel(t, f.tr, f.url)
	}, h2, h2c)
}
