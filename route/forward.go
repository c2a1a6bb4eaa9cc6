package route

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route/signin"
)

const (
	// maxOpeningBody is the largest body that goes with the first round of a handshake.
	maxOpeningBody = 16 << 10
	// standInRounds is how many rounds may pass before a request opens its handshakes itself.
	standInRounds = 4
)

// A Forwarding is one plain HTTP request that may be given to a proxy whole,
// with no tunnel. Its form and credentials follow the route of each attempt.
//
// A request with a long or streamed body has a stand-in, a HEAD for the same URL,
// open a handshake for it. The body would be sent in vain, and some proxies,
// Squid 5 among them, hang on a connection whose long body they have refused.
type Forwarding struct {
	logins        *signin.Memory
	signsInItself bool // the request has a Proxy-Authorization
	rounds        int

	// Of the last attempt.
	head    codec.Request
	proxy   *url.URL
	login   *signin.Login // nil unless sluice answers that proxy's challenges
	standIn standInState
}

// A standInState says what has become of a Forwarding's stand-in.
type standInState uint8

const (
	standInReady    standInState = iota
	standInSent                  // by the last attempt
	standInAdmitted              // so its connection is signed in, or need not be
	standInSpent                 // another would gain nothing
)

// Forwarding returns nil if none of t's proxies would forward head. It may change t's address.
func (d *Dialer) Forwarding(t *Target, head *codec.Request) (*Forwarding, error) {
	if !slices.ContainsFunc(t.Proxies, t.forwardsVia) {
		return nil, nil
	}
	if head.Authority == "" {
		return nil, codec.ErrInvalidHost
	}
	f := &Forwarding{logins: d.Logins, signsInItself: slices.ContainsFunc(head.Fields, isProxyAuthorization)}
	t.OwnLogin = f.signsInItself && d.Logins.SignsConnections()
	return f, nil
}

func isProxyAuthorization(f codec.Field) bool { return codec.Is(f.Name, "Proxy-Authorization") }

// Fit returns the head to send in place of original on a connection that has taken route r.
func (f *Forwarding) Fit(ctx context.Context, original *codec.Request, r Route, use signin.Use) (_ *codec.Request, err error) {
	switch f.standIn {
	case standInSent:
		f.standIn = standInReady
	case standInAdmitted:
		f.standIn = standInSpent
		if use == signin.Continued {
			use = signin.Reused
		}
	}
	f.head = *original
	head := &f.head
	head.ViaProxy = forwards(r.Proxy)
	switch {
	case !head.ViaProxy:
		f.login = nil
		head.Fields = slices.DeleteFunc(slices.Clone(head.Fields), isProxyAuthorization)
		return head, nil
	case f.signsInItself:
		return head, nil
	case f.login == nil || r.Proxy.String() != f.proxy.String():
		f.proxy = r.Proxy
		f.login = f.logins.Login(r.Proxy, r.Name)
	}
	head.ProxyAuth, err = f.login.Credentials(ctx, signin.Request{
		Method: head.Method, Target: absoluteTarget(head), Conn: use, Peer: r.IP,
		Body: head.Payload, BodyUnknown: head.HasBody && head.Payload == nil,
	})
	if f.login.HasJustBegun() {
		f.openHandshake(head)
	}
	return head, err
}

// openHandshake changes head so that its connection lasts until the next round.
func (f *Forwarding) openHandshake(head *codec.Request) {
	head.Close = head.SaysClose
	isLight := !head.HasBody || head.Payload != nil && len(head.Payload) <= maxOpeningBody
	if isLight || f.standIn != standInReady || f.rounds >= standInRounds {
		return
	}
	f.standIn = standInSent
	*head = codec.Request{
		Method: http.MethodHead, Scheme: head.Scheme, Authority: head.Authority,
		Path: head.Path, Query: head.Query, HasQuery: head.HasQuery,
		UserAgent: head.UserAgent, HasUserAgent: head.HasUserAgent,
		ViaProxy: true, ProxyAuth: head.ProxyAuth, Pooled: head.Pooled, Trace: head.Trace,
	}
}

// SentStandIn reports whether the last head from Fit was not the caller's request.
func (f *Forwarding) SentStandIn() bool { return f.standIn == standInSent }

// absoluteTarget returns what the request line of a forwarded request has after the method.
func absoluteTarget(head *codec.Request) string {
	origin, mark := "", ""
	if strings.HasPrefix(head.Path, "/") {
		origin = head.Scheme + "://" + head.Authority
	}
	if head.HasQuery {
		mark = "?"
	}
	return origin + head.Path + mark + head.Query
}

// FollowsUp reports whether resp calls for another attempt: it is a challenge
// that can be answered, or the response to a stand-in.
func (f *Forwarding) FollowsUp(resp *http.Response) bool {
	f.rounds++
	challenged := f.login != nil && resp.StatusCode == http.StatusProxyAuthRequired
	answerable := challenged && f.login.Challenged(resp.Header)
	if answerable || f.standIn != standInSent {
		return answerable
	}
	f.standIn = standInAdmitted
	if challenged {
		f.standIn = standInSpent // the caller is to see the refusal of its own request
	}
	return true
}

// NeedsConn reports whether the answer is good only on the connection that the challenge came on.
func (f *Forwarding) NeedsConn() bool { return f.login.NeedsConn() }
