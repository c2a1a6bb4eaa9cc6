package sluice_test

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
	"time"
)

func TestInformationalResponses(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusProcessing)
			w.Header().Set("Link", "</a.css>")
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Del("Link")
			replyOK(w, r)
		})
		res := send(t, f.client, newRequest(t, "GET", f.url, nil))
		assertEqual(t, "body with no hook", readBody(t, res), "ok")
		assertEqual(t, "final Link", res.Header["Link"], nil)

		var seen journal
		var verdict error
		req := withTrace(newRequest(t, "GET", f.url, nil), &httptrace.ClientTrace{
			Got1xxResponse: func(code int, header textproto.MIMEHeader) error {
				seen.add("%d %v", code, header)
				return verdict
			},
		})
		assertEqual(t, "body", readBody(t, send(t, f.client, req)), "ok")
		assertEqual(t, "1xx", seen.all(), []string{"102 map[]", "103 map[Link:[</a.css>]]"})

		verdict = errors.New("no hints, please")
		if err := roundTripError(t, f.tr, req); !errors.Is(err, verdict) {
			t.Errorf("error = %v, want the hook's", err)
		}
		assertEqual(t, "next body", get(t, f.client, f.url), "ok")
	})
}

func TestExpectContinue(t *testing.T) {
	const thinking = 5 * time.Second
	cases := map[string]struct {
		timeout time.Duration
		refuse  bool
		want    []string
	}{
		"consent":    {time.Minute, false, []string{"server decides", "body read"}},
		"refusal":    {time.Minute, true, []string{"server decides"}},
		"impatience": {time.Second, false, []string{"body read", "server decides"}},
		"no timeout": {0, false, []string{"body read", "server decides"}},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			eachModeInBubble(t, func(t *testing.T, m mode) {
				var events journal
				f := newMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					time.Sleep(thinking)
					events.add("server decides")
					if c.refuse {
						http.Error(w, "refused", http.StatusForbidden)
						return
					}
					replyDigest(w, r)
				})
				f.tr.ExpectContinueTimeout = c.timeout
				announce := readFunc(func([]byte) (int, error) {
					events.add("body read")
					return 0, io.EOF
				})
				body := &spyBody{Reader: io.MultiReader(announce, strings.NewReader("text"))}
				req := newRequest(t, "PUT", f.url, body)
				req.ContentLength = 4
				req.Header.Set("Expect", "100-Continue")
				want := digestOf("text")
				if c.refuse {
					want = "refused\n"
				}
				assertEqual(t, "response", readBody(t, send(t, f.client, req)), want)
				body.assertClosedOnce(t)
				assertEqual(t, "events", events.all(), c.want)
				assertEqual(t, "next status", send(t, f.client, newRequest(t, "HEAD", f.url, nil)).StatusCode == http.StatusForbidden, c.refuse)
			})
		})
	}
}

// A small body in memory usually leaves with the head, but not before consent.
func TestExpectContinueHoldsBackASmallBody(t *testing.T) {
	rest := make(chan string, 1)
	addr := startRawServer(t, func(c net.Conn, r *bufio.Reader, _ *http.Request) {
		io.WriteString(c, "HTTP/1.1 417 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
		sent, _ := io.ReadAll(r)
		rest <- string(sent)
	})
	tr := newTransport(t, h1)
	tr.ExpectContinueTimeout = time.Hour
	req := newRequest(t, "PUT", "http://"+addr, strings.NewReader("text"))
	req.Header.Set("Expect", "100-continue")
	readBody(t, must(tr.RoundTrip(req)))
	assertEqual(t, "bytes after the head", await(t, rest), "")
}
