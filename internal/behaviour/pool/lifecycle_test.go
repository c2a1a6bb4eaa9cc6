package pool_test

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

	"go.uber.org/goleak"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestPreconnectOpensConnsAheadOfTraffic(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		want := 3
		if n.Mode.IsHTTP2() {
			want = 1
		}
		n.DialsTake(100 * time.Millisecond)
		n.Preconnect("a", 3)
		MustEqual(t, "open connections", len(n.Open()), want)
		n.Preconnect("a", 3)
		calls := n.StartMany("a", 3)
		n.Sleep(time.Millisecond)
		n.WantServed(calls)
		n.FinishAll(calls)
		n.WantDials(want)
	})
}

// More dials than may run abandoned, and a connection that is in use.
func TestPreconnectTopsUp(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		running := n.Start("a")
		n.DialsTake(100 * time.Millisecond)
		n.Preconnect("a", 10)
		MustEqual(t, "open connections", len(n.Open()), 10)
		n.WantDials(10)
		running.Finish()
	}, H1, HTTPS1)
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
			EachSim(t, func(t *testing.T, n *SimNet) {
				tc.set(n.Transport)
				n.DialsTake(time.Millisecond)
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				if err := n.Transport.Preconnect(ctx, n.URL("a"), 5); err != nil {
					t.Fatal(err)
				}
				synctest.Wait()
				MustEqual(t, "open connections", len(n.Open()), tc.want)
			}, H1, HTTPS1)
		})
	}
}

func TestPreconnectReachesEveryBalancedIP(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.Balance = true
		n.DNS.Set(SimHost("a"), IPA, IPB, IPC)
		n.Preconnect("a", 6)
		each := 2
		if n.Mode.IsHTTP2() {
			each = 1
		}
		MustEqual(t, "connections to each IP", []int{len(n.OpenTo(IPA)), len(n.OpenTo(IPB)), len(n.OpenTo(IPC))}, []int{each, each, each})
	})
}

func TestPreconnectFails(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		wantError := func(ctx context.Context, want error) {
			t.Helper()
			if err := n.Transport.Preconnect(ctx, n.URL("a"), 2); !errors.Is(err, want) {
				t.Errorf("Preconnect = %v, want %v", err, want)
			}
			synctest.Wait()
		}
		n.SetFault(IPA, SimRefuses)
		wantError(t.Context(), syscall.ECONNREFUSED)

		n.SetFault(IPA, SimSilent)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantError(ctx, context.DeadlineExceeded)

		time.AfterFunc(time.Second, func() { n.Transport.Close() })
		wantError(t.Context(), sluice.ErrClosed)
		wantError(t.Context(), sluice.ErrClosed)
	})
}

func TestPreconnectRejectsBadArguments(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		for _, url := range []string{"", "example.test", "ftp://example.test", "http://", "http://ann:secret@example.test:port"} {
			if err := n.Transport.Preconnect(t.Context(), url, 1); err == nil || strings.Contains(err.Error(), "secret") {
				t.Errorf("Preconnect(%q) = %v, want an error without the password", url, err)
			}
		}
		if n.Transport.Preconnect(t.Context(), n.URL("a"), -1) == nil {
			t.Error("Preconnect accepts a negative count")
		}
		n.Preconnect("a", 0)
		n.WantDials(0)
		MustEqual(t, "hosts", n.Transport.Stats().Hosts, nil)
	}, H1)
}

func TestCloseIdleSparesRunningRequests(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("idle")
		running := n.Start("busy")
		n.Transport.CloseIdleConnections()
		synctest.Wait()
		n.WantOpen(2)
		running.Finish()
		n.WantOpen()
		n.WantCloses(SimCloses{sluice.CloseByClient: 2})
		MustEqual(t, "later connections", []int{n.Get("idle"), n.Get("idle")}, []int{3, 3})
	})
}

func TestShutdownWaitsForRunningRequests(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		n.Get("idle")
		running, queued := n.Start("a"), n.Start("a")
		n.DialsTake(time.Second)
		dialling := n.Start("b")

		first, second := n.Shutdown(t.Context()), n.Shutdown(t.Context())
		n.WantRefused("idle", sluice.ErrClosed)
		for _, c := range []*SimCall{running, queued, dialling} {
			n.Sleep(time.Second)
			MustEqual(t, "Shutdown calls that returned early", len(first)+len(second), 0)
			c.Finish()
		}
		MustEqual(t, "results", []error{Await(t, first), Await(t, second)}, []error{nil, nil})
		n.WantOpen()
		n.WantRefused("a", sluice.ErrClosed)
	})
}

func TestShutdownWaitsForBodies(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Write(make([]byte, 1<<20)) }
		client := &http.Client{Transport: n.Transport}
		read, closed := Send(t, client, n.Request("a")), Send(t, client, n.Request("a"))
		done := n.Shutdown(t.Context())
		MustEqual(t, "length", len(ReadBody(t, read)), 1<<20)
		n.Sleep(time.Second)
		MustEqual(t, "Shutdown calls that returned early", len(done), 0)
		closed.Body.Close()
		MustEqual(t, "result", Await(t, done), nil)
		n.WantOpen()
	})
}

func TestShutdownLetsRunningRequestRetry(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		running := n.Start("a")
		done := n.Shutdown(t.Context())
		n.HangUp(1)
		MustEqual(t, "connection", running.Finish(), 2)
		MustEqual(t, "result", Await(t, done), nil)
		n.WantOpen()
	})
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		finished, aborted := n.Start("a"), n.Start("b")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := n.Transport.Shutdown(ctx); err != context.DeadlineExceeded {
			t.Fatalf("Shutdown = %v, want the context's error", err)
		}
		n.WantRefused("a", sluice.ErrClosed)
		finished.Finish()
		n.Transport.Close()
		aborted.Fails(sluice.ErrClosed)
	})
}

func TestShutdownThatGaveUpStillClosesConns(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		running := n.Start("a")
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		n.Transport.Shutdown(ctx)
		n.HangUp(1) // the retry asks the pool for a connection
		running.Finish()
		n.WantOpen()
	})
}

func TestShutdownRefusesPreconnect(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		running := n.Start("a")
		n.Shutdown(t.Context())
		if err := n.Transport.Preconnect(t.Context(), n.URL("b"), 1); !errors.Is(err, sluice.ErrClosed) {
			t.Errorf("Preconnect = %v, want ErrClosed", err)
		}
		running.Finish()
	}, H1, H2)
}

func TestShutdownDoesNotWaitForAbandonedDials(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.SetFault(IPA, SimSilent)
		n.Start("a").Abandon()
		MustEqual(t, "Shutdown calls that returned", len(n.Shutdown(t.Context())), 1)
		MustEqual(t, "dials in progress", n.PendingDials(), 0)
	})
}

func TestCloseAbortsEveryPhase(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		n.Get("idle")
		n.DNS.Set(SimHost("dial"), IPB)
		n.SetFault(IPB, SimSilent)
		n.DNS.Set(SimHost("handshake"), IPC)
		n.SetFault(IPC, SimMute)
		n.Respond = ServeUnfinished(nil)
		source, _ := io.Pipe()
		phases := map[string]*SimCall{
			"dial":      n.Start("dial"),
			"handshake": n.Start("handshake"),
			"upload":    n.Launch(NewRequest(t, http.MethodPost, n.URL("upload"), source)),
			"head":      n.Start("head"),
			"queue":     n.Start("head"),
			"body":      n.Start("body"),
		}
		defer close(phases["upload"].Released)
		close(phases["body"].Released)
		unread := Send(t, &http.Client{Transport: n.Transport}, n.Request("unread"))
		defer unread.Body.Close()
		synctest.Wait()

		MustEqual(t, "Close", n.Transport.Close(), nil)
		synctest.Wait()
		for phase, c := range phases {
			if !c.Ended() || !errors.Is(c.Err, sluice.ErrClosed) {
				t.Errorf("in the %s: ended %t with %v, want ErrClosed", phase, c.Ended(), c.Err)
			}
		}
		MustEqual(t, "Unsent of a request that the server has", sluice.Unsent(phases["head"].Err), false)
		n.WantOpen()
		if _, err := io.ReadAll(unread.Body); !errors.Is(err, sluice.ErrClosed) {
			t.Errorf("a later read = %v, want ErrClosed", err)
		}
		n.WantRefused("idle", sluice.ErrClosed)
		MustEqual(t, "hosts", n.Transport.Stats().Hosts, nil)
	})
}

func TestCloseEndsShutdown(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = ServeUnfinished(nil)
		defer Send(t, &http.Client{Transport: n.Transport}, n.Request("a")).Body.Close()
		done := n.Shutdown(t.Context())
		n.Transport.Close()
		Await(t, done)
	})
}

func TestCloseDropsLateDial(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.DialsTake(time.Second)
		n.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			return n.Dial(context.WithoutCancel(ctx), network, addr)
		}
		c := n.Start("a")
		n.Transport.Close()
		c.Fails(sluice.ErrClosed)
		n.Sleep(2 * time.Second)
		MustEqual(t, "closed", n.Conn(1).Closed.Load(), true)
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
			EachSim(t, func(t *testing.T, n *SimNet) {
				MustEqual(t, "results", []error{end(n.Transport), end(n.Transport)}, []error{nil, nil})
				n.Transport.CloseIdleConnections()
				n.WantRefused("a", sluice.ErrClosed)
				n.Transport = n.Transport.Clone()
				n.Get("a")
			}, H1)
		})
	}
}

// A pending timer or a goroutine would keep the pool, and so its hook, reachable.
func TestEndingLeavesNoTimer(t *testing.T) {
	for name, end := range transportEndings {
		t.Run(name, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				witness := watchHook(n.Transport)
				n.Transport.MaxConnLifetime, n.Transport.BodyIdleTimeout, n.Transport.ResponseHeaderTimeout = time.Hour, time.Hour, time.Hour
				n.Transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: time.Hour}
				n.BalanceOver(IPA, IPB)
				n.FinishAll(n.StartMany("a", 4))
				n.DNS.Set(SimHost("silent"), IPC)
				n.SetFault(IPC, SimSilent)
				n.Start("silent").Abandon()

				MustEqual(t, "result", end(n.Transport), nil)
				n.Transport, n.Calls = new(sluice.Transport), nil
				n.Sleep(time.Microsecond) // lets the runtime drop stopped timers
				for range 3 {
					runtime.GC()
				}
				MustEqual(t, "the transport is garbage", witness.Value() == nil, true)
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
			EachMode(t, func(t *testing.T, m Mode) {
				var sockets, answered atomic.Int32
				f := NewFixture(t, m, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") }, func(s *httptest.Server) {
					s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
						sockets.Add(map[http.ConnState]int32{http.StateNew: 1, http.StateClosed: -1}[state])
					}
				})
				before := goleak.IgnoreCurrent()
				f.Transport.MaxConnsPerHost = 4
				var callers sync.WaitGroup
				for range 8 {
					callers.Go(func() {
						var err error
						for err == nil {
							_, err = Fetch(f.Client, Must(http.NewRequest(http.MethodGet, f.URL, nil)))
							answered.Add(1)
						}
						if !errors.Is(err, sluice.ErrClosed) || name == "Shutdown" && !sluice.Unsent(err) {
							t.Errorf("got %v (Unsent %t), want ErrClosed", err, sluice.Unsent(err))
						}
					})
				}
				Eventually(t, "traffic", func() bool { return answered.Load() > 50 })
				MustEqual(t, "result", end(f.Transport), nil)
				callers.Wait()
				Eventually(t, "the server's sockets to close", func() bool { return sockets.Load() == 0 })
				Eventually(t, "goroutines to end", func() bool { return goleak.Find(before) == nil })
			})
		})
	}
}

func TestCloseIdleConnectionsIsNotTerminal(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyPeer)
		first := Get(t, f.Client, f.URL)
		f.Client.CloseIdleConnections()
		second := Get(t, f.Client, f.URL)
		AssertEqual(t, "the closed connection was used", second == first, false)
		AssertEqual(t, "the new connection", Get(t, f.Client, f.URL), second)
	})
}
