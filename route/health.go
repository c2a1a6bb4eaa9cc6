package route

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/bounded"
)

// A Setback is a reason to avoid a route. Routes are tried in the order of
// these constants, and Balance sends requests only to the best that it has.
//
// To avoid an IP for a new reason, add a constant here and call [Health.Note]
// where the evidence appears.
type Setback uint8

const (
	None      Setback = iota
	Paused            // its server allows no streams for now
	Overtaken         // a dial that started later finished first; it may only be slow
	Failed            // a dial failed, or a new connection ended before any response
)

const (
	maxSetbacks = 1024
	// SetbackMemory is how long a route is avoided if nothing clears it sooner.
	SetbackMemory = 2 * time.Minute
)

// Health is the one record of which routes have done badly of late. It is safe
// for concurrent use.
type Health struct {
	recent *bounded.Map[Hop, record]
}

type record struct {
	setback Setback
	at      time.Time
}

// NewHealth returns a record with no setbacks.
func NewHealth() *Health { return &Health{recent: bounded.New[Hop, record](maxSetbacks)} }

// Note records r's latest setback.
func (h *Health) Note(r Route, setback Setback) { h.recent.Put(r.Hop, record{setback, time.Now()}) }

// Clear forgets r's setback.
func (h *Health) Clear(r Route) { h.recent.Delete(r.Hop) }

// Of returns r's setback.
func (h *Health) Of(r Route) Setback { return h.recordOf(r).setback }

func (h *Health) recordOf(r Route) record {
	found, ok := h.recent.Get(r.Hop)
	if !ok || time.Since(found.at) >= SetbackMemory {
		return record{}
	}
	return found
}

// order returns a copy of routes with first in front, if it is among them, and
// those with setbacks at the end, the worst and latest last.
func (h *Health) order(routes []Route, first Hop) []Route {
	records := map[Hop]record{}
	for _, r := range routes {
		if found := h.recordOf(r); found.setback != None {
			records[r.Hop] = found
		}
	}
	ordered := slices.Clone(routes)
	slices.SortStableFunc(ordered, func(a, b Route) int {
		switch first {
		case a.Hop:
			return -1
		case b.Hop:
			return 1
		}
		x, y := records[a.Hop], records[b.Hop]
		return cmp.Or(cmp.Compare(x.setback, y.setback), x.at.Compare(y.at))
	})
	return ordered
}
