// Package pool tests, through the public API, how connections are shared,
// limited, balanced, coalesced, counted and closed.
package pool
