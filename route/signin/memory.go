// Package signin answers a proxy's demands for credentials. It does no I/O.
//
// A challenge is one scheme that a 407 response offers. A round is one request
// and its 407. An account is a proxy and the user and password in its URL. A
// [Login] follows the rounds of one request or tunnel, and a [Memory] keeps
// what they showed, so that later ones need none.
//
// Basic and Digest (RFC 7616) sign each request. A [Scheme] of the caller's
// signs a connection in, by a [Handshake] that must stay on that connection.
//
// It is part of sluice's implementation and may change in any release.
package signin

import (
	"context"
	"net/netip"
	"net/url"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/internal/bounded"
)

// A Scheme is a way of signing in that the caller provides. It is shown no
// request and none of its context's values. So the identity can depend only on
// the proxy's URL, and connections are never shared between those.
type Scheme struct {
	Name  string
	Begin func(proxy *url.URL) Handshake // nil declines
}

// A Handshake answers the challenges of one connection.
type Handshake = func(ctx context.Context, challenge string) (answer string, err error)

// maxRemembered bounds each of a Memory's maps.
const maxRemembered = 1024

// A Memory is what a transport knows of its proxies. It is safe for concurrent use.
type Memory struct {
	schemes     []Scheme
	methods     *bounded.Map[methodKey, method]
	wantsDigest *bounded.Map[string, struct{}] // by "host:port"

	countsMu sync.Mutex // makes finding and adding a count one step
	counts   *bounded.Map[nonceKey, *atomic.Uint32]
}

type account struct{ proxy, user, password string }

// A methodKey with no peer stands for whichever of the proxy's IPs has challenged last.
type methodKey struct {
	account account
	peer    netip.AddrPort
}

// A method is how to sign in. At most one field is set.
type method struct {
	basic  bool
	nonce  *nonce
	scheme *Scheme
}

// NewMemory returns a memory whose logins prefer the given schemes, in order, to Digest and Basic.
func NewMemory(schemes []Scheme) *Memory {
	return &Memory{
		schemes:     schemes,
		methods:     bounded.New[methodKey, method](maxRemembered),
		wantsDigest: bounded.New[string, struct{}](maxRemembered),
		counts:      bounded.New[nonceKey, *atomic.Uint32](maxRemembered),
	}
}

// SignsConnections reports whether a connection to a proxy may come to have an identity.
func (m *Memory) SignsConnections() bool { return m != nil && len(m.schemes) > 0 }

// Login begins a login at the proxy, whose "host:port" is name.
func (m *Memory) Login(proxy *url.URL, name string) *Login {
	password, _ := proxy.User.Password()
	l := &Login{memory: m, proxy: proxy, account: account{name, proxy.User.Username(), password}}
	remembered, known := m.methods.Get(methodKey{account: l.account})
	l.method = remembered
	if !known {
		// Like net/http, offer Basic unasked. But a password that may be meant
		// for one of the caller's schemes must not go out in clear text.
		l.method.basic = proxy.User != nil && !m.SignsConnections()
	}
	return l
}

func (m *Memory) allowsBasic(proxy string) bool {
	_, wantsDigest := m.wantsDigest.Get(proxy)
	return !wantsDigest
}
