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
// where the evidence appears. If a good dial does not disprove it, add it to
// [Setback.Ejects] too.
type Setback uint8

const (
	None      Setback = iota
	Paused            // its server allows no streams for now
	Overtaken         // a dial that started later finished first; it may only be slow
	Slow              // it answers much later than its peers
	Failing           // it fails many more requests than its peers
	Failed            // a dial failed, or a new connection ended before any response
)

// Ejects reports whether s comes from a route's answers, so that only better answers end it.
func (s Setback) Ejects() bool { return s == Slow || s == Failing }

const (
	maxSetbacks = 1024
	// SetbackMemory is how long a route is avoided if nothing clears it sooner.
	SetbackMemory = 2 * time.Minute
)

// Health is the one record of which routes have done badly of late. It is safe
// for concurrent use.
type Health struct {
	recent *bounded.Map[subject, record]
}

// A subject is what a record is about. A route's dials and its answers have one each.
type subject struct {
	hop     Hop
	answers bool
}

type record struct {
	setback Setback
	at      time.Time
}

// NewHealth returns a record with no setbacks.
func NewHealth() *Health { return &Health{recent: bounded.New[subject, record](maxSetbacks)} }

// Note records r's latest setback.
func (h *Health) Note(r Route, setback Setback) {
	h.recent.Put(subject{r.Hop, setback.Ejects()}, record{setback, time.Now()})
}

// Clear forgets r's setback, unless it is an ejection.
func (h *Health) Clear(r Route) { h.recent.Delete(subject{r.Hop, false}) }

// Readmit forgets r's ejection.
func (h *Health) Readmit(r Route) { h.recent.Delete(subject{r.Hop, true}) }

// Of returns r's worst setback.
func (h *Health) Of(r Route) Setback { return h.recordOf(r).setback }

func (h *Health) recordOf(r Route) record {
	var worst record
	for _, answers := range []bool{false, true} {
		found, _ := h.recent.Get(subject{r.Hop, answers})
		if found.setback > worst.setback && time.Since(found.at) < SetbackMemory {
			worst = found
		}
	}
	return worst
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
