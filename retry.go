package sluice

import (
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
)

// The table in docs/guarantees.md describes this file.
const (
	maxRetries       = 7
	immediateRetries = 2
	firstBackoff     = 20 * time.Millisecond
	// maxTurnovers bounds the retries that only show connections being replaced.
	maxTurnovers = 100
	// maxReroutes bounds the retries after a new connection was lost.
	maxReroutes = 2
	// staleRun is how many closed connections in a row condemn the idle rest.
	staleRun = 8
)

// A retryBudget counts what one request has spent.
type retryBudget struct{ retries, turnovers, reroutes, lost int }

type retryVerdict struct {
	again    bool
	after    time.Duration
	dropIdle bool // the host's other idle connections are probably dead too
}

// decide is the one decision on whether to send a request again.
func (b *retryBudget) decide(r allocation.Report, replayable bool) (v retryVerdict) {
	unanswered := r.Progress == codec.Unanswered || r.IdleTimeout && r.Pooled
	switch {
	case r.Final:
		return v
	case r.Progress == codec.TurnedOver, r.Progress == codec.Unsent && r.Pooled:
		b.turnovers++
		return retryVerdict{again: b.turnovers <= maxTurnovers, dropIdle: r.Progress == codec.Unsent && b.turnovers%staleRun == 0}
	case r.Progress == codec.Refused, r.Misdirected:
	case unanswered && replayable && r.Pooled:
		b.lost++
		v.dropIdle = b.lost > 1
	case (unanswered && replayable || r.Progress == codec.Unsent) && r.HasAlternative && b.reroutes < maxReroutes:
		b.reroutes++
	default:
		return v
	}
	if b.retries++; b.retries > immediateRetries {
		v.after = firstBackoff << (b.retries - immediateRetries - 1)
	}
	v.again = b.retries <= maxRetries
	return v
}

// jitter keeps requests that failed together from retrying together.
func jitter(d time.Duration) time.Duration { return d*3/4 + rand.N(d/2+1) }
