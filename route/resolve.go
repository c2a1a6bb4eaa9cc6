package route

import (
	"context"
	"net"
	"net/http/httptrace"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
)

// Lookup returns the IPs of t's first hop in the order to try them, and how
// many of them, at the front, have had no recent setback.
func (d *Dialer) Lookup(ctx context.Context, t Target) (ips []netip.Addr, healthy int, err error) {
	ctx, cancel := d.withTimeout(ctx)
	defer cancel()
	routes, err := d.routes(ctx, &t)
	if err != nil {
		return nil, 0, t.hopError(err)
	}
	healthy = d.setbacks.sort(routes)
	for _, r := range routes {
		ips = append(ips, r.Addr())
	}
	return ips, healthy, nil
}

// routes returns at least one route, best first.
func (d *Dialer) routes(ctx context.Context, t *Target) ([]netip.AddrPort, error) {
	host, portText := d.FirstHop(t)
	port, err := strconv.ParseUint(portText, 10, 16)
	ips := t.IPs
	if err != nil {
		err = &net.AddrError{Err: "invalid port", Addr: portText}
	} else if ips == nil {
		ips, err = d.resolve(ctx, host)
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err}
	}
	routes := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		routes[i] = netip.AddrPortFrom(ip, uint16(port))
	}
	d.setbacks.sort(routes)
	if i := slices.Index(routes, netip.AddrPortFrom(t.Prefer, uint16(port))); i > 0 {
		preferred := routes[i]
		routes = slices.Insert(slices.Delete(routes, i, i+1), 0, preferred)
	}
	return routes, nil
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
	if ips = interleave(ips); len(ips) == 0 {
		return nil, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
	}
	return ips, nil
}

// lookupWithZones keeps the zones of link-local addresses. Package net calls
// the trace's DNS hooks itself.
func lookupWithZones(ctx context.Context, r *net.Resolver, host string) ([]netip.Addr, error) {
	found, err := r.LookupIPAddr(ctx, host)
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
		switch ip = ip.Unmap(); {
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
