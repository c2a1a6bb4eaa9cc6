package testkit

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
)

// BalanceOver turns Balance on for a host "a" with these IPs, and warms it up.
func (n *SimNet) BalanceOver(ips ...string) {
	n.T.Helper()
	n.Transport.Balance = true
	n.DNS.Set(SimHost("a"), ips...)
	n.Spread(len(ips))
}

// Spread makes count calls to host "a", one at a time, and counts them by IP.
func (n *SimNet) Spread(count int) map[string]int {
	n.T.Helper()
	served := map[string]int{}
	for range count {
		served[n.IPOf(n.Get("a"))]++
	}
	return served
}

// Trickle keeps requests flowing to host "a" for d.
func (n *SimNet) Trickle(d time.Duration) {
	n.T.Helper()
	const gap = 500 * time.Millisecond
	for range d / gap {
		n.Sleep(gap)
		n.Get("a")
	}
}

// ByIP groups calls that have reached the server.
func (n *SimNet) ByIP(calls []*SimCall) map[string][]*SimCall {
	n.T.Helper()
	n.WantServed(calls)
	groups := map[string][]*SimCall{}
	for _, c := range calls {
		groups[n.IPOf(c.On())] = append(groups[n.IPOf(c.On())], c)
	}
	return groups
}

func (n *SimNet) WantInFlight(calls []*SimCall, want map[string]int) {
	n.T.Helper()
	got := map[string]int{}
	for ip, group := range n.ByIP(calls) {
		got[ip] = len(group)
	}
	MustEqual(n.T, "requests in flight", got, want)
}

func (n *SimNet) OpenTo(ip string) []int {
	return slices.DeleteFunc(n.Open(), func(number int) bool { return n.IPOf(number) != ip })
}

// RouteBySNI makes the server refuse requests for another host than the handshake named.
func (n *SimNet) RouteBySNI() {
	n.Respond = func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.Host, r.TLS.ServerName+":") {
			w.WriteHeader(http.StatusMisdirectedRequest)
			return
		}
		io.Copy(w, r.Body)
	}
}

func (n *SimNet) Preconnect(name string, count int) {
	n.T.Helper()
	if err := n.Transport.Preconnect(n.T.Context(), n.URL(name), count); err != nil {
		n.T.Fatal(err)
	}
	synctest.Wait()
}

// Shutdown calls Shutdown in the background.
func (n *SimNet) Shutdown(ctx context.Context) <-chan error {
	result := make(chan error, 1)
	go func() { result <- n.Transport.Shutdown(ctx) }()
	synctest.Wait()
	return result
}

func (n *SimNet) DialsTake(d time.Duration) {
	n.DialDelay = func(int) time.Duration { return d }
}

func (n *SimNet) WantDials(want int) {
	n.T.Helper()
	MustEqual(n.T, "dials", len(n.Dialled()), want)
}

// WantServed checks that every call has reached the server.
func (n *SimNet) WantServed(calls []*SimCall) {
	n.T.Helper()
	if conns := SimConnsOf(calls...); slices.Contains(conns, 0) {
		n.T.Fatalf("some requests still wait; their connections are %v", conns)
	}
}

// DialOwnTLS makes the transport reach IPA through DialTLSContext.
func (n *SimNet) DialOwnTLS() {
	n.Transport.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		host, port, _ := net.SplitHostPort(addr)
		raw, err := n.Dial(ctx, network, net.JoinHostPort(IPA, port))
		if err != nil {
			return nil, err
		}
		c := tls.Client(raw, &tls.Config{ServerName: host, RootCAs: CA.Roots, NextProtos: []string{"h2", "http/1.1"}})
		return c, c.HandshakeContext(ctx)
	}
}

func (n *SimNet) SendKeepAlive(value string) {
	n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Keep-Alive", value) }
}

// Refusal returns the error of a POST that must fail at once, unsent and with its body closed.
func (n *SimNet) Refusal(name string) error {
	n.T.Helper()
	body := &SimBody{Reader: strings.NewReader("payload")}
	c := n.Launch(NewRequest(n.T, http.MethodPost, n.URL(name), body))
	MustEqual(n.T, "ended at once", c.Ended(), true)
	MustEqual(n.T, "Unsent", sluice.Unsent(c.Err), true)
	MustEqual(n.T, "closes of the body", body.closes.Load(), 1)
	return c.Err
}

func (n *SimNet) WantRefused(name string, want error) {
	n.T.Helper()
	if err := n.Refusal(name); !errors.Is(err, want) {
		n.T.Fatalf("the request was refused with %v, want %v", err, want)
	}
}

// GetAfresh makes a call on a new connection and returns the IPs dialled for it.
func (n *SimNet) GetAfresh(name string) []string {
	n.T.Helper()
	n.Transport.CloseIdleConnections()
	before := len(n.Dialled())
	n.Get(name)
	return n.Dialled()[before:]
}

// WithConns returns c with conns filed under the network's protocol.
func (n *SimNet) WithConns(conns sluice.ConnCounts, c sluice.Counts) sluice.Counts {
	if n.Mode.IsHTTP2() {
		c.HTTP2 = conns
	} else {
		c.HTTP1 = conns
	}
	return c
}

// Seen returns what OnConnEvent has been told.
func (n *SimNet) Seen() []sluice.ConnEvent {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.events)
}
