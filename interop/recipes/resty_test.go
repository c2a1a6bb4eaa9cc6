//go:build linux

package recipes

import (
	"io"
	"net/http"
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestRestySetters(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		s := StartServer(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.WriteString(w, r.Proto+" "+r.TLS.PeerCertificates[0].Subject.CommonName)
		}, requireClientCert)
		client, tr := newResty(rootsFile(t), CA.Issue("resty"))
		defer tr.Close()
		res, err := client.R().SetBody("text").Post(s.URL)
		must(t, err)
		AssertEqual(t, "reply", res.String(), m.Proto()+" resty")
		assertCarried(t, tr, 1)
	}, HTTPS1, H2)
}
