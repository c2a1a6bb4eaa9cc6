//go:build unix

package http3_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice/http3"
	. "github.com/sluice/sluice/internal/testkit"
)

// The test runs itself again as the client, which the handler stops for longer than silence takes to notice.
func TestPausedClientKeepsItsConnection(t *testing.T) {
	if url := os.Getenv("PAUSED_CLIENT_URL"); url != "" {
		runPausedClient(t, url)
		return
	}
	t.Parallel()
	client := make(chan *os.Process, 1)
	s := newSite(t, siteConfig{handler: func(w http.ResponseWriter, r *http.Request) {
		process := <-client
		process.Signal(syscall.SIGSTOP)
		time.Sleep(3 * time.Second)
		process.Signal(syscall.SIGCONT)
		time.Sleep(longEnoughToBeQuiet)
		io.WriteString(w, r.Proto)
	}})
	var output strings.Builder
	cmd := exec.CommandContext(t.Context(), Must(os.Executable()), "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "PAUSED_CLIENT_URL="+s.URL, "PAUSED_CLIENT_ROOT="+hex.EncodeToString(ServerCert.Leaf.Raw))
	cmd.Stdout = &output
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	client <- cmd.Process
	if err := cmd.Wait(); err != nil || s.ran("/pause") != 1 {
		t.Errorf("got %v after %d runs:\n%s", err, s.ran("/pause"), &output)
	}
}

func runPausedClient(t *testing.T, url string) {
	tr := NewTransport(t, H2)
	tr.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
	tr.TLSClientConfig.RootCAs.AddCert(Must(x509.ParseCertificate(Must(hex.DecodeString(os.Getenv("PAUSED_CLIENT_ROOT"))))))
	http3.Enable(tr, http3.Options{})
	s := &site{t: t, Fixture: &Fixture{URL: url, Transport: tr, Client: &http.Client{Transport: tr}}}
	s.upgrade()
	if _, got := s.fetch(http.MethodPost, "/pause", nil); got != overQUIC || len(s.totals().Closes) != 0 {
		t.Errorf("got %q and %+v", got, s.totals())
	}
}
