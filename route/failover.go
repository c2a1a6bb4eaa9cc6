package route

import (
	"context"
	"net"
	"net/url"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route/signin"
)

const (
	// proxyPatience is how long a proxy has to accept a connection before the
	// next in its list is tried, which allows for two lost SYNs. It fails no
	// request: if no other proxy can be reached, this one gets its full time.
	proxyPatience = 5 * time.Second
	// frozenAfter is how long a proxy must have kept silent for an abandoned dial to count against it.
	frozenAfter = 20 * time.Second
)

// A visit is the part of a dial that goes through one proxy, or through none.
type visit struct {
	Target                 // whose ProxyURL is that proxy
	login    *signin.Login // nil until the first CONNECT
	hurried  bool          // proxyPatience applies
	cutShort bool          // and has run out
	contact  contact
}

// A contact is how far a visit has got with its proxy. It only moves down this list, until a redial.
type contact uint8

const (
	unreached contact = iota
	accepted          // the socket is open
	answered          // the proxy has answered a request for a tunnel
	rejected          // the visit has failed for a reason other than silence or a hang-up
)

// Dial connects to t by the first route that works, and gives the link to
// start. Like the steps before it, start is cut short when ctx ends, and its
// failure may move the dial on to the next route.
//
// The IPs of one host race, but proxies do not: a later one is tried only when
// those before it cannot be reached. Whatever a proxy answers is final.
func (d *Dialer) Dial(ctx context.Context, t *Target, start func(*Link) error) (reached Reached, err error) {
	if len(t.Proxies) <= 1 {
		return d.visit(ctx, &visit{Target: *t}, start)
	}
	queue := d.planVisits(t)
	for i := 0; i < len(queue); i++ {
		v := queue[i]
		v.hurried = i < len(t.Proxies)-1
		began := time.Now()
		reached, err = d.visit(ctx, v, start)
		if err != nil && v.contact == answered && err != codec.ErrHandshakeTimeout && ctx.Err() == nil {
			// Either the origin has hung up or the proxy has just died. Another try tells which.
			reached, err = d.visit(ctx, v, start)
		}
		switch {
		case err == nil:
			d.Health.Clear(d.standIn(v, unreached))
			d.Health.Clear(d.standIn(v, accepted))
			reached.HasAlternative = reached.HasAlternative || i < len(queue)-1
			return reached, nil
		case ctx.Err() != nil:
			if v.contact == accepted && time.Since(began) >= frozenAfter {
				d.Health.Note(d.standIn(v, accepted), Failed)
			}
			return Reached{}, err
		case v.contact >= answered || OutOfFiles(err):
			return Reached{}, err
		}
		d.Health.Note(d.standIn(v, v.contact), Failed)
		if v.hurried && v.cutShort {
			queue = append(queue, v)
		}
	}
	return Reached{}, err
}

// raceInTime is race, cut short if another proxy is waiting for its turn.
func (d *Dialer) raceInTime(ctx context.Context, v *visit, routes []Route) (net.Conn, Route, error) {
	if !v.hurried {
		return d.race(ctx, &v.Target, routes)
	}
	short, cancel := context.WithTimeout(ctx, proxyPatience)
	defer cancel()
	began := time.Now()
	conn, winner, err := d.race(short, &v.Target, routes)
	v.cutShort = time.Since(began) >= proxyPatience
	return conn, winner, err
}

// planVisits returns one visit for each of t's proxies, in the order of the
// list, but with those that could not be reached of late at the end.
func (d *Dialer) planVisits(t *Target) []*visit {
	var sound, failed []*visit
	for _, proxy := range t.Proxies {
		v := d.visitVia(t, proxy)
		if d.Health.Of(d.standIn(v, unreached)) == None && d.Health.Of(d.standIn(v, accepted)) == None {
			sound = append(sound, v)
		} else {
			failed = append(failed, v)
		}
	}
	return append(sound, failed...)
}

func (d *Dialer) visitVia(t *Target, proxy *url.URL) *visit {
	v := &visit{Target: *t}
	v.ProxyURL = proxy
	v.Routes = nil
	name := net.JoinHostPort(d.FirstHop(&v.Target))
	for _, known := range t.Routes {
		if known.Name == name {
			v.Routes = append(v.Routes, Route{Proxy: proxy, Hop: known.Hop})
		}
	}
	return v
}

// standIn returns the route under which Health knows that v's proxy as a whole
// has failed at the given contact. The records of its IPs will not do: a name
// that does not resolve has none, and they suffer for origins that hang up.
func (d *Dialer) standIn(v *visit, failedAt contact) Route {
	name := "all of " + net.JoinHostPort(d.FirstHop(&v.Target))
	if failedAt == accepted {
		// A proxy may drop the tunnels to one origin, and that must not take the others off it.
		name += " for " + v.Address.String()
	}
	return Route{Hop: Hop{Name: name}}
}

// Lookup returns the routes that a dial to t would try first: at least one, in
// the resolver's order, and all through the same proxy.
func (d *Dialer) Lookup(ctx context.Context, t *Target) (routes []Route, err error) {
	if len(t.Proxies) <= 1 {
		return d.lookUpWithTimeout(ctx, t)
	}
	for _, v := range d.planVisits(t) {
		routes, err = d.lookUpWithTimeout(ctx, &v.Target)
		if err == nil || ctx.Err() != nil || OutOfFiles(err) {
			break
		}
	}
	return routes, err
}
