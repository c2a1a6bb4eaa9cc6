package sluice_test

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
func viaLocalhost(f *fixture) {
	f.tr.Dialer = &net.Dialer{Control: func(_, addr string, _ syscall.RawConn) error {
		if addr != f.server.Listener.Addr().String() {
			return errors.New("another of localhost's addresses")
		}
		return nil
	}}
	f.url = strings.Replace(f.url, "127.0.0.1", "localhost", 1)
}

func TestEveryTraceHookFiresInOrder(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		wrote := make(chan struct{})
		f := newFixture(t, m, func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			<-wrote
			replyOK(w, r)
		})
		viaLocalhost(f)
		f.tr.ExpectContinueTimeout = time.Hour
		var fired journal
		trace := traceEverything(func(hook string) {
			fired.add("%s", hook)
			if hook == "WroteRequest" {
				close(wrote)
			}
		})
		req := withTrace(newRequest(t, "POST", f.url, strings.NewReader("text")), trace)
		req.Header.Set("Expect", "100-continue")
		readBody(t, send(t, f.client, req))

		got := fired.all()
		for hook := range exportedFields(trace) {
			want := (m.isTLS() || !strings.HasPrefix(hook, "TLS")) && (!m.isHTTP2() || hook != "PutIdleConn")
			assertEqual(t, hook+" fired", slices.Contains(got, hook), want)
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
			assertEqual(t, hook+" calls", strings.Count(fmt.Sprint(got), hook+" "), 1)
		}
	})
}

func TestTraceOfAPlainGET(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyOK)
		get(t, f.client, f.url)
		var fired journal
		readBody(t, send(t, f.client, withTrace(newRequest(t, "GET", f.url, nil), traceEverything(func(hook string) { fired.add("%s", hook) }))))
		want := []string{"GetConn", "GotConn", "GotFirstResponseByte", "PutIdleConn", "WroteHeaderField", "WroteHeaders", "WroteRequest"}
		if m.isHTTP2() {
			want = slices.Delete(want, 3, 4)
		}
		assertEqual(t, "hooks", slices.Compact(slices.Sorted(slices.Values(fired.all()))), want)
	})
}

func TestTraceArguments(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyOK)
		viaLocalhost(f)
		addr := f.server.Listener.Addr().String()
		var calls journal
		fields := http.Header{}
		trace := &httptrace.ClientTrace{
			GetConn:  func(hostPort string) { calls.add("get %s", hostPort) },
			DNSStart: func(info httptrace.DNSStartInfo) { calls.add("look up %s", info.Host) },
			DNSDone: func(info httptrace.DNSDoneInfo) {
				calls.add("found %t %v", slices.ContainsFunc(info.Addrs, func(a net.IPAddr) bool { return a.String() == "127.0.0.1" }), info.Err)
			},
			ConnectDone: func(network, to string, err error) {
				if to == addr {
					calls.add("connected %s %v", network, err)
				}
			},
			TLSHandshakeDone: func(state tls.ConnectionState, err error) { calls.add("TLS %s %v", state.ServerName, err) },
			GotConn: func(info httptrace.GotConnInfo) {
				_, isTLS := info.Conn.(*tls.Conn)
				_, isTCP := info.Conn.(*net.TCPConn)
				calls.add("got %v TLS=%t TCP=%t reused=%t", info.Conn.RemoteAddr(), isTLS, isTCP, info.Reused)
			},
			WroteHeaderField: func(name string, values []string) {
				name = textproto.CanonicalMIMEHeaderKey(name)
				fields[name] = append(fields[name], values...)
			},
		}
		req := withTrace(newRequest(t, "POST", f.url+"/p?q", strings.NewReader("text")), trace)
		req.Header = http.Header{"Many": {"a", "b"}, "User-Agent": {"test"}}
		readBody(t, send(t, f.client, req))

		want := []string{"get " + req.Host, "look up localhost", "found true <nil>", "connected tcp <nil>"}
		if m.isTLS() {
			want = append(want, "TLS localhost <nil>")
		}
		want = append(want, fmt.Sprintf("got %s TLS=%t TCP=%t reused=false", addr, m.isTLS(), !m.isTLS()))
		assertEqual(t, "calls", calls.all(), want)

		wantFields := http.Header{"Many": {"a", "b"}, "User-Agent": {"test"}, "Content-Length": {"4"}, "Accept-Encoding": {"gzip"}}
		if m.isHTTP2() {
			wantFields[":authority"], wantFields[":method"] = []string{req.Host}, []string{"POST"}
			wantFields[":path"], wantFields[":scheme"] = []string{"/p?q"}, []string{m.scheme()}
		} else {
			wantFields["Host"] = []string{req.Host}
		}
		assertEqual(t, "fields", fields, wantFields)
	})
}

func TestTraceOfAReusedConnection(t *testing.T) {
	eachModeInBubble(t, func(t *testing.T, m mode) {
		f := newMemFixture(t, m, replyOK)
		var infos []httptrace.GotConnInfo
		req := withTrace(newRequest(t, "GET", f.url, nil), &httptrace.ClientTrace{
			GotConn: func(info httptrace.GotConnInfo) { infos = append(infos, info) },
		})
		readBody(t, send(t, f.client, req))
		time.Sleep(time.Second)
		readBody(t, send(t, f.client, req))
		first, second := infos[0], infos[1]
		assertEqual(t, "first: Reused", first.Reused, false)
		assertEqual(t, "second: same Conn, Reused, WasIdle, IdleTime",
			[]bool{second.Conn == first.Conn, second.Reused, second.WasIdle, second.IdleTime > 0}, []bool{true, true, true, true})
	})
}

func TestPutIdleConnFiresOnceTheConnectionIsPooled(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyOK)
		calls := make(chan string, 1)
		trace := &httptrace.ClientTrace{PutIdleConn: func(err error) {
			calls <- fmt.Sprintf("refused=%t idle=%d", err != nil, f.tr.Stats().Total.HTTP1.Idle)
		}}
		readBody(t, send(t, f.client, withTrace(newRequest(t, "GET", f.url, nil), trace)))
		assertEqual(t, "kept", await(t, calls), "refused=false idle=1")

		f.tr = newTransport(t, m)
		f.tr.MaxIdleConnsPerHost = -1
		readBody(t, must(f.tr.RoundTrip(withTrace(newRequest(t, "GET", f.url, nil), trace))))
		assertEqual(t, "not kept", await(t, calls), "refused=true idle=0")
	}, h1, https1)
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
	plain := startServer(t, h1, replyDigest)
	brokenBody := readFunc(func([]byte) (int, error) { return 0, io.ErrNoProgress })
	for url, want := range map[string]string{
		"http://absent.test.":                       "DNSDone",
		"http://" + refusingAddr(t):                 "ConnectDone",
		"https://" + plain.Listener.Addr().String(): "TLSHandshakeDone",
		plain.URL:                           "WroteRequest",
		startServer(t, h2, replyDigest).URL: "WroteRequest",
	} {
		tr := newTransport(t, h2)
		roundTripError(t, tr, withTrace(newRequest(t, "POST", url, brokenBody), trace))
		assertEqual(t, url, await(t, failed), want)
	}
}

// No lock may be held while a hook runs.
func TestTraceHooksMayUseTheTransport(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyOK)
		get(t, f.client, f.url)
		var nested atomic.Int32
		trace := traceEverything(func(hook string) {
			f.tr.Stats()
			nested.Add(1)
			if _, err := fetch(f.client, newRequest(t, "GET", f.url, nil)); err != nil {
				t.Errorf("request from %s: %v", hook, err)
			}
		})
		if err := await(t, fetchInBackground(f.client, withTrace(newRequest(t, "GET", f.url, nil), trace))); err != nil {
			t.Error(err)
		}
		assertEqual(t, "hooks made requests", nested.Load() > 0, true)
	})
}

func TestTraceOfExpectWithNoTimeout(t *testing.T) {
	eachMode(t, func(t *testing.T, m mode) {
		f := newFixture(t, m, replyDigest)
		var events journal
		req := newRequest(t, "POST", f.url, strings.NewReader("text"))
		req.Header.Set("Expect", "100-continue")
		req = withTrace(req, &httptrace.ClientTrace{Wait100Continue: func() { events.add("wait") }})
		assertEqual(t, "upload", readBody(t, send(t, f.client, req)), digestOf("text"))
		assertEqual(t, "the wait was traced", len(events.all()) == 1, !m.isHTTP2())
	})
}
