package list

import (
	"math/rand/v2"
	"testing"
)

func TestHeapKeepsTheLeastOnTop(t *testing.T) {
	type item struct {
		key  int
		slot Slot[item]
	}
	random := rand.New(rand.NewPCG(1, 2))
	items := make([]item, 20)
	members := map[*item]bool{}
	h := NewHeap(func(a, b *item) bool { return a.key < b.key })
	for range 2000 {
		it := &items[random.IntN(len(items))]
		if random.IntN(3) == 0 {
			h.Remove(&it.slot)
			delete(members, it)
		} else {
			it.key = random.IntN(100)
			h.Put(&it.slot, it)
			members[it] = true
		}
		if h.Len() != len(members) {
			t.Fatalf("%d items, want %d", h.Len(), len(members))
		}
		for other := range h.All {
			if !members[other] || other.key < h.Top().key {
				t.Fatalf("%d is on top of %d (a member: %t)", h.Top().key, other.key, members[other])
			}
		}
	}
}
