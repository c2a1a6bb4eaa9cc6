//go:build linux

package interop

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
	"time"

	"github.com/coder/websocket"
)

// reverseProxy serves an httputil.ReverseProxy that reaches backend through
// sluice, and returns a client of that proxy.
func reverseProxy(t *testing.T, p protocol, backend *httptest.Server) *client {
	target, err := url.Parse(backend.URL)
	must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = newClient(t, p, backend.URL).transport
	return newClient(t, h1, serveGo(t, h1, proxy).URL)
}

func TestReverseProxyRelaysLargeBodies(t *testing.T) {
	overProtocols(t, allProtocols, func(t *testing.T, p protocol) {
		c := reverseProxy(t, p, serveGo(t, p, site.handler()))
		must(t, c.getLarge())
		must(t, c.echo(largeFile))
	})
}

// The backend sends an event only when the last one has arrived, so any
// buffering on the way would stall the test.
func TestReverseProxyRelaysServerSentEvents(t *testing.T) {
	overProtocols(t, allProtocols, func(t *testing.T, p protocol) {
		events, hungUp := make(chan string, 1), make(chan struct{})
		c := reverseProxy(t, p, serveGo(t, p, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			for {
				w.(http.Flusher).Flush()
				select {
				case event := <-events:
					fmt.Fprint(w, event, "\n")
				case <-r.Context().Done():
					close(hungUp)
					return
				}
			}
		})))

		res, err := c.Get(c.base)
		must(t, err)
		defer res.Body.Close()
		if res.StatusCode != http.StatusOK {
			t.Fatalf("status %d", res.StatusCode)
		}
		stream := bufio.NewReader(res.Body)
		for i := range 20 {
			want := fmt.Sprintf("data: %d\n", i)
			events <- want
			got, err := stream.ReadString('\n')
			must(t, err)
			if blank, _ := stream.ReadString('\n'); got != want || blank != "\n" {
				t.Fatalf("event = %q then %q, want %q then a blank line", got, blank, want)
			}
		}

		res.Body.Close()
		select {
		case <-hungUp:
		case <-time.After(watchdog):
			t.Error("the backend did not learn that the client had left")
		}
	})
}

// serveWebSocket serves an echo at /socket and the site elsewhere. Over TLS it
// offers HTTP/2 too, which an upgrade must not be sent on.
func serveWebSocket(t *testing.T, p protocol) *httptest.Server {
	mux := http.NewServeMux()
	mux.Handle("/", site.handler())
	mux.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, nil)
		if err != nil {
			return
		}
		defer conn.CloseNow()
		conn.SetReadLimit(-1)
		for {
			kind, message, err := conn.Read(r.Context())
			if err != nil || conn.Write(r.Context(), kind, message) != nil {
				return
			}
		}
	})
	return serveGo(t, p, mux)
}

// talk holds a WebSocket conversation, with plain requests between its messages.
func talk(t *testing.T, c *client) {
	ctx, cancel := context.WithTimeout(t.Context(), watchdog)
	defer cancel()
	must(t, c.getSmall())
	conn, _, err := websocket.Dial(ctx, c.base+"/socket", &websocket.DialOptions{HTTPClient: &c.Client})
	must(t, err)
	defer conn.CloseNow()
	conn.SetReadLimit(-1)
	for _, want := range [][]byte{[]byte("hello"), {}, largeFile[:1<<20], smallFile} {
		must(t, conn.Write(ctx, websocket.MessageBinary, want))
		_, got, err := conn.Read(ctx)
		must(t, err)
		if !bytes.Equal(got, want) {
			t.Fatalf("sent %d bytes and received %d others", len(want), len(got))
		}
		// The socket has left the pool, so neither of these may touch it.
		must(t, c.getSmall())
		c.CloseIdleConnections()
	}
	must(t, conn.Close(websocket.StatusNormalClosure, ""))
}

func TestWebSocket(t *testing.T) {
	overProtocols(t, []protocol{h1, https1, h2}, func(t *testing.T, p protocol) {
		talk(t, newClient(t, p, serveWebSocket(t, p).URL))
	})
}

func TestReverseProxyRelaysWebSocket(t *testing.T) {
	overProtocols(t, []protocol{h1, https1, h2}, func(t *testing.T, p protocol) {
		talk(t, reverseProxy(t, p, serveWebSocket(t, p)))
	})
}
