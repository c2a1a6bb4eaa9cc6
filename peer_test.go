package sluice_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"regexp"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"github.com/sluice/sluice"
)

// A medium is a protocol and the kind of connection that carries it.
type medium struct {
	mode
	carrier carrier
}

type carrier string

const (
	bareSocket    carrier = "socket"  // a *net.TCPConn, which takes the fast path
	wrappedSocket carrier = "wrapped" // the same behind another type, which takes the portable path
	bubblePipe    carrier = "bubble"  // a memPipe in a synctest bubble
)

var (
	h1Bubble = medium{h1, bubblePipe}
	h2Bubble = medium{h2c, bubblePipe}

	h1Sockets = []medium{{h1, bareSocket}, {https1, bareSocket}, {h1, wrappedSocket}, {https1, wrappedSocket}}
	h2Sockets = []medium{{h2c, bareSocket}, {h2, bareSocket}, {h2, wrappedSocket}}

	h1Media  = slices.Concat(h1Sockets, []medium{h1Bubble})
	h2Media  = slices.Concat(h2Sockets, []medium{h2Bubble})
	allMedia = slices.Concat(h1Media, h2Media)
	bubbles  = []medium{h1Bubble, h2Bubble}
)

// eachMedium runs test as a subtest for each of media.
func eachMedium(t *testing.T, media []medium, test func(*testing.T, medium)) {
	t.Helper()
	for _, m := range media {
		t.Run(string(m.mode)+"-"+string(m.carrier), func(t *testing.T) {
			if m.carrier == bubblePipe {
				synctest.Test(t, func(t *testing.T) { test(t, m) })
			} else {
				test(t, m)
			}
		})
	}
}

// A peerStep is one thing that a scripted server does on a connection.
type peerStep func(*peerConn)

// A peerScript is what a scripted server does on one connection. After the
// last step it serves honestly, answering each request with its path and body.
type peerScript []peerStep

// A peer is a scripted server and a transport that reaches it. Set the fields
// of tr before the first request.
type peer struct {
	medium
	t      testing.TB
	url    string
	tr     *sluice.Transport
	handed chan *peerConn

	mu       sync.Mutex
	scripts  []peerScript // one for each of the first connections
	others   peerScript   // for the rest
	sockets  []net.Conn
	arrivals []peerArrival
}

// A peerArrival is a request head that the peer read.
type peerArrival struct {
	Conn int // counted from 0, in the order accepted
	Path string
}

// startPeer plays one script on each of the first connections, and serves
// later ones honestly.
func startPeer(t testing.TB, m medium, scripts ...peerScript) *peer {
	p := &peer{medium: m, t: t, tr: newTransport(t, m.mode), scripts: scripts, handed: make(chan *peerConn, 64)}
	var l net.Listener
	if m.carrier == bubblePipe {
		pipes := newMemListener()
		l, p.tr.DialContext = pipes, pipes.DialContext
	} else {
		l = listen(t, "127.0.0.1:0")
	}
	if m.carrier == wrappedSocket {
		p.wrapConns(func(c net.Conn) net.Conn { return struct{ net.Conn }{c} })
	}
	p.url = m.scheme() + "://" + l.Addr().String()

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
		p.tr.Close()
		l.Close()
		acceptor.Wait()
		for _, socket := range p.sockets {
			socket.Close()
		}
		players.Wait()
	})
	return p
}

// wrapConns passes each of the transport's connections through wrap.
func (p *peer) wrapConns(wrap func(net.Conn) net.Conn) {
	dial := p.tr.DialContext
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	p.tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return wrap(c), nil
	}
}

// onOtherConns sets the script for connections that have none of their own.
func (p *peer) onOtherConns(steps ...peerStep) *peer {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.others = steps
	return p
}

func (p *peer) adopt(socket net.Conn) (*peerConn, peerScript) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &peerConn{peer: p, index: len(p.sockets), socket: socket, cork: &corkedConn{Conn: socket}}
	c.conn = c.cork
	p.sockets = append(p.sockets, socket)
	if p.isTLS() {
		alpn := "http/1.1"
		if p.isHTTP2() {
			alpn = "h2"
		}
		c.conn = tls.Server(c.cork, &tls.Config{Certificates: []tls.Certificate{serverCert}, NextProtos: []string{alpn}})
	}
	c.in = bufio.NewReader(c.conn)
	if c.index < len(p.scripts) {
		return c, p.scripts[c.index]
	}
	return c, p.others
}

// connCount is the number of connections accepted so far.
func (p *peer) connCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.sockets)
}

// connsThatSaw returns the connection of each arrival of a request for path.
func (p *peer) connsThatSaw(path string) []int {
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

// wantArrivals checks how often, and on which connections, path was asked for.
func (p *peer) wantArrivals(path string, conns ...int) {
	p.t.Helper()
	if got := p.connsThatSaw(path); !slices.Equal(got, conns) {
		p.t.Errorf("%s arrived on connections %v, want %v", path, got, conns)
	}
}

// driven is the script that leaves a connection to the test, which gets it
// from accept.
var driven = peerScript{handOver}

func handOver(c *peerConn) {
	c.byTest = true
	runtime.Goexit()
}

// accept returns the next connection whose script has reached handOver.
func (p *peer) accept() *peerConn {
	p.t.Helper()
	return await(p.t, p.handed)
}

// request returns a request that gives up, with errPeerHang, after a long while.
func (p *peer) request(method, path string, body io.Reader) *http.Request {
	ctx, cancel := context.WithTimeoutCause(p.t.Context(), 2*watchdog, errPeerHang)
	p.t.Cleanup(cancel)
	return must(http.NewRequestWithContext(ctx, method, p.url+path, body))
}

var errPeerHang = errors.New("hang: the request outlived the test's watchdog")

// cancellable is request, with a function that cancels it.
func (p *peer) cancellable(method, path string, body io.Reader) (*http.Request, context.CancelFunc) {
	req := p.request(method, path, body)
	ctx, cancel := context.WithCancel(req.Context())
	p.t.Cleanup(cancel)
	return req.WithContext(ctx), cancel
}

// A peerReply is what a caller got: a response, an error or both.
type peerReply struct {
	res  *http.Response
	body string
	err  error
}

// finish reads the body of a reply from open, and closes it.
func (r peerReply) finish() peerReply {
	if r.err == nil {
		defer r.res.Body.Close()
		body, err := io.ReadAll(r.res.Body)
		r.body, r.err = string(body), err
	}
	return r
}

func (p *peer) roundTrip(req *http.Request) peerReply {
	res, err := p.tr.RoundTrip(req)
	return peerReply{res: res, err: err}
}

// do sends req and reads the whole response.
func (p *peer) do(req *http.Request) peerReply { return p.roundTrip(req).finish() }

// start is do in the background.
func (p *peer) start(req *http.Request) <-chan peerReply {
	reply := make(chan peerReply, 1)
	go func() { reply <- p.do(req) }()
	return reply
}

// open is start with the response's body left unread.
func (p *peer) open(req *http.Request) <-chan peerReply {
	reply := make(chan peerReply, 1)
	go func() { reply <- p.roundTrip(req) }()
	return reply
}

// startGet is start for a GET.
func (p *peer) startGet(path string) <-chan peerReply {
	return p.start(p.request(http.MethodGet, path, nil))
}

// wantHonest checks that a GET of path gets its own answer.
func (p *peer) wantHonest(path string) {
	p.t.Helper()
	wantReply{Body: path}.check(p.t, p.do(p.request(http.MethodGet, path, nil)))
}

// wantNext checks that a further request gets its own answer, on the first
// connection if reused is set and otherwise on the second. It is a POST, so no
// retry can hide a broken connection that was left in the pool.
func (p *peer) wantNext(reused bool) {
	p.t.Helper()
	wantReply{Body: "/next"}.check(p.t, p.do(p.request(http.MethodPost, "/next", nil)))
	if reused {
		p.wantArrivals("/next", 0)
	} else {
		p.wantArrivals("/next", 1)
	}
}

// A wantReply is what a caller should get.
type wantReply struct {
	Error   string // a pattern for the error of RoundTrip or of the body; if set, the rest is ignored
	Status  int    // 0 means 200
	Body    string
	Header  http.Header // only these keys are compared
	Trailer http.Header
}

// cutShort is the Error of a body that ends before its length.
const cutShort = "^unexpected EOF$"

func (want wantReply) check(t testing.TB, got peerReply) {
	t.Helper()
	switch {
	case errors.Is(got.err, errPeerHang):
		t.Fatal(got.err)
	case want.Error != "" && got.err == nil:
		t.Errorf("got status %d and body %.80q, want an error matching %q", got.res.StatusCode, got.body, want.Error)
	case want.Error == cutShort && got.err != io.ErrUnexpectedEOF:
		t.Errorf("got error %q, want io.ErrUnexpectedEOF itself", got.err)
	case want.Error != "":
		if !regexp.MustCompile(want.Error).MatchString(got.err.Error()) {
			t.Errorf("got error %q, want one matching %q", got.err, want.Error)
		}
	case got.err != nil:
		t.Errorf("after %d bytes of the body: %v", len(got.body), got.err)
	default:
		want.checkResponse(t, got)
	}
}

func (want wantReply) checkResponse(t testing.TB, got peerReply) {
	t.Helper()
	if want.Status == 0 {
		want.Status = http.StatusOK
	}
	have := wantReply{Status: got.res.StatusCode, Body: got.body}
	if want.Header != nil {
		have.Header = http.Header{}
		for key := range want.Header {
			have.Header[key] = got.res.Header[key]
		}
	}
	if len(got.res.Trailer) > 0 {
		have.Trailer = got.res.Trailer
	}
	if diff := cmp.Diff(want, have); diff != "" {
		t.Errorf("response (-want +got):\n%.2000s", diff)
	}
}
