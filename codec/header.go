package codec

import (
	"net/http"
	"net/textproto"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// ValidValue reports whether v is free of control characters other than tab.
func ValidValue(v string) bool { return httpguts.ValidHeaderFieldValue(v) }

// A HeaderBuilder makes an http.Header whose slices of values share allocations.
type HeaderBuilder struct {
	Header http.Header
	due    int      // how many more fields may come
	spare  []string // the unused end of the allocation in use
	shared int      // the length of the values in that allocation
}

const (
	// maxShared bounds the other values that a caller keeps alive by keeping one slice.
	maxShared = 512
	maxSpare  = 16
	// maxPresized bounds the map that a head of repeated or folded lines can waste.
	maxPresized = 1000
)

// NewHeaderBuilder returns a builder for at most the given number of fields.
func NewHeaderBuilder(fields int) HeaderBuilder {
	return HeaderBuilder{Header: make(http.Header, min(fields, maxPresized)), due: fields}
}

// Add appends a value. The name must be canonical.
func (b *HeaderBuilder) Add(name, value string) {
	if earlier := b.Get(name); earlier != nil {
		b.Header[name] = append(earlier, value)
		return
	}
	b.shared += len(value)
	if len(b.spare) == 0 || b.shared > maxShared {
		b.spare = make([]string, min(b.due, maxSpare))
		b.shared = len(value)
	}
	b.spare[0] = value
	b.Header[name] = b.spare[:1:1]
	b.spare = b.spare[1:]
	b.due--
}

// Get returns the values of a canonical name.
func (b *HeaderBuilder) Get(name string) []string { return b.Header[name] }

// ContentLength returns the declared length, or -1 if there is none.
// Repeats of the same length are merged into one.
func (b *HeaderBuilder) ContentLength() (int64, error) {
	values := b.Get("Content-Length")
	length := int64(-1)
	for _, value := range values {
		for item := range strings.SplitSeq(value, ",") {
			item = textproto.TrimString(item)
			n, err := strconv.ParseUint(item, 10, 63)
			if err != nil {
				return 0, badLength(item)
			}
			if length >= 0 && length != int64(n) {
				return 0, Malformed("multiple Content-Length headers that differ")
			}
			if length < 0 && (len(values) > 1 || len(item) != len(value)) {
				b.Header["Content-Length"] = []string{item}
			}
			length = int64(n)
		}
	}
	return length, nil
}

// badLength shows the value only if it is a number, which is no secret.
func badLength(value string) error {
	if strings.Trim(value, "+-0123456789") != "" {
		return Malformed("bad Content-Length")
	}
	return Malformed("bad Content-Length " + Excerpt(value))
}

// TakeTrailerKeys removes the Trailer header and returns the keys it announces.
func (b *HeaderBuilder) TakeTrailerKeys() (http.Header, error) {
	values := b.Get("Trailer")
	if values == nil {
		return nil, nil
	}
	delete(b.Header, "Trailer")
	var keys http.Header
	for _, value := range values {
		for key := range strings.SplitSeq(value, ",") {
			key = http.CanonicalHeaderKey(textproto.TrimString(key))
			if key == "" {
				continue
			}
			if framesBody(key) {
				return nil, Malformed("bad trailer key " + key)
			}
			if keys == nil {
				keys = http.Header{}
			}
			keys[key] = nil
		}
	}
	return keys, nil
}

// framesBody reports whether a canonical name is one that cannot be a trailer.
func framesBody(name string) bool {
	return name == "Content-Length" || name == "Transfer-Encoding" || name == "Trailer"
}

// BodyAllowed reports whether a response with this status can have a body.
func BodyAllowed(status int) bool {
	return (status < 100 || status > 199) && status != http.StatusNoContent && status != http.StatusNotModified
}

// Informational reports whether another head follows one with this status.
func Informational(status int) bool {
	return 100 <= status && status <= 199 && status != http.StatusSwitchingProtocols
}

// ParseStatus parses a three-digit status code.
func ParseStatus(code string) (int, bool) {
	n, err := strconv.ParseUint(code, 10, 16)
	return int(n), err == nil && len(code) == 3
}
