// Package differential runs the same exchanges through net/http and sluice, and
// reports where the two differ.
package differential
