package sluice_test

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
)

func TestPoolReusesMostRecentHTTP1Conn(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		calls := n.startMany("a", 3)
		calls[2].finish()
		calls[0].finish()
		calls[1].finish()
		mustEqual(t, "connections", simConnsOf(n.startMany("a", 3)...), simConnsOf(calls[1], calls[0], calls[2]))
	}, h1, https1)
}

func TestPoolReusesOldestHTTP2ConnWithRoom(t *testing.T) {
	eachSimWith(t, simStreamLimit(2), func(t *testing.T, n *simNet) {
		calls := n.startMany("a", 4)
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 1, 2, 2})
		calls[0].finish()
		calls[2].finish()
		mustEqual(t, "connections", simConnsOf(n.startMany("a", 3)...), []int{1, 2, 3})
	}, h2, h2c)
}

func TestPoolSharesByAddress(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		defaultPort := map[string]string{"http": "80", "https": "443"}[n.m.scheme()]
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
			req := newRequest(t, http.MethodGet, n.m.scheme()+"://"+step.authority, nil)
			mustEqual(t, "connection for "+step.authority, n.launch(req).finish(), step.conn)
		}
	})
}

func TestPoolSharesPlainProxyConnsByCredentials(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.Proxy = func(r *http.Request) (*url.URL, error) {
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
			req := n.request(step.host)
			req.Header.Set("Via-Proxy", step.proxy)
			mustEqual(t, "connection for "+step.host+" via "+step.proxy, n.launch(req).finish(), step.conn)
		}
		if table := n.tr.Stats().String(); strings.Contains(table, "ann") {
			t.Errorf("Stats shows the proxy's credentials:\n%s", table)
		}
	}, h1)
}

func TestPoolKeepsUpgradeRequestsApart(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		mustEqual(t, "connection", n.get("a"), 1)
		req := n.request("a")
		req.Header.Set("Connection", "upgrade")
		req.Header.Set("Upgrade", "websocket")
		mustEqual(t, "connection of the upgrade request", n.launch(req).finish(), 2)
		mustEqual(t, "connection", n.get("a"), 1)
	}, https1)
}

func TestPoolQueueIsFirstInFirstOut(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 2
		calls := n.startMany("a", 5)
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 2, 0, 0, 0})
		calls[1].finish()
		calls = append(calls, n.start("a"))
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 2, 2, 0, 0, 0})
		calls[0].finish()
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 2, 2, 1, 0, 0})
		calls[3].finish()
		calls[2].finish()
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 2, 2, 1, 1, 2})
		n.finishAll(calls[4:])
		mustEqual(t, "dials", len(n.dialled()), 2)
	})
}

func TestPoolLimitIsPerHost(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		mustEqual(t, "connections", simConnsOf(n.start("a"), n.start("a"), n.start("b")), []int{1, 0, 2})
	})
}

func TestPoolLimitCountsDials(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 2
		n.dialDelay = func(int) time.Duration { return 5 * time.Second }
		calls := n.startMany("a", 6)
		n.sleep(20 * time.Second)
		n.finishAll(calls)
		mustEqual(t, "dials", len(n.dialled()), 2)
	})
}

func TestPoolWaiterLeavesQueue(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		running, cancelled := n.start("a"), n.start("a")
		expiring, patient := n.launch(n.request("a").WithContext(ctx)), n.start("a")

		cancelled.abandon()
		expiring.fails(context.DeadlineExceeded)
		mustEqual(t, "waiting", n.tr.Stats().Total.Waiting, 1)
		running.finish()
		patient.finish()
		mustEqual(t, "connections", simConnsOf(running, cancelled, expiring, patient), []int{1, 0, 0, 1})
	})
}

// A simBody is a request body that counts its closes.
type simBody struct {
	io.Reader
	closes atomic.Int32
}

func (b *simBody) Close() error {
	b.closes.Add(1)
	return nil
}

// refusal returns the error of a POST that must fail at once, unsent and with its body closed.
func (n *simNet) refusal(name string) error {
	n.t.Helper()
	body := &simBody{Reader: strings.NewReader("payload")}
	c := n.launch(newRequest(n.t, http.MethodPost, n.url(name), body))
	mustEqual(n.t, "ended at once", c.ended(), true)
	mustEqual(n.t, "Unsent", sluice.Unsent(c.err), true)
	mustEqual(n.t, "closes of the body", body.closes.Load(), 1)
	return c.err
}

func (n *simNet) wantRefused(name string, want error) {
	n.t.Helper()
	if err := n.refusal(name); !errors.Is(err, want) {
		n.t.Fatalf("the request was refused with %v, want %v", err, want)
	}
}

func TestPoolQueueFull(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost, n.tr.MaxQueuedPerHost = 1, 2
		calls := n.startMany("a", 3)
		n.wantRefused("a", sluice.ErrQueueFull)
		n.get("b")

		calls[1].abandon()
		late := n.start("a")
		n.wantRefused("a", sluice.ErrQueueFull)
		n.finishAll([]*simCall{calls[0], calls[2], late})
	})
}

func TestPoolQueueLimitSparesRequestsWithADial(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost, n.tr.MaxQueuedPerHost = 4, 1
		n.dialDelay = func(int) time.Duration { return 100 * time.Millisecond }
		n.finishAll(n.startMany("a", 5))
	})
}

func TestPoolQueueLimitBoundsTheWaitForDials(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxQueuedPerHost = 3
		n.dialDelay = func(int) time.Duration { return 100 * time.Millisecond }
		calls := n.startMany("a", 3)
		n.wantRefused("a", sluice.ErrQueueFull)
		n.finishAll(calls)
	})
}

func TestPoolDialsReplacementForWaiter(t *testing.T) {
	for name, lose := range map[string]func(*simNet, *simCall){
		"server says close": func(n *simNet, c *simCall) {
			n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
			c.finish()
		},
		"server hangs up": func(n *simNet, c *simCall) {
			n.hangUp(c.on())
			if c.result() == nil {
				n.t.Error("a POST survived the loss of its connection")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
				n.tr.MaxConnsPerHost = 1
				running := n.launch(newRequest(t, http.MethodPost, n.url("a"), nil))
				waiters := n.startMany("a", 2)
				lose(n, running)
				waiters[0].finish()
				waiters[1].finish()
				if name == "server hangs up" {
					mustEqual(t, "connections", simConnsOf(waiters...), []int{2, 2})
				}
			})
		})
	}
}

func TestPoolLongStreamOnDrainingConnDoesNotBlockHost(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
		watch := n.start("a")
		n.get("a") // brings a GOAWAY
		n.respond = nil
		waiter := n.start("a")
		n.sleep(499 * time.Millisecond)
		n.wantOpen(1)
		n.sleep(2 * time.Millisecond)
		mustEqual(t, "connections", []int{waiter.finish(), watch.finish()}, []int{2, 1})
		n.wantOpen(2)
	}, h2, h2c)
}

func TestPoolCancelFreesPlaceForWaiter(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		running, waiter := n.start("a"), n.start("a")
		running.abandon()
		want := 2 // only HTTP/2 can cancel a request and keep the connection
		if n.m.isHTTP2() {
			want = 1
		}
		mustEqual(t, "connection", waiter.finish(), want)
		n.wantOpen(want)
	})
}

func TestPoolFailedDialsStrandNoWaiter(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.MaxConnsPerHost = 1
		n.setFault(ipA, simRefuses)
		n.dialDelay = func(int) time.Duration { return 10 * time.Millisecond }
		for _, c := range n.startMany("a", 5) {
			c.fails(syscall.ECONNREFUSED)
		}
		n.setFault(ipA, simHealthy)
		n.get("a")
	})
}

func TestPoolWaiterTakesFreedConnBeforeItsDial(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		n.dialDelay = func(nth int) time.Duration { return time.Duration(nth-1) * 100 * time.Millisecond }
		running, waiter := n.start("a"), n.start("a")
		running.finish()
		mustEqual(t, "the waiter's connection", waiter.on(), 1)
		n.sleep(time.Second)
		mustEqual(t, "the next request's connection", n.get("a"), 2)
		mustEqual(t, "dials", len(n.dialled()), 2)
	})
}

func TestPoolKeepsConnOfSmallUnreadBody(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Write(make([]byte, 100<<10)) }
		ctx, cancel := context.WithCancel(t.Context())
		send(t, &http.Client{Transport: n.tr}, n.request("a").WithContext(ctx)).Body.Close()
		cancel()
		n.sleep(time.Second)
		mustEqual(t, "connection", n.get("a"), 1)
	})
}

func TestPoolIsNotHeldUpByEndlessBody(t *testing.T) {
	for name, pause := range map[string]time.Duration{"flood": 0, "trickle": 10 * time.Millisecond, "stall": time.Hour} {
		t.Run(name, func(t *testing.T) {
			eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
				n.tr.MaxConnsPerHost = 1
				n.respond = func(w http.ResponseWriter, r *http.Request) {
					for r.URL.Path == "/endless" && r.Context().Err() == nil {
						w.Write(make([]byte, 1024))
						w.(http.Flusher).Flush()
						select {
						case <-time.After(pause):
						case <-r.Context().Done():
						}
					}
				}
				res := send(t, &http.Client{Transport: n.tr}, newRequest(t, http.MethodGet, n.url("a")+"/endless", nil))
				waiter := n.start("a")

				var closed atomic.Bool
				go func() {
					res.Body.Close()
					closed.Store(true)
				}()
				synctest.Wait()
				mustEqual(t, "Close has returned", closed.Load(), true)
				n.sleep(100 * time.Millisecond)
				mustEqual(t, "the waiter is served", waiter.on() != 0, true)
				waiter.finish()
			})
		})
	}
}

// On real sockets, with cancels landing in every phase, the limit holds and
// every connection finds its way back.
func TestPoolLimitHoldsUnderLoad(t *testing.T) {
	const limit, callers, rounds = 3, 16, 30
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, "xxxxxxxxxxxxxxxxxxxx") && !m.isHTTP2() {
				w.Header().Set("Connection", "close")
			}
			io.WriteString(w, r.URL.Path)
		})
		f.tr.MaxConnsPerHost = limit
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
					body, err := fetch(f.client, must(http.NewRequestWithContext(ctx, http.MethodGet, f.url+path, nil)))
					cancel()
					if body != path && !(cancels && errors.Is(err, context.Canceled)) {
						t.Errorf("GET %s = %q, %v", path, body, err)
					}
					if c := f.tr.Stats().Total; openConns(c)+c.Dialing > limit {
						t.Errorf("over the limit of %d: %+v", limit, c)
					}
				}
			})
		}
		group.Wait()
		eventually(t, "every connection to come back", func() bool {
			c := f.tr.Stats().Total
			return c.Streams == 0 && c.Waiting == 0 && openConns(c) == c.HTTP1.Idle+c.HTTP2.Idle
		})
	})
}

func TestPoolRejectsNonsensicalSettings(t *testing.T) {
	for problem, set := range map[string]func(*simNet){
		"MaxConnLifetime":  func(n *simNet) { n.tr.MaxConnLifetime = -time.Second },
		"BodyIdleTimeout":  func(n *simNet) { n.tr.BodyIdleTimeout = -time.Second },
		"MaxQueuedPerHost": func(n *simNet) { n.tr.MaxConnsPerHost, n.tr.MaxQueuedPerHost = 1, -1 },
		"Protocols":        func(n *simNet) { n.tr.Protocols = new(http.Protocols) },
		"Decoders":         func(n *simNet) { n.tr.Decoders = []sluice.Decoder{{Encoding: "br"}} },
		"Resolver":         func(n *simNet) { n.tr.Balance, n.tr.Resolver = true, nil },
		"DialTLSContext":   func(n *simNet) { n.tr.Balance, n.tr.DialTLSContext = true, n.dial },
		"Control": func(n *simNet) {
			n.tr.Dialer = &net.Dialer{Control: func(string, string, syscall.RawConn) error { return nil }}
		},
	} {
		t.Run(problem, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				set(n)
				for _, err := range []error{n.refusal("a"), n.refusal("a"), n.tr.Preconnect(t.Context(), n.url("a"), 1)} {
					if err == nil || !strings.Contains(err.Error(), problem) {
						t.Errorf("got %v, want an error that names %s", err, problem)
					}
				}
				n.wantDials(0)
			}, h1, h2)
		})
	}
}
