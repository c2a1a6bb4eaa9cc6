// Package http1 tests, through the public API, how the transport reads HTTP/1
// responses, when it reuses their connections, and how it hands over upgrades.
package http1
