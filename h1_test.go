package sluice_test

import (
	"bytes"
	"compress/gzip"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// A wireFixture is an entry of a file in testdata/h1.
type wireFixture struct {
	Name, Method, Wire string
	Close, Reused      bool
	Want               wantReply
}

func TestWireFixtures(t *testing.T) {
	files := must(filepath.Glob("testdata/h1/*.json"))
	if len(files) == 0 {
		t.Fatal("no fixtures")
	}
	for _, file := range files {
		decoder := json.NewDecoder(bytes.NewReader(must(os.ReadFile(file))))
		decoder.DisallowUnknownFields()
		var fixtures []wireFixture
		if err := decoder.Decode(&fixtures); err != nil {
			t.Fatalf("%s: %v", file, err)
		}
		for _, f := range fixtures {
			t.Run(strings.TrimSuffix(filepath.Base(file), ".json")+"/"+f.Name, f.run)
		}
	}
}

func (f wireFixture) run(t *testing.T) {
	t.Run("whole", func(t *testing.T) {
		eachMedium(t, h1Media, func(t *testing.T, m medium) { f.play(t, m, f.Wire) })
	})
	t.Run("bytewise", func(t *testing.T) {
		var pieces []string
		for i := range len(f.Wire) {
			pieces = append(pieces, f.Wire[i:i+1])
		}
		eachMedium(t, []medium{{h1, bareSocket}, {https1, bareSocket}, h1Bubble}, func(t *testing.T, m medium) { f.play(t, m, pieces...) })
	})
}

func (f wireFixture) play(t *testing.T, m medium, pieces ...string) {
	script := peerScript{takeRequest, say(pieces...)}
	if f.Close {
		script = append(script, hangUp)
	}
	p := startPeer(t, m, script)
	if m.carrier == bubblePipe && len(pieces) > 1 {
		// Small writes may be read together. Small reads cannot be.
		p.wrapConns(func(c net.Conn) net.Conn { return oneByteConn{c} })
	}
	f.Want.check(t, p.do(p.request(f.Method, "/", nil)))
	p.wantArrivals("/", 0)
	p.wantNext(f.Reused)
}

type oneByteConn struct{ net.Conn }

func (c oneByteConn) Read(p []byte) (int, error) { return c.Conn.Read(p[:min(len(p), 1)]) }

const (
	wireOK      = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	wireChunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	wirePoison  = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\npoison"
	wireTimeout = "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
)

func wireSized(fields, body string) string {
	return fmt.Sprintf("HTTP/1.1 200 OK\r\n%sContent-Length: %d\r\n\r\n%s", fields, len(body), body)
}

func gzipWire(text string) string {
	var out strings.Builder
	w := gzip.NewWriter(&out)
	io.WriteString(w, text)
	w.Close()
	return out.String()
}

// surplusCases are whole responses. Each is followed on the wire by another
// that nobody asked for.
var surplusCases = func() []wireFixture {
	cases := []wireFixture{
		{Name: "length", Wire: wireOK, Want: wantReply{Body: "ok"}},
		{Name: "zero length", Wire: wireSized("", "")},
		{Name: "last chunk", Wire: wireChunked + "2\r\nok\r\n0\r\n\r\n", Want: wantReply{Body: "ok"}},
		{Name: "gzip", Wire: wireSized("Content-Encoding: gzip\r\n", gzipWire("ok")), Want: wantReply{Body: "ok"}},
		{Name: "HEAD", Method: http.MethodHead, Wire: fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", len(wirePoison))},
		{Name: "204", Wire: "HTTP/1.1 204 No Content\r\n\r\n", Want: wantReply{Status: 204}},
		{Name: "304", Wire: "HTTP/1.1 304 Not Modified\r\n\r\n", Want: wantReply{Status: 304}},
	}
	// A response that ends just where a buffer does leaves the surplus one layer down.
	for _, size := range []int{4 << 10, 16 << 10, 64 << 10} {
		body := strings.Repeat("x", size)
		body = body[len(wireSized("", body))-size:]
		cases = append(cases, wireFixture{Name: fmt.Sprint(size, " bytes in all"), Wire: wireSized("", body), Want: wantReply{Body: body}})
	}
	return cases
}()

func TestSurplusIsNeverTheNextResponse(t *testing.T) {
	for _, f := range surplusCases {
		for layout, wire := range map[string]peerStep{
			"one record":  together(say(f.Wire + wirePoison)),
			"two records": together(say(f.Wire, wirePoison)),
		} {
			t.Run(f.Name+"/"+layout+"/idle", func(t *testing.T) {
				eachMedium(t, h1Media, func(t *testing.T, m medium) {
					p := startPeer(t, m, driven)
					first := p.open(p.request(f.Method, "/", nil))
					c := p.accept()
					c.play(takeRequest, wire)
					c.release()
					f.Want.check(t, await(t, first).finish())
					p.wantNext(false)
				})
			})
			t.Run(f.Name+"/"+layout+"/waiter", func(t *testing.T) {
				eachMedium(t, h1Media, func(t *testing.T, m medium) {
					p := startPeer(t, m, driven)
					p.tr.MaxConnsPerHost = 1
					first := p.open(p.request(f.Method, "/", nil))
					c := p.accept()
					c.play(takeRequest)
					waiter := p.start(p.request(http.MethodPost, "/waiter", nil))
					eventually(t, "a waiter", func() bool { return p.tr.Stats().Total.Waiting == 1 })
					c.play(wire)
					c.release()
					f.Want.check(t, await(t, first).finish())
					wantReply{Body: "/waiter"}.check(t, await(t, waiter))
					p.wantArrivals("/waiter", 1)
				})
			})
		}
	}
}

func TestIdleConnectionIsCheckedBeforeReuse(t *testing.T) {
	for name, event := range map[string]peerScript{
		"a response":           {say(wirePoison)},
		"one byte":             {say("H")},
		"a 408 and a close":    {say(wireTimeout), closeSocket},
		"a close":              {closeSocket},
		"a reset":              {resetSocket},
		"a close in good form": {func(c *peerConn) { c.conn.Close() }},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, []medium{{h1, bareSocket}, {https1, bareSocket}, h1Bubble, {https1, bubblePipe}}, func(t *testing.T, m medium) {
				p := startPeer(t, m, peerScript{serveOne, handOver})
				p.wantHonest("/warm")
				c := p.accept()
				c.play(event...)
				c.settle()
				p.wantNext(false)
			})
		})
	}
}

// A connection that was never used may hold TLS session tickets, which are no stray bytes.
func TestUnusedConnectionIsCheckedToo(t *testing.T) {
	handshake := func(c *peerConn) {
		if secure, ok := c.conn.(*tls.Conn); ok {
			c.check(secure.Handshake())
		}
	}
	for name, stray := range map[string]string{"quiet": "", "a response": wirePoison} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, []medium{{h1, bareSocket}, {https1, bareSocket}, h1Bubble, {https1, bubblePipe}}, func(t *testing.T, m medium) {
				p := startPeer(t, m, peerScript{handshake, handOver})
				if err := p.tr.Preconnect(t.Context(), p.url, 1); err != nil {
					t.Fatal(err)
				}
				c := p.accept()
				if stray != "" {
					c.play(say(stray))
					c.settle()
				}
				c.release()
				p.wantNext(stray == "")
			})
		})
	}
}

func TestResetShowsThatABodyWithNoLengthWasCut(t *testing.T) {
	eachMedium(t, h1Sockets, func(t *testing.T, m medium) {
		p := startPeer(t, m, driven)
		head := p.open(p.request(http.MethodGet, "/", nil))
		c := p.accept()
		c.play(takeRequest, say("HTTP/1.1 200 OK\r\n\r\npart"))
		reply := await(t, head)
		c.play(resetSocket)
		wantReply{Error: "connection reset"}.check(t, reply.finish())
	})
}

func TestBrokenGzipIsAnError(t *testing.T) {
	whole := gzipWire(strings.Repeat("some text ", 100))
	for name, tc := range map[string]struct{ body, err string }{
		"cut in its header":  {whole[:5], cutShort},
		"cut in its data":    {whole[:len(whole)-12], cutShort},
		"cut before its sum": {whole[:len(whole)-8], cutShort},
		"wrong sum":          {whole[:len(whole)-8] + "12345678", "checksum"},
		"not gzip":           {"this is no gzip stream", "gzip"},
	} {
		t.Run(name, func(t *testing.T) {
			eachMedium(t, bubbles, func(t *testing.T, m medium) {
				script := peerScript{takeRequest, say(wireSized("Content-Encoding: gzip\r\n", tc.body))}
				if m.isHTTP2() {
					script = peerScript{takeRequest, sendOK("content-encoding", "gzip"), sendData(tc.body), endStream}
				}
				p := startPeer(t, m, script)
				wantReply{Error: tc.err}.check(t, p.do(p.request(http.MethodGet, "/", nil)))
				p.wantHonest("/next")
			})
		})
	}
}

// The gzip stream's own end must not hide that the message around it was cut.
func TestWholeGzipStreamInACutBodyIsAnError(t *testing.T) {
	body := gzipWire("ok")
	eachMedium(t, h1Media, func(t *testing.T, m medium) {
		wire := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n", len(body), body)
		p := startPeer(t, m, peerScript{takeRequest, say(wire), cutOff})
		wantReply{Error: cutShort}.check(t, p.do(p.request(http.MethodGet, "/", nil)))
	})
}

func TestBodyErrorIsSticky(t *testing.T) {
	eachMedium(t, allMedia, func(t *testing.T, m medium) {
		script := peerScript{takeRequest, say("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok"), hangUp}
		if m.isHTTP2() {
			script = peerScript{takeRequest, sendOK("content-length", "3"), sendData("ok"), endStream}
		}
		p := startPeer(t, m, script)
		res := must(p.tr.RoundTrip(p.request(http.MethodGet, "/", nil)))
		defer res.Body.Close()
		for range 3 {
			if _, err := io.ReadAll(res.Body); err != io.ErrUnexpectedEOF {
				t.Fatalf("got %v, want io.ErrUnexpectedEOF from every read", err)
			}
		}
	})
}

func TestClosingAnUnreadBody(t *testing.T) {
	const drainLimit = 256 << 10
	rest := func(n int) string { return strings.Repeat("x", n) }
	for name, tc := range map[string]struct {
		head   string
		delay  time.Duration // before the rest
		rest   string
		reused bool
	}{
		"small and prompt":       {head: "Content-Length: 1000", delay: 40 * time.Millisecond, rest: rest(1000), reused: true},
		"chunked and prompt":     {head: "Transfer-Encoding: chunked", rest: "2\r\nok\r\n0\r\n\r\n", reused: true},
		"at the limit":           {head: fmt.Sprint("Content-Length: ", drainLimit), rest: rest(drainLimit), reused: true},
		"past the limit":         {head: fmt.Sprint("Content-Length: ", drainLimit+1), rest: rest(drainLimit + 1)},
		"chunked past the limit": {head: "Transfer-Encoding: chunked", rest: fmt.Sprintf("%x\r\n%s\r\n0\r\n\r\n", 2*drainLimit, rest(2*drainLimit))},
		"late":                   {head: "Content-Length: 2", delay: 60 * time.Millisecond, rest: "ok"},
		"stalled":                {head: "Transfer-Encoding: chunked", rest: "2\r\no"},
		"with surplus":           {head: "Content-Length: 2", rest: "ok" + wirePoison},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				closed := make(chan struct{})
				p := startPeer(t, h1Bubble, peerScript{
					takeRequest, say("HTTP/1.1 200 OK\r\n" + tc.head + "\r\n\r\n"),
					func(*peerConn) { <-closed; time.Sleep(tc.delay) }, say(tc.rest),
				})
				req, cancel := p.cancellable(http.MethodGet, "/", nil)
				res := must(p.tr.RoundTrip(req))
				withoutWaiting(t, "Close", func() { res.Body.Close() })
				cancel()
				close(closed)
				time.Sleep(time.Second)
				p.wantNext(tc.reused)
			})
		})
	}
}

// withoutWaiting checks that f, in a bubble, returns with no help from a timer.
func withoutWaiting(t *testing.T, what string, f func()) {
	t.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	synctest.Wait()
	select {
	case <-done:
	default:
		t.Errorf("%s blocks", what)
		await(t, done)
	}
}
