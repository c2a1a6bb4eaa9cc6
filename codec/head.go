package codec

// This file checks a response's head as HTTP/2 and HTTP/3 spell it.

import (
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"
)

// A Token is a decoded name or value, already in the form that http.Header wants.
type Token struct {
	Text    string
	size    int32 // on the wire, after Huffman decoding
	invalid bool
}

// A Line is a decoded field.
type Line struct{ Name, Value Token }

// Size returns what f counts towards a limit on a head or a table.
func (f *Line) Size() int { return int(f.Name.size) + int(f.Value.size) + fieldOverhead }

// NameToken checks a field's name.
func NameToken(s string) Token {
	t := Token{Text: s, size: int32(len(s))}
	if !strings.HasPrefix(s, ":") {
		t.invalid = !httpguts.ValidHeaderFieldName(s) || s != strings.ToLower(s)
		t.Text = textproto.CanonicalMIMEHeaderKey(s)
	}
	return t
}

// ValueToken checks a field's value.
func ValueToken(s string) Token {
	return Token{Text: textproto.TrimString(s), size: int32(len(s)), invalid: !ValidValue(s)}
}

// A Head is a decoded header block: a response's head, or its trailers.
type Head struct {
	Status      int // zero for trailers
	Header      http.Header
	TrailerKeys http.Header
	Length      int64
	Size        int
}

// connectionSpecific reports whether a canonical name is of a field that means
// nothing in HTTP/2 (RFC 9113, section 8.2.2), and would mislead a proxy.
func connectionSpecific(name string) bool {
	switch name {
	case "Connection", "Keep-Alive", "Proxy-Connection", "Transfer-Encoding", "Upgrade":
		return true
	}
	return false
}

// BuildHead checks a block's fields (RFC 9113, section 8.3.2).
func BuildHead(fields []Line) (h Head, err error) {
	if len(fields) > 0 && fields[0].Name.Text == ":status" {
		text := fields[0].Value.Text
		status, ok := ParseStatus(text)
		if !ok || status < 100 {
			return h, Malformed("bad :status " + Excerpt(text))
		}
		h.Status = status
		fields = fields[1:]
	}
	final := h.Status >= 200
	header := NewHeaderBuilder(len(fields))
	for i := range fields {
		f := &fields[i]
		switch {
		case f.Name.invalid || f.Name.Text[0] == ':':
			return h, Malformed("invalid or misplaced header name " + Excerpt(f.Name.Text))
		case f.Value.invalid:
			return h, Malformed("control character in the value of " + Excerpt(f.Name.Text))
		case !final || !connectionSpecific(f.Name.Text):
			header.Add(f.Name.Text, f.Value.Text)
		}
	}
	h.Header = header.Header
	if !final {
		return h, nil
	}
	// The frames say where the body ends and what the trailers are, so fields
	// that make no sense can only be dropped.
	h.Length, err = header.ContentLength()
	if err != nil {
		delete(h.Header, "Content-Length")
		h.Length = -1
	}
	h.TrailerKeys, _ = header.TakeTrailerKeys()
	return h, nil
}

var statusLines = sync.OnceValue(func() *[1000]string {
	var lines [1000]string
	for code := range lines {
		lines[code] = strconv.Itoa(code) + " " + http.StatusText(code)
	}
	return &lines
})

// CheckStatus is for a block that is not trailers.
func (h *Head) CheckStatus() error {
	switch h.Status {
	case 0:
		return Malformed("missing :status")
	case http.StatusSwitchingProtocols:
		return Malformed("status 101, which only HTTP/1 has")
	}
	return nil
}

// Fill copies h into resp.
func (h *Head) Fill(resp *http.Response) {
	resp.StatusCode = h.Status
	resp.Status = statusLines()[h.Status]
	resp.Header = h.Header
	resp.Trailer = h.TrailerKeys
	resp.ContentLength = h.Length
}
