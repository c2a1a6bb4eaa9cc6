package bounded

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestMapForgetsTheOldest(t *testing.T) {
	m := New[string, int](2)
	check := func(want map[string]int) {
		t.Helper()
		got := map[string]int{}
		for _, key := range []string{"a", "b", "c"} {
			if value, ok := m.Get(key); ok {
				got[key] = value
			}
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Fatalf("entries (-want +got):\n%s", diff)
		}
	}
	check(map[string]int{})
	m.Put("a", 1)
	m.Put("b", 2)
	m.Put("a", 3)
	check(map[string]int{"a": 3, "b": 2})
	m.Put("c", 4)
	check(map[string]int{"a": 3, "c": 4})
	m.Delete("a")
	m.Delete("b")
	check(map[string]int{"c": 4})
	m.Delete("c")
	check(map[string]int{})
}
