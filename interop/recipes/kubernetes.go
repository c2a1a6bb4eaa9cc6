package recipes

import (
	"net"
	"net/http"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/sluice/sluice"
)

func configureKubernetes(config *rest.Config) {
	config.WrapTransport = transport.Wrappers(useSluice, config.WrapTransport)
}

func useSluice(original http.RoundTripper) http.RoundTripper {
	for rt := original; ; {
		switch inner := rt.(type) {
		case utilnet.RoundTripperWrapper:
			rt = inner.WrappedRoundTripper()
		case *http.Transport:
			t := sluice.From(inner)
			t.Resolver = net.DefaultResolver // race routes through client-go's dial function
			return kubeTransport{t, original}
		default:
			return original // exec, attach and port-forward make their own connections
		}
	}
}

type kubeTransport struct {
	*sluice.Transport
	original http.RoundTripper // certificates stop rotating once this is collected
}
