package pool_test

import (
	"io"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

var unavailable = answers(http.StatusServiceUnavailable)

func TestBalanceSteersRoundSickIPs(t *testing.T) {
	for name, c := range map[string]struct {
		size, rate int
		sick       []backend
		maxVisits  int // to each, out of 2,400
	}{
		"503":               {8, 400, []backend{unavailable}, 14},
		"resets":            {8, 400, []backend{resets}, 14},
		"slow":              {8, 400, []backend{slow}, 19},
		"hangs":             {8, 400, []backend{hangs}, 7},
		"hangs, busy peers": {3, 400, []backend{hangs}, 7},
		"500, 502 and 504":  {8, 400, []backend{answers(500), answers(502), answers(504)}, 30},
		"turns sick":        {8, 400, []backend{between(time.Second, time.Hour, unavailable)}, 50 + 14},
		"fails 30%":         {8, 400, []backend{sometimes(0.3, unavailable)}, 150},
		"fails 50%":         {8, 400, []backend{sometimes(0.5, unavailable)}, 60},
		"two of eight":      {8, 400, []backend{unavailable, unavailable}, 20},
		"two slow of eight": {8, 400, []backend{slow, slow}, 19},
		"one of two":        {2, 400, []backend{unavailable}, 24},
		"one slow of two":   {2, 400, []backend{slow}, 30},
		"two of three":      {3, 400, []backend{unavailable, unavailable}, 60},
		"cuts bodies":       {8, 400, []backend{startsBody(resets)}, 14},
		"stalls in bodies":  {8, 400, []backend{startsBody(hangs)}, 7},
		"slow, many":        {8, 2000, []backend{slow}, 16},
		"slow, few":         {8, 20, []backend{slow}, 24},
		"one of 100":        {100, 400, []backend{unavailable}, 12},
	} {
		t.Run(name, func(t *testing.T) {
			eachFleet(t, c.size, c.sick, func(t *testing.T, f *fleet) {
				f.steady(c.rate, 2400*time.Second/time.Duration(c.rate))
				for _, visits := range f.visits[:len(c.sick)] {
					f.wantAtMost("requests to a sick backend", visits, c.maxVisits)
				}
				visits := 0
				for _, n := range f.visits {
					visits += n
				}
				MustEqual(t, "requests that arrived", visits, f.sent)
			})
		})
	}
}

// A backend that fails at once always has the fewest in flight.
func TestBalanceKeepsBusyCallersFromAQuickFailure(t *testing.T) {
	for name, limit := range map[string]int{"no limit": 0, "MaxConnsPerHost": 12} {
		t.Run(name, func(t *testing.T) {
			eachFleet(t, 3, []backend{unavailable}, func(t *testing.T, f *fleet) {
				f.Transport.MaxConnsPerHost = limit
				f.busy(30, 2500*time.Millisecond)
				f.wantAtMost("failures", f.failed, 60)
			})
		})
	}
}

func TestBalanceSeesAHangThroughAShortTimeout(t *testing.T) {
	eachFleet(t, 8, []backend{hangs}, func(t *testing.T, f *fleet) {
		f.timeout = 15 * time.Millisecond
		f.steady(400, time.Second)
		f.wantAtMost("failures", f.failed, 10)
	})
}

func TestBalanceLosesFewToAHangWithNoTimeout(t *testing.T) {
	eachFleet(t, 8, []backend{hangs}, func(t *testing.T, f *fleet) {
		f.timeout = 2 * time.Hour
		f.steady(400, 3*time.Second)
		f.wantAtMost("requests that hung", f.visits[0], 3)
	})
}

func TestBalanceAvoidsIPThatAcceptsAndCloses(t *testing.T) {
	eachFleet(t, 8, nil, func(t *testing.T, f *fleet) {
		f.SetFault(fleetIP(0), SimHangsUp)
		f.steady(200, 12*time.Second)
		f.wantAtMost("failures", f.failed, 14)
	})
}

func TestBalanceTakesBackARecoveredIP(t *testing.T) {
	for name, c := range map[string]struct {
		sickness backend
		lasts    time.Duration
		reason   string
	}{
		"503":         {unavailable, 2 * time.Second, "failing"},
		"slow":        {slow, 2 * time.Second, "slow"},
		"hangs":       {hangs, 3 * time.Second, "failing"},
		"long outage": {unavailable, 33 * time.Second, "failing"},
	} {
		t.Run(name, func(t *testing.T) {
			eachFleet(t, 4, []backend{between(0, c.lasts, c.sickness)}, func(t *testing.T, f *fleet) {
				f.steady(50, c.lasts+12*time.Second)
				MustEqual(t, "events", f.standings(), []string{"127.0.0.1:8000 ejected " + c.reason, "127.0.0.1:8000 returned " + c.reason})
				f.busy(12, 200*time.Millisecond)
				f.wantEvenShares(25)
			})
		})
	}
}

func TestBalanceFindsASlotForATrial(t *testing.T) {
	recovers := func(v *visit) {
		if v.at < time.Second {
			unavailable(v)
		} else {
			slow(v)
		}
	}
	eachFleet(t, 3, []backend{recovers, slow, slow}, func(t *testing.T, f *fleet) {
		f.Transport.MaxConnsPerHost = 6
		f.busy(8, 13*time.Second)
		MustEqual(t, "events", f.standings(), []string{"127.0.0.1:8000 ejected failing", "127.0.0.1:8000 returned failing"})
	})
}

func TestBalanceTriesAgainWhenATrialNeverEnds(t *testing.T) {
	sick := func(v *visit) {
		if v.at < time.Second {
			unavailable(v)
		} else {
			between(0, 3*time.Second, startsBody(takes(time.Minute)))(v)
		}
	}
	eachFleet(t, 2, []backend{sick}, func(t *testing.T, f *fleet) {
		f.timeout = time.Hour
		f.steady(400, 6*time.Second)
		MustEqual(t, "events", f.standings(), []string{"127.0.0.1:8000 ejected failing", "127.0.0.1:8000 returned failing"})
	})
}

func TestBalanceWaitsLongerForAnIPThatFlaps(t *testing.T) {
	flaps := when(func(v *visit) bool { return v.at%(2*time.Second) > 700*time.Millisecond }, unavailable)
	eachFleet(t, 4, []backend{flaps}, func(t *testing.T, f *fleet) {
		f.steady(100, 24*time.Second)
		f.wantAtMost("failures", f.failed, 24)
	})
}

func TestBalanceRemembersWithoutConnections(t *testing.T) {
	eachFleet(t, 4, []backend{between(0, 8*time.Second, unavailable)}, func(t *testing.T, f *fleet) {
		f.Transport.DisableKeepAlives = true
		f.steady(40, 8*time.Second)
		f.wantAtMost("failures", f.failed, 14)
		f.wantAtMost("requests to the next IP", f.visits[1], f.sent*2/5)
		f.steady(40, 12*time.Second)
		MustEqual(t, "events", f.standings(), []string{"127.0.0.1:8000 ejected failing", "127.0.0.1:8000 returned failing"})
	})
}

func TestBalanceEjectsNobodyFromAUniformFleet(t *testing.T) {
	// To the client, a pause of its own looks like this.
	pause := func(v *visit) {
		healthy(v)
		if into := v.at % time.Second; into > 700*time.Millisecond {
			v.wait(time.Second - into)
		}
	}
	for name, each := range map[string]backend{
		"healthy":       healthy,
		"long polls":    sometimes(0.05, takes(400*time.Millisecond)),
		"timeouts":      sometimes(0.05, hangs),
		"big downloads": sometimes(0.2, startsBody(slow)),
		"bimodal":       sometimes(0.5, slow),
		"pauses":        pause,
		"5% fail":       sometimes(0.05, unavailable),
		"50% fail":      sometimes(0.5, unavailable),
		"all fail":      unavailable,
		"all turn sick": between(time.Second, time.Hour, unavailable),
		"all turn slow": between(time.Second, time.Hour, slow),
		"all hang":      between(time.Second, time.Hour, hangs),
	} {
		t.Run(name, func(t *testing.T) {
			for _, size := range []int{2, 8} {
				eachFleet(t, size, slices.Repeat([]backend{each}, size), func(t *testing.T, f *fleet) {
					f.steady(400, 2500*time.Millisecond)
					MustEqual(t, "events", f.standings(), nil)
					f.wantEvenShares(60) // in so short a run, a few long requests shift many short ones
				})
			}
		})
	}
}

// Each IP's usual latency then wanders, and with it what is late for the other.
func TestBalanceIsNotFooledByMixedLatencies(t *testing.T) {
	each := sometimes(0.55, slow)
	eachFleet(t, 2, []backend{each, each}, func(t *testing.T, f *fleet) {
		f.busy(2, 5*time.Minute)
		MustEqual(t, "events", f.standings(), nil)
	})
}

// With strict turns, one of two IPs would get every odd request.
func TestBalanceIsNotFooledByAPattern(t *testing.T) {
	for name, odd := range map[string]backend{"fails": unavailable, "is slow": slow} {
		t.Run("every fourth "+name, func(t *testing.T) {
			each := when(func(v *visit) bool { return v.serial%4 == 0 }, odd)
			eachFleet(t, 2, []backend{each, each}, func(t *testing.T, f *fleet) {
				f.steady(5, time.Minute)
				MustEqual(t, "events", f.standings(), nil)
			})
		})
	}
}

// A slowReader takes a while over its one byte.
type slowReader struct{}

func (slowReader) Read(p []byte) (int, error) {
	time.Sleep(200 * time.Millisecond)
	return copy(p, "x"), io.EOF
}

func TestBalanceKeepsEvenSharesWithSlowUploads(t *testing.T) {
	eachFleet(t, 4, nil, func(t *testing.T, f *fleet) {
		quick := f.body
		var count atomic.Int32
		f.body = func() io.Reader {
			if count.Add(1)%4 == 0 {
				return slowReader{}
			}
			return quick()
		}
		f.busy(1, time.Minute)
		f.wantEvenShares(25)
	})
}

func TestBalanceIgnoresClientErrors(t *testing.T) {
	eachFleet(t, 2, []backend{answers(http.StatusTooManyRequests), slow}, func(t *testing.T, f *fleet) {
		f.busy(1, 10*time.Second)
		MustEqual(t, "events", f.standings(), nil)
		f.wantEvenShares(25)
	})
}

func TestBalanceIgnoresEarlyCancels(t *testing.T) {
	eachFleet(t, 2, []backend{slow, slow}, func(t *testing.T, f *fleet) {
		f.busy(1, time.Second)
		for range 100 {
			c := f.Start("a")
			if f.IPOf(c.On()) == fleetIP(0) {
				f.Sleep(100 * time.Millisecond)
				c.Abandon()
			} else {
				c.Finish()
			}
		}
		MustEqual(t, "events", f.standings(), nil)
	})
}

func TestBalanceSpreadsAgainWhenTheRestTurnSick(t *testing.T) {
	later := between(time.Second, time.Hour, unavailable)
	eachFleet(t, 3, []backend{unavailable, later, later}, func(t *testing.T, f *fleet) {
		f.steady(400, 1250*time.Millisecond)
		f.steady(400, 500*time.Millisecond)
		f.wantEvenShares(25)
	})
}

func TestBalanceEjectsAtMostHalfForSlowness(t *testing.T) {
	eachFleet(t, 3, []backend{slow, slow, takes(time.Millisecond)}, func(t *testing.T, f *fleet) {
		f.busy(1, 20*time.Second)
		MustEqual(t, "ejections", f.Transport.Stats().Total.Ejections, 1)
	})
}

func TestBalanceReportsEachIP(t *testing.T) {
	eachFleet(t, 2, []backend{unavailable}, func(t *testing.T, f *fleet) {
		f.steady(100, time.Second)
		held := f.Start("a")
		stats := f.Transport.Stats()
		host := stats.Hosts[f.URL("a")]
		MustEqual(t, "IPs", host.IPs, map[string]sluice.IPCounts{
			"127.0.0.1:8000": {Requests: uint64(f.failed), Failures: uint64(f.failed), Ejected: true},
			"127.0.0.2:8000": {Requests: uint64(f.visits[1] + 1), Streams: 1, Conns: 1, Latency: 8 * time.Millisecond},
		})
		MustEqual(t, "ejections", []uint64{host.Ejections, stats.Total.Ejections}, []uint64{1, 1})
		held.Finish()
	})
}
