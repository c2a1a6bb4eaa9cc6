package list

import "container/heap"

// A Heap keeps its least item on top. It is not safe for concurrent use.
type Heap[T any] struct {
	order order[T]
}

// A Slot is an item's place in one heap at a time.
type Slot[T any] struct {
	item  *T
	index int
}

// Listed reports whether s is in a heap.
func (s *Slot[T]) Listed() bool { return s.item != nil }

// NewHeap returns an empty heap that is ordered by less.
func NewHeap[T any](less func(a, b *T) bool) Heap[T] { return Heap[T]{order[T]{less: less}} }

// Len returns the number of items.
func (h *Heap[T]) Len() int { return len(h.order.slots) }

// Top returns the least item, or nil.
func (h *Heap[T]) Top() *T {
	if h.Len() == 0 {
		return nil
	}
	return h.order.slots[0].item
}

// Put adds item, which holds s, or moves it to where it now belongs.
func (h *Heap[T]) Put(s *Slot[T], item *T) {
	if s.Listed() {
		heap.Fix(&h.order, s.index)
		return
	}
	s.item = item
	heap.Push(&h.order, s)
}

// Remove takes out the item that holds s, if it is in the heap.
func (h *Heap[T]) Remove(s *Slot[T]) {
	if s.Listed() {
		heap.Remove(&h.order, s.index)
		s.item = nil
	}
}

// All yields the items in no particular order. The loop must not change the heap.
func (h *Heap[T]) All(yield func(*T) bool) {
	for _, s := range h.order.slots {
		if !yield(s.item) {
			return
		}
	}
}

// order implements heap.Interface.
type order[T any] struct {
	slots []*Slot[T]
	less  func(a, b *T) bool
}

func (o *order[T]) Len() int           { return len(o.slots) }
func (o *order[T]) Less(i, j int) bool { return o.less(o.slots[i].item, o.slots[j].item) }

func (o *order[T]) Swap(i, j int) {
	o.slots[i], o.slots[j] = o.slots[j], o.slots[i]
	o.slots[i].index = i
	o.slots[j].index = j
}

func (o *order[T]) Push(slot any) {
	s := slot.(*Slot[T])
	s.index = len(o.slots)
	o.slots = append(o.slots, s)
}

func (o *order[T]) Pop() any {
	last := len(o.slots) - 1
	o.slots[last] = nil
	o.slots = o.slots[:last]
	return nil
}
