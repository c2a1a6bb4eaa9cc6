package pool

import (
	"github.com/sluice/sluice/internal/list"
	"github.com/sluice/sluice/route"
)

// A lane is a host's connections over one route.
type lane struct {
	host  *host
	route route.Route // zero if its dials may take any
	// setback is what route.Health said of the route when last asked. Requests
	// read this copy, since all hosts share the record.
	setback route.Setback
	conduct *conduct // nil without Balance

	// The connections that have room for a stream. Multiplexed ones are filled
	// oldest first and the others taken most recently used first, so that those
	// that are not needed fall idle.
	multiplexed list.Heap[Conn]
	exclusive   list.List[Conn]

	newest      *Conn // the last multiplexed connection to open, while it is open
	alternative *Conn // while it is open
	open        int
	streams     int
	dials       int
	promised    int
	reserved    int // at most promised
	lastTurn    uint64

	// Since a dial last succeeded, at connectedAt:
	failedDials, overdueDials int
	connectedAt               instant
	// pauses counts stream limits of zero since the last that was not.
	pauses int

	inLanes, inWithRoom, inBenched list.Slot[lane]
	inReserving                    list.Node[lane]
}

func newLane(h *host, r route.Route) *lane {
	return &lane{host: h, route: r, multiplexed: list.NewHeap(fillsFirst), connectedAt: -patience}
}

// fillsFirst orders multiplexed connections: the alternative, then the others by age.
func fillsFirst(a, b *Conn) bool {
	if a.alternative != b.alternative {
		return a.alternative
	}
	return a.number < b.number
}

func (l *lane) load() int { return l.streams + l.dials + l.reserved }

// isInvited reports whether l is due a trial request.
func (l *lane) isInvited() bool { return l.inBenched.Listed() && l.conduct.standing == invited }

// before orders lanes: by health, then by least in flight, then those due a
// trial request, then by whose last turn is longest ago.
func (l *lane) before(other *lane) bool {
	switch {
	case l.setback != other.setback:
		return l.setback < other.setback
	case l.load() != other.load():
		return l.load() < other.load()
	case l.isInvited() != other.isInvited():
		return l.isInvited()
	}
	return l.lastTurn < other.lastTurn
}

// listed reports whether l is still one of its host's lanes.
func (l *lane) listed() bool { return l.inLanes.Listed() }

// changed must follow each change to l's load, setback or room.
func (l *lane) changed() {
	b := l.host.balancer
	if b == nil || !l.listed() {
		return
	}
	l.host.lanes.Put(&l.inLanes, l)
	if l.multiplexed.Len()+l.exclusive.Len() > 0 {
		b.withRoom.Put(&l.inWithRoom, l)
	} else {
		b.withRoom.Remove(&l.inWithRoom)
	}
}

// takeTurn is changed for a lane that has just been given work.
func (l *lane) takeTurn() {
	if b := l.host.balancer; b != nil {
		b.turns++
		l.lastTurn = b.turns
		if l.isInvited() {
			l.stand(onTrial)
		}
		l.changed()
	}
}

// checkHealth brings l.setback up to date.
func (l *lane) checkHealth() {
	if l.host.balancer == nil {
		return
	}
	l.setback = l.host.config.Health.Of(l.route)
	if l.setback.Ejects() && l.isInvited() {
		l.setback = route.None
	}
	l.changed()
}

// free returns a connection with room for a stream, or nil.
func (l *lane) free(now instant) *Conn {
	for {
		c := l.multiplexed.Top()
		if c == nil {
			c = l.exclusive.Back()
		}
		if c == nil || !c.retireIfExpired(now) {
			return c
		}
	}
}

// setPromise changes one of l's promises. Waiters that lose their reservation are placed again.
func (l *lane) setPromise(promise *int, streams int) {
	l.promised += streams - *promise
	*promise = streams
	l.unreserve(l.reserved - l.promised)
}

func (l *lane) reserve(n int) {
	if l.reserved == 0 {
		l.host.reserving.PushBack(&l.inReserving, l)
	}
	l.reserved += n
	l.host.reserved += n
	l.changed()
}

// unreserve drops up to n reservations.
func (l *lane) unreserve(n int) {
	n = min(n, l.reserved)
	if n <= 0 {
		return
	}
	l.reserved -= n
	l.host.reserved -= n
	if l.reserved == 0 {
		l.host.reserving.Remove(&l.inReserving)
	}
	l.changed()
}
