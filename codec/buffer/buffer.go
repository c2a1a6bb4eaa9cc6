// Package buffer recycles byte buffers, so that idle connections hold none.
package buffer

import (
	"math/bits"
	"sync"
)

const (
	minShift = 9  // 512 B
	maxShift = 20 // 1 MiB; larger buffers are left to the collector
)

var pools [maxShift - minShift + 1]sync.Pool

// A Buffer is a recyclable slice. B may be resliced and appended to.
type Buffer struct{ B []byte }

// Get returns an empty buffer with room for at least size bytes.
func Get(size int) *Buffer {
	shift := bits.Len(uint(max(size, 1<<minShift) - 1))
	if shift > maxShift {
		return &Buffer{make([]byte, 0, size)}
	}
	if b, ok := pools[shift-minShift].Get().(*Buffer); ok {
		return b
	}
	return &Buffer{make([]byte, 0, 1<<shift)}
}

// Free recycles b, which may be nil. Nothing may refer to its bytes afterwards.
func (b *Buffer) Free() {
	if b == nil {
		return
	}
	if shift := bits.Len(uint(cap(b.B))) - 1; minShift <= shift && shift <= maxShift {
		b.B = b.B[:0]
		pools[shift-minShift].Put(b)
	}
}

// Room returns the unused space after b's contents.
func (b *Buffer) Room() []byte { return b.B[len(b.B):cap(b.B)] }

// Extend adds to b's contents the n bytes that were written into Room.
func (b *Buffer) Extend(n int) { b.B = b.B[:len(b.B)+n] }
