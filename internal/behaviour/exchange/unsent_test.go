package exchange_test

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

	"golang.org/x/net/http2"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func redirectTo(url string) PeerStep {
	return Say("HTTP/1.1 307 Temporary Redirect\r\nLocation: " + url + "\r\nContent-Length: 0\r\n\r\n")
}

func TestUnsentProvesThatNothingWasProcessed(t *testing.T) {
	post := func(p *Peer) *http.Request { return p.Request(http.MethodPost, "/", strings.NewReader("payload")) }
	failing := func(err error) TripFunc { return func(*http.Request) (*http.Response, error) { return nil, err } }
	refuseDials := func(p *Peer, after int32) {
		var dials atomic.Int32
		dial := p.Transport.DialContext
		p.Transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if dials.Add(1) > after {
				return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
			}
			return dial(ctx, network, addr)
		}
	}
	for name, tc := range map[string]struct {
		mode    Mode
		script  PeerScript
		prepare func(*Peer) *http.Request
		unsent  bool
	}{
		"invalid header": {H1, nil, func(p *Peer) *http.Request {
			req := post(p)
			req.Header.Set("X", "a\nb")
			return req
		}, true},
		"closed transport": {H1, nil, func(p *Peer) *http.Request {
			p.Transport.Close()
			return post(p)
		}, true},
		"full queue": {H1, PeerScript{TakeRequest, AwaitClose}, func(p *Peer) *http.Request {
			p.Transport.MaxConnsPerHost, p.Transport.MaxQueuedPerHost = 1, 1
			for range 2 {
				p.StartGet("/ahead")
				synctest.Wait()
			}
			return post(p)
		}, true},
		"failed dial": {H1, nil, func(p *Peer) *http.Request {
			refuseDials(p, 0)
			return post(p)
		}, true},
		"untrusted certificate": {HTTPS1, nil, func(p *Peer) *http.Request {
			p.Transport.TLSClientConfig.RootCAs = NewAuthority().Roots
			return post(p)
		}, true},
		"refused tunnel": {H1, PeerScript{TakeHead, AnswerWith(403, "")}, func(p *Peer) *http.Request {
			req := post(p)
			p.Transport.Proxy = http.ProxyURL(new(*req.URL))
			req.URL.Scheme = "https"
			return req
		}, true},
		"refusal and then a failed dial": {H2C, PeerScript{TakeRequest, GoAwayBefore(http2.ErrCodeNo), AwaitClose}, func(p *Peer) *http.Request {
			refuseDials(p, 1)
			return post(p)
		}, true},
		"redirect and then a failed dial": {H1, PeerScript{TakeRequest, redirectTo("https://example.test/")}, func(p *Peer) *http.Request {
			refuseDials(p, 1)
			return post(p)
		}, false},
		"redirect and then an untrusted certificate": {HTTPS1, PeerScript{TakeRequest, redirectTo("https://other.test/")}, post, false},
		"registered protocol's failed dial": {H1, nil, func(p *Peer) *http.Request {
			p.Transport.RegisterProtocol("http", failing(&net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}))
			return post(p)
		}, true},
		"registered protocol's own error": {H1, nil, func(p *Peer) *http.Request {
			p.Transport.RegisterProtocol("http", failing(errors.New("no luck")))
			return post(p)
		}, false},
		"redirect and then a registered protocol's failed dial": {H1, PeerScript{TakeRequest, redirectTo("other://example.test/")}, func(p *Peer) *http.Request {
			p.Transport.RegisterProtocol("other", failing(&net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}))
			return post(p)
		}, false},
		"lost attempt and then a failed dial": {H1, PeerScript{ServeOne, TakeRequest, HangUp}, func(p *Peer) *http.Request {
			refuseDials(p, 1)
			p.WantHonest("/warm")
			return p.Request(http.MethodGet, "/", nil)
		}, false},
		"transport closed in flight": {H2C, PeerScript{TakeRequest, func(c *PeerConn) { c.Peer.Transport.Close() }}, post, false},
		"cancelled context": {H1, nil, func(p *Peer) *http.Request {
			req, cancel := p.Cancellable(http.MethodPost, "/", nil)
			cancel()
			return req
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := StartPeer(t, Medium{Mode: tc.mode, Carrier: BubblePipe}, tc.script)
				_, err := Fetch(&http.Client{Transport: p.Transport}, tc.prepare(p))
				if err == nil || errors.Is(err, ErrPeerHang) {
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
		p := StartPeer(t, H1Bubble, PeerScript{TakeRequest, AwaitClose})
		sent := p.Start(p.Request(http.MethodPost, "/", nil))
		synctest.Wait()
		p.Transport.Close()
		unsent := p.Do(p.Request(http.MethodPost, "/", nil)).Err
		if err := Await(t, sent).Err; sluice.Unsent(err) || !sluice.Unsent(unsent) || sluice.Unsent(nil) {
			t.Errorf("Unsent is %v for the request in flight, %v for the later one and %v for nil", sluice.Unsent(err), sluice.Unsent(unsent), sluice.Unsent(nil))
		}
	})
}

// Libraries assert these types, and such an error is marked as not Unsent after a redirect.
func TestErrorsKeepTheirTypeAfterARedirect(t *testing.T) {
	tr := NewTransport(t, HTTPS1)
	tr.TLSClientConfig.RootCAs = NewAuthority().Roots
	for url, want := range map[string]error{
		"http://" + RefusingAddr(t):                                       &net.OpError{},
		StartServer(t, HTTPS1, ReplyOK).URL:                               &tls.CertificateVerificationError{},
		"https://" + StartServer(t, H1, ReplyOK).Listener.Addr().String(): tls.RecordHeaderError{},
	} {
		req := NewRequest(t, http.MethodGet, url, nil)
		req.Response = &http.Response{StatusCode: http.StatusFound}
		if err := RoundTripError(t, tr, req); reflect.TypeOf(err) != reflect.TypeOf(want) || sluice.Unsent(err) {
			t.Errorf("got a %T for which Unsent is %v, want a %T for which it is false", err, sluice.Unsent(err), want)
		}
	}
}
