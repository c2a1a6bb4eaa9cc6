package testkit

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
)

// A SimFault is what an IP does to those who dial it.
type SimFault string

const (
	SimHealthy SimFault = ""
	SimRefuses SimFault = "refuses"
	SimSilent  SimFault = "silent"   // the dial never ends
	SimHangsUp SimFault = "hangs up" // accepts, then closes at the first byte
	SimMute    SimFault = "mute"     // accepts, then says nothing
)

// A SimNet is an in-memory network in a synctest bubble, with one server
// behind every IP and a transport that uses it. Its methods return once
// everything has settled, so a test reads as a transcript.
type SimNet struct {
	T         *testing.T
	Mode      Mode
	Transport *sluice.Transport
	DNS       SimDNS

	// Set these before the requests that they affect.
	Respond   http.HandlerFunc            // answers a released call; nil sends "ok"
	DialDelay func(nth int) time.Duration // how long the nth dial takes, from 1

	Listener *MemListener

	mu      sync.Mutex
	faults  map[string]SimFault
	dials   []string // the IP of every dial
	pending int      // dials that have not returned
	conns   []*SimConn
	Calls   []*SimCall
	events  []sluice.ConnEvent
}

// EachSim runs test on a new SimNet for each of modes, or for all four.
func EachSim(t *testing.T, test func(*testing.T, *SimNet), modes ...Mode) {
	t.Helper()
	EachSimWith(t, func(*httptest.Server) {}, test, modes...)
}

// EachSimWith is EachSim with an option for the server.
func EachSimWith(t *testing.T, option func(*httptest.Server), test func(*testing.T, *SimNet), modes ...Mode) {
	t.Helper()
	EachMode(t, func(t *testing.T, m Mode) {
		synctest.Test(t, func(t *testing.T) { test(t, NewSimNet(t, m, option)) })
	}, modes...)
}

// SimStreamLimit sets the server's HTTP/2 stream limit. At 1, both protocols
// need a connection for each request.
func SimStreamLimit(limit int) func(*httptest.Server) {
	return func(s *httptest.Server) { s.Config.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: limit} }
}

func NewSimNet(t *testing.T, m Mode, option func(*httptest.Server)) *SimNet {
	n := &SimNet{T: t, Mode: m, Listener: NewMemListener(), faults: map[string]SimFault{}}
	StartServer(t, m, n.serve, OnListener(n.Listener), option)
	n.Transport = &sluice.Transport{
		TLSClientConfig:   &tls.Config{RootCAs: CA.Roots},
		ForceAttemptHTTP2: true,
		DialContext:       n.Dial,
		Resolver:          &n.DNS,
		OnConnEvent: func(e sluice.ConnEvent) {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.events = append(n.events, e)
		},
	}
	if m == H2C {
		n.Transport.Protocols = m.Protocols()
	}
	t.Cleanup(func() {
		n.Transport.Close()
		synctest.Wait()
		if open := n.Open(); len(open) > 0 || n.PendingDials() > 0 {
			t.Errorf("after Close, connections %v are open and %d dials run", open, n.PendingDials())
		}
	})
	return n
}

// SimHost is the full name of the host that tests call name.
func SimHost(name string) string { return name + ".example.test" }

// URL is both the URL of a host and its key in Stats.Hosts.
func (n *SimNet) URL(name string) string { return n.Mode.Scheme() + "://" + SimHost(name) + ":8000" }

// Sleep advances the clock.
func (n *SimNet) Sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (n *SimNet) SetFault(ip string, fault SimFault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults[ip] = fault
}

// A SimConn is the client's end of a connection.
type SimConn struct {
	net.Conn
	number int // from 1, in order of connecting
	remote netip.AddrPort
	Server net.Conn
	Closed atomic.Bool
}

func (c *SimConn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }

func (c *SimConn) Close() error {
	c.Closed.Store(true)
	return c.Conn.Close()
}

// A SimServerConn gives the handler the connection's number as the client's port.
type SimServerConn struct {
	net.Conn
	Number int
}

func (c SimServerConn) RemoteAddr() net.Addr {
	return &net.TCPAddr{IP: net.ParseIP(IPA), Port: c.Number}
}

func (n *SimNet) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	remote, err := netip.ParseAddrPort(addr)
	if err != nil {
		return nil, err
	}
	ip := remote.Addr().String()
	n.mu.Lock()
	n.dials = append(n.dials, ip)
	n.pending++
	nth, fault := len(n.dials), n.faults[ip]
	n.mu.Unlock()

	var connected <-chan time.Time
	switch {
	case fault == SimSilent:
	case n.DialDelay != nil:
		connected = time.After(n.DialDelay(nth))
	default:
		connected = time.After(0)
	}
	select {
	case <-connected:
		if fault == SimRefuses {
			err = syscall.ECONNREFUSED
		}
	case <-ctx.Done():
		err = ctx.Err()
	}

	n.mu.Lock()
	n.pending--
	if err != nil {
		n.mu.Unlock()
		return nil, &net.OpError{Op: "dial", Net: network, Addr: net.TCPAddrFromAddrPort(remote), Err: err}
	}
	client, server := MemPipe()
	c := &SimConn{Conn: client, number: len(n.conns) + 1, remote: remote, Server: server}
	n.conns = append(n.conns, c)
	n.mu.Unlock()

	switch fault {
	case SimHangsUp:
		go func() {
			server.Read(make([]byte, 1))
			server.Close()
		}()
	case SimHealthy:
		select {
		case n.Listener.Conns <- SimServerConn{server, c.number}:
		case <-n.Listener.closed:
			server.Close()
		}
	}
	return c, nil
}

// Dialled returns the IP of every dial so far.
func (n *SimNet) Dialled() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.dials)
}

func (n *SimNet) PendingDials() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.pending
}

func (n *SimNet) Conn(number int) *SimConn {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.conns[number-1]
}

// IPOf returns the IP that a connection leads to.
func (n *SimNet) IPOf(number int) string { return n.Conn(number).remote.Addr().String() }

// Open returns the numbers of the connections that the client has not closed.
func (n *SimNet) Open() []int {
	n.mu.Lock()
	defer n.mu.Unlock()
	var numbers []int
	for _, c := range n.conns {
		if !c.Closed.Load() {
			numbers = append(numbers, c.number)
		}
	}
	return numbers
}

// HangUp closes the server's end of a connection.
func (n *SimNet) HangUp(number int) {
	server := n.Conn(number).Server
	server.SetWriteDeadline(time.Now()) // or a handler that sees the close could still answer
	server.Close()
	synctest.Wait()
}

func (n *SimNet) serve(w http.ResponseWriter, r *http.Request) {
	if id, err := strconv.Atoi(r.Header.Get("Call")); err == nil {
		n.mu.Lock()
		c := n.Calls[id]
		n.mu.Unlock()
		c.conn.Store(int32(SimConnNumber(r)))
		select {
		case <-c.Released:
		case <-r.Context().Done():
			return
		}
	}
	if n.Respond != nil {
		n.Respond(w, r)
		return
	}
	io.WriteString(w, "ok")
}

// SimConnNumber returns the number of the connection that carried r.
func SimConnNumber(r *http.Request) int { return int(netip.MustParseAddrPort(r.RemoteAddr).Port()) }

// Launch sends req and reads the response in the background.
func (n *SimNet) Launch(req *http.Request) *SimCall {
	ctx, cancel := context.WithCancel(req.Context())
	c := &SimCall{n: n, Released: make(chan struct{}), cancel: cancel, done: make(chan struct{})}
	n.mu.Lock()
	req.Header.Set("Call", strconv.Itoa(len(n.Calls)))
	n.Calls = append(n.Calls, c)
	n.mu.Unlock()
	tr := Via(n.Transport)
	go func() {
		defer close(c.done)
		defer cancel()
		var res *http.Response
		res, c.Err = tr.RoundTrip(req.WithContext(ctx))
		if c.Err == nil {
			defer res.Body.Close()
			c.Status = res.StatusCode
			_, c.Err = io.Copy(io.Discard, res.Body)
		}
	}()
	synctest.Wait()
	return c
}

// Request returns a GET for the named host.
func (n *SimNet) Request(name string) *http.Request {
	return NewRequest(n.T, http.MethodGet, n.URL(name), nil)
}

// Start launches a GET to the named host.
func (n *SimNet) Start(name string) *SimCall { return n.Launch(n.Request(name)) }

// StartMany starts count calls, one after the other.
func (n *SimNet) StartMany(name string, count int) []*SimCall {
	calls := make([]*SimCall, count)
	for i := range calls {
		calls[i] = n.Start(name)
	}
	return calls
}

// Get makes a whole call and returns the connection that carried it.
func (n *SimNet) Get(name string) int {
	n.T.Helper()
	return n.Start(name).Finish()
}

func (n *SimNet) FinishAll(calls []*SimCall) {
	n.T.Helper()
	for _, c := range calls {
		c.Finish()
	}
}

// WantOpen checks which connections are open.
func (n *SimNet) WantOpen(numbers ...int) {
	n.T.Helper()
	MustEqual(n.T, "open connections", n.Open(), slices.Sorted(slices.Values(numbers)))
}

// SimCloses counts closed connections by reason.
type SimCloses = map[sluice.CloseReason]uint64

// WantCloses checks why connections have been closed.
func (n *SimNet) WantCloses(want SimCloses) {
	n.T.Helper()
	MustEqual(n.T, "closes", n.Transport.Stats().Total.Closes, want)
}
