//go:build !linux && !darwin

package socket

// unsent is unknown on these systems, so only finished writes count as uptake.
func unsent(uintptr) int { return 0 }
