package pool

import (
	"math"
	"net/http"
	"time"

	"github.com/sluice/sluice/route"
)

const (
	// maxConducts bounds the IPs, of all hosts, whose conduct outlives their lane.
	maxConducts = 4096
	// maxPeers bounds the IPs that one is compared with.
	maxPeers = 8
	// An answer is late if it takes lateFactor times as long as usual, and noticeably longer still.
	lateFactor = 3
	// latencyWindow is roughly how many answers make up an IP's usual latency.
	latencyWindow = 16
)

// A faultKind is a way for an exchange to go badly.
type faultKind uint8

const (
	failure  faultKind = iota // a 5xx, an exchange broken off, or a wait that the caller gave up
	lateness                  // a good answer that came late
	faultKinds
)

// A conduct is how one IP of a balanced host has dealt with requests. It outlives
// the host, which may be forgotten after each of them. The host's lock guards it.
type conduct struct {
	requests, failures uint64
	blames             uint64 // faults that have been held against it
	tallies            [faultKinds]tally
	// logLatency is the moving mean of the logarithm of the wait for a good
	// answer. Unlike a plain mean, it is hardly moved by a long poll.
	logLatency float64
	timed      int // how many answers are in it, up to latencyWindow
	ejection
}

type conductKey struct {
	address route.Address
	hop     route.Hop
}

// conductOf returns the conduct of one of h's routes.
func (h *host) conductOf(r route.Route) *conduct {
	key := conductKey{h.target.Address, r.Hop}
	c, known := h.pool.conducts.Get(key)
	if !known {
		c = new(conduct)
		h.pool.conducts.Put(key, c)
	}
	return c
}

func (c *conduct) noteLatency(d time.Duration) {
	c.timed = min(c.timed+1, latencyWindow)
	c.logLatency += (math.Log(float64(max(d, 1))) - c.logLatency) / float64(c.timed)
}

// usualLatency returns the geometric mean for some IPs, or zero if none has given a good answer.
func usualLatency(ips ...*conduct) time.Duration {
	var sum, count float64
	for _, c := range ips {
		if c.timed > 0 {
			sum += c.logLatency
			count++
		}
	}
	if count == 0 {
		return 0
	}
	return time.Duration(math.Round(math.Exp(sum / count)))
}

// peersOf returns some of the other IPs that are in service. The heap has those near its top.
func (b *balancer) peersOf(l *lane) []*conduct {
	peers := b.peers[:0]
	seen := 0
	for other := range b.host.lanes.All {
		if other != l && other.setback == route.None && other.conduct.standing == inService {
			peers = append(peers, other.conduct)
		}
		seen++
		if seen == maxPeers {
			break
		}
	}
	return peers
}

// judge compares an exchange that has ended with those of its IP's peers.
func (b *balancer) judge(g *Grant, result *Result, now instant) {
	l := g.Conn.lane
	if !l.listed() {
		return
	}
	peers := b.peersOf(l)
	usual := usualLatency(peers...)
	head := result.Head
	// One lost connection, or one pause at either end, hits all the requests in flight, so
	// only two of them are blamed for failing and one for lateness.
	beganSince := func(t time.Time) bool { return g.at >= b.host.clock(t) }
	count := func(kind faultKind, fault, blamable bool) {
		l.conduct.tallies[kind].record(fault)
		if fault && blamable && len(peers) > 0 {
			b.blame(l, kind, peers, now)
		}
	}

	conclusive := true
	switch {
	case head.Status >= http.StatusInternalServerError:
		l.conduct.failures++
		count(failure, true, true)
	case result.Ending == BrokenOff && g.Conn.alternative:
		conclusive = false // the IP's ordinary connections may be sound
	case result.Ending.isFailure(now-g.at, usual):
		l.conduct.failures++
		count(failure, true, beganSince(l.conduct.tallies[failure].blamedBefore))
	case head.Status >= http.StatusBadRequest:
		count(failure, false, true) // a refusal is quick, so its time would flatter the IP
	case head.Status != 0:
		l.conduct.noteLatency(head.After)
		count(failure, false, true)
		// What would be blamed on a peer is counted too, or mixed latencies could make just one side look late.
		late := isLate(head.After, usual)
		count(lateness, late || isLate(head.After, usualLatency(l.conduct)), late && beganSince(l.conduct.tallies[lateness].blamedAt))
	default:
		conclusive = false
	}
	b.review(l, g, conclusive, peers, now)
}

func isLate(waited, usual time.Duration) bool {
	return usual > 0 && waited > lateFactor*usual+noticeable
}

// isFailure reports whether an exchange that ended so, after the given wait, counts against its IP.
func (e Ending) isFailure(waited, usual time.Duration) bool {
	return e == BrokenOff || e == TimedOut && waited > usual || e == GivenUp && waited > usual+noticeable
}

// blame holds a fault against l, and ejects it if that is one too many.
func (b *balancer) blame(l *lane, kind faultKind, peers []*conduct, now instant) {
	t := &l.conduct.tallies[kind]
	t.blame(faultRate(peers, kind))
	t.blamedBefore = t.blamedAt
	t.blamedAt = b.host.epoch.Add(now)
	if t.suspicion >= guilty {
		b.eject(l, kind, now)
	}
	// If every nth request is slow or bad by nature, strict turns could give them all to one IP.
	// So it loses one turn and then two, which no pattern can follow.
	l.conduct.blames++
	shift := 1 + l.conduct.blames%2
	l.lastTurn = max(l.lastTurn, b.turns+shift)
	b.host.pool.firstTurns.Add(shift)
}

// IPCounts describes one IP of a host under Balance.
type IPCounts struct {
	Requests uint64        `json:"requests"`   // attempts sent to it
	Failures uint64        `json:"failures"`   // those that got a 5xx, were broken off, or were given up after an unusual wait
	Streams  int           `json:"streams"`    // requests in flight
	Conns    int           `json:"conns"`      // connections that take new requests
	Latency  time.Duration `json:"latency_ns"` // the recent geometric mean of the wait for a 2xx or 3xx head
	Ejected  bool          `json:"ejected"`    // it gets only trial requests
}

// addIPs adds the figures for each of h's IPs.
func (c *Counts) addIPs(h *host) {
	if h.balancer == nil || h.forgottenAs != 0 { // its conducts may be under another host's lock by now
		return
	}
	for hop, l := range h.balancer.lanes {
		if !hop.IP.IsValid() {
			continue
		}
		if c.IPs == nil {
			c.IPs = map[string]IPCounts{}
		}
		ip := c.IPs[hop.IP.String()] // several addresses can have one name
		ip.Requests += l.conduct.requests
		ip.Failures += l.conduct.failures
		ip.Streams += l.streams
		ip.Conns += l.open
		ip.Latency = max(ip.Latency, usualLatency(l.conduct))
		ip.Ejected = ip.Ejected || l.conduct.standing != inService
		c.IPs[hop.IP.String()] = ip
	}
}
