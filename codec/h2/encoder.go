package h2

import (
	"hash/maphash"
	"strings"

	"golang.org/x/net/http2/hpack"
)

// maxKeptBlock is the largest scratch space that a connection keeps between blocks.
const maxKeptBlock = 64 << 10

// An encoder is hpack's, behind a cache. A field enters the dynamic table only
// when it is seen again, so paths and request IDs do not churn the table.
// The table then soon stops changing, and each index can be remembered.
type encoder struct {
	hpack     *hpack.Encoder
	tableSize int
	block     []byte
	resized   bool   // the next block must start with a table size update
	epoch     uint32 // counts changes to the table
	seed      maphash.Seed
	seen      [128]sighting
	names     [16]literalName
}

// maxPlainValue is the longest value whose length takes one byte.
const maxPlainValue = 126

// A literalName is the start of a literal field, which holds while its epoch does.
type literalName struct {
	name    string
	epoch   uint32
	encoded []byte
}

type sighting struct {
	pair
	epoch  uint32
	index  [3]byte // the field's encoding, if length > 0 and epoch is current
	length uint8
	credit uint8 // how many other fields it takes to push this one out
}

func newEncoder(maxTableSize int) *encoder {
	e := &encoder{seed: maphash.MakeSeed(), tableSize: maxTableSize, resized: true}
	e.hpack = hpack.NewEncoder(e)
	e.hpack.SetMaxDynamicTableSizeLimit(uint32(maxTableSize))
	return e
}

// Write collects hpack's output.
func (e *encoder) Write(p []byte) (int, error) {
	e.block = append(e.block, p...)
	return len(p), nil
}

// setPeerTableSize applies the server's SETTINGS_HEADER_TABLE_SIZE.
func (e *encoder) setPeerTableSize(size uint32) {
	e.hpack.SetMaxDynamicTableSize(size)
	e.resized = true
	e.epoch++
}

// encode returns a header block, which is valid until the next call.
func (e *encoder) encode(fields []pair) []byte {
	if e.block = e.block[:0]; cap(e.block) > maxKeptBlock {
		e.block = nil
	}
	for _, f := range fields {
		e.add(f)
	}
	return e.block
}

func (e *encoder) add(f pair) {
	if e.resized {
		// hpack puts the size update before this field, so its output is not the field's alone.
		e.resized = false
		e.hpack.WriteField(hpack.HeaderField{Name: strings.ToLower(f.name), Value: f.value})
		e.epoch++
		return
	}
	nameHash := uint64(len(f.name))*7 + uint64(f.name[len(f.name)-1])
	s := &e.seen[(maphash.String(e.seed, f.value)+nameHash)%uint64(len(e.seen))]
	switch {
	case s.pair != f:
		if s.credit > 0 {
			s.credit--
		} else if len(f.value) <= e.tableSize {
			*s = sighting{pair: f}
		}
		e.addLiteral(f, nameHash)
	case s.length > 0 && s.epoch == e.epoch:
		s.credit = 3
		e.block = append(e.block, s.index[:s.length]...)
	default:
		start := len(e.block)
		e.hpack.WriteField(hpack.HeaderField{Name: strings.ToLower(f.name), Value: f.value})
		switch written := e.block[start:]; {
		case written[0]&indexedBit != 0 && len(written) <= len(s.index):
			s.length, s.epoch = uint8(copy(s.index[:], written)), e.epoch
		case written[0]&(indexedBit|insertBit) == insertBit:
			e.epoch++
		}
	}
}

// addLiteral writes a field without changing the table. A short value goes as
// it is: Huffman coding would cost both ends more than its few bytes are worth.
func (e *encoder) addLiteral(f pair, nameHash uint64) {
	n := &e.names[nameHash%uint64(len(e.names))]
	if n.name != f.name || n.epoch != e.epoch || len(f.value) > maxPlainValue {
		// hpack leaves the table alone only for a sensitive field, so the
		// mark that would bind intermediaries is taken off again.
		start := len(e.block)
		field := hpack.HeaderField{Name: strings.ToLower(f.name), Sensitive: true}
		if len(f.value) > maxPlainValue {
			field.Value = f.value
		}
		e.hpack.WriteField(field)
		if e.block[start] &^= neverIndexBit; field.Value != "" {
			return
		}
		n.name, n.epoch = f.name, e.epoch
		n.encoded = append(n.encoded[:0], e.block[start:len(e.block)-1]...) // less the empty value
		e.block = e.block[:start]
	}
	e.block = append(append(append(e.block, n.encoded...), byte(len(f.value))), f.value...)
}
