//go:build linux

package recipes

import (
	"net/http"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	. "github.com/sluice/sluice/internal/testkit"
	"github.com/sluice/sluice/interop/recipes/program"
)

func TestWholeProgram(t *testing.T) {
	// apimachinery asserted the type of http.DefaultTransport at start-up, and takes its defaults from it.
	defaults := utilnet.SetOldTransportDefaults(new(http.Transport))
	AssertEqual(t, "apimachinery's IdleConnTimeout", defaults.IdleConnTimeout, program.Transport.Standard().IdleConnTimeout)

	before := program.Transport.Stats().Total
	AssertEqual(t, "reply", Get(t, http.DefaultClient, StartServer(t, H1, ReplyOK).URL), "ok")
	// Without TLS, client-go is one more dependency that uses http.DefaultTransport.
	client := dynamic.NewForConfigOrDie(&rest.Config{Host: StartServer(t, H1, serveAPI).URL})
	_, err := client.Resource(pods).Get(t.Context(), "web", metav1.GetOptions{})
	must(t, err)
	assertCarried(t, program.Transport, before.Dials+before.Reuses+2)
}
