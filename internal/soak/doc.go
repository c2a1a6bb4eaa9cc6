// Package soak holds only tests: a seeded run of many requests through a relay
// that breaks connections, and transfers of bodies far larger than memory use.
//
//	go test ./internal/soak                                         # a few seconds
//	go test ./internal/soak -v -timeout=1h -requests=1000000 -gib=5 # the full run
//
// The seed fixes each request and each connection's faults, but not how they interleave.
package soak
