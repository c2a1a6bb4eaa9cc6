package http3

// This file notices a path that has gone silent, which QUIC itself takes the
// whole idle timeout to do. Silence moves requests to TCP, and fails none.

import (
	"context"
	"errors"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sluice/sluice/codec"
)

const (
	// minBeat is the shortest time in which a ping is expected to be answered.
	minBeat = 200 * time.Millisecond
	// silentBeats is how many beats in a row must pass with no answer. They are
	// counted, not timed, so that a pause of this process is one beat at most.
	silentBeats = 4
)

// beat returns the time in which a ping is expected to be answered.
func (c *conn) beat() time.Duration {
	stats := c.quic.ConnectionStats()
	return max(minBeat, stats.SmoothedRTT+4*stats.MeanDeviation)
}

// watch pings while packets go unanswered, and now and then while requests
// wait, which also keeps a slow server's idle timeout from passing.
func (c *conn) watch() {
	var quiet, unanswered int // beats
	for c.awaitUse() {
		heardAt := c.socket.heardAt.Load()
		if !c.sleep(c.beat()) {
			return
		}
		c.guardResponses()
		if c.socket.heardAt.Load() != heardAt {
			quiet = 0
			unanswered = 0
			continue
		}
		quiet++
		if c.socket.owed.Load() {
			unanswered++
		}
		if unanswered == silentBeats {
			c.fallSilent()
		}
		switch {
		case unanswered > 1 && (unanswered < silentBeats || quiet%silentBeats == 0):
			c.send(longPing)
		case unanswered == 1 || quiet%silentBeats == 0:
			c.ping()
		}
	}
}

// awaitUse waits until there is something to watch, and reports whether the connection is still open.
func (c *conn) awaitUse() bool {
	for !c.socket.owed.Load() && c.held() == 0 {
		select {
		case <-c.socket.sent:
		case <-c.quic.Context().Done():
			return false
		}
	}
	return true
}

// fallSilent gives up the requests that can be sent again. The others may have
// arrived, so their only hope is that the path comes back.
func (c *conn) fallSilent() {
	c.retire(codec.Unresponsive, errSilent)
	c.failUnanswered(errSilent, func(s *stream) (codec.Progress, bool) {
		return s.progress, s.replayable || s.progress == codec.Unsent
	})
}

// A ping is a frame that HTTP/3 ignores and QUIC must acknowledge. A server that
// has forgotten the connection says so only to a packet that is longer than its
// answer (RFC 9000, section 10.3). Most pings are short, since some servers never
// read the control stream, and its window has to last.
var (
	shortPing = appendFrameHeader(nil, frameReserved, 0)
	longPing  = append(appendFrameHeader(nil, frameReserved, 48), make([]byte, 48)...)
)

func (c *conn) ping() { c.send(shortPing) }

func (c *conn) send(ping []byte) {
	c.pinging.Lock()
	err := c.controlOut.TryWriteAll(ping)
	c.pinging.Unlock()
	if errors.Is(err, quic.ErrWouldBlock) {
		// Flow control holds everything back, and QUIC's own keep-alive takes over.
		c.socket.owed.Store(false)
	}
}

// confirm makes sure that a path that has been quiet still works. A request that
// cannot be sent twice is lost if it goes down a dead one, for nothing proves
// that it did not arrive. On a busy connection this costs nothing, and otherwise a round trip.
func (c *conn) confirm(ctx context.Context) error {
	if quiet := c.socket.quiet(); quiet < minBeat/2 || quiet < c.beat()/2 {
		return nil
	}
	err := c.echo(ctx)
	if err != nil && ctx.Err() == nil {
		c.retire(codec.Unresponsive, err)
	}
	return err
}

// echo pings, and waits for the server's next packet.
func (c *conn) echo(ctx context.Context) error {
	heard := c.socket.nextPacket()
	c.ping()
	// A server delays its acknowledgement of one packet, but not of two.
	second := time.AfterFunc(time.Millisecond, c.ping)
	defer second.Stop()
	for range silentBeats {
		select {
		case <-heard:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-c.quic.Context().Done():
			return context.Cause(c.quic.Context())
		case <-time.After(c.beat()):
			c.ping()
		}
	}
	return errSilent
}
