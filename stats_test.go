package sluice_test

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
)

func openConns(c sluice.Counts) int {
	return c.HTTP1.Active + c.HTTP1.Idle + c.HTTP1.Draining + c.HTTP2.Active + c.HTTP2.Idle + c.HTTP2.Draining
}

// withConns returns c with conns filed under the network's protocol.
func (n *simNet) withConns(conns sluice.ConnCounts, c sluice.Counts) sluice.Counts {
	if n.m.isHTTP2() {
		c.HTTP2 = conns
	} else {
		c.HTTP1 = conns
	}
	return c
}

func TestStatsOfUnusedTransport(t *testing.T) {
	tr := new(sluice.Transport)
	mustEqual(t, "stats", tr.Stats(), sluice.Stats{})
	if text := string(must(json.Marshal(tr.Stats()))); strings.Contains(text, "null") {
		t.Errorf("the JSON holds a null: %s", text)
	}
	// Asking must not freeze the settings.
	tr.MaxConnLifetime = -1
	if err := tr.Preconnect(t.Context(), "http://"+ipA, 0); err == nil {
		t.Error("a setting made after Stats was ignored")
	}
}

func TestStatsFollowAHost(t *testing.T) {
	eachSimWith(t, simStreamLimit(1), func(t *testing.T, n *simNet) {
		want := func(when string, conns sluice.ConnCounts, c sluice.Counts) {
			t.Helper()
			c = n.withConns(conns, c)
			mustEqual(t, when, n.tr.Stats(), sluice.Stats{Total: c, Hosts: map[string]sluice.Counts{n.url("a"): c}})
		}
		const dial = 100 * time.Millisecond
		n.tr.MaxConnsPerHost = 1
		n.dialsTake(dial)

		first := n.start("a")
		want("dialling", sluice.ConnCounts{}, sluice.Counts{Dialing: 1, Waiting: 1, Dials: 1})
		n.sleep(dial)
		second := n.start("a")
		want("one running and one queued", sluice.ConnCounts{Active: 1},
			sluice.Counts{Streams: 1, Waiting: 1, Waits: 1, WaitTime: dial, Dials: 1})
		n.sleep(time.Second)
		first.finish()
		second.finish()
		n.get("a")
		done := sluice.Counts{Waits: 2, WaitTime: dial + time.Second, Dials: 1, Reuses: 2}
		want("idle", sluice.ConnCounts{Idle: 1}, done)

		n.tr.CloseIdleConnections()
		synctest.Wait()
		done.Closes = simCloses{sluice.CloseByClient: 1}
		mustEqual(t, "forgotten", n.tr.Stats(), sluice.Stats{Total: done})
	})
}

func TestStatsAddHostsUp(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		n.get("a")
		n.start("b")
		mustEqual(t, "stats", n.tr.Stats(), sluice.Stats{
			Total: n.withConns(sluice.ConnCounts{Active: 1, Idle: 1}, sluice.Counts{Streams: 1, Waits: 2, Dials: 2, Reuses: 1}),
			Hosts: map[string]sluice.Counts{
				n.url("a"): n.withConns(sluice.ConnCounts{Idle: 1}, sluice.Counts{Waits: 1, Dials: 1, Reuses: 1}),
				n.url("b"): n.withConns(sluice.ConnCounts{Active: 1}, sluice.Counts{Streams: 1, Waits: 1, Dials: 1}),
			},
		})
	})
}

func TestStatsCountDrainingConnsAndStreams(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
		calls := n.startMany("a", 3)
		calls[0].finish() // brings a GOAWAY
		total := n.tr.Stats().Total
		mustEqual(t, "connections", total.HTTP2, sluice.ConnCounts{Draining: 1})
		mustEqual(t, "streams", total.Streams, 2)
		n.finishAll(calls[1:])
		n.wantCloses(simCloses{sluice.CloseByServer: 1})
	}, h2, h2c)
}

func TestStatsCountRetries(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		c := n.start("a")
		n.hangUp(1)
		mustEqual(t, "connection", c.finish(), 2)
		mustEqual(t, "retries", n.tr.Stats().Total.Retries, 1)
	})
}

func TestStatsAreASnapshot(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		n.tr.CloseIdleConnections()
		n.tr.Stats().Total.Closes[sluice.CloseByClient] = 99
		n.wantCloses(simCloses{sluice.CloseByClient: 1})
	}, h1)
}

func TestStatsGiveCloseReasons(t *testing.T) {
	http1 := []mode{h1, https1}
	for name, tc := range map[string]struct {
		modes  []mode
		reason sluice.CloseReason
		play   func(*simNet)
	}{
		"Connection close": {nil, sluice.CloseByServer, func(n *simNet) {
			n.respond = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }
			n.get("a")
		}},
		"Keep-Alive timeout": {http1, sluice.CloseIdleTimeout, func(n *simNet) {
			n.sendKeepAlive("timeout=1")
			n.get("a")
		}},
		"Request.Close": {nil, sluice.CloseByClient, func(n *simNet) {
			req := n.request("a")
			req.Close = true
			n.launch(req).finish()
		}},
		"DisableKeepAlives": {nil, sluice.CloseByClient, func(n *simNet) {
			n.tr.DisableKeepAlives = true
			n.get("a")
		}},
		"Close": {nil, sluice.CloseByClient, func(n *simNet) {
			n.start("a")
			n.tr.Close()
		}},
		"Shutdown": {nil, sluice.CloseByClient, func(n *simNet) {
			n.get("a")
			n.shutdown(n.t.Context())
		}},
		"cancel": {http1, sluice.CloseAborted, func(n *simNet) { n.start("a").abandon() }},
		"timeout": {http1, sluice.CloseAborted, func(n *simNet) {
			n.tr.ResponseHeaderTimeout = time.Second
			n.start("a").result()
		}},
		"unread body": {http1, sluice.CloseAborted, func(n *simNet) {
			n.respond = serveUnfinished(nil)
			send(n.t, &http.Client{Transport: n.tr}, n.request("a")).Body.Close()
		}},
		"garbage": {nil, sluice.CloseBroken, func(n *simNet) {
			c := n.start("a")
			io.WriteString(n.conn(1).server, strings.Repeat("garbage\r\n", 8))
			c.result()
		}},
		"unanswered ping": {[]mode{h2c}, sluice.CloseUnresponsive, func(n *simNet) {
			n.tr.HTTP2 = &http.HTTP2Config{SendPingTimeout: time.Second, PingTimeout: time.Second}
			n.setFault(ipA, simMute)
			n.start("a").result()
		}},
		"upgrade": {http1, sluice.CloseUpgraded, func(n *simNet) {
			n.respond = func(w http.ResponseWriter, _ *http.Request) {
				c, _, _ := http.NewResponseController(w).Hijack()
				defer c.Close()
				io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
			}
			req := n.request("a")
			req.Header.Set("Connection", "upgrade")
			req.Header.Set("Upgrade", "echo")
			n.launch(req).finish()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				tc.play(n)
				n.sleep(time.Second)
				n.wantCloses(simCloses{tc.reason: 1})
				n.wantOpen()
				events := n.seen()
				mustEqual(t, "events", len(events), 2)
				mustEqual(t, "the event's reason", events[1].Reason, tc.reason)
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
		Closes: simCloses{sluice.CloseIdleTimeout: 16, sluice.CloseIdleLimit: 17},
	},
	Hosts: map[string]sluice.Counts{
		"https://b.test:443": {HTTP2: sluice.ConnCounts{Idle: 1}},
		"http://a.test:80":   {HTTP1: sluice.ConnCounts{Active: 1}, Streams: 1},
	},
}

func TestStatsString(t *testing.T) {
	mustEqual(t, "table", sampleStats.String(), strings.Join([]string{
		"host                h1  h2  active  idle  draining  dialing  streams  waiting  waited  dials  failed  reuses  retries  leaks  closes",
		"http://a.test:80    1   0   1       0     0         0        1        0        0s      0      0       0       0        0      -",
		"https://b.test:443  0   1   0       1     0         0        0        0        0s      0      0       0       0        0      -",
		"total               7   70  11      22    44        3        5        6        1.5s    9      12      13      14       15     idle_limit=17 idle_timeout=16",
		"",
	}, "\n"))
}

func TestStatsJSON(t *testing.T) {
	mustEqual(t, "JSON", string(must(json.Marshal(sluice.Stats{Total: sampleStats.Total, Hosts: map[string]sluice.Counts{}}))),
		`{"total":{"http1":{"active":1,"idle":2,"draining":4},"http2":{"active":10,"idle":20,"draining":40},`+
			`"dialing":3,"streams":5,"waiting":6,"waits":8,"wait_time_ns":1500000000,"dials":9,"dial_failures":12,`+
			`"reuses":13,"retries":14,"leaks":15,"closes":{"idle_limit":17,"idle_timeout":16}},"hosts":{}}`)
	var back sluice.Stats
	if err := json.Unmarshal(must(json.Marshal(sampleStats)), &back); err != nil {
		t.Fatal(err)
	}
	mustEqual(t, "round trip", back, sampleStats)
}

// seen returns what OnConnEvent has been told.
func (n *simNet) seen() []sluice.ConnEvent {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.events)
}

func TestConnEvents(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		const dial = 100 * time.Millisecond
		n.tr.IdleConnTimeout = time.Minute
		n.dialsTake(dial)
		n.dns.set(simHost("dead"), ipB)
		n.setFault(ipB, simRefuses)
		n.get("a")
		n.get("a")
		n.start("dead").fails(syscall.ECONNREFUSED)
		n.sleep(time.Hour)

		events, remote := n.seen(), n.conn(1).RemoteAddr()
		for i, e := range events {
			if errors.Is(e.Err, syscall.ECONNREFUSED) {
				events[i].Err = syscall.ECONNREFUSED
			}
		}
		mustEqual(t, "events", events, []sluice.ConnEvent{
			{Kind: sluice.ConnOpened, Host: n.url("a"), RemoteAddr: remote, Protocol: n.m.proto(), Duration: dial},
			{Kind: sluice.DialFailed, Host: n.url("dead"), Duration: dial, Err: syscall.ECONNREFUSED},
			{Kind: sluice.ConnClosed, Host: n.url("a"), RemoteAddr: remote, Protocol: n.m.proto(), Duration: time.Minute, Reason: sluice.CloseIdleTimeout},
		})
	})
}

func TestConnEventHookMayUseTheTransport(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		record := n.tr.OnConnEvent
		n.tr.OnConnEvent = func(e sluice.ConnEvent) {
			n.tr.Stats()
			if e.Kind == sluice.ConnClosed {
				n.tr.CloseIdleConnections()
			}
			record(e)
		}
		n.get("a")
		n.get("b")
		n.hangUp(1)
		n.sleep(3 * time.Second)
		n.wantOpen()
		mustEqual(t, "events", len(n.seen()), 4)
	})
}
