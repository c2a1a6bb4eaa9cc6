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

	"github.com/sluice/sluice/codec/h1"
	"github.com/sluice/sluice/codec/h2"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

// Config is a transport's settings, with the defaults filled in.
type Config struct {
	Dialer   *route.Dialer
	Pool     pool.Config // without Dial and Lookup
	HTTP1    h1.Config
	HTTP2    h2.Config
	Balance  bool
	Coalesce bool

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
	Pool      *pool.Pool
	config    Config
	calls     registry
	coalescer *coalescer // nil unless configured

	ownDeadlines atomic.Bool  // see settleTimeout
	leftRefuser  atomic.Int64 // when, in Unix nanoseconds
}

// NewEngine returns an engine with an empty pool.
func NewEngine(config Config) *Engine {
	e := &Engine{config: config}
	e.config.HTTP2.MayLeaveRefuser = e.mayLeaveRefuser
	poolConfig := config.Pool
	poolConfig.Dial = e.dial
	if config.Balance {
		poolConfig.Lookup = config.Dialer.Lookup
	}
	if config.Coalesce {
		e.coalescer = newCoalescer(e)
		poolConfig.OnEvent = e.coalescer.observing(poolConfig.OnEvent)
	}
	e.Pool = pool.New(poolConfig)
	return e
}

// dial connects c and chooses its codec.
func (e *Engine) dial(ctx context.Context, t route.Target, c *pool.Conn) error {
	t.Start = func(link *route.Link) (err error) {
		if c.Link = link; link.HTTP2 {
			c.Codec, err = h2.NewConn(link.Wire, &e.config.HTTP2, h2Owner{c})
		} else {
			c.Codec = h1.NewConn(link.Wire, &e.config.HTTP1)
		}
		return err
	}
	_, err := e.config.Dialer.Dial(ctx, t)
	return err
}

// refuserGap keeps a server that refuses every stream from paying a handshake for each as well.
const refuserGap = 40 * time.Millisecond

func (e *Engine) mayLeaveRefuser() bool {
	now, last := time.Now().UnixNano(), e.leftRefuser.Load()
	return time.Duration(now-last).Abs() >= refuserGap && e.leftRefuser.CompareAndSwap(last, now)
}

// h2Owner passes an HTTP/2 connection's news to the pool.
type h2Owner struct{ *pool.Conn }

func (o h2Owner) Stop(why h2.StopReason) {
	switch why {
	case h2.PeerClosing:
		o.Retire(pool.ByServer)
	case h2.Unresponsive:
		o.Retire(pool.Unresponsive)
	default:
		o.Retire(pool.Broken)
	}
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
	e.Pool.Close()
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
	e.Pool.Close()
	return nil
}
