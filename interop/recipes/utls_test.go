//go:build linux

package recipes

import (
	"context"
	"net"
	"net/http"
	"os/exec"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// http2Servers start a server and return its URL.
var http2Servers = map[string]func(*testing.T) string{
	"Go":      func(t *testing.T) string { return StartServer(t, H2, ReplyOK, OfferBothProtocols).URL },
	"nghttpd": startNghttpd,
}

func startNghttpd(t *testing.T) string {
	const port = "8443" // free, since the namespace is this process's own
	pair := tempFile(t, pairPEM(ServerCert))
	program, err := exec.LookPath("nghttpd")
	if err != nil {
		program = "/usr/sbin/nghttpd" // only root has this in its PATH
	}
	cmd := exec.CommandContext(t.Context(), program, "--address="+IPA, "--htdocs="+t.TempDir(), port, pair, pair)
	must(t, cmd.Start())
	t.Cleanup(func() { cmd.Wait() })
	addr := net.JoinHostPort(IPA, port)
	Eventually(t, "nghttpd to listen", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return "https://" + addr
}

func TestUTLSGetsHTTP2(t *testing.T) {
	for name, start := range http2Servers {
		t.Run(name, func(t *testing.T) {
			url := start(t)
			tr := newUTLS(CA.Roots)
			defer tr.Close()
			for range 2 {
				res := Send(t, &http.Client{Transport: tr}, NewRequest(t, "GET", url, nil))
				ReadBody(t, res)
				AssertEqual(t, "protocol", res.Proto, "HTTP/2.0")
				AssertEqual(t, "certificate", res.TLS.PeerCertificates[0].Equal(ServerCert.Leaf), true)
			}
			assertCarried(t, tr, 2)
		})
	}
}

func TestUTLSVerifiesTheServer(t *testing.T) {
	tr := newUTLS(NewAuthority().Roots)
	defer tr.Close()
	AssertErrorText(t, RoundTripError(t, tr, NewRequest(t, "GET", StartServer(t, H2, ReplyOK).URL, nil)), "unknown authority")
}

func newUTLSWithoutAdapter(t *testing.T) *sluice.Transport {
	tr := newUTLS(CA.Roots)
	t.Cleanup(func() { tr.Close() })
	adapted := tr.DialTLSContext
	tr.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := adapted(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return conn.(utlsConn).UConn, nil
	}
	return tr
}

func TestUTLSWithoutTheAdapterNamesTheCause(t *testing.T) {
	for name, start := range http2Servers {
		t.Run(name, func(t *testing.T) {
			err := RoundTripError(t, newUTLSWithoutAdapter(t), NewRequest(t, "GET", start(t), nil))
			AssertErrorText(t, err, "the server spoke HTTP/2")
		})
	}
}

func TestUTLSNeedsNoAdapterForHTTP1(t *testing.T) {
	tr := newUTLSWithoutAdapter(t)
	AssertEqual(t, "protocol", Get(t, &http.Client{Transport: tr}, StartServer(t, HTTPS1, ReplyProto).URL), "HTTP/1.1")
	assertCarried(t, tr, 1)
}
