//go:build linux

package recipes

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// assertCarried checks by its Stats how many requests tr has sent.
func assertCarried(t *testing.T, tr *sluice.Transport, requests uint64) {
	t.Helper()
	total := tr.Stats().Total
	AssertEqual(t, "requests that sluice carried", total.Dials+total.Reuses, requests)
}

func certPEM(cert tls.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Certificate[0]})
}

// pairPEM returns a certificate and its key.
func pairPEM(cert tls.Certificate) []byte {
	key := &pem.Block{Type: "PRIVATE KEY", Bytes: Must(x509.MarshalPKCS8PrivateKey(cert.PrivateKey))}
	return append(certPEM(cert), pem.EncodeToMemory(key)...)
}

func tempFile(t *testing.T, data []byte) string {
	name := filepath.Join(t.TempDir(), "file.pem")
	must(t, os.WriteFile(name, data, 0o600))
	return name
}

// rootsFile returns a file of roots under which the test servers are trusted.
func rootsFile(t *testing.T) string { return tempFile(t, certPEM(ServerCert)) }

func requireClientCert(s *httptest.Server) {
	s.TLS.ClientAuth = tls.RequireAndVerifyClientCert
	s.TLS.ClientCAs = CA.Roots
}

// behindDeadIP returns a URL for s whose host's first IP never answers.
func behindDeadIP(t *testing.T, s *httptest.Server) string {
	port := netip.MustParseAddrPort(s.Listener.Addr().String()).Port()
	dead := netip.AddrPortFrom(netip.MustParseAddr(IPB), port)
	// Linux ignores further attempts to connect once a listener's queue is full.
	fd := Must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	t.Cleanup(func() { unix.Close(fd) })
	must(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: dead.Addr().As4(), Port: int(port)}))
	must(t, unix.Listen(fd, 0))
	filler := Must(net.Dial("tcp", dead.String()))
	t.Cleanup(func() { filler.Close() })
	Eventually(t, "a full queue", func() bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return ready == 1
	})

	system := net.DefaultResolver
	net.DefaultResolver = ResolverOf(IPB, IPA)
	t.Cleanup(func() { net.DefaultResolver = system })
	return strings.Replace(s.URL, IPA, "example.test", 1)
}

// assertRoutesRace checks that a request to a URL from behindDeadIP tries the
// second IP without waiting for the first to fail.
func assertRoutesRace(t *testing.T, send func(context.Context)) {
	t.Helper()
	var events Journal
	ipOf := func(addr string) netip.Addr { return netip.MustParseAddrPort(addr).Addr() }
	send(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
		ConnectStart: func(_, addr string) { events.Add("start %s", ipOf(addr)) },
		ConnectDone:  func(_, addr string, _ error) { events.Add("done %s", ipOf(addr)) },
	}))
	all := slices.Compact(events.All())
	AssertEqual(t, "first connect events", all[:min(len(all), 3)], []string{"start " + IPB, "start " + IPA, "done " + IPA})
}
