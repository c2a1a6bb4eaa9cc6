package h2

import (
	"context"
	"math"
	"strings"
	"sync"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// maxPayload is the largest body that is queued with its head.
const maxPayload = 64 << 10

func (p *peerSettings) takesHead(size int) bool {
	return p.headLimit == 0 || int64(size) <= p.headLimit
}

// A message is a copy of what Open sends: the head, and perhaps a small body.
type message struct {
	fields []codec.Pair
	size   int            // of the fields
	body   *buffer.Buffer // nil if there is none, or the caller uploads it
	whole  bool           // nothing follows it
}

var messages = sync.Pool{New: func() any { return new(message) }}

func newMessage(req *codec.Request) (*message, error) {
	m := messages.Get().(*message)
	fields, err := codec.AppendRequest(m.fields, req, "Go-http-client/2.0")
	if err != nil {
		return nil, err
	}
	*m = message{fields: fields, size: codec.ListSize(fields), whole: !req.HasBody}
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
			req.Trace.WroteHeaderField(strings.ToLower(f.Name), []string{f.Value})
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
