//lint:file-ignore SA1019 programs still configure HTTP/2 this way, and that is what is tested.

package exchange_test

import (
	"net/http"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

func TestFromCarriesXNetSettings(t *testing.T) {
	old := &http.Transport{HTTP2: &http.HTTP2Config{PingTimeout: 9 * time.Second}}
	x := Must(http2.ConfigureTransports(old))
	x.ReadIdleTimeout, x.PingTimeout, x.WriteByteTimeout = time.Second, 2*time.Second, 3*time.Second
	x.MaxDecoderHeaderTableSize, x.MaxEncoderHeaderTableSize, x.MaxReadFrameSize = 100, 200, 1<<20
	var counted Journal
	x.StrictMaxConcurrentStreams, x.CountError = true, func(kind string) { counted.Add("%s", kind) }

	got := *sluice.From(old).HTTP2
	got.CountError("kind")
	AssertEqual(t, "errors counted", counted.All(), []string{"kind"})
	got.CountError = nil
	AssertEqual(t, "HTTP2", got, http.HTTP2Config{
		SendPingTimeout: time.Second, PingTimeout: 9 * time.Second, WriteByteTimeout: 3 * time.Second,
		MaxDecoderHeaderTableSize: 100, MaxEncoderHeaderTableSize: 200, MaxReadFrameSize: 1 << 20,
		StrictMaxConcurrentRequests: true,
	})
	AssertEqual(t, "the source's HTTP2", *old.HTTP2, http.HTTP2Config{PingTimeout: 9 * time.Second})
}

func TestFromTakesNoSettingsFromOtherRegisteredProtocols(t *testing.T) {
	for _, rt := range []http.RoundTripper{http.NewFileTransport(http.Dir(".")), TripFunc(nil), sluice.New(), (*http.Transport)(nil)} {
		old := new(http.Transport)
		old.RegisterProtocol("https", rt)
		AssertEqual(t, "HTTP2", sluice.From(old).HTTP2, nil)
	}
}
