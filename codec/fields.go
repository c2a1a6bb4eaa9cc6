package codec

import (
	"fmt"
	"maps"
	"net/http"
	"net/textproto"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// A Field is a header's name, as the caller spelled it, and its values.
type Field struct {
	Name   string
	Values []string
}

// Is reports whether a valid field name is the given one in any letter case.
func Is(name, canonical string) bool {
	return len(name) == len(canonical) && (name == canonical || strings.EqualFold(name, canonical))
}

// sortedNames checks the names of header. kind is what its error wraps.
func sortedNames(kind error, header http.Header, room []string) ([]string, error) {
	names := slices.AppendSeq(room[:0], maps.Keys(header))
	slices.Sort(names)
	for _, name := range names {
		if !httpguts.ValidHeaderFieldName(name) {
			return nil, fmt.Errorf("%w field name %q", kind, name)
		}
	}
	return names, nil
}

// checkValues leaves the value out of its error, as it may be a secret.
func checkValues(kind error, name string, values []string) error {
	for _, v := range values {
		if !ValidValue(v) {
			return fmt.Errorf("%w field value for %q", kind, name)
		}
	}
	return nil
}

// lookUpNames fills r.Fields from header, and reports whether r.names are exactly its names.
func (r *Request) lookUpNames(header http.Header) bool {
	clear(r.Fields)
	r.Fields = r.Fields[:0]
	if len(header) != len(r.names) {
		return false
	}
	for _, name := range r.names {
		values, ok := header[name]
		if !ok {
			return false
		}
		r.Fields = append(r.Fields, Field{name, values})
	}
	return true
}

// learnNames keeps a copy of header's names. Some callers make strings of
// memory that they change once their request is over.
func (r *Request) learnNames(header http.Header) (err error) {
	r.names, err = sortedNames(ErrInvalidHeader, header, r.names)
	var copied strings.Builder
	const usualName = 16
	copied.Grow(len(r.names) * usualName)
	for i, name := range r.names {
		copied.WriteString(name)
		r.names[i] = copied.String()[copied.Len()-len(name):]
	}
	return err
}

func (r *Request) setFields(header http.Header) error {
	if !r.lookUpNames(header) {
		if err := r.learnNames(header); err != nil {
			return err
		}
		r.lookUpNames(header)
	}
	r.Decodable = true
	var asksUpgrade, namesUpgrade bool
	kept := r.Fields[:0]
	for _, f := range r.Fields {
		name, values := f.Name, f.Values
		if err := checkValues(ErrInvalidHeader, name, values); err != nil {
			return err
		}
		first := ""
		if len(values) > 0 {
			first = values[0]
		}
		switch {
		case Is(name, "Host"), Is(name, "Transfer-Encoding"), Is(name, "Trailer"):
			continue // these come from the request's own fields
		case Is(name, "Content-Length"):
			// So does this. But net/http sends other spellings, which is how
			// callers get "Content-Length: 0" on any method.
			r.wantsZeroLength = r.wantsZeroLength || name != "Content-Length" && first == "0"
			continue
		case Is(name, "User-Agent"):
			// Of several spellings, one with a value wins.
			r.UserAgent = max(r.UserAgent, textproto.TrimString(first))
			r.HasUserAgent = true
			continue
		case name == "Accept-Encoding", Is(name, "Range"):
			r.Decodable = r.Decodable && first == ""
		case Is(name, "Connection"):
			r.SaysClose = r.SaysClose || httpguts.HeaderValuesContainsToken(values, "close")
			asksUpgrade = asksUpgrade || httpguts.HeaderValuesContainsToken(values, "upgrade")
		case Is(name, "Upgrade"):
			namesUpgrade = namesUpgrade || first != ""
		case Is(name, "Expect"):
			r.ExpectContinue = r.ExpectContinue || httpguts.HeaderValuesContainsToken(values, "100-continue")
		case name == "Idempotency-Key", name == "X-Idempotency-Key":
			r.Idempotent = true
		}
		kept = append(kept, f)
	}
	clear(r.Fields[len(kept):])
	r.Fields = kept
	r.Upgrade = asksUpgrade && namesUpgrade
	return nil
}

// TrailerFields checks and sorts a request's trailers.
func TrailerFields(trailer http.Header) ([]Field, error) {
	names, err := sortedNames(ErrInvalidTrailer, trailer, nil)
	if err != nil {
		return nil, err
	}
	var fields []Field
	for _, name := range names {
		if err := checkValues(ErrInvalidTrailer, name, trailer[name]); err != nil {
			return nil, err
		}
		if framesBody(http.CanonicalHeaderKey(name)) {
			return nil, fmt.Errorf("%w: invalid Trailer key %q", ErrInvalidTrailer, name)
		}
		fields = append(fields, Field{name, trailer[name]})
	}
	return fields, nil
}
