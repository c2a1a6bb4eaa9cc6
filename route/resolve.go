package route

import (
	"cmp"
	"context"
	"net"
	"net/http/httptrace"
	"net/netip"
	"reflect"
)

// A Resolver finds a host's IP addresses. [*net.Resolver] is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

func (d *Dialer) resolve(ctx context.Context, host string) (ips []netip.Addr, err error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	switch r := d.Resolver.(type) {
	case nil:
		ips, err = lookupWithZones(ctx, d.Net.Resolver, host)
	case *net.Resolver:
		ips, err = lookupWithZones(ctx, r, host)
	default:
		ips, err = lookupTraced(ctx, r, host)
	}
	if err != nil {
		return nil, err
	}
	ips = interleave(ips)
	if len(ips) == 0 {
		return nil, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
	}
	return ips, nil
}

// lookupWithZones keeps the zones of link-local addresses. Package net calls
// the trace's DNS hooks itself. A nil r means whatever net.DefaultResolver is now.
func lookupWithZones(ctx context.Context, r *net.Resolver, host string) ([]netip.Addr, error) {
	found, err := cmp.Or(r, net.DefaultResolver).LookupIPAddr(ctx, host)
	ips := make([]netip.Addr, len(found))
	for i, a := range found {
		ip, _ := netip.AddrFromSlice(a.IP)
		ips[i] = ip.Unmap().WithZone(a.Zone)
	}
	return ips, err
}

// lookupTraced calls the trace's DNS hooks for a resolver that may not know of them.
func lookupTraced(ctx context.Context, r Resolver, host string) ([]netip.Addr, error) {
	trace := httptrace.ContextClientTrace(ctx)
	if trace == nil {
		return r.LookupNetIP(ctx, "ip", host)
	}
	if trace.DNSStart != nil {
		trace.DNSStart(httptrace.DNSStartInfo{Host: host})
	}
	ips, err := r.LookupNetIP(withoutNetTrace{ctx}, "ip", host)
	if trace.DNSDone != nil {
		info := httptrace.DNSDoneInfo{Err: err}
		for _, ip := range ips {
			info.Addrs = append(info.Addrs, net.IPAddr{IP: ip.AsSlice(), Zone: ip.Zone()})
		}
		trace.DNSDone(info)
	}
	return ips, err
}

// withoutNetTrace keeps a resolver that wraps package net from calling the hooks a second time.
type withoutNetTrace struct{ context.Context }

func (c withoutNetTrace) Value(key any) any {
	if t := reflect.TypeOf(key); t != nil && t.PkgPath() == "internal/nettrace" && t.Name() == "TraceKey" {
		return nil
	}
	return c.Context.Value(key)
}

// interleave drops duplicates and alternates address families, starting with
// the resolver's first choice (RFC 8305, section 4).
func interleave(ips []netip.Addr) []netip.Addr {
	var first, second []netip.Addr
	seen := make(map[netip.Addr]bool, len(ips))
	for _, ip := range ips {
		ip = ip.Unmap()
		switch {
		case !ip.IsValid() || seen[ip]:
		case len(first) == 0 || ip.Is4() == first[0].Is4():
			first = append(first, ip)
		default:
			second = append(second, ip)
		}
		seen[ip] = true
	}
	mixed := make([]netip.Addr, 0, len(first)+len(second))
	for i := range max(len(first), len(second)) {
		if i < len(first) {
			mixed = append(mixed, first[i])
		}
		if i < len(second) {
			mixed = append(mixed, second[i])
		}
	}
	return mixed
}
