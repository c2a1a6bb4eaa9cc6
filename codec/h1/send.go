package h1

import (
	"errors"
	"io"
	"net"
	"os"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// sendInline sends an inline request. It returns an error only if there is no
// point in reading: a server may answer a request that it then cuts short.
func (s *stream) sendInline() error {
	if !s.pooled {
		s.Send() // even if that fails, a TLS alert may be there to say why
		return nil
	}
	if err := s.conn.wire.SendIfQuiet(s); err != nil {
		return err
	}
	if s.Progress() == codec.Unsent {
		return *s.writeErr.Load()
	}
	return nil
}

// Send implements socket.Sender, for an inline request.
func (s *stream) Send() bool {
	if s.write(nil) == nil {
		s.tellWatcher()
	}
	return s.Progress() != codec.Unsent
}

func (s *stream) tellWatcher() {
	if s.watcher != nil {
		s.watcher.RequestSent()
	}
}

// write sends p, and in the same write the head if that is still to go.
func (s *stream) write(p []byte) (err error) {
	switch {
	case s.out != nil:
		err = s.writeWithHead(p)
	case len(p) > 0:
		_, err = s.conn.wire.Write(p)
	}
	return s.noteWriteError(err)
}

func (s *stream) writeWithHead(p []byte) error {
	s.out.B = append(s.out.B, p...)
	s.moveProgress(codec.Unsent, codec.Unanswered) // before the write, to err on the safe side
	n, err := s.conn.wire.Write(s.out.B)
	if n == 0 {
		s.moveProgress(codec.Unanswered, codec.Unsent)
	}
	s.out.Free()
	s.out = nil
	return err
}

func (s *stream) noteWriteError(err error) error {
	if err != nil {
		kept := err // a copy, so that only a failure allocates
		s.writeErr.Store(&kept)
		s.conn.wire.WriteFailed(err)
	}
	return err
}

// explainByWrite replaces the error of a read that only says that the
// connection is gone. Any other, such as a TLS alert, explains the write.
func (s *stream) explainByWrite(readErr error) error {
	writeErr := s.writeErr.Load()
	if writeErr != nil && (readErr == io.EOF || errors.Is(readErr, net.ErrClosed)) {
		return *writeErr
	}
	return readErr
}

// WriteBody implements [codec.Stream].
func (s *stream) WriteBody(p []byte) error { return s.writePiece(p, nil, uploadPaused) }

// WriteLast implements [codec.Stream]. Only a chunked body can have trailers.
func (s *stream) WriteLast(p []byte, trailer []codec.Field) error {
	return s.writePiece(p, trailer, uploadComplete)
}

// writePiece writes p, and leaves the upload in state next if that succeeds.
func (s *stream) writePiece(p []byte, trailer []codec.Field, next uploadState) error {
	if s.upload.framing == sendChunked {
		const framingRoom = 32
		chunk := buffer.Get(len(p) + framingRoom)
		defer chunk.Free()
		p = appendChunk(chunk.B, p)
		if next == uploadComplete {
			p = appendLastChunk(p, trailer)
		}
	}
	s.upload.enter(uploadWriting)
	err := s.write(p)
	if err == nil && next == uploadComplete {
		s.tellWatcher()
	}
	s.upload.endWrite(err, next)
	return err
}

// SendFile implements [codec.Stream].
func (s *stream) SendFile(f *os.File, n int64) (sent int64, err error) {
	if s.upload.framing == sendChunked || !s.conn.wire.CanSendFile() {
		return 0, errors.ErrUnsupported
	}
	s.upload.enter(uploadWriting)
	err = s.write(nil)
	if err == nil {
		sent, err = s.conn.wire.SendFile(f, n)
		s.noteWriteError(err)
	}
	s.upload.endWrite(err, uploadPaused)
	return sent, err
}

// Uptake implements [codec.Stream].
func (s *stream) Uptake() int64 { return s.conn.wire.Uptake() }

// AwaitClose implements [codec.Stream].
func (s *stream) AwaitClose() {
	if s.upload == nil || s.in.err != nil {
		return
	}
	ended := s.upload.whenEnded()
	discard := make([]byte, 512)
	for ended.Err() == nil {
		n, err := s.conn.wire.ReadContext(ended, discard)
		if n > 0 {
			s.retire(codec.Broken)
		}
		if err != nil && err != ended.Err() {
			s.retire(codec.ByServer)
			return
		}
	}
}
