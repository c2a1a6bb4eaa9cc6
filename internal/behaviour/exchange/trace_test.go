package exchange_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

// traceEverything sets every hook, even one that a later Go adds, to call fired with its name.
func traceEverything(fired func(hook string)) *httptrace.ClientTrace {
	trace := new(httptrace.ClientTrace)
	for name, hook := range exportedFields(trace) {
		hook.Set(reflect.MakeFunc(hook.Type(), func([]reflect.Value) (results []reflect.Value) {
			fired(name)
			for result := range hook.Type().Outs() {
				results = append(results, reflect.Zero(result))
			}
			return results
		}))
	}
	return trace
}

// viaLocalhost makes f look its server up in the hosts file.
func viaLocalhost(f *Fixture) {
	f.Transport.Dialer = &net.Dialer{Control: func(_, addr string, _ syscall.RawConn) error {
		if addr != f.Server.Listener.Addr().String() {
			return errors.New("another of localhost's addresses")
		}
		return nil
	}}
	f.URL = strings.Replace(f.URL, "127.0.0.1", "localhost", 1)
}

func TestEveryTraceHookFiresInOrder(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		wrote := make(chan struct{})
		f := NewFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			<-wrote
			ReplyOK(w, r)
		})
		viaLocalhost(f)
		f.Transport.ExpectContinueTimeout = time.Hour
		var fired Journal
		trace := traceEverything(func(hook string) {
			fired.Add("%s", hook)
			if hook == "WroteRequest" {
				close(wrote)
			}
		})
		req := WithTrace(NewRequest(t, "POST", f.URL, strings.NewReader("text")), trace)
		req.Header.Set("Expect", "100-continue")
		ReadBody(t, Send(t, f.Client, req))

		got := fired.All()
		for hook := range exportedFields(trace) {
			want := (m.IsTLS() || !strings.HasPrefix(hook, "TLS")) && (!m.IsHTTP2() || hook != "PutIdleConn")
			AssertEqual(t, hook+" fired", slices.Contains(got, hook), want)
		}
		// The upload and the response run side by side, so there is no single order.
		for _, order := range [][]string{
			{"GetConn", "DNSStart", "DNSDone", "ConnectStart", "ConnectDone", "TLSHandshakeStart", "TLSHandshakeDone", "GotConn",
				"WroteHeaderField", "WroteHeaders", "Wait100Continue", "WroteRequest", "PutIdleConn"},
			{"GotConn", "GotFirstResponseByte", "Got100Continue", "WroteRequest"},
		} {
			order = slices.DeleteFunc(order, func(hook string) bool { return !slices.Contains(got, hook) })
			if !slices.IsSortedFunc(order, func(a, b string) int { return slices.Index(got, a) - slices.Index(got, b) }) {
				t.Errorf("hooks fired as %v, want the order %v", got, order)
			}
		}
		// Tracers end a span in each of these, and some panic at a second end.
		for _, hook := range []string{"GetConn", "DNSStart", "DNSDone", "GotConn", "WroteHeaders", "GotFirstResponseByte"} {
			AssertEqual(t, hook+" calls", strings.Count(fmt.Sprint(got), hook+" "), 1)
		}
	})
}

func TestTraceOfAPlainGET(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyOK)
		Get(t, f.Client, f.URL)
		var fired Journal
		ReadBody(t, Send(t, f.Client, WithTrace(NewRequest(t, "GET", f.URL, nil), traceEverything(func(hook string) { fired.Add("%s", hook) }))))
		want := []string{"GetConn", "GotConn", "GotFirstResponseByte", "PutIdleConn", "WroteHeaderField", "WroteHeaders", "WroteRequest"}
		if m.IsHTTP2() {
			want = slices.Delete(want, 3, 4)
		}
		AssertEqual(t, "hooks", slices.Compact(slices.Sorted(slices.Values(fired.All()))), want)
	})
}

func TestTraceArguments(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyOK)
		viaLocalhost(f)
		addr := f.Server.Listener.Addr().String()
		var calls Journal
		fields := http.Header{}
		trace := &httptrace.ClientTrace{
			GetConn:  func(hostPort string) { calls.Add("get %s", hostPort) },
			DNSStart: func(info httptrace.DNSStartInfo) { calls.Add("look up %s", info.Host) },
			DNSDone: func(info httptrace.DNSDoneInfo) {
				calls.Add("found %t %v", slices.ContainsFunc(info.Addrs, func(a net.IPAddr) bool { return a.String() == "127.0.0.1" }), info.Err)
			},
			ConnectDone: func(network, to string, err error) {
				if to == addr {
					calls.Add("connected %s %v", network, err)
				}
			},
			TLSHandshakeDone: func(state tls.ConnectionState, err error) { calls.Add("TLS %s %v", state.ServerName, err) },
			GotConn: func(info httptrace.GotConnInfo) {
				_, isTLS := info.Conn.(*tls.Conn)
				_, isTCP := info.Conn.(*net.TCPConn)
				calls.Add("got %v TLS=%t TCP=%t reused=%t", info.Conn.RemoteAddr(), isTLS, isTCP, info.Reused)
			},
			WroteHeaderField: func(name string, values []string) {
				name = textproto.CanonicalMIMEHeaderKey(name)
				fields[name] = append(fields[name], values...)
			},
		}
		req := WithTrace(NewRequest(t, "POST", f.URL+"/p?q", strings.NewReader("text")), trace)
		req.Header = http.Header{"Many": {"a", "b"}, "User-Agent": {"test"}}
		ReadBody(t, Send(t, f.Client, req))

		want := []string{"get " + req.Host, "look up localhost", "found true <nil>", "connected tcp <nil>"}
		if m.IsTLS() {
			want = append(want, "TLS localhost <nil>")
		}
		want = append(want, fmt.Sprintf("got %s TLS=%t TCP=%t reused=false", addr, m.IsTLS(), !m.IsTLS()))
		AssertEqual(t, "calls", calls.All(), want)

		wantFields := http.Header{"Many": {"a", "b"}, "User-Agent": {"test"}, "Content-Length": {"4"}, "Accept-Encoding": {"gzip"}}
		if m.IsHTTP2() {
			wantFields[":authority"], wantFields[":method"] = []string{req.Host}, []string{"POST"}
			wantFields[":path"], wantFields[":scheme"] = []string{"/p?q"}, []string{m.Scheme()}
		} else {
			wantFields["Host"] = []string{req.Host}
		}
		AssertEqual(t, "fields", fields, wantFields)
	})
}

func TestTraceOfAReusedConnection(t *testing.T) {
	EachModeInBubble(t, func(t *testing.T, m Mode) {
		f := NewMemFixture(t, m, ReplyOK)
		var infos []httptrace.GotConnInfo
		req := WithTrace(NewRequest(t, "GET", f.URL, nil), &httptrace.ClientTrace{
			GotConn: func(info httptrace.GotConnInfo) { infos = append(infos, info) },
		})
		ReadBody(t, Send(t, f.Client, req))
		time.Sleep(time.Second)
		ReadBody(t, Send(t, f.Client, req))
		first, second := infos[0], infos[1]
		AssertEqual(t, "first: Reused", first.Reused, false)
		AssertEqual(t, "second: same Conn, Reused, WasIdle, IdleTime",
			[]bool{second.Conn == first.Conn, second.Reused, second.WasIdle, second.IdleTime > 0}, []bool{true, true, true, true})
	})
}

func TestPutIdleConnFiresOnceTheConnectionIsPooled(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyOK)
		calls := make(chan string, 1)
		trace := &httptrace.ClientTrace{PutIdleConn: func(err error) {
			calls <- fmt.Sprintf("refused=%t idle=%d", err != nil, f.Transport.Stats().Total.HTTP1.Idle)
		}}
		ReadBody(t, Send(t, f.Client, WithTrace(NewRequest(t, "GET", f.URL, nil), trace)))
		AssertEqual(t, "kept", Await(t, calls), "refused=false idle=1")

		f.Transport = NewTransport(t, m)
		f.Transport.MaxIdleConnsPerHost = -1
		ReadBody(t, Must(f.Transport.RoundTrip(WithTrace(NewRequest(t, "GET", f.URL, nil), trace))))
		AssertEqual(t, "not kept", Await(t, calls), "refused=true idle=0")
	}, H1, HTTPS1)
}

func TestTraceOfFailures(t *testing.T) {
	failed := make(chan string, 8)
	note := func(hook string, err error) {
		if err != nil {
			failed <- hook
		}
	}
	trace := &httptrace.ClientTrace{
		DNSDone:          func(info httptrace.DNSDoneInfo) { note("DNSDone", info.Err) },
		ConnectDone:      func(_, addr string, err error) { note("ConnectDone", err) },
		TLSHandshakeDone: func(_ tls.ConnectionState, err error) { note("TLSHandshakeDone", err) },
		WroteRequest:     func(info httptrace.WroteRequestInfo) { note("WroteRequest", info.Err) },
	}
	plain := StartServer(t, H1, ReplyDigest)
	brokenBody := ReadFunc(func([]byte) (int, error) { return 0, io.ErrNoProgress })
	for url, want := range map[string]string{
		"http://absent.test.":                       "DNSDone",
		"http://" + RefusingAddr(t):                 "ConnectDone",
		"https://" + plain.Listener.Addr().String(): "TLSHandshakeDone",
		plain.URL:                           "WroteRequest",
		StartServer(t, H2, ReplyDigest).URL: "WroteRequest",
	} {
		tr := NewTransport(t, H2)
		RoundTripError(t, tr, WithTrace(NewRequest(t, "POST", url, brokenBody), trace))
		AssertEqual(t, url, Await(t, failed), want)
	}
}

// No lock may be held while a hook runs.
func TestTraceHooksMayUseTheTransport(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyOK)
		Get(t, f.Client, f.URL)
		var nested atomic.Int32
		trace := traceEverything(func(hook string) {
			f.Transport.Stats()
			nested.Add(1)
			if _, err := Fetch(f.Client, NewRequest(t, "GET", f.URL, nil)); err != nil {
				t.Errorf("request from %s: %v", hook, err)
			}
		})
		if err := Await(t, FetchInBackground(f.Client, WithTrace(NewRequest(t, "GET", f.URL, nil), trace))); err != nil {
			t.Error(err)
		}
		AssertEqual(t, "hooks made requests", nested.Load() > 0, true)
	})
}

func TestTraceOfExpectWithNoTimeout(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyDigest)
		var events Journal
		req := NewRequest(t, "POST", f.URL, strings.NewReader("text"))
		req.Header.Set("Expect", "100-continue")
		req = WithTrace(req, &httptrace.ClientTrace{Wait100Continue: func() { events.Add("wait") }})
		AssertEqual(t, "upload", ReadBody(t, Send(t, f.Client, req)), DigestOf("text"))
		AssertEqual(t, "the wait was traced", len(events.All()) == 1, !m.IsHTTP2())
	})
}
