package pool

import (
	"strconv"
	"testing"

	"github.com/sluice/sluice/route"
)

func TestMemoryOfMisdirectedHostsIsBounded(t *testing.T) {
	co := newCoalescer(nil)
	for i := range 3000 {
		addr := route.Address{Host: strconv.Itoa(i)}
		if co.exclude(addr); !co.excluded[addr] || len(co.excluded) != min(i+1, 1024) {
			t.Fatalf("after host %d, %d are remembered (that one: %v)", i, len(co.excluded), co.excluded[addr])
		}
	}
}
