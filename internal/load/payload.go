package load

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
)

// period is the length after which the payload repeats. It is prime, so that
// a lost or repeated buffer or frame cannot go unnoticed.
const period = 65521

// pattern is one period of the payload: JSON records that compress about as
// well as an API's do.
var pattern = func() []byte {
	random := rand.New(rand.NewPCG(1, 2))
	states := []string{"pending", "paid", "shipped", "returned"}
	var text []byte
	for len(text) < period {
		text = fmt.Appendf(text, `{"id":%d,"customer":"c-%06x","state":%q,"total":%.2f,"currency":"EUR","items":%d},`,
			100000+len(text), random.IntN(1<<24), states[random.IntN(len(states))], 500*random.Float64(), 1+random.IntN(9))
	}
	return text[:period]
}()

// WritePayload writes the first size bytes of the payload, the endless text
// from which every request and response body is cut.
func WritePayload(w io.Writer, size int) error {
	for ; size > 0; size -= period {
		if _, err := w.Write(pattern[:min(size, period)]); err != nil {
			return err
		}
	}
	return nil
}

// Payload returns the first size bytes of the payload.
func Payload(size int) []byte {
	return bytes.Repeat(pattern, size/period+1)[:size:size]
}

var errWrongBytes = errors.New("body differs from the payload")

// A Checker is a writer that accepts only the payload.
type Checker struct{ seen int }

// Write fails if p is not the next part of the payload.
func (c *Checker) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		want := pattern[c.seen%period:]
		n := min(len(rest), len(want))
		if !bytes.Equal(rest[:n], want[:n]) {
			return len(p) - len(rest), errWrongBytes
		}
		c.seen, rest = c.seen+n, rest[n:]
	}
	return len(p), nil
}

// End fails unless exactly size bytes were written.
func (c *Checker) End(size int) error {
	if c.seen != size {
		return fmt.Errorf("body has %d bytes, want %d", c.seen, size)
	}
	return nil
}
