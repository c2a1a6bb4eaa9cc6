package pool_test

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func openConns(c sluice.Counts) int {
	return c.HTTP1.Active + c.HTTP1.Idle + c.HTTP1.Draining + c.HTTP2.Active + c.HTTP2.Idle + c.HTTP2.Draining
}

func TestStatsOfUnusedTransport(t *testing.T) {
	tr := new(sluice.Transport)
	MustEqual(t, "stats", tr.Stats(), sluice.Stats{})
	if text := string(Must(json.Marshal(tr.Stats()))); strings.Contains(text, "null") {
		t.Errorf("the JSON holds a null: %s", text)
	}
	// Asking must not freeze the settings.
	tr.MaxConnLifetime = -1
	if err := tr.Preconnect(t.Context(), "http://"+IPA, 0); err == nil {
		t.Error("a setting made after Stats was ignored")
	}
}

func TestStatsFollowAHost(t *testing.T) {
	EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
		want := func(when string, conns sluice.ConnCounts, c sluice.Counts) {
			t.Helper()
			c = n.WithConns(conns, c)
			MustEqual(t, when, n.Transport.Stats(), sluice.Stats{Total: c, Hosts: map[string]sluice.Counts{n.URL("a"): c}})
		}
		const dial = 100 * time.Millisecond
		n.Transport.MaxConnsPerHost = 1
		n.DialsTake(dial)

		first := n.Start("a")
		want("dialling", sluice.ConnCounts{}, sluice.Counts{Dialing: 1, Waiting: 1, Dials: 1})
		n.Sleep(dial)
		second := n.Start("a")
		want("one running and one queued", sluice.ConnCounts{Active: 1},
			sluice.Counts{Streams: 1, Waiting: 1, Waits: 1, WaitTime: dial, Dials: 1})
		n.Sleep(time.Second)
		first.Finish()
		second.Finish()
		n.Get("a")
		done := sluice.Counts{Waits: 2, WaitTime: dial + time.Second, Dials: 1, Reuses: 2}
		want("idle", sluice.ConnCounts{Idle: 1}, done)

		n.Transport.CloseIdleConnections()
		synctest.Wait()
		done.Closes = SimCloses{sluice.CloseByClient: 1}
		MustEqual(t, "forgotten", n.Transport.Stats(), sluice.Stats{Total: done})
	})
}

func TestStatsAddHostsUp(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Get("a")
		n.Start("b")
		MustEqual(t, "stats", n.Transport.Stats(), sluice.Stats{
			Total: n.WithConns(sluice.ConnCounts{Active: 1, Idle: 1}, sluice.Counts{Streams: 1, Waits: 2, Dials: 2, Reuses: 1}),
			Hosts: map[string]sluice.Counts{
				n.URL("a"): n.WithConns(sluice.ConnCounts{Idle: 1}, sluice.Counts{Waits: 1, Dials: 1, Reuses: 1}),
				n.URL("b"): n.WithConns(sluice.ConnCounts{Active: 1}, sluice.Counts{Streams: 1, Waits: 1, Dials: 1}),
			},
		})
	})
}

func TestStatsCountDrainingConnsAndStreams(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
		calls := n.StartMany("a", 3)
		calls[0].Finish() // brings a GOAWAY
		total := n.Transport.Stats().Total
		MustEqual(t, "connections", total.HTTP2, sluice.ConnCounts{Draining: 1})
		MustEqual(t, "streams", total.Streams, 2)
		n.FinishAll(calls[1:])
		n.WantCloses(SimCloses{sluice.CloseByServer: 1})
	}, H2, H2C)
}

func TestStatsCountRetries(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		c := n.Start("a")
		n.HangUp(1)
		MustEqual(t, "connection", c.Finish(), 2)
		MustEqual(t, "retries", n.Transport.Stats().Total.Retries, 1)
	})
}

func TestStatsAreASnapshot(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Transport.CloseIdleConnections()
		n.Transport.Stats().Total.Closes[sluice.CloseByClient] = 99
		n.WantCloses(SimCloses{sluice.CloseByClient: 1})
	}, H1)
}

func TestStatsGiveCloseReasons(t *testing.T) {
	http1 := []Mode{H1, HTTPS1}
	for name, tc := range map[string]struct {
		modes  []Mode
		reason sluice.CloseReason
		play   func(*SimNet)
	}{
		"Connection close": {nil, sluice.CloseByServer, func(n *SimNet) {
			n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
			n.Get("a")
		}},
		"Keep-Alive timeout": {http1, sluice.CloseIdleTimeout, func(n *SimNet) {
			n.SendKeepAlive("timeout=1")
			n.Get("a")
		}},
		"Request.Close": {nil, sluice.CloseByClient, func(n *SimNet) {
			req := n.Request("a")
			req.Close = true
			n.Launch(req).Finish()
		}},
		"DisableKeepAlives": {nil, sluice.CloseByClient, func(n *SimNet) {
			n.Transport.DisableKeepAlives = true
			n.Get("a")
		}},
		"Close": {nil, sluice.CloseByClient, func(n *SimNet) {
			n.Start("a")
			n.Transport.Close()
		}},
		"Shutdown": {nil, sluice.CloseByClient, func(n *SimNet) {
			n.Get("a")
			n.Shutdown(n.T.Context())
		}},
		"cancel": {http1, sluice.CloseAborted, func(n *SimNet) { n.Start("a").Abandon() }},
		"timeout": {http1, sluice.CloseAborted, func(n *SimNet) {
			n.Transport.ResponseHeaderTimeout = time.Second
			n.Start("a").Result()
		}},
		"unread body": {http1, sluice.CloseAborted, func(n *SimNet) {
			n.Respond = ServeUnfinished(nil)
			Send(n.T, &http.Client{Transport: n.Transport}, n.Request("a")).Body.Close()
		}},
		"garbage": {nil, sluice.CloseBroken, func(n *SimNet) {
			c := n.Start("a")
			io.WriteString(n.Conn(1).Server, strings.Repeat("garbage\r\n", 8))
			c.Result()
		}},
		"unanswered ping": {[]Mode{H2C}, sluice.CloseUnresponsive, func(n *SimNet) {
			n.Transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: time.Second, PingTimeout: time.Second}
			n.SetFault(IPA, SimMute)
			n.Start("a").Result()
		}},
		"upgrade": {http1, sluice.CloseUpgraded, func(n *SimNet) {
			n.Respond = func(w http.ResponseWriter, _ *http.Request) {
				c, _, _ := http.NewResponseController(w).Hijack()
				defer c.Close()
				io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
			}
			req := n.Request("a")
			req.Header.Set("Connection", "upgrade")
			req.Header.Set("Upgrade", "echo")
			n.Launch(req).Finish()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			EachSim(t, func(t *testing.T, n *SimNet) {
				tc.play(n)
				n.Sleep(time.Second)
				n.WantCloses(SimCloses{tc.reason: 1})
				n.WantOpen()
				events := n.Seen()
				MustEqual(t, "events", len(events), 2)
				MustEqual(t, "the event's reason", events[1].Reason, tc.reason)
			}, tc.modes...)
		})
	}
}

var sampleStats = sluice.Stats{
	Total: sluice.Counts{
		HTTP1:   sluice.ConnCounts{Active: 1, Idle: 2, Draining: 4},
		HTTP2:   sluice.ConnCounts{Active: 10, Idle: 20, Draining: 40},
		Dialing: 3, Streams: 5, Waiting: 6, Waits: 8, WaitTime: 1500 * time.Millisecond,
		Dials: 9, DialFailures: 12, Reuses: 13, Retries: 14, Leaks: 15,
		Closes: SimCloses{sluice.CloseIdleTimeout: 16, sluice.CloseIdleLimit: 17},
	},
	Hosts: map[string]sluice.Counts{
		"https://b.test:443": {HTTP2: sluice.ConnCounts{Idle: 1}},
		"http://a.test:80":   {HTTP1: sluice.ConnCounts{Active: 1}, Streams: 1},
	},
}

func TestStatsString(t *testing.T) {
	MustEqual(t, "table", sampleStats.String(), strings.Join([]string{
		"host                h1  h2  active  idle  draining  dialing  streams  waiting  waited  dials  failed  reuses  retries  leaks  closes",
		"http://a.test:80    1   0   1       0     0         0        1        0        0s      0      0       0       0        0      -",
		"https://b.test:443  0   1   0       1     0         0        0        0        0s      0      0       0       0        0      -",
		"total               7   70  11      22    44        3        5        6        1.5s    9      12      13      14       15     idle_limit=17 idle_timeout=16",
		"",
	}, "\n"))
}

func TestStatsJSON(t *testing.T) {
	MustEqual(t, "JSON", string(Must(json.Marshal(sluice.Stats{Total: sampleStats.Total, Hosts: map[string]sluice.Counts{}}))),
		`{"total":{"http1":{"active":1,"idle":2,"draining":4},"http2":{"active":10,"idle":20,"draining":40},`+
			`"dialing":3,"streams":5,"waiting":6,"waits":8,"wait_time_ns":1500000000,"dials":9,"dial_failures":12,`+
			`"reuses":13,"retries":14,"leaks":15,"closes":{"idle_limit":17,"idle_timeout":16}},"hosts":{}}`)
	var back sluice.Stats
	if err := json.Unmarshal(Must(json.Marshal(sampleStats)), &back); err != nil {
		t.Fatal(err)
	}
	MustEqual(t, "round trip", back, sampleStats)
}

func TestConnEvents(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		const dial = 100 * time.Millisecond
		n.Transport.IdleConnTimeout = time.Minute
		n.DialsTake(dial)
		n.DNS.Set(SimHost("dead"), IPB)
		n.SetFault(IPB, SimRefuses)
		n.Get("a")
		n.Get("a")
		n.Start("dead").Fails(syscall.ECONNREFUSED)
		n.Sleep(time.Hour)

		events, remote := n.Seen(), n.Conn(1).RemoteAddr()
		for i, e := range events {
			if errors.Is(e.Err, syscall.ECONNREFUSED) {
				events[i].Err = syscall.ECONNREFUSED
			}
		}
		MustEqual(t, "events", events, []sluice.ConnEvent{
			{Kind: sluice.ConnOpened, Host: n.URL("a"), RemoteAddr: remote, Protocol: n.Mode.Proto(), Duration: dial},
			{Kind: sluice.DialFailed, Host: n.URL("dead"), RemoteAddr: net.TCPAddrFromAddrPort(netip.MustParseAddrPort(IPB + ":8000")), Duration: dial, Err: syscall.ECONNREFUSED},
			{Kind: sluice.ConnClosed, Host: n.URL("a"), RemoteAddr: remote, Protocol: n.Mode.Proto(), Duration: time.Minute, Reason: sluice.CloseIdleTimeout},
		})
	})
}

func TestConnEventHookMayUseTheTransport(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		record := n.Transport.OnConnEvent
		n.Transport.OnConnEvent = func(e sluice.ConnEvent) {
			n.Transport.Stats()
			if e.Kind == sluice.ConnClosed {
				n.Transport.CloseIdleConnections()
			}
			record(e)
		}
		n.Get("a")
		n.Get("b")
		n.HangUp(1)
		n.Sleep(3 * time.Second)
		n.WantOpen()
		MustEqual(t, "events", len(n.Seen()), 4)
	})
}
