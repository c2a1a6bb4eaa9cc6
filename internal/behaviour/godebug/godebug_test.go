//go:debug http2client=0

package godebug_test

import (
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestMain(m *testing.M) { Main(m) }

func TestHTTP2ClientSetting(t *testing.T) {
	for environment, want := range map[string]string{
		"":                            "HTTP/1.1",
		"http2client=1":               "HTTP/2.0",
		"http2client=1,http2client=0": "HTTP/1.1",
	} {
		t.Setenv("GODEBUG", environment)
		f := NewFixture(t, H2, ReplyProto, OfferBothProtocols)
		AssertEqual(t, "protocol with GODEBUG="+environment, Get(t, f.Client, f.URL), want)
	}
}
