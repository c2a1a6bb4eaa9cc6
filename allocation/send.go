package allocation

import (
	"errors"
	"io"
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
	// maxPiece is the most of a payload that is written at once. Under
	// BodyIdleTimeout it is less, since some connections show only whole writes.
	maxPiece     = 1 << 20
	watchedPiece = 16 << 10
	// headHoldTime is how long a head waits to share a write with a short body.
	headHoldTime = time.Millisecond
)

// send writes the request. It returns the body's faults, but not the connection's.
func (u *upload) send() error {
	switch {
	case u.isProbablyInMemory():
		u.heldHead.start(headHoldTime, func() { u.write(nil) })
		return u.sendStream()
	case !u.write(nil) || !u.awaitConsent():
		return nil
	case u.source == nil:
		return u.sendPayload(u.a.call.payload.bytes)
	}
	if err := u.sendFile(); err != errors.ErrUnsupported {
		return err
	}
	return u.sendStream()
}

// isProbablyInMemory recognises a short payload behind middleware that counts
// its bytes. On HTTP/1 it saves a system call to send it with the head.
func (u *upload) isProbablyInMemory() bool {
	return u.source != nil && u.hasGetBody && 0 < u.length && u.length < firstReadSize &&
		u.consent == nil && !u.a.info.Multiplexed
}

// mayWrite reports whether the upload can go on. It checks for a cancel itself,
// since the watcher may be late. Otherwise a producer that stops at the cancel
// and closes its pipe would have its partial body sent as if it were whole.
func (u *upload) mayWrite() bool {
	if u.writeErr == nil {
		u.writeErr = u.a.call.abortIfCancelled()
	}
	return u.writeErr == nil
}

// write sends p, and the head if that is still to go. It reports whether the upload can go on.
func (u *upload) write(p []byte) bool {
	if u.mayWrite() {
		u.idle.start()
		u.wrote(p, u.a.stream.WriteBody(p))
	}
	return u.writeErr == nil
}

// writeLast sends p and the trailers. It returns an error if those are invalid.
func (u *upload) writeLast(p []byte) error {
	u.heldHead.takeBack()
	trailer, err := codec.TrailerFields(u.trailer) // the values may have been set only now
	if err != nil || !u.mayWrite() {
		return err
	}
	u.idle.start()
	u.wrote(p, u.a.stream.WriteLast(p, trailer))
	if u.writeErr == nil {
		u.advance(written)
	}
	return nil
}

func (u *upload) wrote(p []byte, err error) {
	u.idle.stop()
	u.writeErr = err
	if err == nil {
		u.sent.Add(int64(len(p)))
	}
}

// finish writes the last piece and closes the body. As in net/http, an error
// from Close counts only on HTTP/1.
func (u *upload) finish(p []byte) error {
	u.advance(finishing)
	switch {
	case u.source == nil:
		return u.writeLast(p)
	case u.a.info.Multiplexed:
		defer u.source.close()
		return u.writeLast(p)
	case len(u.trailer) == 0:
		// A slow Close need not delay the piece, unless it may be setting trailers.
		u.heldLast.start(grace, func() { u.writeLast(p) })
		defer u.heldLast.takeBack()
	}
	// Close comes first, so that its error keeps the body from looking complete.
	if err := u.source.close(); err != nil {
		return err
	}
	u.heldLast.takeBack()
	if isClosed(u.over) {
		return nil // Close was slow, so the piece has gone
	}
	return u.writeLast(p)
}

func (u *upload) sendPayload(p []byte) error {
	piece := maxPiece
	if u.idle != nil {
		piece = watchedPiece
	}
	for ; len(p) > piece; p = p[piece:] {
		if !u.write(p[:piece]) {
			return nil
		}
	}
	return u.finish(p)
}

// sendFile has the kernel send a file that holds exactly the declared length.
// If that cannot be done it returns errors.ErrUnsupported, with nothing read.
func (u *upload) sendFile() error {
	// Not every system shows sendfile's progress.
	if u.length <= 0 || u.idle != nil || u.a.info.Multiplexed {
		return errors.ErrUnsupported
	}
	file := u.source.lendFile(u.length, u.over)
	if file == nil {
		return errors.ErrUnsupported
	}
	sent, err := u.a.stream.SendFile(file, u.length)
	var fileErr error
	if err != nil && err != errors.ErrUnsupported {
		// The error does not say which side it came from, but the file can be asked.
		_, fileErr = file.ReadAt(make([]byte, 1), sent)
	}
	u.source.returnFile(err != errors.ErrUnsupported)
	u.sent.Add(sent)
	switch {
	case err == errors.ErrUnsupported:
		return err
	case fileErr != nil && fileErr != io.EOF:
		return fileErr
	case err != nil:
		u.writeErr = err
		return nil
	case sent != u.length:
		return codec.BodyLengthError(u.length, sent)
	}
	return u.finish(nil)
}

func (u *upload) sendStream() error {
	limit := u.a.call.engine.config.WriteBufferSize
	size := min(limit, firstReadSize)
	if u.length > 0 {
		// One byte more than is declared shows a body that is too long.
		size = int(min(int64(size)-1, u.length)) + 1
	}
	buf := buffer.Get(size)
	defer func() { buf.Free() }()
	defer u.heldHead.takeBack()
	var total int64
	for {
		n, err := u.source.readAt(buf.B[:size], total, u.over)
		piece := buf.B[:n]
		total += int64(n)
		if total == u.length && err == nil {
			var surplus int
			piece, surplus, err = u.checkEnd(piece)
			total += int64(surplus)
		}
		switch {
		case u.length >= 0 && (total > u.length || err == io.EOF && total < u.length):
			return codec.BodyLengthError(u.length, total)
		case err == io.EOF:
			return u.finish(piece)
		case err != nil:
			return err
		}
		u.heldHead.takeBack()
		if !u.write(piece) {
			return nil
		}
		if n == size && size < limit && total >= growAfter {
			buf.Free()
			buf = buffer.Get(limit)
			size = limit
		}
	}
}

// checkEnd reads on after the declared length. It holds back the last piece,
// so that a body that is too long or fails its checksum never looks complete.
// The body's producer may be waiting for the response before it ends, so the
// piece is not held for ever. checkEnd returns what it has not sent.
func (u *upload) checkEnd(last []byte) (unsent []byte, surplus int, err error) {
	u.heldLast.start(patience, func() {
		u.heldHead.takeBack()
		u.write(last)
	})
	var scratch [64]byte
	for surplus == 0 && err == nil {
		surplus, err = u.source.readAt(scratch[:], u.length, u.over)
	}
	if u.heldLast.takeBack() {
		return last, surplus, err
	}
	return nil, surplus, err
}

// A heldWrite waits for the body's Read or Close, and goes ahead if that is slow.
type heldWrite struct {
	timer   *time.Timer
	pending sync.WaitGroup
}

func (h *heldWrite) start(wait time.Duration, write func()) {
	h.pending.Add(1)
	h.timer = time.AfterFunc(wait, func() {
		defer h.pending.Done()
		write()
	})
}

// takeBack reports whether it stopped the write. If that has begun, it waits for its end.
func (h *heldWrite) takeBack() bool {
	if h.timer != nil && h.timer.Stop() {
		h.pending.Done()
		return true
	}
	h.pending.Wait()
	return false
}
