package load

import (
	"math"
	"math/bits"
	"sync/atomic"
	"time"
)

// precisionBits gives each power of two 128 buckets, each under 1% wide.
const precisionBits = 7

// A histogram counts durations in a small, fixed space. A list of samples
// would grow the heap and so make the collector run less often than it does
// for the client alone.
type histogram [(64 - precisionBits) << precisionBits]atomic.Uint32

func (h *histogram) add(d time.Duration) {
	shift := max(0, bits.Len64(uint64(d))-precisionBits-1)
	h[shift<<precisionBits+int(d>>shift)].Add(1)
}

func (h *histogram) count() (n int64) {
	for i := range h {
		n += int64(h[i].Load())
	}
	return n
}

// quantile returns the middle of the bucket that holds the q-quantile, or
// zero if h is empty.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int64(math.Ceil(q * float64(h.count())))
	for i := range h {
		if rank -= int64(h[i].Load()); rank <= 0 {
			shift := max(0, i>>precisionBits-1)
			return time.Duration(i-shift<<precisionBits)<<shift + time.Duration(1)<<shift/2
		}
	}
	return 0
}
