package index

import (
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/format"
)

// watch is what happened to a directory since a request about it was sent.
type watch struct {
	changed map[string]Entry // by this mount
	voidAt  Stamp            // what was known was thrown away then, so no earlier answer may be kept
	spoilt  bool             // a name was evicted, so a listing leaves the directory incomplete
}

func (w *watch) void() bool { return w.voidAt != 0 }

// watch, unwatch and spoilListings require Cache.mu.

func (t *Tree) watch(dir string) *watch {
	w := &watch{}
	t.watches[dir] = append(t.watches[dir], w)
	return w
}

func (t *Tree) unwatch(dir string, w *watch) {
	rest := slices.DeleteFunc(t.watches[dir], func(other *watch) bool { return other == w })
	if t.watches[dir] = rest; len(rest) == 0 {
		delete(t.watches, dir)
	}
}

func (t *Tree) spoilListings(dir string) {
	for _, w := range t.watches[dir] {
		w.spoilt = true
	}
}

// Put records a change that this mount has made in the bucket. Absent is a removal.
func (t *Tree) Put(dir, name string, s Stat) Entry {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.trim()
	e := Entry{Name: name, Fetched: t.Stamp(), Stat: s}
	t.changes++
	t.walk.discard(dir)
	for _, w := range t.watches[dir] {
		if w.changed == nil {
			w.changed = map[string]Entry{}
		}
		w.changed[name] = e
	}
	d := t.dir(dir)
	if s.Kind == Absent {
		d.shedAbsent(name)
	}
	if d.put(e) == Absent && s.Kind != Absent {
		d.created.add(e.Fetched)
	}
	return e
}

// KnowEmpty records that this mount made dir at a stamp, and so knows all of it, unless objects
// without a placeholder may have been hidden there.
func (t *Tree) KnowEmpty(dir string, made Stamp) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.forgetDir(dir); t.opts.ImplicitDirs || t.hierarchical {
		t.dir(dir).listed = made
		t.trim()
	}
}

// RemoveDir records that this mount has removed or renamed a directory. A file that it shadowed
// gets its own name back, and then the result is true.
func (t *Tree) RemoveDir(dir, name string) (unshadowed bool) {
	shadow, known := t.Peek(dir, name+format.ShadowSuffix)
	t.mu.Lock()
	t.forgetDir(dir + name + "/")
	t.mu.Unlock()
	t.Put(dir, name, Stat{})
	if unshadowed = known && shadow.Kind != Absent; unshadowed {
		t.Forget(dir, name)
		t.Forget(dir, name+format.ShadowSuffix)
	}
	return unshadowed
}

// Forget makes the next lookup of a name, and the next listing of its directory, ask the bucket.
func (t *Tree) Forget(dir, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.void(dir)
	if d := t.dirs[dir]; d != nil {
		c, _, _ := d.locate(name)
		d.removeIf(d.chunks[c], func(r record) bool { return r.name == name })
		d.listed = 0
	}
}

// ForgetTree drops all that is known of what lies under dir.
func (t *Tree) ForgetTree(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var paths []string
	for path := range t.dirs {
		if strings.HasPrefix(path, dir) {
			paths = append(paths, path)
		}
	}
	for path := range t.watches {
		if strings.HasPrefix(path, dir) {
			paths = append(paths, path)
		}
	}
	for path := range t.walk.listed {
		if strings.HasPrefix(path, dir) {
			paths = append(paths, path)
		}
	}
	for _, path := range paths {
		t.forgetDir(path)
	}
}

func (t *Tree) forgetDir(dir string) {
	t.void(dir)
	if d := t.dirs[dir]; d != nil {
		d.dropAll()
	}
}

func (t *Tree) void(dir string) {
	t.changes++
	t.walk.discard(dir)
	for _, w := range t.watches[dir] {
		w.voidAt = t.Stamp()
	}
}
