// This file joins the benchmark in the build that times locks.

package main

import "sync"

func init() {
	sync.NewMutexTimer = func() sync.MutexTimer {
		t := newHoldTimer()
		t.older = newestTimer.Swap(t)
		return t
	}
}
