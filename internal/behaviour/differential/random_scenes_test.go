package differential_test

import (
	"fmt"
	"math"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
	"golang.org/x/net/http2"
)

// The generated scenes combine oddities and delays that are each harmless, so
// net/http must complete them all.

// delay is usually short, and never longer than longest.
func (d dice) delay(longest time.Duration) time.Duration {
	if d.oneIn(2) {
		return 0
	}
	return time.Duration(math.Pow(float64(longest/time.Millisecond), d.Float64()) * float64(time.Millisecond))
}

func (d dice) pause() PeerStep { return Pause(d.delay(5 * time.Minute)) }

func (d dice) greeting() PeerStep {
	var settings []http2.Setting
	for _, s := range []http2.Setting{
		StreamWindow(pick[uint32](d, InitialWindow, 1<<20, math.MaxInt32/2)),
		MaxStreams(pick[uint32](d, 100, 1000, math.MaxUint32)),
		{ID: http2.SettingMaxFrameSize, Val: pick[uint32](d, 16384, 16385, 1<<24-1)},
		{ID: http2.SettingHeaderTableSize, Val: pick[uint32](d, 4096, 1<<16)},
		{ID: http2.SettingID(0x100 + d.IntN(100)), Val: d.Uint32()},
	} {
		if d.oneIn(2) {
			settings = append(settings, s)
		}
	}
	return Greet(settings...)
}

// aside is something that a server may do at any point of a response.
func (d dice) aside(m Mode) PeerStep {
	if !m.IsHTTP2() || d.oneIn(2) {
		return d.pause()
	}
	return pick(d,
		SendFrame(http2.FramePing, 0, 0, "12345678"),
		SendFrame(http2.FramePriority, 0, ThisStream, "\x00\x00\x00\x00\x10"),
		SendFrame(0xfa, 0, ThisStream, "unknown"),
		SendSettings(),
		GrantConn(1+d.IntN(1000)),
		GrantStream(1+d.IntN(1000)),
	)
}

// serving returns the steps that take one request and echo it.
func (d dice) serving(m Mode) PeerStep {
	steps := []PeerStep{d.pause(), TakeHead, d.aside(m)}
	if d.oneIn(4) {
		steps = append(steps, sendContinue)
	}
	steps = append(steps, pick(d, TakeBody, TakeBodySlowly(30_000, d.delay(time.Minute))), d.aside(m), beginResponse(pick(d, 200, 200, 404, 503)))
	for range d.IntN(3) {
		steps = append(steps, d.aside(m), sendPiece("."+d.body()))
	}
	echo := func(c *PeerConn) { c.Play(sendPiece(c.Request.Path + DigestOf(string(c.Request.Body)))) }
	return Repeat(1, append(steps, echo, d.aside(m), endResponse)...)
}

// calling returns a caller that sends one request for path, and reads the response.
func (d dice) calling(path string) func(*stage) {
	before, beforeReading := d.delay(10*time.Minute), d.delay(time.Minute)
	method, text := pick(d, "GET", "POST", "POST"), d.body()
	slow := slowBody{read: d.delay(time.Minute), close: d.delay(time.Minute)}
	kind, expects := d.IntN(4), d.oneIn(6)
	return func(s *stage) {
		time.Sleep(before)
		req := s.request(method, path, nil)
		switch {
		case method == "GET":
		case kind == 0:
			req = s.request(method, path, new(slow))
		case kind == 1:
			req = s.request(method, path, Streamed(strings.NewReader(text)))
		default:
			req = s.request(method, path, strings.NewReader(text))
		}
		if expects && method == "POST" {
			req.Header.Set("Expect", "100-continue")
		}
		finish := s.open(req)
		time.Sleep(beforeReading)
		finish()
	}
}

func together(callers ...func(*stage)) func(*stage) {
	return func(s *stage) {
		var all sync.WaitGroup
		for _, caller := range callers {
			all.Go(func() { caller(s) })
		}
		all.Wait()
	}
}

func (d dice) scene(m Mode) scene {
	// Every request gets the same treatment, since the transports may spread
	// requests over connections differently.
	script := PeerScript{d.pause()}
	if m.IsHTTP2() {
		script = append(script, d.greeting())
	}
	script = append(script, Forever(d.serving(m)))

	var callers []func(*stage)
	for i := range 1 + d.IntN(5) {
		callers = append(callers, d.calling(fmt.Sprint("/", i)))
	}
	dialTime, maxConns := d.delay(time.Minute), pick(d, 0, 0, 1, 2)
	return scene{
		server: script,
		others: script,
		// The link's queue also keeps net/http from blocking under a lock, which would stop a bubble's clock.
		link:   Link{Delay: 1 + d.delay(30*time.Second), BytesPerSecond: pick(d, 0, 0, 2000, 1_000_000)},
		caller: pick(d, inTurn, together)(callers...),
		configure: func(t *http.Transport) {
			dialsTake(dialTime)(t)
			waitsToContinue(t)
			t.MaxConnsPerHost = maxConns
		},
	}
}

func TestGeneratedScenes(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		for seed := range *differentialSeeds / 2 {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { newDice(seed).scene(m).mustCompare(t, m) })
		}
	})
}
