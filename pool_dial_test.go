package sluice_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"
)

func (n *simNet) dialsTake(d time.Duration) {
	n.dialDelay = func(int) time.Duration { return d }
}

func (n *simNet) wantDials(want int) {
	n.t.Helper()
	mustEqual(n.t, "dials", len(n.dialled()), want)
}

// wantServed checks that every call has reached the server.
func (n *simNet) wantServed(calls []*simCall) {
	n.t.Helper()
	if conns := simConnsOf(calls...); slices.Contains(conns, 0) {
		n.t.Fatalf("some requests still wait; their connections are %v", conns)
	}
}

func TestColdBurstToHTTP2SharesOneDial(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(100 * time.Millisecond)
		calls := n.startMany("a", 50)
		n.sleep(101 * time.Millisecond)
		n.wantServed(calls)
		n.finishAll(calls)
		n.sleep(time.Minute)
		n.wantDials(1)
	}, h2, h2c)
}

func TestColdBurstToHTTP1DialsSideBySide(t *testing.T) {
	sideBySide := func(t *testing.T, n *simNet) {
		n.dialsTake(100 * time.Millisecond)
		calls := n.startMany("a", 8)
		n.wantDials(8)
		n.sleep(101 * time.Millisecond)
		n.wantServed(calls)
	}
	t.Run("clear text", func(t *testing.T) { eachSim(t, sideBySide, h1) })
	t.Run("HTTP2 off", func(t *testing.T) {
		eachSim(t, func(t *testing.T, n *simNet) {
			n.tr.ForceAttemptHTTP2 = false
			sideBySide(t, n)
		}, https1)
	})
	t.Run("DialTLSContext", func(t *testing.T) {
		eachSim(t, func(t *testing.T, n *simNet) {
			n.dialOwnTLS()
			sideBySide(t, n)
		}, https1)
	})
}

// dialOwnTLS makes the transport reach ipA through DialTLSContext.
func (n *simNet) dialOwnTLS() {
	n.tr.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		host, port, _ := net.SplitHostPort(addr)
		raw, err := n.dial(ctx, network, net.JoinHostPort(ipA, port))
		if err != nil {
			return nil, err
		}
		c := tls.Client(raw, &tls.Config{ServerName: host, RootCAs: testCA.roots, NextProtos: []string{"h2", "http/1.1"}})
		return c, c.HandshakeContext(ctx)
	}
}

func TestColdBurstFansOutOnceHostAnswersInHTTP1(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(100 * time.Millisecond)
		calls := n.startMany("a", 6)
		n.wantDials(1)
		n.sleep(101 * time.Millisecond)
		n.wantDials(6)
		n.sleep(100 * time.Millisecond)
		n.wantServed(calls)
		n.startMany("a", 3)
		n.wantDials(9)
	}, https1)
}

func TestSlowFirstDialDoesNotHoldTheOthers(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialDelay = func(nth int) time.Duration {
			if nth == 1 {
				return 10 * time.Second
			}
			return 0
		}
		calls := n.startMany("a", 6)
		n.sleep(499 * time.Millisecond)
		n.wantDials(1)
		n.sleep(2 * time.Millisecond)
		n.wantDials(2)
		n.wantServed(calls)
		n.finishAll(calls)

		// The slow dial's connection is needless by the time that it comes.
		n.sleep(10 * time.Second)
		n.wantOpen(1)
	}, h2, h2c)
}

func TestSlowDialsOfUnknownProtocolFanOut(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(5 * time.Second)
		calls := n.startMany("a", 6)
		n.sleep(999 * time.Millisecond)
		n.wantDials(2)
		n.sleep(2 * time.Millisecond)
		n.wantDials(6)
		n.sleep(5 * time.Second)
		n.wantServed(calls)
		if n.m.isHTTP2() {
			n.wantOpen(1)
		}
	}, https1, h2)
}

func TestSlowDialsOfKnownHTTP2StayFew(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(5 * time.Second)
		calls := n.startMany("a", 20)
		n.sleep(1999 * time.Millisecond)
		n.wantDials(4) // one for each 500 ms
		n.finishAll(calls)
		n.sleep(10 * time.Second)
		n.wantOpen(1)
	}, h2c)
}

func TestStreamLimitOpensOnlyTheConnsNeeded(t *testing.T) {
	eachSimWith(t, simStreamLimit(4), func(t *testing.T, n *simNet) {
		n.dialsTake(100 * time.Millisecond)
		calls := n.startMany("a", 18)
		n.sleep(201 * time.Millisecond)
		n.wantServed(calls)
		n.wantDials(5)

		calls = append(calls, n.startMany("a", 7)...)
		n.sleep(101 * time.Millisecond)
		n.wantServed(calls)
		n.wantDials(7)
		n.finishAll(calls)
		mustEqual(t, "retries", n.tr.Stats().Total.Retries, 0)
	}, h2, h2c)
}

func TestNewHTTP2ConnCarriesOneRequestUntilSettings(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.setFault(ipA, simMute)
		calls := n.startMany("a", 5)
		n.sleep(100 * time.Millisecond)
		c := n.tr.Stats().Total
		mustEqual(t, "streams and waiters", []int{c.Streams, c.Waiting}, []int{1, 4})

		n.listener.conns <- simServerConn{n.conn(1).server, 1}
		n.sleep(time.Millisecond)
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 1, 1, 1, 1})
	}, h2c)
}

func TestSharedDialFailureReachesEveryWaiter(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(100 * time.Millisecond)
		n.setFault(ipA, simRefuses)
		calls := n.startMany("a", 20)
		n.sleep(time.Second)
		for _, c := range calls {
			mustEqual(t, "ended", c.ended(), true)
			c.fails(syscall.ECONNREFUSED)
		}
	})
}

func TestDialOutlivesCancelledRequest(t *testing.T) {
	type key struct{}
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(100 * time.Millisecond)
		n.tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if ctx.Value(key{}) != "value" {
				t.Error("the dial's context lacks the request's values")
			}
			return n.dial(ctx, network, addr)
		}
		n.launch(n.request("a").WithContext(context.WithValue(t.Context(), key{}, "value"))).abandon()
		n.sleep(time.Second)
		n.wantOpen(1)
		mustEqual(t, "connection", n.get("a"), 1)
		n.wantDials(1)
	})
}

func TestAbandonedDialsAreFewAndEnd(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.setFault(ipA, simSilent)
		calls := n.startMany("a", 12)
		n.sleep(2 * time.Second)
		mustEqual(t, "dials in progress", n.pendingDials(), 12)
		for _, c := range calls {
			c.abandon()
		}
		mustEqual(t, "dials in progress", n.pendingDials(), 4)
		n.sleep(30*time.Second + time.Millisecond)
		mustEqual(t, "dials in progress", n.pendingDials(), 0)
		mustEqual(t, "hosts", n.tr.Stats().Hosts, nil)
	}, h1, https1, h2)
}

func TestAwaitedDialHasNoTimeLimitOfItsOwn(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.dialsTake(time.Minute)
		c := n.start("a")
		n.sleep(time.Minute)
		c.finish()
	})
}

// The host comes back while dials to it hang with nobody waiting.
func TestAbandonedDialDoesNotHoldUpNewRequest(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.setFault(ipA, simSilent)
		n.start("a").abandon()
		n.sleep(2 * time.Second)
		n.setFault(ipA, simHealthy)
		c := n.start("a")
		n.sleep(1001 * time.Millisecond)
		n.wantServed([]*simCall{c})
	})
}

func TestTLSResumption(t *testing.T) {
	clientCert := testCA.issue("client")
	for name, tc := range map[string]struct {
		set     func(*tls.Config)
		resumes bool
	}{
		"by default":       {func(*tls.Config) {}, true},
		"tickets disabled": {func(c *tls.Config) { c.SessionTicketsDisabled = true }, false},
		"Certificates":     {func(c *tls.Config) { c.Certificates = []tls.Certificate{clientCert} }, false},
		"GetClientCertificate": {func(c *tls.Config) {
			c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &clientCert, nil }
		}, false},
		"VerifyPeerCertificate": {func(c *tls.Config) {
			c.VerifyPeerCertificate = func([][]byte, [][]*x509.Certificate) error { return nil }
		}, false},
		"VerifyConnection":       {func(c *tls.Config) { c.VerifyConnection = func(tls.ConnectionState) error { return nil } }, false},
		"own cache":              {func(c *tls.Config) { c.ClientSessionCache = tls.NewLRUClientSessionCache(1) }, true},
		"own cache that forgets": {func(c *tls.Config) { c.ClientSessionCache = forgetfulSessionCache{} }, false},
	} {
		t.Run(name, func(t *testing.T) {
			eachSim(t, func(t *testing.T, n *simNet) {
				n.respond = func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, strconv.FormatBool(r.TLS.DidResume)) }
				tc.set(n.tr.TLSClientConfig)
				ownCache := n.tr.TLSClientConfig.ClientSessionCache
				var resumed []string
				for _, host := range []string{"a", "a", "b"} {
					resumed = append(resumed, get(t, &http.Client{Transport: n.tr}, n.url(host)))
					n.sleep(time.Second)
					n.tr.CloseIdleConnections()
				}
				mustEqual(t, "resumed", resumed, []string{"false", strconv.FormatBool(tc.resumes), "false"})
				if n.tr.TLSClientConfig.ClientSessionCache != ownCache {
					t.Error("the caller's tls.Config was modified")
				}
			}, https1, h2)
		})
	}
}

type forgetfulSessionCache struct{}

func (forgetfulSessionCache) Get(string) (*tls.ClientSessionState, bool) { return nil, false }
func (forgetfulSessionCache) Put(string, *tls.ClientSessionState)        {}
