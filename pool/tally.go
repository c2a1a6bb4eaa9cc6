package pool

import (
	"math"
	"math/bits"
	"time"
)

// Suspicion is counted in bits: at n, what an IP has done is 2ⁿ times as
// likely from a sick IP as from one that is like its peers.
const (
	// guilty takes four faults among faultless peers, and more the more faults they have.
	guilty = 20
	// suspicionOnTrial leaves no room for a fault among faultless peers.
	suspicionOnTrial = 15
	// minFaultRate is assumed of the best of peers, so that no one fault weighs too much.
	minFaultRate = 1.0 / 128

	longWindow  = 64 // the bits of tally.faults
	shortWindow = 4  // shows at once when a whole fleet turns bad
)

// A tally follows one kind of fault in one IP's exchanges. Its suspicion is a
// cumulative sum (Page's CUSUM test), for which a sick IP is one that spoils
// half of the exchanges that its peers would not.
type tally struct {
	faults    uint64 // a bit for each recent exchange, the latest lowest
	exchanges int    // how many of those bits are in use
	suspicion float64
	// When suspicion last rose, and the time before that.
	blamedAt, blamedBefore time.Time
}

// record adds an exchange. One without fault is half as likely from a sick IP.
func (t *tally) record(fault bool) {
	t.exchanges = min(t.exchanges+1, longWindow)
	t.faults <<= 1
	if fault {
		t.faults |= 1
	} else {
		t.suspicion = max(t.suspicion-1, 0)
	}
}

// blame raises suspicion for a fault that peers have at the given rate.
func (t *tally) blame(peerRate float64) { t.suspicion += math.Log2((1 + peerRate) / (2 * peerRate)) }

// rate returns the share of faults in the last window exchanges.
func (t *tally) rate(window int) float64 {
	faults := bits.OnesCount64(t.faults << (longWindow - window))
	return float64(faults) / float64(max(min(t.exchanges, window), 1))
}

// faultRate returns how often an IP that is like its peers has a fault. It errs
// on the high side, the more so the less is known of them.
func faultRate(peers []*conduct, kind faultKind) float64 {
	sum := 0.0
	exchanges := 0
	for _, peer := range peers {
		t := &peer.tallies[kind]
		sum += max(t.rate(shortWindow), t.rate(longWindow))
		exchanges += t.exchanges
	}
	doubt := 1 / float64(exchanges+2)
	return min(max(sum/float64(len(peers))+doubt, minFaultRate), 1)
}
