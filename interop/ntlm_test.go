//go:build linux

package interop

import (
	"context"
	"encoding/base64"
	"net/url"

	"github.com/Azure/go-ntlmssp"

	"github.com/sluice/sluice"
)

// ntlm is the example in docs/proxies.md. The Squid tests sign in with it.
var ntlm = sluice.ProxyScheme{Name: "NTLM", Begin: beginNTLM}

func beginNTLM(proxy *url.URL) sluice.ProxyHandshake {
	password, _ := proxy.User.Password()
	return func(_ context.Context, challenge string) (string, error) {
		if challenge == "" {
			hello, err := ntlmssp.NewNegotiateMessage("", "")
			return base64.StdEncoding.EncodeToString(hello), err
		}
		message, err := base64.StdEncoding.DecodeString(challenge)
		if err != nil {
			return "", err
		}
		answer, err := ntlmssp.NewAuthenticateMessage(message, proxy.User.Username(), password, nil)
		return base64.StdEncoding.EncodeToString(answer), err
	}
}
