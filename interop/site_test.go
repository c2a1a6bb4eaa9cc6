//go:build linux

package interop

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

// The files under the document root.
var (
	smallFile = randomBytes(1, 700)
	largeFile = randomBytes(2, 12<<20+1) // larger than any socket buffer or initial window
	textFile  = bytes.Repeat([]byte("a line that compresses well\n"), 4000)
)

func randomBytes(seed byte, n int) []byte {
	data := make([]byte, n)
	rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// siteFiles is a directory with a document root, www, and a private
// certificate authority: ca.pem, and server.pem with its key.
type siteFiles struct {
	dir                    string
	roots                  *x509.CertPool
	serverCert, clientCert tls.Certificate
}

func writeSite(dir string) (*siteFiles, error) {
	ca, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "interop CA"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
	if err != nil {
		return nil, err
	}
	s := &siteFiles{dir: dir, roots: x509.NewCertPool()}
	s.roots.AddCert(ca.Leaf)
	if s.serverCert, err = issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "127.0.0.1"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, &ca); err != nil {
		return nil, err
	}
	if s.clientCert, err = issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "interop client"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, &ca); err != nil {
		return nil, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(s.serverCert.PrivateKey)
	if err != nil {
		return nil, err
	}

	if err := os.Mkdir(filepath.Join(dir, "www"), 0o700); err != nil {
		return nil, err
	}
	for name, data := range map[string][]byte{
		"ca.pem":        toPEM("CERTIFICATE", ca.Leaf.Raw),
		"server.pem":    append(toPEM("CERTIFICATE", s.serverCert.Leaf.Raw), toPEM("PRIVATE KEY", key)...),
		"squid-basic":   []byte("interop:$apr1$interop$/uQVS56GAjxgoJqupzklW1\n"), // the password is opensesame
		"squid-digest":  []byte("interop:opensesame\n"),
		"www/small.bin": smallFile,
		"www/large.bin": largeFile,
		"www/text.txt":  textFile,
	} {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			return nil, err
		}
	}
	return s, handOver(dir)
}

func toPEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// issue makes a key and its certificate, which is self-signed if ca is nil.
func issue(template *x509.Certificate, ca *tls.Certificate) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(cryptorand.Reader, template, ca.Leaf, key.Public(), ca.PrivateKey)
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf, err := x509.ParseCertificate(der)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

// handler is the application behind the servers. It also serves the document
// root, for those that cannot.
func (s *siteFiles) handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServer(http.Dir(filepath.Join(s.dir, "www"))))
	mux.HandleFunc("POST /app/echo", echo)
	return mux
}

// echo answers with the request's body. It reads all of that first, since not
// every server relays both ways at once.
func echo(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Write(body)
}
