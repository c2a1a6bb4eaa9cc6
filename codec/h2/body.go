package h2

import (
	"io"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// smallPiece is the most data that is copied under the connection's lock, into
// the last chunk, so that tiny frames do not cost a buffer each.
const smallPiece = 512

// A body is the data of a response. The reader fills chunks and the caller
// empties them, both without the connection's lock, which guards only the queue.
type body struct {
	expected int64 // its length; -1 if unknown
	received int64

	chunks []*buffer.Buffer
	space  [4]*buffer.Buffer // for chunks, while they are few
	unread int               // in chunks
	end    error             // follows chunks; nil while more may come

	// These belong to the caller.
	current *buffer.Buffer
	rest    []byte // of current
	restEnd error  // follows rest; nil if there may be more
}

// A piece is data from the server, which is in a chunk of its own unless it is small.
type piece struct {
	data  []byte
	chunk *buffer.Buffer
}

func newPiece(data []byte) piece {
	if len(data) <= smallPiece {
		return piece{data: data}
	}
	return piece{data, chunkOf(data)}
}

// chunkOf returns a copy of data in a recyclable buffer.
func chunkOf(data []byte) *buffer.Buffer {
	chunk := buffer.Get(len(data))
	chunk.B = append(chunk.B, data...)
	return chunk
}

func (b *body) add(p piece) {
	b.unread += len(p.data)
	b.received += int64(len(p.data))
	if len(b.chunks) == 0 {
		b.chunks = b.space[:0]
	}
	if p.chunk != nil {
		b.chunks = append(b.chunks, p.chunk)
		return
	}
	if len(b.chunks) == 0 || len(b.chunks[len(b.chunks)-1].Room()) < len(p.data) {
		b.chunks = append(b.chunks, buffer.Get(min(b.unread, smallPiece*4)))
	}
	last := b.chunks[len(b.chunks)-1]
	last.B = append(last.B, p.data...)
}

// pop removes the first chunk and returns it.
func (b *body) pop() *buffer.Buffer {
	chunk := b.chunks[0]
	b.chunks[0] = nil
	b.chunks = b.chunks[1:]
	b.unread -= len(chunk.B)
	return chunk
}

// advance replaces the caller's used chunk with the next, if there is one.
func (s *stream) advance(wait bool) {
	b := &s.body
	b.current.Free()
	b.current = nil
	s.conn.mu.Lock()
	defer s.conn.unlock()
	for wait && b.unread == 0 && b.end == nil {
		s.inflow.starved = true
		s.readable.Wait()
	}
	if b.unread > 0 {
		b.current = b.pop()
		b.rest = b.current.B
		s.consumeLocked(len(b.rest))
	}
	if b.unread == 0 {
		b.restEnd = b.end
	}
}

// Read implements [codec.Stream].
func (s *stream) Read(p []byte) (n int, err error) {
	b := &s.body
	for {
		copied := copy(p[n:], b.rest)
		b.rest = b.rest[copied:]
		n += copied
		if len(b.rest) > 0 {
			return n, nil
		}
		if b.restEnd != nil {
			return n, b.restEnd
		}
		s.advance(n == 0 && len(p) > 0)
		if len(b.rest) == 0 {
			return n, b.restEnd
		}
	}
}

// Next implements [codec.Stream].
func (s *stream) Next() ([]byte, error) {
	b := &s.body
	if len(b.rest) == 0 && b.restEnd == nil {
		s.advance(true)
	}
	next := b.rest
	if len(next) == 0 {
		return nil, b.restEnd
	}
	b.rest = nil
	return next, nil
}

// Skip implements [codec.Stream]. A reset costs less than reading on.
func (s *stream) Skip() codec.Rest {
	c := s.conn
	b := &s.body
	b.current.Free()
	b.current = nil
	b.rest = nil
	c.mu.Lock()
	defer c.unlock()
	if s.state.receiving() {
		c.inflow.buffered -= b.unread
		c.inflow.consumed += b.unread
		c.flushWindowLocked()
	}
	for len(b.chunks) > 0 {
		b.pop().Free()
	}
	if b.end == io.EOF {
		return codec.RestNone
	}
	return codec.RestAbandon
}
