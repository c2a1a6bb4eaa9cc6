package allocation

import (
	"cmp"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/sluice/sluice/codec/buffer"
)

const (
	// maxKept is the most of a body with no GetBody that is kept for another attempt.
	maxKept = 64 << 10
	// peekSize is how much of any source is kept, so that dropEmptyBody's peek loses nothing.
	peekSize = 1
)

var errUploadStopped = errors.New("sluice: the upload was stopped")

// A sourceState says what is being done to a source.
type sourceState uint8

const (
	unread  sourceState = iota
	reading             // a Read is in progress, and may never return
	lent                // the kernel is sending it
	resting             // between Reads
	closing             // Close has been called, or is about to be
)

// A source is a request body that has to be read. It outlives attempts: it
// keeps the first bytes, so that a later upload can start again from the top.
// It has one Read in progress at most, and is closed exactly once.
type source struct {
	body      io.ReadCloser
	closeOnce sync.Once
	closed    chan struct{} // closed once Close has returned
	closeErr  error         // set before that

	mu        sync.Mutex
	state     sourceState
	readEnded chan struct{}  // made by whoever waits for the Read in progress
	taken     int64          // bytes read from body
	err       error          // what followed them
	kept      *buffer.Buffer // all of them, or nil
	keepLimit int64
}

// readAt reads the bytes at offset for an upload, until stop is closed.
func (s *source) readAt(p []byte, offset int64, stop <-chan struct{}) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case isClosed(stop):
			return 0, errUploadStopped
		case offset < s.taken && s.kept != nil:
			return copy(p, s.kept.B[offset:]), nil
		case offset == s.taken && s.err != nil:
			return 0, s.err
		case offset != s.taken || s.state == closing:
			return 0, errUploadStopped
		case s.state != reading:
			return s.readBodyLocked(p, stop)
		}
		// A peek, or an earlier attempt's upload, is reading the bytes that we need.
		ended := s.whenReadEndsLocked()
		s.mu.Unlock()
		select {
		case <-ended:
		case <-stop:
		}
		s.mu.Lock()
	}
}

// readBodyLocked gives up the lock while it reads.
func (s *source) readBodyLocked(p []byte, stop <-chan struct{}) (int, error) {
	s.state = reading
	s.mu.Unlock()
	n, err := s.body.Read(p)
	s.mu.Lock()
	// A stopped upload sends nothing more, so its bytes are kept for the next whatever the limit.
	if s.isWholeLocked() && (s.taken+int64(n) <= s.keepLimit || isClosed(stop)) {
		s.keepLocked(p[:n])
	} else {
		s.forgetLocked()
	}
	s.taken += int64(n)
	s.err = err
	if s.state == reading {
		s.state = resting
	}
	if s.readEnded != nil {
		close(s.readEnded)
		s.readEnded = nil
	}
	return n, err
}

func (s *source) isWholeLocked() bool { return s.taken == 0 || s.kept != nil }

func (s *source) keepLocked(p []byte) {
	old := s.kept
	switch {
	case len(p) == 0:
		return
	case old == nil:
		s.kept = buffer.Get(len(p))
	case len(p) > len(old.Room()):
		s.kept = buffer.Get(len(old.B) + len(p))
		s.kept.B = append(s.kept.B, old.B...)
		old.Free()
	}
	s.kept.B = append(s.kept.B, p...)
}

func (s *source) forgetLocked() {
	s.kept.Free()
	s.kept = nil
}

func (s *source) whenReadEndsLocked() <-chan struct{} {
	if s.readEnded == nil {
		s.readEnded = make(chan struct{})
	}
	return s.readEnded
}

// lendFile returns the body if it is an untouched file with exactly length
// bytes left, and otherwise nil. Until returnFile, it counts as read to its end.
func (s *source) lendFile(length int64, stop <-chan struct{}) *os.File {
	file, isFile := unwrap(s.body).(*os.File)
	if !isFile {
		return nil
	}
	info, statErr := file.Stat()
	offset, seekErr := file.Seek(0, io.SeekCurrent)
	s.mu.Lock()
	defer s.mu.Unlock()
	if cmp.Or(statErr, seekErr) != nil || info.Size()-offset != length || s.state != unread || isClosed(stop) {
		return nil
	}
	s.state = lent
	s.taken = length
	return file
}

func (s *source) returnFile(used bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.state != lent:
	case used:
		s.state = resting
	default:
		s.state = unread
		s.taken = 0
	}
}

func (s *source) is(state sourceState) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state == state
}

// isWhole reports whether another upload could send the body from its start.
// The answer holds only once the last upload has been stopped.
func (s *source) isWhole() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.isWholeLocked()
}

// stopKeeping is for when there will be no further attempt.
func (s *source) stopKeeping() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keepLimit = peekSize
}

// close closes the body, or waits for whoever is closing it.
func (s *source) close() error {
	s.mu.Lock()
	s.state = closing
	s.mu.Unlock()
	s.closeOnce.Do(func() {
		defer close(s.closed)
		s.closeErr = s.body.Close()
	})
	return s.closeErr
}

// abandon closes the body in the background, since Close may block. A Read in
// progress gets readPatience to return; after that, only Close can end it.
func (s *source) abandon(readPatience time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetLocked()
	if s.state == reading && readPatience > 0 {
		readEnded := s.whenReadEndsLocked()
		go func() {
			closedWithin(readEnded, readPatience)
			s.close()
		}()
	} else if s.state != closing {
		go s.close()
	}
	s.state = closing
}
