package h2

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/maphash"
	"sync"

	"golang.org/x/net/http2/hpack"

	"github.com/sluice/sluice/codec"
)

// The bits that start a field's representation (RFC 7541, section 6).
const (
	indexedBit = 0x80
	insertBit  = 0x40
	resizeBit  = 0x20
	huffmanBit = 0x80 // starts a string
)

const (
	// maxCachedLiteral is the longest literal that is remembered.
	maxCachedLiteral = 256
	// maxKeptScratch is the most space that is kept for decoding the next one.
	maxKeptScratch = 64 << 10
)

// staticTable is hpack's, read out by decoding each index in turn.
var staticTable = sync.OnceValue(func() (table []codec.Line) {
	d := hpack.NewDecoder(0, nil)
	for {
		fields, err := d.DecodeFull([]byte{indexedBit | byte(len(table)+1)})
		if err != nil {
			return table
		}
		table = append(table, codec.Line{Name: codec.NameToken(fields[0].Name), Value: codec.ValueToken(fields[0].Value)})
	}
})

// A decoder decodes header blocks. hpack's own spends most of its time on
// look-up maps that only an encoder needs. This one keeps a plain ring.
type decoder struct {
	static []codec.Line

	ring         []codec.Line // the dynamic table; its length is a power of two
	newest, used int
	size         int
	maxSize      int
	allowedSize  int
}

func newDecoder(tableSize int) *decoder {
	return &decoder{static: staticTable(), maxSize: initialTableSize, allowedSize: max(tableSize, initialTableSize)}
}

var (
	errTruncatedBlock = errors.New("truncated header block")
	errBadIndex       = errors.New("header index out of range")
	errBadResize      = errors.New("header table size update is too large")
)

// decode appends a block's fields, as many as fit in limit, and returns the
// size of all. It always reads to the end, to keep the table in step.
func (d *decoder) decode(fields []codec.Line, block []byte, limit int, cache *literals) (_ []codec.Line, size int64, err error) {
	for len(block) > 0 {
		var f codec.Line
		first := block[0]
		switch {
		case first&indexedBit != 0:
			var index int
			index, block, err = readInt(block, 7)
			if err == nil {
				f, err = d.at(index)
			}
		case first&insertBit != 0:
			f, block, err = d.readLiteral(block, 6, cache)
			if err == nil {
				d.insert(f)
			}
		case first&resizeBit != 0:
			d.maxSize, block, err = readInt(block, 5)
			if err != nil || d.maxSize > d.allowedSize {
				return nil, 0, errBadResize
			}
			d.evict(0)
			continue
		default:
			f, block, err = d.readLiteral(block, 4, cache)
		}
		if err != nil {
			return nil, 0, err
		}
		size += int64(f.Size())
		if size <= int64(limit) {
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

func (d *decoder) at(index int) (codec.Line, error) {
	age := index - len(d.static) - 1
	switch {
	case index == 0 || age >= d.used:
		return codec.Line{}, errBadIndex
	case age < 0:
		return d.static[index-1], nil
	}
	return *d.entry(age), nil
}

func (d *decoder) entry(age int) *codec.Line { return &d.ring[(d.newest-age)&(len(d.ring)-1)] }

func (d *decoder) readLiteral(b []byte, bits uint, cache *literals) (f codec.Line, rest []byte, err error) {
	index, b, err := readInt(b, bits)
	switch {
	case err != nil:
	case index > 0:
		f, err = d.at(index)
	default:
		f.Name, b, err = cache.read(b, cache.names[:], codec.NameToken)
	}
	if err == nil {
		f.Value, b, err = cache.read(b, cache.values[:], codec.ValueToken)
	}
	return f, b, err
}

// evict drops the oldest entries until there is room for size more bytes.
func (d *decoder) evict(size int) {
	for d.used > 0 && d.size+size > d.maxSize {
		d.used--
		d.size -= d.entry(d.used).Size()
	}
}

func (d *decoder) insert(f codec.Line) {
	d.evict(f.Size())
	if f.Size() > d.maxSize {
		return
	}
	if d.used == len(d.ring) {
		larger := make([]codec.Line, max(16, 2*d.used))
		for age := range d.used {
			larger[d.used-1-age] = *d.entry(age)
		}
		d.ring = larger
		d.newest = d.used - 1
	}
	d.newest = (d.newest + 1) & (len(d.ring) - 1)
	d.ring[d.newest] = f
	d.used++
	d.size += f.Size()
}

// literals remembers decoded strings, since servers such as nginx spell out the
// same ones in every response. Decoding a string needs no state, so one cache
// can serve any connection.
type literals struct {
	names   [128]literal
	values  [256]literal
	scratch bytes.Buffer
}

type literal struct {
	encoded string // with its length prefix
	codec.Token
}

// read decodes the string that b starts with, and returns the rest of b.
func (l *literals) read(b []byte, slots []literal, convert func(string) codec.Token) (codec.Token, []byte, error) {
	length, rest, err := readInt(b, 7)
	if err != nil || length > len(rest) {
		return codec.Token{}, nil, errTruncatedBlock
	}
	text := rest[:length]
	rest = rest[length:]
	encoded := b[:len(b)-len(rest)]
	slot := &slots[maphash.Bytes(hashSeed, encoded)&uint64(len(slots)-1)]
	if slot.encoded == string(encoded) {
		return slot.Token, rest, nil
	}

	// One string holds the cache's key, if any, and the text.
	keep := length <= maxCachedLiteral
	l.scratch.Reset()
	if keep {
		l.scratch.Write(encoded)
	}
	keySize := l.scratch.Len()
	if b[0]&huffmanBit == 0 {
		l.scratch.Write(text)
	} else if _, err := hpack.HuffmanDecode(&l.scratch, text); err != nil {
		return codec.Token{}, nil, err
	}
	both := l.scratch.String()
	t := convert(both[keySize:])
	if keep {
		*slot = literal{both[:keySize], t}
	} else if l.scratch.Cap() > maxKeptScratch {
		l.scratch = bytes.Buffer{}
	}
	return t, rest, nil
}
