package h2

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/maphash"
	"net/textproto"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2/hpack"

	"github.com/sluice/sluice/codec"
)

// The bits that start a field's representation (RFC 7541, section 6).
const (
	indexedBit    = 0x80
	insertBit     = 0x40
	resizeBit     = 0x20
	neverIndexBit = 0x10
	huffmanBit    = 0x80 // starts a string
)

// maxCachedLiteral is the longest literal that is remembered.
const maxCachedLiteral = 256

// A token is a decoded name or value, already in the form that http.Header wants.
type token struct {
	text    string
	size    int32 // on the wire, after Huffman decoding
	invalid bool
}

type field struct{ name, value token }

func (f *field) size() int { return int(f.name.size) + int(f.value.size) + fieldOverhead }

func nameToken(s string) token {
	t := token{text: s, size: int32(len(s))}
	if !strings.HasPrefix(s, ":") {
		t.invalid = !httpguts.ValidHeaderFieldName(s) || s != strings.ToLower(s)
		t.text = textproto.CanonicalMIMEHeaderKey(s)
	}
	return t
}

func valueToken(s string) token {
	return token{text: textproto.TrimString(s), size: int32(len(s)), invalid: !codec.ValidValue(s)}
}

// staticTable is hpack's, read out by decoding each index in turn.
var staticTable = sync.OnceValue(func() (table []field) {
	d := hpack.NewDecoder(0, nil)
	for {
		fields, err := d.DecodeFull([]byte{indexedBit | byte(len(table)+1)})
		if err != nil {
			return table
		}
		table = append(table, field{nameToken(fields[0].Name), valueToken(fields[0].Value)})
	}
})

// A decoder decodes header blocks. hpack's own spends most of its time on
// look-up maps that only an encoder needs, and on literals that servers repeat
// in every response. This one keeps a plain ring and remembers literals.
type decoder struct {
	static []field

	ring         []field // the dynamic table; its length is a power of two
	newest, used int
	size         int
	maxSize      int
	allowedSize  int

	seed    maphash.Seed
	names   [32]literal
	values  [64]literal
	scratch bytes.Buffer
}

type literal struct {
	encoded string // with its length prefix
	token
}

func newDecoder(tableSize int) *decoder {
	return &decoder{static: staticTable(), maxSize: initialTableSize, allowedSize: max(tableSize, initialTableSize), seed: maphash.MakeSeed()}
}

var (
	errTruncatedBlock = errors.New("truncated header block")
	errBadIndex       = errors.New("header index out of range")
	errBadResize      = errors.New("header table size update is too large or out of place")
)

// decode appends a block's fields, up to a total of maxFields, and returns
// their size. It always reads to the end, to keep the table in step.
func (d *decoder) decode(fields []field, block []byte, maxFields int) (_ []field, size int64, err error) {
	for len(block) > 0 {
		var f field
		var index int
		switch first := block[0]; {
		case first&indexedBit != 0:
			if index, block, err = readInt(block, 7); err == nil {
				f, err = d.at(index)
			}
		case first&insertBit != 0:
			if f, block, err = d.readLiteral(block, 6); err == nil {
				d.insert(f)
			}
		case first&resizeBit != 0:
			if d.maxSize, block, err = readInt(block, 5); err != nil || size > 0 || d.maxSize > d.allowedSize {
				return nil, 0, errBadResize
			}
			d.evict(0)
			continue
		default:
			f, block, err = d.readLiteral(block, 4)
		}
		if err != nil {
			return nil, 0, err
		}
		if size += int64(f.size()); len(fields) < maxFields {
			fields = append(fields, f)
		}
	}
	return fields, size, nil
}

// readInt reads an integer whose first byte holds the given number of bits.
func readInt(b []byte, bits uint) (int, []byte, error) {
	if len(b) == 0 {
		return 0, nil, errTruncatedBlock
	}
	full := 1<<bits - 1
	if n := int(b[0]) & full; n < full {
		return n, b[1:], nil
	}
	more, size := binary.Uvarint(b[1:])
	if size <= 0 || more > 1<<30 {
		return 0, nil, errTruncatedBlock
	}
	return full + int(more), b[1+size:], nil
}

func (d *decoder) at(index int) (field, error) {
	switch age := index - len(d.static) - 1; {
	case index == 0 || age >= d.used:
		return field{}, errBadIndex
	case age < 0:
		return d.static[index-1], nil
	default:
		return *d.entry(age), nil
	}
}

func (d *decoder) entry(age int) *field { return &d.ring[(d.newest-age)&(len(d.ring)-1)] }

func (d *decoder) readLiteral(b []byte, bits uint) (f field, rest []byte, err error) {
	index, b, err := readInt(b, bits)
	if err == nil && index > 0 {
		f, err = d.at(index)
	} else if err == nil {
		f.name, b, err = d.readToken(b, d.names[:], nameToken)
	}
	if err == nil {
		f.value, b, err = d.readToken(b, d.values[:], valueToken)
	}
	return f, b, err
}

func (d *decoder) readToken(b []byte, cache []literal, convert func(string) token) (token, []byte, error) {
	length, rest, err := readInt(b, 7)
	if err != nil || length > len(rest) {
		return token{}, nil, errTruncatedBlock
	}
	text, rest := rest[:length], rest[length:]
	encoded := b[:len(b)-len(rest)]
	slot := &cache[maphash.Bytes(d.seed, encoded)&uint64(len(cache)-1)]
	if slot.encoded == string(encoded) {
		return slot.token, rest, nil
	}

	// One string holds the cache's key, if any, and the text.
	keep := length <= maxCachedLiteral
	if d.scratch.Reset(); keep {
		d.scratch.Write(encoded)
	}
	keySize := d.scratch.Len()
	if b[0]&huffmanBit == 0 {
		d.scratch.Write(text)
	} else if _, err := hpack.HuffmanDecode(&d.scratch, text); err != nil {
		return token{}, nil, err
	}
	both := d.scratch.String()
	t := convert(both[keySize:])
	if keep {
		*slot = literal{both[:keySize], t}
	} else if d.scratch.Cap() > maxKeptBlock {
		d.scratch = bytes.Buffer{}
	}
	return t, rest, nil
}

// evict drops the oldest entries until there is room for size more bytes.
func (d *decoder) evict(size int) {
	for d.used > 0 && d.size+size > d.maxSize {
		d.used--
		d.size -= d.entry(d.used).size()
	}
}

func (d *decoder) insert(f field) {
	if d.evict(f.size()); f.size() > d.maxSize {
		return
	}
	if d.used == len(d.ring) {
		larger := make([]field, max(16, 2*d.used))
		for age := range d.used {
			larger[d.used-1-age] = *d.entry(age)
		}
		d.ring, d.newest = larger, d.used-1
	}
	d.newest = (d.newest + 1) & (len(d.ring) - 1)
	d.ring[d.newest] = f
	d.used++
	d.size += f.size()
}
