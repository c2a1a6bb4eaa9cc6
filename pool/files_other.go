//go:build !unix

package pool

import "math"

// fileLimit returns how many files the process may have open.
func fileLimit() int { return math.MaxInt32 }
