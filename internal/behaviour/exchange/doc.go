// Package exchange tests, through the public API, what holds for a request on
// every protocol: uploads, early responses, cancellation, retries, errors,
// tracing, decoding, limits, leaks and configuration.
package exchange
