package main

import (
	"encoding/json"
	"encoding/pem"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/sluice/sluice/internal/load"
	"go.uber.org/goleak"
	"golang.org/x/text/encoding/unicode"
)

func TestMain(m *testing.M) {
	load.Server.RunIfChild()
	goleak.VerifyTestMain(m)
}

// command runs the program, briefly, and requires an exit status.
func command(t *testing.T, wantStatus int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, diagnostics strings.Builder
	if status := run(t.Context(), append([]string{"-duration", "30ms", "-rate", "1000"}, args...), &out, &diagnostics); status != wantStatus {
		t.Fatalf("%q: exit status %d, want %d\n%s%s", args, status, wantStatus, &out, &diagnostics)
	}
	return out.String(), diagnostics.String()
}

func decode(t *testing.T, stdout string) []comparison {
	t.Helper()
	var r report
	if err := json.Unmarshal([]byte(stdout), &r); err != nil {
		t.Fatalf("%v in\n%s", err, stdout)
	}
	return r.Comparisons
}

func requireText(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in\n%s", want, text)
		}
	}
}

func saved(t *testing.T, content string) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

func serve(t *testing.T, secure bool, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	if secure {
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(server.Close)
	return server
}

func certificatePEM(server *httptest.Server) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
}

func TestBuiltInServer(t *testing.T) {
	stdout, _ := command(t, 0, "-json", "-c", "4")
	var got []string
	for _, c := range decode(t, stdout) {
		for _, s := range c.Clients {
			got = append(got, c.Protocol+" "+s.Client)
			if s.Statuses[200] == 0 || s.Allocs == 0 || s.Opened == 0 {
				t.Errorf("%s: figures are missing from %+v", c.Protocol, s)
			}
		}
	}
	want := []string{
		"HTTP/1.1 DefaultTransport", "HTTP/1.1 net/http", "HTTP/1.1 sluice",
		"HTTPS DefaultTransport", "HTTPS net/http", "HTTPS sluice",
		"HTTP/2 DefaultTransport", "HTTP/2 net/http", "HTTP/2 sluice",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestEveryClientSendsTheRequestAsGiven(t *testing.T) {
	type seen struct{ Method, Host, URI, Token, Type, Body string }
	var mu sync.Mutex
	got := map[seen]int64{}
	server := serve(t, true, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		mu.Lock()
		defer mu.Unlock()
		got[seen{r.Method, r.Host, r.RequestURI, r.Header.Get("X-Token"), r.Header.Get("Content-Type"), string(body)}]++
		w.WriteHeader(http.StatusCreated)
	})
	stdout, stderr := command(t, 0, "-X", "put", "--header=x-token: a:b", server.URL+"/orders?key=top secret",
		"-H", "Host: api.test", "-d", `{"n":1}`, "--ca", saved(t, certificatePEM(server)), "-json")

	c, sent := decode(t, stdout)[0], int64(1) // the probe
	for _, s := range c.Clients {
		sent += s.Statuses[http.StatusCreated]
	}
	mu.Lock()
	defer mu.Unlock()
	want := map[seen]int64{{"PUT", "api.test", "/orders?key=top%20secret", "a:b", "application/json", `{"n":1}`}: sent}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if c.Protocol != "HTTP/2.0" || strings.Contains(stdout+stderr, "secret") {
		t.Errorf("want HTTP/2.0 and no query string in\n%s%s", stdout, stderr)
	}
}

func TestOutcomesAreReportedForEachClient(t *testing.T) {
	var requests atomic.Int64
	server := serve(t, false, func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1)%2 == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			w.Header().Set("Content-Length", "10") // and no body
		}
	})
	stdout, stderr := command(t, 1, server.URL, "-json")
	requireText(t, stderr, "answers 503 Service Unavailable", "failed or got a 5xx status")
	for _, s := range decode(t, stdout)[0].Clients {
		if s.Statuses[503] == 0 || s.Errors["unexpected EOF"] == 0 {
			t.Errorf("%s: got %v, want 503s and cut-off bodies", s.Client, s.Lines())
		}
	}
	requests.Store(0)
	stdout, _ = command(t, 1, server.URL)
	requireText(t, stdout, "CPU/req", "sluice", "× status 503", "× error: unexpected EOF")
}

func TestRedirectsAreNotFollowed(t *testing.T) {
	server := serve(t, false, http.RedirectHandler("/elsewhere", http.StatusFound).ServeHTTP)
	stdout, _ := command(t, 0, server.URL)
	requireText(t, stdout, "× status 302")
}

func TestFailingEndpointGetsAdvice(t *testing.T) {
	stall := func(w http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	plain, secure := serve(t, false, stall), serve(t, true, stall)
	for want, args := range map[string][]string{
		"-ca FILE":    {secure.URL},
		"try http://": {strings.Replace(plain.URL, "http", "https", 1)},
		"-timeout":    {plain.URL, "-timeout", "20ms"},
	} {
		_, stderr := command(t, 1, args...)
		requireText(t, stderr, "no load was sent", want)
	}
}

// unused is a URL for command lines that send nothing.
const unused = "http://127.0.0.1:1/"

func TestMistakesAreNamed(t *testing.T) {
	for want, args := range map[string][]string{
		"must start with http://":   {"localhost:8080/api"},
		"not ftp://":                {"ftp://127.0.0.1/"},
		"has no host":               {"http:///path"},
		"bad URL: invalid port":     {"http://user:secret@127.0.0.1:http/"},
		"bad port":                  {"http://127.0.0.1:99999/"},
		"want one URL":              {unused, "-H", "Accept:", "secret"},
		"not defined: -bogus":       {unused, "-bogus"},
		"needs an argument: -c":     {unused, "-c"},
		"-c: want a whole number":   {"-c", "0"},
		"-rate: want a whole":       {"-rate", "-1"},
		"such as 500ms or 5s":       {"-duration", "5"},
		"-X needs a URL":            {"-X", "POST"},
		"is not an HTTP method":     {unused, "-X", "GET /"},
		"found no colon":            {unused, "-H", "Bearer secret"},
		`line 2: "Bad Name" is not`: {unused, "-H", "@" + saved(t, "A: 1\r\nBad Name: secret\r\n")},
		"has a control character":   {unused, "-H", "A: secret\nB: 2"},
		"-d: open":                  {unused, "-d", "@" + filepath.Join(t.TempDir(), "absent")},
		"only one body":             {unused, "-d", "a", "-d", "b"},
		"holds no certificate":      {unused, "-ca", saved(t, "secret")},
	} {
		_, stderr := command(t, 2, args...)
		requireText(t, stderr, want)
		if strings.Contains(stderr, "secret") {
			t.Errorf("the message repeats a secret: %s", stderr)
		}
	}
}

func TestHelpNamesEveryFlag(t *testing.T) {
	stdout, _ := command(t, 0, "-help")
	for _, spec := range flagSpecs {
		requireText(t, stdout, "-"+spec.names[0]+" ")
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	server := serve(t, true, http.NotFound)
	utf16 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	editors := map[string]func(string) string{
		"plain":    func(s string) string { return s },
		"CRLF":     strings.NewReplacer("\n", "\r\n").Replace,
		"CR":       strings.NewReplacer("\n", "\r").Replace,
		"indented": func(s string) string { return "  " + strings.ReplaceAll(s, "\n", " \n\t") },
		"BOM":      func(s string) string { return "\ufeff" + s },
		"UTF-16":   func(s string) string { s, _ = utf16.String(s); return s },
	}
	for _, name := range slices.Sorted(maps.Keys(editors)) {
		file := func(text string) string { return saved(t, editors[name](text)) }
		o, err := parseOptions([]string{unused, "-ca", file(certificatePEM(server)),
			"-H", "@" + file("accept: a\n\n# comment\nAccept:é\n"), "-d", "@" + file("{\n\"name\": \"é\"}\n")}, io.Discard)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if diff := cmp.Diff(http.Header{"Accept": {"a", "é"}, "Content-Type": {"application/json"}}, o.header); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
		var body struct{ Name string }
		if err := json.Unmarshal(o.body, &body); err != nil || body.Name != "é" || o.method != "POST" {
			t.Errorf("%s: %s with body %q", name, o.method, o.body)
		}
		if !o.tls.RootCAs.Equal(server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs) {
			t.Errorf("%s: wrong roots", name)
		}
	}

	const binary = "\xff\xfe\x00\r\n\x80"
	o, err := parseOptions([]string{unused, "-ca", saved(t, string(server.Certificate().Raw)), "-d", "@" + saved(t, binary)}, io.Discard)
	if err != nil || string(o.body) != binary || len(o.header) != 0 {
		t.Errorf("DER certificate and binary body: got %+v, %v", o, err)
	}
}
