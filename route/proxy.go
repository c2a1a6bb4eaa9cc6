package route

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/net/proxy"

	"github.com/sluice/sluice/codec"
)

// tunnelTimeout bounds a proxy that accepts a connection and says nothing.
const tunnelTimeout = time.Minute

var errTunnelTimeout = &codec.TimeoutError{Text: "proxy did not open the tunnel: i/o timeout"}

// tunnel asks the proxy at the end of link for a connection to the origin.
func (d *Dialer) tunnel(ctx context.Context, t *Target, link *Link) (err error) {
	origin := net.JoinHostPort(t.Host, t.Port)
	timer := time.AfterFunc(tunnelTimeout, link.Abort)
	if isSOCKS(t.ProxyURL) {
		err = d.socksConnect(t, link.Conn, origin)
	} else {
		err = d.httpConnect(ctx, t, link.Conn, origin)
	}
	if !timer.Stop() {
		return t.hopError(errTunnelTimeout)
	}
	return err
}

func (d *Dialer) httpConnect(ctx context.Context, t *Target, conn net.Conn, origin string) error {
	header, err := d.ConnectHeader(ctx, t.ProxyURL, origin)
	if err != nil {
		return err
	}
	if header = header.Clone(); header == nil {
		header = http.Header{}
	}
	if auth := t.ProxyAuth(); auth != "" {
		header.Set("Proxy-Authorization", auth)
	}
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: origin}, Host: origin, Header: header}
	if err := req.Write(conn); err != nil {
		return t.hopError(err)
	}
	// Nothing of the origin's is lost with this buffer: in TLS the client speaks first.
	limited := &io.LimitedReader{R: conn, N: int64(d.MaxHeadBytes)}
	in := bufio.NewReader(limited)
	resp, err := http.ReadResponse(in, req)
	for err == nil && codec.Informational(resp.StatusCode) {
		resp, err = http.ReadResponse(in, req)
	}
	if err != nil {
		if limited.N <= 0 {
			err = codec.HeadTooLarge(d.MaxHeadBytes)
		}
		return t.hopError(err)
	}
	opened := resp.StatusCode/100 == 2
	if opened {
		resp.Body = http.NoBody // what follows is the tunnel
	}
	if d.OnConnectResponse != nil {
		if err := d.OnConnectResponse(ctx, t.ProxyURL, req, resp); err != nil {
			return err
		}
	}
	if !opened {
		status := codec.Excerpt(resp.Status)
		if !strings.Contains(resp.Status, " ") {
			status += " and no reason (unknown status code)"
		}
		return t.hopError(fmt.Errorf("proxy answered CONNECT %s with %s", origin, status))
	}
	return nil
}

func (d *Dialer) socksConnect(t *Target, conn net.Conn, origin string) error {
	var auth *proxy.Auth
	if user := t.ProxyURL.User; user != nil {
		password, _ := user.Password()
		auth = &proxy.Auth{User: user.Username(), Password: password}
	}
	dialer, err := proxy.SOCKS5("tcp", net.JoinHostPort(d.FirstHop(t)), auth, dialled{conn})
	if err == nil {
		_, err = dialer.Dial("tcp", origin)
	}
	return err
}

// dialled lends an open connection to the SOCKS library, which expects to dial.
type dialled struct{ net.Conn }

func (d dialled) Dial(string, string) (net.Conn, error) { return d, nil }
func (dialled) Close() error                            { return nil }
