package otelsluice

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/httpconv"

	"github.com/sluice/sluice"
)

// durationBuckets are the boundaries, in seconds, that the conventions advise
// for http.client.connection.duration.
var durationBuckets = []float64{0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300}

var (
	http1 = semconv.NetworkProtocolVersion("1.1")
	http2 = semconv.NetworkProtocolVersion("2")
)

// serverMetrics are the metrics of the semantic conventions.
type serverMetrics struct {
	labels      *labeler
	connections metric.Int64ObservableUpDownCounter
	requests    metric.Int64ObservableUpDownCounter
	duration    metric.Float64Histogram
}

func newServerMetrics(meter metric.Meter, labels *labeler) (*serverMetrics, error) {
	connections, connectionsErr := httpconv.NewClientOpenConnectionsObservable(meter)
	requests, requestsErr := httpconv.NewClientActiveRequestsObservable(meter)
	duration, durationErr := httpconv.NewClientConnectionDuration(meter, metric.WithExplicitBucketBoundaries(durationBuckets...))
	return &serverMetrics{labels, connections.Inst(), requests.Inst(), duration.Inst()},
		errors.Join(connectionsErr, requestsErr, durationErr)
}

func (m *serverMetrics) observables() []metric.Observable {
	return []metric.Observable{m.connections, m.requests}
}

// A load is what one server has open.
type load struct {
	http1, http2 connections
	requests     int
}

type connections struct{ active, idle int }

// add counts draining connections as active, which they are until they close.
func (c *connections) add(counts sluice.ConnCounts) {
	c.active += counts.Active + counts.Draining
	c.idle += counts.Idle
}

func (m *serverMetrics) observe(o metric.Observer, hosts map[string]sluice.Counts) {
	// Several hosts may be one server, and a series may be observed only once.
	loads := map[server]load{}
	for host, counts := range hosts {
		s := m.labels.serverOf(host)
		l := loads[s]
		l.http1.add(counts.HTTP1)
		l.http2.add(counts.HTTP2)
		l.requests += counts.Streams + counts.Waiting
		loads[s] = l
	}
	for s, l := range loads {
		o.ObserveInt64(m.requests, int64(l.requests), m.labels.withServer(s))
		m.observeConnections(o, s, http1, l.http1)
		m.observeConnections(o, s, http2, l.http2)
	}
}

func (m *serverMetrics) observeConnections(o metric.Observer, s server, version attribute.KeyValue, c connections) {
	if c == (connections{}) {
		return
	}
	o.ObserveInt64(m.connections, int64(c.active), m.labels.withServer(s, version, semconv.HTTPConnectionStateActive))
	o.ObserveInt64(m.connections, int64(c.idle), m.labels.withServer(s, version, semconv.HTTPConnectionStateIdle))
}

func (m *serverMetrics) recordClose(event sluice.ConnEvent) {
	version := http1
	if event.Protocol == "HTTP/2.0" {
		version = http2
	}
	m.duration.Record(context.Background(), event.Duration.Seconds(), m.labels.withServer(m.labels.serverOf(event.Host), version))
}
