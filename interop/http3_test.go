//go:build linux

package interop

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice/http3"
	"github.com/sluice/sluice/internal/testkit"
)

var caddy = server{program: program{
	name: "caddy", debianPackage: "caddy", config: "caddy.conf",
	command: "env HOME={{.Dir}} caddy run --adapter caddyfile --config {{.Dir}}/config",
}}

// An http3Client checks answers as a client does, and counts those over HTTP/3.
type http3Client struct {
	*client
	t        *testing.T
	overQUIC atomic.Int64
}

// newHTTP3Client reaches p's HTTP/3 through relay, unless that is nil.
func newHTTP3Client(t *testing.T, p peer, relay *testkit.UDPRelay) *http3Client {
	c := &http3Client{client: p.client(t), t: t}
	http3.Enable(c.transport, http3.Options{Backoff: 100 * time.Millisecond})
	c.Transport = testkit.TripFunc(func(req *http.Request) (*http.Response, error) {
		if relay != nil {
			req.Header.Set("Relay-Port", fmt.Sprint(relay.Port()))
		}
		res, err := c.transport.RoundTrip(req)
		if err == nil && res.ProtoMajor == 3 {
			c.overQUIC.Add(1)
			res.ProtoMajor = 2 // which is what exchange expects
		}
		return res, err
	})
	return c
}

func (c *http3Client) awaitQUIC() {
	before := c.overQUIC.Load()
	testkit.Eventually(c.t, "HTTP/3", func() bool {
		must(c.t, c.getSmall())
		return c.overQUIC.Load() > before
	})
}

func startCaddy(t *testing.T) peer {
	t.Parallel()
	caddy.find(t, "caddy")
	return caddy.start(t, settings{protocol: h2})
}

func TestHTTP3Exchanges(t *testing.T) {
	c := newHTTP3Client(t, startCaddy(t), nil)
	c.awaitQUIC()
	must(t, c.getLarge())
	must(t, c.echo(largeFile))
	upload := largeFile[:300<<10]
	must(t, c.echoFrom(bytes.NewReader(upload), http.Header{"Expect": {"100-continue"}}, upload))
	_, err := c.exchange(http.MethodHead, "/large.bin", nil, nil, http.StatusOK, nil)
	must(t, err)
	text, err := c.get("/text.txt", textFile)
	must(t, err)
	if got := c.overQUIC.Load(); got != 6 || !text.Uncompressed {
		t.Errorf("%d of 6 answers came over HTTP/3; decompressed: %t", got, text.Uncompressed)
	}
	// These are more than Caddy allows at once.
	concurrently(t, 150, 10, c.echo)
	c.awaitQUIC()
}

// Over HTTP/3, Caddy 2.6 would proxy this request without its body.
func TestHTTP3UploadOfUnknownLength(t *testing.T) {
	c := newHTTP3Client(t, startCaddy(t), nil)
	c.awaitQUIC()
	must(t, c.echoFrom(struct{ io.Reader }{bytes.NewReader(smallFile)}, nil, smallFile))
}

func TestHTTP3BlockedFromTheStart(t *testing.T) {
	p := startCaddy(t)
	relay := testkit.StartUDPRelay(t, "127.0.0.1:0", p.Addr())
	relay.Block()
	c := newHTTP3Client(t, p, relay)
	testkit.Eventually(t, "the QUIC dial to fail", func() bool {
		must(t, c.echo(smallFile))
		time.Sleep(20 * time.Millisecond)
		return c.totals().DialFailures > 0
	})
	if c.overQUIC.Load() != 0 || c.totals().Retries != 0 || relay.FromClients.Load() == 0 {
		t.Errorf("%d packets were blocked:\n%v", relay.FromClients.Load(), c.transport.Stats())
	}
	relay.Unblock()
	c.awaitQUIC()
}

func TestHTTP3BlockedInMidRun(t *testing.T) {
	p := startCaddy(t)
	relay := testkit.StartUDPRelay(t, "127.0.0.1:0", p.Addr())
	c := newHTTP3Client(t, p, relay)
	c.awaitQUIC()
	var sent atomic.Int64
	concurrently(t, 8, 100, func([]byte) error {
		if sent.Add(1) == 300 {
			relay.Block()
		}
		// A response that has begun cannot move, and Caddy sends a head and its body apart.
		_, err := c.exchange(http.MethodHead, "/small.bin", nil, nil, http.StatusOK, nil)
		return err
	})
	must(t, c.echo(smallFile))
	if got := c.totals().Closes["unresponsive"]; got != 1 {
		t.Errorf("want one connection given up:\n%v", c.transport.Stats())
	}
	relay.Unblock()
	c.awaitQUIC()
}

func TestHTTP3ServerIsKilled(t *testing.T) {
	p := startCaddy(t)
	c := newHTTP3Client(t, p, nil)
	c.awaitQUIC()
	must(t, p.cmd.Process.Signal(syscall.SIGKILL))
	testkit.Eventually(t, "the QUIC connection to go", func() bool {
		return c.getSmall() != nil && len(c.totals().Other) == 0
	})
}
