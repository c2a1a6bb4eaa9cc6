//go:build linux

package recipes

import (
	"context"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// serveSTS answers a signed GetCallerIdentity, with the protocol as the account.
func serveSTS(w http.ResponseWriter, r *http.Request) {
	if r.FormValue("Action") != "GetCallerIdentity" || !strings.Contains(r.Header.Get("Authorization"), "Credential=EXAMPLE/") {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	io.WriteString(w, "<GetCallerIdentityResponse><GetCallerIdentityResult><Account>"+r.Proto+
		"</Account></GetCallerIdentityResult></GetCallerIdentityResponse>")
}

func setAWSEnv(t *testing.T, endpoint, bundle string) {
	for name, value := range map[string]string{
		"AWS_ENDPOINT_URL":            endpoint,
		"AWS_CA_BUNDLE":               bundle,
		"AWS_REGION":                  "us-east-1",
		"AWS_ACCESS_KEY_ID":           "EXAMPLE",
		"AWS_SECRET_ACCESS_KEY":       "example",
		"AWS_SESSION_TOKEN":           "example",
		"AWS_EC2_METADATA_DISABLED":   "true",
		"AWS_CONFIG_FILE":             os.DevNull,
		"AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
		"AWS_MAX_ATTEMPTS":            "1",
	} {
		t.Setenv(name, value)
	}
}

func newSTS(t *testing.T, endpoint, bundle string) (*sts.Client, *sluice.Transport) {
	setAWSEnv(t, endpoint, bundle)
	cfg, err := loadAWSConfig(t.Context())
	must(t, err)
	tr := cfg.HTTPClient.(*http.Client).Transport.(*sluice.Transport)
	t.Cleanup(func() { tr.Close() })
	return sts.NewFromConfig(cfg), tr
}

func TestAWSWithoutBundle(t *testing.T) {
	client, tr := newSTS(t, StartServer(t, H1, serveSTS).URL, "")
	_, err := client.GetCallerIdentity(t.Context(), nil)
	must(t, err)
	assertCarried(t, tr, 1)

	client, _ = newSTS(t, StartServer(t, HTTPS1, serveSTS).URL, "")
	_, err = client.GetCallerIdentity(t.Context(), nil)
	AssertErrorText(t, err, "unknown authority")
}

func TestAWSWithBundle(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		client, tr := newSTS(t, StartServer(t, m, serveSTS).URL, rootsFile(t))
		identity, err := client.GetCallerIdentity(t.Context(), nil)
		must(t, err)
		AssertEqual(t, "protocol", *identity.Account, m.Proto())
		assertCarried(t, tr, 1)
	}, HTTPS1, H2)
}

// This is why the recipe is longer than one line.
func TestAWSRefusesBundleWithAnotherClient(t *testing.T) {
	setAWSEnv(t, "https://"+RefusingAddr(t), rootsFile(t))
	_, err := config.LoadDefaultConfig(t.Context(), config.WithHTTPClient(&http.Client{Transport: sluice.New().Standard()}))
	AssertErrorText(t, err, "unable to add custom RootCAs")
}

func TestAWSKeepsItsRulesForRedirects(t *testing.T) {
	var seen Journal
	other := StartServer(t, H1, func(w http.ResponseWriter, r *http.Request) {
		seen.Add("%s with token %q", r.Method, r.Header.Get("X-Amz-Security-Token"))
	})
	for _, status := range []int{http.StatusFound, http.StatusTemporaryRedirect} {
		client, _ := newSTS(t, StartServer(t, H1, http.RedirectHandler(other.URL, status).ServeHTTP).URL, "")
		req := NewRequest(t, "GET", *client.Options().BaseEndpoint, nil)
		req.Header.Set("X-Amz-Security-Token", "example")
		ReadBody(t, Must(client.Options().HTTPClient.Do(req)))
	}
	AssertEqual(t, "requests at the other host", seen.All(), []string{`GET with token ""`})
}

func TestAWSRacesRoutes(t *testing.T) {
	client, tr := newSTS(t, behindDeadIP(t, StartServer(t, HTTPS1, serveSTS)), rootsFile(t))
	assertRoutesRace(t, func(ctx context.Context) {
		_, err := client.GetCallerIdentity(ctx, nil)
		must(t, err)
	})
	assertCarried(t, tr, 1)
}
