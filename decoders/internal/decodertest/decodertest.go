// Package decodertest checks what every content decoder must do, through a
// real transport and over both protocols.
package decodertest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/testkit"
)

// A Coding is a decoder and the means to feed it.
type Coding struct {
	Decoder   sluice.Decoder
	NewWriter func(io.Writer) Writer
	// Refused holds streams that must fail before yielding a byte.
	Refused map[string]Refusal
}

// A Writer compresses. Flush makes all that was written decodable.
type Writer interface {
	io.WriteCloser
	Flush() error
}

// A Refusal is a stream and a part of the error that it must cause.
type Refusal struct {
	Stream []byte
	Error  string
}

// Run runs every check on c.
func Run(t *testing.T, c Coding) {
	checks := []struct {
		name string
		run  func(fixture)
	}{
		{"Good", fixture.good},
		{"LargerThanWindow", fixture.largerThanWindow},
		{"Empty", fixture.empty},
		{"Streamed", fixture.streamed},
		{"TruncatedStream", fixture.truncatedStream},
		{"TruncatedResponse", fixture.truncatedResponse},
		{"Corrupt", fixture.corrupt},
		{"Refused", fixture.refused},
		{"CloseDuringRead", fixture.closeDuringRead},
		{"ConcurrentBodies", fixture.concurrentBodies},
		{"AcrossBubbles", fixture.acrossBubbles},
	}
	for _, check := range checks {
		for _, major := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s/h%d", check.name, major), func(t *testing.T) {
				check.run(fixture{T: t, Coding: c, major: major})
			})
		}
	}
}

// sample returns n compressible bytes that depend on seed.
func sample(seed uint64, n int) []byte {
	random := rand.New(rand.NewPCG(seed, 0))
	text := make([]byte, 0, n+8)
	for len(text) < n {
		text = append(strconv.AppendInt(text, random.Int64N(5000), 10), ' ')
	}
	return text[:n]
}

// A fixture is one check of one coding over one major version of HTTP.
type fixture struct {
	*testing.T
	Coding
	major int
}

func (f fixture) good() {
	want := sample(1, 300<<10)
	s := f.serve(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Asked-For", r.Header.Get("Accept-Encoding"))
		w.Write(f.encode(want))
	})
	for range 2 {
		res := s.get("/")
		f.wantBody(res, want)
		asked := strings.Split(strings.ReplaceAll(res.Header.Get("Asked-For"), " ", ""), ",")
		if !slices.Contains(asked, "gzip") || !slices.Contains(asked, f.Decoder.Encoding) {
			f.Errorf("Accept-Encoding = %q, want gzip and %s", asked, f.Decoder.Encoding)
		}
		type head struct {
			Major            int
			Uncompressed     bool
			ContentLength    int64
			Encoding, Length string
		}
		got := head{res.ProtoMajor, res.Uncompressed, res.ContentLength, res.Header.Get("Content-Encoding"), res.Header.Get("Content-Length")}
		if diff := cmp.Diff(head{Major: f.major, Uncompressed: true, ContentLength: -1}, got); diff != "" {
			f.Errorf("response head (-want +got):\n%s", diff)
		}
	}
	if dials := s.transport.Stats().Total.Dials; dials != 1 {
		f.Errorf("%d dials, want the connection reused after a decoded body", dials)
	}
}

func (f fixture) largerThanWindow() {
	want := bytes.Repeat(sample(2, 1<<10), 17<<10)
	f.wantBody(f.serveStreams(f.encode(want)).get("/0"), want)
}

func (f fixture) empty() {
	s := f.serveStreams(nil, f.encode(nil))
	f.wantBody(s.get("/0"), nil)
	f.wantBody(s.get("/1"), nil)
}

func (f fixture) streamed() {
	f.readFirstPart(f.serve(f.stallAfterFirstPart).get("/"))
}

// truncatedStream sends complete responses that hold only a part of a stream.
func (f fixture) truncatedStream() {
	whole := f.encode(sample(3, 100))
	var prefixes [][]byte
	for n := 1; n < len(whole); n++ {
		prefixes = append(prefixes, whole[:n])
	}
	s := f.serveStreams(prefixes...)
	for i, prefix := range prefixes {
		if _, err := readAll(s.get(fmt.Sprint("/", i))); !errors.Is(err, io.ErrUnexpectedEOF) {
			f.Errorf("%d of %d bytes: error = %v, want io.ErrUnexpectedEOF", len(prefix), len(whole), err)
		}
	}
}

// truncatedResponse cuts a response just where its stream could have ended.
func (f fixture) truncatedResponse() {
	whole := f.encode(sample(4, 100))
	s := f.serve(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(2*len(whole)))
		w.Write(whole)
	})
	if _, err := readAll(s.get("/")); !errors.Is(err, io.ErrUnexpectedEOF) {
		f.Errorf("error = %v, want io.ErrUnexpectedEOF", err)
	}
}

func (f fixture) corrupt() {
	want := sample(5, 50<<10)
	good := f.encode(want)
	damaged := bytes.Clone(good)
	copy(damaged[8:], bytes.Repeat([]byte{0xff}, 64))
	s := f.serveStreams(good, damaged, append(bytes.Clone(good), "trailing bytes"...), []byte("<html>not compressed</html>"))
	for _, path := range []string{"/1", "/2", "/3"} {
		if _, err := readAll(s.get(path)); err == nil {
			f.Errorf("%s: a corrupt stream ended without an error", path)
		}
		f.wantBody(s.get("/0"), want) // a decoder that failed may be used again
	}
}

func (f fixture) refused() {
	for name, refusal := range f.Refused {
		got, err := readAll(f.serveStreams(refusal.Stream).get("/0"))
		if len(got) > 0 || err == nil || !strings.Contains(err.Error(), refusal.Error) {
			f.Errorf("%s: read %d bytes and %v, want none and an error with %q", name, len(got), err, refusal.Error)
		}
	}
}

func (f fixture) closeDuringRead() {
	s := f.serve(f.stallAfterFirstPart)
	for range 20 {
		res := s.get("/")
		f.readFirstPart(res)
		var all sync.WaitGroup
		reading := make(chan struct{})
		all.Go(func() {
			close(reading)
			if _, err := io.Copy(io.Discard, res.Body); err == nil || errors.Is(err, context.DeadlineExceeded) {
				f.Errorf("error = %v, want Close to fail the Read", err)
			}
		})
		<-reading
		all.Go(func() { res.Body.Close() })
		all.Go(func() { res.Body.Close() })
		all.Wait()
	}
}

// concurrentBodies finishes some bodies and abandons others, which would mix
// their contents if a decoder were shared or kept any state.
func (f fixture) concurrentBodies() {
	var texts, streams [][]byte
	for seed := range uint64(8) {
		text := sample(seed, 40<<10)
		texts, streams = append(texts, text), append(streams, f.encode(text))
	}
	s := f.serveStreams(streams...)
	var callers sync.WaitGroup
	for i, text := range texts {
		callers.Go(func() {
			for round := range 10 {
				res, err := s.client.Get(fmt.Sprint(s.url, "/", i))
				if err != nil {
					f.Error(err)
					return
				}
				if round%2 == 0 {
					res.Body.Read(make([]byte, 100))
					res.Body.Close()
					res.Body.Close()
				} else {
					f.wantBody(res, text)
				}
			}
		})
	}
	callers.Wait()
}

// acrossBubbles decodes this coding and gzip in two synctest bubbles and then
// outside one. A channel that a recycled decoder took out of its bubble would
// crash the process.
func (f fixture) acrossBubbles() {
	want := string(sample(6, 1000))
	streams := map[string]string{f.Decoder.Encoding: string(f.encode([]byte(want))), "gzip": testkit.GzipOf(want)}
	mode := testkit.H1
	if f.major == 2 {
		mode = testkit.H2C
	}
	decodeBoth := func(t *testing.T) {
		site := testkit.NewMemFixture(t, mode, func(w http.ResponseWriter, r *http.Request) {
			coding := r.URL.Path[1:]
			w.Header().Set("Content-Encoding", coding)
			io.WriteString(w, streams[coding])
		})
		site.Transport.Decoders = []sluice.Decoder{f.Decoder}
		for coding := range streams {
			testkit.AssertEqual(t, coding, testkit.Get(t, site.Client, site.URL+"/"+coding), want)
		}
	}
	// Two collections empty every sync.Pool, so that the first bubble makes its own decoders.
	runtime.GC()
	runtime.GC()
	synctest.Test(f.T, decodeBoth)
	synctest.Test(f.T, decodeBoth)
	decodeBoth(f.T)
}

const firstPart = "the first part of an endless response"

func (f fixture) stallAfterFirstPart(w http.ResponseWriter, r *http.Request) {
	compressor := f.NewWriter(w)
	defer compressor.Close()
	io.WriteString(compressor, firstPart)
	compressor.Flush()
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func (f fixture) readFirstPart(res *http.Response) {
	f.Helper()
	got := make([]byte, 4096)
	n, err := io.ReadAtLeast(res.Body, got, len(firstPart))
	if err != nil || string(got[:n]) != firstPart {
		f.Fatalf("read %q and %v, want %q", got[:n], err, firstPart)
	}
}

func (f fixture) encode(text []byte) []byte {
	var stream bytes.Buffer
	compressor := f.NewWriter(&stream)
	_, err := compressor.Write(text)
	if err := errors.Join(err, compressor.Close()); err != nil {
		f.Error(err)
	}
	return stream.Bytes()
}

func (f fixture) wantBody(res *http.Response, want []byte) {
	f.Helper()
	if got, err := readAll(res); err != nil || !bytes.Equal(got, want) {
		f.Errorf("read %d bytes and %v, want the %d that were encoded", len(got), err, len(want))
	}
}

func readAll(res *http.Response) ([]byte, error) {
	defer res.Body.Close()
	return io.ReadAll(res.Body)
}

// A site is a server that labels every response with the coding, and its client.
type site struct {
	t         *testing.T
	url       string
	transport *sluice.Transport
	client    *http.Client
}

func (f fixture) serve(handler http.HandlerFunc) site {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Encoding", f.Decoder.Encoding)
		handler(w, r)
	}))
	protocols := new(http.Protocols)
	protocols.SetHTTP1(f.major == 1)
	protocols.SetUnencryptedHTTP2(f.major == 2)
	server.Config.Protocols = protocols
	server.Start()
	transport := &sluice.Transport{Protocols: protocols, Decoders: []sluice.Decoder{f.Decoder}}
	f.Cleanup(func() {
		transport.Close()
		server.Close()
	})
	return site{f.T, server.URL, transport, &http.Client{Transport: transport, Timeout: time.Minute}}
}

// serveStreams serves streams[i] at the path "/i".
func (f fixture) serveStreams(streams ...[]byte) site {
	return f.serve(func(w http.ResponseWriter, r *http.Request) {
		i, _ := strconv.Atoi(r.URL.Path[1:])
		w.Write(streams[i])
	})
}

func (s site) get(path string) *http.Response {
	s.t.Helper()
	res, err := s.client.Get(s.url + path)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { res.Body.Close() })
	return res
}
