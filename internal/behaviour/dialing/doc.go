// Package dialing tests, through the public API, how a connection is made:
// dialers, the choice among a host's IPs, proxies and TLS.
package dialing
