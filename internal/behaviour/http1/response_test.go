package http1_test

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

	. "github.com/sluice/sluice/internal/testkit"
)

// A wireFixture is an entry of a file in testdata/h1.
type wireFixture struct {
	Name, Method, Wire string
	Close, Reused      bool
	Want               WantReply
}

func TestWireFixtures(t *testing.T) {
	files := Must(filepath.Glob("../../../testdata/h1/*.json"))
	if len(files) == 0 {
		t.Fatal("no fixtures")
	}
	for _, file := range files {
		decoder := json.NewDecoder(bytes.NewReader(Must(os.ReadFile(file))))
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
		EachMedium(t, H1Media, func(t *testing.T, m Medium) { f.play(t, m, f.Wire) })
	})
	t.Run("bytewise", func(t *testing.T) {
		var pieces []string
		for i := range len(f.Wire) {
			pieces = append(pieces, f.Wire[i:i+1])
		}
		EachMedium(t, []Medium{{Mode: H1, Carrier: BareSocket}, {Mode: HTTPS1, Carrier: BareSocket}, H1Bubble}, func(t *testing.T, m Medium) { f.play(t, m, pieces...) })
	})
}

func (f wireFixture) play(t *testing.T, m Medium, pieces ...string) {
	script := PeerScript{TakeRequest, Say(pieces...)}
	if f.Close {
		script = append(script, HangUp)
	}
	p := StartPeer(t, m, script)
	if m.Carrier == BubblePipe && len(pieces) > 1 {
		// Small writes may be read together. Small reads cannot be.
		p.WrapConns(func(c net.Conn) net.Conn { return oneByteConn{c} })
	}
	f.Want.Check(t, p.Do(p.Request(f.Method, "/", nil)))
	p.WantArrivals("/", 0)
	p.WantNext(f.Reused)
}

type oneByteConn struct{ net.Conn }

func (c oneByteConn) Read(p []byte) (int, error) { return c.Conn.Read(p[:min(len(p), 1)]) }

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
		{Name: "length", Wire: WireOK, Want: WantReply{Body: "ok"}},
		{Name: "zero length", Wire: wireSized("", "")},
		{Name: "last chunk", Wire: WireChunked + "2\r\nok\r\n0\r\n\r\n", Want: WantReply{Body: "ok"}},
		{Name: "gzip", Wire: wireSized("Content-Encoding: gzip\r\n", gzipWire("ok")), Want: WantReply{Body: "ok"}},
		{Name: "HEAD", Method: http.MethodHead, Wire: fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", len(WirePoison))},
		{Name: "204", Wire: "HTTP/1.1 204 No Content\r\n\r\n", Want: WantReply{Status: 204}},
		{Name: "304", Wire: "HTTP/1.1 304 Not Modified\r\n\r\n", Want: WantReply{Status: 304}},
	}
	// A response that ends just where a buffer does leaves the surplus one layer down.
	for _, size := range []int{4 << 10, 16 << 10, 64 << 10} {
		body := strings.Repeat("x", size)
		body = body[len(wireSized("", body))-size:]
		cases = append(cases, wireFixture{Name: fmt.Sprint(size, " bytes in all"), Wire: wireSized("", body), Want: WantReply{Body: body}})
	}
	return cases
}()

func TestSurplusIsNeverTheNextResponse(t *testing.T) {
	for _, f := range surplusCases {
		for layout, wire := range map[string]PeerStep{
			"one record":  Together(Say(f.Wire + WirePoison)),
			"two records": Together(Say(f.Wire, WirePoison)),
		} {
			t.Run(f.Name+"/"+layout+"/idle", func(t *testing.T) {
				EachMedium(t, H1Media, func(t *testing.T, m Medium) {
					p := StartPeer(t, m, Driven)
					first := p.Open(p.Request(f.Method, "/", nil))
					c := p.Accept()
					c.Play(TakeRequest, wire)
					c.Release()
					f.Want.Check(t, Await(t, first).Finish())
					p.WantNext(false)
				})
			})
			t.Run(f.Name+"/"+layout+"/waiter", func(t *testing.T) {
				EachMedium(t, H1Media, func(t *testing.T, m Medium) {
					p := StartPeer(t, m, Driven)
					p.Transport.MaxConnsPerHost = 1
					first := p.Open(p.Request(f.Method, "/", nil))
					c := p.Accept()
					c.Play(TakeRequest)
					waiter := p.Start(p.Request(http.MethodPost, "/waiter", nil))
					Eventually(t, "a waiter", func() bool { return p.Transport.Stats().Total.Waiting == 1 })
					c.Play(wire)
					c.Release()
					f.Want.Check(t, Await(t, first).Finish())
					WantReply{Body: "/waiter"}.Check(t, Await(t, waiter))
					p.WantArrivals("/waiter", 1)
				})
			})
		}
	}
}

func TestIdleConnectionIsCheckedBeforeReuse(t *testing.T) {
	for name, event := range map[string]PeerScript{
		"a response":           {Say(WirePoison)},
		"one byte":             {Say("H")},
		"a 408 and a close":    {Say(WireTimeout), CloseSocket},
		"a close":              {CloseSocket},
		"a reset":              {ResetSocket},
		"a close in good form": {func(c *PeerConn) { c.Conn.Close() }},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, []Medium{{Mode: H1, Carrier: BareSocket}, {Mode: HTTPS1, Carrier: BareSocket}, H1Bubble, {Mode: HTTPS1, Carrier: BubblePipe}}, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, PeerScript{ServeOne, HandOver})
				p.WantHonest("/warm")
				c := p.Accept()
				c.Play(event...)
				c.Settle()
				p.WantNext(false)
			})
		})
	}
}

// A connection that was never used may hold TLS session tickets, which are no stray bytes.
func TestUnusedConnectionIsCheckedToo(t *testing.T) {
	handshake := func(c *PeerConn) {
		if secure, ok := c.Conn.(*tls.Conn); ok {
			c.Check(secure.Handshake())
		}
	}
	for name, stray := range map[string]string{"quiet": "", "a response": WirePoison} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, []Medium{{Mode: H1, Carrier: BareSocket}, {Mode: HTTPS1, Carrier: BareSocket}, H1Bubble, {Mode: HTTPS1, Carrier: BubblePipe}}, func(t *testing.T, m Medium) {
				p := StartPeer(t, m, PeerScript{handshake, HandOver})
				if err := p.Transport.Preconnect(t.Context(), p.URL, 1); err != nil {
					t.Fatal(err)
				}
				c := p.Accept()
				if stray != "" {
					c.Play(Say(stray))
					c.Settle()
				}
				c.Release()
				p.WantNext(stray == "")
			})
		})
	}
}

func TestResetShowsThatABodyWithNoLengthWasCut(t *testing.T) {
	EachMedium(t, H1Sockets, func(t *testing.T, m Medium) {
		p := StartPeer(t, m, Driven)
		head := p.Open(p.Request(http.MethodGet, "/", nil))
		c := p.Accept()
		c.Play(TakeRequest, Say("HTTP/1.1 200 OK\r\n\r\npart"))
		reply := Await(t, head)
		c.Play(ResetSocket)
		WantReply{Error: "connection reset"}.Check(t, reply.Finish())
	})
}

func TestBrokenGzipIsAnError(t *testing.T) {
	whole := gzipWire(strings.Repeat("some text ", 100))
	for name, tc := range map[string]struct{ body, err string }{
		"cut in its header":  {whole[:5], CutShort},
		"cut in its data":    {whole[:len(whole)-12], CutShort},
		"cut before its sum": {whole[:len(whole)-8], CutShort},
		"wrong sum":          {whole[:len(whole)-8] + "12345678", "checksum"},
		"not gzip":           {"this is no gzip stream", "gzip"},
	} {
		t.Run(name, func(t *testing.T) {
			EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
				script := PeerScript{TakeRequest, Say(wireSized("Content-Encoding: gzip\r\n", tc.body))}
				if m.IsHTTP2() {
					script = PeerScript{TakeRequest, SendOK("content-encoding", "gzip"), SendData(tc.body), EndStream}
				}
				p := StartPeer(t, m, script)
				WantReply{Error: tc.err}.Check(t, p.Do(p.Request(http.MethodGet, "/", nil)))
				p.WantHonest("/next")
			})
		})
	}
}

// The gzip stream's own end must not hide that the message around it was cut.
func TestWholeGzipStreamInACutBodyIsAnError(t *testing.T) {
	body := gzipWire("ok")
	EachMedium(t, H1Media, func(t *testing.T, m Medium) {
		wire := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n", len(body), body)
		p := StartPeer(t, m, PeerScript{TakeRequest, Say(wire), CutOff})
		WantReply{Error: CutShort}.Check(t, p.Do(p.Request(http.MethodGet, "/", nil)))
	})
}

func TestBodyErrorIsSticky(t *testing.T) {
	EachMedium(t, AllMedia, func(t *testing.T, m Medium) {
		script := PeerScript{TakeRequest, Say("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok"), HangUp}
		if m.IsHTTP2() {
			script = PeerScript{TakeRequest, SendOK("content-length", "3"), SendData("ok"), EndStream}
		}
		p := StartPeer(t, m, script)
		res := Must(p.Transport.RoundTrip(p.Request(http.MethodGet, "/", nil)))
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
		"with surplus":           {head: "Content-Length: 2", rest: "ok" + WirePoison},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				closed := make(chan struct{})
				p := StartPeer(t, H1Bubble, PeerScript{
					TakeRequest, Say("HTTP/1.1 200 OK\r\n" + tc.head + "\r\n\r\n"),
					func(*PeerConn) { <-closed; time.Sleep(tc.delay) }, Say(tc.rest),
				})
				req, cancel := p.Cancellable(http.MethodGet, "/", nil)
				res := Must(p.Transport.RoundTrip(req))
				WithoutWaiting(t, "Close", func() { res.Body.Close() })
				cancel()
				close(closed)
				time.Sleep(time.Second)
				p.WantNext(tc.reused)
			})
		})
	}
}
