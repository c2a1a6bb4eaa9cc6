// Package list has a doubly linked list and a heap whose nodes live inside
// their items, so that adding and removing cost no allocation or search.
package list

// A List is empty when zero. It is not safe for concurrent use.
type List[T any] struct {
	head, tail *Node[T]
	len        int
}

// A Node is an item's place in one list at a time.
type Node[T any] struct {
	prev, next *Node[T]
	item       *T
}

// Listed reports whether n is in a list.
func (n *Node[T]) Listed() bool { return n.item != nil }

// Prev returns the item before the one that holds n, or nil.
func (n *Node[T]) Prev() *T { return n.prev.get() }

// Len returns the number of items.
func (l *List[T]) Len() int { return l.len }

// Front returns the first item, or nil.
func (l *List[T]) Front() *T { return l.head.get() }

// Back returns the last item, or nil.
func (l *List[T]) Back() *T { return l.tail.get() }

func (n *Node[T]) get() *T {
	if n == nil {
		return nil
	}
	return n.item
}

// PushBack adds item, which holds n, at the end.
func (l *List[T]) PushBack(n *Node[T], item *T) { l.insert(n, item, l.tail, nil) }

// PushFront adds item, which holds n, at the start.
func (l *List[T]) PushFront(n *Node[T], item *T) { l.insert(n, item, nil, l.head) }

func (l *List[T]) insert(n *Node[T], item *T, prev, next *Node[T]) {
	n.item = item
	l.link(prev, n)
	l.link(n, next)
	l.len++
}

// Remove takes out the item that holds n, which must be in l.
func (l *List[T]) Remove(n *Node[T]) {
	l.link(n.prev, n.next)
	*n = Node[T]{}
	l.len--
}

// link makes next follow prev. Nil stands for an end of the list.
func (l *List[T]) link(prev, next *Node[T]) {
	if prev == nil {
		l.head = next
	} else {
		prev.next = next
	}
	if next == nil {
		l.tail = prev
	} else {
		next.prev = prev
	}
}

// All yields the items from the front. The loop may remove the current one.
func (l *List[T]) All(yield func(*T) bool) {
	for n := l.head; n != nil; {
		next := n.next
		if !yield(n.item) {
			return
		}
		n = next
	}
}
