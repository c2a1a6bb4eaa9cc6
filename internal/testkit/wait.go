package testkit

import (
	"testing"
	"testing/synctest"
	"time"
)

// WithoutWaiting checks that f, in a bubble, returns with no help from a timer.
func WithoutWaiting(t *testing.T, what string, f func()) {
	t.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	synctest.Wait()
	select {
	case <-done:
	default:
		t.Errorf("%s blocks", what)
		Await(t, done)
	}
}

// Watchdog is how long a test waits for something before it calls it a hang.
const Watchdog = 30 * time.Second

// Await returns the next value from c, and fails the test if none comes.
func Await[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(Watchdog):
		t.Fatal("hang: nothing was received")
		panic("unreachable")
	}
}

// Eventually waits for a condition that no event announces.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Watchdog); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("hang: waiting for %s", what)
		}
	}
}

// Settle lets a bubble's short timers fire and its goroutines come to rest.
func Settle() {
	time.Sleep(100 * time.Millisecond)
	synctest.Wait()
}
