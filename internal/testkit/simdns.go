package testkit

import (
	"context"
	"net/netip"
	"slices"
	"sync"
)

type StuckResolver struct{ Asked chan<- struct{} }

func (r StuckResolver) LookupNetIP(ctx context.Context, _, _ string) ([]netip.Addr, error) {
	r.Asked <- struct{}{}
	<-ctx.Done()
	return nil, ctx.Err()
}

// The addresses that pool tests spread a host over.
const (
	IPA = "127.0.0.1"
	IPB = "127.0.0.2"
	IPC = "127.0.0.3"
	IPD = "127.0.0.4"
)

// A SimDNS is a Resolver that tests edit. Unlisted hosts resolve to IPA.
type SimDNS struct {
	mu      sync.Mutex
	records map[string][]netip.Addr
	err     error
	asked   int
}

func (d *SimDNS) Set(host string, ips ...string) {
	addrs := []netip.Addr{}
	for _, ip := range ips {
		addrs = append(addrs, netip.MustParseAddr(ip))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.records == nil {
		d.records = map[string][]netip.Addr{}
	}
	d.records[host] = addrs
}

func (d *SimDNS) FailWith(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = err
}

func (d *SimDNS) Lookups() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.asked
}

func (d *SimDNS) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asked++
	if d.err != nil {
		return nil, d.err
	}
	if addrs, listed := d.records[host]; listed {
		return slices.Clone(addrs), nil
	}
	return []netip.Addr{netip.MustParseAddr(IPA)}, nil
}
