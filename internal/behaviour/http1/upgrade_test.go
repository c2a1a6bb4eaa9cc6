package http1_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/url"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// switchToEcho upgrades a request that asks for it. It greets in the same
// write as the 101, echoes until EOF and then takes its leave.
func switchToEcho(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		ReplyProto(w, r)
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
func upgradeToEcho(ctx context.Context, t *testing.T, f *Fixture) halfCloser {
	t.Helper()
	req := NewRequest(t, "GET", f.URL, nil).WithContext(ctx)
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
	res := Send(t, f.Client, req)
	t.Cleanup(func() { res.Body.Close() })
	conn, ok := res.Body.(halfCloser)
	if !ok {
		t.Fatalf("%s has a %T body, which lacks Write or CloseWrite", res.Status, res.Body)
	}
	ReadExactly(t, conn, "hello")
	return conn
}

func TestUpgradeHandsOverTheConnection(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, switchToEcho)
		f.Transport.MaxConnsPerHost = 1
		ctx, cancel := context.WithCancel(t.Context())
		conn := upgradeToEcho(ctx, t, f)

		// WebSocket libraries cancel the handshake's context as soon as it is done.
		cancel()
		AssertEqual(t, "a request beside it", Get(t, f.Client, f.URL), "HTTP/1.1")
		f.Transport.CloseIdleConnections()
		Must(io.WriteString(conn, "ping"))
		ReadExactly(t, conn, "ping")
		if err := conn.CloseWrite(); err != nil {
			t.Fatal(err)
		}
		AssertEqual(t, "rest", string(Must(io.ReadAll(conn))), "bye")
	}, H1, HTTPS1)
}

func TestUpgradedConnectionOutlivesTimeouts(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, switchToEcho)
		f.Transport.ResponseHeaderTimeout, f.Transport.IdleConnTimeout, f.Transport.TLSHandshakeTimeout = time.Second, time.Second, time.Second
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		conn := upgradeToEcho(ctx, t, f)
		time.Sleep(time.Hour)
		Must(io.WriteString(conn, "ping"))
		ReadExactly(t, conn, "ping")

		time.AfterFunc(time.Second, func() { conn.Close() })
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			t.Error("a Read that Close interrupted succeeded")
		}
	}, H1, HTTPS1)
}

type slowToClose struct{ net.Conn }

func (c slowToClose) Close() error {
	time.Sleep(time.Millisecond)
	return c.Conn.Close()
}

func TestReadThatCloseInterruptsIgnoresTheServersFarewell(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, switchToEcho)
		WrapConns(f.Transport, func(c net.Conn) net.Conn { return slowToClose{c} })
		f.Client.Transport = f.Transport // Standard would leave an upgrade over https to net/http
		conn := upgradeToEcho(t.Context(), t, f)
		time.AfterFunc(time.Second, func() { conn.Close() })
		_, err := conn.Read(make([]byte, 1))
		AssertErrorIs(t, err, net.ErrClosed)
		Settle()
	}, H1, HTTPS1)
}

func TestUpgradeUsesHTTP1BesideHTTP2(t *testing.T) {
	f := NewFixture(t, H2, switchToEcho, OfferBothProtocols)
	AssertEqual(t, "before", Get(t, f.Client, f.URL), "HTTP/2.0")
	upgradeToEcho(t.Context(), t, f)
	AssertEqual(t, "after", Get(t, f.Client, f.URL), "HTTP/2.0")
}

func TestConnectRequestIsATwoWayStream(t *testing.T) {
	const target = "example.test:443"
	tunnel := func(t *testing.T, rt http.RoundTripper, proxy string) {
		source, upload := io.Pipe()
		defer upload.Close()
		res := Must(rt.RoundTrip(&http.Request{Method: "CONNECT", URL: Must(url.Parse(proxy)), Host: target, Header: http.Header{}, Body: source}))
		defer res.Body.Close()
		AssertEqual(t, "target", res.Header.Get("Target"), target)
		for _, word := range []string{"ping", "pong"} {
			io.WriteString(upload, word)
			ReadExactly(t, res.Body, word)
		}
	}
	t.Run("h1", func(t *testing.T) {
		tunnel(t, NewTransport(t, H1), "http://"+StartRawServer(t, func(c net.Conn, rest *bufio.Reader, req *http.Request) {
			io.WriteString(c, "HTTP/1.1 200 OK\r\nTarget: "+req.RequestURI+"\r\n\r\n")
			io.Copy(c, rest)
		}))
	})
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Target", r.RequestURI)
			EchoAsItComes(w, r)
		})
		tunnel(t, f.Transport, f.URL)
	}, H2, H2C)
}
