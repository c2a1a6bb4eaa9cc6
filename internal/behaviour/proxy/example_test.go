package proxy_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// This file has the examples of docs/proxies.md, apart from NTLM's, which is in interop/.

func TestPageShowsTestedCode(t *testing.T) {
	squeeze := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	read := func(path string) string { return string(Must(os.ReadFile(path))) }
	tested := read("example_test.go")
	ntlm, err := os.ReadFile("../../../interop/ntlm_test.go")
	if err != nil {
		t.Skip("interop/ is another module, and is not here")
	}
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read("../../../docs/proxies.md"), -1)
	AssertEqual(t, "the page has examples", len(blocks) > 0, true)
	for _, block := range blocks {
		if !strings.Contains(squeeze(tested+string(ntlm)), squeeze(block[1])) {
			t.Errorf("no test has:\n%s", block[1])
		}
	}
}

func TestListExample(t *testing.T) {
	s := newScene(t, HTTPS1)
	primary := deadProxy(t)
	backup := s.startProxy("http", nil, func(c *client, _ *http.Request) bool { return c.challenge("Negotiate") }).URL

	transport := sluice.New()
	transport.Proxy = nil // New sets it
	transport.Proxies = func(*http.Request) ([]*url.URL, error) {
		return []*url.URL{primary, backup, nil}, nil // nil means direct
	}

	defer transport.Close()
	transport.Resolver = new(SimDNS)
	_, err := (&http.Client{Transport: transport}).Get(s.URL)
	if refusal, ok := errors.AsType[*sluice.ProxyError](err); ok {
		err = fmt.Errorf("status %d, offering %q", refusal.StatusCode, refusal.Header["Proxy-Authenticate"])
	}
	AssertErrorText(t, err, `status 407, offering ["Negotiate"]`)
}

var errNotPublic = errors.New("the address is not public")

func newGuardedTransport(alsoInternal ...netip.Prefix) *sluice.Transport {
	transport := sluice.New()
	transport.Proxy = nil
	transport.Dialer.Control = func(_, address string, _ syscall.RawConn) error {
		target, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		ip := target.Addr().Unmap().WithZone("")
		public := ip.IsGlobalUnicast() && !ip.IsPrivate()
		for _, prefix := range alsoInternal {
			public = public && !prefix.Contains(ip)
		}
		if !public {
			return errNotPublic
		}
		return nil
	}
	return transport
}

func readAtMost(resp *http.Response, limit int64) ([]byte, error) {
	defer resp.Body.Close()
	return io.ReadAll(http.MaxBytesReader(nil, resp.Body, limit))
}

func TestGuardExample(t *testing.T) {
	s := newScene(t, H1)
	transport := newGuardedTransport()
	defer transport.Close()
	transport.Resolver = new(SimDNS)
	AssertErrorIs(t, RoundTripError(t, transport, NewRequest(t, "GET", s.URL, nil)), errNotPublic)
	AssertEqual(t, "requests run", s.runs.Load(), 0)
}

func TestCapExample(t *testing.T) {
	f := NewFixture(t, H1, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Encoding", "gzip")
		io.WriteString(w, GzipOf(strings.Repeat("a", 1<<20)))
	})
	body, err := readAtMost(Must(f.Client.Get(f.URL)), 64<<10)
	AssertErrorType[*http.MaxBytesError](t, err)
	AssertEqual(t, "bytes read", len(body), 64<<10)
}
