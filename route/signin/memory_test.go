package signin

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
)

func TestOldestChallengesAreForgotten(t *testing.T) {
	memory := NewMemory(nil)
	login := func(user int) *Login {
		return memory.Login(&url.URL{User: url.User(fmt.Sprint(user))}, "proxy:80")
	}
	for user := range maxRemembered + 1 {
		login(user).Challenged(http.Header{"Proxy-Authenticate": {fmt.Sprint("Digest nonce=", user)}})
	}
	// The first user has been forgotten, but not that the proxy must get no Basic.
	for user, want := range []string{"", "Digest"} {
		credentials, err := login(user).Credentials(t.Context(), Request{})
		if scheme, _, _ := strings.Cut(credentials, " "); scheme != want || err != nil {
			t.Errorf("user %d: scheme %q, %v; want %q", user, scheme, err, want)
		}
	}
}

func TestHugeChallengeIsNotKept(t *testing.T) {
	login := NewMemory(nil).Login(&url.URL{User: url.User("me")}, "proxy:80")
	if login.Challenged(http.Header{"Proxy-Authenticate": {"Digest nonce=" + strings.Repeat("n", maxDigestChallenge)}}) {
		t.Error("it would be answered")
	}
}
