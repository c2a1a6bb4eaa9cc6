package proxy_test

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestMistakesAreErrors(t *testing.T) {
	for phrase, set := range map[string]func(*scene){
		"set Proxy to nil": func(s *scene) {
			s.use(nil)
			s.Transport.Proxy = sluice.New().Proxy
		},
		"empty list":           func(s *scene) { s.use() },
		"no host in proxy URL": func(s *scene) { s.use(nil, &url.URL{Scheme: "http"}) },
		"needs a Begin":        func(s *scene) { s.Transport.ProxyAuth = []sluice.ProxyScheme{{Name: "NTLM"}} },
	} {
		s := newScene(t, H1)
		set(s)
		AssertErrorText(t, RoundTripError(t, s.Transport, NewRequest(t, "GET", s.URL, nil)), phrase)
		AssertErrorText(t, s.Transport.Preconnect(t.Context(), s.URL, 1), phrase)
	}
}

// throughStandard sends a request in each way: carried by sluice, and the two that net/http keeps.
func (s *scene) throughStandard(check func(error)) {
	standard := s.Transport.Standard()
	upgrade := http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
	for _, way := range []struct {
		via    *http.Transport
		header http.Header
	}{{standard, http.Header{}}, {standard, upgrade}, {standard.Clone(), http.Header{}}} {
		req := NewRequest(s.t, "GET", s.URL, nil)
		req.Header = way.header
		req.Close = true
		_, err := Fetch(&http.Client{Transport: way.via}, req)
		check(err)
	}
}

func TestStandardFollowsTheList(t *testing.T) {
	s := newScene(t, HTTPS1)
	p := s.startProxy("http", nil, admitAll)
	s.use(p.URL, nil)
	s.throughStandard(func(err error) { AssertEqual(t, "error", err, nil) })
	AssertEqual(t, "tunnels", p.conns.Load(), 3)
}

func TestStandardCannotDropTheList(t *testing.T) {
	direct := func(*http.Request) (*url.URL, error) { return nil, nil }
	for name, set := range map[string]func(*scene){
		"Proxy replaced": func(s *scene) {
			s.use(deadProxy(t))
			s.Transport.Standard().Proxy = direct
		},
		"Proxy removed": func(s *scene) {
			s.use(deadProxy(t))
			s.Transport.Standard().Proxy = nil
		},
		"Proxies set late": func(s *scene) {
			s.Transport.Standard()
			s.use(deadProxy(t))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, HTTPS1)
			set(s)
			s.throughStandard(func(err error) { AssertErrorText(t, err, "Proxy and Proxies are both set") })
		})
	}
}
