package recipes

import (
	"net/http/httputil"
	"net/url"

	"github.com/sluice/sluice"
)

func newReverseProxy(backend *url.URL) (*httputil.ReverseProxy, *sluice.Transport) {
	t := sluice.New()
	t.DisableCompression = true // leave the choice of coding to the client
	proxy := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(backend) },
		Transport: t,
	}
	return proxy, t
}
