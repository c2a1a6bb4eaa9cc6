package testkit

import (
	"context"
	"sync/atomic"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// A SimCall is a request that the server holds until the test releases it.
type SimCall struct {
	n        *SimNet
	Released chan struct{}
	cancel   context.CancelFunc
	conn     atomic.Int32 // where it last reached the server; 0 until then
	done     chan struct{}
	Status   int
	Err      error
}

// On returns the connection on which c reached the server, or 0.
func (c *SimCall) On() int { return int(c.conn.Load()) }

func (c *SimCall) Ended() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// Result waits for c to end by itself.
func (c *SimCall) Result() error {
	c.n.T.Helper()
	Await(c.n.T, c.done)
	synctest.Wait()
	return c.Err
}

// Answer lets the server respond, and returns the call's error.
func (c *SimCall) Answer() error {
	c.n.T.Helper()
	close(c.Released)
	return c.Result()
}

// Finish is answer for a call that must succeed. It returns the connection.
func (c *SimCall) Finish() int {
	c.n.T.Helper()
	if err := c.Answer(); err != nil {
		c.n.T.Fatal(err)
	}
	return c.On()
}

// Abandon cancels c.
func (c *SimCall) Abandon() {
	c.n.T.Helper()
	c.cancel()
	c.Fails(context.Canceled)
}

// Fails checks that c ends with an error that matches want.
func (c *SimCall) Fails(want error) {
	c.n.T.Helper()
	if err := c.Result(); !cmp.Equal(err, want, cmpopts.EquateErrors()) {
		c.n.T.Fatalf("the request ended with %v, want %v", err, want)
	}
}

// SimConnsOf returns the connection of each call, with 0 for one that waits.
func SimConnsOf(calls ...*SimCall) []int {
	numbers := make([]int, len(calls))
	for i, c := range calls {
		numbers[i] = c.On()
	}
	return numbers
}
