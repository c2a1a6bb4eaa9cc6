package otelsluice

import (
	"context"
	"errors"
	"maps"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/httpconv"

	"github.com/sluice/sluice"
)

// durationBuckets are the boundaries, in seconds, that the conventions advise
// for http.client.connection.duration.
var durationBuckets = []float64{0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300}

// versionOf returns the attribute for a protocol that is written as in Response.Proto.
func versionOf(protocol string) attribute.KeyValue {
	return semconv.NetworkProtocolVersion(strings.TrimSuffix(strings.TrimPrefix(protocol, "HTTP/"), ".0"))
}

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

// A fleet is one server's connections of one protocol.
type fleet struct {
	server
	protocol string
}

type connections struct{ active, idle int }

func (m *serverMetrics) observe(o metric.Observer, hosts map[string]sluice.Counts) {
	// Several hosts may be one server, and a series may be observed only once.
	requests := map[server]int{}
	fleets := map[fleet]connections{}
	for host, counts := range hosts {
		s := m.labels.serverOf(host)
		requests[s] += counts.Streams + counts.Waiting
		byProtocol := map[string]sluice.ConnCounts{"HTTP/1.1": counts.HTTP1, "HTTP/2.0": counts.HTTP2}
		maps.Copy(byProtocol, counts.Other)
		for protocol, more := range byProtocol {
			c := fleets[fleet{s, protocol}]
			c.active += more.Active + more.Draining // draining ones are active until they close
			c.idle += more.Idle
			fleets[fleet{s, protocol}] = c
		}
	}
	for s, n := range requests {
		o.ObserveInt64(m.requests, int64(n), m.labels.withServer(s))
	}
	for f, c := range fleets {
		if c != (connections{}) {
			version := versionOf(f.protocol)
			o.ObserveInt64(m.connections, int64(c.active), m.labels.withServer(f.server, version, semconv.HTTPConnectionStateActive))
			o.ObserveInt64(m.connections, int64(c.idle), m.labels.withServer(f.server, version, semconv.HTTPConnectionStateIdle))
		}
	}
}

func (m *serverMetrics) recordClose(event sluice.ConnEvent) {
	m.duration.Record(context.Background(), event.Duration.Seconds(), m.labels.withServer(m.labels.serverOf(event.Host), versionOf(event.Protocol)))
}
