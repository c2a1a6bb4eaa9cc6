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

// connectTimeout bounds the wait for a proxy's answer to CONNECT, as in net/http.
const connectTimeout = time.Minute

var errConnectTimeout = &codec.TimeoutError{Text: "proxy did not open the tunnel: i/o timeout"}

// tunnel asks the proxy at the end of link for a connection to the origin.
func (d *Dialer) tunnel(ctx context.Context, t *Target, r Route, link *Link) error {
	origin := net.JoinHostPort(t.Host, t.Port)
	if isSOCKS(r.Proxy) {
		return socksConnect(r, link.Conn, origin)
	}
	header, err := d.ConnectHeader(ctx, r.Proxy, origin)
	if err != nil {
		return err
	}
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: origin}, Host: origin, Header: header.Clone()}
	if req.Header == nil {
		req.Header = http.Header{}
	}
	if auth := basicAuth(r.Proxy); auth != "" {
		req.Header.Set("Proxy-Authorization", auth)
	}
	timer := time.AfterFunc(connectTimeout, link.Abort)
	resp, err := d.askProxy(link.Conn, req)
	if !timer.Stop() {
		err = errConnectTimeout
	}
	if err != nil {
		return r.hopError(err)
	}
	opened := resp.StatusCode/100 == 2
	if opened {
		resp.Body = http.NoBody // what follows is the tunnel
	}
	if d.OnConnectResponse != nil {
		if err := d.OnConnectResponse(ctx, r.Proxy, req, resp); err != nil {
			return err
		}
	}
	if !opened {
		status := codec.Excerpt(resp.Status)
		if !strings.Contains(resp.Status, " ") {
			status += " and no reason (unknown status code)"
		}
		return r.hopError(fmt.Errorf("proxy answered CONNECT %s with %s", origin, status))
	}
	return nil
}

// askProxy sends req and returns the final answer to it.
func (d *Dialer) askProxy(conn net.Conn, req *http.Request) (*http.Response, error) {
	if err := req.Write(conn); err != nil {
		return nil, err
	}
	// Nothing of the origin's is lost with this buffer: in TLS the client speaks first.
	limited := &io.LimitedReader{R: conn, N: int64(d.MaxHeadBytes)}
	in := bufio.NewReader(limited)
	resp, err := http.ReadResponse(in, req)
	for err == nil && codec.Informational(resp.StatusCode) {
		resp, err = http.ReadResponse(in, req)
	}
	if err != nil && limited.N <= 0 {
		return nil, codec.HeadTooLarge(d.MaxHeadBytes)
	}
	return resp, err
}

func socksConnect(r Route, conn net.Conn, origin string) error {
	var auth *proxy.Auth
	if user := r.Proxy.User; user != nil {
		password, _ := user.Password()
		auth = &proxy.Auth{User: user.Username(), Password: password}
	}
	dialer, err := proxy.SOCKS5("tcp", r.Name, auth, dialled{conn})
	if err == nil {
		_, err = dialer.Dial("tcp", origin)
	}
	return err
}

// dialled lends an open connection to the SOCKS library, which expects to dial.
type dialled struct{ net.Conn }

func (d dialled) Dial(string, string) (net.Conn, error) { return d, nil }
func (dialled) Close() error                            { return nil }
