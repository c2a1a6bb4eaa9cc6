//go:build linux

package interop

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice"
)

var squid = program{name: "squid", debianPackage: "squid", config: "squid.conf", command: "squid -N -d 0 -n sluice{{.Port}} -f {{.Dir}}/config"}

// startSquid starts a proxy that demands the given scheme, if any, and returns its URL with credentials.
func startSquid(t *testing.T, scheme string) (*process, *url.URL) {
	proc := squid.start(t, settings{AuthScheme: scheme, User: "interop"})
	t.Cleanup(func() {
		// A Squid that is killed leaves its shared memory behind.
		segments, _ := filepath.Glob(proc.render("/dev/shm/sluice{{.Port}}-*.shm"))
		for _, segment := range segments {
			os.Remove(segment)
		}
	})
	return proc, &url.URL{Scheme: "http", Host: proc.Addr(), User: url.UserPassword("interop", "opensesame")}
}

func (p peer) clientVia(t *testing.T, proxies ...*url.URL) *client {
	c := p.client(t)
	c.transport.Proxies = func(*http.Request) ([]*url.URL, error) { return proxies, nil }
	return c
}

// ntlmForFakeHelper is the example, behind a repair. The challenge of Squid 5's
// fake helper points outside itself in two fields, and go-ntlmssp rightly refuses that.
var ntlmForFakeHelper = sluice.ProxyScheme{Name: ntlm.Name, Begin: func(proxy *url.URL) sluice.ProxyHandshake {
	handshake := ntlm.Begin(proxy)
	return func(ctx context.Context, challenge string) (string, error) {
		if message, _ := base64.StdEncoding.DecodeString(challenge); len(message) >= 48 {
			clear(message[12:20]) // where the target's name is
			clear(message[40:48]) // where its details are
			challenge = base64.StdEncoding.EncodeToString(message)
		}
		return handshake(ctx, challenge)
	}
}}

func TestSigningInToSquid(t *testing.T) {
	t.Parallel()
	for scheme, auth := range map[string][]sluice.ProxyScheme{"basic": nil, "digest": nil, "ntlm": {ntlmForFakeHelper}} {
		t.Run(scheme, func(t *testing.T) {
			_, proxy := startSquid(t, scheme)
			overProtocols(t, []protocol{h1, https1, h2}, func(t *testing.T, p protocol) {
				origin := nginx.start(t, settings{protocol: p})
				clientAs := func(user *url.Userinfo) *client {
					c := origin.clientVia(t, &url.URL{Scheme: "http", Host: proxy.Host, User: user})
					c.transport.ProxyAuth = auth
					return c
				}

				c := clientAs(proxy.User)
				must(t, c.echo(largeFile[:1<<20])) // first, so that it is the one to be challenged
				before := c.totals().Retries
				must(t, c.getSmall())
				if rounds := c.totals().Retries - before; rounds != 0 {
					t.Errorf("the second request took %d more rounds", rounds)
				}
				// This is more requests than Squid allows one nonce.
				concurrently(t, 16, 20, c.echo)

				c = clientAs(proxy.User)
				c.transport.DisableKeepAlives = true
				concurrently(t, 16, 5, c.echo)

				// Squid 5 hangs on a connection whose long body it has refused.
				for _, size := range []int{4 << 10, 16 << 10, 60 << 10, 100 << 10} {
					c = clientAs(proxy.User)
					must(t, c.echoFrom(bytes.NewReader(largeFile[:size]), http.Header{"Idempotency-Key": {"echo"}}, largeFile[:size]))
				}

				// The fake NTLM helper takes any password, so the user is wrong too.
				res, err := clientAs(url.UserPassword("stranger", "wrong")).get("/small.bin", smallFile)
				status := 0
				if refusal, ok := errors.AsType[*sluice.ProxyError](err); ok && sluice.Unsent(err) {
					status = refusal.StatusCode
				} else if res != nil && !p.TLS {
					status = res.StatusCode
				}
				if status != http.StatusProxyAuthRequired {
					t.Errorf("as a stranger: %v, want a 407", err)
				}
			})
		})
	}
}

func TestSquidKilledUnderLoad(t *testing.T) {
	t.Parallel()
	_, spare := startSquid(t, "digest")
	overProtocols(t, []protocol{h1, https1, h2}, func(t *testing.T, p protocol) {
		first, proxy := startSquid(t, "basic")
		c := nginx.start(t, settings{protocol: p}).clientVia(t, proxy, spare)
		c.transport.DisableKeepAlives = true
		var onSpare, served atomic.Int32
		c.transport.OnConnEvent = func(e sluice.ConnEvent) {
			if e.Kind == sluice.ConnOpened && e.RemoteAddr.String() == spare.Host {
				onSpare.Add(1)
			}
		}
		var gone atomic.Bool
		concurrently(t, 8, 30, func(body []byte) error {
			if served.Add(1) == 80 {
				if n := onSpare.Load(); n > 0 {
					t.Errorf("%d connections to the spare while the first was alive", n)
				}
				first.kill()
				gone.Store(true)
			}
			wasGone := gone.Load()
			err := c.echo(body)
			if !wasGone && !sluice.Unsent(err) {
				return nil // nothing can save a POST that was inside the proxy
			}
			return err
		})
		if onSpare.Load() == 0 {
			t.Error("the spare was never used")
		}
		if n := c.totals().DialFailures; n > 0 {
			t.Errorf("%d new connections failed", n)
		}
	})
}
