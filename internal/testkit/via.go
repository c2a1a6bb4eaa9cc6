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
		return lateStandard{tr}
	}
	return tr
}

// lateStandard calls Standard only when it is used, so that it starts from the fields that the test has set.
type lateStandard struct{ tr *sluice.Transport }

func (s lateStandard) RoundTrip(req *http.Request) (*http.Response, error) {
	return s.tr.Standard().RoundTrip(req)
}

func (s lateStandard) CloseIdleConnections() { s.tr.Standard().CloseIdleConnections() }
