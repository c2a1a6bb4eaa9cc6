// Package h1 is the HTTP/1.1 codec. It has no goroutines: an exchange runs on
// its caller's, and an idle connection holds no buffer.
//
// It is part of sluice's implementation and may change in any release.
package h1

import (
	"context"
	"crypto/tls"
	"math"
	"runtime"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

// Config holds the settings of a connection.
type Config struct {
	ReadBufferSize int
	GrowReadBuffer bool // for long bodies that are read quickly
	MaxHeadBytes   int
}

// Conn is an HTTP/1 connection. It carries one exchange at a time.
type Conn struct {
	wire   *socket.Wire
	info   *codec.Info
	config *Config

	// usesLeft is how many more requests the server's Keep-Alive header allows.
	usesLeft int

	mu   sync.Mutex // keeps Alive off the wire during an exchange
	busy bool
	err  error // why an idle connection is unusable
}

// NewConn returns a codec for wire.
func NewConn(wire *socket.Wire, state *tls.ConnectionState, config *Config) *Conn {
	info := &codec.Info{Protocol: "HTTP/1.1", TLS: state, NetConn: wire.Public()}
	return &Conn{wire: wire, info: info, config: config, usesLeft: math.MaxInt}
}

// Info implements [codec.Conn].
func (c *Conn) Info() *codec.Info { return c.info }

// Open implements [codec.Conn].
func (c *Conn) Open(_ context.Context, req *codec.Request) (codec.Stream, bool, error) {
	c.mu.Lock()
	c.busy = true
	err := c.err
	c.mu.Unlock()
	if err != nil {
		return nil, false, err
	}
	s, uploading := newStream(c, req)
	if !req.Pooled {
		// A peer with no buffer may answer before it has read the request.
		c.wire.Socket.Watch()
		return s, uploading, nil
	}
	if req.Crowded {
		// The other callers build their requests first, and then all write in a
		// row. The kernel's code stays in the cache, and servers wake less often.
		runtime.Gosched()
	}
	c.wire.Socket.Settle()
	if s.pooled = true; uploading {
		err = c.wire.CheckQuiet()
	}
	return s, uploading, err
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

// endsSoon reports whether a connection that owes no more bytes stops being quiet within 10 ms.
func (c *Conn) endsSoon() bool {
	for range 10 {
		if c.wire.CheckQuiet() != nil {
			return true
		}
		time.Sleep(time.Millisecond)
	}
	return false
}

// rest readies the connection for its next exchange.
func (c *Conn) rest() {
	c.wire.Socket.Watch()
	c.mu.Lock()
	c.busy = false
	c.mu.Unlock()
}
