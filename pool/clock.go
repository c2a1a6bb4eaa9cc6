package pool

import (
	"math"
	"time"
)

// These durations choose connections and start or stop dials. None fails a request.
const (
	// patience is how long requests wait for something that is not their own:
	// a shared dial, a server's settings, a look-up or a draining connection's slot.
	patience = 500 * time.Millisecond
	// backgroundLimit bounds what no request is waiting for: an orphan, a probe
	// or a look-up. The caller's dial function and resolver may have no timeout.
	backgroundLimit = 30 * time.Second
	// checkInterval is how often an idle connection is checked for a closed peer.
	checkInterval = 2 * time.Second
	// lookupInterval is how often a balanced host that is in use is looked up.
	lookupInterval = 5 * time.Second
	// firstEjection is how long an ejected IP waits for its first trial.
	firstEjection = 2 * time.Second
	// noticeable is the least delay, beyond what is usual, that counts against an IP.
	noticeable = 20 * time.Millisecond
)

// An instant is a time on a host's clock. It is smaller than a time.Time and quicker to read.
type instant = time.Duration

const never instant = math.MaxInt64

// after returns the end of a limit that starts now. Zero means no limit.
func after(now instant, limit time.Duration) instant {
	if limit <= 0 || limit > never-now {
		return never
	}
	return now + limit
}

// epochFor returns the start of a new host's clock. All hosts' checks fall
// together, so that an idle process wakes once for them.
func epochFor(now time.Time) time.Time {
	return now.Add(-time.Duration(now.UnixNano()) % checkInterval)
}

// An alarm calls a function at the earliest of the times that it has been set for.
type alarm struct {
	timer *time.Timer
	at    instant // zero if it is not set
}

// A ringer is what an alarm calls. Its ring method must call alarm.stop.
type ringer interface{ ring() }

func (a *alarm) set(at, now instant, r ringer) {
	if at == never || a.at != 0 && a.at <= at {
		return
	}
	a.at = at
	if a.timer == nil {
		a.timer = time.AfterFunc(at-now, r.ring)
	} else {
		a.timer.Reset(at - now)
	}
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
	a.at = 0
}
