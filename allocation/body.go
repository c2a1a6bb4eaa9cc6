package allocation

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"sync"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/codec"
)

// A Response is an http.Response and its body in one allocation.
type Response struct {
	http.Response
	body body
}

// Deliver gives resp its body and hands the allocation to the caller, who
// releases it by finishing or closing that body.
func (a *StreamAllocation) Deliver(resp *Response) (*http.Response, error) {
	c := a.call
	c.mu.Lock()
	cause := a.cause
	if cause == nil {
		a.delivered = true
		a.stopHeaderTimerLocked()
	}
	c.mu.Unlock()
	if cause != nil {
		return nil, cause
	}

	resp.Request = c.req
	switch {
	case switchesProtocols(&resp.Response):
		return a.upgrade(&resp.Response)
	case a.stream.Empty():
		resp.Body = http.NoBody
		a.endResponse()
	default:
		b := &resp.body
		b.a, b.resp = a, &resp.Response
		if !c.inBubble {
			b.guard = newLeakGuard(a)
		}
		if resp.Body = b; a.askedCodings {
			decodeIfEncoded(&resp.Response, b, c.engine.config.Decoders)
		}
	}
	return &resp.Response, nil
}

func switchesProtocols(resp *http.Response) bool {
	return resp.StatusCode == http.StatusSwitchingProtocols && resp.Header.Get("Upgrade") != "" &&
		httpguts.HeaderValuesContainsToken(resp.Header["Connection"], "upgrade")
}

// upgrade takes the connection out of the pool and makes it resp's body.
func (a *StreamAllocation) upgrade(resp *http.Response) (*http.Response, error) {
	if a.upload != nil && !a.upload.endsWithin(uploadGrace) {
		a.fail(errUploadStopped, codec.Aborted)
	}
	if !a.claim(nil) {
		return nil, a.failure()
	}
	resp.Body = a.stream.Upgrade()
	a.giveBack(codec.Outcome{Retire: codec.Upgraded})
	a.call.end()
	return resp, nil
}

// body is a response's body. Close may come from any goroutine at any time.
type body struct {
	a      *StreamAllocation
	resp   *http.Response // for its trailers
	closed atomic.Bool

	mu    sync.Mutex // held for the whole of a read
	err   error      // what ended the body
	guard *leakGuard
	idle  idleTimer
}

// beginRead returns the error of a body that cannot be read.
func (b *body) beginRead() error {
	if b.closed.Load() {
		return codec.ErrBodyClosed
	}
	if b.err == nil {
		b.a.call.abortIfCancelled()
		b.idle.start(b.a)
	}
	return b.err
}

// endRead takes the stream's error and returns the caller's.
func (b *body) endRead(err error) error {
	b.idle.stop()
	switch {
	case err == nil:
		return nil
	case err == io.EOF:
		b.copyTrailer()
		b.a.endResponse()
	case !b.a.fail(err, closeReason(err)):
		err = b.a.call.settleTimeout(b.a.failure())
		if err == io.EOF {
			err = io.ErrUnexpectedEOF // a context's cause may be anything
		}
	}
	b.setEnded(err)
	return err
}

func (b *body) setEnded(err error) {
	b.err = err
	b.guard.disarm()
	b.guard = nil
}

func (b *body) copyTrailer() {
	if trailer := b.a.stream.Trailer(); b.resp.Trailer != nil {
		maps.Copy(b.resp.Trailer, trailer)
	} else if len(trailer) > 0 {
		b.resp.Trailer = trailer
	}
}

func (b *body) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.beginRead(); err != nil {
		return 0, err
	}
	n, err := b.a.stream.Read(p)
	return n, b.endRead(err)
}

// WriteTo lets io.Copy write straight from the codec's buffers.
func (b *body) WriteTo(w io.Writer) (total int64, err error) {
	if buf, ok := w.(*bytes.Buffer); ok {
		return buf.ReadFrom(b) // which saves even that copy
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		var piece []byte
		if err = b.beginRead(); err == nil {
			piece, err = b.a.stream.Next()
			err = b.endRead(err)
		}
		if err == io.EOF {
			return total, nil
		} else if err != nil {
			return total, err
		}
		n, err := w.Write(piece)
		if total += int64(n); err == nil && n < len(piece) {
			err = io.ErrShortWrite
		}
		if err != nil {
			return total, err
		}
	}
}

func (b *body) Close() error {
	if b.closed.Swap(true) {
		return nil
	}
	a := b.a
	if !b.mu.TryLock() {
		a.fail(codec.ErrBodyClosed, codec.Aborted) // unblocks the read in progress
		return nil
	}
	defer b.mu.Unlock()
	// After Close the caller may reuse what it was uploading.
	if u := a.upload; u != nil && !isClosed(u.done) && !(u.finishing.Load() && u.endsWithin(closeGrace)) {
		a.fail(errUploadStopped, codec.Aborted)
	}
	if b.err == nil {
		b.setEnded(codec.ErrBodyClosed)
		rest := a.stream.Skip()
		if rest == codec.RestNone {
			b.copyTrailer()
		}
		a.abandon(rest)
	}
	return nil
}
