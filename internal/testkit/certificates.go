package testkit

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"time"
)

var (
	// CA is the authority that NewTransport trusts.
	CA = NewAuthority()
	// ServerNames are the names and IPs in ServerCert, StartServer's default.
	ServerNames = []string{"example.test", "*.example.test", "localhost", "127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4", "::1"}
	ServerCert  = CA.Issue(ServerNames...)
)

// An Authority issues certificates that are valid on the real clock and on
// synctest's, which starts in 2000.
type Authority struct {
	self  tls.Certificate
	Roots *x509.CertPool
}

func NewAuthority() *Authority {
	ca := &Authority{Roots: x509.NewCertPool()}
	ca.self = ca.sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "sluice test authority"},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	ca.Roots.AddCert(ca.self.Leaf)
	return ca
}

// Issue returns a server and client certificate for host names and IPs. The
// first is also its common name.
func (ca *Authority) Issue(names ...string) tls.Certificate {
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: names[0]},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	return ca.sign(template)
}

// sign makes a key and certifies it. The authority's first certificate signs itself.
func (ca *Authority) sign(template *x509.Certificate) tls.Certificate {
	template.NotBefore = time.Date(1990, 1, 1, 0, 0, 0, 0, time.UTC)
	template.NotAfter = time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)
	key := Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	parent, parentKey := ca.self.Leaf, ca.self.PrivateKey
	if parent == nil {
		parent, parentKey = template, key
	}
	der := Must(x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: Must(x509.ParseCertificate(der))}
}
