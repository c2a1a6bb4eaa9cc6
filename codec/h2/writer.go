package h2

import (
	"net"
	"os"
	"runtime"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
	"github.com/sluice/sluice/codec/socket"
)

const (
	// A batch that fills a TLS record gains nothing by waiting for more.
	tlsRecordSize = socket.TLSRecordSize
	// maxQueuedData is the size of batch at which uploads wait for the writer.
	maxQueuedData = 240 << 10
	// maxQueued is the size at which new requests go elsewhere.
	maxQueued = 8 << 20
	// blockedWrite is a duration that only a full send buffer explains.
	blockedWrite = 50 * time.Millisecond
)

// outbox is a connection as its framer's destination. The lock is held, and
// writes cannot fail.
type outbox Conn

func (c *outbox) Write(p []byte) (int, error) {
	if c.err != nil {
		return len(p), nil
	}
	if c.out == nil {
		c.out = buffer.Get(max(len(p), c.lastBatchSize))
		c.hasOutput.Signal()
	} else if len(p) > len(c.out.Room()) {
		small := c.out
		c.out = buffer.Get(2*len(small.B) + len(p))
		c.out.B = append(c.out.B, small.B...)
		small.Free()
	}
	c.out.B = append(c.out.B, p...)
	return len(p), nil
}

func (c *Conn) queuedLocked() int {
	if c.out == nil {
		return 0
	}
	return len(c.out.B)
}

// writeLoop is the only writer to the wire, so that a blocked write never
// holds up a caller or the reader.
func (c *Conn) writeLoop() {
	defer close(c.writerDone)
	for {
		batch := c.takeBatch()
		if batch == nil {
			c.wire.Close()
			return
		}
		started := c.clock()
		if n, err := c.send(batch); err != nil {
			c.writeFailed(n, err)
			return
		} else if n > tlsRecordSize && c.clock()-started > blockedWrite {
			// The peer made room, though a ping may be stuck behind this upload.
			c.signsOfLife.Add(1)
		}
	}
}

// takeBatch waits for frames. It returns nil once the connection has ended.
func (c *Conn) takeBatch() *buffer.Buffer {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.out == nil && c.err == nil {
		c.hasOutput.Wait()
	}
	if c.held > 1 && c.queuedLocked() < tlsRecordSize {
		// Other callers are probably runnable: let them add their requests.
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
	}
	batch := c.out
	c.lastBatchSize = min(c.queuedLocked(), maxQueuedData)
	c.out, c.queuedReplies = nil, 0
	if c.err == nil {
		c.batchesTaken++
	}
	c.canUpload.Broadcast()
	return batch
}

var errWriteTimeout = &net.OpError{Op: "write", Net: "tcp", Err: os.ErrDeadlineExceeded}

// send writes and frees a batch.
func (c *Conn) send(batch *buffer.Buffer) (sent int, err error) {
	defer batch.Free()
	timeout := c.config.WriteByteTimeout
	if timeout <= 0 {
		return c.wire.Write(batch.B)
	}
	// TLS cannot resume after a deadline, so progress is measured by the record.
	stalled := time.AfterFunc(timeout, func() {
		c.mu.Lock()
		c.writeErr = errWriteTimeout
		c.mu.Unlock()
		c.wire.Abort()
	})
	for sent < len(batch.B) && err == nil {
		stalled.Reset(timeout)
		var n int
		n, err = c.wire.Write(batch.B[sent:min(sent+tlsRecordSize, len(batch.B))])
		sent += n
	}
	if !stalled.Stop() {
		err = errWriteTimeout
	}
	return sent, err
}

// writeFailed leaves the reader a moment, since the server may have sent
// responses or a GOAWAY before it closed.
func (c *Conn) writeFailed(sent int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	if sent == 0 {
		c.batchesTaken--
	}
	c.writeErr = err
	c.stopLocked(codec.Broken)
	c.health.linger = time.AfterFunc(lingerTime, func() { c.fail(err) })
	c.canUpload.Broadcast()
}
