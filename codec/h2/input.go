package h2

import (
	"sync"

	"github.com/sluice/sluice/codec/socket"
)

// A workspace is what a reader needs only while frames are arriving.
type workspace struct {
	buffer   [2 * socket.TLSRecordSize]byte
	fields   []field
	literals literals
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

// An input buffers what a connection reads.
type input struct {
	conn   *Conn
	space  *workspace // nil while the reader waits for a frame
	unread []byte     // in space
	err    error      // follows unread
}

// awaitFrame waits for the next frame to start, without a workspace.
func (in *input) awaitFrame() {
	if len(in.unread) > 0 || in.err != nil {
		return
	}
	if in.space != nil {
		workspaces.Put(in.space)
		in.space = nil
		in.unread = nil
	}
	in.conn.wire.AwaitReadable()
	in.space = workspaces.Get().(*workspace)
}

// fill reads until at least n bytes are unread. They must fit in the workspace.
func (in *input) fill(n int) error {
	c := in.conn
	for len(in.unread) < n {
		if in.err != nil {
			return in.err
		}
		buffer := in.space.buffer[:]
		kept := copy(buffer, in.unread)
		var added int
		added, in.err = c.wire.Read(buffer[kept:])
		in.unread = buffer[:kept+added]
		if added > 0 {
			c.lastRead.Store(int64(c.clock()))
			c.reads.Add(1)
		}
	}
	return nil
}

// take returns the next n bytes, which must be unread. They are valid until the next read.
func (in *input) take(n int) []byte {
	taken := in.unread[:n]
	in.unread = in.unread[n:]
	return taken
}

// Read is for the framer.
func (in *input) Read(p []byte) (int, error) {
	err := in.fill(1)
	return copy(p, in.take(min(len(p), len(in.unread)))), err
}
