package allocation

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

const (
	// A streamed body is read in net/http's steps, which progress reports show,
	// until it proves long and fast enough to be worth a larger buffer.
	firstReadSize = 32 << 10
	growAfter     = 128 << 10
	// maxPiece is the most of an in-memory body that is written at once, and
	// watchedPiece the most under BodyIdleTimeout, which sees only whole writes.
	maxPiece     = 1 << 20
	watchedPiece = 16 << 10
	// endCheckTime is how long a body's last bytes wait to see that no more follow.
	endCheckTime = 50 * time.Millisecond
	// headHoldTime is how long a head waits to share a write with a short body.
	headHoldTime = time.Millisecond
)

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

// mayWrite looks for a cancel itself, since a watcher may be late: a producer
// that stops at the cancel ends its body cleanly, and that must not look complete.
func (u *upload) mayWrite() bool {
	if cause := u.a.call.cancellation(); cause != nil && u.writeErr == nil {
		u.a.fail(cause, codec.Aborted)
		u.writeErr = cause
	}
	return u.writeErr == nil
}

// write sends p, and the head if that is still to go. It reports whether the upload can go on.
func (u *upload) write(p []byte) bool {
	if !u.mayWrite() {
		return false
	}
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
	if err != nil || !u.mayWrite() {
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
	if !isFile || u.length <= 0 || u.a.call.engine.config.BodyIdleTimeout > 0 {
		return false, nil
	}
	info, statErr := file.Stat()
	offset, seekErr := file.Seek(0, io.SeekCurrent)
	if statErr != nil || seekErr != nil || info.Size()-offset != u.length || u.touch(false) != nil {
		return false, nil
	}
	u.finishing.Store(true)
	var sent int64
	switch sent, u.writeErr = u.a.stream.SendFile(file, u.length); {
	case u.writeErr == errors.ErrUnsupported:
		u.writeErr = nil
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
		size = int(min(int64(size)-1, u.length)) + 1
	}
	buf := buffer.Get(size)
	defer func() { buf.Free() }()
	if u.holdsHead {
		u.heldHead.start(headHoldTime, func() { u.write(nil) })
	}
	var total int64
	for {
		n, err := u.read(buf.B[:size])
		piece := buf.B[:n]
		if total += int64(n); total == u.length && err == nil {
			var surplus int
			piece, surplus, err = u.checkEnd(piece)
			total += int64(surplus)
		}
		u.heldHead.takeBack()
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
		case n == size && size < limit && total >= growAfter:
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
	u.heldLast.start(endCheckTime, func() {
		u.heldHead.takeBack()
		u.write(last)
	})
	var scratch [64]byte
	for surplus == 0 && err == nil {
		surplus, err = u.read(scratch[:])
	}
	if u.heldLast.takeBack() {
		return last, surplus, err
	}
	return nil, surplus, err
}

// A heldWrite waits for a read of the body, and goes ahead if that is slow.
type heldWrite struct {
	timer   *time.Timer
	waiting sync.WaitGroup
}

func (h *heldWrite) start(wait time.Duration, write func()) {
	h.waiting.Add(1)
	h.timer = time.AfterFunc(wait, func() {
		defer h.waiting.Done()
		write()
	})
}

// takeBack reports whether it stopped the write. If that has begun, it waits for its end.
func (h *heldWrite) takeBack() bool {
	if h.timer != nil && h.timer.Stop() {
		h.waiting.Done()
		return true
	}
	h.waiting.Wait()
	return false
}
