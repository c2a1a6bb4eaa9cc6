package soak

import (
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A fault is something that the relay does to a connection.
type fault string

const (
	split     fault = "split"     // delivers a read in small pieces
	stall     fault = "stall"     // holds a read back briefly
	lag       fault = "lag"       // holds a read back for up to a second
	crawl     fault = "crawl"     // delivers a read at 100 KB a second
	reset     fault = "reset"     // delivers part of a read and resets both sides
	truncate  fault = "truncate"  // delivers part of a read and closes in good order
	blackHole fault = "blackhole" // goes silent for longer than a ping may take, and then resets
)

// odds give the number of reads in which a fault comes once.
type odds struct {
	fault
	oneIn int
}

var (
	breakingLink = []odds{{split, 40}, {stall, 200}, {reset, 500}, {truncate, 500}, {blackHole, 30_000}}
	// slowLink loses nothing.
	slowLink = []odds{{split, 40}, {stall, 20}, {lag, 100}, {crawl, 50}}
)

// A relay forwards loopback connections to an origin, with faults.
type relay struct {
	listener net.Listener
	origin   *origin
	link     []odds
	tally    *tally
	calm     atomic.Bool // no more faults
	running  sync.WaitGroup
}

func startRelay(o *origin, link []odds, seed uint64, tally *tally) *relay {
	r := &relay{listener: listenOnLoopback(), origin: o, link: link, tally: tally}
	r.running.Go(func() {
		for n := uint64(0); ; n += 2 {
			client, err := r.listener.Accept()
			if err != nil {
				return
			}
			tally.add("connections")
			r.running.Go(func() { r.serve(client.(*net.TCPConn), rand.NewPCG(seed, n), rand.NewPCG(seed, n+1)) })
		}
	})
	return r
}

// stop waits for the relay's connections, which their ends must close.
func (r *relay) stop() {
	r.listener.Close()
	r.running.Wait()
}

func (r *relay) serve(client *net.TCPConn, up, down rand.Source) {
	defer client.Close()
	conn, err := net.Dial("tcp", r.origin.addr())
	if err != nil {
		return // the origin is restarting
	}
	server := conn.(*net.TCPConn)
	defer server.Close()
	var directions sync.WaitGroup
	directions.Go(func() { r.forward(server, client, rand.New(up)) })
	r.forward(client, server, rand.New(down))
	directions.Wait()
}

func (r *relay) pick(rng *rand.Rand) fault {
	for _, odds := range r.link {
		if rng.IntN(odds.oneIn) == 0 && !r.calm.Load() {
			r.tally.add(string(odds.fault))
			return odds.fault
		}
	}
	return ""
}

// forward copies one direction, and ends both when it is done.
func (r *relay) forward(to, from *net.TCPConn, rng *rand.Rand) {
	defer from.Close()
	defer to.Close()
	buf := make([]byte, 16<<10)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		data := buf[:n]
		switch r.pick(rng) {
		case split:
			for pieces := 0; pieces < 8 && len(data) > 1; pieces++ {
				size := 1 + rng.IntN(min(len(data)-1, 64))
				to.Write(data[:size])
				data = data[size:]
				time.Sleep(time.Microsecond) // lets the piece be read alone
			}
		case stall:
			time.Sleep(time.Duration(rng.IntN(5000)) * time.Microsecond)
		case lag:
			time.Sleep(time.Duration(rng.Int64N(int64(min(*longestPause/2, time.Second)))))
		case crawl:
			for ; len(data) > 1000; data = data[1000:] {
				to.Write(data[:1000])
				time.Sleep(10 * time.Millisecond)
			}
		case truncate:
			to.Write(data[:rng.IntN(n)])
			to.CloseWrite()
			return
		case blackHole:
			time.Sleep(700 * time.Millisecond)
			fallthrough
		case reset:
			to.Write(data[:rng.IntN(n)])
			to.SetLinger(0)
			from.SetLinger(0)
			return
		}
		if _, err := to.Write(data); err != nil {
			return
		}
	}
}
