package testkit

// overlay.json adds this file to internal/testkit.

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	quichttp "github.com/quic-go/quic-go/http3"

	"github.com/sluice/sluice/http3"
)

func init() { HTTP3 = newHTTP3Fixture }

const discoveryPath = "/discover-http3"

const (
	oneConnection = "a limit of one connection leaves no room for QUIC"
	otherOrigin   = "it uses a host name or transport that has not discovered HTTP/3"
	aboutTCP      = "it is about TCP's dials or sockets"
)

// notNeutral lists the tests that cannot hold for an alternative protocol.
var notNeutral = map[string]string{
	"TestReadingExactlyTheLengthKeepsTheConnection": oneConnection,
	"TestBodylessResponsesFreeTheConnection":        oneConnection,
	"TestMaxResponseHeaderBytes":                    otherOrigin,
	"TestCloneHasAPoolOfItsOwn":                     otherOrigin,
	"TestRequestIsNotModified":                      otherOrigin,
	"TestEveryTraceHookFiresInOrder":                aboutTCP,
	"TestTraceArguments":                            aboutTCP,
	"TestSluiceCarriesItsRequests":                  aboutTCP,
	"TestIdleSocketClosedByServerIsDropped":         aboutTCP,
	"TestLifetimeTooShortToUseStillServes":          "the QUIC connection expires unused",
	"TestAlternativeTakesOverAndIsDropped":          "it has an alternative of its own",
}

// newHTTP3Fixture serves handler over QUIC alone. Its client finds the way there before each request.
func newHTTP3Fixture(t testing.TB, handler http.HandlerFunc, options ...func(*httptest.Server)) *Fixture {
	if reason := notNeutral[strings.Split(t.Name(), "/")[0]]; reason != "" {
		t.Skip(reason)
	}
	if len(options) > 0 {
		t.Skip("the test configures a TCP server")
	}
	socket := Must(net.ListenPacket("udp", "127.0.0.1:0"))
	server := &quichttp.Server{Handler: handler, TLSConfig: &tls.Config{Certificates: []tls.Certificate{ServerCert}}}
	var serving sync.WaitGroup
	serving.Go(func() { server.Serve(socket) })
	t.Cleanup(func() {
		server.Close()
		socket.Close()
		serving.Wait()
	})
	f := NewFixture(t, H2, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != discoveryPath {
			t.Errorf("%s %s came over TCP", r.Method, r.URL)
		}
		w.Header().Set("Alt-Svc", fmt.Sprintf(`h3=":%d"`, socket.LocalAddr().(*net.UDPAddr).Port))
	})
	http3.Enable(f.Transport, http3.Options{Backoff: time.Nanosecond})
	var discovering sync.Mutex
	f.Transport.RegisterProtocol("https", TripFunc(func(req *http.Request) (*http.Response, error) {
		if req.URL.Path != discoveryPath {
			discovering.Lock()
			defer discovering.Unlock()
			discover(t, f)
		}
		return nil, http.ErrSkipAltProtocol
	}))
	return f
}

// discover makes a QUIC connection, unless there is one.
func discover(t testing.TB, f *Fixture) {
	if conns := f.Transport.Stats().Total.Other[H3.Proto()]; conns.Active+conns.Idle == 0 {
		Fetch(&http.Client{Transport: f.Transport}, NewRequest(t, http.MethodGet, f.URL+discoveryPath, nil))
		Eventually(t, "the QUIC dial", func() bool { return f.Transport.Stats().Total.Dialing == 0 })
	}
}
