package http3

import (
	"bufio"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/list"
)

// linger is the time that a server gets to finish an exchange that is over for
// the caller: to read an upload that outlasted its response, or to end its stream.
const linger = 500 * time.Millisecond

// A conn is an HTTP/3 connection, as a [codec.Conn].
type conn struct {
	protocol *protocol
	path     path
	endpoint endpoint
	opened   time.Time
	info     codec.Info
	owner    codec.Owner

	socket      *socket
	transport   *quic.Transport
	quic        *quic.Conn
	controlIn   *bufio.Reader
	controlOut  *quic.SendStream
	headLimit   uint64 // the server's, on a request's head
	needsLength bool   // see readSettings
	running     sync.WaitGroup

	credit  credit
	pinging sync.Mutex    // held for a write to controlOut, which never blocks
	retired chan struct{} // closed once the owner has been told

	// mu guards the rest, and the shared fields of the streams.
	mu        sync.Mutex
	streams   list.List[stream] // those that callers hold, oldest first
	retiredBy error             // nil while it takes new streams
	answered  bool              // it has carried a response
	closeAt   time.Time         // see linger
}

// start puts a connection that has its server's settings to work.
func (c *conn) start(owner codec.Owner) {
	state := c.quic.ConnectionState().TLS
	c.info = codec.Info{Protocol: "HTTP/3.0", Multiplexed: true, TLS: &state, NetConn: c.socket}
	c.owner = owner
	c.retired = make(chan struct{})
	c.announceLocked(firstStreamLimit) // nothing else has c yet
	c.running.Go(c.readControl)
	c.running.Go(c.watch)
}

func (c *conn) Info() *codec.Info { return &c.info }
func (c *conn) Alive() bool       { return true }

func (c *conn) Close() {
	c.retire(codec.ByClient, errClosed)
	c.mu.Lock()
	closeAt := c.closeAt
	c.mu.Unlock()
	c.sleep(time.Until(closeAt))
	c.disconnect()
	c.protocol.remove(c)
}

// disconnect closes the socket, and waits for the goroutines that use it.
func (c *conn) disconnect() {
	if c.quic != nil {
		c.quic.CloseWithError(codeNoError, "")
	}
	c.transport.Close()
	c.socket.Close()
	// No request may start a goroutine once the wait has begun.
	c.credit.mu.Lock()
	c.credit.closed = true
	c.credit.mu.Unlock()
	c.running.Wait()
}

// sleep reports whether the connection has outlasted d.
func (c *conn) sleep(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-c.quic.Context().Done():
		return false
	}
}

// retire takes c out of use, and lets its streams run on. Once it has returned,
// a retry cannot be given c. The first reason stands.
func (c *conn) retire(why codec.CloseReason, cause error) {
	c.mu.Lock()
	first := c.retiredBy == nil
	if first {
		c.retiredBy = cause
	}
	answered := c.answered
	c.mu.Unlock()
	if !first {
		<-c.retired
		return
	}
	// A server may end a connection in good order, but not one that it has never served.
	orderly := why == codec.ByClient || cause == errWithdrawn || why == codec.ByServer && answered
	if !orderly {
		c.protocol.noteFailure(c.path, time.Since(c.opened))
	}
	c.owner.Retire(why, cause)
	close(c.retired)
}

// lost retires a connection that has failed, and returns the error for its requests.
func (c *conn) lost(err error) error {
	why := codec.Broken
	if closed, ok := errors.AsType[*quic.ApplicationError](err); ok && (closed.ErrorCode == codeNoError || closed.ErrorCode == 0) {
		why = codec.ByServer
	}
	err = fmt.Errorf("http3: connection lost: %w", err)
	c.retire(why, err)
	return err
}

// refusal sends a request that has not been written elsewhere. That is no
// failure of the request, so it does not use up its retries.
func refusal(cause error) error { return codec.Refusal{Err: cause, Progress: codec.TurnedOver} }

// add registers a new stream, unless c has retired.
func (c *conn) add(s *stream) (held int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.retiredBy == nil {
		c.streams.PushBack(&s.inConn, s)
	}
	return c.streams.Len(), c.retiredBy
}

func (c *conn) held() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.streams.Len()
}

// failUnanswered fails those of the streams without a response that choose picks, with the progress that it gives.
func (c *conn) failUnanswered(cause error, choose func(*stream) (codec.Progress, bool)) {
	var failed []*stream
	c.mu.Lock()
	for s := range c.streams.All {
		progress, chosen := choose(s)
		if chosen && s.cause == nil && s.progress != codec.Reached {
			s.cause = cause
			s.progress = progress
			failed = append(failed, s)
		}
	}
	c.mu.Unlock()
	for _, s := range failed {
		s.cancel()
	}
}

// guardResponses has each open stream's response saved once it has all been sent. See source.
func (c *conn) guardResponses() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s := c.streams.Back(); s != nil && !s.source.guarded.Load(); s = s.inConn.Prev() {
		s.source.guard()
	}
}
