// Package soak holds only tests, which run the transport long and hard:
//
//   - TestSoak sends seeded requests through a relay that breaks connections, to
//     servers that restart. Requests may fail, but no answer may be wrong, no
//     POST may run twice and nothing may leak.
//   - TestSlowSoak breaks nothing, but has slow links, starved cores and a process
//     that is stopped with SIGSTOP. No request may fail unless its caller gives
//     it up. It needs Unix.
//   - The bulk tests move bodies far larger than the memory that they may use.
//
// go test runs a brief version in a few seconds, and make soak the full one.
//
// The seed fixes each request and each connection's faults, but not how they interleave.
package soak
