// Package differential runs the same exchanges through net/http and sluice, and
// reports where the two differ.
//
// A scene is a scripted server and a caller, written by hand or generated from
// a seed. Whatever net/http completes in a scene, sluice must complete with the
// same answer, unless deliberate_test.go lists the difference. To try more
// seeds, pass -differential.seeds.
package differential
