// Package h2 is the HTTP/2 codec (RFC 9113).
//
// A connection has a reader, a goroutine that never writes, and a writer, one
// that never reads and runs only while there is something to send. (A caller
// may stand in for the writer if its write cannot block.) A request
// has no goroutine of its own. It waits in a queue until the writer takes it
// into a batch, which is the frames of one write to the network. Until then it
// has no stream ID and has left no trace, so a cancel simply removes it.
//
// A stream is held from Open until its caller calls Finish or Abort. It is
// active, and counts against the server's limit, from Open until it is closed.
//
// It is part of sluice's implementation and may change in any release.
package h2

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/socket"
)

// maxStreams is the most active streams on a connection, whatever its server allows.
const maxStreams = 1000

// Initial values of the server's settings (RFC 9113, section 6.5.2).
const (
	initialWindow    = 65535
	initialFrameSize = 16 << 10
	initialTableSize = 4096
)

// Config holds the settings of a connection. The sizes must be set, except as noted.
type Config struct {
	MaxHeadBytes     int
	DecoderTableSize int
	EncoderTableSize int
	MaxReadFrameSize int
	ConnWindow       int           // beyond the initial one; zero means 1 GiB
	StreamWindow     int           // zero means one that grows
	PingInterval     time.Duration // zero means that silence never ends the connection
	PingTimeout      time.Duration
	WriteByteTimeout time.Duration
	ShortWrites      bool // so that Uptake moves on a connection that shows only finished writes
	CountError       func(kind string)
}

// Conn is an HTTP/2 connection.
type Conn struct {
	wire   *socket.Wire
	config *Config
	info   *codec.Info
	born   time.Time // the other times are offsets from it

	reads      atomic.Int64 // how many have returned data
	lastRead   atomic.Int64
	encoder    *encoder // only the writer uses it
	writerDone chan struct{}

	// mu guards the fields below, and those of every stream. Release it with
	// unlock, which acts on what has changed.
	mu       sync.Mutex
	state    connState
	retired  codec.CloseReason // why it left connOpen
	err      error             // why it is connBroken or connClosed
	goAway   *goAway
	refusals int // since the last response

	streams  map[uint32]*stream // the active ones that have an ID
	nextID   uint32
	active   int
	held     int
	mostHeld int // since streams was made

	peer    peerSettings
	inflow  connInflow
	outflow connOutflow
	health  health
	reports reports

	control bytes.Buffer  // frames that go ahead of everything else in the next batch
	framer  *http2.Framer // writes into control
	replies int           // to PING and SETTINGS frames, since the last batch
}

// NewConn sends the connection preface and starts the reader. It does not
// wait for the server's settings.
func NewConn(wire *socket.Wire, state *tls.ConnectionState, config *Config, owner codec.Owner) (*Conn, error) {
	c := &Conn{
		wire:       wire,
		config:     config,
		info:       &codec.Info{Protocol: "HTTP/2.0", Multiplexed: true, TLS: state, NetConn: wire.Public()},
		born:       time.Now(),
		encoder:    newEncoder(config.EncoderTableSize),
		writerDone: make(chan struct{}),
		nextID:     1,
		peer:       peerSettings{streamLimit: maxStreams, frameSize: initialFrameSize, window: initialWindow},
		inflow:     newConnInflow(config),
		outflow:    connOutflow{window: initialWindow, unsentFrom: math.MaxUint32},
		reports:    reports{owner: owner, told: capacity{limit: -1}},
	}
	c.framer = http2.NewFramer(&c.control, nil)
	// Small writes take several times their size, in TLS and in the kernel.
	c.outflow.socketRoom = int64(min(wire.Socket.SendCapacity()/8, socket.TLSRecordSize))

	c.control.WriteString(http2.ClientPreface)
	c.framer.WriteSettings(
		http2.Setting{ID: http2.SettingEnablePush, Val: 0},
		http2.Setting{ID: http2.SettingInitialWindowSize, Val: uint32(c.inflow.streamWindow)},
		http2.Setting{ID: http2.SettingMaxFrameSize, Val: uint32(config.MaxReadFrameSize)},
		http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: uint32(config.MaxHeadBytes)},
		http2.Setting{ID: http2.SettingHeaderTableSize, Val: uint32(config.DecoderTableSize)},
	)
	c.framer.WriteWindowUpdate(0, uint32(c.inflow.available-initialWindow))
	// On a connection with no buffer, such as net.Pipe, the write would never
	// end if the server wrote first and nobody was reading.
	wire.Socket.Watch()
	if _, err := c.send(c.control.Bytes()); err != nil {
		return nil, alertOr(wire, err)
	}
	c.control.Reset()
	c.startHealthChecks()
	go newReader(c).run()
	return c, nil
}

// alertOr returns the TLS alert that explains a failed first write, if the
// server sent one: in TLS 1.3 it judges our certificate after our handshake has ended.
func alertOr(wire *socket.Wire, writeErr error) error {
	defer time.AfterFunc(socket.LingerTime, wire.Abort).Stop()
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

// unlock releases the lock. It starts the writer if there is now something to
// send, and tells the owner if the connection can now take more or less.
func (c *Conn) unlock() {
	c.startWriterLocked()
	c.unlockAndReport()
}

// Close implements [codec.Conn]. Requests that are still queued are not sent.
func (c *Conn) Close() {
	c.mu.Lock()
	if c.state == connClosed {
		c.mu.Unlock()
		return
	}
	c.framer.WriteGoAway(0, http2.ErrCodeNo, nil)
	c.reports.retired.Store(true) // the owner is the one who closes it
	c.enterLocked(connClosed, codec.ByClient, errClosed)
	c.unlock()
	c.awaitWriter()
}

// awaitWriter waits for the writer to send the last frames and close the wire.
func (c *Conn) awaitWriter() {
	defer time.AfterFunc(socket.LingerTime, c.wire.Abort).Stop()
	<-c.writerDone
	c.mu.Lock()
	failed := c.outflow.written < c.outflow.taken
	c.mu.Unlock()
	if failed {
		c.wire.Abort() // the writer has left it open for the reader
	}
}

// fail ends the connection and its streams with err. The writer must not call it.
func (c *Conn) fail(err error) {
	c.mu.Lock()
	if c.state == connClosed {
		c.mu.Unlock()
		return
	}
	c.control.Reset()
	why := codec.Broken
	kind := "read_frame_other"
	fault, isFault := err.(connError)
	switch {
	case isFault:
		c.framer.WriteGoAway(0, fault.code, nil)
		kind = "read_frame_conn_error_" + fault.code.String()
	case err == codec.ErrConnectionLost:
		why = codec.Unresponsive
		kind = "conn_close_lost_ping"
	case c.goAway != nil:
		err = c.goAway.closedError()
		kind = "read_frame_eof"
	case c.state == connBroken && errors.Is(err, net.ErrClosed):
		err = c.err
	case err == io.EOF:
		why = codec.ByServer
		err = io.ErrUnexpectedEOF
		kind = "read_frame_eof"
	}
	c.enterLocked(connClosed, why, err)
	c.mu.Unlock()
	if !isFault {
		c.wire.Abort() // there is nobody to say goodbye to
	}
	c.mu.Lock()
	c.unlock()
	c.countError(kind)
	c.awaitWriter()
}

func (c *Conn) countError(kind string) {
	if c.config.CountError != nil {
		// An unknown code prints with spaces, and the hook is promised none.
		c.config.CountError(strings.ToLower(strings.ReplaceAll(kind, " ", "_")))
	}
}
