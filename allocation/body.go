package allocation

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
)

// A Response is an http.Response and its body in one heap allocation.
type Response struct {
	http.Response
	body body
}

// Deliver gives resp its body and hands the allocation to the caller, who
// releases it by finishing or closing that body. If decode is set, the
// transport has asked for content codings and so must undo them.
func (a *StreamAllocation) Deliver(resp *Response, decode bool) (*http.Response, error) {
	c := a.call
	u := a.upload
	upgrading := switchesProtocols(&resp.Response)
	// The connection cannot change hands while the upload is writing to it.
	if upgrading && u != nil && !u.waitWhileMoving(patience) {
		a.fail(errUploadUnwanted, requestFailed)
	}
	if err := a.markDelivered(); err != nil {
		return nil, err
	}
	c.payload.markRead()
	if c.source != nil {
		c.source.stopKeeping()
		if u == nil || isClosed(u.over) {
			c.source.abandon(c.readPatience(delivered))
		}
	}

	resp.Request = c.req
	switch {
	case upgrading:
		return a.upgrade(&resp.Response)
	case a.stream.Empty():
		resp.Body = http.NoBody
		a.endResponse()
		if u != nil && (!isClosed(u.over) || u.loss() != nil) {
			resp.Body = emptyBody{u}
		}
	default:
		b := &resp.body
		b.allocation.Store(a)
		b.resp = &resp.Response
		b.guard = newLeakGuard(a)
		resp.Body = b
		if decode {
			decodeIfEncoded(&resp.Response, b, c.engine.config.Decoders)
		}
	}
	return &resp.Response, nil
}

// markDelivered ties the call's end to the allocation's, unless that has failed already.
func (a *StreamAllocation) markDelivered() error {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	if a.cause == nil {
		a.call.state = delivered
	}
	return a.cause
}

func switchesProtocols(resp *http.Response) bool {
	return resp.StatusCode == http.StatusSwitchingProtocols && resp.Header.Get("Upgrade") != "" &&
		httpguts.HeaderValuesContainsToken(resp.Header["Connection"], "upgrade")
}

// upgrade takes the connection out of the pool and makes it resp's body.
func (a *StreamAllocation) upgrade(resp *http.Response) (*http.Response, error) {
	if !a.claim(answered, nil) {
		return nil, a.failure()
	}
	resp.Body = a.stream.Upgrade()
	a.giveBack(pool.Result{Outcome: codec.Outcome{Retire: codec.Upgraded}, Evidence: a.evidence})
	return resp, nil
}

// body is a response's body. Close may come from any goroutine at any time.
type body struct {
	// allocation is nil after Close, so that a response that the caller keeps holds no connection.
	allocation atomic.Pointer[StreamAllocation]
	resp       *http.Response // for its trailers

	mu    sync.Mutex // held for the whole of a read
	err   error      // what ended the body
	guard *leakGuard
	idle  *time.Timer // runs during a read, under BodyIdleTimeout
}

// beginRead returns the allocation to read from, or the error of a body that cannot be read.
func (b *body) beginRead() (*StreamAllocation, error) {
	a := b.allocation.Load()
	if a == nil {
		return nil, codec.ErrBodyClosed
	}
	if b.err != nil {
		return nil, b.err
	}
	if cause := a.call.cancellation(); cause != nil {
		a.call.abort(cause, callerGaveUp)
	}
	timeout := a.call.engine.config.BodyIdleTimeout
	if b.idle != nil {
		b.idle.Reset(timeout)
	} else if timeout > 0 {
		b.idle = time.AfterFunc(timeout, a.failAsIdle)
	}
	return a, nil
}

// endRead takes the stream's error and returns the caller's.
func (b *body) endRead(a *StreamAllocation, err error) error {
	if b.idle != nil {
		b.idle.Stop()
	}
	if err == nil {
		return nil
	}
	b.setEnded(err) // first, since a hook below may panic
	if err == io.EOF {
		b.copyTrailer(a)
		a.endResponse()
	} else if !a.fail(err, connectionFailed) {
		// It had failed already, and that is why the read did.
		b.err = a.call.settleTimeout(a.awaitFailure())
		if b.err == io.EOF {
			b.err = io.ErrUnexpectedEOF // a context's cause may be anything
		}
	}
	return b.err
}

func (b *body) setEnded(err error) {
	b.err = err
	b.guard.disarm()
	b.guard = nil
	b.idle = nil
}

func (b *body) copyTrailer(a *StreamAllocation) {
	trailer := a.stream.Trailer()
	if b.resp.Trailer != nil {
		maps.Copy(b.resp.Trailer, trailer)
	} else if len(trailer) > 0 {
		b.resp.Trailer = trailer
	}
}

func (b *body) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	a, err := b.beginRead()
	if err != nil {
		return 0, err
	}
	n, err := a.stream.Read(p)
	return n, b.endRead(a, err)
}

// next returns the next piece, which is valid while the lock is held.
func (b *body) next() ([]byte, error) {
	a, err := b.beginRead()
	if err != nil {
		return nil, err
	}
	piece, err := a.stream.Next()
	return piece, b.endRead(a, err)
}

// WriteTo lets io.Copy write straight from the codec's buffers.
func (b *body) WriteTo(w io.Writer) (total int64, err error) {
	if buf, ok := w.(*bytes.Buffer); ok {
		return buf.ReadFrom(b) // which saves even that copy
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		piece, err := b.next()
		if err == io.EOF {
			return total, nil
		} else if err != nil {
			return total, err
		}
		n, err := w.Write(piece)
		total += int64(n)
		if err != nil {
			return total, err
		}
		if n < len(piece) {
			return total, io.ErrShortWrite
		}
	}
}

// Close returns an error only if it cuts short an upload that the server has accepted.
func (b *body) Close() error {
	a := b.allocation.Swap(nil)
	if a == nil {
		return nil
	}
	if !b.mu.TryLock() {
		a.fail(codec.ErrBodyClosed, requestFailed) // unblocks the read in progress
		return nil
	}
	defer b.mu.Unlock()
	if b.err == nil {
		rest := a.stream.Skip()
		if rest != codec.RestNone {
			b.setEnded(codec.ErrBodyClosed)
			err := a.stopUpload()
			a.abandon(rest)
			return err
		}
		b.endRead(a, io.EOF)
	}
	if b.err != io.EOF {
		return nil
	}
	return a.endUpload()
}
