// Package testkit holds what the black-box tests share. They dot-import it.
//
// It offers three kinds of server:
//
//   - A [Fixture] is net/http's server with a handler, for ordinary exchanges.
//     [EachMode] runs a test over HTTP/1 and HTTP/2, with and without TLS.
//   - A [Peer] is a server that follows a [PeerScript], byte by byte or frame by
//     frame, for what no ordinary server does. [EachMedium] runs a test over
//     real sockets, wrapped sockets and in-memory pipes.
//   - A [SimNet] is an in-memory network of many hosts and IPs, for the pool.
//
// A bubble is a testing/synctest bubble, whose clock moves only when every
// goroutine is blocked. Connections in a bubble are made by [MemPipe].
package testkit
