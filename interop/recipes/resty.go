package recipes

import (
	"crypto/tls"

	"github.com/go-resty/resty/v2"

	"github.com/sluice/sluice"
)

func newResty(caFile string, clientCert tls.Certificate) (*resty.Client, *sluice.Transport) {
	t := sluice.New()
	client := resty.New().
		SetTransport(t.Standard()). // first: the setters change the transport that is there
		SetRootCertificate(caFile).
		SetCertificates(clientCert)
	return client, t
}
