package h1

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"strconv"
	"strings"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/buffer"
)

// A small request is written by the goroutine that reads the response, so the
// write must not block. Any peer reads alwaysInline bytes at once; more has to
// fit in the socket's send buffer.
const (
	alwaysInline = 4 << 10
	maxInline    = 64 << 10
)

// newStream encodes req's head, and its payload if the two can go together.
func newStream(c *Conn, req *codec.Request) (s *stream, uploading bool) {
	s = streams.Get().(*stream)
	s.conn, s.isHead, s.isConnect = c, req.Method == http.MethodHead, req.Method == http.MethodConnect
	s.chunkedOut = req.Chunked || req.Length < 0 && !s.isConnect && !req.Identity
	s.watcher = req.Watcher
	s.tunnels = s.isConnect && req.HasBody
	// Without a length or chunks, only closing can end the body.
	s.outcome.Closing = req.Close || req.Length < 0 && !s.chunkedOut
	if req.Trace != nil {
		s.firstByte = req.Trace.GotFirstResponseByte
	}
	room := 2 << 10
	if 0 < req.Length && req.Length <= maxInline { // a longer body never shares the head's write
		room += int(req.Length)
	}
	s.out = buffer.Get(room)
	s.out.B = appendHead(s.out.B, req, s.chunkedOut)

	whole := !req.HasBody || req.Payload != nil && !s.chunkedOut
	size := len(s.out.B) + len(req.Payload)
	if s.inline = whole && (size <= alwaysInline || size <= maxInline && size <= c.wire.Socket.SendCapacity()); s.inline {
		s.out.B = append(s.out.B, req.Payload...)
	}
	return s, !s.inline
}

// A headWriter appends header lines and reports them to a trace.
type headWriter struct {
	b     []byte
	trace *httptrace.ClientTrace // nil unless it has WroteHeaderField
}

func (w *headWriter) line(name, value string) {
	w.b = append(append(append(append(w.b, name...), ": "...), value...), "\r\n"...)
}

func (w *headWriter) add(name, value string) {
	w.line(name, value)
	if w.trace != nil {
		w.trace.WroteHeaderField(name, []string{value})
	}
}

func (w *headWriter) addIfSet(name, value string) {
	if value != "" {
		w.add(name, value)
	}
}

func (w *headWriter) addField(f codec.Field) {
	for _, v := range f.Values {
		w.line(f.Name, textproto.TrimString(v))
	}
	if w.trace != nil {
		w.trace.WroteHeaderField(f.Name, append([]string(nil), f.Values...))
	}
}

// appendHead keeps net/http's order of fields, which signatures and recorded
// fixtures can depend on.
func appendHead(b []byte, req *codec.Request, chunked bool) []byte {
	b = append(append(b, req.Method...), ' ')
	if req.ViaProxy && strings.HasPrefix(req.Path, "/") {
		b = append(append(append(b, req.Scheme...), "://"...), req.Authority...)
	}
	b = append(b, req.Path...)
	if req.HasQuery {
		b = append(append(b, '?'), req.Query...)
	}
	w := headWriter{b: append(b, " HTTP/1.1\r\n"...)}
	if req.Trace != nil && req.Trace.WroteHeaderField != nil {
		w.trace = req.Trace
	}
	w.add("Host", req.Authority)
	w.addIfSet("User-Agent", req.Agent("Go-http-client/1.1"))
	// The server must not read a body with no framing as another request.
	unframed := req.Length < 0 && !chunked && req.Method != http.MethodConnect
	if (req.Close || unframed) && !req.SaysClose {
		w.add("Connection", "close")
	}
	switch {
	case chunked:
		w.add("Transfer-Encoding", "chunked")
		if req.Trailers != "" {
			w.line("Trailer", req.Trailers)
			if w.trace != nil {
				w.trace.WroteHeaderField("Trailer", strings.Split(req.Trailers, ","))
			}
		}
	case req.SendsLength():
		w.b = append(strconv.AppendInt(append(w.b, "Content-Length: "...), req.Length, 10), "\r\n"...)
		if w.trace != nil {
			w.trace.WroteHeaderField("Content-Length", []string{strconv.FormatInt(req.Length, 10)})
		}
	}
	for _, f := range req.Fields {
		w.addField(f)
	}
	w.addIfSet("Accept-Encoding", req.AcceptEncoding)
	w.addIfSet("Proxy-Authorization", req.ProxyAuth)
	return append(w.b, "\r\n"...)
}

// writeHead sends the head and, in the same write, the start of the body.
func (s *stream) writeHead(start []byte) error {
	s.out.B = append(s.out.B, start...)
	s.wrote.Store(true) // before the write, so that Progress errs on the safe side
	n, err := s.conn.wire.Write(s.out.B)
	s.out.Free()
	s.out = nil
	if err != nil {
		s.wrote.Store(n > 0)
		s.failWrite(err)
	}
	return err
}

func (s *stream) write(p []byte) error {
	s.writing.Store(true)
	defer s.writing.Store(false)
	if s.out != nil {
		return s.writeHead(p)
	} else if len(p) == 0 {
		return nil
	}
	_, err := s.conn.wire.Write(p)
	if err != nil {
		s.failWrite(err)
	}
	return err
}

// WriteBody implements [codec.Stream].
func (s *stream) WriteBody(p []byte) error { return s.writePiece(p, false, nil) }

// WriteLast implements [codec.Stream]. Only a chunked body can have trailers.
func (s *stream) WriteLast(p []byte, trailer []codec.Field) error {
	defer s.requestSent()
	return s.writePiece(p, true, trailer)
}

func (s *stream) requestSent() {
	if s.watcher != nil {
		s.watcher.RequestSent()
	}
}

func (s *stream) writePiece(p []byte, last bool, trailer []codec.Field) error {
	if !s.chunkedOut {
		return s.write(p)
	}
	buf := buffer.Get(len(p) + 32)
	defer buf.Free()
	w := headWriter{b: buf.B}
	if len(p) > 0 {
		w.b = append(strconv.AppendInt(w.b, int64(len(p)), 16), "\r\n"...)
		w.b = append(append(w.b, p...), "\r\n"...)
	}
	if last {
		w.b = append(w.b, "0\r\n"...)
		for _, f := range trailer {
			w.addField(f)
		}
		w.b = append(w.b, "\r\n"...)
	}
	return s.write(w.b)
}

// SendFile implements [codec.Stream].
func (s *stream) SendFile(f *os.File, n int64) (sent int64, err error) {
	direct, ok := s.conn.wire.Public().(io.ReaderFrom)
	if !ok || s.chunkedOut {
		return 0, errors.ErrUnsupported
	}
	s.writing.Store(true)
	defer s.writing.Store(false)
	if sent, err = direct.ReadFrom(io.LimitReader(f, n)); err != nil {
		s.failWrite(err)
	}
	return sent, err
}
