package soak

// overlay.json adds this file to internal/soak.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	quichttp "github.com/quic-go/quic-go/http3"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/http3"
	"github.com/sluice/sluice/internal/testkit"
)

// TestSoakHTTP3 loses packets, blocks UDP and restarts the QUIC server, while TCP stays sound.
func TestSoakHTTP3(t *testing.T) {
	defer func(all []lane) { lanes = all }(lanes)
	lanes = []lane{
		{name: "h3 beside h2", tls: true, http2: true},
		{name: "h3 beside https1", tls: true, maxConns: 2 * callers},
	}
	s := runSoak(t, *requests, func(s *soak, l lane, tr *sluice.Transport, first, n int) {
		t.Run(l.name, func(t *testing.T) { s.runHTTP3Lane(t, l, tr, first, n) })
	})
	s.report("served over HTTP/3.0", "served over HTTP/2.0", "served over HTTP/1.1", "packets lost", "silences noticed", "restarts", "retries")
}

// blackout is long enough to be noticed.
const blackout = 1500 * time.Millisecond

func (s *soak) runHTTP3Lane(t *testing.T, l lane, tr *sluice.Transport, first, n int) {
	http3.Enable(tr, http3.Options{Backoff: time.Microsecond})
	var altSvc string
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.tally.add("served over " + r.Proto)
		w.Header().Set("Alt-Svc", altSvc)
		s.ServeHTTP(w, r)
	})
	q := &quicOrigin{handler: handler, addr: "127.0.0.1:0"}
	q.start()
	defer func() { q.stop(false) }()
	relay := testkit.StartUDPRelay(t, "127.0.0.1:0", q.addr)
	altSvc = fmt.Sprintf(`h3=":%d"`, relay.Port())
	o := startOrigin(l, handler)
	defer o.stop()

	var blockedUntil atomic.Int64
	relay.DropIf(func(bool) bool {
		lost := rand.IntN(100) == 0
		if lost {
			s.tally.add("packets lost")
		}
		return lost || time.Now().UnixNano() < blockedUntil.Load()
	})
	s.share(n, func(i int) error {
		switch i % (5 * restartEvery) {
		case 2 * restartEvery:
			s.tally.add("blackouts")
			blockedUntil.Store(time.Now().Add(blackout).UnixNano())
		case restartEvery, 4 * restartEvery:
			s.tally.add("restarts")
			q.restart(i%(5*restartEvery) == restartEvery)
		}
		if conns := tr.Stats().Total.Other["HTTP/3.0"]; conns.Active+conns.Idle == 0 {
			time.Sleep(100 * time.Millisecond) // or TCP would use up the run
		}
		x := newExchange(s.seed, first+i)
		err := s.call(tr, l.url(o.addr()), x)
		if _, noResponse := errors.AsType[*url.Error](err); noResponse && x.upload < 0 && x.ending != cancelSoon && x.ending != timeOut {
			s.fail("GET %d was not moved to TCP: %v", x.token, err)
		}
		return err
	})
	s.drain(tr)
	stats := tr.Stats().Total
	s.tally.addN("retries", stats.Retries)
	s.tally.addN("silences noticed", stats.Closes["unresponsive"])
}

// A quicOrigin is quic-go's server, which can be restarted on its port.
type quicOrigin struct {
	handler http.Handler
	addr    string

	mu   sync.Mutex
	stop func(graceful bool)
}

func (q *quicOrigin) start() {
	socket := testkit.Must(net.ListenPacket("udp", q.addr))
	q.addr = socket.LocalAddr().String()
	// With one key, a new server can tell the clients of the old one that their connections are gone.
	transport := &quic.Transport{Conn: socket, StatelessResetKey: new(quic.StatelessResetKey)}
	limits := &quic.Config{MaxIncomingStreams: 12} // fewer than there are callers
	listener := testkit.Must(transport.ListenEarly(quichttp.ConfigureTLSConfig(serverTLS), limits))
	server := &quichttp.Server{Handler: q.handler}
	var serving sync.WaitGroup
	serving.Go(func() { server.ServeListener(listener) })
	q.stop = func(graceful bool) {
		if graceful {
			ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
			defer cancel()
			server.Shutdown(ctx)
		}
		transport.Close()
		server.Close()
		socket.Close()
		serving.Wait()
	}
}

func (q *quicOrigin) restart(graceful bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stop(graceful)
	q.start()
}
