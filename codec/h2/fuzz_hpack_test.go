package h2

import (
	"bytes"
	"fmt"
	"math"
	"net/textproto"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http2/hpack"

	"github.com/sluice/sluice/codec"
)

// blockEnd separates the blocks in FuzzHeaderDecoder's input.
const blockEnd = "\n\n"

// leadingResizes returns the table size updates that a block starts with, and the rest.
func leadingResizes(block []byte) (resizes [][]byte, rest []byte) {
	for len(block) > 0 && block[0]&0xe0 == 0x20 {
		n := 1
		for more := block[0] == 0x3f; more && n < len(block); n++ {
			more = block[n]&0x80 != 0
		}
		resizes, block = append(resizes, block[:n]), block[n:]
	}
	return resizes, block
}

// decodeWithHpack gives hpack each leading size update as a block of its own,
// because it refuses a second one, which RFC 7541, section 4.2, allows.
func decodeWithHpack(d *hpack.Decoder, block []byte) ([]hpack.HeaderField, error) {
	resizes, rest := leadingResizes(block)
	for _, resize := range resizes {
		if _, err := d.DecodeFull(resize); err != nil {
			return nil, err
		}
	}
	return d.DecodeFull(rest)
}

// FuzzHeaderDecoder checks a series of blocks against hpack's decoder.
func FuzzHeaderDecoder(f *testing.F) {
	for _, tableSize := range []uint32{0, 100, 1000, initialTableSize} {
		var blocks bytes.Buffer
		e := hpack.NewEncoder(&blocks)
		e.SetMaxDynamicTableSize(tableSize)
		for i := range 24 { // enough to grow the ring and to wrap round it
			e.WriteField(hpack.HeaderField{Name: ":status", Value: "200"})
			e.WriteField(hpack.HeaderField{Name: "x-id", Value: fmt.Sprint(i % 20)})
			e.WriteField(hpack.HeaderField{Name: "server", Value: "nginx", Sensitive: i%2 == 0})
			blocks.WriteString(blockEnd)
		}
		f.Add(blocks.Bytes())
	}
	f.Add([]byte("\x40\x01A\x03 \x00 \xbe" + blockEnd + "\x3f\x20\x3f\xe1\x1f\xbe" + blockEnd + "\x20\xbe"))
	f.Add([]byte("\x00\x81\x1f\x81\x1f" + blockEnd + "\x00\x01\x1f\x01\x1f" + blockEnd + "\x88\x20"))
	f.Fuzz(func(t *testing.T, input []byte) {
		ours, theirs := newDecoder(initialTableSize), hpack.NewDecoder(initialTableSize, nil)
		cache := new(literals)
		for block := range bytes.SplitSeq(input, []byte(blockEnd)) {
			got, size, ourErr := ours.decode(nil, block, math.MaxInt, cache)
			want, theirErr := decodeWithHpack(theirs, block)
			switch {
			case ourErr != nil && theirErr != nil:
				return
			case theirErr != nil && strings.Contains(theirErr.Error(), "MUST occur at the beginning"):
				return // hpack lets a size update follow a field only while its table is empty
			case theirErr != nil && strings.Contains(theirErr.Error(), "varint integer overflow") && bytes.Contains(block, bytes.Repeat([]byte{0x80}, 4)):
				return // hpack takes one byte less of an integer padded with zeros
			case ourErr != nil || theirErr != nil:
				t.Fatalf("block %x: got error %v, and hpack got %v", block, ourErr, theirErr)
			}
			for _, f := range want {
				size -= int64(f.Size())
			}
			same := func(got codec.Line, want hpack.HeaderField) bool {
				return got == codec.Line{Name: codec.NameToken(want.Name), Value: codec.ValueToken(want.Value)} && got.Value.Text == textproto.TrimString(want.Value)
			}
			if size != 0 || !slices.EqualFunc(got, want, same) {
				t.Fatalf("block %x: got %v, want %v; the sizes differ by %d", block, got, want, size)
			}
		}
	})
}

// FuzzHeaderEncoder checks that hpack's decoder reads back a series of blocks.
// Each byte of the program is a field from a small set, so that fields repeat
// and evict each other, or else ends a block or changes the table's size.
func FuzzHeaderEncoder(f *testing.F) {
	const endBlock, firstResize = 0xf0, 0xf8
	repeat := func(n int, ops ...byte) []byte { return bytes.Repeat(ops, n) }
	f.Add(repeat(6, 0, 1, 2, 3, 4, 13, endBlock), "value", uint16(initialTableSize))
	f.Add(repeat(4, 1, 1, 1, 9, 9, 9, 17, 17, 17, 1, endBlock), "evicts", uint16(100))
	f.Add(repeat(3, 2, 2, 2, firstResize, 2, 2, firstResize+1, firstResize+7, 2, 2, endBlock), strings.Repeat("long", 40), uint16(math.MaxUint16))
	f.Add(repeat(3, 5, 5, endBlock), "", uint16(0))
	names := []string{":method", ":path", "Accept", "cookie", "X-Custom", "x-custom", "Accept-Encoding", "a"}
	sizes := []uint32{0, 40, 100, 300, 1000, initialTableSize, 10_000, math.MaxUint32}
	f.Fuzz(func(t *testing.T, program []byte, text string, ownLimit uint16) {
		ours, theirs := newEncoder(int(ownLimit)), hpack.NewDecoder(initialTableSize, nil)
		values := []string{"GET", "/", "", "gzip, deflate", text}
		var fields []codec.Pair
		for _, op := range append(slices.Clone(program), endBlock) {
			if op < endBlock {
				value := fmt.Sprint(text, op)
				if i := int(op) / len(names); i < len(values) {
					value = values[i]
				}
				fields = append(fields, codec.Pair{Name: names[int(op)%len(names)], Value: value})
				continue
			}
			if len(fields) > 0 {
				got, err := decodeWithHpack(theirs, ours.encode(nil, fields))
				same := func(got hpack.HeaderField, want codec.Pair) bool {
					return got == hpack.HeaderField{Name: strings.ToLower(want.Name), Value: want.Value}
				}
				if err != nil || !slices.EqualFunc(got, fields, same) {
					t.Fatalf("sent %q, and hpack read %v with error %v", fields, got, err)
				}
				fields = nil
			}
			if op >= firstResize {
				size := sizes[op-firstResize]
				ours.setPeerTableSize(size)
				theirs.SetAllowedMaxDynamicTableSize(size)
				theirs.SetMaxDynamicTableSize(size) // as a server that holds the client to it would
			}
		}
	})
}
