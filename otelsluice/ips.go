package otelsluice

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/sluice/sluice"
)

// ipsPerServer, times the limit on servers, bounds the IPs in one collection.
const ipsPerServer = 10

// ipMetrics report the IPs of hosts under Balance. Pods come and go, so unlike
// a server an IP does not keep its place for good.
type ipMetrics struct {
	labels             *labeler
	requests, failures metric.Int64ObservableCounter
	active             metric.Int64ObservableUpDownCounter
	latency            metric.Float64ObservableGauge
	ejected            metric.Int64ObservableGauge
}

func newIPMetrics(meter metric.Meter, labels *labeler) (*ipMetrics, error) {
	requests, requestsErr := meter.Int64ObservableCounter("sluice.ip.requests",
		metric.WithUnit("{attempt}"), metric.WithDescription("Attempts sent to an IP."))
	failures, failuresErr := meter.Int64ObservableCounter("sluice.ip.failures",
		metric.WithUnit("{attempt}"), metric.WithDescription("Attempts that got a 5xx, were broken off or timed out."))
	active, activeErr := meter.Int64ObservableUpDownCounter("sluice.ip.active_requests",
		metric.WithUnit("{request}"), metric.WithDescription("Requests in flight to an IP."))
	latency, latencyErr := meter.Float64ObservableGauge("sluice.ip.latency",
		metric.WithUnit("s"), metric.WithDescription("The usual wait for a good response's head."))
	ejected, ejectedErr := meter.Int64ObservableGauge("sluice.ip.ejected",
		metric.WithUnit("{ip}"), metric.WithDescription("1 while an IP gets only trial requests."))
	m := &ipMetrics{labels: labels, requests: requests, failures: failures, active: active, latency: latency, ejected: ejected}
	return m, errors.Join(requestsErr, failuresErr, activeErr, latencyErr, ejectedErr)
}

func (m *ipMetrics) observables() []metric.Observable {
	return []metric.Observable{m.requests, m.failures, m.active, m.latency, m.ejected}
}

// A backend is one IP of a server.
type backend struct {
	server
	ip      netip.Addr
	ejected int64 // 0 or 1
	counts  sluice.IPCounts
}

func (m *ipMetrics) observe(o metric.Observer, hosts map[string]sluice.Counts) {
	backends := m.backendsOf(hosts)
	// If some must be left out, the culprits stay.
	slices.SortFunc(backends, func(a, b backend) int {
		return cmp.Or(cmp.Compare(b.ejected, a.ejected), cmp.Compare(a.address, b.address), cmp.Compare(a.port, b.port), a.ip.Compare(b.ip))
	})
	for i, b := range backends {
		if i/ipsPerServer >= m.labels.maxServers {
			return
		}
		labels := m.labels.withServer(b.server, semconv.NetworkPeerAddress(b.ip.String()))
		o.ObserveInt64(m.requests, int64(b.counts.Requests), labels)
		o.ObserveInt64(m.failures, int64(b.counts.Failures), labels)
		o.ObserveInt64(m.active, int64(b.counts.Streams), labels)
		o.ObserveFloat64(m.latency, b.counts.Latency.Seconds(), labels)
		o.ObserveInt64(m.ejected, b.ejected, labels)
	}
}

// backendsOf returns the IPs of the servers that are reported by name.
func (m *ipMetrics) backendsOf(hosts map[string]sluice.Counts) []backend {
	var backends []backend
	for host, counts := range hosts {
		for name, ipCounts := range counts.IPs {
			s := m.labels.serverOf(host)
			ip, err := netip.ParseAddrPort(name)
			if s == otherServer || err != nil {
				continue
			}
			b := backend{server: s, ip: ip.Addr(), counts: ipCounts}
			if ipCounts.Ejected {
				b.ejected = 1
			}
			backends = append(backends, b)
		}
	}
	return backends
}
