package load

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"
)

// IDHeader carries a value that differs for each request. The servers echo
// it, which shows that a response belongs to its request.
const IDHeader = "X-Request-Id"

// IDLength is the length of a request's ID.
const IDLength = 16

// ErrWrongID is the failure of a response that does not echo its request's ID.
var ErrWrongID = errors.New("response does not echo the request's " + IDHeader)

// RequireOK returns the failure of a response whose status is not 200.
func RequireOK(status int) error {
	if status != http.StatusOK {
		return fmt.Errorf("status %d, want 200", status)
	}
	return nil
}

// APIHeader returns the header of a typical call to a JSON API.
func APIHeader() http.Header {
	return http.Header{
		"Accept":        {"application/json"},
		"Authorization": {"Bearer " + hex.EncodeToString(Payload(48))},
		"User-Agent":    {"orders-service/2.14.1 (linux; amd64)"},
		"X-Tenant":      {"eu-west-retail"},
	}
}

// A Request describes the requests of a load.
type Request struct {
	Method string
	URLs   []string // used in turn
	Host   string   // replaces the URL's host in the request, if set
	Header http.Header
	Body   []byte
	File   string // is opened and sent as the body, if set

	UniquePath bool          // ends each URL with the request's ID
	SendID     bool          // sends the ID in IDHeader and requires it back
	Timeout    time.Duration // of each request's context; zero means none

	// Check requires status 200 and a body that is the payload's first
	// ReplySize bytes. Otherwise any complete response will do.
	Check     bool
	ReplySize int
	Copy      bool // consumes the body with io.Copy rather than Read
}

// AppendID appends the ID of request number seq. IDs look random, as real
// ones do, so that header compression gains nothing from them.
func AppendID(dst []byte, seq uint64) []byte {
	var id [IDLength / 2]byte
	binary.BigEndian.PutUint64(id[:], seq*0x9e3779b97f4a7c15) // odd, so no two collide
	return hex.AppendEncode(dst, id[:])
}

// URL returns the URL of request number seq, without its ID.
func (r *Request) URL(seq uint64) string { return r.URLs[seq%uint64(len(r.URLs))] }

// Call returns a Call that builds each request afresh and sends it with do.
func (r *Request) Call(do func(*http.Request) (*http.Response, error)) Call {
	c := &caller{Request: r, do: do, buffer: r.NewBuffer()}
	for name, values := range r.Header {
		c.fields = append(c.fields, field{name, values[:len(values):len(values)]})
	}
	return c.call
}

// NewBuffer returns a buffer to read responses through: io.Copy's size, or
// less for a body known to be small.
func (r *Request) NewBuffer() []byte {
	size := 32 << 10
	if r.Check {
		size = min(size, r.ReplySize+1024)
	}
	return make([]byte, size)
}

// A caller holds what one goroutine reuses between requests. Its own cost
// counts against every client alike and hides their differences, so it does
// no more than a program has to.
type caller struct {
	*Request
	do      func(*http.Request) (*http.Response, error)
	fields  []field // Header, quicker to range over
	scratch []byte
	buffer  []byte
	checker Checker
}

type field struct {
	name   string
	values []string
}

func (c *caller) call(seq uint64) (int, error) {
	ctx := context.Background()
	if c.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.Timeout)
		defer cancel()
	}
	req, id, err := c.build(ctx, seq)
	if err != nil {
		return 0, err
	}
	resp, err := c.do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if !c.Check {
		return resp.StatusCode, c.consume(io.Discard, resp.Body)
	}
	return resp.StatusCode, c.check(resp, id)
}

func (c *caller) build(ctx context.Context, seq uint64) (req *http.Request, id string, err error) {
	url := c.URL(seq)
	if c.UniquePath || c.SendID {
		c.scratch = AppendID(append(c.scratch[:0], url...), seq)
		unique := string(c.scratch)
		id = unique[len(url):]
		if c.UniquePath {
			url = unique
		}
	}
	var body io.Reader
	if len(c.Body) > 0 {
		body = bytes.NewReader(c.Body)
	}
	req, err = http.NewRequestWithContext(ctx, c.Method, url, body)
	if err != nil {
		return nil, "", err
	}
	if c.Host != "" {
		req.Host = c.Host
	}
	for _, f := range c.fields {
		req.Header[f.name] = f.values
	}
	if c.SendID {
		req.Header[IDHeader] = []string{id}
	}
	if c.File != "" {
		err = attachFile(req, c.File)
	}
	return req, id, err
}

func attachFile(req *http.Request, name string) error {
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	req.ContentLength = info.Size()
	req.Body, err = os.Open(name)
	return err
}

func (c *caller) check(resp *http.Response, id string) error {
	if err := RequireOK(resp.StatusCode); err != nil {
		return err
	}
	if c.SendID {
		if echo := resp.Header[IDHeader]; len(echo) != 1 || echo[0] != id {
			return ErrWrongID
		}
	}
	c.checker = Checker{}
	if err := c.consume(&c.checker, resp.Body); err != nil {
		return err
	}
	return c.checker.End(c.ReplySize)
}

func (c *caller) consume(w io.Writer, body io.Reader) error {
	if c.Copy {
		_, err := io.Copy(w, body)
		return err
	}
	return ReadInto(w, body, c.buffer)
}

// ReadInto writes all of body to w. Unlike io.CopyBuffer it always calls Read,
// as a decoder would, even if body has a WriteTo method.
func ReadInto(w io.Writer, body io.Reader, buffer []byte) error {
	for {
		n, err := body.Read(buffer)
		if _, err := w.Write(buffer[:n]); err != nil {
			return err
		}
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
