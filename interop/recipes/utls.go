package recipes

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"

	utls "github.com/refraction-networking/utls"

	"github.com/sluice/sluice"
)

type utlsConn struct{ *utls.UConn }

func (c utlsConn) ConnectionState() tls.ConnectionState {
	s := c.UConn.ConnectionState()
	return tls.ConnectionState{Version: s.Version, HandshakeComplete: s.HandshakeComplete, CipherSuite: s.CipherSuite,
		NegotiatedProtocol: s.NegotiatedProtocol, ServerName: s.ServerName, PeerCertificates: s.PeerCertificates}
}

func newUTLS(roots *x509.CertPool) *sluice.Transport {
	t := sluice.New()
	t.Proxy = nil // inside a proxy's tunnel, the handshake would be crypto/tls's
	t.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := t.Dialer.DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		host, _, _ := net.SplitHostPort(addr)
		config := &utls.Config{ServerName: host, RootCAs: roots}
		return utlsConn{utls.UClient(conn, config, utls.HelloChrome_Auto)}, nil
	}
	return t
}
