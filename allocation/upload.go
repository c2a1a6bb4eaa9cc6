package allocation

import (
	"io"
	"net/http"
	"net/http/httptrace"
	"os"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
	"github.com/sluice/sluice/pool"
)

const (
	// firstReadSize keeps a trickling body from holding a large buffer.
	firstReadSize = 16 << 10
	// maxPiece is the most of an in-memory body that is written at once, and
	// watchedPiece the most under BodyIdleTimeout, which sees only whole writes.
	maxPiece     = 1 << 20
	watchedPiece = 16 << 10
	// endCheckTime is how long a body's last bytes wait to see that no more follow.
	endCheckTime = 50 * time.Millisecond
)

// An upload writes a request body on a goroutine of its own, since the
// response may come first.
type upload struct {
	a         *StreamAllocation
	source    *source // nil for the call's payload
	length    int64
	trailer   http.Header
	verdict   chan bool // whether to send the body; nil if it need not wait
	done      chan struct{}
	idle      idleTimer
	finishing atomic.Bool // only the last piece is left

	// writeErr is kept apart from the body's own faults. It does not fail the
	// call: the response side finds a response, or an error of its own.
	writeErr error
}

func newUpload(a *StreamAllocation, head *codec.Request, awaitsContinue bool) *upload {
	u := &upload{a: a, source: a.call.source, length: head.Length, trailer: a.call.req.Trailer, done: make(chan struct{})}
	if awaitsContinue {
		u.verdict = make(chan bool, 1)
	}
	return u
}

// proceed ends the wait for 100 Continue, if u is not nil and still waits.
func (u *upload) proceed(send bool) {
	if u != nil {
		select {
		case u.verdict <- send:
		default:
		}
	}
}

// stop unblocks the upload of an allocation that has failed.
func (u *upload) stop() {
	u.proceed(false)
	if u.source == nil {
		return
	}
	u.a.call.mu.Lock()
	defer u.a.call.mu.Unlock()
	// net/http never closes a body under a Read on HTTP/1, so there bodies may
	// not expect it. The wait is short while RoundTrip has yet to return.
	switch {
	case !u.source.reading:
	case u.a.conn.Link.HTTP2:
		u.source.interruptLocked(0)
	case u.a.delivered:
		u.source.interruptLocked(5 * uploadGrace)
	default:
		u.source.interruptLocked(uploadGrace / 2)
	}
}

func (u *upload) endsWithin(d time.Duration) bool { return closedWithin(u.done, d) }

func (u *upload) run() {
	defer close(u.done)
	a, c := u.a, u.a.call
	var err error
	if u.writeErr = a.stream.WriteHead(); u.writeErr == nil && u.awaitVerdict() {
		err = u.send()
	}
	c.mu.Lock()
	// A reset would cut off the response that says why the server refused the upload.
	harmless := a.uploadUnwanted && a.conn.Link.HTTP2
	c.mu.Unlock()
	if err == nil {
		err = u.writeErr
	} else if !harmless {
		a.fail(err, pool.Aborted) // or the server would wait for the rest
	}

	c.mu.Lock()
	a.startHeaderTimerLocked()
	// An untouched body may serve another attempt, unless this one has been answered.
	spent := u.source != nil && (u.source.touched || c.ended || a.delivered)
	if u.source != nil {
		u.source.inUse = false
	}
	c.mu.Unlock()
	if spent {
		u.closeSource()
	}
	if c.trace != nil && c.trace.WroteRequest != nil {
		c.trace.WroteRequest(httptrace.WroteRequestInfo{Err: err})
	}
}

func (u *upload) awaitVerdict() (send bool) {
	if u.verdict == nil {
		return true
	}
	c := u.a.call
	if c.trace != nil && c.trace.Wait100Continue != nil {
		c.trace.Wait100Continue()
	}
	timer := time.NewTimer(c.engine.config.ContinueTimeout)
	defer timer.Stop()
	select {
	case send = <-u.verdict:
		return send
	case <-timer.C:
		return true
	}
}

// closeSource closes the body, or waits for whoever is closing it.
func (u *upload) closeSource() error {
	u.a.call.mu.Lock()
	mine, closing := u.source.claimLocked(), u.source.closing
	u.a.call.mu.Unlock()
	if mine {
		return u.source.body.Close()
	}
	if closing != nil {
		<-closing
	}
	return nil
}

// send writes the body. It returns the body's faults, but not the connection's.
func (u *upload) send() error {
	if u.source == nil {
		return u.sendPayload(u.a.call.payload)
	}
	if handled, err := u.sendFile(); handled {
		return err
	}
	return u.sendStream()
}

// write reports whether the upload can go on.
func (u *upload) write(p []byte) bool {
	u.idle.start(u.a)
	u.writeErr = u.a.stream.WriteBody(p)
	u.idle.stop()
	return u.writeErr == nil
}

// finish writes the last piece. The body is closed first, so that it is closed
// by the time the server can answer.
func (u *upload) finish(p []byte) error {
	u.finishing.Store(true)
	if u.source != nil {
		if err := u.closeSource(); err != nil {
			return err
		}
	}
	trailer, err := codec.TrailerFields(u.trailer) // the values may have been set only now
	if err != nil {
		return err
	}
	u.idle.start(u.a)
	u.writeErr = u.a.stream.WriteLast(p, trailer)
	u.idle.stop()
	return nil
}

func (u *upload) sendPayload(p []byte) error {
	piece := maxPiece
	if u.a.call.engine.config.BodyIdleTimeout > 0 {
		piece = watchedPiece
	}
	for ; len(p) > piece; p = p[piece:] {
		if !u.write(p[:piece]) {
			return nil
		}
	}
	return u.finish(p)
}

// touch notes that the source is about to be read, unless the allocation has failed.
func (u *upload) touch(reading bool) error {
	u.a.call.mu.Lock()
	defer u.a.call.mu.Unlock()
	if u.a.cause == nil {
		u.source.touched, u.source.reading = true, reading
	}
	return u.a.cause
}

func (u *upload) read(p []byte) (int, error) {
	if err := u.touch(true); err != nil {
		return 0, err
	}
	n, err := u.source.body.Read(p)
	u.a.call.mu.Lock()
	u.source.endReadLocked()
	u.a.call.mu.Unlock()
	return n, err
}

// sendFile has the kernel send a file that holds exactly the declared length.
func (u *upload) sendFile() (handled bool, err error) {
	file, isFile := unwrap(u.source.body).(*os.File)
	sender, canSend := u.a.stream.(interface {
		SendFile(*os.File, int64) (int64, bool, error)
	})
	if !isFile || !canSend || u.length <= 0 || u.a.call.engine.config.BodyIdleTimeout > 0 {
		return false, nil
	}
	info, statErr := file.Stat()
	offset, seekErr := file.Seek(0, io.SeekCurrent)
	if statErr != nil || seekErr != nil || info.Size()-offset != u.length || u.touch(false) != nil {
		return false, nil
	}
	u.finishing.Store(true)
	var sent int64
	switch sent, handled, u.writeErr = sender.SendFile(file, u.length); {
	case !handled:
		u.finishing.Store(false)
		return false, nil
	case u.writeErr != nil:
		// The error does not say which side it came from, but the file can be asked.
		if _, err := file.Read(make([]byte, 1)); err != io.EOF {
			return true, err
		}
		return true, nil
	case sent != u.length:
		return true, codec.BodyLengthError(u.length, sent)
	}
	return true, u.finish(nil)
}

func (u *upload) sendStream() error {
	limit := u.a.call.engine.config.WriteBufferSize
	size := min(limit, firstReadSize)
	if u.length > 0 {
		size = int(min(int64(limit)-1, u.length)) + 1
	}
	buf := buffer.Get(size)
	defer func() { buf.Free() }()
	var total int64
	for {
		n, err := u.read(buf.B[:size])
		piece := buf.B[:n]
		if total += int64(n); total == u.length && err == nil {
			var surplus int
			piece, surplus, err = u.checkEnd(piece)
			total += int64(surplus)
		}
		switch {
		case u.length >= 0 && (total > u.length || err == io.EOF && total < u.length):
			return codec.BodyLengthError(u.length, total)
		case err != nil && err != io.EOF:
			return err
		case u.writeErr != nil:
			return nil
		case err == io.EOF:
			return u.finish(piece)
		case !u.write(piece):
			return nil
		case n == size && size < limit:
			buf.Free()
			buf, size = buffer.Get(limit), limit
		}
	}
}

// checkEnd reads on after the declared length, holding back the last piece so
// that a body that is too long never looks complete. The body's producer may
// be waiting for the response before it ends, so the piece is not held for
// long. checkEnd returns what it has not sent.
func (u *upload) checkEnd(last []byte) (unsent []byte, surplus int, err error) {
	sent := make(chan struct{})
	timer := time.AfterFunc(endCheckTime, func() {
		defer close(sent)
		u.write(last)
	})
	var scratch [64]byte
	for surplus == 0 && err == nil {
		surplus, err = u.read(scratch[:])
	}
	if timer.Stop() {
		return last, surplus, err
	}
	<-sent
	return nil, surplus, err
}

// An idleTimer applies BodyIdleTimeout to the waits of one goroutine at a time.
type idleTimer struct{ timer *time.Timer }

func (t *idleTimer) start(a *StreamAllocation) {
	switch timeout := a.call.engine.config.BodyIdleTimeout; {
	case timeout == 0:
	case t.timer == nil:
		t.timer = time.AfterFunc(timeout, func() { a.fail(codec.ErrBodyIdleTimeout, pool.Aborted) })
	default:
		t.timer.Reset(timeout)
	}
}

func (t *idleTimer) stop() {
	if t.timer != nil {
		t.timer.Stop()
	}
}
