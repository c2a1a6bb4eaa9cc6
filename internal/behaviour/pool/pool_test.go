package pool_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestPoolReusesMostRecentHTTP1Conn(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		calls := n.StartMany("a", 3)
		calls[2].Finish()
		calls[0].Finish()
		calls[1].Finish()
		MustEqual(t, "connections", SimConnsOf(n.StartMany("a", 3)...), SimConnsOf(calls[1], calls[0], calls[2]))
	}, H1, HTTPS1)
}

func TestPoolReusesOldestHTTP2ConnWithRoom(t *testing.T) {
	EachSimWith(t, SimStreamLimit(2), func(t *testing.T, n *SimNet) {
		calls := n.StartMany("a", 4)
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 1, 2, 2})
		calls[0].Finish()
		calls[2].Finish()
		MustEqual(t, "connections", SimConnsOf(n.StartMany("a", 3)...), []int{1, 2, 3})
	}, H2, H2C)
}

func TestPoolSharesByAddress(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		defaultPort := map[string]string{"http": "80", "https": "443"}[n.Mode.Scheme()]
		for _, step := range []struct {
			authority string
			conn      int
		}{
			{"a.example.test", 1},
			{"a.example.test:" + defaultPort, 1},
			{"a.example.test/other/path?q", 1},
			{"a.example.test:8001", 2},
			{"b.example.test", 3},
			{"a.example.test", 1},
		} {
			req := NewRequest(t, http.MethodGet, n.Mode.Scheme()+"://"+step.authority, nil)
			MustEqual(t, "connection for "+step.authority, n.Launch(req).Finish(), step.conn)
		}
	})
}

func TestPoolSharesPlainProxyConnsByCredentials(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.Proxy = func(r *http.Request) (*url.URL, error) {
			if via := r.Header.Get("Via-Proxy"); via != "" {
				return url.Parse(via)
			}
			return nil, nil
		}
		for _, step := range []struct {
			host, proxy string
			conn        int
		}{
			{"a", "http://proxy.test:3128", 1},
			{"b", "http://proxy.test:3128", 1},
			{"a", "http://ann:one@proxy.test:3128", 2},
			{"a", "http://ann:two@proxy.test:3128", 3},
			{"b", "http://ann:one@proxy.test:3128", 2},
			{"a", "http://other.test:3128", 4},
			{"a", "", 5},
		} {
			req := n.Request(step.host)
			req.Header.Set("Via-Proxy", step.proxy)
			MustEqual(t, "connection for "+step.host+" via "+step.proxy, n.Launch(req).Finish(), step.conn)
		}
		if table := n.Transport.Stats().String(); strings.Contains(table, "ann") {
			t.Errorf("Stats shows the proxy's credentials:\n%s", table)
		}
	}, H1)
}

func TestPoolKeepsUpgradeRequestsApart(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		MustEqual(t, "connection", n.Get("a"), 1)
		req := n.Request("a")
		req.Header.Set("Connection", "upgrade")
		req.Header.Set("Upgrade", "echo")
		MustEqual(t, "connection of the upgrade request", n.Launch(req).Finish(), 2)
		MustEqual(t, "connection", n.Get("a"), 1)
	}, HTTPS1)
}

func TestPoolQueueIsFirstInFirstOut(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 2
		calls := n.StartMany("a", 5)
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 2, 0, 0, 0})
		calls[1].Finish()
		calls = append(calls, n.Start("a"))
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 2, 2, 0, 0, 0})
		calls[0].Finish()
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 2, 2, 1, 0, 0})
		calls[3].Finish()
		calls[2].Finish()
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 2, 2, 1, 1, 2})
		n.FinishAll(calls[4:])
		MustEqual(t, "dials", len(n.Dialled()), 2)
	})
}

func TestPoolLimitIsPerHost(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		MustEqual(t, "connections", SimConnsOf(n.Start("a"), n.Start("a"), n.Start("b")), []int{1, 0, 2})
	})
}

func TestPoolLimitCountsDials(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 2
		n.DialDelay = func(int) time.Duration { return 5 * time.Second }
		calls := n.StartMany("a", 6)
		n.Sleep(20 * time.Second)
		n.FinishAll(calls)
		MustEqual(t, "dials", len(n.Dialled()), 2)
	})
}

func TestPoolWaiterLeavesQueue(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		running, cancelled := n.Start("a"), n.Start("a")
		expiring, patient := n.Launch(n.Request("a").WithContext(ctx)), n.Start("a")

		cancelled.Abandon()
		expiring.Fails(context.DeadlineExceeded)
		MustEqual(t, "waiting", n.Transport.Stats().Total.Waiting, 1)
		running.Finish()
		patient.Finish()
		MustEqual(t, "connections", SimConnsOf(running, cancelled, expiring, patient), []int{1, 0, 0, 1})
	})
}

func TestPoolQueueFull(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost, n.Transport.MaxQueuedPerHost = 1, 2
		calls := n.StartMany("a", 3)
		n.WantRefused("a", sluice.ErrQueueFull)
		n.Get("b")

		calls[1].Abandon()
		late := n.Start("a")
		n.WantRefused("a", sluice.ErrQueueFull)
		n.FinishAll([]*SimCall{calls[0], calls[2], late})
	})
}

func TestPoolQueueLimitSparesRequestsWithADial(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost, n.Transport.MaxQueuedPerHost = 4, 1
		n.DialDelay = func(int) time.Duration { return 100 * time.Millisecond }
		n.FinishAll(n.StartMany("a", 5))
	})
}

func TestPoolQueueLimitBoundsTheWaitForDials(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxQueuedPerHost = 3
		n.DialDelay = func(int) time.Duration { return 100 * time.Millisecond }
		calls := n.StartMany("a", 3)
		n.WantRefused("a", sluice.ErrQueueFull)
		n.FinishAll(calls)
	})
}

func TestPoolDialsReplacementForWaiter(t *testing.T) {
	for name, lose := range map[string]func(*SimNet, *SimCall){
		"server says close": func(n *SimNet, c *SimCall) {
			n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
			c.Finish()
		},
		"server hangs up": func(n *SimNet, c *SimCall) {
			n.HangUp(c.On())
			if c.Result() == nil {
				n.T.Error("a POST survived the loss of its connection")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
				n.Transport.MaxConnsPerHost = 1
				running := n.Launch(NewRequest(t, http.MethodPost, n.URL("a"), nil))
				waiters := n.StartMany("a", 2)
				lose(n, running)
				waiters[0].Finish()
				waiters[1].Finish()
				if name == "server hangs up" {
					MustEqual(t, "connections", SimConnsOf(waiters...), []int{2, 2})
				}
			})
		})
	}
}

func TestPoolLongStreamOnDrainingConnDoesNotBlockHost(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
		watch := n.Start("a")
		n.Get("a") // brings a GOAWAY
		n.Respond = nil
		waiter := n.Start("a")
		n.Sleep(499 * time.Millisecond)
		n.WantOpen(1)
		n.Sleep(2 * time.Millisecond)
		MustEqual(t, "connections", []int{waiter.Finish(), watch.Finish()}, []int{2, 1})
		n.WantOpen(2)
	}, H2, H2C)
}

func TestPoolCancelFreesPlaceForWaiter(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		running, waiter := n.Start("a"), n.Start("a")
		running.Abandon()
		want := 2 // only HTTP/2 can cancel a request and keep the connection
		if n.Mode.IsHTTP2() {
			want = 1
		}
		MustEqual(t, "connection", waiter.Finish(), want)
		n.WantOpen(want)
	})
}

func TestPoolFailedDialsStrandNoWaiter(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.MaxConnsPerHost = 1
		n.SetFault(IPA, SimRefuses)
		n.DialDelay = func(int) time.Duration { return 10 * time.Millisecond }
		for _, c := range n.StartMany("a", 5) {
			c.Fails(syscall.ECONNREFUSED)
		}
		n.SetFault(IPA, SimHealthy)
		n.Get("a")
	})
}

func TestPoolWaiterTakesFreedConnBeforeItsDial(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		n.DialDelay = func(nth int) time.Duration { return time.Duration(nth-1) * 100 * time.Millisecond }
		running, waiter := n.Start("a"), n.Start("a")
		running.Finish()
		MustEqual(t, "the waiter's connection", waiter.On(), 1)
		n.Sleep(time.Second)
		MustEqual(t, "the next request's connection", n.Get("a"), 2)
		MustEqual(t, "dials", len(n.Dialled()), 2)
	})
}

func TestPoolKeepsConnOfSmallUnreadBody(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Write(make([]byte, 100<<10)) }
		ctx, cancel := context.WithCancel(t.Context())
		Send(t, &http.Client{Transport: n.Transport}, n.Request("a").WithContext(ctx)).Body.Close()
		cancel()
		n.Sleep(time.Second)
		MustEqual(t, "connection", n.Get("a"), 1)
	})
}

func TestPoolIsNotHeldUpByEndlessBody(t *testing.T) {
	for name, pause := range map[string]time.Duration{"flood": 0, "trickle": 10 * time.Millisecond, "stall": time.Hour} {
		t.Run(name, func(t *testing.T) {
			EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
				n.Transport.MaxConnsPerHost = 1
				n.Respond = func(w http.ResponseWriter, r *http.Request) {
					for r.URL.Path == "/endless" && r.Context().Err() == nil {
						w.Write(make([]byte, 1024))
						w.(http.Flusher).Flush()
						select {
						case <-time.After(pause):
						case <-r.Context().Done():
						}
					}
				}
				res := Send(t, &http.Client{Transport: n.Transport}, NewRequest(t, http.MethodGet, n.URL("a")+"/endless", nil))
				waiter := n.Start("a")

				var closed atomic.Bool
				go func() {
					res.Body.Close()
					closed.Store(true)
				}()
				synctest.Wait()
				MustEqual(t, "Close has returned", closed.Load(), true)
				n.Sleep(100 * time.Millisecond)
				MustEqual(t, "the waiter is served", waiter.On() != 0, true)
				waiter.Finish()
			})
		})
	}
}

// On real sockets, with cancels landing in every phase, the limit holds and
// every connection finds its way back.
func TestPoolLimitHoldsUnderLoad(t *testing.T) {
	const limit, callers, rounds = 3, 16, 30
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, "xxxxxxxxxxxxxxxxxxxx") && !m.IsHTTP2() {
				w.Header().Set("Connection", "close")
			}
			io.WriteString(w, r.URL.Path)
		})
		f.Transport.MaxConnsPerHost = limit
		var group sync.WaitGroup
		for caller := range callers {
			group.Go(func() {
				for round := range rounds {
					ctx, cancel := context.WithCancel(t.Context())
					cancels := (caller+round)%7 == 0
					if cancels {
						time.AfterFunc(time.Duration(round)*20*time.Microsecond, cancel)
					}
					path := "/" + strings.Repeat("y", caller) + strings.Repeat("x", round)
					body, err := Fetch(f.Client, Must(http.NewRequestWithContext(ctx, http.MethodGet, f.URL+path, nil)))
					cancel()
					if body != path && !(cancels && errors.Is(err, context.Canceled)) {
						t.Errorf("GET %s = %q, %v", path, body, err)
					}
					if c := f.Transport.Stats().Total; openConns(c)+c.Dialing > limit {
						t.Errorf("over the limit of %d: %+v", limit, c)
					}
				}
			})
		}
		group.Wait()
		Eventually(t, "every connection to come back", func() bool {
			c := f.Transport.Stats().Total
			return c.Streams == 0 && c.Waiting == 0 && openConns(c) == c.HTTP1.Idle+c.HTTP2.Idle
		})
	})
}

func TestPoolRejectsNonsensicalSettings(t *testing.T) {
	for problem, set := range map[string]func(*SimNet){
		"MaxConnLifetime":    func(n *SimNet) { n.Transport.MaxConnLifetime = -time.Second },
		"MaxRequestsPerHost": func(n *SimNet) { n.Transport.MaxRequestsPerHost = -1 },
		"DNSCacheTTL is":     func(n *SimNet) { n.Transport.DNSCacheTTL = -1 },
		"DNSCacheTTL with":   func(n *SimNet) { n.Transport.DNSCacheTTL, n.Transport.Resolver = time.Minute, nil },
		"BodyIdleTimeout":    func(n *SimNet) { n.Transport.BodyIdleTimeout = -time.Second },
		"MaxQueuedPerHost":   func(n *SimNet) { n.Transport.MaxConnsPerHost, n.Transport.MaxQueuedPerHost = 1, -1 },
		"Decoders":           func(n *SimNet) { n.Transport.Decoders = []sluice.Decoder{{Encoding: "br"}} },
		"Resolver":           func(n *SimNet) { n.Transport.Balance, n.Transport.Resolver = true, nil },
		"DialTLSContext":     func(n *SimNet) { n.Transport.Balance, n.Transport.DialTLSContext = true, n.Dial },
		"DialTLSContext would bypass": func(n *SimNet) {
			n.Transport.DialContext = nil
			n.Transport.DialTLSContext = n.Dial
			n.Transport.Dialer = &net.Dialer{ControlContext: func(context.Context, string, string, syscall.RawConn) error { return nil }}
		},
		"Control": func(n *SimNet) {
			n.Transport.Dialer = &net.Dialer{Control: func(string, string, syscall.RawConn) error { return nil }}
		},
	} {
		t.Run(problem, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				set(n)
				for _, err := range []error{n.Refusal("a"), n.Refusal("a"), n.Transport.Preconnect(t.Context(), n.URL("a"), 1)} {
					if err == nil || !strings.Contains(err.Error(), problem) {
						t.Errorf("got %v, want an error that names %s", err, problem)
					}
				}
				n.WantDials(0)
			}, H1, H2)
		})
	}
}
