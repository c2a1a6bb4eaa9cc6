//go:build linux

package interop

import (
	"bytes"
	"io"
	"net/http"
	"net/http/cookiejar"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

func TestPromhttp(t *testing.T) {
	overProtocols(t, allProtocols, func(t *testing.T, p protocol) {
		var mu sync.Mutex
		hooks := map[string]int{}
		count := func(hook string) func(float64) {
			return func(float64) {
				mu.Lock()
				defer mu.Unlock()
				hooks[hook]++
			}
		}
		requests := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "requests"}, []string{"code", "method"})
		registry := prometheus.NewRegistry()
		registry.MustRegister(requests)
		c := newClient(t, p, serveGo(t, p, site.handler()).URL)
		c.Transport = promhttp.InstrumentRoundTripperCounter(requests, promhttp.InstrumentRoundTripperTrace(&promhttp.InstrumentTrace{
			ConnectStart: count("ConnectStart"), ConnectDone: count("ConnectDone"),
			TLSHandshakeStart: count("TLSHandshakeStart"), TLSHandshakeDone: count("TLSHandshakeDone"),
			GotConn: count("GotConn"), WroteHeaders: count("WroteHeaders"), GotFirstResponseByte: count("GotFirstResponseByte"),
		}, c.transport))

		must(t, c.getSmall())
		must(t, c.getSmall())
		must(t, c.echo(smallFile))

		families, err := registry.Gather()
		must(t, err)
		counted := map[string]float64{}
		for _, m := range families[0].Metric {
			counted[m.Label[1].GetValue()+" "+m.Label[0].GetValue()] = m.Counter.GetValue()
		}
		if diff := cmp.Diff(map[string]float64{"get 200": 2, "post 200": 1}, counted); diff != "" {
			t.Errorf("requests counted (-want +got):\n%s", diff)
		}
		want := map[string]int{"ConnectStart": 1, "ConnectDone": 1, "GotConn": 3, "WroteHeaders": 3, "GotFirstResponseByte": 3}
		if p.TLS {
			want["TLSHandshakeStart"], want["TLSHandshakeDone"] = 1, 1
		}
		mu.Lock()
		defer mu.Unlock()
		if diff := cmp.Diff(want, hooks); diff != "" {
			t.Errorf("trace hooks (-want +got):\n%s", diff)
		}
	})
}

// A login sets two cookies and redirects twice: with 307, which sends the body
// again, and with 303, which drops it. The last hop is to another server.
func TestCookiesAndRedirects(t *testing.T) {
	type visit struct{ Request, Cookies, Body string }
	overProtocols(t, allProtocols, func(t *testing.T, p protocol) {
		visits := make(chan visit, 10)
		record := func(r *http.Request) {
			body, err := io.ReadAll(r.Body)
			if err != nil {
				t.Error(err)
			}
			visits <- visit{r.Method + " " + r.URL.Path, r.Header.Get("Cookie"), string(body)}
		}
		home := serveGo(t, p, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			record(r)
			io.WriteString(w, "welcome")
		}))
		login := serveGo(t, p, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			record(r)
			if r.URL.Path == "/login" {
				http.SetCookie(w, &http.Cookie{Name: "id", Value: "1"})
				http.SetCookie(w, &http.Cookie{Name: "step", Value: "2"})
				http.Redirect(w, r, "/check", http.StatusTemporaryRedirect)
				return
			}
			http.SetCookie(w, &http.Cookie{Name: "step", MaxAge: -1})
			http.Redirect(w, r, home.URL+"/home", http.StatusSeeOther)
		}))

		c := newClient(t, p, login.URL)
		jar, err := cookiejar.New(nil)
		must(t, err)
		c.Jar = jar
		_, err = c.exchange(http.MethodPost, "/login", nil, bytes.NewReader([]byte("form")), http.StatusOK, []byte("welcome"))
		must(t, err)

		var got []visit
		for len(visits) > 0 {
			got = append(got, <-visits)
		}
		want := []visit{{"POST /login", "", "form"}, {"POST /check", "id=1; step=2", "form"}, {"GET /home", "id=1", ""}}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("visits (-want +got):\n%s", diff)
		}
		if c.totals().Dials != 2 {
			t.Errorf("want one connection to each server:\n%v", c.transport.Stats())
		}
	})
}
