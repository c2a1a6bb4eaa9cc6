package codec

// This file spells a request's head as HTTP/2 and HTTP/3 do.

import (
	"errors"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// fieldOverhead is what HPACK and QPACK add to a field's size (RFC 7541, section 4.1).
const fieldOverhead = 32

// A Pair is a field to send. Its name is lowered when it is encoded.
type Pair struct{ Name, Value string }

// ListSize returns the size that a server's settings limit.
func ListSize(fields []Pair) (size int) {
	for _, f := range fields {
		size += len(f.Name) + len(f.Value) + fieldOverhead
	}
	return size
}

// AppendRequest lists req's fields as RFC 9113, section 8.3.1, has them.
func AppendRequest(fields []Pair, req *Request, defaultAgent string) ([]Pair, error) {
	if req.Authority == "" {
		return nil, ErrInvalidHost
	}
	fields = append(fields, Pair{":authority", req.Authority}, Pair{":method", req.Method})
	if req.Method != http.MethodConnect {
		path := req.Path
		if path[0] != '/' && path != "*" {
			// An opaque URL may spell out its origin.
			path = strings.TrimPrefix(path, req.Scheme+"://"+req.Authority)
			if !strings.HasPrefix(path, "/") {
				return nil, errors.New("sluice: invalid request :path from URL.Opaque")
			}
		}
		if req.HasQuery {
			path += "?" + req.Query
		}
		fields = append(fields, Pair{":path", path}, Pair{":scheme", req.Scheme})
	}
	if req.Trailers != "" && req.HasBody {
		fields = append(fields, Pair{"trailer", req.Trailers})
	}
	fields = AppendFields(fields, req.Fields)
	if req.SendsLength() {
		fields = append(fields, Pair{"content-length", strconv.FormatInt(req.Length, 10)})
	}
	if req.AcceptEncoding != "" {
		fields = append(fields, Pair{"accept-encoding", req.AcceptEncoding})
	}
	if req.ProxyAuth != "" {
		fields = append(fields, Pair{"proxy-authorization", req.ProxyAuth})
	}
	if agent := req.Agent(defaultAgent); agent != "" {
		fields = append(fields, Pair{"user-agent", agent})
	}
	return fields, nil
}

// AppendFields leaves out what concerns only an HTTP/1 connection (section
// 8.2.2), and splits cookies so that each compresses alone (section 8.2.3).
func AppendFields(fields []Pair, from []Field) []Pair {
	for _, f := range from {
		name := f.Name
		switch {
		case Is(name, "Connection"), Is(name, "Proxy-Connection"), Is(name, "Keep-Alive"), Is(name, "Upgrade"):
		case Is(name, "Te"):
			if httpguts.HeaderValuesContainsToken(f.Values, "trailers") {
				fields = append(fields, Pair{"te", "trailers"})
			}
		case Is(name, "Cookie"):
			for _, value := range f.Values {
				for crumb := range strings.SplitSeq(value, ";") {
					crumb = textproto.TrimString(crumb)
					if crumb != "" {
						fields = append(fields, Pair{"cookie", crumb})
					}
				}
			}
		default:
			for _, value := range f.Values {
				fields = append(fields, Pair{name, textproto.TrimString(value)})
			}
		}
	}
	return fields
}
