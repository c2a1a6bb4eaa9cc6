package route

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"time"
)

// attemptDelay is RFC 8305's recommended wait before trying the next route.
const attemptDelay = 250 * time.Millisecond

type attempt struct {
	index int
	conn  net.Conn
	err   error
}

// race dials routes in order, each starting when the one before has failed or
// has had its head start, and returns the first to connect. If none does, it
// returns the first error.
func (d *Dialer) race(ctx context.Context, routes []netip.AddrPort) (net.Conn, netip.AddrPort, error) {
	if len(routes) == 1 {
		conn, err := d.connectRoute(ctx, routes[0])
		return conn, routes[0], err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, decided := make(chan attempt), make(chan struct{})
	defer close(decided)

	delay := cmp.Or(d.Net.FallbackDelay, attemptDelay)
	if delay < 0 {
		// As in package net, that turns racing off, and each route gets a share of the timeout.
		delay = d.Net.Timeout / time.Duration(len(routes))
	}
	headStart := time.NewTimer(time.Hour)
	defer headStart.Stop()
	started, running := 0, 0
	ended := make([]bool, len(routes))
	var firstErr error
	for {
		if headStart.Stop(); started < len(routes) && (ctx.Err() == nil || started == 0) {
			go func(index int, route netip.AddrPort) {
				conn, err := d.connectRoute(ctx, route)
				select {
				case results <- attempt{index, conn, err}:
				case <-decided:
					if err == nil {
						conn.Close()
					}
				}
			}(started, routes[started])
			started++
			running++
			if delay > 0 {
				headStart.Reset(delay)
			}
		}
		if running == 0 {
			return nil, netip.AddrPort{}, firstErr
		}
		select {
		case <-headStart.C:
		case a := <-results:
			if a.err != nil {
				running--
				if ended[a.index] = true; firstErr == nil {
					firstErr = a.err
				}
				continue
			}
			for i := range a.index {
				if !ended[i] {
					d.setbacks.note(routes[i], overtaken)
				}
			}
			return a.conn, routes[a.index], nil
		}
	}
}

func (d *Dialer) connectRoute(ctx context.Context, route netip.AddrPort) (net.Conn, error) {
	conn, err := d.connect(ctx, route.String(), false)
	if err != nil && ctx.Err() != context.Canceled {
		d.setbacks.note(route, failed)
	}
	return conn, err
}
