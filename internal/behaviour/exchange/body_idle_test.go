package exchange_test

import (
	"bytes"
	"io"
	"net/http"
	"testing"
	"time"

	. "github.com/sluice/sluice/internal/testkit"
)

const bodyIdleLimit = 10 * time.Second

// eachBodyIdleSim runs test with BodyIdleTimeout set to bodyIdleLimit.
func eachBodyIdleSim(t *testing.T, test func(*testing.T, *SimNet)) {
	t.Helper()
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.BodyIdleTimeout = bodyIdleLimit
		test(t, n)
	})
}

func TestBodyIdleTimeoutFailsStalledDownload(t *testing.T) {
	eachBodyIdleSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = ServeUnfinished(nil)
		stalled, bystander := n.Start("a"), n.Start("a")
		close(stalled.Released)
		n.Sleep(bodyIdleLimit - time.Millisecond)
		MustEqual(t, "ended early", stalled.Ended(), false)
		n.Sleep(2 * time.Millisecond)
		MustEqual(t, "ended", stalled.Ended(), true)
		WantTimeoutError(t, stalled.Err)

		n.Respond = nil
		bystander.Finish()
		MustEqual(t, "streams", n.Transport.Stats().Total.Streams, 0)
	})
}

func TestBodyIdleTimeoutFailsStalledUpload(t *testing.T) {
	eachBodyIdleSim(t, func(t *testing.T, n *SimNet) {
		c := n.Launch(NewRequest(t, http.MethodPost, n.URL("a"), bytes.NewReader(make([]byte, 4<<20))))
		defer close(c.Released)
		n.Sleep(bodyIdleLimit - time.Millisecond)
		MustEqual(t, "ended early", c.Ended(), false)
		n.Sleep(2 * time.Millisecond)
		MustEqual(t, "ended", c.Ended(), true)
		WantTimeoutError(t, c.Err)
	})
}

func TestBodyIdleTimeoutAllowsSlowProgress(t *testing.T) {
	const pieces, piece = 4, 1 << 20
	eachBodyIdleSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, r *http.Request) {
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
		req := NewRequest(t, http.MethodPost, n.URL("a"), bytes.NewReader(make([]byte, pieces*piece)))
		MustEqual(t, "body", ReadBody(t, Send(t, &http.Client{Transport: n.Transport}, req)), "xxxx")
	})
}

func TestBodyIdleTimeoutIgnoresOtherWaits(t *testing.T) {
	const pause = 3 * bodyIdleLimit
	eachBodyIdleSim(t, func(t *testing.T, n *SimNet) {
		n.Respond = func(w http.ResponseWriter, r *http.Request) {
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
		res := Send(t, &http.Client{Transport: n.Transport}, NewRequest(t, http.MethodPost, n.URL("a"), source))
		time.Sleep(pause) // before the first Read
		Must(io.ReadFull(res.Body, make([]byte, 4)))
		time.Sleep(pause) // between Reads
		MustEqual(t, "bytes left", len(ReadBody(t, res)), 1<<20-4)

		time.Sleep(pause) // in the pool
		n.Respond = nil
		MustEqual(t, "connection", n.Get("a"), 1)
	})
}
