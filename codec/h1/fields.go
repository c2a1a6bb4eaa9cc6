package h1

import (
	"bytes"
	"hash/maphash"
	"net/http"
	"net/textproto"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/codec"
)

// A field is a header line that has been checked. Its value is a part of the
// line, so a caller who keeps the value keeps no more of the head than that.
type field struct {
	line, name, value string
	spaced            bool // the name has a space in it, and so matches no real header
}

// A fieldCache holds recent lines by their hash. Responses repeat most of
// their lines, which then need no copy, check or change of case. There is one
// cache for each processor, so an idle connection holds none.
type fieldCache [128]field

const maxCachedLine = 512

var (
	fieldCaches = sync.Pool{New: func() any { return new(fieldCache) }}
	lineSeed    = maphash.MakeSeed()
)

// lookUp parses a line that is not empty.
func (c *fieldCache) lookUp(line []byte) (f field, ok bool) {
	if len(line) > maxCachedLine {
		return parseField(string(line))
	}
	slot := &c[maphash.Bytes(lineSeed, line)%uint64(len(c))]
	if slot.line == string(line) {
		return *slot, true
	}
	f, ok = parseField(string(line))
	if ok {
		*slot = f
	}
	return f, ok
}

func parseField(line string) (f field, ok bool) {
	name, value, hasColon := strings.Cut(line, ":")
	if !hasColon || !codec.ValidValue(value) {
		return f, false
	}
	f = field{line: line, name: name, value: textproto.TrimString(value)}
	if httpguts.ValidHeaderFieldName(name) {
		f.name = http.CanonicalHeaderKey(name)
		return f, true
	}
	f.spaced = true
	return f, httpguts.ValidHeaderFieldName(withoutSpaces(name)) && name[0] != ' '
}

func withoutSpaces(name string) string { return strings.ReplaceAll(name, " ", "") }

// fields is a parsed header or trailer section.
type fields struct {
	codec.HeaderBuilder
	// Fields that another parser could take for the framing, since only a space spoils their name.
	spacedLength, spacedChunked bool
}

// parseFields parses the given number of lines and the blank one after them.
// It may overwrite block.
func parseFields(block []byte, lines int) (fields, error) {
	cache := fieldCaches.Get().(*fieldCache)
	defer fieldCaches.Put(cache)
	header := fields{HeaderBuilder: codec.NewHeaderBuilder(lines)}
	previous := ""
	for {
		var line []byte
		line, block = cutField(block)
		if len(line) == 0 {
			return header, nil
		}
		f, ok := cache.lookUp(line)
		if !ok {
			return header, fieldError(string(line), previous)
		}
		if f.spaced {
			header.noteSpaced(withoutSpaces(f.name), f.value)
		}
		header.Add(f.name, f.value)
		previous = f.name
	}
}

func (h *fields) noteSpaced(name, value string) {
	switch {
	case codec.Is(name, "Content-Length"):
		h.spacedLength = true
	case codec.Is(name, "Transfer-Encoding") && codec.Is(value, "chunked"):
		h.spacedChunked = true
	}
}

// cutField is cutLine for a block that ends in a blank line. It joins, in
// place, a field that is folded over several lines (RFC 9112, section 5.2).
func cutField(block []byte) (line, rest []byte) {
	line, rest = cutLine(block)
	for len(line) > 0 && (rest[0] == ' ' || rest[0] == '\t') {
		var more []byte
		more, rest = cutLine(rest)
		line = append(bytes.TrimRight(line, " \t"), ' ')
		line = append(line, bytes.Trim(more, " \t")...)
	}
	return line, rest
}

// fieldError names the field of a bad line, and shows nothing that may be a
// value. previous is the name of the field before, if any.
func fieldError(line, previous string) error {
	name, value, hasColon := strings.Cut(line, ":")
	word := strings.TrimLeft(name, " \t")
	if end := strings.IndexAny(word, " \t="); end >= 0 {
		word = word[:end]
	}
	// A line with no colon may be the rest of a value that had a newline in it.
	spelledLikeName := httpguts.ValidHeaderFieldName(word) && word == http.CanonicalHeaderKey(word) && 'A' <= word[0] && word[0] <= 'Z'
	where := "before the first field"
	if word != "" && (hasColon || spelledLikeName) {
		where = "for " + codec.Excerpt(word)
	} else if previous != "" {
		where = "after " + codec.Excerpt(previous)
	}
	fault := "an invalid name"
	if !hasColon {
		fault = "no colon"
	} else if !codec.ValidValue(value) {
		fault = "a control character in its value"
	}
	return codec.Malformed("the header line " + where + " has " + fault)
}
