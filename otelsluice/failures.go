package otelsluice

import (
	"maps"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/sluice/sluice"
)

const phaseKey = attribute.Key("sluice.phase")

// failureMetrics count failed requests by server and phase. The pool forgets a
// host's counters, and a metric must never go down, so they add up the
// increases. What no host in the snapshot accounts for goes to otherServer.
type failureMetrics struct {
	labels   *labeler
	failures metric.Int64ObservableCounter

	mu   sync.Mutex
	last sluice.Stats
	sums map[failureSeries]uint64
}

type failureSeries struct {
	server
	phase sluice.Phase
}

func newFailureMetrics(meter metric.Meter, labels *labeler) (*failureMetrics, error) {
	failures, err := meter.Int64ObservableCounter("sluice.failures",
		metric.WithUnit("{request}"), metric.WithDescription("Requests that failed, by the phase that they were in."))
	return &failureMetrics{labels: labels, failures: failures, sums: map[failureSeries]uint64{}}, err
}

// observe takes the snapshot itself, so that concurrent collections see them in order.
func (m *failureMetrics) observe(o metric.Observer, t *sluice.Transport) sluice.Stats {
	m.mu.Lock()
	defer m.mu.Unlock()
	stats := t.Stats()
	unexplained := maps.Clone(stats.Total.Failures)
	for phase, before := range m.last.Total.Failures {
		unexplained[phase] -= before
	}
	for host, counts := range stats.Hosts {
		for phase, n := range counts.Failures {
			more := min(increase(m.last.Hosts[host].Failures[phase], n), unexplained[phase])
			m.add(m.labels.serverOf(host), phase, more)
			unexplained[phase] -= more
		}
	}
	for phase, more := range unexplained {
		m.add(otherServer, phase, more)
	}
	m.last = stats
	for series, n := range m.sums {
		o.ObserveInt64(m.failures, int64(n), m.labels.withServer(series.server, phaseKey.String(string(series.phase))))
	}
	return stats
}

func (m *failureMetrics) add(s server, phase sluice.Phase, n uint64) {
	if n > 0 {
		m.sums[failureSeries{s, phase}] += n
	}
}

// increase returns how much a counter has grown, if it may have started again.
func increase(before, now uint64) uint64 {
	if now < before {
		return now
	}
	return now - before
}
