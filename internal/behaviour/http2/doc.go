// Package http2 tests, through the public API, HTTP/2 settings, flow control,
// pings and health checks. Frames and streams are in h2_test.go at the top level.
package http2
