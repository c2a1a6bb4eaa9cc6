package route

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/net/proxy"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route/signin"
)

// connectTimeout bounds the wait for a proxy's answer to CONNECT, as in net/http.
const connectTimeout = time.Minute

var (
	errConnectTimeout = &codec.TimeoutError{Text: "proxy did not open the tunnel: i/o timeout"}
	// errRedial never leaves the package.
	errRedial = errors.New("sluice: the proxy's challenge must be answered on a new connection")
)

// A ProxyError is a proxy's refusal of CONNECT.
type ProxyError struct {
	StatusCode int
	Header     http.Header

	text string
}

// Error names the status, and shows nothing of the header.
func (e *ProxyError) Error() string {
	if e.text == "" {
		return fmt.Sprintf("proxy answered CONNECT with status %d", e.StatusCode)
	}
	return e.text
}

func refusalOf(origin string, resp *http.Response) *ProxyError {
	text := fmt.Sprintf("proxy answered CONNECT %s with %s", origin, codec.Excerpt(resp.Status))
	if !strings.Contains(resp.Status, " ") {
		text += " and no reason (unknown status code)"
	}
	return &ProxyError{StatusCode: resp.StatusCode, Header: resp.Header, text: text}
}

// tunnel asks the proxy at the end of link for a connection to the origin.
func (d *Dialer) tunnel(ctx context.Context, v *visit, r Route, link *Link) error {
	origin := net.JoinHostPort(v.Host, v.Port)
	if isSOCKS(r.Proxy) {
		err := socksConnect(r, link.Conn, origin)
		if err == nil {
			v.contact = answered
		}
		return err
	}
	header, err := d.ConnectHeader(ctx, r.Proxy, origin)
	if err != nil {
		return err
	}
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: origin}, Host: origin, Header: header.Clone()}
	if req.Header == nil {
		req.Header = http.Header{}
	}
	resp, err := d.signInAndAsk(ctx, v, r, link, req)
	if err != nil {
		return err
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
		return r.hopError(refusalOf(origin, resp))
	}
	return nil
}

// signInAndAsk sends req until the answer is not a challenge that can be met.
// It returns errRedial if the connection does not last that long.
func (d *Dialer) signInAndAsk(ctx context.Context, v *visit, r Route, link *Link, req *http.Request) (*http.Response, error) {
	// As in net/http, credentials in the proxy's URL replace those in the header.
	if r.Proxy.User == nil && req.Header.Get("Proxy-Authorization") != "" {
		return d.askProxy(v, r, link, req)
	}
	if v.login == nil {
		v.login = d.Logins.Login(r.Proxy, r.Name)
	}
	for use := signin.Unused; ; use = signin.Continued {
		credentials, err := v.login.Credentials(ctx, signin.Request{Method: req.Method, Target: req.Host, Conn: use, Peer: r.IP})
		if err != nil {
			return nil, r.hopError(err)
		}
		req.Header.Del("Proxy-Authorization")
		if credentials != "" {
			req.Header.Set("Proxy-Authorization", credentials)
		}
		resp, err := d.askProxy(v, r, link, req)
		if use == signin.Continued && cutOff(err) {
			return nil, errRedial // it closed after its challenge, without saying that it would
		}
		if err != nil || resp.StatusCode != http.StatusProxyAuthRequired || !v.login.Challenged(resp.Header) {
			return resp, err
		}
		if !drain(link, resp, DrainTime(v.login.NeedsConn())) {
			return nil, errRedial
		}
	}
}

// DrainTime is how long the body of a response is waited for, so that the next
// request can use its connection. That is short unless no other connection will do.
func DrainTime(connNeeded bool) time.Duration {
	if connNeeded {
		return proxyPatience
	}
	return AttemptDelay
}

// drain discards resp's body, and reports whether link can carry another request.
func drain(link *Link, resp *http.Response, limit time.Duration) bool {
	if resp.Close || resp.ContentLength > codec.MaxDrain {
		return false
	}
	timer := time.AfterFunc(limit, link.Abort)
	_, err := io.CopyN(io.Discard, resp.Body, codec.MaxDrain+1)
	return timer.Stop() && err == io.EOF
}

// askProxy sends req and returns the final answer to it.
func (d *Dialer) askProxy(v *visit, r Route, link *Link, req *http.Request) (*http.Response, error) {
	timer := time.AfterFunc(connectTimeout, link.Abort)
	resp, err := d.exchange(link.Conn, req)
	if !timer.Stop() {
		err = errConnectTimeout
	}
	if err != nil {
		return nil, r.hopError(err)
	}
	v.contact = answered
	return resp, nil
}

func (d *Dialer) exchange(conn net.Conn, req *http.Request) (*http.Response, error) {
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
	limited.N += 2 * codec.MaxDrain // for the body and its framing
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
