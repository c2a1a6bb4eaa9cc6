// Package allocation runs requests. A Call is one request from RoundTrip to
// the end of its response; each attempt at it is a StreamAllocation, which
// takes a connection from the pool, opens a codec's stream and gives it back.
// What both protocols need is written here, once.
//
// It is part of sluice's implementation and may change in any release.
package allocation

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

// Config is a transport's settings, with the defaults filled in.
type Config struct {
	Dialer       *route.Dialer
	HealthChecks bool

	HeaderTimeout   time.Duration
	ContinueTimeout time.Duration
	BodyIdleTimeout time.Duration
	MaxHeadBytes    int
	WriteBufferSize int
	Decoders        []Decoder // the codings that Request.AcceptEncoding names
	LeakStacks      bool
}

// An Engine is the running state of a transport.
type Engine struct {
	Pool   *pool.Pool
	config Config
	calls  registry

	ownDeadlines atomic.Bool // see settleTimeout
}

// NewEngine returns an engine with an empty pool.
func NewEngine(connections *pool.Pool, config Config) *Engine {
	return &Engine{config: config, Pool: connections}
}

// Preconnect opens up to n connections to t, unless the engine is shutting down.
func (e *Engine) Preconnect(ctx context.Context, t route.Target, n int) error {
	if e.calls.isClosed() {
		return pool.ErrClosed
	}
	return e.Pool.Preconnect(ctx, t, n)
}

// errAborted is what Close does to a request that may have been sent.
var errAborted = &MarkedError{Err: pool.ErrClosed}

// Close refuses new calls, aborts running ones and closes every connection.
func (e *Engine) Close() {
	e.calls.close()
	for _, c := range e.calls.matching(func(*Call) bool { return true }) {
		c.abort(errAborted)
	}
	<-e.Pool.Close()
}

// Shutdown refuses new calls and closes every connection once the running
// ones have ended, even if ctx ends first.
func (e *Engine) Shutdown(ctx context.Context) error {
	drained := e.calls.close()
	select {
	case <-drained:
	default:
		e.Pool.CloseIdle()
		select {
		case <-drained:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	<-e.Pool.Close()
	return nil
}
