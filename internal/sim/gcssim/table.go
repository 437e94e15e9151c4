package gcssim

import (
	"slices"
	"strings"
)

// afterAll sorts after any name's next byte, since no UTF-8 text holds 0xff.
const afterAll = "\xff"

// table is a map whose keys are sorted on demand, so that filling it costs no sorting.
type table[V any] struct {
	values   map[string]V
	names    []string
	unsorted bool
}

func (t *table[V]) has(name string) bool {
	_, ok := t.values[name]
	return ok
}

func (t *table[V]) set(name string, v V) {
	if t.values == nil {
		t.values = map[string]V{}
	}
	if !t.has(name) {
		t.unsorted = t.unsorted || len(t.names) > 0 && name < t.names[len(t.names)-1]
		t.names = append(t.names, name)
	}
	t.values[name] = v
}

func (t *table[V]) remove(name string) {
	if i, found := slices.BinarySearch(t.ordered(), name); found {
		t.names = slices.Delete(t.names, i, i+1)
		delete(t.values, name)
	}
}

func (t *table[V]) ordered() []string {
	if t.unsorted {
		slices.Sort(t.names)
		t.unsorted = false
	}
	return t.names
}

// under returns the names that start with prefix. The slice is valid until the next change.
func (t *table[V]) under(prefix string) []string {
	return before(from(t.ordered(), prefix), prefix+afterAll)
}

// take removes the names that start with prefix and returns their values by what follows it.
func (t *table[V]) take(prefix string) map[string]V {
	taken := map[string]V{}
	for _, name := range t.under(prefix) {
		taken[name[len(prefix):]] = t.values[name]
		delete(t.values, name)
	}
	t.names = slices.DeleteFunc(t.names, func(name string) bool { return strings.HasPrefix(name, prefix) })
	return taken
}

// from drops the sorted names that precede first.
func from(names []string, first string) []string {
	i, _ := slices.BinarySearch(names, first)
	return names[i:]
}

// before keeps the sorted names that precede end. An empty end keeps all.
func before(names []string, end string) []string {
	if end == "" {
		return names
	}
	i, _ := slices.BinarySearch(names, end)
	return names[:i]
}
