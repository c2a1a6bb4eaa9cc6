package exchange_test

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

	. "github.com/sluice/sluice/internal/testkit"
)

func TestInformationalResponses(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusProcessing)
			w.Header().Set("Link", "</a.css>")
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Del("Link")
			ReplyOK(w, r)
		})
		res := Send(t, f.Client, NewRequest(t, "GET", f.URL, nil))
		AssertEqual(t, "body with no hook", ReadBody(t, res), "ok")
		AssertEqual(t, "final Link", res.Header["Link"], nil)

		var seen Journal
		var verdict error
		req := WithTrace(NewRequest(t, "GET", f.URL, nil), &httptrace.ClientTrace{
			Got1xxResponse: func(code int, header textproto.MIMEHeader) error {
				seen.Add("%d %v", code, header)
				return verdict
			},
		})
		AssertEqual(t, "body", ReadBody(t, Send(t, f.Client, req)), "ok")
		AssertEqual(t, "1xx", seen.All(), []string{"102 map[]", "103 map[Link:[</a.css>]]"})

		verdict = errors.New("no hints, please")
		if err := RoundTripError(t, f.Transport, req); !errors.Is(err, verdict) {
			t.Errorf("error = %v, want the hook's", err)
		}
		AssertEqual(t, "next body", Get(t, f.Client, f.URL), "ok")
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
			EachModeInBubble(t, func(t *testing.T, m Mode) {
				var events Journal
				f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
					time.Sleep(thinking)
					events.Add("server decides")
					if c.refuse {
						http.Error(w, "refused", http.StatusForbidden)
						return
					}
					ReplyDigest(w, r)
				})
				f.Transport.ExpectContinueTimeout = c.timeout
				announce := ReadFunc(func([]byte) (int, error) {
					events.Add("body read")
					return 0, io.EOF
				})
				body := &SpyBody{Reader: io.MultiReader(announce, strings.NewReader("text"))}
				req := NewRequest(t, "PUT", f.URL, body)
				req.ContentLength = 4
				req.Header.Set("Expect", "100-Continue")
				want := DigestOf("text")
				if c.refuse {
					want = "refused\n"
				}
				AssertEqual(t, "response", ReadBody(t, Send(t, f.Client, req)), want)
				body.AssertClosedOnce(t)
				AssertEqual(t, "events", events.All(), c.want)
				AssertEqual(t, "next status", Send(t, f.Client, NewRequest(t, "HEAD", f.URL, nil)).StatusCode == http.StatusForbidden, c.refuse)
			})
		})
	}
}

// A small body in memory usually leaves with the head, but not before consent.
func TestExpectContinueHoldsBackASmallBody(t *testing.T) {
	rest := make(chan string, 1)
	addr := StartRawServer(t, func(c net.Conn, r *bufio.Reader, _ *http.Request) {
		io.WriteString(c, "HTTP/1.1 417 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
		sent, _ := io.ReadAll(r)
		rest <- string(sent)
	})
	tr := NewTransport(t, H1)
	tr.ExpectContinueTimeout = time.Hour
	req := NewRequest(t, "PUT", "http://"+addr, strings.NewReader("text"))
	req.Header.Set("Expect", "100-continue")
	ReadBody(t, Must(tr.RoundTrip(req)))
	AssertEqual(t, "bytes after the head", Await(t, rest), "")
}

func TestSteadyProcessingResponsesAreNoFlood(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			for range 1100 {
				w.WriteHeader(http.StatusProcessing)
				time.Sleep(time.Second)
			}
			ReplyOK(w, r)
		})
		AssertEqual(t, "body", Get(t, f.Client, f.URL), "ok")
	}, H1, H2C)
}
