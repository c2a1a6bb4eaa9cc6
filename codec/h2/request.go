package h2

import (
	"context"
	"errors"
	"math"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

const (
	// fieldOverhead is what HPACK adds to a field's size (RFC 7541, section 4.1).
	fieldOverhead = 32
	// maxPayload is the largest body that is queued with its head.
	maxPayload = 64 << 10
)

// A pair is a field to send. Its name is lowered when it is encoded.
type pair struct{ name, value string }

// listSize returns the size that SETTINGS_MAX_HEADER_LIST_SIZE limits.
func listSize(fields []pair) (size int) {
	for _, f := range fields {
		size += len(f.name) + len(f.value) + fieldOverhead
	}
	return size
}

func (p *peerSettings) takesHead(size int) bool {
	return p.headLimit == 0 || int64(size) <= p.headLimit
}

// A message is a copy of what Open sends: the head, and perhaps a small body.
type message struct {
	fields []pair
	size   int            // of the fields
	body   *buffer.Buffer // nil if there is none, or the caller uploads it
	whole  bool           // nothing follows it
}

var messages = sync.Pool{New: func() any { return new(message) }}

func newMessage(req *codec.Request) (*message, error) {
	m := messages.Get().(*message)
	fields, err := appendRequest(m.fields, req)
	if err != nil {
		return nil, err
	}
	*m = message{fields: fields, size: listSize(fields), whole: !req.HasBody}
	if n := len(req.Payload); 0 < n && n <= maxPayload && req.Trailers == "" {
		m.body = chunkOf(req.Payload)
		m.whole = true
	}
	return m, nil
}

func (m *message) payload() []byte {
	if m.body == nil {
		return nil
	}
	return m.body.B
}

func (m *message) dropBody() {
	m.body.Free()
	m.body = nil
	m.whole = false
}

func (m *message) free() {
	m.dropBody()
	clear(m.fields)
	m.fields = m.fields[:0]
	messages.Put(m)
}

// Open implements [codec.Conn].
func (c *Conn) Open(ctx context.Context, req *codec.Request) (codec.Stream, bool, error) {
	m, err := newMessage(req)
	if err != nil {
		return nil, false, codec.RequestError{Err: err}
	}
	// The hook runs before there is a stream, so that a panic in it leaks none.
	if req.Trace != nil && req.Trace.WroteHeaderField != nil {
		for _, f := range m.fields {
			req.Trace.WroteHeaderField(strings.ToLower(f.name), []string{f.value})
		}
	}
	s := newStream(c, req)

	c.mu.Lock()
	defer c.unlock()
	if err := c.admitLocked(ctx, m); err != nil {
		return nil, false, err
	}
	if c.silence(s.opened) >= longSilence {
		c.probeLocked()
	}
	c.active++
	c.held++
	c.mostHeld = max(c.mostHeld, c.held)
	// A body goes with its head only if its window can be set aside now.
	// Otherwise the response might end first, and nobody would wait for the rest.
	if m.body != nil && int64(len(m.payload())) > s.roomLocked() {
		m.dropBody()
	}
	s.spendLocked(len(m.payload()))
	s.outflow.message = m
	s.scheduleLocked()
	uploading := !m.whole
	if !uploading {
		c.writeIfQuickLocked(m.size + len(m.payload()))
	}
	return s, uploading, nil
}

// admitLocked lets a request in even after a write has failed: it stays
// unsent, and gets the reader's error, which may be a TLS alert that says why.
func (c *Conn) admitLocked(ctx context.Context, m *message) error {
	// If the owner is a moment behind, let it catch up, or it would send the retry back here.
	for c.active >= c.peer.streamLimit && c.reports.telling {
		if !c.awaitReportLocked(ctx) {
			return errStreamLimit
		}
	}
	switch {
	case c.goAway != nil:
		return c.goAway.refusal()
	case c.state == connClosed:
		return c.err
	case c.nextID > math.MaxInt32-2*maxStreams:
		c.drainLocked(codec.ByServer)
		return errNoStreamIDs
	case c.peer.streamLimit == 0:
		return codec.Refusal{Err: errStreamLimit.Err, Progress: codec.Refused}
	case c.active >= c.peer.streamLimit:
		return errStreamLimit
	case !c.peer.takesHead(m.size):
		return errHeadOverLimit
	}
	return nil
}

// appendRequest lists req's fields as RFC 9113, section 8.3.1, has them.
func appendRequest(fields []pair, req *codec.Request) ([]pair, error) {
	if req.Authority == "" {
		return nil, codec.ErrInvalidHost
	}
	fields = append(fields, pair{":authority", req.Authority}, pair{":method", req.Method})
	if req.Method != http.MethodConnect {
		path := req.Path
		if path[0] != '/' && path != "*" {
			// An opaque URL may spell out its origin.
			path = strings.TrimPrefix(path, req.Scheme+"://"+req.Authority)
			if !strings.HasPrefix(path, "/") {
				return nil, errors.New("http2: invalid request :path from URL.Opaque")
			}
		}
		if req.HasQuery {
			path += "?" + req.Query
		}
		fields = append(fields, pair{":path", path}, pair{":scheme", req.Scheme})
	}
	if req.Trailers != "" && req.HasBody {
		fields = append(fields, pair{"trailer", req.Trailers})
	}
	fields = appendFields(fields, req.Fields)
	if req.SendsLength() {
		fields = append(fields, pair{"content-length", strconv.FormatInt(req.Length, 10)})
	}
	if req.AcceptEncoding != "" {
		fields = append(fields, pair{"accept-encoding", req.AcceptEncoding})
	}
	if req.ProxyAuth != "" {
		fields = append(fields, pair{"proxy-authorization", req.ProxyAuth})
	}
	if agent := req.Agent("Go-http-client/2.0"); agent != "" {
		fields = append(fields, pair{"user-agent", agent})
	}
	return fields, nil
}

// appendFields leaves out what concerns only an HTTP/1 connection (section
// 8.2.2), and splits cookies so that each compresses alone (section 8.2.3).
func appendFields(fields []pair, from []codec.Field) []pair {
	for _, f := range from {
		name := f.Name
		switch {
		case codec.Is(name, "Connection"), codec.Is(name, "Proxy-Connection"), codec.Is(name, "Keep-Alive"), codec.Is(name, "Upgrade"):
		case codec.Is(name, "Te"):
			if httpguts.HeaderValuesContainsToken(f.Values, "trailers") {
				fields = append(fields, pair{"te", "trailers"})
			}
		case codec.Is(name, "Cookie"):
			for _, value := range f.Values {
				for crumb := range strings.SplitSeq(value, ";") {
					crumb = textproto.TrimString(crumb)
					if crumb != "" {
						fields = append(fields, pair{"cookie", crumb})
					}
				}
			}
		default:
			for _, value := range f.Values {
				fields = append(fields, pair{name, textproto.TrimString(value)})
			}
		}
	}
	return fields
}
