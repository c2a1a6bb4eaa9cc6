package sluice_test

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

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/sluice/sluice"
)

// The addresses that pool tests spread a host over.
const (
	ipA = "127.0.0.1"
	ipB = "127.0.0.2"
	ipC = "127.0.0.3"
	ipD = "127.0.0.4"
)

// A simDNS is a Resolver that tests edit. Unlisted hosts resolve to ipA.
type simDNS struct {
	mu      sync.Mutex
	records map[string][]netip.Addr
	err     error
	asked   int
}

func (d *simDNS) set(host string, ips ...string) {
	addrs := []netip.Addr{}
	for _, ip := range ips {
		addrs = append(addrs, netip.MustParseAddr(ip))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.records == nil {
		d.records = map[string][]netip.Addr{}
	}
	d.records[host] = addrs
}

func (d *simDNS) failWith(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = err
}

func (d *simDNS) lookups() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.asked
}

func (d *simDNS) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asked++
	if d.err != nil {
		return nil, d.err
	}
	if addrs, listed := d.records[host]; listed {
		return slices.Clone(addrs), nil
	}
	return []netip.Addr{netip.MustParseAddr(ipA)}, nil
}

// A simFault is what an IP does to those who dial it.
type simFault string

const (
	simHealthy simFault = ""
	simRefuses simFault = "refuses"
	simSilent  simFault = "silent"   // the dial never ends
	simHangsUp simFault = "hangs up" // accepts, then closes at the first byte
	simMute    simFault = "mute"     // accepts, then says nothing
)

// A simNet is an in-memory network in a synctest bubble, with one server
// behind every IP and a transport that uses it. Its methods return once
// everything has settled, so a test reads as a transcript.
type simNet struct {
	t   *testing.T
	m   mode
	tr  *sluice.Transport
	dns simDNS

	// Set these before the requests that they affect.
	respond   http.HandlerFunc            // answers a released call; nil sends "ok"
	dialDelay func(nth int) time.Duration // how long the nth dial takes, from 1

	listener *memListener

	mu      sync.Mutex
	faults  map[string]simFault
	dials   []string // the IP of every dial
	pending int      // dials that have not returned
	conns   []*simConn
	calls   []*simCall
	events  []sluice.ConnEvent
}

// eachSim runs test on a new simNet for each of modes, or for all four.
func eachSim(t *testing.T, test func(*testing.T, *simNet), modes ...mode) {
	t.Helper()
	eachSimWith(t, func(*httptest.Server) {}, test, modes...)
}

// eachSimWith is eachSim with an option for the server.
func eachSimWith(t *testing.T, option func(*httptest.Server), test func(*testing.T, *simNet), modes ...mode) {
	t.Helper()
	eachMode(t, func(t *testing.T, m mode) {
		synctest.Test(t, func(t *testing.T) { test(t, newSimNet(t, m, option)) })
	}, modes...)
}

// simStreamLimit sets the server's HTTP/2 stream limit. At 1, both protocols
// need a connection for each request.
func simStreamLimit(limit int) func(*httptest.Server) {
	return func(s *httptest.Server) { s.Config.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: limit} }
}

func newSimNet(t *testing.T, m mode, option func(*httptest.Server)) *simNet {
	n := &simNet{t: t, m: m, listener: newMemListener(), faults: map[string]simFault{}}
	startServer(t, m, n.serve, onListener(n.listener), option)
	n.tr = &sluice.Transport{
		TLSClientConfig:   &tls.Config{RootCAs: testCA.roots},
		ForceAttemptHTTP2: true,
		DialContext:       n.dial,
		Resolver:          &n.dns,
		OnConnEvent: func(e sluice.ConnEvent) {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.events = append(n.events, e)
		},
	}
	if m == h2c {
		n.tr.Protocols = m.protocols()
	}
	t.Cleanup(func() {
		n.tr.Close()
		synctest.Wait()
		if open := n.open(); len(open) > 0 || n.pendingDials() > 0 {
			t.Errorf("after Close, connections %v are open and %d dials run", open, n.pendingDials())
		}
	})
	return n
}

// simHost is the full name of the host that tests call name.
func simHost(name string) string { return name + ".example.test" }

// url is both the URL of a host and its key in Stats.Hosts.
func (n *simNet) url(name string) string { return n.m.scheme() + "://" + simHost(name) + ":8000" }

// sleep advances the clock.
func (n *simNet) sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (n *simNet) setFault(ip string, fault simFault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults[ip] = fault
}

// A simConn is the client's end of a connection.
type simConn struct {
	net.Conn
	number int // from 1, in order of connecting
	remote netip.AddrPort
	server net.Conn
	closed atomic.Bool
}

func (c *simConn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }

func (c *simConn) Close() error {
	c.closed.Store(true)
	return c.Conn.Close()
}

// A simServerConn gives the handler the connection's number as the client's port.
type simServerConn struct {
	net.Conn
	number int
}

func (c simServerConn) RemoteAddr() net.Addr {
	return &net.TCPAddr{IP: net.ParseIP(ipA), Port: c.number}
}

func (n *simNet) dial(ctx context.Context, network, addr string) (net.Conn, error) {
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
	case fault == simSilent:
	case n.dialDelay != nil:
		connected = time.After(n.dialDelay(nth))
	default:
		connected = time.After(0)
	}
	select {
	case <-connected:
		if fault == simRefuses {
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
	client, server := memPipe()
	c := &simConn{Conn: client, number: len(n.conns) + 1, remote: remote, server: server}
	n.conns = append(n.conns, c)
	n.mu.Unlock()

	switch fault {
	case simHangsUp:
		go func() {
			server.Read(make([]byte, 1))
			server.Close()
		}()
	case simHealthy:
		select {
		case n.listener.conns <- simServerConn{server, c.number}:
		case <-n.listener.closed:
			server.Close()
		}
	}
	return c, nil
}

// dialled returns the IP of every dial so far.
func (n *simNet) dialled() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.dials)
}

func (n *simNet) pendingDials() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.pending
}

func (n *simNet) conn(number int) *simConn {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.conns[number-1]
}

// ipOf returns the IP that a connection leads to.
func (n *simNet) ipOf(number int) string { return n.conn(number).remote.Addr().String() }

// open returns the numbers of the connections that the client has not closed.
func (n *simNet) open() []int {
	n.mu.Lock()
	defer n.mu.Unlock()
	var numbers []int
	for _, c := range n.conns {
		if !c.closed.Load() {
			numbers = append(numbers, c.number)
		}
	}
	return numbers
}

// hangUp closes the server's end of a connection.
func (n *simNet) hangUp(number int) {
	server := n.conn(number).server
	server.SetWriteDeadline(time.Now()) // or a handler that sees the close could still answer
	server.Close()
	synctest.Wait()
}

// A simCall is a request that the server holds until the test releases it.
type simCall struct {
	n        *simNet
	released chan struct{}
	cancel   context.CancelFunc
	conn     atomic.Int32 // where it last reached the server; 0 until then
	done     chan struct{}
	status   int
	err      error
}

func (n *simNet) serve(w http.ResponseWriter, r *http.Request) {
	if id, err := strconv.Atoi(r.Header.Get("Call")); err == nil {
		n.mu.Lock()
		c := n.calls[id]
		n.mu.Unlock()
		c.conn.Store(int32(simConnNumber(r)))
		select {
		case <-c.released:
		case <-r.Context().Done():
			return
		}
	}
	if n.respond != nil {
		n.respond(w, r)
		return
	}
	io.WriteString(w, "ok")
}

// simConnNumber returns the number of the connection that carried r.
func simConnNumber(r *http.Request) int { return int(netip.MustParseAddrPort(r.RemoteAddr).Port()) }

// launch sends req and reads the response in the background.
func (n *simNet) launch(req *http.Request) *simCall {
	ctx, cancel := context.WithCancel(req.Context())
	c := &simCall{n: n, released: make(chan struct{}), cancel: cancel, done: make(chan struct{})}
	n.mu.Lock()
	req.Header.Set("Call", strconv.Itoa(len(n.calls)))
	n.calls = append(n.calls, c)
	n.mu.Unlock()
	tr := n.tr
	go func() {
		defer close(c.done)
		defer cancel()
		var res *http.Response
		if res, c.err = tr.RoundTrip(req.WithContext(ctx)); c.err == nil {
			defer res.Body.Close()
			c.status = res.StatusCode
			_, c.err = io.Copy(io.Discard, res.Body)
		}
	}()
	synctest.Wait()
	return c
}

// request returns a GET for the named host.
func (n *simNet) request(name string) *http.Request {
	return newRequest(n.t, http.MethodGet, n.url(name), nil)
}

// start launches a GET to the named host.
func (n *simNet) start(name string) *simCall { return n.launch(n.request(name)) }

// startMany starts count calls, one after the other.
func (n *simNet) startMany(name string, count int) []*simCall {
	calls := make([]*simCall, count)
	for i := range calls {
		calls[i] = n.start(name)
	}
	return calls
}

// get makes a whole call and returns the connection that carried it.
func (n *simNet) get(name string) int {
	n.t.Helper()
	return n.start(name).finish()
}

// on returns the connection on which c reached the server, or 0.
func (c *simCall) on() int { return int(c.conn.Load()) }

func (c *simCall) ended() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// result waits for c to end by itself.
func (c *simCall) result() error {
	c.n.t.Helper()
	await(c.n.t, c.done)
	synctest.Wait()
	return c.err
}

// answer lets the server respond, and returns the call's error.
func (c *simCall) answer() error {
	c.n.t.Helper()
	close(c.released)
	return c.result()
}

// finish is answer for a call that must succeed. It returns the connection.
func (c *simCall) finish() int {
	c.n.t.Helper()
	if err := c.answer(); err != nil {
		c.n.t.Fatal(err)
	}
	return c.on()
}

// abandon cancels c.
func (c *simCall) abandon() {
	c.n.t.Helper()
	c.cancel()
	c.fails(context.Canceled)
}

// fails checks that c ends with an error that matches want.
func (c *simCall) fails(want error) {
	c.n.t.Helper()
	if err := c.result(); !cmp.Equal(err, want, cmpopts.EquateErrors()) {
		c.n.t.Fatalf("the request ended with %v, want %v", err, want)
	}
}

func (n *simNet) finishAll(calls []*simCall) {
	n.t.Helper()
	for _, c := range calls {
		c.finish()
	}
}

// simConnsOf returns the connection of each call, with 0 for one that waits.
func simConnsOf(calls ...*simCall) []int {
	numbers := make([]int, len(calls))
	for i, c := range calls {
		numbers[i] = c.on()
	}
	return numbers
}

// wantOpen checks which connections are open.
func (n *simNet) wantOpen(numbers ...int) {
	n.t.Helper()
	mustEqual(n.t, "open connections", n.open(), slices.Sorted(slices.Values(numbers)))
}

// simCloses counts closed connections by reason.
type simCloses = map[sluice.CloseReason]uint64

// wantCloses checks why connections have been closed.
func (n *simNet) wantCloses(want simCloses) {
	n.t.Helper()
	mustEqual(n.t, "closes", n.tr.Stats().Total.Closes, want)
}

// mustEqual ends the test if got differs from want, since the later steps of
// a transcript build on the earlier ones.
func mustEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}
