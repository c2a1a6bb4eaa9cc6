package http2_test

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// acceptFrames starts a request on a transport with config, and returns the
// server's end of its connection, just past the preface, and the request's
// outcome. It needs a bubble.
func acceptFrames(t *testing.T, config http.HTTP2Config, body io.Reader) (*http2.Framer, <-chan error) {
	l, tr := NewMemListener(), NewTransport(t, H2C)
	tr.DialContext, tr.HTTP2 = l.DialContext, &config
	done := FetchInBackground(&http.Client{Transport: tr}, NewRequest(t, "POST", "http://example.test", body))
	c := Must(l.Accept())
	l.Close()
	t.Cleanup(func() { c.Close() })
	ReadExactly(t, c, http2.ClientPreface)
	c.SetDeadline(time.Now().Add(24 * time.Hour))
	return http2.NewFramer(c, c), done
}

// skipToFrame returns the next frame of type F.
func skipToFrame[F http2.Frame](t *testing.T, peer *http2.Framer) F {
	t.Helper()
	for {
		frame, err := peer.ReadFrame()
		if err != nil {
			t.Fatalf("waiting for a %T: %v", *new(F), err)
		}
		if wanted, ok := frame.(F); ok {
			return wanted
		}
	}
}

func TestHTTP2ConfigIsAdvertised(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		peer, _ := acceptFrames(t, http.HTTP2Config{
			MaxDecoderHeaderTableSize: 12_345, MaxReadFrameSize: 23_456,
			MaxReceiveBufferPerStream: 345_678, MaxReceiveBufferPerConnection: 1_234_567,
		}, nil)
		settings := skipToFrame[*http2.SettingsFrame](t, peer)
		for id, want := range map[http2.SettingID]uint32{
			http2.SettingHeaderTableSize: 12_345, http2.SettingMaxFrameSize: 23_456,
			http2.SettingInitialWindowSize: 345_678, http2.SettingEnablePush: 0,
		} {
			if got, sent := settings.Value(id); !sent || got != want {
				t.Errorf("%v = %d (sent: %t), want %d", id, got, sent, want)
			}
		}
		AssertEqual(t, "connection window, beyond the initial one", skipToFrame[*http2.WindowUpdateFrame](t, peer).Increment, 1_234_567)
	})
}

func TestHTTP2ConfigOutOfRangeMeansTheDefault(t *testing.T) {
	data := Noise(200_000)
	for _, n := range []int{-1, 1, 1<<31 - 1} {
		f := NewFixture(t, H2C, EchoAsItComes)
		f.Transport.HTTP2 = &http.HTTP2Config{
			MaxDecoderHeaderTableSize: n, MaxEncoderHeaderTableSize: n, MaxReadFrameSize: n,
			MaxReceiveBufferPerConnection: n, MaxReceiveBufferPerStream: min(n, 0),
		}
		AssertEqual(t, "echo", DigestOf(ReadBody(t, Send(t, f.Client, NewRequest(t, "POST", f.URL, strings.NewReader(data))))), DigestOf(data))
	}
}

func TestHTTP2SmallWindowsCarryALargeBody(t *testing.T) {
	data := Noise(500_000)
	f := NewFixture(t, H2C, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, data) })
	f.Transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 1000, MaxReceiveBufferPerConnection: 64 << 10}
	AssertEqual(t, "body", DigestOf(Get(t, f.Client, f.URL)), DigestOf(data))
}

func TestHTTP2MaxEncoderHeaderTableSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 100
		peer, _ := acceptFrames(t, http.HTTP2Config{MaxEncoderHeaderTableSize: limit}, nil)
		peer.WriteSettings()
		// The block opens with a table size update: 001 and a 5-bit prefix integer.
		block := skipToFrame[*http2.HeadersFrame](t, peer).HeaderBlockFragment()
		AssertEqual(t, "size update", block[:2], []byte{0x20 | 31, limit - 31})
		Must(hpack.NewDecoder(limit, nil).DecodeFull(block))
	})
}

func TestHTTP2PingTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var counted Journal
		peer, done := acceptFrames(t, http.HTTP2Config{
			SendPingTimeout: time.Minute, PingTimeout: time.Hour, CountError: func(kind string) { counted.Add("%s", kind) },
		}, nil)
		peer.WriteSettings()
		peer.WriteSettingsAck()
		for range 5 {
			peer.WritePing(true, skipToFrame[*http2.PingFrame](t, peer).Data)
		}
		skipToFrame[*http2.PingFrame](t, peer)
		time.Sleep(time.Hour - time.Second)
		AssertEqual(t, "requests that ended before PingTimeout", len(done), 0)
		AssertErrorText(t, Await(t, done), "http2: client connection lost")
		Settle()
		AssertEqual(t, "counted errors", counted.All(), []string{"conn_close_lost_ping"})
	})
}

func TestHTTP2WriteByteTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		peer, done := acceptFrames(t, http.HTTP2Config{WriteByteTimeout: 5 * time.Second}, strings.NewReader(Noise(8<<20)))
		peer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 1 << 30})
		peer.WriteWindowUpdate(0, 1<<30)
		for range 20 {
			time.Sleep(4 * time.Second)
			skipToFrame[*http2.DataFrame](t, peer)
		}
		AssertEqual(t, "requests that ended while the server read slowly", len(done), 0)
		AssertErrorText(t, Await(t, done), "timeout")
	})
}

func TestHTTP2CountError(t *testing.T) {
	for name, misbehave := range map[string]func(*http2.Framer){
		"reset":     func(peer *http2.Framer) { peer.WriteRSTStream(1, http2.ErrCodeInternal) },
		"GOAWAY":    func(peer *http2.Framer) { peer.WriteGoAway(0, http2.ErrCodeEnhanceYourCalm, nil) },
		"bad frame": func(peer *http2.Framer) { peer.WriteRawFrame(http2.FramePing, 0, 0, []byte("short")) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				kinds := make(chan string, 16)
				peer, done := acceptFrames(t, http.HTTP2Config{CountError: func(kind string) { kinds <- kind }}, nil)
				peer.WriteSettings()
				skipToFrame[*http2.HeadersFrame](t, peer)
				misbehave(peer)
				if Await(t, done) == nil {
					t.Error("the request succeeded")
				}
				if kind := Await(t, kinds); !regexp.MustCompile(`^\w+$`).MatchString(kind) {
					t.Errorf("%q is no name for a metric", kind)
				}
			})
		})
	}
}

func TestHTTP2StrictMaxConcurrentRequests(t *testing.T) {
	for strict, wantConns := range map[bool]int32{true: 1, false: 3} {
		synctest.Test(t, func(t *testing.T) {
			f := NewMemFixture(t, H2C, func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) },
				func(s *httptest.Server) { s.Config.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: 2} })
			f.Transport.HTTP2 = &http.HTTP2Config{StrictMaxConcurrentRequests: strict}
			var conns atomic.Int32
			WrapConns(f.Transport, func(c net.Conn) net.Conn { conns.Add(1); return c })
			Get(t, f.Client, f.URL)
			var outcomes []<-chan error
			for range 6 {
				outcomes = append(outcomes, FetchInBackground(f.Client, NewRequest(t, "GET", f.URL, nil)))
				Settle()
			}
			for _, done := range outcomes {
				if err := Await(t, done); err != nil {
					t.Error(err)
				}
			}
			AssertEqual(t, "connections", conns.Load(), wantConns)
		})
	}
}

func TestHTTP2PermitProhibitedCipherSuites(t *testing.T) {
	prohibited := []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA}
	f := NewFixture(t, H2, ReplyProto, func(s *httptest.Server) {
		s.Config.HTTP2 = &http.HTTP2Config{PermitProhibitedCipherSuites: true}
		s.TLS.MaxVersion, s.TLS.CipherSuites = tls.VersionTLS12, prohibited
	})
	f.Transport.HTTP2 = &http.HTTP2Config{PermitProhibitedCipherSuites: true}
	AssertEqual(t, "protocol", Get(t, f.Client, f.URL), "HTTP/2.0")
}
