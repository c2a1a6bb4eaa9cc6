package signin

import (
	"bytes"
	"io"
	"net/netip"
	"strings"
	"sync/atomic"

	"github.com/icholy/digest"
)

// maxDigestChallenge bounds what is remembered of one challenge. Real ones have about 200 bytes.
const maxDigestChallenge = 8 << 10

// A nonce is a Digest challenge and the number of requests signed with it.
type nonce struct {
	challenge digest.Challenge
	count     *atomic.Uint32
}

type nonceKey struct{ proxy, nonce string }

// A digestStep is what a login's last request had for Digest. Only chooseDigest and moveTo change it.
type digestStep uint8

const (
	guessing  digestStep = iota // whatever was remembered
	answering                   // the answer to the proxy's last challenge
	renewing                    // nothing, to be given a nonce of its own
)

// chooseDigest reports whether the proxy offers a Digest challenge that is worth answering.
func (l *Login) chooseDigest(offers challenges) bool {
	offer, found := firstDigest(offers)
	if !found {
		return false
	}
	switch {
	case l.digestStep == renewing:
		l.method = method{nonce: l.memory.nonceOf(l.account.proxy, offer)}
		l.digestStep = answering
	case l.digestStep == guessing || l.method.nonce == nil:
		l.adopt(method{nonce: l.memory.nonceOf(l.account.proxy, offer)})
		l.digestStep = answering
	case l.method.nonce.count.Load() > l.count || offer.Stale && l.count > 1:
		// Others share the nonce. Counts on different connections can arrive out
		// of order, which some proxies refuse, and that could happen every round.
		l.method = method{}
		l.digestStep = renewing
	case offer.Stale:
		l.adopt(method{nonce: l.memory.nonceOf(l.account.proxy, offer)})
	default:
		return false // the password is wrong
	}
	return true
}

// moveTo is for a request to another of the proxy's IPs. That may be another
// machine, which knows only its own nonces.
func (l *Login) moveTo(peer netip.AddrPort) {
	l.peer = peer
	l.digestStep = guessing
	remembered, _ := l.memory.methods.Get(methodKey{l.account, peer})
	if remembered.nonce != nil && l.method.scheme == nil {
		l.method = remembered
	}
}

// firstDigest returns the proxy's favourite among the challenges that can be answered.
// The library's own parser knows neither other letter case nor spaces in a list.
func firstDigest(offers challenges) (_ digest.Challenge, found bool) {
	for _, c := range offers {
		if !c.is("Digest") || len(c.text()) > maxDigestChallenge {
			continue
		}
		offer := digest.Challenge{
			Realm:     c.param("realm"),
			Nonce:     c.param("nonce"),
			Opaque:    c.param("opaque"),
			Algorithm: c.param("algorithm"),
			QOP:       strings.Fields(strings.ToLower(strings.ReplaceAll(c.param("qop"), ",", " "))),
			Stale:     strings.EqualFold(c.param("stale"), "true"),
			Userhash:  strings.EqualFold(c.param("userhash"), "true"),
		}
		if offer.Nonce != "" && digest.CanDigest(&offer) {
			return offer, true
		}
	}
	return digest.Challenge{}, false
}

// nonceOf goes on counting if the proxy has given the same nonce before.
func (m *Memory) nonceOf(proxy string, offer digest.Challenge) *nonce {
	key := nonceKey{proxy, offer.Nonce}
	m.countsMu.Lock()
	defer m.countsMu.Unlock()
	count, known := m.counts.Get(key)
	if !known {
		count = new(atomic.Uint32)
	}
	m.counts.Put(key, count)
	return &nonce{offer, count}
}

// digest signs req with the login's nonce.
func (l *Login) digest(req Request) (string, error) {
	offer := &l.method.nonce.challenge
	signsBody := len(offer.QOP) > 0 && !offer.SupportsQOP("auth")
	if signsBody && req.BodyUnknown {
		l.rounds = maxRounds // no round can succeed, so the caller gets the next 407
		return "", nil
	}
	l.count = l.method.nonce.count.Add(1)
	credentials, err := digest.Digest(offer, digest.Options{
		Method:   req.Method,
		URI:      req.Target,
		Count:    int(l.count),
		Username: l.account.user,
		Password: l.account.password,
		GetBody:  func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(req.Body)), nil },
	})
	if err != nil {
		return "", err
	}
	return credentials.String(), nil
}
