package sluice

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
)

// The table in docs/guarantees.md describes this file.
const (
	maxRetries = 7
	// maxBusyRetries gives a server that refuses for now over a minute, as net/http does.
	maxBusyRetries   = 14
	immediateRetries = 2
	firstBackoff     = 20 * time.Millisecond
	// maxTurnovers bounds the retries that only show connections being replaced.
	maxTurnovers = 100
	// maxReroutes bounds the retries after a new connection was lost.
	maxReroutes = 2
	// maxFollowUps bounds the answers to challenges, over all of a request's proxies.
	maxFollowUps = 10
)

// A retryBudget counts what one request has spent.
type retryBudget struct{ retries, turnovers, reroutes, followUps int }

type retryVerdict struct {
	again    bool
	after    time.Duration
	sameConn bool
}

// decide is the one decision on whether to send a request again.
func (b *retryBudget) decide(r allocation.Report, replayable bool) retryVerdict {
	unanswered := r.Progress == codec.Unanswered || r.IdleTimeout && r.Pooled
	safe := r.Progress == codec.Unsent || unanswered && replayable
	switch {
	case r.Final:
		return retryVerdict{}
	case r.FollowUp:
		b.followUps++
		// A proxy may close after its challenge without saying so. A request that
		// could not survive that stays on the connection only if it has to.
		return retryVerdict{again: b.followUps <= maxFollowUps, sameConn: r.NeedsConn || replayable}
	case unanswered && errors.Is(r.Err, codec.ErrConnectionLost):
		// Who sets SendPingTimeout has bounded the wait, and looks for this error.
		return retryVerdict{}
	case r.Progress == codec.TurnedOver, r.Progress == codec.Unsent && r.Pooled:
		b.turnovers++
		return retryVerdict{again: b.turnovers <= maxTurnovers}
	case r.Progress == codec.Busy:
		return b.spend(maxBusyRetries)
	case r.Progress == codec.Refused, safe && r.Pooled, safe && errors.Is(r.Err, codec.ErrHTTP1Required):
		return b.spend(maxRetries)
	case safe && r.HasAlternative && b.reroutes < maxReroutes:
		b.reroutes++
		return b.spend(maxRetries)
	}
	return retryVerdict{}
}

func (b *retryBudget) spend(limit int) retryVerdict {
	b.retries++
	v := retryVerdict{again: b.retries <= limit}
	if b.retries > immediateRetries {
		v.after = firstBackoff << (b.retries - immediateRetries - 1)
	}
	return v
}

// jitter keeps requests that failed together from retrying together.
func jitter(d time.Duration) time.Duration { return d*3/4 + rand.N(d/2+1) }
