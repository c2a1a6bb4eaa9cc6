package socket

import (
	"crypto/tls"
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/codec/buffer"
)

const (
	watchBufferSize = 4 << 10
	// settleTime is ample for a goroutine to read bytes that are already there.
	settleTime = 200 * time.Microsecond
)

// watchedIO stands in for a non-blocking read on any net.Conn: a goroutine
// reads ahead, and the connection is quiet while that read is pending.
type watchedIO struct {
	conn net.Conn
	// closed stops use of a connection whose Close does not.
	closed    chan struct{}
	closeOnce sync.Once

	lastRead  time.Time // zero if that read filled its buffer, and so may have left bytes behind
	startedAt time.Time
	running   bool          // a read ahead has started and its result is not yet collected
	entered   atomic.Bool   // its goroutine has been scheduled
	done      chan struct{} // receives when it has returned

	ahead  *buffer.Buffer // what it read; nil when all is delivered
	offset int
	err    error // follows ahead
}

func newWatchedIO(c net.Conn) *watchedIO {
	return &watchedIO{conn: c, closed: make(chan struct{}), done: make(chan struct{}, 1)}
}

// markClosed may be called on nil.
func (w *watchedIO) markClosed() {
	if w != nil {
		w.closeOnce.Do(func() { close(w.closed) })
	}
}

func (w *watchedIO) isClosed() bool {
	select {
	case <-w.closed:
		return true
	default:
		return false
	}
}

func (w *watchedIO) write(p []byte) (int, error) {
	if w.isClosed() {
		return 0, net.ErrClosed
	}
	return w.conn.Write(p)
}

// start begins a read ahead, unless there is one.
func (w *watchedIO) start() {
	if w.ahead != nil {
		return
	}
	w.ahead, w.offset, w.running, w.startedAt = buffer.Get(watchBufferSize), 0, true, time.Now()
	if w.takeBufferedRecord() {
		w.running = false
		return
	}
	w.entered.Store(false)
	go w.readAhead()
}

// takeBufferedRecord is for a caller's own TLS connection, whose reads stop at
// the end of a record even if it holds the next. With its deadline past, a
// read gives what it holds and does not touch the socket.
func (w *watchedIO) takeBufferedRecord() bool {
	tc, ok := w.conn.(*tls.Conn)
	if !ok {
		return false
	}
	if _, honoursDeadlines := tc.NetConn().(*net.TCPConn); !honoursDeadlines {
		return false
	}
	tc.SetReadDeadline(time.Unix(1, 0))
	n, _ := tc.Read(w.ahead.Room()) // a real error comes again at the next read
	tc.SetReadDeadline(time.Time{})
	w.ahead.Extend(n)
	w.err = nil
	return n > 0
}

func (w *watchedIO) readAhead() {
	w.entered.Store(true)
	n, err := io.ReadAtLeast(w.conn, w.ahead.Room(), 1)
	w.ahead.Extend(n)
	w.err = err
	w.done <- struct{}{}
}

// ready reports whether a read would return at once.
func (w *watchedIO) ready() bool {
	w.start()
	if w.running {
		select {
		case <-w.done:
			w.running = false
		default:
		}
	}
	return !w.running
}

// settle covers the time for which nobody was reading. If that was brief,
// bytes that came in it are as good as still in flight, and no wait would help.
func (w *watchedIO) settle() {
	if w.ready() || w.startedAt.Sub(w.lastRead) < settleTime {
		return
	}
	if w.entered.Load() && time.Since(w.startedAt) >= settleTime {
		return
	}
	for !w.entered.Load() {
		runtime.Gosched()
	}
	time.Sleep(settleTime)
}

func (w *watchedIO) read(p []byte) (n int, err error) {
	if !w.isClosed() {
		n, err = w.readOpen(p)
	}
	// Some connections report their own Close as EOF, which would end a body.
	if (n == 0 || err != nil) && w.isClosed() {
		err = net.ErrClosed
	}
	return n, err
}

func (w *watchedIO) readOpen(p []byte) (int, error) {
	if w.ahead == nil {
		n, err := w.conn.Read(p)
		w.noteRead(n == len(p))
		return n, err
	}
	if w.running {
		select {
		case <-w.done:
			w.running = false
		case <-w.closed:
			return 0, net.ErrClosed
		}
	}
	n := copy(p, w.ahead.B[w.offset:])
	if w.offset += n; w.offset < len(w.ahead.B) {
		return n, nil
	}
	w.noteRead(len(w.ahead.Room()) == 0)
	w.ahead.Free()
	w.ahead = nil
	return n, w.err
}

func (w *watchedIO) noteRead(filled bool) {
	if w.lastRead = time.Now(); filled {
		w.lastRead = time.Time{}
	}
}
