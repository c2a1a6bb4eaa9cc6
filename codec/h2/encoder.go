package h2

import (
	"encoding/binary"
	"hash/maphash"
	"strings"

	"golang.org/x/net/http2/hpack"

	"github.com/sluice/sluice/codec"
)

const (
	// maxPlainString is the longest string that is sent without Huffman coding,
	// which would cost both ends more than the few bytes that it saves.
	maxPlainString = 126
	// maxRemembered is how many of a block's fields are compared with the last block's.
	maxRemembered = 64
)

var hashSeed = maphash.MakeSeed()

// An encoder is hpack's, behind a cache. A field enters the dynamic table only
// when it is seen again, so paths and request IDs do not churn the table. The
// table then soon stops changing, and each field's index can be remembered.
type encoder struct {
	hpack   *hpack.Encoder
	block   []byte
	resized bool   // the next block must start with a table size update
	version uint32 // of the table; it starts at 1

	seen       [128]uint16  // hashes of recent fields
	remembered []remembered // by position in the block, as most requests are like the last
}

// remembered is a field's index, which holds while the table keeps its version.
type remembered struct {
	codec.Pair
	version uint32
	index   [3]byte
	length  uint8
}

func newEncoder(maxTableSize int) *encoder {
	e := &encoder{resized: true, version: 1}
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
}

// encode appends a header block, which must have a field, to block.
func (e *encoder) encode(block []byte, fields []codec.Pair) []byte {
	e.block = block
	if missing := min(len(fields), maxRemembered) - len(e.remembered); missing > 0 {
		e.remembered = append(e.remembered, make([]remembered, missing)...)
	}
	for i, f := range fields {
		last := &e.remembered[i%maxRemembered]
		switch {
		case e.resized:
			// hpack puts the size update before this field, so its output is not the field's alone.
			e.addWithHpack(f)
			e.resized = false
			e.version++
		case last.version == e.version && last.Pair == f:
			e.block = append(e.block, last.index[:last.length]...)
		case e.seenBefore(f):
			e.addIndexed(f, last)
		default:
			e.addLiteral(f)
		}
	}
	block = e.block
	e.block = nil
	return block
}

// seenBefore notes f. A wrong answer costs a few bytes and nothing else.
func (e *encoder) seenBefore(f codec.Pair) bool {
	hash := maphash.String(hashSeed, f.Value) + uint64(len(f.Name))*31 + uint64(f.Name[len(f.Name)-1])
	mark := uint16(hash>>32) | 1
	// Each slot holds two marks, so two fields that share one do not push each other out.
	slot := e.seen[hash%uint64(len(e.seen)/2)*2:]
	if slot[0] == mark || slot[1] == mark {
		return true
	}
	slot[1] = slot[0]
	slot[0] = mark
	return false
}

func (e *encoder) addWithHpack(f codec.Pair) []byte {
	start := len(e.block)
	e.hpack.WriteField(hpack.HeaderField{Name: strings.ToLower(f.Name), Value: f.Value})
	return e.block[start:]
}

// addIndexed has hpack find f in the table, or put it there.
func (e *encoder) addIndexed(f codec.Pair, memory *remembered) {
	written := e.addWithHpack(f)
	switch {
	case written[0]&indexedBit != 0 && len(written) <= len(memory.index):
		*memory = remembered{Pair: f, version: e.version, length: uint8(len(written))}
		copy(memory.index[:], written)
	case written[0]&(indexedBit|insertBit) == insertBit:
		e.version++
	}
}

// addLiteral spells a field out, and leaves the table alone (RFC 7541, section 6.2.2).
func (e *encoder) addLiteral(f codec.Pair) {
	e.block = append(e.block, 0)
	e.block = appendLength(e.block, 0, len(f.Name))
	for _, c := range []byte(f.Name) {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		e.block = append(e.block, c)
	}
	if len(f.Value) > maxPlainString {
		if size := int(hpack.HuffmanEncodeLength(f.Value)); size < len(f.Value) {
			e.block = appendLength(e.block, huffmanBit, size)
			e.block = hpack.AppendHuffmanString(e.block, f.Value)
			return
		}
	}
	e.block = appendLength(e.block, 0, len(f.Value))
	e.block = append(e.block, f.Value...)
}

// appendLength appends the integer that starts a string (RFC 7541, section 5.2).
func appendLength(block []byte, flag byte, n int) []byte {
	const full = 1<<7 - 1
	if n < full {
		return append(block, flag|byte(n))
	}
	return binary.AppendUvarint(append(block, flag|full), uint64(n-full))
}
