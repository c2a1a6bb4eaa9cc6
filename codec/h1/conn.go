// Package h1 is the HTTP/1.1 codec. It has no goroutines: an exchange runs on
// its caller's, and an idle connection holds no buffer.
//
// A request is inline if it goes out in one write that cannot block. The
// goroutine that reads the response sends it, just before its first read. Any
// other request is an upload, which another goroutine writes. A message's
// framing is how the end of its body is found.
//
// It is part of sluice's implementation and may change in any release.
package h1

import (
	"context"
	"crypto/tls"
	"math"
	"runtime"
	"sync"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

// Config holds the settings of a connection.
type Config struct {
	ReadBufferSize int
	MaxHeadBytes   int
}

// Conn is an HTTP/1 connection. It carries one exchange at a time.
type Conn struct {
	wire   *socket.Wire
	info   codec.Info
	config *Config

	// usesLeft is how many more requests the server's Keep-Alive header allows.
	usesLeft int

	mu   sync.Mutex // keeps Alive, which never blocks, off the wire during an exchange
	busy bool
	err  error // why an idle connection is unusable
}

// NewConn returns a codec for wire.
func NewConn(wire *socket.Wire, state *tls.ConnectionState, config *Config) *Conn {
	info := codec.Info{Protocol: "HTTP/1.1", TLS: state, NetConn: wire.Public()}
	return &Conn{wire: wire, info: info, config: config, usesLeft: math.MaxInt}
}

// Info implements [codec.Conn].
func (c *Conn) Info() *codec.Info { return &c.info }

// Open implements [codec.Conn].
func (c *Conn) Open(_ context.Context, req *codec.Request) (_ codec.Stream, uploading bool, err error) {
	if err := c.setBusy(true); err != nil {
		return nil, false, err
	}
	s := newStream(c, req)
	uploading = s.upload != nil
	if !req.Pooled {
		// On an unbuffered pipe, a server that answers before it reads would
		// block our write unless a read is pending.
		c.wire.Socket.Watch()
		return s, uploading, nil
	}
	if req.Crowded {
		// The other callers build their requests first, and then all write in a
		// row. The kernel's code stays in the cache, and servers wake less often.
		runtime.Gosched()
	}
	c.wire.Socket.Settle()
	if uploading { // an inline request checks as it is sent
		err = c.wire.CheckQuiet()
	}
	return s, uploading, err
}

// setBusy returns the error of a connection that Alive has found dead.
func (c *Conn) setBusy(busy bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy = busy
	return c.err
}

// Alive implements [codec.Conn].
func (c *Conn) Alive() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.busy && c.err == nil {
		c.err = c.wire.CheckQuiet()
	}
	return c.err == nil
}

// Close implements [codec.Conn].
func (c *Conn) Close() { c.wire.Close() }
