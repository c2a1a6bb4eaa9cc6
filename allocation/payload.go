package allocation

import (
	"bytes"
	"io"
	"reflect"
	"strings"
	"unsafe"
)

// A payload is a request body that is in memory. It is sent from the caller's
// own bytes, cannot block and needs no closing.
type payload struct {
	bytes  []byte    // only ever read
	reader io.Reader // which still has them
}

// take makes body the payload, and reports whether it is one of the kinds that
// http.NewRequest knows. It leaves body unread.
func (p *payload) take(body io.ReadCloser) bool {
	reader := unwrap(body)
	switch r := reader.(type) {
	case *bytes.Buffer:
		p.bytes = r.Bytes()
	case *bytes.Reader:
		clone := *r
		clone.WriteTo((*capture)(&p.bytes))
	case *strings.Reader:
		clone := *r
		clone.WriteTo((*capture)(&p.bytes))
	default:
		return false
	}
	p.reader = reader
	return true
}

// markRead empties the caller's reader, as sending it would have. Programs
// rely on that when they write their next request to the same buffer.
func (p *payload) markRead() {
	switch r := p.reader.(type) {
	case *bytes.Buffer:
		r.Next(len(p.bytes))
	case io.Seeker:
		r.Seek(0, io.SeekEnd)
	}
}

// capture keeps what an in-memory reader writes, which is all of it at once.
type capture []byte

func (c *capture) Write(p []byte) (int, error) {
	*c = p
	return len(p), nil
}

func (c *capture) WriteString(s string) (int, error) {
	return c.Write(unsafe.Slice(unsafe.StringData(s), len(s)))
}

// io.NopCloser has one type for readers with WriteTo and one for the rest.
var (
	nopCloser         = reflect.TypeOf(io.NopCloser(nil))
	nopCloserWriterTo = reflect.TypeOf(io.NopCloser(&bytes.Reader{}))
)

// unwrap returns the reader inside an io.NopCloser, or else body.
func unwrap(body io.ReadCloser) io.Reader {
	if t := reflect.TypeOf(body); t == nopCloserWriterTo || t == nopCloser {
		r, _ := reflect.TypeAssert[io.Reader](reflect.ValueOf(body).Field(0))
		return r
	}
	return body
}
