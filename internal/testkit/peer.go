package testkit

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/sluice/sluice"
	"golang.org/x/net/http2"
)

// A Medium is a protocol and the kind of connection that carries it.
type Medium struct {
	Mode
	Carrier Carrier
}

type Carrier string

const (
	BareSocket    Carrier = "socket"  // a *net.TCPConn, which takes the fast path
	WrappedSocket Carrier = "wrapped" // the same behind another type, which takes the portable path
	BubblePipe    Carrier = "bubble"  // a MemPipe in a synctest bubble
)

var (
	H1Bubble = Medium{H1, BubblePipe}
	H2Bubble = Medium{H2C, BubblePipe}

	H1Sockets = []Medium{{H1, BareSocket}, {HTTPS1, BareSocket}, {H1, WrappedSocket}, {HTTPS1, WrappedSocket}}
	H2Sockets = []Medium{{H2C, BareSocket}, {H2, BareSocket}, {H2, WrappedSocket}}

	H1Media  = slices.Concat(H1Sockets, []Medium{H1Bubble})
	H2Media  = slices.Concat(H2Sockets, []Medium{H2Bubble})
	AllMedia = slices.Concat(H1Media, H2Media)
	Bubbles  = []Medium{H1Bubble, H2Bubble}
)

// EachMedium runs test as a subtest for each of media.
func EachMedium(t *testing.T, media []Medium, test func(*testing.T, Medium)) {
	t.Helper()
	for _, m := range media {
		t.Run(string(m.Mode)+"-"+string(m.Carrier), func(t *testing.T) {
			if m.Carrier == BubblePipe {
				synctest.Test(t, func(t *testing.T) { test(t, m) })
			} else {
				test(t, m)
			}
		})
	}
}

// A PeerStep is one thing that a scripted server does on a connection.
type PeerStep func(*PeerConn)

// A PeerScript is what a scripted server does on one connection. After the
// last step it serves honestly, answering each request with its path and body.
type PeerScript []PeerStep

// A Peer is a scripted server and a transport that reaches it. Set the fields
// of tr before the first request.
type Peer struct {
	Medium
	T         testing.TB
	URL       string
	Transport *sluice.Transport
	Notes     Journal // for steps to write down what they saw
	handed    chan *PeerConn

	mu       sync.Mutex
	scripts  []PeerScript // one for each of the first connections
	others   PeerScript   // for the rest
	sockets  []net.Conn
	arrivals []PeerArrival
}

// A PeerArrival is a request head that the peer read.
type PeerArrival struct {
	Conn int // counted from 0, in the order accepted
	Path string
}

// StartPeer plays one script on each of the first connections, and serves
// later ones honestly.
func StartPeer(t testing.TB, m Medium, scripts ...PeerScript) *Peer {
	p := &Peer{Medium: m, T: t, Transport: NewTransport(t, m.Mode), scripts: scripts, handed: make(chan *PeerConn, 64)}
	var l net.Listener
	if m.Carrier == BubblePipe {
		pipes := NewMemListener()
		l, p.Transport.DialContext = pipes, pipes.DialContext
	} else {
		l = Listen(t, "127.0.0.1:0")
	}
	if m.Carrier == WrappedSocket {
		p.WrapConns(func(c net.Conn) net.Conn { return struct{ net.Conn }{c} })
	}
	p.URL = m.Scheme() + "://" + l.Addr().String()

	var acceptor, players sync.WaitGroup
	acceptor.Go(func() {
		for {
			socket, err := l.Accept()
			if err != nil {
				return
			}
			c, script := p.adopt(socket)
			players.Go(func() { c.run(script) })
		}
	})
	t.Cleanup(func() {
		p.Transport.Close()
		l.Close()
		acceptor.Wait()
		for _, socket := range p.sockets {
			socket.Close()
		}
		players.Wait()
	})
	return p
}

// WrapConns passes each of the transport's connections through wrap.
func (p *Peer) WrapConns(wrap func(net.Conn) net.Conn) {
	dial := p.Transport.DialContext
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	p.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return wrap(c), nil
	}
}

// OnOtherConns sets the script for connections that have none of their own.
func (p *Peer) OnOtherConns(steps ...PeerStep) *Peer {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.others = steps
	return p
}

func (p *Peer) adopt(socket net.Conn) (*PeerConn, PeerScript) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &PeerConn{Peer: p, index: len(p.sockets), socket: socket, cork: &corkedConn{Conn: socket}}
	c.Conn = c.cork
	p.sockets = append(p.sockets, socket)
	if p.IsTLS() {
		alpn := "http/1.1"
		if p.IsHTTP2() {
			alpn = "h2"
		}
		c.Conn = tls.Server(c.cork, &tls.Config{Certificates: []tls.Certificate{ServerCert}, NextProtos: []string{alpn}})
	}
	c.in = bufio.NewReader(c.Conn)
	if c.index < len(p.scripts) {
		return c, p.scripts[c.index]
	}
	return c, p.others
}

// ConnCount is the number of connections accepted so far.
func (p *Peer) ConnCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.sockets)
}

// ConnsThatSaw returns the connection of each arrival of a request for path.
func (p *Peer) ConnsThatSaw(path string) []int {
	p.mu.Lock()
	defer p.mu.Unlock()
	conns := []int{}
	for _, a := range p.arrivals {
		if a.Path == path {
			conns = append(conns, a.Conn)
		}
	}
	return conns
}

// WantArrivals checks how often, and on which connections, path was asked for.
func (p *Peer) WantArrivals(path string, conns ...int) {
	p.T.Helper()
	if got := p.ConnsThatSaw(path); !slices.Equal(got, conns) {
		p.T.Errorf("%s arrived on connections %v, want %v", path, got, conns)
	}
}

// Driven is the script that leaves a connection to the test, which gets it
// from accept.
var Driven = PeerScript{HandOver}

func HandOver(c *PeerConn) {
	c.byTest = true
	runtime.Goexit()
}

// Accept returns the next connection whose script has reached HandOver.
func (p *Peer) Accept() *PeerConn {
	p.T.Helper()
	return Await(p.T, p.handed)
}

// Request returns a request that gives up, with ErrPeerHang, after a long while.
func (p *Peer) Request(method, path string, body io.Reader) *http.Request {
	ctx, cancel := context.WithTimeoutCause(p.T.Context(), 2*Watchdog, ErrPeerHang)
	p.T.Cleanup(cancel)
	return Must(http.NewRequestWithContext(ctx, method, p.URL+path, body))
}

var ErrPeerHang = errors.New("hang: the request outlived the test's watchdog")

// Cancellable is request, with a function that cancels it.
func (p *Peer) Cancellable(method, path string, body io.Reader) (*http.Request, context.CancelFunc) {
	req := p.Request(method, path, body)
	ctx, cancel := context.WithCancel(req.Context())
	p.T.Cleanup(cancel)
	return req.WithContext(ctx), cancel
}

func (p *Peer) RoundTrip(req *http.Request) PeerReply {
	res, err := Via(p.Transport).RoundTrip(req)
	return PeerReply{Response: res, Err: err}
}

// Do sends req and reads the whole response.
func (p *Peer) Do(req *http.Request) PeerReply { return p.RoundTrip(req).Finish() }

// Start is do in the background.
func (p *Peer) Start(req *http.Request) <-chan PeerReply {
	reply := make(chan PeerReply, 1)
	go func() { reply <- p.Do(req) }()
	return reply
}

// Open is start with the response's body left unread.
func (p *Peer) Open(req *http.Request) <-chan PeerReply {
	reply := make(chan PeerReply, 1)
	go func() { reply <- p.RoundTrip(req) }()
	return reply
}

// StartGet is start for a GET.
func (p *Peer) StartGet(path string) <-chan PeerReply {
	return p.Start(p.Request(http.MethodGet, path, nil))
}

// WantHonest checks that a GET of path gets its own answer.
func (p *Peer) WantHonest(path string) {
	p.T.Helper()
	WantReply{Body: path}.Check(p.T, p.Do(p.Request(http.MethodGet, path, nil)))
}

// WantNext checks that a further request gets its own answer, on the first
// connection if reused is set and otherwise on the second. It is a POST, so no
// retry can hide a broken connection that was left in the pool.
func (p *Peer) WantNext(reused bool) {
	p.T.Helper()
	WantReply{Body: "/next"}.Check(p.T, p.Do(p.Request(http.MethodPost, "/next", nil)))
	if reused {
		p.WantArrivals("/next", 0)
	} else {
		p.WantArrivals("/next", 1)
	}
}

// DrivenHTTP2 returns a peer and its connection, which has served one request
// and on which the client has acknowledged settings.
func DrivenHTTP2(t *testing.T, m Medium, settings ...http2.Setting) (*Peer, *PeerConn) {
	t.Helper()
	p := StartPeer(t, m, PeerScript{Greet(settings...), ServeOne, AwaitSettingsAck, HandOver})
	p.WantHonest("/warm")
	return p, p.Accept()
}
