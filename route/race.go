package route

import (
	"cmp"
	"context"
	"net"
	"time"
)

// AttemptDelay is RFC 8305's recommended gap between attempts to connect to one host.
const AttemptDelay = 250 * time.Millisecond

type attempt struct {
	index int
	conn  net.Conn
	err   error
}

// race dials routes in order, each starting when the one before has failed or
// has had its head start, and returns the first to connect. If none does, it
// returns the first error, or one that the pool can cure by closing connections.
func (d *Dialer) race(ctx context.Context, t *Target, routes []Route) (net.Conn, Route, error) {
	if len(routes) == 1 {
		conn, err := d.connect(ctx, t, routes[0])
		return conn, routes[0], err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan attempt)
	decided := make(chan struct{})
	defer close(decided)
	try := func(index int, r Route) {
		conn, err := d.connect(ctx, t, r)
		select {
		case results <- attempt{index, conn, err}:
		case <-decided:
			if err == nil {
				conn.Close()
			}
		}
	}

	running := map[int]bool{} // by index
	var failure error
	for next := 0; ; next++ {
		var headStartOver <-chan time.Time
		if next < len(routes) && (next == 0 || ctx.Err() == nil) {
			running[next] = true
			go try(next, routes[next])
			headStartOver = d.headStart(len(routes))
		}
		if len(running) == 0 {
			return nil, Route{}, failure
		}
		select {
		case <-headStartOver:
		case a := <-results:
			delete(running, a.index)
			if a.err == nil {
				for index := range running {
					if index < a.index {
						d.noteSetback(t, routes[index], Overtaken, errOvertaken)
					}
				}
				return a.conn, routes[a.index], nil
			}
			if failure == nil || OutOfFiles(a.err) {
				failure = a.err
			}
		}
	}
}

// headStart returns a channel that says when the next of n routes may start.
func (d *Dialer) headStart(n int) <-chan time.Time {
	delay := cmp.Or(d.Net.FallbackDelay, AttemptDelay)
	if delay < 0 {
		// As in package net, that turns racing off, and each route gets a share of the timeout.
		delay = d.Net.Timeout / time.Duration(n)
	}
	if delay <= 0 {
		return nil
	}
	return time.After(delay)
}
