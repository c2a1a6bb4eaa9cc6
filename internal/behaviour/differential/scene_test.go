package differential_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// A scene is a scripted server and a caller. It is played twice, each time in
// a bubble of its own: with net/http as the transport, and with sluice.
type scene struct {
	name string

	// server is played on the first connection, and others on each later one.
	// After its script a connection answers every request honestly.
	server, others PeerScript
	// link slows every connection down, unless it is zero.
	link Link
	// configure sets up net/http's transport, from which sluice's is made.
	configure func(*http.Transport)
	// caller makes the requests. The default is one GET.
	caller func(*stage)
}

// patience is when a request counts as hung. It is longer than any scene.
const patience = 24 * time.Hour

// A stage is one playing of a scene.
type stage struct {
	ctx       context.Context
	peer      *Peer
	transport http.RoundTripper

	mu      sync.Mutex
	results map[string]result // by the request's path
}

// A result is what became of one request.
type result struct {
	view callerView
	err  error
	runs int // how often the server saw it, if it is not safe to repeat
}

// A transcript is what became of a scene.
type transcript struct {
	results map[string]result
	uploads []string // what noteUpload saw arrive whole
}

// request returns a request for path, which must be unique in the scene.
func (s *stage) request(method, path string, body io.Reader) *http.Request {
	return Must(http.NewRequestWithContext(s.ctx, method, s.peer.URL+path, body))
}

// do sends req, reads the response and records the result.
func (s *stage) do(req *http.Request) { s.open(req)() }

// open sends req, and returns the function that reads the response and records the result.
func (s *stage) open(req *http.Request) (finish func()) {
	res, err := s.transport.RoundTrip(req)
	return func() {
		var r result
		r.view, r.err = viewOf(res, err)
		if req.Method == http.MethodPost {
			r.runs = len(s.peer.ConnsThatSaw(req.URL.Path))
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.results[req.URL.Path] = r
	}
}

func get(s *stage)  { s.do(s.request(http.MethodGet, "/get", nil)) }
func head(s *stage) { s.do(s.request(http.MethodHead, "/head", nil)) }
func warm(s *stage) { s.do(s.request(http.MethodGet, "/warm", nil)) }

// post uploads size bytes from memory.
func post(size int) func(*stage) {
	return func(s *stage) { s.do(s.request(http.MethodPost, "/post", strings.NewReader(Noise(size)))) }
}

// burst sends n requests at once.
func burst(method string, n int) func(*stage) {
	return func(s *stage) {
		var all sync.WaitGroup
		for i := range n {
			all.Go(func() { s.do(s.request(method, fmt.Sprint("/burst", i), nil)) })
		}
		all.Wait()
	}
}

func wait(d time.Duration) func(*stage) {
	return func(*stage) { time.Sleep(d) }
}

func inTurn(callers ...func(*stage)) func(*stage) {
	return func(s *stage) {
		for _, caller := range callers {
			caller(s)
		}
	}
}

// noteUpload records the current request's body if it arrived whole. It is for
// scripts that answer before they have read it.
func noteUpload(c *PeerConn) {
	if c.Request.Complete {
		c.Peer.Notes.Add("%s %s", c.Request.Path, DigestOf(string(c.Request.Body)))
	}
}

// lenient keeps the peer from failing the test for what net/http sends.
type lenient struct{ testing.TB }

func (lenient) Errorf(string, ...any) {}

// A rival makes the transport under test from a configured http.Transport.
type rival int

const (
	netHTTP rival = iota
	ours
)

// play runs sc in a new bubble. A POST follows it, to show a connection that
// was wrongly kept.
func (sc scene) play(t *testing.T, m Mode, who rival) (got transcript) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(patience) }) // lets every pause run out
		ctx, cancel := context.WithCancelCause(t.Context())
		defer cancel(nil)
		defer time.AfterFunc(patience, func() { cancel(errors.New("hang")) }).Stop()

		s := &stage{ctx: ctx, results: map[string]result{}}
		sc.setUp(t, s, m, who)
		if sc.caller == nil {
			sc.caller = get
		}
		sc.caller(s)
		time.Sleep(time.Second)
		s.do(s.request(http.MethodPost, afterwards, strings.NewReader("body")))
		time.Sleep(time.Hour) // for uploads that outlast their responses
		got = transcript{results: s.results, uploads: s.peer.Notes.All()}
	})
	return got
}

// afterwards is the path of the request that follows every scene.
const afterwards = "/afterwards"

func (sc scene) setUp(t testing.TB, s *stage, m Mode, who rival) {
	if who == netHTTP {
		t = lenient{t}
	}
	s.peer = StartPeer(t, Medium{Mode: m, Carrier: BubblePipe}, sc.server).OnOtherConns(sc.others...)
	if sc.link != (Link{}) {
		s.peer.WrapConns(sc.link.Wrap)
	}
	standard := &http.Transport{
		DialContext:     s.peer.Transport.DialContext,
		TLSClientConfig: &tls.Config{RootCAs: CA.Roots},
		Protocols:       m.Protocols(),
	}
	if m == H2 {
		standard.Protocols.SetHTTP1(true)
	}
	if sc.configure != nil {
		sc.configure(standard)
	}
	if who == netHTTP {
		s.transport = standard
		t.Cleanup(standard.CloseIdleConnections)
		return
	}
	transport := sluice.From(standard)
	s.transport = transport
	t.Cleanup(func() { transport.Close() })
}
