//go:build linux

package interop

import (
	"bytes"
	"net/http"
	"net/url"
	"testing"

	"github.com/sluice/sluice"
)

// A proxy is a forward proxy and the protocols that it can carry.
type proxy struct {
	program
	scheme  string
	carries []protocol
}

var proxies = []proxy{
	{
		program{name: "tinyproxy", debianPackage: "tinyproxy", config: "tinyproxy.conf", command: "tinyproxy -d -c {{.Dir}}/config"},
		"http", []protocol{h1, https1, h2},
	},
	{
		program{name: "microsocks", debianPackage: "microsocks", command: "microsocks -i 127.0.0.1 -p {{.Port}} -u {{.User}} -P {{.Password}}"},
		"socks5", allProtocols,
	},
}

func TestThroughProxies(t *testing.T) {
	t.Parallel()
	const user, password = "interop", "opensesame"
	for _, via := range proxies {
		t.Run(via.name, func(t *testing.T) {
			addr := via.start(t, settings{User: user, Password: password}).Addr()
			overProtocols(t, via.carries, func(t *testing.T, p protocol) {
				origin := nginx.start(t, settings{protocol: p})
				clientWith := func(password string) *client {
					c := origin.client(t)
					c.transport.Proxy = http.ProxyURL(&url.URL{Scheme: via.scheme, Host: addr, User: url.UserPassword(user, password)})
					c.transport.OnConnEvent = func(e sluice.ConnEvent) {
						if e.Kind == sluice.ConnOpened && e.RemoteAddr.String() != addr {
							t.Errorf("connected to %v, want the proxy at %s", e.RemoteAddr, addr)
						}
					}
					return c
				}

				c := clientWith(password)
				// tinyproxy closes after each plain response without saying so,
				// and only a replayable request can survive the race with that.
				echo := func(data []byte) error {
					return c.echoFrom(bytes.NewReader(data), http.Header{"Idempotency-Key": {"echo"}}, data)
				}
				must(t, c.getLarge())
				must(t, echo(largeFile))
				concurrently(t, 8, 4, echo)

				// tinyproxy answers a plain request itself; a tunnel is refused.
				res, err := clientWith("wrong").get("/small.bin", smallFile)
				if res != nil {
					if res.StatusCode != http.StatusUnauthorized && res.StatusCode != http.StatusProxyAuthRequired {
						t.Errorf("with a wrong password: status %d", res.StatusCode)
					}
				} else if !sluice.Unsent(err) {
					t.Errorf("with a wrong password: error = %v, want one that is Unsent", err)
				}
			})
		})
	}
}
