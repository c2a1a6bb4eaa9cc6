package h1

import (
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strconv"
	"strings"

	"github.com/sluice/sluice/codec"
)

// A requestFraming is how a request tells the server where its body ends.
type requestFraming uint8

const (
	sendSized    requestFraming = iota // by its length, which may be zero
	sendChunked                        // by a last chunk
	sendUnframed                       // only by the end of the connection
)

func framingOf(req *codec.Request) requestFraming {
	switch {
	case req.Chunked:
		return sendChunked
	case req.Length >= 0:
		return sendSized
	case req.Identity || req.Method == http.MethodConnect:
		return sendUnframed
	}
	return sendChunked
}

// A headWriter appends header lines and reports them to a trace.
type headWriter struct {
	b     []byte
	trace *httptrace.ClientTrace // nil unless it has WroteHeaderField
}

func (w *headWriter) line(name, value string) {
	b := append(w.b, name...)
	b = append(b, ": "...)
	b = append(b, value...)
	w.b = append(b, "\r\n"...)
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
func appendHead(b []byte, req *codec.Request, framing requestFraming) []byte {
	w := headWriter{b: appendRequestLine(b, req)}
	if req.Trace != nil && req.Trace.WroteHeaderField != nil {
		w.trace = req.Trace
	}
	w.add("Host", req.Authority)
	w.addIfSet("User-Agent", req.Agent("Go-http-client/1.1"))
	// The server must not read a body with no framing as another request.
	unframed := framing == sendUnframed && req.Method != http.MethodConnect
	if (req.Close || unframed) && !req.SaysClose {
		w.add("Connection", "close")
	}
	switch {
	case framing == sendChunked:
		w.add("Transfer-Encoding", "chunked")
		if req.Trailers != "" {
			w.line("Trailer", req.Trailers)
			if w.trace != nil {
				w.trace.WroteHeaderField("Trailer", strings.Split(req.Trailers, ","))
			}
		}
	case req.SendsLength():
		w.b = append(w.b, "Content-Length: "...)
		w.b = strconv.AppendInt(w.b, req.Length, 10)
		w.b = append(w.b, "\r\n"...)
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

func appendRequestLine(b []byte, req *codec.Request) []byte {
	b = append(b, req.Method...)
	b = append(b, ' ')
	if req.ViaProxy && strings.HasPrefix(req.Path, "/") {
		b = append(b, req.Scheme...)
		b = append(b, "://"...)
		b = append(b, req.Authority...)
	}
	b = append(b, req.Path...)
	if req.HasQuery {
		b = append(b, '?')
		b = append(b, req.Query...)
	}
	return append(b, " HTTP/1.1\r\n"...)
}

// appendChunk appends nothing for empty data, since an empty chunk ends the body.
func appendChunk(b, data []byte) []byte {
	if len(data) == 0 {
		return b
	}
	b = strconv.AppendInt(b, int64(len(data)), 16)
	b = append(b, "\r\n"...)
	b = append(b, data...)
	return append(b, "\r\n"...)
}

func appendLastChunk(b []byte, trailer []codec.Field) []byte {
	w := headWriter{b: append(b, "0\r\n"...)}
	for _, f := range trailer {
		w.addField(f)
	}
	return append(w.b, "\r\n"...)
}
