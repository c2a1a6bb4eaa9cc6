package testkit

import (
	"net/http"
	"os"

	"github.com/sluice/sluice"
)

// ViaStandard is set by SLUICE_TEST_VIA=standard, which runs the shared tests through Transport.Standard.
var ViaStandard = os.Getenv("SLUICE_TEST_VIA") == "standard"

// Via returns what the tests send tr's requests through.
func Via(tr *sluice.Transport) http.RoundTripper {
	if ViaStandard {
		// Called late, so that Standard starts from the fields that the test has set.
		return TripFunc(func(req *http.Request) (*http.Response, error) { return tr.Standard().RoundTrip(req) })
	}
	return tr
}
