// Package h2 is the HTTP/2 codec. A connection has two goroutines, a reader
// that never writes and a writer that never reads, and none for a request:
// callers encode frames into a shared buffer, which the writer sends in batches.
//
// It is part of sluice's implementation and may change in any release.
package h2

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
	"github.com/sluice/sluice/codec/socket"
)

// MaxStreams is the most streams that a connection carries, whatever its peer allows.
const MaxStreams = 1000

// Initial values of the peer's settings (RFC 9113, section 6.5.2).
const (
	initialWindow    = 65535
	initialFrameSize = 16 << 10
	initialTableSize = 4096
)

// lingerTime is how long the last frames get to leave, or to arrive, once a
// connection is ending.
const lingerTime = 250 * time.Millisecond

// Config holds the settings of a connection. The sizes and PingTimeout must be set.
type Config struct {
	MaxHeadBytes     int
	DecoderTableSize int
	EncoderTableSize int
	MaxReadFrameSize int
	ConnWindow       int // zero means enough for all streams
	StreamWindow     int // zero means one that grows
	PingInterval     time.Duration
	PingTimeout      time.Duration
	WriteByteTimeout time.Duration
	CountError       func(kind string)
	// MayLeaveRefuser is asked, under the lock, before a connection is given up for refusing streams.
	MayLeaveRefuser func() bool
}

// Conn is an HTTP/2 connection.
type Conn struct {
	wire   *socket.Wire
	config *Config
	info   *codec.Info
	owner  codec.Owner
	born   time.Time // the other times are offsets from it

	signsOfLife atomic.Uint64 // reads that returned data, and blocked writes that ended
	lastRead    atomic.Int64
	writerDone  chan struct{}

	// mu guards the fields below, and those of every stream.
	mu       sync.Mutex
	streams  map[uint32]*stream // those open in at least one direction
	held     int                // streams that their callers have not yet finished or aborted
	nextID   uint32
	stopped  codec.CloseReason
	goAway   *goAway
	err      error // set once the connection has ended
	writeErr error
	refusals int // since the last response
	health   health
	flood    floodMeter

	peerStreamLimit int
	peerFrameSize   int
	peerHeadLimit   uint32
	peerWindow      int64 // the send window that new streams start with
	sendWindow      int64
	updatesOwed     int64 // WINDOW_UPDATE frames that the data sent can account for
	inflow          connInflow

	framer        *http2.Framer  // writes into out
	encoder       *encoder       // of header blocks
	out           *buffer.Buffer // frames that the writer has not yet taken; nil if none
	batchesTaken  uint64         // out is batch number batchesTaken+1
	lastBatchSize int            // the best guess at the next one's
	queuedReplies int            // acknowledgements in out
	hasOutput     sync.Cond      // the writer waits on it
	canUpload     sync.Cond      // uploads wait on it for window, or for room in out
}

type goAway struct {
	lastID uint32
	code   http2.ErrCode
	debug  string
}

func (g *goAway) String() string {
	return fmt.Sprintf("LastStreamID=%d, ErrCode=%v, debug=%q", g.lastID, g.code, g.debug)
}

// NewConn sends the connection preface and starts the connection's
// goroutines. It does not wait for the server's settings.
func NewConn(wire *socket.Wire, state *tls.ConnectionState, config *Config, owner codec.Owner) (*Conn, error) {
	c := &Conn{
		wire: wire, config: config, owner: owner, born: time.Now(),
		info:       &codec.Info{Protocol: "HTTP/2.0", Multiplexed: true, TLS: state, NetConn: wire.Public()},
		writerDone: make(chan struct{}),
		streams:    map[uint32]*stream{}, nextID: 1,
		peerStreamLimit: MaxStreams, peerFrameSize: initialFrameSize, peerHeadLimit: math.MaxUint32,
		peerWindow: initialWindow, sendWindow: initialWindow,
		inflow:  newConnInflow(config),
		encoder: newEncoder(config.EncoderTableSize),
	}
	c.hasOutput.L, c.canUpload.L = &c.mu, &c.mu
	c.framer = http2.NewFramer((*outbox)(c), nil)

	(*outbox)(c).Write([]byte(http2.ClientPreface))
	c.framer.WriteSettings(
		http2.Setting{ID: http2.SettingEnablePush, Val: 0},
		http2.Setting{ID: http2.SettingInitialWindowSize, Val: uint32(c.inflow.streamWindow)},
		http2.Setting{ID: http2.SettingMaxFrameSize, Val: uint32(config.MaxReadFrameSize)},
		http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: uint32(config.MaxHeadBytes)},
		http2.Setting{ID: http2.SettingHeaderTableSize, Val: uint32(config.DecoderTableSize)},
	)
	if more := c.inflow.available - initialWindow; more > 0 {
		c.framer.WriteWindowUpdate(0, uint32(more))
	}
	preface := c.out
	c.out = nil
	wire.Socket.Watch() // a peer with no buffer may speak first
	if _, err := c.send(preface); err != nil {
		return nil, alertOr(wire, err)
	}
	c.startHealthChecks()
	go c.writeLoop()
	go newReader(c).run()
	return c, nil
}

// alertOr returns the TLS alert that explains a failed first write, if the
// server sent one: in TLS 1.3 it judges our certificate after our handshake has ended.
func alertOr(wire *socket.Wire, writeErr error) error {
	defer time.AfterFunc(lingerTime, wire.Abort).Stop()
	_, err := wire.Read(make([]byte, 1))
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		return err
	}
	return writeErr
}

// clock returns the connection's age.
func (c *Conn) clock() time.Duration { return time.Since(c.born) }

// Info implements [codec.Conn].
func (c *Conn) Info() *codec.Info { return c.info }

// Alive implements [codec.Conn]. The owner is told of a dead connection unasked.
func (c *Conn) Alive() bool { return true }

var errClosed = fmt.Errorf("http2: client connection closed: %w", net.ErrClosed)

// Close implements [codec.Conn]. It sends what is queued first, if that is quick.
func (c *Conn) Close() {
	c.mu.Lock()
	open := c.err == nil
	if open {
		c.framer.WriteGoAway(0, http2.ErrCodeNo, nil)
		c.batchesTaken++ // what is queued may yet be sent
		c.endLocked(errClosed)
	}
	c.mu.Unlock()
	if open {
		c.awaitWriter()
	}
}

// awaitWriter waits for the writer to send the last frames and close the wire.
func (c *Conn) awaitWriter() {
	defer time.AfterFunc(lingerTime, c.wire.Abort).Stop()
	<-c.writerDone
	c.wire.Abort() // a writer that failed has left it open for the reader
}

// A connError is a fault of the peer that ends the connection.
type connError struct {
	code http2.ErrCode
	why  error
}

func (e connError) Error() string {
	return fmt.Sprintf("http2: %v: %v", http2.ConnectionError(e.code), e.why)
}
func (e connError) Unwrap() []error { return []error{http2.ConnectionError(e.code), e.why} }

func protocolError(why string) error { return connError{http2.ErrCodeProtocol, errors.New(why)} }

// fail ends the connection and its streams with err. The writer must not call it.
func (c *Conn) fail(err error) {
	c.mu.Lock()
	if c.err != nil {
		c.mu.Unlock()
		return
	}
	// Queued requests are about to be reported as unsent.
	c.out.Free()
	c.out = nil
	why, kind := codec.Broken, "read_frame_other"
	fault, isFault := err.(connError)
	switch {
	case isFault:
		c.framer.WriteGoAway(0, fault.code, nil)
		kind = "read_frame_conn_error_" + fault.code.String()
	case err == codec.ErrConnectionLost:
		why, kind = codec.Unresponsive, "conn_close_lost_ping"
	case c.goAway != nil:
		err, kind = fmt.Errorf("%w; %v", codec.ErrGoAwayClosed, c.goAway), "read_frame_eof"
	case c.writeErr != nil && (err == io.EOF || errors.Is(err, net.ErrClosed)):
		err = c.writeErr
	case err == io.EOF:
		why, err, kind = codec.ByServer, io.ErrUnexpectedEOF, "read_frame_eof"
	}
	c.stopLocked(why)
	why = c.stopped
	c.endLocked(err)
	c.mu.Unlock()
	if !isFault {
		c.wire.Abort()
	}
	c.owner.Retire(why)
	c.countError(kind)
	c.awaitWriter()
}

// endLocked fails every stream and tells the writer to close the wire.
func (c *Conn) endLocked(err error) {
	c.err = err
	c.health.stop()
	for _, s := range c.streams {
		s.closeLocked(err)
	}
	c.hasOutput.Signal()
}

func (c *Conn) stopLocked(why codec.CloseReason) {
	if c.stopped == "" {
		c.stopped = why
	}
}

// unlockAndReport unlocks, and tells the owner if the connection has stopped.
// A failed request reports too, so that its retry cannot outrun the news.
func (c *Conn) unlockAndReport() {
	why := c.stopped
	c.mu.Unlock()
	if why != "" {
		c.owner.Retire(why)
	}
}

func (c *Conn) countError(kind string) {
	if c.config.CountError != nil {
		// An unknown code prints with spaces, and the hook is promised none.
		c.config.CountError(strings.ToLower(strings.ReplaceAll(kind, " ", "_")))
	}
}
