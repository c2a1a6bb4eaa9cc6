// Package bounded is a map that forgets its oldest entry when it is full.
package bounded

import (
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/internal/list"
)

// A Map is safe for concurrent use. Reading an empty one takes no lock.
type Map[K comparable, V any] struct {
	capacity int
	filled   atomic.Bool // there is at least one entry

	mu      sync.RWMutex
	entries map[K]*entry[K, V]
	byAge   list.List[entry[K, V]] // oldest first
}

type entry[K comparable, V any] struct {
	key   K
	value V
	node  list.Node[entry[K, V]]
}

// New returns an empty map that holds at most capacity entries.
func New[K comparable, V any](capacity int) *Map[K, V] {
	return &Map[K, V]{capacity: capacity, entries: map[K]*entry[K, V]{}}
}

// Get returns the value for key, and whether there is one.
func (m *Map[K, V]) Get(key K) (value V, ok bool) {
	if !m.filled.Load() {
		return value, false
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	e, ok := m.entries[key]
	if !ok {
		return value, false
	}
	return e.value, true
}

// Put sets the value for key, which becomes the newest entry.
func (m *Map[K, V]) Put(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.remove(key)
	e := &entry[K, V]{key: key, value: value}
	m.entries[key] = e
	m.byAge.PushBack(&e.node, e)
	if len(m.entries) > m.capacity {
		m.remove(m.byAge.Front().key)
	}
	m.filled.Store(true)
}

// Delete removes the entry for key, if there is one.
func (m *Map[K, V]) Delete(key K) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.remove(key)
	m.filled.Store(len(m.entries) > 0)
}

func (m *Map[K, V]) remove(key K) {
	if e, ok := m.entries[key]; ok {
		delete(m.entries, key)
		m.byAge.Remove(&e.node)
	}
}

// All yields the entries, oldest first. The loop must not change the map.
func (m *Map[K, V]) All(yield func(K, V) bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for e := range m.byAge.All {
		if !yield(e.key, e.value) {
			return
		}
	}
}
