//go:build linux

package recipes

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

var pods = schema.GroupVersionResource{Version: "v1", Resource: "pods"}

func init() { transport.CertCallbackRefreshDuration = 50 * time.Millisecond }

// serveAPI stands in for an API server. Its one pod is named after the client's
// certificate, and a watch announces that pod and then stays open.
func serveAPI(w http.ResponseWriter, r *http.Request) {
	name := "anonymous"
	if r.TLS != nil {
		name = r.TLS.PeerCertificates[0].Subject.CommonName
	}
	pod := fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q}}`, name)
	w.Header().Set("Content-Type", "application/json")
	switch {
	case strings.HasSuffix(r.URL.Path, "/exec"):
		serveExec(w, r, name)
	case r.FormValue("watch") == "true":
		WriteNow(w, `{"type": "ADDED", "object": `+pod+"}\n")
		<-r.Context().Done()
	default:
		WriteNow(w, pod)
	}
}

func serveExec(w http.ResponseWriter, r *http.Request, output string) {
	const stdoutChannel = "\x01"
	upgrader := websocket.Upgrader{Subprotocols: []string{"v5.channel.k8s.io"}}
	conn, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return
	}
	defer conn.Close()
	conn.WriteMessage(websocket.BinaryMessage, []byte(stdoutChannel+output))
	conn.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""))
	conn.ReadMessage() // the client's close
}

// A cluster is a client of serveAPI that follows the recipe.
type cluster struct {
	config *rest.Config
	pods   dynamic.ResourceInterface
	sluice *sluice.Transport
}

// newCluster keeps the certificates in files, so that client-go reloads them.
func newCluster(t *testing.T, host string) *cluster {
	pair := tempFile(t, pairPEM(CA.Issue("first")))
	t.Cleanup(runtime.GC) // which is what stops the reloading
	c := &cluster{config: &rest.Config{
		Host:            host,
		QPS:             -1,
		TLSClientConfig: rest.TLSClientConfig{CAFile: rootsFile(t), CertFile: pair, KeyFile: pair},
	}}
	var found *sluice.Transport // apart from c, which client-go would then keep alive
	// This wrapper is older than the recipe's, and must still end up outside it.
	c.config.Wrap(func(rt http.RoundTripper) http.RoundTripper {
		if kube, ok := rt.(kubeTransport); ok {
			found = kube.Transport
		}
		return rt
	})
	configureKubernetes(c.config)
	c.pods = dynamic.NewForConfigOrDie(c.config).Resource(pods)
	if found == nil {
		t.Fatal("the recipe found no http.Transport")
	}
	c.sluice = found
	t.Cleanup(func() { found.Close() })
	return c
}

// whoAmI returns the name in the certificate that the server sees.
func (c *cluster) whoAmI(ctx context.Context) (string, error) {
	pod, err := c.pods.Get(ctx, "any", metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	return pod.GetName(), nil
}

func TestKubernetesWatch(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		c := newCluster(t, StartServer(t, m, serveAPI, requireClientCert).URL)
		watch, err := c.pods.Watch(t.Context(), metav1.ListOptions{})
		must(t, err)
		event := Await(t, watch.ResultChan())
		AssertEqual(t, "pod", event.Object.(*unstructured.Unstructured).GetName(), "first")
		total := c.sluice.Stats().Total
		AssertEqual(t, "open streams", total.Streams, 1)
		AssertEqual(t, "over HTTP/2", total.HTTP2.Active == 1, m == H2)
		AssertEqual(t, "client-go's health check", c.sluice.HTTP2.SendPingTimeout, 30*time.Second)

		watch.Stop()
		Eventually(t, "the end of the stream", func() bool { return c.sluice.Stats().Total.Streams == 0 })
	}, HTTPS1, H2)
}

func TestKubernetesExec(t *testing.T) {
	c := newCluster(t, StartServer(t, H2, serveAPI, requireClientCert, OfferBothProtocols).URL)
	AssertEqual(t, "name", Must(c.whoAmI(t.Context())), "first")
	executor, err := remotecommand.NewWebSocketExecutor(c.config, "GET", Must(url.JoinPath(c.config.Host, "api/v1/pods/any/exec")))
	must(t, err)
	var stdout strings.Builder
	must(t, executor.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdout: &stdout}))
	AssertEqual(t, "output", stdout.String(), "first")
	assertCarried(t, c.sluice, 1) // the Get alone
}

func TestKubernetesCertificateRotatesAfterGC(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		c := newCluster(t, StartServer(t, m, serveAPI, requireClientCert).URL)
		AssertEqual(t, "name", Must(c.whoAmI(t.Context())), "first")
		for range 3 {
			runtime.GC()
		}

		must(t, os.Rename(tempFile(t, pairPEM(CA.Issue("second"))), c.config.CertFile))
		Eventually(t, "the new certificate", func() bool {
			name, _ := c.whoAmI(t.Context()) // client-go closes connections under running requests
			return name == "second"
		})
		AssertEqual(t, "sluice dialled again", c.sluice.Stats().Total.Dials > 1, true)
	}, HTTPS1, H2)
}

func TestKubernetesRacesRoutes(t *testing.T) {
	c := newCluster(t, behindDeadIP(t, StartServer(t, H2, serveAPI, requireClientCert)))
	assertRoutesRace(t, func(ctx context.Context) {
		_, err := c.whoAmI(ctx)
		must(t, err)
	})
	assertCarried(t, c.sluice, 1)
}
