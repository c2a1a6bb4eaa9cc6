package signin

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"

	"golang.org/x/net/http/httpguts"
)

// maxRounds is how many 407s one login answers. NTLM needs two.
const maxRounds = 5

// A Use says what a request's connection has carried before.
type Use uint8

const (
	Unused    Use = iota
	Reused        // other requests, which have signed it in if that is needed
	Continued     // this request's last round
)

// A Request is what credentials may depend on.
type Request struct {
	Method, Target string // as in the request line
	Body           []byte
	BodyUnknown    bool // there is a body, but it is not in memory
	Conn           Use
	Peer           netip.AddrPort // the proxy's IP, if it is known
}

// A Login is for one goroutine, which calls Credentials before each request
// and Challenged after each 407.
type Login struct {
	memory  *Memory
	proxy   *url.URL
	account account
	method  method
	rounds  int

	// For Digest.
	digestStep digestStep
	peer       netip.AddrPort // of the last request
	count      uint32         // the nonce count that was last sent

	// For a Scheme.
	handshake Handshake // nil until it is begun
	answers   int       // how many it has given
	challenge string    // the next for it to answer
}

// Credentials returns the next request's Proxy-Authorization, which may be empty.
func (l *Login) Credentials(ctx context.Context, req Request) (string, error) {
	if req.Peer != l.peer {
		l.moveTo(req.Peer)
	}
	switch {
	case l.method.scheme != nil:
		return l.shakeHands(ctx, req.Conn)
	case l.method.nonce != nil:
		return l.digest(req)
	case l.method.basic && l.memory.allowsBasic(l.account.proxy):
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(l.account.user+":"+l.account.password)), nil
	}
	return "", nil
}

// HasJustBegun reports whether the last credentials opened a handshake.
func (l *Login) HasJustBegun() bool { return l.answers == 1 }

// NeedsConn reports whether the next round must be on the last one's connection.
// A handshake may open on another, but only once, or it could go from one idle
// connection to the next and sign in on none.
func (l *Login) NeedsConn() bool { return l.answers > 0 || l.method.scheme != nil && l.rounds > 1 }

// Challenged takes the header of a 407, and reports whether another round may succeed.
func (l *Login) Challenged(header http.Header) bool {
	offers := challengesOf(header)
	if _, offered := offers.find("Digest"); offered {
		l.memory.wantsDigest.Put(l.account.proxy, struct{}{})
	}
	l.rounds++
	if l.rounds > maxRounds {
		return false
	}
	if l.answers > 0 {
		if next, offered := offers.find(l.method.scheme.Name); offered {
			l.challenge = next.text()
			return l.challenge != "" // the bare name is a refusal
		}
		l.answers = 0
	}
	return l.chooseScheme(offers) || l.proxy.User != nil && (l.chooseDigest(offers) || l.chooseBasic(offers))
}

// adopt makes m the method of this login, and the first that later ones try.
func (l *Login) adopt(m method) {
	l.method = m
	l.memory.methods.Put(methodKey{account: l.account}, m)
	l.memory.methods.Put(methodKey{l.account, l.peer}, m)
}

func (l *Login) chooseBasic(offers challenges) bool {
	_, offered := offers.find("Basic")
	if !offered || l.method.basic || !l.memory.allowsBasic(l.account.proxy) {
		return false
	}
	l.adopt(method{basic: true})
	return true
}

func (l *Login) chooseScheme(offers challenges) bool {
	for i := range l.memory.schemes {
		scheme := &l.memory.schemes[i]
		first, offered := offers.find(scheme.Name)
		if !offered {
			continue
		}
		l.handshake = scheme.Begin(l.proxy)
		if l.handshake != nil {
			l.challenge = first.text()
			l.adopt(method{scheme: scheme})
			return true
		}
	}
	return false
}

// shakeHands returns the handshake's next answer. If its connection has gone, it starts again.
func (l *Login) shakeHands(ctx context.Context, conn Use) (string, error) {
	if conn != Continued && l.answers > 0 {
		l.handshake = nil
		l.answers = 0
		l.challenge = ""
	}
	if conn == Reused {
		return "", nil
	}
	scheme := l.method.scheme
	if l.handshake == nil {
		l.handshake = scheme.Begin(l.proxy)
	}
	if l.handshake == nil {
		return "", nil
	}
	answer, err := l.handshake(withoutValues{ctx}, l.challenge)
	if err != nil {
		return "", fmt.Errorf("sluice: signing in to the proxy with %s: %w", scheme.Name, err)
	}
	if !httpguts.ValidHeaderFieldValue(answer) {
		return "", fmt.Errorf("sluice: ProxyAuth's answer for %s is not a valid header value", scheme.Name)
	}
	l.answers++
	return scheme.Name + " " + answer, nil
}

// withoutValues keeps a handshake from learning which request it is for.
type withoutValues struct{ context.Context }

func (withoutValues) Value(any) any { return nil }
