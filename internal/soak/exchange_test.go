package soak

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice"
)

// An ending is what a caller does with its request.
type ending int

const (
	readAll ending = iota
	cancelSoon
	timeOut
	closeEarly
	leak
)

// An exchange is one request and its response. Client and server both work it
// out from the token, so neither has to trust what came over the wire.
type exchange struct {
	token            int
	upload, download int // sizes; an upload of -1 makes it a GET
	streamUpload     bool
	expectContinue   bool
	framing          framing
	ending           ending
	patience         time.Duration // before a cancel or a timeout
}

// A framing is how the server sends a response.
type framing int

const (
	withLength framing = iota
	withTrailer
	compressed
	beforeUpload // with the request's body unread
)

func newExchange(seed uint64, token int) exchange {
	rng := rand.New(rand.NewPCG(seed, uint64(token)))
	size := func() int {
		if rng.IntN(100) == 0 {
			return rng.IntN(len(noise) / 2)
		}
		return rng.IntN(1 << rng.IntN(13))
	}
	x := exchange{token: token, upload: -1, download: size(), patience: time.Duration(rng.IntN(2000)) * time.Microsecond}
	if rng.IntN(3) == 0 {
		x.upload, x.streamUpload, x.expectContinue = size(), rng.IntN(3) == 0, rng.IntN(30) == 0
	}
	switch n := rng.IntN(100); {
	case n < 20:
		x.framing = withTrailer
	case n < 23:
		x.framing = compressed
	case n < 26:
		x.framing = beforeUpload
	}
	switch n := rng.IntN(1000); {
	case n < 10:
		x.ending = cancelSoon
	case n < 20:
		x.ending = timeOut
	case n < 40:
		x.ending = closeEarly
	case n < 42:
		x.ending = leak
	}
	return x
}

var noise = func() []byte {
	b := make([]byte, 600<<10)
	rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// body returns bytes that belong to this exchange alone.
func (x exchange) body(size int) []byte {
	start := x.token * 7919 % (len(noise) / 2)
	return append(fmt.Appendf(make([]byte, 0, size+16), "%d:", x.token), noise[start:start+size]...)
}

var gzipWriters = sync.Pool{New: func() any {
	w, _ := gzip.NewWriterLevel(nil, gzip.HuffmanOnly)
	return w
}}

// ServeHTTP answers an exchange, and checks its upload.
func (s *soak) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id := strings.TrimPrefix(r.URL.Path, "/")
	token, err := strconv.Atoi(id)
	if err != nil || token < 0 || token >= len(s.records) || r.Header.Get("Token") != id {
		s.fail("the server got a garbled request: %s %s with token %q", r.Method, r.URL, r.Header.Get("Token"))
		return
	}
	x := newExchange(s.seed, token)
	if s.records[token].runs.Add(1) > 1 && x.upload >= 0 {
		s.fail("POST %d was run twice", token)
	}
	if x.upload >= 0 && x.framing != beforeUpload {
		got, err := io.ReadAll(r.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		if want := x.body(x.upload); !bytes.Equal(got, want) {
			s.fail("upload %d looked complete with %d bytes that are not its %d", token, len(got), len(want))
		}
	}
	body := x.body(x.download)
	w.Header().Set("Token", id)
	w.Header().Set("Content-Type", "application/octet-stream")
	switch x.framing {
	case withTrailer:
		w.Header().Set("Trailer", "Last-Token")
		w.Write(body[:len(body)/2])
		http.NewResponseController(w).Flush()
		w.Write(body[len(body)/2:])
		w.Header().Set("Last-Token", id)
	case compressed:
		w.Header().Set("Content-Encoding", "gzip")
		zip := gzipWriters.Get().(*gzip.Writer)
		zip.Reset(w)
		zip.Write(body)
		zip.Close()
		zip.Reset(nil)
		gzipWriters.Put(zip)
	default:
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		w.Write(body)
	}
}

func (x exchange) request(ctx context.Context, origin string) *http.Request {
	method, body := http.MethodGet, io.Reader(nil)
	if x.upload >= 0 {
		method, body = http.MethodPost, bytes.NewReader(x.body(x.upload))
	}
	if x.streamUpload {
		body = struct{ io.Reader }{body}
	}
	id := strconv.Itoa(x.token)
	req, err := http.NewRequestWithContext(ctx, method, origin+"/"+id, body)
	if err != nil {
		panic(err)
	}
	req.Header.Set("Token", id)
	if x.expectContinue {
		req.Header.Set("Expect", "100-continue")
	}
	return req
}

// call performs x. An error is no fault; a wrong answer is, and is reported.
func (s *soak) call(tr *sluice.Transport, origin string, x exchange) error {
	ctx, client := context.Background(), http.Client{Transport: tr}
	switch x.ending {
	case cancelSoon:
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		time.AfterFunc(x.patience, cancel) // often after the connection has gone to another request
	case timeOut:
		client.Timeout = x.patience + 1
	}
	res, err := client.Do(x.request(ctx, origin))
	if err != nil {
		s.records[x.token].unsent = sluice.Unsent(err)
		return err
	}
	id := strconv.Itoa(x.token)
	if res.StatusCode != http.StatusOK || res.Header.Get("Token") != id {
		defer res.Body.Close()
		// net/http's server answers 400, with no token, to a head that the relay cut.
		if res.StatusCode == http.StatusBadRequest && s.records[x.token].runs.Load() == 0 {
			return fmt.Errorf("status %s", res.Status)
		}
		s.fail("request %d got status %d and the token %q", x.token, res.StatusCode, res.Header.Get("Token"))
		return nil
	}
	if x.ending == leak {
		s.tally.add("bodies dropped")
		return nil
	}
	defer res.Body.Close()
	want, source := x.body(x.download), io.Reader(res.Body)
	if x.ending == closeEarly {
		want = want[:len(want)/3]
		source = io.LimitReader(source, int64(len(want)))
	}
	var got bytes.Buffer
	if x.token%2 == 0 {
		source = struct{ io.Reader }{source} // without WriteTo
	}
	_, err = io.Copy(&got, source)
	switch {
	case !bytes.HasPrefix(want, got.Bytes()):
		s.fail("response %d has bytes that are not its own", x.token)
	case err == nil && got.Len() < len(want):
		s.fail("response %d ended silently after %d of %d bytes", x.token, got.Len(), len(want))
	case err == nil && x.framing == withTrailer && x.ending != closeEarly && res.Trailer.Get("Last-Token") != id:
		s.fail("response %d has the trailers %v", x.token, res.Trailer)
	}
	return err
}
