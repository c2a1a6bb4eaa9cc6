package sluice_test

import (
	"bytes"
	"io"
	"net/http"
	"testing"
	"time"
)

const bodyIdleLimit = 10 * time.Second

// eachBodyIdleSim runs test with BodyIdleTimeout set to bodyIdleLimit.
func eachBodyIdleSim(t *testing.T, test func(*testing.T, *simNet)) {
	t.Helper()
	eachSim(t, func(t *testing.T, n *simNet) {
		n.tr.BodyIdleTimeout = bodyIdleLimit
		test(t, n)
	})
}

func TestBodyIdleTimeoutFailsStalledDownload(t *testing.T) {
	eachBodyIdleSim(t, func(t *testing.T, n *simNet) {
		n.respond = serveUnfinished(nil)
		stalled, bystander := n.start("a"), n.start("a")
		close(stalled.released)
		n.sleep(bodyIdleLimit - time.Millisecond)
		mustEqual(t, "ended early", stalled.ended(), false)
		n.sleep(2 * time.Millisecond)
		mustEqual(t, "ended", stalled.ended(), true)
		wantTimeoutError(t, stalled.err)

		n.respond = nil
		bystander.finish()
		mustEqual(t, "streams", n.tr.Stats().Total.Streams, 0)
	})
}

func TestBodyIdleTimeoutFailsStalledUpload(t *testing.T) {
	eachBodyIdleSim(t, func(t *testing.T, n *simNet) {
		c := n.launch(newRequest(t, http.MethodPost, n.url("a"), bytes.NewReader(make([]byte, 4<<20))))
		defer close(c.released)
		n.sleep(bodyIdleLimit - time.Millisecond)
		mustEqual(t, "ended early", c.ended(), false)
		n.sleep(2 * time.Millisecond)
		mustEqual(t, "ended", c.ended(), true)
		wantTimeoutError(t, c.err)
	})
}

func TestBodyIdleTimeoutAllowsSlowProgress(t *testing.T) {
	const pieces, piece = 4, 1 << 20
	eachBodyIdleSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, r *http.Request) {
			for range pieces {
				time.Sleep(bodyIdleLimit - time.Second)
				io.CopyN(io.Discard, r.Body, piece)
			}
			for range pieces {
				io.WriteString(w, "x")
				w.(http.Flusher).Flush()
				time.Sleep(bodyIdleLimit - time.Second)
			}
		}
		req := newRequest(t, http.MethodPost, n.url("a"), bytes.NewReader(make([]byte, pieces*piece)))
		mustEqual(t, "body", readBody(t, send(t, &http.Client{Transport: n.tr}, req)), "xxxx")
	})
}

func TestBodyIdleTimeoutIgnoresOtherWaits(t *testing.T) {
	const pause = 3 * bodyIdleLimit
	eachBodyIdleSim(t, func(t *testing.T, n *simNet) {
		n.respond = func(w http.ResponseWriter, r *http.Request) {
			upload, _ := io.ReadAll(r.Body)
			time.Sleep(pause) // before the head
			w.Write(bytes.Repeat(upload, 1<<18))
		}
		source, sink := io.Pipe()
		go func() {
			for _, piece := range []string{"ab", "cd"} {
				time.Sleep(pause) // in the request body's Read
				io.WriteString(sink, piece)
			}
			sink.Close()
		}()
		res := send(t, &http.Client{Transport: n.tr}, newRequest(t, http.MethodPost, n.url("a"), source))
		time.Sleep(pause) // before the first Read
		must(io.ReadFull(res.Body, make([]byte, 4)))
		time.Sleep(pause) // between Reads
		mustEqual(t, "bytes left", len(readBody(t, res)), 1<<20-4)

		time.Sleep(pause) // in the pool
		n.respond = nil
		mustEqual(t, "connection", n.get("a"), 1)
	})
}
