package otelsluice_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/goleak"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/otelsluice"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is an instrumented transport that reaches every host through
// in-memory pipes. It lives in a synctest bubble, so that time is exact.
type rig struct {
	*testing.T
	transport *sluice.Transport
	reader    *sdkmetric.ManualReader
	provider  *sdkmetric.MeterProvider
	release   chan struct{} // closing it lets requests for /held finish
}

func inBubble(t *testing.T, major int, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, reader: sdkmetric.NewManualReader(), release: make(chan struct{})}
		r.provider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader))
		protocols := new(http.Protocols)
		protocols.SetHTTP1(major == 1)
		protocols.SetUnencryptedHTTP2(major == 2)
		listener := &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
		server := &httptest.Server{Listener: listener, Config: &http.Server{Protocols: protocols, Handler: r}}
		server.Start()
		defer server.Close()
		r.transport = &sluice.Transport{Protocols: protocols, DialContext: listener.dial}
		defer r.transport.Close()
		test(r)
	})
}

func (r *rig) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if req.URL.Path == "/held" {
		<-r.release
	}
	if req.Context().Value(http.LocalAddrContextKey).(net.Addr).String() == sickIP+":80" {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	io.WriteString(w, "ok")
}

type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func (l *pipeListener) dial(_ context.Context, _, addr string) (net.Conn, error) {
	if strings.HasPrefix(addr, "down.test:") {
		return nil, errors.New("the host is down")
	}
	client, server := net.Pipe()
	l.conns <- dialledConn{server, addr}
	return client, nil
}

// A dialledConn tells the server which address it was dialled at.
type dialledConn struct {
	net.Conn
	addr string
}

func (c dialledConn) LocalAddr() net.Addr { return &net.UnixAddr{Name: c.addr} }

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error   { l.once.Do(func() { close(l.closed) }); return nil }
func (l *pipeListener) Addr() net.Addr { return &net.UnixAddr{Name: "pipe"} }

func (r *rig) instrument(t *sluice.Transport, options ...otelsluice.Option) (stop func() error) {
	r.Helper()
	stop, err := otelsluice.Instrument(t, append(options, otelsluice.WithMeterProvider(r.provider))...)
	if err != nil {
		r.Fatal(err)
	}
	return stop
}

func fetch(t *sluice.Transport, url string) error {
	res, err := (&http.Client{Transport: t}).Get(url)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	_, err = io.Copy(io.Discard, res.Body)
	return err
}

// start begins a request, and returns when it has finished or is blocked.
func (r *rig) start(t *sluice.Transport, url string) {
	go func() {
		if err := fetch(t, url); err != nil {
			r.Error(err)
		}
	}()
	synctest.Wait()
}

func (r *rig) collect() map[string]metricdata.Metrics {
	r.Helper()
	synctest.Wait()
	var collected metricdata.ResourceMetrics
	if err := r.reader.Collect(r.Context(), &collected); err != nil {
		r.Fatal(err)
	}
	byName := map[string]metricdata.Metrics{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			byName[m.Name] = m
		}
	}
	return byName
}

// series maps attribute sets to values; a histogram's value is its sum.
type series map[string]float64

func (r *rig) want(name string, want series) {
	r.Helper()
	if diff := cmp.Diff(want, r.series(name)); diff != "" {
		r.Errorf("%s (-want +got):\n%s", name, diff)
	}
}

func (r *rig) series(name string) series {
	r.Helper()
	got := series{}
	add := func(set attribute.Set, value float64) { got[set.Encoded(attribute.DefaultEncoder())] = value }
	switch data := r.collect()[name].Data.(type) {
	case metricdata.Sum[int64]:
		for _, point := range data.DataPoints {
			add(point.Attributes, float64(point.Value))
		}
	case metricdata.Sum[float64]:
		for _, point := range data.DataPoints {
			add(point.Attributes, point.Value)
		}
	case metricdata.Gauge[int64]:
		for _, point := range data.DataPoints {
			add(point.Attributes, float64(point.Value))
		}
	case metricdata.Histogram[float64]:
		for _, point := range data.DataPoints {
			add(point.Attributes, point.Sum)
		}
	}
	return got
}

func server(address string, port int) string {
	return fmt.Sprintf("server.address=%s,server.port=%d", address, port)
}

func speaking(version, server string) string {
	return "network.protocol.version=" + version + "," + server
}

func open(conn string, active, idle float64) series {
	return series{"http.connection.state=active," + conn: active, "http.connection.state=idle," + conn: idle}
}

const (
	openConnections = "http.client.open_connections"
	activeRequests  = "http.client.active_requests"
	connDuration    = "http.client.connection.duration"
)

func TestLifeOfAConnection(t *testing.T) {
	for major, version := range map[int]string{1: "1.1", 2: "2"} {
		t.Run(version, func(t *testing.T) {
			inBubble(t, major, func(r *rig) {
				api := server("api.test", 8080)
				conn := speaking(version, api)
				r.transport.MaxConnsPerHost = 1
				r.instrument(r.transport)
				r.want(openConnections, series{})

				// HTTP/1 queues two of the three; HTTP/2 runs them all.
				for range 3 {
					r.start(r.transport, "http://api.test:8080/held")
				}
				r.want(openConnections, open(conn, 1, 0))
				r.want(activeRequests, series{api: 3})

				close(r.release)
				r.want(openConnections, open(conn, 0, 1))
				r.want(activeRequests, series{api: 0})
				r.want(connDuration, series{})

				time.Sleep(7 * time.Second)
				r.transport.CloseIdleConnections()
				r.want(openConnections, series{})
				r.want(connDuration, series{conn: 7})
			})
		})
	}
}

func TestDrainingConnectionIsActive(t *testing.T) {
	inBubble(t, 2, func(r *rig) {
		r.transport.MaxConnLifetime = time.Second
		r.instrument(r.transport)
		r.start(r.transport, "http://api.test/held")
		time.Sleep(5 * time.Second)
		r.start(r.transport, "http://api.test/") // finds the first connection too old
		r.want(openConnections, open(speaking("2", server("api.test", 80)), 1, 1))
		if got := r.transport.Stats().Total.HTTP2; got != (sluice.ConnCounts{Idle: 1, Draining: 1}) {
			r.Errorf("connections = %+v, want one idle and one draining", got)
		}
		close(r.release)
		synctest.Wait()
	})
}

func TestInstrumentsFollowTheConventions(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		r.instrument(r.transport)
		r.start(r.transport, "http://closed.test/")
		r.transport.CloseIdleConnections()
		r.start(r.transport, "http://open.test/")

		type instrument struct {
			Unit      string
			Monotonic bool
			Buckets   []float64
		}
		metrics := r.collect()
		upDown := func(name string) instrument {
			return instrument{Unit: metrics[name].Unit, Monotonic: metrics[name].Data.(metricdata.Sum[int64]).IsMonotonic}
		}
		histogram := metrics[connDuration].Data.(metricdata.Histogram[float64])
		got := []instrument{upDown(openConnections), upDown(activeRequests), {Unit: metrics[connDuration].Unit, Buckets: histogram.DataPoints[0].Bounds}}
		want := []instrument{{Unit: "{connection}"}, {Unit: "{request}"}, {Unit: "s", Buckets: []float64{0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300}}}
		if diff := cmp.Diff(want, got); diff != "" {
			r.Errorf("(-want +got):\n%s", diff)
		}
	})
}

func TestServersBeyondTheLimitAreAddedUp(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		first, other := speaking("1.1", server("::1", 81)), speaking("1.1", server("_OTHER", 0))
		r.instrument(r.transport, otelsluice.WithMaxServers(1))
		r.start(r.transport, "http://[::1]:81/")
		r.want(openConnections, open(first, 0, 1))

		for i := range 50 {
			r.start(r.transport, fmt.Sprintf("http://host%d.test/", i))
		}
		want := open(first, 0, 1)
		maps.Copy(want, open(other, 0, 50))
		r.want(openConnections, want)

		time.Sleep(time.Second)
		r.transport.CloseIdleConnections()
		r.want(connDuration, series{first: 1, other: 50})

		// The first server keeps its place after the pool has forgotten it.
		r.start(r.transport, "http://late.test/")
		r.want(openConnections, open(other, 0, 1))
	})
}

func TestTotals(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		r.transport.MaxConnsPerHost = 1
		r.instrument(r.transport)
		if err := fetch(r.transport, "http://down.test/"); err == nil {
			r.Error("a request to a host that is down succeeded")
		}
		for range 4 {
			r.start(r.transport, "http://api.test/held")
		}
		r.want("sluice.waiting_requests", series{"": 3})
		time.Sleep(2 * time.Second)
		close(r.release)
		synctest.Wait()
		r.transport.CloseIdleConnections()

		for name, want := range map[string]float64{
			"sluice.waiting_requests": 0, "sluice.waits": 5, "sluice.wait_time": 6, "sluice.dials": 2,
			"sluice.dial_failures": 1, "sluice.reuses": 3, "sluice.retries": 0, "sluice.leaks": 0,
		} {
			r.want(name, series{"": want})
		}
		r.want("sluice.closes", series{"sluice.close.reason=" + string(sluice.CloseByClient): 1})
	})
}

func TestAttributesTellTransportsApart(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		second := r.transport.Clone()
		defer second.Close()
		r.instrument(r.transport, otelsluice.WithAttributes(attribute.String("client", "a")))
		r.instrument(second, otelsluice.WithAttributes(attribute.String("client", "b")))
		r.start(r.transport, "http://api.test/")
		r.start(second, "http://api.test/held")
		api := server("api.test", 80)
		r.want(activeRequests, series{"client=a," + api: 0, "client=b," + api: 1})
		r.want("sluice.dials", series{"client=a": 1, "client=b": 1})
		close(r.release)
		synctest.Wait()
	})
}

func TestStopEndsReportsAndKeepsTheCallersHook(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		kinds := make(chan sluice.ConnEventKind, 10)
		r.transport.OnConnEvent = func(e sluice.ConnEvent) { kinds <- e.Kind }
		stop := r.instrument(r.transport)
		r.start(r.transport, "http://api.test/")
		if err := stop(); err != nil {
			r.Fatal(err)
		}
		r.want(openConnections, series{})
		r.transport.CloseIdleConnections()
		r.want(connDuration, series{})

		var got []sluice.ConnEventKind
		for len(kinds) > 0 {
			got = append(got, <-kinds)
		}
		if diff := cmp.Diff([]sluice.ConnEventKind{sluice.ConnOpened, sluice.ConnClosed}, got); diff != "" {
			r.Errorf("the caller's hook (-want +got):\n%s", diff)
		}
	})
}

func TestBadArguments(t *testing.T) {
	for want, c := range map[string]struct {
		transport *sluice.Transport
		option    otelsluice.Option
	}{
		"transport is nil":      {nil, otelsluice.WithMaxServers(1)},
		"meter provider is nil": {sluice.New(), otelsluice.WithMeterProvider(nil)},
		"WithMaxServers(-1)":    {sluice.New(), otelsluice.WithMaxServers(-1)},
	} {
		if _, err := otelsluice.Instrument(c.transport, c.option); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want one with %q", err, want)
		}
	}
}

func TestFailuresNameTheirServerAndNeverGoDown(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		r.instrument(r.transport, otelsluice.WithMaxServers(1))
		const named, other = "server.address=down.test,server.port=80,sluice.phase=connect", "server.address=_OTHER,server.port=0,sluice.phase=connect"
		fetch(r.transport, "http://down.test")
		fetch(r.transport, "http://down.test")
		r.want("sluice.failures", series{named: 2})

		time.Sleep(time.Hour) // the pool forgets the host
		r.want("sluice.failures", series{named: 2})
		fetch(r.transport, "http://down.test")
		fetch(r.transport, "http://down.test:81")
		r.want("sluice.failures", series{named: 3, other: 1})
	})
}

// sickIP answers 503. It is the last of a fleet of twelve.
const sickIP = "10.0.0.12"

// A fleet resolves every name to that many IPs.
type fleet int

func (n fleet) LookupNetIP(context.Context, string, string) (ips []netip.Addr, err error) {
	for i := range byte(n) {
		ips = append(ips, netip.AddrFrom4([4]byte{10, 0, 0, i + 1}))
	}
	return ips, nil
}

func TestEjectedIPIsNamedWithinTheLimit(t *testing.T) {
	inBubble(t, 1, func(r *rig) {
		r.transport.Balance = true
		r.transport.Resolver = fleet(12)
		r.instrument(r.transport, otelsluice.WithMaxServers(1))
		for range 240 {
			r.start(r.transport, "http://pods.test")
		}
		peer := func(ip string) string { return "network.peer.address=" + ip + "," + server("pods.test", 80) }
		ejected := series{peer(sickIP): 1}
		for i := 1; i < 10; i++ {
			ejected[peer(fmt.Sprint("10.0.0.", i))] = 0
		}
		r.want("sluice.ip.ejected", ejected)
		r.want("sluice.ejections", series{"": 1})

		sent := float64(r.transport.Stats().Hosts["http://pods.test:80"].IPs[sickIP+":80"].Requests)
		got := []float64{r.series("sluice.ip.requests")[peer(sickIP)], r.series("sluice.ip.failures")[peer(sickIP)]}
		if diff := cmp.Diff([]float64{sent, sent}, got); diff != "" || sent == 0 {
			r.Errorf("requests and failures of the sick IP, which was sent %v (-want +got):\n%s", sent, diff)
		}

		r.start(r.transport, "http://beyond-the-limit.test")
		r.want("sluice.ip.ejected", ejected)
	})
}
