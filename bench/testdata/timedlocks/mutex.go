// This file stands in for the standard library's sync/mutex.go in the build
// that times locks. See holds.go in the benchmark.

package sync

import (
	"internal/runtime/sys"
	isync "internal/sync"
)

// A MutexTimer times the holds of one Mutex. It is called with that Mutex held.
type MutexTimer interface {
	Start(lockedAt uintptr)
	Stop()
}

// NewMutexTimer is called for a Mutex once it has been locked untimedLocks
// times, which one that belongs to a single request seldom is.
var NewMutexTimer func() MutexTimer

const untimedLocks = 16

type Locker interface {
	Lock()
	Unlock()
}

type Mutex struct {
	mu    isync.Mutex
	locks int
	timer MutexTimer
}

//go:noinline
func (m *Mutex) Lock() {
	m.mu.Lock()
	m.startTimer(sys.GetCallerPC())
}

//go:noinline
func (m *Mutex) TryLock() bool {
	locked := m.mu.TryLock()
	if locked {
		m.startTimer(sys.GetCallerPC())
	}
	return locked
}

func (m *Mutex) Unlock() {
	if m.timer != nil {
		m.timer.Stop()
	}
	m.mu.Unlock()
}

func (m *Mutex) startTimer(lockedAt uintptr) {
	m.locks++
	if m.timer == nil && m.locks > untimedLocks && NewMutexTimer != nil {
		m.timer = NewMutexTimer()
	}
	if m.timer != nil {
		m.timer.Start(lockedAt)
	}
}
