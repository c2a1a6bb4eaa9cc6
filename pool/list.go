package pool

// A list is a doubly linked list whose nodes live inside its items, so that
// adding and removing cost no allocation or search.
type list[T any] struct {
	head, tail *node[T]
	len        int
}

type node[T any] struct {
	prev, next *node[T]
	item       *T
}

func (l *list[T]) pushBack(n *node[T], item *T) {
	*n = node[T]{prev: l.tail, item: item}
	if l.tail != nil {
		l.tail.next = n
	} else {
		l.head = n
	}
	l.tail = n
	l.len++
}

func (l *list[T]) pushFront(n *node[T], item *T) {
	*n = node[T]{next: l.head, item: item}
	if l.head != nil {
		l.head.prev = n
	} else {
		l.tail = n
	}
	l.head = n
	l.len++
}

func (l *list[T]) remove(n *node[T]) {
	if n.prev != nil {
		n.prev.next = n.next
	} else {
		l.head = n.next
	}
	if n.next != nil {
		n.next.prev = n.prev
	} else {
		l.tail = n.prev
	}
	*n = node[T]{}
	l.len--
}

// get returns the item of a node that may be nil.
func (n *node[T]) get() *T {
	if n == nil {
		return nil
	}
	return n.item
}

func (l *list[T]) front() *T { return l.head.get() }
func (l *list[T]) back() *T  { return l.tail.get() }

// all yields the items from the front. The loop may remove the current one.
func (l *list[T]) all(yield func(*T) bool) {
	for n := l.head; n != nil; {
		item, next := n.item, n.next
		if !yield(item) {
			return
		}
		n = next
	}
}
