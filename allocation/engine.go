// Package allocation runs requests. What every protocol needs is written here,
// once: cancellation, uploads, 1xx responses, httptrace, decoding and leak
// detection. It knows protocols only through package codec.
//
// Its words, each a type with a lifecycle of its own:
//
//   - A [Call] is one request, from RoundTrip to the end of its response.
//   - A [StreamAllocation] is one attempt at a call. It takes a grant on a
//     connection from the pool, opens a stream, and gives the grant back.
//   - A payload is a request body that is in memory, and a source is one that
//     has to be read. Both belong to the call.
//   - An upload is one attempt's goroutine that writes the body.
//
// It is part of sluice's implementation and may change in any release.
package allocation

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

const (
	// grace is how long sluice waits for what should be over at once: the end of
	// an upload, a Close, the rest of an unwanted body, another goroutine's turn.
	grace = 50 * time.Millisecond
	// patience is how long a request body may stand still before sluice goes on without it.
	patience = time.Second
)

// Config is a transport's settings, with the defaults filled in.
type Config struct {
	Dialer          *route.Dialer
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
	calls  *registry

	// ownDeadlines is set if the last deadline to pass was not Client.Timeout's. See settleTimeout.
	ownDeadlines atomic.Bool
}

// NewEngine returns an engine that runs calls on the given pool.
func NewEngine(connections *pool.Pool, config Config) *Engine {
	return &Engine{Pool: connections, config: config, calls: newRegistry()}
}

// Preconnect opens up to n connections to t, unless the engine is shutting down.
func (e *Engine) Preconnect(ctx context.Context, t route.Target, n int) error {
	if e.calls.closed.Load() {
		return pool.ErrClosed
	}
	return e.Pool.Preconnect(ctx, t, n)
}

// CancelRequest aborts the calls for req.
func (e *Engine) CancelRequest(req *http.Request) {
	// http.Client closes Request.Cancel first. That is watched already, so a
	// wave of timeouts does not search the registry once for each.
	if isClosed(cancelChannel(req)) {
		return
	}
	for _, c := range e.calls.matching(func(c *Call) bool { return c.req == req }) {
		c.abort(codec.ErrCanceled, callerGaveUp)
	}
}

// errTransportClosed is what Close does to a request that may have been sent.
var errTransportClosed = &MarkedError{Err: pool.ErrClosed, MayHaveRun: true}

// Close refuses new calls, aborts running ones and closes every connection.
func (e *Engine) Close() {
	e.calls.close()
	for _, c := range e.calls.matching(func(*Call) bool { return true }) {
		c.abort(errTransportClosed, transportClosed)
	}
	<-e.closePool()
}

// closePool returns a channel that closes when the connections have.
func (e *Engine) closePool() <-chan struct{} {
	closed := e.Pool.Close()
	e.config.Dialer.DNSCache.CancelLookups()
	return closed
}

// Shutdown refuses new calls and closes every connection once the running
// ones have ended, even if ctx ends first.
func (e *Engine) Shutdown(ctx context.Context) error {
	e.calls.close()
	if !isClosed(e.calls.drained) {
		e.Pool.CloseIdle()
		select {
		case <-e.calls.drained:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	// Every request has ended, so goodbyes that outlast ctx are no failure.
	select {
	case <-e.closePool():
	case <-ctx.Done():
	}
	return nil
}
