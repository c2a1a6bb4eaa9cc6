package http3_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	quichttp "github.com/quic-go/quic-go/http3"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/http3"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestMain(m *testing.M) { Main(m) }

const (
	overTCP  = "HTTP/2.0"
	overQUIC = "HTTP/3.0"
)

// A site is an origin on TCP, and on QUIC behind a relay, with a client for it.
type site struct {
	*Fixture
	t      *testing.T
	relay  *UDPRelay
	quic   *quichttp.Server
	altSvc atomic.Pointer[string]

	mu     sync.Mutex
	runs   map[string]int // by path
	events []sluice.ConnEvent
}

type siteConfig struct {
	handler http.HandlerFunc // for every path but "/"
	options http3.Options
	quic    *quic.Config
	maxHead int         // of the QUIC server
	tls     *tls.Config // of the QUIC server
	// script serves QUIC in place of an HTTP/3 server.
	script func(*quic.Conn)
}

func listenUDP(t testing.TB, addr string) net.PacketConn {
	c := Must(net.ListenPacket("udp", addr))
	t.Cleanup(func() { c.Close() })
	return c
}

func serverTLS() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{ServerCert}, NextProtos: []string{"h3"}}
}

func serveQUIC(t testing.TB, socket net.PacketConn, s *quichttp.Server) {
	var serving sync.WaitGroup
	serving.Go(func() { s.Serve(socket) })
	t.Cleanup(func() {
		s.Close()
		socket.Close()
		serving.Wait()
	})
}

func newSite(t *testing.T, config siteConfig) *site {
	s := &site{t: t, runs: map[string]int{}}
	var handler http.HandlerFunc = func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.runs[r.URL.Path]++
		s.mu.Unlock()
		w.Header().Set("Alt-Svc", *s.altSvc.Load())
		if config.handler != nil && r.URL.Path != "/" {
			config.handler(w, r)
		}
	}
	if config.tls == nil {
		config.tls = serverTLS()
	}
	socket := listenUDP(t, "127.0.0.1:0")
	if config.script != nil {
		serveScript(t, socket, config.script)
	} else {
		s.quic = &quichttp.Server{Handler: handler, TLSConfig: config.tls, QUICConfig: config.quic, MaxHeaderBytes: config.maxHead}
		serveQUIC(t, socket, s.quic)
	}
	s.relay = StartUDPRelay(t, "127.0.0.1:0", socket.LocalAddr().String())
	s.advertise(`h3=":%d"`)
	s.Fixture = NewFixture(t, H2, handler)
	s.Client.Timeout = Watchdog
	s.Transport.OnConnEvent = func(e sluice.ConnEvent) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events = append(s.events, e)
	}
	http3.Enable(s.Transport, config.options)
	return s
}

// advertise sets Alt-Svc, with the relay's port for %d.
func (s *site) advertise(value string) {
	s.altSvc.Store(new(strings.ReplaceAll(value, "%d", fmt.Sprint(s.relay.Port()))))
}

func (s *site) ran(path string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.runs[path]
}

// fetch returns the protocol and body of a response. An error is fatal.
func (s *site) fetch(method, path string, body io.Reader) (proto, answer string) {
	s.t.Helper()
	res := Send(s.t, s.Client, NewRequest(s.t, method, s.URL+path, body))
	return res.Proto, ReadBody(s.t, res)
}

func (s *site) wantProto(want string) {
	s.t.Helper()
	if got, _ := s.fetch(http.MethodGet, "/", nil); got != want {
		s.t.Fatalf("got a response over %s, want %s\n%v", got, want, s.Transport.Stats())
	}
}

// discover sends a request over TCP, and waits for the end of the dial that it may start.
func (s *site) discover() {
	s.t.Helper()
	s.wantProto(overTCP)
	Eventually(s.t, "the dial to end", func() bool { return s.totals().Dialing == 0 })
}

func (s *site) upgrade() {
	s.t.Helper()
	s.discover()
	s.wantProto(overQUIC)
}

func (s *site) awaitQUIC() {
	s.t.Helper()
	Eventually(s.t, "HTTP/3", func() bool {
		time.Sleep(10 * time.Millisecond)
		proto, _ := s.fetch(http.MethodGet, "/", nil)
		return proto == overQUIC
	})
}

func (s *site) totals() sluice.Counts { return s.Transport.Stats().Total }

// dialError returns the error of the first dial that failed.
func (s *site) dialError() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.events {
		if e.Kind == "dial_failed" {
			return e.Err
		}
	}
	return nil
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Write(body)
}
