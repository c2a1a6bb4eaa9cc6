// Package otelsluice reports the connection pool of a [sluice.Transport] as
// OpenTelemetry metrics.
//
// Three follow the semantic conventions for HTTP clients, and are labelled by
// server: http.client.open_connections, http.client.connection.duration and
// http.client.active_requests. The others, under "sluice.", are failed requests
// by server and phase, figures for each IP under Balance, and the totals of
// [sluice.Stats].
//
// It adds no work to a request: the pool is read when metrics are collected.
// For spans and request durations, wrap the transport with otelhttp as well.
package otelsluice

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/sluice/sluice"
)

const (
	scopeName         = "github.com/sluice/sluice/otelsluice"
	defaultMaxServers = 100
)

// An Option configures [Instrument].
type Option func(*config)

type config struct {
	provider   metric.MeterProvider
	maxServers int
	attributes []attribute.KeyValue
}

// WithMeterProvider reports to provider in place of the global one.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(c *config) { c.provider = provider }
}

// WithMaxServers bounds the number of time series. The first n servers seen
// keep their server.address and server.port for good; all later ones are
// added up under the address "_OTHER" and port 0. The default is 100.
// A collection reports at most ten times n IPs, the ejected ones first.
func WithMaxServers(n int) Option {
	return func(c *config) { c.maxServers = n }
}

// WithAttributes adds attributes to every measurement, to tell one transport
// from another.
func WithAttributes(attributes ...attribute.KeyValue) Option {
	return func(c *config) { c.attributes = append(c.attributes, attributes...) }
}

// Instrument reports t's pool until stop is called. The meter provider keeps
// t alive until then.
//
// Call it before t's first request, and after setting t.OnConnEvent: it
// replaces that hook with one that also calls it.
func Instrument(t *sluice.Transport, options ...Option) (stop func() error, err error) {
	c := config{provider: otel.GetMeterProvider(), maxServers: defaultMaxServers}
	for _, option := range options {
		option(&c)
	}
	switch {
	case t == nil:
		return nil, errors.New("otelsluice: the transport is nil")
	case c.provider == nil:
		return nil, errors.New("otelsluice: the meter provider is nil")
	case c.maxServers < 0:
		return nil, fmt.Errorf("otelsluice: WithMaxServers(%d): the limit is negative", c.maxServers)
	}

	meter := c.provider.Meter(scopeName, metric.WithSchemaURL(semconv.SchemaURL))
	labels := newLabeler(c.maxServers, c.attributes)
	servers, serversErr := newServerMetrics(meter, labels)
	totals, totalsErr := newTotalMetrics(meter, labels)
	failures, failuresErr := newFailureMetrics(meter, labels)
	ips, ipsErr := newIPMetrics(meter, labels)
	if err := errors.Join(serversErr, totalsErr, failuresErr, ipsErr); err != nil {
		return nil, fmt.Errorf("otelsluice: creating instruments: %w", err)
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		stats := failures.observe(o, t)
		servers.observe(o, stats.Hosts)
		ips.observe(o, stats.Hosts)
		totals.observe(o, stats.Total)
		return nil
	}, slices.Concat(servers.observables(), totals.observables(), ips.observables(), []metric.Observable{failures.failures})...)
	if err != nil {
		return nil, fmt.Errorf("otelsluice: registering the callback: %w", err)
	}

	// The transport reads its hook once, so stop can only silence it.
	var stopped atomic.Bool
	previous := t.OnConnEvent
	t.OnConnEvent = func(event sluice.ConnEvent) {
		if event.Kind == sluice.ConnClosed && !stopped.Load() {
			servers.recordClose(event)
		}
		if previous != nil {
			previous(event)
		}
	}
	return func() error {
		stopped.Store(true)
		return registration.Unregister()
	}, nil
}
