package h2

import (
	"errors"
	"time"

	"github.com/sluice/sluice/codec"
)

const (
	// longSilence is how quiet a connection must have been for a new request to ping it.
	longSilence = 10 * time.Second
	// minSilence keeps cancels on a lively connection from causing pings.
	minSilence = 20 * time.Millisecond
	// minSuspectAfter is the least wait for an answer before new requests go elsewhere.
	minSuspectAfter = 500 * time.Millisecond
	// freePings is how many pings in a row, with no response between, a gRPC server tolerates.
	freePings = 3
	// settingsTimeout bounds the wait of requests for a new connection's stream limit.
	settingsTimeout = 15 * time.Second
)

var errNoSettings = errors.New("http2: server sent no SETTINGS")

// health is what a connection knows of its peer's liveness.
type health struct {
	rtt time.Duration // zero until the server acknowledges our settings

	pinged      bool
	signsAtPing uint64 // the ping is unanswered while Conn.signsOfLife equals this
	pingedAt    time.Duration
	pings       int // since the last response

	settings, answer, periodic, linger *time.Timer
}

func (h *health) stop() {
	for _, t := range []*time.Timer{h.settings, h.answer, h.periodic, h.linger} {
		if t != nil {
			t.Stop()
		}
	}
}

func (c *Conn) startHealthChecks() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.health.settings = time.AfterFunc(settingsTimeout, func() { c.fail(errNoSettings) })
	if c.config.PingInterval > 0 {
		c.health.periodic = time.AfterFunc(c.config.PingInterval, c.pingIfSilent)
	}
}

func (c *Conn) silence(now time.Duration) time.Duration {
	return now - time.Duration(c.lastRead.Load())
}

// pingIfSilent runs the periodic check that the caller has configured.
func (c *Conn) pingIfSilent() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	now := c.clock()
	wait := c.config.PingInterval - c.silence(now)
	if wait <= 0 {
		c.pingLocked(now, true)
		wait = c.config.PingInterval
	}
	c.health.periodic.Reset(wait)
}

// doubtLocked pings a connection whose silence has become suspicious.
func (c *Conn) doubtLocked(now time.Duration) { c.pingLocked(now, c.health.pings < freePings) }

// doubtIfSilentLocked is for a stream, opened at the given time, that its caller gave up.
func (c *Conn) doubtIfSilentLocked(opened time.Duration) {
	if now := c.clock(); c.silence(now) >= max((now-opened)/2, minSilence) {
		c.doubtLocked(now)
	}
}

func (c *Conn) pingUnansweredLocked() bool {
	return c.health.pinged && c.signsOfLife.Load() == c.health.signsAtPing
}

// pingLocked sends a ping, unless one is out. Any bytes count as its answer.
// Where a PING frame is not welcome, empty SETTINGS get an answer as surely.
func (c *Conn) pingLocked(now time.Duration, welcome bool) {
	if c.err != nil || c.pingUnansweredLocked() {
		return
	}
	h := &c.health
	h.pinged, h.signsAtPing, h.pingedAt = true, c.signsOfLife.Load(), now
	if welcome {
		h.pings++
		c.framer.WritePing(false, [8]byte{})
	} else {
		c.framer.WriteSettings()
	}
	if h.answer == nil {
		h.answer = time.AfterFunc(c.suspectAfterLocked(), c.checkPing)
	} else {
		h.answer.Reset(c.suspectAfterLocked())
	}
}

func (c *Conn) suspectAfterLocked() time.Duration {
	return min(max(minSuspectAfter, 4*c.health.rtt), c.config.PingTimeout)
}

// checkPing first steers new requests away from a silent connection, and later ends it.
func (c *Conn) checkPing() {
	c.mu.Lock()
	waited := c.clock() - c.health.pingedAt
	switch {
	case c.err != nil || !c.pingUnansweredLocked():
	case waited >= c.config.PingTimeout:
		c.mu.Unlock()
		c.fail(codec.ErrConnectionLost)
		return
	case waited >= c.suspectAfterLocked():
		c.stopLocked(codec.Unresponsive)
		c.health.answer.Reset(c.config.PingTimeout - waited)
	}
	c.unlockAndReport()
}
