package otelsluice

import (
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/sluice/sluice"
)

const closeReasonKey = attribute.Key("sluice.close.reason")

// totalMetrics report what the conventions have no name for. They are not
// labelled by server, because the pool forgets a host's counters with the
// host, and a counter must never go down.
type totalMetrics struct {
	labels   *labeler
	plain    []plainTotal
	waitTime metric.Float64ObservableCounter
	closes   metric.Int64ObservableCounter
}

// A plainTotal is an instrument that reports one field of the counts.
type plainTotal struct {
	instrument metric.Int64Observable
	read       func(sluice.Counts) int64
}

func newTotalMetrics(meter metric.Meter, labels *labeler) (*totalMetrics, error) {
	var errs []error
	counter := func(name, unit, description string) metric.Int64ObservableCounter {
		instrument, err := meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return instrument
	}
	waiting, waitingErr := meter.Int64ObservableUpDownCounter("sluice.waiting_requests",
		metric.WithUnit("{request}"), metric.WithDescription("Requests that are waiting for a connection."))
	waitTime, waitTimeErr := meter.Float64ObservableCounter("sluice.wait_time",
		metric.WithUnit("s"), metric.WithDescription("Total length of the finished waits for a connection."))
	m := &totalMetrics{
		labels:   labels,
		waitTime: waitTime,
		closes:   counter("sluice.closes", "{connection}", "Connections that left the pool."),
		plain: []plainTotal{
			{waiting, func(c sluice.Counts) int64 { return int64(c.Waiting) }},
			{counter("sluice.waits", "{wait}", "Finished waits for a connection."),
				func(c sluice.Counts) int64 { return int64(c.Waits) }},
			{counter("sluice.dials", "{dial}", "Dials started."),
				func(c sluice.Counts) int64 { return int64(c.Dials) }},
			{counter("sluice.dial_failures", "{dial}", "Dials that failed on every route."),
				func(c sluice.Counts) int64 { return int64(c.DialFailures) }},
			{counter("sluice.reuses", "{attempt}", "Attempts that were not a connection's first."),
				func(c sluice.Counts) int64 { return int64(c.Reuses) }},
			{counter("sluice.retries", "{attempt}", "Attempts that were not a request's first."),
				func(c sluice.Counts) int64 { return int64(c.Retries) }},
			{counter("sluice.leaks", "{response}", "Response bodies that were never closed."),
				func(c sluice.Counts) int64 { return int64(c.Leaks) }},
			{counter("sluice.ejections", "{ejection}", "Times that Balance took an IP out of service."),
				func(c sluice.Counts) int64 { return int64(c.Ejections) }},
		},
	}
	return m, errors.Join(append(errs, waitingErr, waitTimeErr)...)
}

func (m *totalMetrics) observables() []metric.Observable {
	all := []metric.Observable{m.waitTime, m.closes}
	for _, p := range m.plain {
		all = append(all, p.instrument)
	}
	return all
}

func (m *totalMetrics) observe(o metric.Observer, total sluice.Counts) {
	common := m.labels.with()
	for _, p := range m.plain {
		o.ObserveInt64(p.instrument, p.read(total), common)
	}
	o.ObserveFloat64(m.waitTime, total.WaitTime.Seconds(), common)
	for reason, n := range total.Closes {
		o.ObserveInt64(m.closes, int64(n), m.labels.with(closeReasonKey.String(string(reason))))
	}
}
