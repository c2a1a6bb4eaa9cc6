//go:build linux

package interop

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// nginxDefaultRequests is the default of keepalive_requests, after which nginx sends GOAWAY.
const nginxDefaultRequests = 1000

// A ReverseProxy's request bodies have no GetBody, and each GOAWAY catches some in flight.
func TestReverseProxyLosesNoPOSTToGOAWAY(t *testing.T) {
	badGateways, repeats := relayPOSTs(t, newClient(t, h2, "").transport)
	if badGateways > 0 || repeats > 0 {
		t.Errorf("%d POSTs got a 502 and %d ran twice", badGateways, repeats)
	}

	standard := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: site.roots}, Protocols: h2.only()}
	defer standard.CloseIdleConnections()
	theirs, _ := relayPOSTs(t, standard)
	t.Logf("502s in 20,000 POSTs: sluice %d, net/http %d", badGateways, theirs)
}

// relayPOSTs sends 20,000 POSTs of seven bytes through a ReverseProxy, over
// transport to nginx, and on to an application that notes each one.
func relayPOSTs(t *testing.T, transport http.RoundTripper) (badGateways, repeats int64) {
	const callers, posts = 32, 20000
	var seen sync.Map
	var next, failed, repeated atomic.Int64
	application := serveGo(t, h1, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if _, again := seen.LoadOrStore(string(body), true); again {
			repeated.Add(1)
		}
		w.Write(body)
	}))
	server := nginx.program.start(t, settings{protocol: h2, MaxRequests: nginxDefaultRequests, MaxStreams: 128, Backend: application.Listener.Addr().String()})
	target, err := url.Parse(h2.url(server.Addr()))
	must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = transport
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	c := newClient(t, h1, serveGo(t, h1, proxy).URL)

	concurrently(t, callers, posts/callers, func([]byte) error {
		body := fmt.Sprintf("%07d", next.Add(1))
		res, err := c.exchange(http.MethodPost, "/app/echo", nil, strings.NewReader(body), http.StatusOK, []byte(body))
		if res != nil && res.StatusCode == http.StatusBadGateway {
			failed.Add(1)
			return nil
		}
		return err
	})
	return failed.Load(), repeated.Load()
}
