//go:build linux

package main

import (
	"embed"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

//go:embed inject
var inject embed.FS

// additions maps new files under GOROOT/src to their contents in inject.
var additions = map[string]string{
	"net/conformance.go":                       "inject/net.go.txt",
	"net/http/conformance.go":                  "inject/http.go.txt",
	"testing/internal/testdeps/conformance.go": "inject/testdeps.go.txt",
}

// An edit appends code to the one line of a file under GOROOT/src
// that starts with anchor. Line numbers do not change.
type edit struct{ file, anchor, code string }

var edits = []edit{
	{"net/http/transport.go", "type Transport struct",
		"hook hookState"},
	{"net/http/transport.go", "func (t *Transport) roundTrip(",
		"if s := t.hookRequest(); s != nil { return s.RoundTrip(req) }"},
	{"net/http/transport.go", "func (t *Transport) CloseIdleConnections(",
		"if s := t.hookExisting(); s != nil { s.CloseIdleConnections() }"},
	{"net/http/transport.go", "func (t *Transport) CancelRequest(",
		"if s := t.hookExisting(); s != nil { s.CancelRequest(req) }"},
	{"net/http/transport.go", "\tt.altProto.Store(",
		"; t.hookRegister(scheme, rt)"},
	// Client.Timeout must take the path it takes for any foreign transport.
	{"net/http/client.go", "func knownRoundTripperImpl(",
		"if t, ok := rt.(*Transport); ok && t.hooked() { return false }"},
	// Refuse outside addresses and DNS queries before a socket exists.
	{"net/ipsock_posix.go", "func internetSocket(",
		`if mode == "dial" && isOutside(raddr) { return nil, refuseOutside(raddr.String()) }`},
	{"net/dnsclient_unix.go", "func (r *Resolver) exchange(",
		"if r == nil || r.Dial == nil { return dnsmessage.Parser{}, dnsmessage.Header{}, refuseOutside(q.Name.String()) }"},
}

func (e edit) apply(src string) (string, error) {
	anchor := "\n" + e.anchor
	if n := strings.Count(src, anchor); n != 1 {
		return "", fmt.Errorf("cannot patch %s: %d lines start with %q, want 1", e.file, n, e.anchor)
	}
	before, rest, _ := strings.Cut(src, anchor)
	line, after, _ := strings.Cut(rest, "\n")
	return before + anchor + line + " " + e.code + "\n" + after, nil
}

// writeOverlay writes the patched files under dir
// and returns the path to give to the go command's -overlay flag.
func writeOverlay(dir, goroot string) (string, error) {
	files := map[string]string{}
	for name, from := range additions {
		data, err := inject.ReadFile(from)
		if err != nil {
			return "", err
		}
		files[name] = string(data)
	}
	for _, e := range edits {
		if files[e.file] == "" {
			data, err := os.ReadFile(filepath.Join(goroot, "src", e.file))
			if err != nil {
				return "", err
			}
			files[e.file] = string(data)
		}
		patched, err := e.apply(files[e.file])
		if err != nil {
			return "", err
		}
		files[e.file] = patched
	}

	replace := map[string]string{}
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := writeFile(path, []byte(text)); err != nil {
			return "", err
		}
		replace[filepath.Join(goroot, "src", name)] = path
	}
	data, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, writeFile(path, data)
}
