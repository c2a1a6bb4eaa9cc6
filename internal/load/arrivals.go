package load

import (
	"sync"
	"time"
)

// An Alarm is a timer that wakes one goroutine. Go's own timers will not do
// for an open loop: an idle process rounds them up to a millisecond, which
// turns even arrivals into batches.
type Alarm interface {
	// Set makes the alarm ring once, after d, or at once if d is not positive.
	Set(d time.Duration)
	// Listen calls ring each time the alarm rings, and returns after Close.
	Listen(ring func())
	Close()
}

// An openLoop starts requests on a fixed schedule, whether or not the earlier
// ones have ended. Each caller sleeps on an alarm of its own. The one that
// wakes sets an idle caller's alarm for the next arrival and then makes its
// request, so no request is handed from one goroutine to another.
type openLoop struct {
	*run
	newCall func() Call
	callers sync.WaitGroup
	stopped chan struct{} // closed when no further arrival is scheduled

	scheduleMu sync.Mutex    // guards what follows
	due        time.Duration // of the arrival that an alarm is set for
	alarms     []Alarm
	idle       []Alarm // the last to fall idle is used first, while its caches are warm
}

// runOpenLoop sends arrivals through calls, and through new ones whenever all
// are busy, until the run finishes.
func (r *run) runOpenLoop(calls []Call, newCall func() Call) {
	// Open the connections that a long-running service would have.
	var opening sync.WaitGroup
	for _, call := range calls {
		opening.Go(func() {
			for r.seq.Load() < uint64(r.WarmupCalls) && r.stage.Load() != finished {
				r.tally.record(call(r.seq.Add(1)))
			}
		})
	}
	opening.Wait()

	l := &openLoop{run: r, stopped: make(chan struct{}), due: r.now()}
	l.newCall = func() Call {
		if len(calls) == 0 {
			return newCall()
		}
		call := calls[0]
		calls = calls[1:]
		return call
	}
	l.scheduleNext()
	<-l.stopped
	for _, alarm := range l.alarms {
		alarm.Close()
	}
	l.callers.Wait()
}

// scheduleNext sets an alarm for the next arrival, and returns when the present
// one was due.
func (l *openLoop) scheduleNext() (due time.Duration) {
	l.scheduleMu.Lock()
	defer l.scheduleMu.Unlock()
	due = l.due
	l.due += l.interval
	if len(l.idle) == 0 {
		l.addCaller()
	}
	if l.stage.Load() == finished {
		close(l.stopped)
		return due
	}
	last := len(l.idle) - 1
	l.idle[last].Set(l.due - l.now())
	l.idle = l.idle[:last]
	return due
}

// addCaller adds an idle caller, or finishes the run if it cannot.
func (l *openLoop) addCaller() {
	alarm, err := l.NewAlarm()
	if err != nil {
		l.tally.record(0, err)
		l.stop()
		return
	}
	l.alarms = append(l.alarms, alarm)
	l.idle = append(l.idle, alarm)
	call := l.newCall()
	l.callers.Go(func() {
		alarm.Listen(func() {
			l.arrive(call)
			l.scheduleMu.Lock()
			defer l.scheduleMu.Unlock()
			l.idle = append(l.idle, alarm)
		})
	})
}

// arrive makes one request. Its latency counts from when it was due, so a
// client that falls behind cannot hide it.
func (l *openLoop) arrive(call Call) {
	if int64(l.now()) >= l.stageEnd.Load() {
		l.advance()
	}
	due := l.scheduleNext()
	if l.stage.Load() != finished {
		l.request(call, due)
	}
}
