package codec

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"
)

// A Request is the head of an http.Request, checked and ready to encode.
type Request struct {
	Method, Scheme string
	Authority      string // empty if the host cannot be put in a header
	Path, Query    string // Query is without its "?"
	HasQuery       bool
	Fields         []Field // sorted, and without those that the codec writes itself
	UserAgent      string
	HasUserAgent   bool   // UserAgent replaces the default, even if empty
	Trailers       string // the announced trailer keys, joined by commas

	HasBody  bool
	Length   int64 // of the body; -1 if unknown
	Chunked  bool  // the caller asks for chunking
	Identity bool  // the caller forbids it

	wantsZeroLength bool

	Close          bool // the connection must close after this request
	SaysClose      bool // and Fields has a Connection header that says so
	Upgrade        bool // it asks to switch protocols, which takes HTTP/1
	ExpectContinue bool
	Idempotent     bool // by its method or an idempotency key
	Replayable     bool // it is idempotent, and its body, if any, can be had again
	Decodable      bool // nothing in it rules out asking for compression

	// The transport sets these.
	AcceptEncoding string // to add, if not empty
	ViaProxy       bool   // the next hop is a proxy that wants the whole URL
	ProxyAuth      string // to add, if not empty
	Payload        []byte // the whole body, if it is small and need not wait
	Pooled         bool   // the connection has been used or idle, so it may be stale
	Crowded        bool   // many other requests are being sent
	Trace          *httptrace.ClientTrace
	Watcher        SendWatcher // nil unless somebody needs to know

	// names are the header's, checked and sorted. They outlive Free, since
	// the next request usually has the same ones.
	names []string
}

// A SendWatcher is told when the last byte of a request has been written to the
// network, as opposed to queued. Its method is quick, and any goroutine may call it.
type SendWatcher interface{ RequestSent() }

var requests = sync.Pool{New: func() any { return new(Request) }}

// NewRequest checks req, whose URL and Header must not be nil.
func NewRequest(req *http.Request) (*Request, error) {
	r := requests.Get().(*Request)
	err := r.setFields(req.Header)
	r.Close = req.Close || r.SaysClose
	if err == nil {
		err = r.setMethod(req.Method)
	}
	if err == nil {
		err = r.setTarget(req)
	}
	if err == nil {
		err = r.setBody(req)
	}
	if err != nil {
		r.Free()
		return nil, err
	}
	r.Replayable = r.Idempotent && (!r.HasBody || req.GetBody != nil)
	return r, nil
}

// Free recycles r.
func (r *Request) Free() {
	clear(r.Fields)
	*r = Request{Fields: r.Fields[:0], names: r.names}
	requests.Put(r)
}

func (r *Request) setMethod(method string) error {
	r.Method = cmp.Or(method, http.MethodGet)
	switch r.Method {
	case http.MethodGet, http.MethodOptions, http.MethodTrace:
		r.Idempotent = true
	case http.MethodHead:
		r.Idempotent = true
		r.Decodable = false
	default:
		if !httpguts.ValidHeaderFieldName(method) {
			return fmt.Errorf("net/http: invalid method %q", method)
		}
	}
	return nil
}

func (r *Request) setTarget(req *http.Request) (err error) {
	u := req.URL
	r.Scheme = u.Scheme
	r.Authority, err = authority(cmp.Or(req.Host, u.Host))
	if err != nil {
		return err
	}
	switch {
	case r.Method == http.MethodConnect && u.Path == "":
		r.Path = cmp.Or(u.Opaque, r.Authority)
	case u.Opaque != "":
		r.Path = u.RequestURI()
	default:
		r.Query = u.RawQuery
		r.HasQuery = u.ForceQuery || u.RawQuery != ""
		r.Path = u.EscapedPath()
		asterisk := r.Path == "*" && !r.HasQuery
		if !asterisk && !strings.HasPrefix(r.Path, "/") {
			r.Path = "/" + r.Path
		}
	}
	if r.Path == "" {
		return ErrInvalidHost
	}
	r.Path, err = cleanTarget(r.Path)
	if err != nil {
		return err
	}
	r.Query, err = cleanTarget(r.Query)
	return err
}

// ErrInvalidHost is for a host that cannot be sent where one is required.
var ErrInvalidHost = fmt.Errorf("%w field value for \"Host\"", ErrInvalidHeader)

// authority returns host as a header may have it. As in net/http, that is
// empty for what is no host at all, such as the path of a Unix socket.
func authority(host string) (string, error) {
	if !httpguts.ValidHostHeader(host) {
		ascii, err := httpguts.PunycodeHostPort(host)
		if err != nil || !ValidValue(host) {
			return "", ErrInvalidHost
		}
		if !httpguts.ValidHostHeader(ascii) {
			return "", nil
		}
		host = ascii
	}
	// An IPv6 zone means nothing to the server (RFC 6874).
	if strings.HasPrefix(host, "[") {
		zone := strings.IndexByte(host, '%')
		end := strings.LastIndexByte(host, ']')
		if 0 < zone && zone < end {
			host = host[:zone] + host[end:]
		}
	}
	return host, nil
}

// cleanTarget keeps part of a URL from ending the request line early.
func cleanTarget(s string) (string, error) {
	spaces := false
	for i := range len(s) {
		if s[i] < ' ' || s[i] == 0x7f {
			return "", errors.New("sluice: can't write control character in Request.URL")
		}
		spaces = spaces || s[i] == ' '
	}
	if spaces {
		s = strings.ReplaceAll(s, " ", "%20")
	}
	return s, nil
}

func (r *Request) setBody(req *http.Request) error {
	if len(req.Trailer) > 0 {
		fields, err := TrailerFields(req.Trailer)
		if err != nil {
			return err
		}
		keys := make([]string, len(fields))
		for i, f := range fields {
			keys[i] = http.CanonicalHeaderKey(f.Name)
		}
		slices.Sort(keys)
		r.Trailers = strings.Join(keys, ",")
	}
	if len(req.TransferEncoding) > 0 {
		r.Chunked = req.TransferEncoding[0] == "chunked"
		r.Identity = req.TransferEncoding[0] == "identity"
	}
	switch {
	case req.Body == nil && req.ContentLength != 0:
		return fmt.Errorf("http: Request.ContentLength=%d with nil Body", req.ContentLength)
	case req.Body == nil || req.Body == http.NoBody:
		r.Chunked = r.Chunked && req.Body != nil
		r.HasBody = r.Chunked // an empty chunked body can still carry trailers
	case req.ContentLength > 0:
		r.HasBody = true
		r.Length = req.ContentLength
	default:
		r.HasBody = true
		r.Length = -1
	}
	return nil
}

// SendsLength reports whether the head declares Length. Servers expect a zero
// length only of methods that usually have a body.
func (r *Request) SendsLength() bool {
	if r.Length != 0 {
		return r.Length > 0
	}
	if r.wantsZeroLength {
		return true
	}
	switch r.Method {
	case http.MethodPost, http.MethodPut, http.MethodPatch:
		return true
	case http.MethodGet, http.MethodHead:
		return false
	}
	return r.Identity
}

// Agent returns the User-Agent to send, if any.
func (r *Request) Agent(standard string) string {
	if r.HasUserAgent {
		return r.UserAgent
	}
	return standard
}
