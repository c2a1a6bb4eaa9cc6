package pool_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/alternative"
	. "github.com/sluice/sluice/internal/testkit"
	"github.com/sluice/sluice/route"
)

// toy is an alternative protocol in memory. A response with the header Toy
// makes one dial due, which waits for its outcome.
type toy struct {
	due      atomic.Bool
	observed atomic.Int32
	dials    chan toyDial
}

type toyDial struct {
	ctx     context.Context
	owner   codec.Owner
	outcome chan *toyConn // nil fails the dial
}

func (p *toy) Observe(_ route.Address, resp *http.Response) bool {
	p.observed.Add(1)
	return resp.Header.Get("Toy") != "" && !p.due.Swap(true)
}

func (p *toy) Due(route.Address, route.Hop) bool { return p.due.Swap(false) }

func (p *toy) Dial(ctx context.Context, _ route.Address, _ route.Hop, owner codec.Owner) (codec.Conn, error) {
	d := toyDial{ctx, owner, make(chan *toyConn)}
	p.dials <- d
	select {
	case c := <-d.outcome:
		if c != nil {
			c.owner = owner
			owner.SetStreamLimit(10, 0)
			return c, nil
		}
	case <-ctx.Done():
	}
	return nil, errors.New("no toy")
}

type toyConn struct {
	owner  codec.Owner
	broken atomic.Bool
}

func (*toyConn) Info() *codec.Info {
	return &codec.Info{Protocol: "TOY", Multiplexed: true, NetConn: new(net.TCPConn)}
}
func (*toyConn) Alive() bool { return true }
func (*toyConn) Close()      {}

func (c *toyConn) Open(context.Context, *codec.Request) (codec.Stream, bool, error) {
	return toyStream{conn: c}, false, nil
}

// A toyStream has only the methods that an exchange without bodies needs.
type toyStream struct {
	codec.Stream
	conn *toyConn
}

func (s toyStream) ReadHead(resp *http.Response, _ int) (int, error) {
	if s.conn.broken.Load() {
		s.conn.owner.Retire(codec.Broken, nil)
		return 0, io.ErrUnexpectedEOF
	}
	*resp = http.Response{Proto: "TOY", StatusCode: http.StatusOK, Header: http.Header{}}
	return 0, nil
}
func (toyStream) Empty() bool              { return true }
func (toyStream) Finish() codec.Outcome    { return codec.Outcome{} }
func (toyStream) Abort(error)              {}
func (toyStream) Progress() codec.Progress { return codec.Unanswered }

type toyFixture struct {
	*Fixture
	*toy
	t *testing.T
}

func newToyFixture(t *testing.T, m Mode) toyFixture {
	f := toyFixture{t: t, toy: &toy{dials: make(chan toyDial, 8)}}
	f.Fixture = NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Toy", r.URL.Query().Get("toy"))
		if r.URL.Path == "/hold" {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	})
	if !alternative.Offer(f.Transport, func(*route.Dialer) alternative.Protocol { return f.toy }) {
		t.Fatal("a new transport refused the offer")
	}
	return f
}

func (f toyFixture) wantProto(path, want string) {
	f.t.Helper()
	res := Send(f.t, f.Client, NewRequest(f.t, http.MethodGet, f.URL+path, nil))
	ReadBody(f.t, res)
	if res.Proto != want {
		f.t.Fatalf("got a response over %s, want %s", res.Proto, want)
	}
}

func (f toyFixture) awaitDialEnd() {
	Eventually(f.t, "the dial to end", func() bool { return f.Transport.Stats().Total.Dialing == 0 })
}

func TestAlternativeTakesOverAndIsDropped(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := newToyFixture(t, m)
		f.wantProto("/?toy=1", m.Proto())
		dial := Await(t, f.dials)
		f.wantProto("/", m.Proto())

		conn := new(toyConn)
		dial.outcome <- conn
		f.awaitDialEnd()
		f.wantProto("/", "TOY")
		if diff := cmp.Diff(map[string]sluice.ConnCounts{"TOY": {Idle: 1}}, f.Transport.Stats().Total.Other); diff != "" {
			t.Error(diff)
		}

		dial.owner.SetStreamLimit(0, 0)
		f.wantProto("/", m.Proto())
		dial.owner.SetStreamLimit(1, 0)
		f.wantProto("/", "TOY")

		conn.broken.Store(true)
		f.wantProto("/", m.Proto())
		if total := f.Transport.Stats().Total; total.Dials != 2 || total.Retries != 1 || len(total.Other) != 0 {
			t.Errorf("got %+v, want two dials, one retry and no alternative", total)
		}
	}, HTTPS1, H2)
}

func TestFailedAlternativeFailsNoRequest(t *testing.T) {
	f := newToyFixture(t, H2)
	f.wantProto("/?toy=1", "HTTP/2.0")
	Await(t, f.dials).outcome <- nil
	f.awaitDialEnd()
	f.wantProto("/?toy=1", "HTTP/2.0")
	if got := f.Transport.Stats().Total.DialFailures; got != 1 {
		t.Errorf("got %d dial failures, want 1", got)
	}
	dial := Await(t, f.dials)
	f.Transport.Close()
	Await(t, dial.ctx.Done())
}

func TestAlternativeKeepsToMaxConnsPerHost(t *testing.T) {
	t.Run("it needs a slot", func(t *testing.T) {
		f := newToyFixture(t, H2)
		f.Transport.MaxConnsPerHost = 1
		f.wantProto("/?toy=1", "HTTP/2.0")
		f.wantProto("/", "HTTP/2.0")
		if got := f.Transport.Stats().Total.Dials; got != 1 {
			t.Errorf("got %d dials, want 1", got)
		}
	})
	t.Run("its dial gives way to a request", func(t *testing.T) {
		f := newToyFixture(t, HTTPS1)
		f.Transport.MaxConnsPerHost = 2
		held := Send(t, f.Client, NewRequest(t, http.MethodGet, f.URL+"/hold?toy=1", nil))
		defer held.Body.Close()
		dial := Await(t, f.dials)
		if err := Await(t, FetchInBackground(f.Client, NewRequest(t, http.MethodGet, f.URL, nil))); err != nil {
			t.Fatal(err)
		}
		if dial.ctx.Err() != context.Canceled || f.Transport.Stats().Total.DialFailures != 0 {
			t.Error("the alternative's dial did not give way")
		}
	})
}

func TestAlternativeIsOnlyForDirectTLS(t *testing.T) {
	check := func(t *testing.T, f toyFixture, req *http.Request) {
		f.due.Store(true)
		Fetch(f.Client, req)
		if !f.due.Load() || f.observed.Load() != 0 {
			t.Error("the alternative was consulted")
		}
	}
	t.Run("clear text", func(t *testing.T) {
		f := newToyFixture(t, H1)
		check(t, f, NewRequest(t, http.MethodGet, f.URL, nil))
	})
	t.Run("upgrade", func(t *testing.T) {
		f := newToyFixture(t, HTTPS1)
		req := NewRequest(t, http.MethodGet, f.URL, nil)
		req.Header = http.Header{"Connection": {"upgrade"}, "Upgrade": {"other"}}
		check(t, f, req)
	})
	t.Run("dial function", func(t *testing.T) {
		f := newToyFixture(t, H2)
		f.Transport.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) { return net.Dial(network, addr) }
		check(t, f, NewRequest(t, http.MethodGet, f.URL, nil))
	})
	t.Run("proxy", func(t *testing.T) {
		f := newToyFixture(t, H2)
		proxy := httptest.NewServer(http.NotFoundHandler())
		defer proxy.Close()
		f.Transport.Proxy = http.ProxyURL(Must(url.Parse(proxy.URL)))
		check(t, f, NewRequest(t, http.MethodGet, f.URL, nil))
	})
}

func TestAlternativeIsRefusedTwiceOrLate(t *testing.T) {
	used := NewFixture(t, H1, func(http.ResponseWriter, *http.Request) {})
	Get(t, used.Client, used.URL)
	for name, tr := range map[string]*sluice.Transport{"second": newToyFixture(t, H1).Transport, "late": used.Transport} {
		if alternative.Offer(tr, func(*route.Dialer) alternative.Protocol { return new(toy) }) {
			t.Errorf("a %s offer was taken", name)
		}
	}
}

func TestBrokenAlternativeIsNotHeldAgainstItsIP(t *testing.T) {
	f := newToyFixture(t, H2)
	f.Transport.Balance = true
	f.wantProto("/?toy=1", "HTTP/2.0")
	conn := new(toyConn)
	conn.broken.Store(true)
	Await(t, f.dials).outcome <- conn
	f.awaitDialEnd()
	f.wantProto("/", "HTTP/2.0")
	var requests, failures uint64
	for _, ip := range f.Transport.Stats().Hosts[f.URL].IPs {
		requests += ip.Requests
		failures += ip.Failures
	}
	if requests != 3 || failures != 0 {
		t.Errorf("got %d attempts and %d failures, want 3 and none", requests, failures)
	}
}
