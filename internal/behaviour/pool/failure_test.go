package pool_test

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestFailedDialFailsOnlyItsOwnRequest(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		var dials atomic.Int32
		n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if dials.Add(1) > 2 {
				return n.Dial(ctx, network, addr)
			}
			time.Sleep(10 * time.Millisecond)
			return nil, syscall.ECONNRESET
		}
		n.DialsTake(100 * time.Millisecond)
		calls := n.StartMany("a", 20)
		n.Sleep(time.Second)
		failed := 0
		for _, c := range calls {
			if c.Answer() != nil {
				failed++
			}
		}
		MustEqual(t, "failed requests", failed, 2)
	})
}

func TestHostThatIsDownFailsABurstInFewRounds(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		const round = 100 * time.Millisecond
		n.DialsTake(round)
		n.SetFault(IPA, SimRefuses)
		calls := n.StartMany("a", 200)
		for i, ended := range []int{1, 33, 200} {
			n.Sleep(round)
			MustEqual(t, "requests still waiting", n.Transport.Stats().Total.Waiting <= len(calls)-ended, true)
			calls[i].Fails(syscall.ECONNREFUSED)
		}
	})
}

// A forgettableConn swallows what is written once a NAT has forgotten it.
type forgettableConn struct {
	net.Conn
	forgotten func() bool
	reset     bool
}

func (c forgettableConn) Write(p []byte) (int, error) {
	if !c.forgotten() {
		return c.Conn.Write(p)
	}
	if c.reset {
		c.Conn.(*SimConn).Server.Close()
	}
	return len(p), nil
}

func TestIdleConnsThatANATForgotCostTwoRequests(t *testing.T) {
	for name, reset := range map[string]bool{"silence": false, "reset": true} {
		t.Run(name, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				var forgot atomic.Bool
				n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
					conn, err := n.Dial(ctx, network, addr)
					old := !forgot.Load()
					return forgettableConn{conn, func() bool { return old && forgot.Load() }, reset}, err
				}
				n.FinishAll(n.StartMany("a", 12))
				n.Sleep(time.Minute)
				forgot.Store(true)
				client := &http.Client{Transport: n.Transport, Timeout: time.Second}
				failed := 0
				for range 12 {
					if _, err := Fetch(client, NewRequest(t, http.MethodPost, n.URL("a"), strings.NewReader("order"))); err != nil {
						failed++
					}
				}
				MustEqual(t, "failed requests", failed, 2)
			}, H1, HTTPS1)
		})
	}
}

func TestTimeoutsInABusyPoolCloseNoOtherConns(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.FinishAll(n.StartMany("a", 12))
		for range 3 {
			slow := n.StartMany("a", 2)
			n.Get("a")
			slow[0].Abandon()
			slow[1].Abandon()
		}
		n.WantCloses(SimCloses{sluice.CloseAborted: 6})
	}, H1, HTTPS1)
}

func TestAnswerOnAnIdleConnClearsTheOthers(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.FinishAll(n.StartMany("a", 12))
		n.Sleep(time.Second)
		calls := n.StartMany("a", 3)
		calls[0].Abandon()
		calls[1].Finish()
		calls[2].Abandon()
		n.WantCloses(SimCloses{sluice.CloseAborted: 2})
	}, H1, HTTPS1)
}

func TestDialOutOfFilesEvictsIdleConnsOfAnyHost(t *testing.T) {
	const files = 10
	for _, errno := range []syscall.Errno{syscall.EMFILE, syscall.ENFILE} {
		t.Run(errno.Error(), func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
					if len(n.Open()) >= files {
						return nil, &net.OpError{Op: "dial", Err: os.NewSyscallError("socket", errno)}
					}
					return n.Dial(ctx, network, addr)
				}
				n.FinishAll(n.StartMany("a", files))
				n.DNS.Set(SimHost("b"), IPB, IPC)
				calls := n.StartMany("b", files)
				n.WantInFlight(calls, map[string]int{IPB: files})
				n.Start("b").Fails(errno) // none is idle now
				n.FinishAll(calls)
			}, H1)
		})
	}
}

func TestLookupOutOfFilesEvictsIdleConns(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := n.Dial(ctx, network, addr)
			return hookedClose{conn, func() { n.DNS.FailWith(nil) }}, err
		}
		n.Get("a")
		n.DNS.FailWith(&net.DNSError{Err: "dial udp 127.0.0.1:53: socket: " + syscall.EMFILE.Error()})
		n.Get("b")
		n.WantOpen(2)
	})
}

// A hookedClose runs a function before it closes.
type hookedClose struct {
	net.Conn
	before func()
}

func (c hookedClose) Close() error {
	c.before()
	return c.Conn.Close()
}

func TestSlowClosesRunSideBySideAndDelayNoRequest(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxIdleConns = 20
		n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := n.Dial(ctx, network, addr)
			return hookedClose{conn, func() { time.Sleep(time.Second) }}, err
		}
		n.FinishAll(n.StartMany("a", 20))
		start := time.Now()
		n.Get("b")
		MustEqual(t, "time taken by the request that evicts", time.Since(start), 0)

		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		n.Transport.Shutdown(ctx)
		MustEqual(t, "time taken by Shutdown", time.Since(start), 100*time.Millisecond)
		n.Transport.Close()
		MustEqual(t, "time until all have closed", time.Since(start), time.Second)
		n.WantOpen()
	}, H1)
}

func TestPanicInOnConnEventIsLoggedAndLeaksNoSlot(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	EachSim(t, func(t *testing.T, n *SimNet) {
		var logged lineCounter
		slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
		n.Transport.MaxConnsPerHost = 1
		n.Transport.DisableKeepAlives = true
		n.Transport.OnConnEvent = func(sluice.ConnEvent) { panic("hook") }
		n.Get("a")
		n.Get("a")
		MustEqual(t, "Shutdown", n.Transport.Shutdown(t.Context()), nil)
		MustEqual(t, "panics logged", logged.Load(), 4)
	})
}

type lineCounter struct{ atomic.Int32 }

func (c *lineCounter) Write(p []byte) (int, error) {
	c.Add(1)
	return io.Discard.Write(p)
}

func TestStreamLimitOfZeroIsWaitedOut(t *testing.T) {
	limit := func(n uint32) http2.Setting { return http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: n} }
	for name, tc := range map[string]struct {
		pause    time.Duration
		maxDials int
		set      func(*sluice.Transport)
	}{
		"a second":            {time.Second, 2, func(*sluice.Transport) {}},
		"ten minutes":         {10 * time.Minute, 26, func(*sluice.Transport) {}},
		"one connection":      {time.Minute, 1, func(tr *sluice.Transport) { tr.MaxConnsPerHost = 1 }},
		"no idle connections": {time.Minute, 8, func(tr *sluice.Transport) { tr.MaxIdleConnsPerHost = -1 }},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, []Medium{H2Bubble}, func(t *testing.T, m Medium) {
				resume := time.Now().Add(tc.pause)
				p := StartPeer(t, m)
				// The pause lets the first request go ahead of the settings, as the script expects.
				p.OnOtherConns(Pause(time.Millisecond), Greet(limit(0)), func(c *PeerConn) {
					c.Play(AwaitSettingsAck)
					if p.ConnCount() == 1 {
						c.Play(TakeHead, SendReset(http2.ErrCodeRefusedStream))
					}
					c.Play(Pause(time.Until(resume)), SendSettings(limit(100)))
				})
				tc.set(p.Transport)
				var results []<-chan error
				for range 8 {
					results = append(results, FetchInBackground(&http.Client{Transport: p.Transport}, p.Request(http.MethodGet, "/", nil).WithContext(t.Context())))
				}
				time.Sleep(tc.pause)
				for _, result := range results {
					MustEqual(t, "result", Await(t, result), nil)
				}
				total := p.Transport.Stats().Total
				if int(total.Dials) > tc.maxDials || total.Retries > 1 {
					t.Errorf("%d dials and %d retries, want at most %d and 1", total.Dials, total.Retries, tc.maxDials)
				}
			})
		})
	}
}

func TestDialsAreSpacedOutWhileConnsDieUnused(t *testing.T) {
	EachMedium(t, []Medium{H2Bubble}, func(t *testing.T, m Medium) {
		p := StartPeer(t, m)
		p.OnOtherConns(Greet(), TakeHead, GoAwayBefore(http2.ErrCodeNo), AwaitClose)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		var results []<-chan error
		for range 50 {
			results = append(results, FetchInBackground(&http.Client{Transport: p.Transport}, p.Request(http.MethodGet, "/", nil).WithContext(ctx)))
		}
		for _, result := range results {
			Await(t, result)
		}
		if dials := p.ConnCount(); dials > 20 {
			t.Errorf("%d dials in a second", dials)
		}
	})
}

func TestBalanceLooksUpAgainBeforeFailing(t *testing.T) {
	for _, fault := range []SimFault{SimRefuses, SimSilent} {
		t.Run(string(fault), func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				n.BalanceOver(IPA)
				watch := n.Start("a") // keeps the host and its answer in the pool
				n.DNS.Set(SimHost("a"), IPB)
				n.SetFault(IPA, fault)
				calls := n.StartMany("a", 10)
				n.Sleep(time.Second)
				n.WantInFlight(calls, map[string]int{IPB: 10})
				n.FinishAll(append(calls, watch))
			}, H1, HTTPS1)
		})
	}
}

func TestBalanceLooksUpBeforeUsingAStaleAnswer(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.BalanceOver(IPA)
		n.DNS.Set(SimHost("a"), IPB)
		n.Sleep(time.Minute)
		MustEqual(t, "served", n.Spread(1), map[string]int{IPB: 1})
	})
}

func TestBalanceUsesAStaleAnswerWhileDNSHangs(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		resolver := &switchedResolver{Resolver: &n.DNS}
		n.Transport.Resolver = resolver
		n.BalanceOver(IPA)
		n.Sleep(time.Minute)
		resolver.Resolver = StuckResolver{Asked: make(chan struct{}, 1)}
		c := n.Start("a")
		n.Sleep(500 * time.Millisecond)
		n.WantServed([]*SimCall{c})
		c.Finish()
	})
}

type switchedResolver struct{ sluice.Resolver }
