package sluice_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/sluice/sluice"
	"go.uber.org/goleak"
)

func (n *simNet) preconnect(name string, count int) {
	n.t.Helper()
	if err := n.tr.Preconnect(n.t.Context(), n.url(name), count); err != nil {
		n.t.Fatal(err)
	}
	synctest.Wait()
}

func TestPreconnectOpensConnsAheadOfTraffic(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		want := 3
		if n.m.isHTTP2() {
			want = 1
		}
		n.dialsTake(100 * time.Millisecond)
		n.preconnect("a", 3)
		mustEqual(t, "open connections", len(n.open()), want)
		n.preconnect("a", 3)
		calls := n.startMany("a", 3)
		n.sleep(time.Millisecond)
		n.wantServed(calls)
		n.finishAll(calls)
		n.wantDials(want)
	})
}

// More dials than may run abandoned, and a connection that is in use.
func TestPreconnectTopsUp(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		running := n.start("a")
		n.dialsTake(100 * time.Millisecond)
		n.preconnect("a", 10)
		mustEqual(t, "open connections", len(n.open()), 10)
		n.wantDials(10)
		running.finish()
	}, h1, https1)
}

func TestPreconnectStopsAtLimits(t *testing.T) {
	for name, tc := range map[string]struct {
		set  func(*sluice.Transport)
		want int
	}{
		"MaxConnsPerHost":     {func(tr *sluice.Transport) { tr.MaxConnsPerHost = 2 }, 2},
		"MaxIdleConnsPerHost": {func(tr *sluice.Transport) { tr.MaxIdleConnsPerHost = 3 }, 3},
		"MaxIdleConns":        {func(tr *sluice.Transport) { tr.MaxIdleConns = 2 }, 2},
		"no idle connections": {func(tr *sluice.Transport) { tr.MaxIdleConnsPerHost = -1 }, 0},
		"DisableKeepAlives":   {func(tr *sluice.Transport) { tr.DisableKeepAlives = true }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				tc.set(n.tr)
				n.dialsTake(time.Millisecond)
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				if err := n.tr.Preconnect(ctx, n.url("a"), 5); err != nil {
					t.Fatal(err)
				}
				synctest.Wait()
				mustEqual(t, "open connections", len(n.open()), tc.want)
			}, h1, https1)
		})
	}
}

func TestPreconnectReachesEveryBalancedIP(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.Balance = true
		n.dns.set(simHost("a"), ipA, ipB, ipC)
		n.preconnect("a", 6)
		each := 2
		if n.m.isHTTP2() {
			each = 1
		}
		mustEqual(t, "connections to each IP", []int{len(n.openTo(ipA)), len(n.openTo(ipB)), len(n.openTo(ipC))}, []int{each, each, each})
	})
}

func TestPreconnectFails(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		wantError := func(ctx context.Context, want error) {
			t.Helper()
			if err := n.tr.Preconnect(ctx, n.url("a"), 2); !errors.Is(err, want) {
				t.Errorf("Preconnect = %v, want %v", err, want)
			}
			synctest.Wait()
		}
		n.setFault(ipA, simRefuses)
		wantError(t.Context(), syscall.ECONNREFUSED)

		n.setFault(ipA, simSilent)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantError(ctx, context.DeadlineExceeded)

		time.AfterFunc(time.Second, func() { n.tr.Close() })
		wantError(t.Context(), sluice.ErrClosed)
		wantError(t.Context(), sluice.ErrClosed)
	})
}

func TestPreconnectRejectsBadArguments(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		for _, url := range []string{"", "example.test", "ftp://example.test", "http://", "http://ann:secret@example.test:port"} {
			if err := n.tr.Preconnect(t.Context(), url, 1); err == nil || strings.Contains(err.Error(), "secret") {
				t.Errorf("Preconnect(%q) = %v, want an error without the password", url, err)
			}
		}
		if n.tr.Preconnect(t.Context(), n.url("a"), -1) == nil {
			t.Error("Preconnect accepts a negative count")
		}
		n.preconnect("a", 0)
		n.wantDials(0)
		mustEqual(t, "hosts", n.tr.Stats().Hosts, nil)
	}, h1)
}

func TestCloseIdleSparesRunningRequests(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("idle")
		running := n.start("busy")
		n.tr.CloseIdleConnections()
		synctest.Wait()
		n.wantOpen(2)
		running.finish()
		n.wantOpen()
		n.wantCloses(simCloses{sluice.CloseByClient: 2})
		mustEqual(t, "later connections", []int{n.get("idle"), n.get("idle")}, []int{3, 3})
	})
}

// shutdown calls Shutdown in the background.
func (n *simNet) shutdown(ctx context.Context) <-chan error {
	result := make(chan error, 1)
	go func() { result <- n.tr.Shutdown(ctx) }()
	synctest.Wait()
	return result
}

func TestShutdownWaitsForRunningRequests(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		n.get("idle")
		running, queued := n.start("a"), n.start("a")
		n.dialsTake(time.Second)
		dialling := n.start("b")

		first, second := n.shutdown(t.Context()), n.shutdown(t.Context())
		n.wantRefused("idle", sluice.ErrClosed)
		for _, c := range []*simCall{running, queued, dialling} {
			n.sleep(time.Second)
			mustEqual(t, "Shutdown calls that returned early", len(first)+len(second), 0)
			c.finish()
		}
		mustEqual(t, "results", []error{await(t, first), await(t, second)}, []error{nil, nil})
		n.wantOpen()
		n.wantRefused("a", sluice.ErrClosed)
	})
}

func TestShutdownWaitsForBodies(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Write(make([]byte, 1<<20)) }
		client := &http.Client{Transport: n.tr}
		read, closed := send(t, client, n.request("a")), send(t, client, n.request("a"))
		done := n.shutdown(t.Context())
		mustEqual(t, "length", len(readBody(t, read)), 1<<20)
		n.sleep(time.Second)
		mustEqual(t, "Shutdown calls that returned early", len(done), 0)
		closed.Body.Close()
		mustEqual(t, "result", await(t, done), nil)
		n.wantOpen()
	})
}

func TestShutdownLetsRunningRequestRetry(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		running := n.start("a")
		done := n.shutdown(t.Context())
		n.hangUp(1)
		mustEqual(t, "connection", running.finish(), 2)
		mustEqual(t, "result", await(t, done), nil)
		n.wantOpen()
	})
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		finished, aborted := n.start("a"), n.start("b")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := n.tr.Shutdown(ctx); err != context.DeadlineExceeded {
			t.Fatalf("Shutdown = %v, want the context's error", err)
		}
		n.wantRefused("a", sluice.ErrClosed)
		finished.finish()
		n.tr.Close()
		aborted.fails(sluice.ErrClosed)
	})
}

func TestShutdownThatGaveUpStillClosesConns(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		running := n.start("a")
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		n.tr.Shutdown(ctx)
		n.hangUp(1) // the retry asks the pool for a connection
		running.finish()
		n.wantOpen()
	})
}

func TestShutdownRefusesPreconnect(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		running := n.start("a")
		n.shutdown(t.Context())
		if err := n.tr.Preconnect(t.Context(), n.url("b"), 1); !errors.Is(err, sluice.ErrClosed) {
			t.Errorf("Preconnect = %v, want ErrClosed", err)
		}
		running.finish()
	}, h1, h2)
}

func TestShutdownDoesNotWaitForAbandonedDials(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.setFault(ipA, simSilent)
		n.start("a").abandon()
		mustEqual(t, "Shutdown calls that returned", len(n.shutdown(t.Context())), 1)
		mustEqual(t, "dials in progress", n.pendingDials(), 0)
	})
}

func TestCloseAbortsEveryPhase(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		n.get("idle")
		n.dns.set(simHost("dial"), ipB)
		n.setFault(ipB, simSilent)
		n.dns.set(simHost("handshake"), ipC)
		n.setFault(ipC, simMute)
		n.respond = serveUnfinished(nil)
		source, _ := io.Pipe()
		phases := map[string]*simCall{
			"dial":      n.start("dial"),
			"handshake": n.start("handshake"),
			"upload":    n.launch(newRequest(t, http.MethodPost, n.url("upload"), source)),
			"head":      n.start("head"),
			"queue":     n.start("head"),
			"body":      n.start("body"),
		}
		defer close(phases["upload"].released)
		close(phases["body"].released)
		unread := send(t, &http.Client{Transport: n.tr}, n.request("unread"))
		defer unread.Body.Close()
		synctest.Wait()

		mustEqual(t, "Close", n.tr.Close(), nil)
		synctest.Wait()
		for phase, c := range phases {
			if !c.ended() || !errors.Is(c.err, sluice.ErrClosed) {
				t.Errorf("in the %s: ended %t with %v, want ErrClosed", phase, c.ended(), c.err)
			}
		}
		mustEqual(t, "Unsent of a request that the server has", sluice.Unsent(phases["head"].err), false)
		n.wantOpen()
		if _, err := io.ReadAll(unread.Body); !errors.Is(err, sluice.ErrClosed) {
			t.Errorf("a later read = %v, want ErrClosed", err)
		}
		n.wantRefused("idle", sluice.ErrClosed)
		mustEqual(t, "hosts", n.tr.Stats().Hosts, nil)
	})
}

func TestCloseEndsShutdown(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.respond = serveUnfinished(nil)
		defer send(t, &http.Client{Transport: n.tr}, n.request("a")).Body.Close()
		done := n.shutdown(t.Context())
		n.tr.Close()
		await(t, done)
	})
}

func TestCloseDropsLateDial(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(time.Second)
		n.tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			return n.dial(context.WithoutCancel(ctx), network, addr)
		}
		c := n.start("a")
		n.tr.Close()
		c.fails(sluice.ErrClosed)
		n.sleep(2 * time.Second)
		mustEqual(t, "closed", n.conn(1).closed.Load(), true)
	})
}

// transportEndings are the two ways to end a transport.
var transportEndings = map[string]func(*sluice.Transport) error{
	"Close":    (*sluice.Transport).Close,
	"Shutdown": func(tr *sluice.Transport) error { return tr.Shutdown(context.Background()) },
}

func TestEndingUnusedTransport(t *testing.T) {
	for name, end := range transportEndings {
		t.Run(name, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				mustEqual(t, "results", []error{end(n.tr), end(n.tr)}, []error{nil, nil})
				n.tr.CloseIdleConnections()
				n.wantRefused("a", sluice.ErrClosed)
				n.tr = n.tr.Clone()
				n.get("a")
			}, h1)
		})
	}
}

// A pending timer or a goroutine would keep the pool, and so its hook, reachable.
func TestEndingLeavesNoTimer(t *testing.T) {
	for name, end := range transportEndings {
		t.Run(name, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				witness := watchHook(n.tr)
				n.tr.MaxConnLifetime, n.tr.BodyIdleTimeout, n.tr.ResponseHeaderTimeout = time.Hour, time.Hour, time.Hour
				n.tr.HTTP2 = &http.HTTP2Config{SendPingTimeout: time.Hour}
				n.balanceOver(ipA, ipB)
				n.finishAll(n.startMany("a", 4))
				n.dns.set(simHost("silent"), ipC)
				n.setFault(ipC, simSilent)
				n.start("silent").abandon()

				mustEqual(t, "result", end(n.tr), nil)
				n.tr, n.calls = new(sluice.Transport), nil
				n.sleep(time.Microsecond) // lets the runtime drop stopped timers
				for range 3 {
					runtime.GC()
				}
				mustEqual(t, "the transport is garbage", witness.Value() == nil, true)
			})
		})
	}
}

// watchHook gives tr a hook, and returns a pointer that is set while the hook is reachable.
func watchHook(tr *sluice.Transport) weak.Pointer[[64]byte] {
	witness := new([64]byte)
	tr.OnConnEvent = func(sluice.ConnEvent) { runtime.KeepAlive(witness) }
	return weak.Make(witness)
}

func TestEndingUnderLoadLeavesNoSocketOrGoroutine(t *testing.T) {
	for name, end := range transportEndings {
		t.Run(name, func(t *testing.T) {
			eachMode(t, func(t *testing.T, m mode) {
				var sockets, answered atomic.Int32
				f := newFixture(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") }, func(s *httptest.Server) {
					s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
						sockets.Add(map[http.ConnState]int32{http.StateNew: 1, http.StateClosed: -1}[state])
					}
				})
				before := goleak.IgnoreCurrent()
				f.tr.MaxConnsPerHost = 4
				var callers sync.WaitGroup
				for range 8 {
					callers.Go(func() {
						var err error
						for err == nil {
							_, err = fetch(f.client, must(http.NewRequest(http.MethodGet, f.url, nil)))
							answered.Add(1)
						}
						if !errors.Is(err, sluice.ErrClosed) || name == "Shutdown" && !sluice.Unsent(err) {
							t.Errorf("got %v (Unsent %t), want ErrClosed", err, sluice.Unsent(err))
						}
					})
				}
				eventually(t, "traffic", func() bool { return answered.Load() > 50 })
				mustEqual(t, "result", end(f.tr), nil)
				callers.Wait()
				eventually(t, "the server's sockets to close", func() bool { return sockets.Load() == 0 })
				eventually(t, "goroutines to end", func() bool { return goleak.Find(before) == nil })
			})
		})
	}
}
