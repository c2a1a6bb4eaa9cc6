package sluice_test

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
)

// eachCoalescingSim runs test over HTTP/2 with CoalesceConnections on.
func eachCoalescingSim(t *testing.T, test func(*testing.T, *simNet)) {
	t.Helper()
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.CoalesceConnections = true
		test(t, n)
	}, h2)
}

func TestCoalesceSharesConnBetweenHosts(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Host) }
		n.dns.set(simHost("c"), ipB, ipA)
		mustEqual(t, "connections", simConnsOf(n.start("a"), n.start("b"), n.start("c"), n.start("b")), []int{1, 1, 1, 1})
		mustEqual(t, "authority", get(t, &http.Client{Transport: n.tr}, n.url("b")), simHost("b")+":8000")
		n.wantDials(1)
	})
}

func TestCoalesceLooksAHostUpOnce(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		n.get("b")
		before := n.dns.lookups()
		mustEqual(t, "connections", []int{n.get("b"), n.get("b")}, []int{1, 1})
		mustEqual(t, "look-ups", n.dns.lookups(), before)
	})
}

func TestCoalesceDoesNotApply(t *testing.T) {
	clientCert := testCA.issue("client")
	for name, set := range map[string]func(*simNet, *tls.Config){
		"by default":         func(n *simNet, _ *tls.Config) { n.tr.CoalesceConnections = false },
		"to another IP":      func(n *simNet, _ *tls.Config) { n.dns.set(simHost("b"), ipB) },
		"DialTLSContext":     func(n *simNet, _ *tls.Config) { n.dialOwnTLS() },
		"InsecureSkipVerify": func(_ *simNet, c *tls.Config) { c.InsecureSkipVerify = true },
		"ServerName":         func(_ *simNet, c *tls.Config) { c.ServerName = simHost("a") },
		"Certificates":       func(_ *simNet, c *tls.Config) { c.Certificates = []tls.Certificate{clientCert} },
		"GetClientCertificate": func(_ *simNet, c *tls.Config) {
			c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &clientCert, nil }
		},
		"VerifyPeerCertificate": func(_ *simNet, c *tls.Config) {
			c.VerifyPeerCertificate = func([][]byte, [][]*x509.Certificate) error { return nil }
		},
		"VerifyConnection": func(_ *simNet, c *tls.Config) {
			c.VerifyConnection = func(tls.ConnectionState) error { return nil }
		},
		"to several balanced IPs": func(n *simNet, _ *tls.Config) {
			n.tr.Balance = true
			n.dns.set(simHost("b"), ipA, ipB)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachCoalescingSim(t, func(t *testing.T, n *simNet) {
				set(n, n.tr.TLSClientConfig)
				mustEqual(t, "connection", n.get("a"), 1)
				for range 3 {
					if n.get("b") == 1 {
						t.Fatal("the hosts share a connection")
					}
				}
			})
		})
	}
}

func TestCoalesceNeedsHTTP2OverTLS(t *testing.T) {
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.CoalesceConnections = true
		mustEqual(t, "connections", []int{n.get("a"), n.get("b")}, []int{1, 2})
	}, h1, https1, h2c)
}

func TestCoalesceNeedsTheSamePort(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		mustEqual(t, "connection", n.launch(newRequest(t, http.MethodGet, "https://"+simHost("b")+":8001", nil)).finish(), 2)
	})
}

func TestCoalesceNeedsACoveringCertificate(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.get("a")
		// The wildcard covers one label.
		err := n.start("deep.b").answer()
		if _, bare := err.(*tls.CertificateVerificationError); !bare {
			t.Errorf("got %v, want a *tls.CertificateVerificationError", err)
		}
	})
}

func TestCoalesceNeverGoesThroughAProxy(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		// The proxy has the origin's IP and port, so only its being a proxy stands in the way.
		proxy := newMemListener()
		startServer(t, h1, func(w http.ResponseWriter, r *http.Request) {
			origin := must(n.dial(r.Context(), "tcp", ipA+":8000"))
			client, _, _ := http.NewResponseController(w).Hijack()
			io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
			relay := func(to, from net.Conn) {
				io.Copy(to, from)
				to.Close()
			}
			go relay(client, origin)
			relay(origin, client)
		}, onListener(proxy))
		n.tr.DialContext = proxy.DialContext
		n.tr.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: simHost("proxy") + ":8000"})
		mustEqual(t, "connections", []int{n.get("a"), n.get("b"), n.get("a")}, []int{1, 2, 1})
	})
}

// routeBySNI makes the server refuse requests for another host than the handshake named.
func (n *simNet) routeBySNI() {
	n.respond = func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.Host, r.TLS.ServerName+":") {
			w.WriteHeader(http.StatusMisdirectedRequest)
			return
		}
		io.Copy(w, r.Body)
	}
}

func TestCoalesceRetriesAndRemembers421(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.routeBySNI()
		n.get("a")
		res := send(t, &http.Client{Transport: n.tr}, newRequest(t, http.MethodPost, n.url("b"), strings.NewReader("payload")))
		mustEqual(t, "echo", readBody(t, res), "payload")
		mustEqual(t, "connections", []int{n.get("a"), n.get("b")}, []int{1, 2})

		// The memory outlasts the host's own connection.
		n.hangUp(2)
		mustEqual(t, "connection", n.get("b"), 3)
		mustEqual(t, "retries", n.tr.Stats().Total.Retries, 1)
	})
}

func TestCoalesceRetriesConcurrent421s(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.routeBySNI()
		n.get("a")
		for _, c := range n.startMany("b", 5) {
			mustEqual(t, "connection and status", []int{c.finish(), c.status}, []int{2, http.StatusOK})
		}
	})
}

func TestCoalesceDelivers421OfOwnConn(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusMisdirectedRequest) }
		for retries, name := range []string{"a", "b"} {
			c := n.start(name)
			c.finish()
			mustEqual(t, "status", c.status, http.StatusMisdirectedRequest)
			mustEqual(t, "retries", n.tr.Stats().Total.Retries, uint64(retries))
		}
	})
}

func TestCoalesceKeepsToTheStreamLimit(t *testing.T) {
	eachSimWith(t, simStreamLimit(2), func(t *testing.T, n *simNet) {
		n.tr.CoalesceConnections = true
		calls := []*simCall{n.start("a"), n.start("b"), n.start("b")}
		mustEqual(t, "connections", simConnsOf(calls...), []int{1, 1, 2})
		n.finishAll(calls)
	}, h2)
}

func TestCoalescedConnLivesAndDiesAsOne(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *simNet) {
		n.tr.IdleConnTimeout = time.Minute
		n.get("a")
		guest := n.start("b")
		n.sleep(2 * time.Minute)
		n.tr.CloseIdleConnections()
		synctest.Wait()
		n.wantOpen(1)
		mustEqual(t, "connection", guest.finish(), 1)

		n.sleep(2 * time.Minute)
		n.wantOpen()
		mustEqual(t, "hosts", n.tr.Stats().Hosts, map[string]sluice.Counts{})
		mustEqual(t, "connections", []int{n.get("b"), n.get("a")}, []int{2, 2})
	})
}
