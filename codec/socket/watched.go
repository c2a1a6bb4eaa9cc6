package socket

import (
	"crypto/tls"
	"io"
	"net"
	"time"

	"github.com/sluice/sluice/codec/buffer"
)

const (
	watchBufferSize = 4 << 10
	// settleTime is ample for a goroutine to read bytes that are already there.
	settleTime = 200 * time.Microsecond
)

// An aheadState is the state of a watched connection's read ahead.
type aheadState uint8

const (
	aheadNone    aheadState = iota // start leads to one of the others
	aheadPending                   // a goroutine is reading; its end leads to aheadReady
	aheadReady                     // delivering all that it read leads to aheadNone
)

// watchedIO stands in for a non-blocking read on any net.Conn: a goroutine
// reads ahead, and the connection is quiet while that read is pending.
type watchedIO struct {
	conn   net.Conn
	closed chan struct{}   // stops use of a connection whose Close does not
	giveUp <-chan struct{} // if not nil, it ends a read with errQuiet

	lastRead time.Time // zero if that read filled its buffer, and so may have left bytes behind

	state     aheadState
	startedAt time.Time
	running   chan struct{}  // closed once the goroutine runs
	done      chan struct{}  // receives when its read has returned
	ahead     *buffer.Buffer // what it read, of which ahead.B[offset:] is not yet delivered
	offset    int
	err       error // follows ahead
}

func newWatchedIO(c net.Conn) *watchedIO {
	return &watchedIO{conn: c, closed: make(chan struct{}), done: make(chan struct{}, 1)}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (w *watchedIO) write(p []byte) (int, error) {
	if isClosed(w.closed) {
		return 0, net.ErrClosed
	}
	n, err := w.conn.Write(p)
	if n < len(p) && err == nil {
		err = io.ErrShortWrite
	}
	return n, err
}

// start begins a read ahead, unless there is one.
func (w *watchedIO) start() {
	if w.state != aheadNone {
		return
	}
	w.ahead = buffer.Get(watchBufferSize)
	w.offset = 0
	w.err = nil
	if w.takeBufferedRecord() {
		w.state = aheadReady
		return
	}
	w.state = aheadPending
	w.startedAt = time.Now()
	w.running = make(chan struct{})
	go w.readAhead()
}

// takeBufferedRecord is for a caller's own TLS connection, whose reads stop at
// the end of a record even if it holds the next. With its deadline past, a
// read gives what it holds and does not touch the socket.
func (w *watchedIO) takeBufferedRecord() bool {
	own, ok := w.conn.(*tls.Conn)
	if !ok || !isNetSocket(own.NetConn()) { // others may ignore deadlines
		return false
	}
	own.SetReadDeadline(longAgo)
	n, _ := own.Read(w.ahead.Room()) // a real error comes again at the next read
	own.SetReadDeadline(time.Time{})
	w.ahead.Extend(n)
	return n > 0
}

func (w *watchedIO) readAhead() {
	close(w.running)
	n, err := io.ReadAtLeast(w.conn, w.ahead.Room(), 1)
	w.ahead.Extend(n)
	w.err = err
	w.done <- struct{}{}
}

// ready reports whether a read would return at once.
func (w *watchedIO) ready() bool {
	w.start()
	select {
	case <-w.done:
		w.state = aheadReady
	default:
	}
	return w.state == aheadReady
}

// settle covers the time for which nobody was reading. If that was brief,
// bytes that came in it are as good as still in flight, and no wait would help.
func (w *watchedIO) settle() {
	if w.ready() || w.startedAt.Sub(w.lastRead) < settleTime {
		return
	}
	if isClosed(w.running) && time.Since(w.startedAt) >= settleTime {
		return
	}
	<-w.running
	time.Sleep(settleTime)
}

func (w *watchedIO) read(p []byte) (n int, err error) {
	if !isClosed(w.closed) {
		n, err = w.readOpen(p)
	}
	// Some connections report their own Close as EOF, which would end a body.
	if (n == 0 || err != nil) && isClosed(w.closed) {
		err = net.ErrClosed
	}
	return n, err
}

func (w *watchedIO) readOpen(p []byte) (int, error) {
	if w.giveUp != nil {
		w.start() // only a read ahead can be left pending
	}
	switch w.state {
	case aheadNone:
		n, err := w.conn.Read(p)
		w.noteRead(n == len(p))
		return n, err
	case aheadPending:
		select {
		case <-w.done:
			w.state = aheadReady
		case <-w.closed:
			return 0, net.ErrClosed
		case <-w.giveUp:
			return 0, errQuiet
		}
	}
	n := copy(p, w.ahead.B[w.offset:])
	w.offset += n
	if w.offset < len(w.ahead.B) {
		return n, nil
	}
	w.noteRead(len(w.ahead.Room()) == 0)
	w.ahead.Free()
	w.ahead = nil
	w.state = aheadNone
	return n, w.err
}

func (w *watchedIO) noteRead(filled bool) {
	if filled {
		w.lastRead = time.Time{}
	} else {
		w.lastRead = time.Now()
	}
}
