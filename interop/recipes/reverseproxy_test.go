//go:build linux

package recipes

import (
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestReverseProxy(t *testing.T) {
	backend := StartServer(t, H1, func(w http.ResponseWriter, r *http.Request) {
		AssertEqual(t, "Accept-Encoding", r.Header.Get("Accept-Encoding"), "")
		w.Write(Must(io.ReadAll(r.Body)))
	})
	proxy, tr := newReverseProxy(Must(url.Parse(backend.URL)))
	defer tr.Close()
	front := NewFixture(t, H1, proxy.ServeHTTP)
	front.Transport.DisableCompression = true
	res := Send(t, front.Client, NewRequest(t, "POST", front.URL, strings.NewReader("text")))
	AssertEqual(t, "reply", ReadBody(t, res), "text")
	assertCarried(t, tr, 1)
}
