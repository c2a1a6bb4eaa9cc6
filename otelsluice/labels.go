package otelsluice

import (
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
)

// A server is the identity under which a host is reported.
type server struct {
	address string
	port    int
}

// otherServer stands for the servers beyond the limit.
var otherServer = server{address: "_OTHER"}

// A labeler makes attribute sets, with a bounded number of distinct servers.
type labeler struct {
	common     []attribute.KeyValue
	maxServers int

	mu sync.Mutex
	// named never shrinks: a series that was exported once stays in the
	// backend, and a histogram's stays in the SDK too.
	named map[server]bool
}

func newLabeler(maxServers int, common []attribute.KeyValue) *labeler {
	return &labeler{common: common, maxServers: maxServers, named: map[server]bool{}}
}

// serverOf returns the identity of a host written as "scheme://host:port".
func (l *labeler) serverOf(host string) server {
	_, authority, _ := strings.Cut(host, "://")
	address, portText, _ := net.SplitHostPort(authority)
	port, err := strconv.Atoi(portText)
	if err != nil {
		return otherServer
	}
	s := server{address, port}

	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.named[s] && len(l.named) >= l.maxServers {
		return otherServer
	}
	l.named[s] = true
	return s
}

// with returns the common attributes and the given ones.
func (l *labeler) with(attributes ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(slices.Concat(l.common, attributes)...))
}

// withServer is like with, and adds the attributes of s.
func (l *labeler) withServer(s server, attributes ...attribute.KeyValue) metric.MeasurementOption {
	return l.with(append(attributes, semconv.ServerAddress(s.address), semconv.ServerPort(s.port))...)
}
