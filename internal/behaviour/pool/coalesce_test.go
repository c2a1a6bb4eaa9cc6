package pool_test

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
	. "github.com/sluice/sluice/internal/testkit"
)

// eachCoalescingSim runs test over HTTP/2 with CoalesceConnections on.
func eachCoalescingSim(t *testing.T, test func(*testing.T, *SimNet)) {
	t.Helper()
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.CoalesceConnections = true
		test(t, n)
	}, H2)
}

func TestCoalesceSharesConnBetweenHosts(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Host) }
		n.DNS.Set(SimHost("c"), IPB, IPA)
		MustEqual(t, "connections", SimConnsOf(n.Start("a"), n.Start("b"), n.Start("c"), n.Start("b")), []int{1, 1, 1, 1})
		MustEqual(t, "authority", Get(t, &http.Client{Transport: n.Transport}, n.URL("b")), SimHost("b")+":8000")
		n.WantDials(1)
	})
}

func TestCoalesceLooksAHostUpOnce(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		n.Get("b")
		before := n.DNS.Lookups()
		MustEqual(t, "connections", []int{n.Get("b"), n.Get("b")}, []int{1, 1})
		MustEqual(t, "look-ups", n.DNS.Lookups(), before)
	})
}

func TestCoalesceDoesNotApply(t *testing.T) {
	clientCert := CA.Issue("client")
	for name, set := range map[string]func(*SimNet, *tls.Config){
		"by default":         func(n *SimNet, _ *tls.Config) { n.Transport.CoalesceConnections = false },
		"to another IP":      func(n *SimNet, _ *tls.Config) { n.DNS.Set(SimHost("b"), IPB) },
		"DialTLSContext":     func(n *SimNet, _ *tls.Config) { n.DialOwnTLS() },
		"InsecureSkipVerify": func(_ *SimNet, c *tls.Config) { c.InsecureSkipVerify = true },
		"ServerName":         func(_ *SimNet, c *tls.Config) { c.ServerName = SimHost("a") },
		"Certificates":       func(_ *SimNet, c *tls.Config) { c.Certificates = []tls.Certificate{clientCert} },
		"GetClientCertificate": func(_ *SimNet, c *tls.Config) {
			c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &clientCert, nil }
		},
		"VerifyPeerCertificate": func(_ *SimNet, c *tls.Config) {
			c.VerifyPeerCertificate = func([][]byte, [][]*x509.Certificate) error { return nil }
		},
		"VerifyConnection": func(_ *SimNet, c *tls.Config) {
			c.VerifyConnection = func(tls.ConnectionState) error { return nil }
		},
		"to several balanced IPs": func(n *SimNet, _ *tls.Config) {
			n.Transport.Balance = true
			n.DNS.Set(SimHost("b"), IPA, IPB)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
				set(n, n.Transport.TLSClientConfig)
				MustEqual(t, "connection", n.Get("a"), 1)
				for range 3 {
					if n.Get("b") == 1 {
						t.Fatal("the hosts share a connection")
					}
				}
			})
		})
	}
}

func TestCoalesceNeedsHTTP2OverTLS(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.CoalesceConnections = true
		MustEqual(t, "connections", []int{n.Get("a"), n.Get("b")}, []int{1, 2})
	}, H1, HTTPS1, H2C)
}

func TestCoalesceNeedsTheSamePort(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		MustEqual(t, "connection", n.Launch(NewRequest(t, http.MethodGet, "https://"+SimHost("b")+":8001", nil)).Finish(), 2)
	})
}

func TestCoalesceNeedsACoveringCertificate(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.Get("a")
		// The wildcard covers one label.
		err := n.Start("deep.b").Answer()
		if _, bare := err.(*tls.CertificateVerificationError); !bare {
			t.Errorf("got %v, want a *tls.CertificateVerificationError", err)
		}
	})
}

func TestCoalesceNeverGoesThroughAProxy(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		// The proxy has the origin's IP and port, so only its being a proxy stands in the way.
		proxy := NewMemListener()
		StartServer(t, H1, func(w http.ResponseWriter, r *http.Request) {
			origin := Must(n.Dial(r.Context(), "tcp", IPA+":8000"))
			client, _, _ := http.NewResponseController(w).Hijack()
			io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
			relay := func(to, from net.Conn) {
				io.Copy(to, from)
				to.Close()
			}
			go relay(client, origin)
			relay(origin, client)
		}, OnListener(proxy))
		n.Transport.DialContext = proxy.DialContext
		n.Transport.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: SimHost("proxy") + ":8000"})
		MustEqual(t, "connections", []int{n.Get("a"), n.Get("b"), n.Get("a")}, []int{1, 2, 1})
	})
}

func TestCoalesceRetriesAndRemembers421(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.RouteBySNI()
		n.Get("a")
		res := Send(t, &http.Client{Transport: n.Transport}, NewRequest(t, http.MethodPost, n.URL("b"), strings.NewReader("payload")))
		MustEqual(t, "echo", ReadBody(t, res), "payload")
		MustEqual(t, "connections", []int{n.Get("a"), n.Get("b")}, []int{1, 2})

		// The memory outlasts the host's own connection.
		n.HangUp(2)
		MustEqual(t, "connection", n.Get("b"), 3)
		MustEqual(t, "retries", n.Transport.Stats().Total.Retries, 1)
	})
}

func TestCoalesceRetriesConcurrent421s(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.RouteBySNI()
		n.Get("a")
		for _, c := range n.StartMany("b", 5) {
			MustEqual(t, "connection and status", []int{c.Finish(), c.Status}, []int{2, http.StatusOK})
		}
	})
}

func TestCoalesceDelivers421OfOwnConn(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusMisdirectedRequest) }
		for retries, name := range []string{"a", "b"} {
			c := n.Start(name)
			c.Finish()
			MustEqual(t, "status", c.Status, http.StatusMisdirectedRequest)
			MustEqual(t, "retries", n.Transport.Stats().Total.Retries, uint64(retries))
		}
	})
}

func TestCoalesceKeepsToTheStreamLimit(t *testing.T) {
	EachSimWith(t, SimStreamLimit(2), func(t *testing.T, n *SimNet) {
		n.Transport.CoalesceConnections = true
		calls := []*SimCall{n.Start("a"), n.Start("b"), n.Start("b")}
		MustEqual(t, "connections", SimConnsOf(calls...), []int{1, 1, 2})
		n.FinishAll(calls)
	}, H2)
}

func TestCoalescedConnLivesAndDiesAsOne(t *testing.T) {
	eachCoalescingSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.IdleConnTimeout = time.Minute
		n.Get("a")
		guest := n.Start("b")
		n.Sleep(2 * time.Minute)
		n.Transport.CloseIdleConnections()
		synctest.Wait()
		n.WantOpen(1)
		MustEqual(t, "connection", guest.Finish(), 1)

		n.Sleep(2 * time.Minute)
		n.WantOpen()
		MustEqual(t, "hosts", n.Transport.Stats().Hosts, map[string]sluice.Counts{})
		MustEqual(t, "connections", []int{n.Get("b"), n.Get("a")}, []int{2, 2})
	})
}
