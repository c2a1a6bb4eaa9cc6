package h2

import (
	"time"

	"github.com/sluice/sluice/codec"
)

// There are two checks on a silent server, and any bytes answer either.
//
// A probe is sent when there is reason for doubt. If its answer is late, new
// requests go elsewhere. It never fails a request, since the server may only
// be busy, or the probe stuck behind an upload on a slow link.
//
// A health check is sent only if the caller has set Config.PingInterval. If
// its answer is late, the connection ends.
const (
	// longSilence is how quiet a connection must have been for a new request to probe it.
	longSilence = 10 * time.Second
	// minSilence keeps cancels on a lively connection from causing probes.
	minSilence = 20 * time.Millisecond
	// minProbeWait is the least time that a probe's answer gets.
	minProbeWait = 500 * time.Millisecond
	// maxPings is how many pings gRPC servers take between responses. The next ends the connection.
	maxPings = 2
)

// health is what a connection knows of its server's liveness.
type health struct {
	rtt time.Duration // zero until the server acknowledges our settings

	pings   int // that the server may have seen since it last sent part of a response
	unacked int // pings

	probe, check question
	nextCheck    *time.Timer
}

// A question is a frame that the server must answer.
type question struct {
	reads int64 // Conn.reads when it was asked
	due   time.Duration
	late  *time.Timer // nil until it is first asked
}

func (q *question) unanswered(c *Conn) bool { return q.late != nil && q.reads == c.reads.Load() }

// overdue ignores a timer that was set for an earlier question and ran late.
func (q *question) overdue(c *Conn) bool { return q.unanswered(c) && c.clock() >= q.due }

// ask has onLate called after the wait. It must be the same function every time.
func (q *question) ask(c *Conn, wait time.Duration, onLate func()) {
	q.reads = c.reads.Load()
	q.due = c.clock() + wait
	if q.late == nil {
		q.late = time.AfterFunc(wait, onLate)
	} else {
		q.late.Reset(wait)
	}
}

func (h *health) stop() {
	for _, t := range []*time.Timer{h.probe.late, h.check.late, h.nextCheck} {
		if t != nil {
			t.Stop()
		}
	}
}

// gotSettingsAck measures the round trip from the first acknowledgement, which is of the preface.
func (h *health) gotSettingsAck(age time.Duration) {
	if h.rtt == 0 {
		h.rtt = max(age, 1)
	}
}

func (h *health) gotPingAck() { h.unacked = max(h.unacked-1, 0) }

// gotResponse notes a response's HEADERS or DATA. A ping that crossed it on the way still counts.
func (h *health) gotResponse() { h.pings = h.unacked }

func (c *Conn) silence(now time.Duration) time.Duration {
	return now - time.Duration(c.lastRead.Load())
}

// probeIfSilentLocked is for a stream, opened at the given time, that its caller gave up.
func (c *Conn) probeIfSilentLocked(opened time.Duration) {
	now := c.clock()
	if c.silence(now) >= max((now-opened)/2, minSilence) {
		c.probeLocked()
	}
}

func (c *Conn) probeLocked() {
	h := &c.health
	if c.state != connOpen || h.probe.unanswered(c) {
		return
	}
	if h.pings < maxPings && c.config.PingInterval <= 0 {
		h.pings++
		h.unacked++
		c.framer.WritePing(false, [8]byte{})
	} else {
		c.framer.WriteSettings() // which gets an answer as surely, and which nobody counts
	}
	h.probe.ask(c, max(minProbeWait, 4*h.rtt), c.onProbeLate)
}

func (c *Conn) onProbeLate() {
	c.mu.Lock()
	defer c.unlock()
	if c.health.probe.overdue(c) {
		c.drainLocked(codec.Unresponsive)
	}
}

func (c *Conn) startHealthChecks() {
	if c.config.PingInterval > 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.health.nextCheck = time.AfterFunc(c.config.PingInterval, c.checkIfSilent)
	}
}

func (c *Conn) checkIfSilent() {
	c.mu.Lock()
	defer c.unlock()
	if c.state == connClosed {
		return
	}
	h := &c.health
	wait := c.config.PingInterval - c.silence(c.clock())
	if wait <= 0 {
		wait = c.config.PingInterval
		if !h.check.unanswered(c) {
			c.framer.WritePing(false, [8]byte{})
			h.check.ask(c, c.config.PingTimeout, c.onCheckLate)
		}
	}
	h.nextCheck.Reset(wait)
}

func (c *Conn) onCheckLate() {
	c.mu.Lock()
	lost := c.health.check.overdue(c)
	c.mu.Unlock()
	if lost {
		c.fail(codec.ErrConnectionLost)
	}
}
