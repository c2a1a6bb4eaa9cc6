package route

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	maxSetbacks = 1024
	setbackTime = 2 * time.Minute
)

// A severity orders routes: the lower, the sooner tried.
type severity uint8

const (
	healthy   severity = iota
	overtaken          // a later dial finished first; it may only be slow
	failed
)

type setback struct {
	severity
	at time.Time
}

// setbacks remembers which routes have done badly of late.
type setbacks struct {
	mu     sync.Mutex
	recent map[netip.AddrPort]setback
}

func (s *setbacks) note(route netip.AddrPort, level severity) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.recent == nil {
		s.recent = map[netip.AddrPort]setback{}
	}
	s.recent[route] = setback{level, time.Now()}
	if len(s.recent) > maxSetbacks {
		oldest := route
		for r, b := range s.recent {
			if r != route && (oldest == route || b.at.Before(s.recent[oldest].at)) {
				oldest = r
			}
		}
		delete(s.recent, oldest)
	}
}

func (s *setbacks) forget(route netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.recent, route)
}

// sort moves routes with setbacks to the end, the worst and latest last, and
// returns how many have none.
func (s *setbacks) sort(routes []netip.AddrPort) (clean int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range routes {
		if b := s.recent[r]; b.severity == healthy || time.Since(b.at) >= setbackTime {
			delete(s.recent, r)
			clean++
		}
	}
	slices.SortStableFunc(routes, func(a, b netip.AddrPort) int {
		x, y := s.recent[a], s.recent[b]
		return cmp.Or(cmp.Compare(x.severity, y.severity), x.at.Compare(y.at))
	})
	return clean
}
