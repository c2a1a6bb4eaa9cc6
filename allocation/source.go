package allocation

import (
	"bytes"
	"io"
	"net/http"
	"reflect"
	"strings"
	"time"
	"unsafe"

	"github.com/sluice/sluice/codec"
)

// A source is a request body that has to be read. It is closed exactly once,
// by whoever claims that. The call's lock guards its flags.
type source struct {
	body    io.ReadCloser
	touched bool // bytes may have been taken from it
	reading bool // a Read is in progress, and may never return
	inUse   bool // an upload is running
	peeked  bool

	claimed bool
	// For a Close in the background:
	readReturned chan struct{}
	closing      chan struct{} // closed once that Close has returned
}

// claimLocked reports whether the caller must close the body.
func (s *source) claimLocked() bool {
	claimed := s.claimed
	s.claimed = true
	return !claimed
}

// interruptLocked closes a body that is being read, which is the only way to
// unblock it, unless the Read returns within patience. Close may itself wait
// for the Read, so it gets a goroutine.
func (s *source) interruptLocked(patience time.Duration) {
	if !s.claimLocked() {
		return
	}
	if _, isPipe := s.body.(*io.PipeReader); isPipe {
		patience = 0
	}
	returned := make(chan struct{})
	s.readReturned, s.closing = returned, make(chan struct{})
	go func() {
		defer close(s.closing)
		if patience > 0 {
			closedWithin(returned, patience)
		}
		s.body.Close()
	}()
}

func (s *source) endReadLocked() {
	if s.reading = false; s.readReturned != nil {
		close(s.readReturned)
		s.readReturned = nil
	}
}

// abandonLocked reports whether the caller must close a body that is no longer
// needed. A running upload closes it on its way out.
func (s *source) abandonLocked() bool {
	if s.peeked && !s.inUse {
		s.interruptLocked(0)
	}
	return !s.inUse && s.claimLocked()
}

// takeBody makes body the call's payload or source.
func (c *Call) takeBody(body io.ReadCloser, head *codec.Request) error {
	if body == nil || body == http.NoBody && !head.HasBody {
		return nil
	}
	memory, size := inMemory(body)
	if memory == nil || head.Length <= 0 {
		c.source = &source{body: body}
		return nil
	}
	if size == 0 && c.req.GetBody != nil {
		// The request is being sent a second time, which net/http allows.
		again, err := c.req.GetBody()
		if err != nil {
			return err
		}
		if memory, size = inMemory(again); memory == nil {
			c.source = &source{body: again}
			return nil
		}
	}
	if head.Length != int64(size) {
		return codec.BodyLengthError(head.Length, int64(size))
	}
	_, err := memory.WriteTo((*capture)(&c.payload))
	return err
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

// inMemory recognises the bodies that http.NewRequest does. They cannot block
// and need no closing.
func inMemory(body io.ReadCloser) (r io.WriterTo, size int) {
	switch r := unwrap(body).(type) {
	case *bytes.Reader:
		return r, r.Len()
	case *bytes.Buffer:
		return r, r.Len()
	case *strings.Reader:
		return r, r.Len()
	}
	return nil, 0
}

// capture keeps what an in-memory reader writes, which is all of it at once.
// The bytes are only ever read.
type capture []byte

func (c *capture) Write(p []byte) (int, error) {
	*c = p
	return len(p), nil
}

func (c *capture) WriteString(s string) (int, error) {
	return c.Write(unsafe.Slice(unsafe.StringData(s), len(s)))
}

// CanResend reports whether the request's body, if any, can be had again.
func (c *Call) CanResend() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.source
	return s == nil || c.req.GetBody != nil || !s.touched && !s.claimed && (!s.inUse || c.current.released)
}

// Rewind readies the body for another attempt. GetBody may return the same
// object, so it first waits until the last upload has let go.
func (c *Call) Rewind() error {
	if c.current != nil && c.current.upload != nil {
		select {
		case <-c.current.upload.done:
		case <-c.whenAborted():
			return c.abortCause()
		}
	}
	c.mu.Lock()
	spent := c.source != nil && c.source.claimed
	c.mu.Unlock()
	if !spent {
		return nil
	}
	body, err := c.req.GetBody()
	if err == nil {
		c.mu.Lock()
		c.source = &source{body: body}
		c.mu.Unlock()
	}
	return err
}

// peekTimeout is how long a body of unknown length has to show that it is empty.
const peekTimeout = 200 * time.Millisecond

// dropEmptyBody is for HTTP/1 methods that usually have no body: servers
// reject a chunked one, even if it is empty.
func (c *Call) dropEmptyBody(head *codec.Request) {
	switch head.Method {
	case http.MethodGet, http.MethodHead, http.MethodDelete, http.MethodOptions, "PROPFIND", "SEARCH":
	default:
		return
	}
	src := c.source
	if src == nil || src.peeked {
		return
	}
	p := &peeker{ReadCloser: src.body, done: make(chan struct{})}
	c.mu.Lock()
	src.body, src.peeked = p, true
	c.mu.Unlock()
	go p.peek()
	timer := time.NewTimer(peekTimeout)
	defer timer.Stop()
	select {
	case <-p.done:
		if len(p.first) == 0 && p.err == io.EOF {
			head.HasBody, head.Length = false, 0
			c.mu.Lock()
			c.source = nil
			c.mu.Unlock()
			p.Close()
		}
	case <-timer.C:
	case <-c.whenAborted():
	}
}

// A peeker reads the first byte of a body ahead of its upload.
type peeker struct {
	io.ReadCloser
	done  chan struct{}
	first []byte
	err   error
}

func (p *peeker) peek() {
	defer close(p.done)
	var b [1]byte
	n, err := p.ReadCloser.Read(b[:])
	p.first, p.err = b[:n], err
}

func (p *peeker) Read(b []byte) (int, error) {
	<-p.done
	if len(p.first) == 0 && p.err == nil {
		return p.ReadCloser.Read(b)
	}
	n := copy(b, p.first)
	p.first = p.first[n:]
	return n, p.err
}
