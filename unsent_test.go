package sluice_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"reflect"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/sluice/sluice"
	"golang.org/x/net/http2"
)

func redirectTo(url string) peerStep {
	return say("HTTP/1.1 307 Temporary Redirect\r\nLocation: " + url + "\r\nContent-Length: 0\r\n\r\n")
}

func TestUnsentProvesThatNothingWasProcessed(t *testing.T) {
	post := func(p *peer) *http.Request { return p.request(http.MethodPost, "/", strings.NewReader("payload")) }
	failing := func(err error) tripFunc { return func(*http.Request) (*http.Response, error) { return nil, err } }
	refuseDials := func(p *peer, after int32) {
		var dials atomic.Int32
		dial := p.tr.DialContext
		p.tr.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if dials.Add(1) > after {
				return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
			}
			return dial(ctx, network, addr)
		}
	}
	for name, tc := range map[string]struct {
		mode    mode
		script  peerScript
		prepare func(*peer) *http.Request
		unsent  bool
	}{
		"invalid header": {h1, nil, func(p *peer) *http.Request {
			req := post(p)
			req.Header.Set("X", "a\nb")
			return req
		}, true},
		"closed transport": {h1, nil, func(p *peer) *http.Request {
			p.tr.Close()
			return post(p)
		}, true},
		"full queue": {h1, peerScript{takeRequest, awaitClose}, func(p *peer) *http.Request {
			p.tr.MaxConnsPerHost, p.tr.MaxQueuedPerHost = 1, 1
			for range 2 {
				p.startGet("/ahead")
				synctest.Wait()
			}
			return post(p)
		}, true},
		"failed dial": {h1, nil, func(p *peer) *http.Request {
			refuseDials(p, 0)
			return post(p)
		}, true},
		"untrusted certificate": {https1, nil, func(p *peer) *http.Request {
			p.tr.TLSClientConfig.RootCAs = newAuthority().roots
			return post(p)
		}, true},
		"refused tunnel": {h1, peerScript{takeHead, answerWith(403, "")}, func(p *peer) *http.Request {
			req := post(p)
			p.tr.Proxy = http.ProxyURL(new(*req.URL))
			req.URL.Scheme = "https"
			return req
		}, true},
		"refusal and then a failed dial": {h2c, peerScript{takeRequest, goAwayBefore(http2.ErrCodeNo), awaitClose}, func(p *peer) *http.Request {
			refuseDials(p, 1)
			return post(p)
		}, true},
		"redirect and then a failed dial": {h1, peerScript{takeRequest, redirectTo("https://example.test/")}, func(p *peer) *http.Request {
			refuseDials(p, 1)
			return post(p)
		}, false},
		"redirect and then an untrusted certificate": {https1, peerScript{takeRequest, redirectTo("https://other.test/")}, post, false},
		"registered protocol's failed dial": {h1, nil, func(p *peer) *http.Request {
			p.tr.RegisterProtocol("http", failing(&net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}))
			return post(p)
		}, true},
		"registered protocol's own error": {h1, nil, func(p *peer) *http.Request {
			p.tr.RegisterProtocol("http", failing(errors.New("no luck")))
			return post(p)
		}, false},
		"redirect and then a registered protocol's failed dial": {h1, peerScript{takeRequest, redirectTo("other://example.test/")}, func(p *peer) *http.Request {
			p.tr.RegisterProtocol("other", failing(&net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}))
			return post(p)
		}, false},
		"lost attempt and then a failed dial": {h1, peerScript{serveOne, takeRequest, hangUp}, func(p *peer) *http.Request {
			refuseDials(p, 1)
			p.wantHonest("/warm")
			return p.request(http.MethodGet, "/", nil)
		}, false},
		"transport closed in flight": {h2c, peerScript{takeRequest, func(c *peerConn) { c.peer.tr.Close() }}, post, false},
		"cancelled context": {h1, nil, func(p *peer) *http.Request {
			req, cancel := p.cancellable(http.MethodPost, "/", nil)
			cancel()
			return req
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := startPeer(t, medium{tc.mode, bubblePipe}, tc.script)
				_, err := fetch(&http.Client{Transport: p.tr}, tc.prepare(p))
				if err == nil || errors.Is(err, errPeerHang) {
					t.Fatalf("got error %v, want a failure", err)
				}
				if got := sluice.Unsent(err); got != tc.unsent {
					t.Errorf("Unsent(%v) = %v", err, got)
				}
			})
		})
	}
}

// One error value can end many requests, and only some of them were sent.
func TestUnsentIsPerRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := startPeer(t, h1Bubble, peerScript{takeRequest, awaitClose})
		sent := p.start(p.request(http.MethodPost, "/", nil))
		synctest.Wait()
		p.tr.Close()
		unsent := p.do(p.request(http.MethodPost, "/", nil)).err
		if err := await(t, sent).err; sluice.Unsent(err) || !sluice.Unsent(unsent) || sluice.Unsent(nil) {
			t.Errorf("Unsent is %v for the request in flight, %v for the later one and %v for nil", sluice.Unsent(err), sluice.Unsent(unsent), sluice.Unsent(nil))
		}
	})
}

// Libraries assert these types, and such an error is marked as not Unsent after a redirect.
func TestErrorsKeepTheirTypeAfterARedirect(t *testing.T) {
	tr := newTransport(t, https1)
	tr.TLSClientConfig.RootCAs = newAuthority().roots
	for url, want := range map[string]error{
		"http://" + refusingAddr(t):                                       &net.OpError{},
		startServer(t, https1, replyOK).URL:                               &tls.CertificateVerificationError{},
		"https://" + startServer(t, h1, replyOK).Listener.Addr().String(): tls.RecordHeaderError{},
	} {
		req := newRequest(t, http.MethodGet, url, nil)
		req.Response = &http.Response{StatusCode: http.StatusFound}
		if err := roundTripError(t, tr, req); reflect.TypeOf(err) != reflect.TypeOf(want) || sluice.Unsent(err) {
			t.Errorf("got a %T for which Unsent is %v, want a %T for which it is false", err, sluice.Unsent(err), want)
		}
	}
}
