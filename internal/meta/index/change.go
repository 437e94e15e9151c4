package index

import (
	"maps"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// watch is what has happened to a directory since a request about it was sent.
type watch struct {
	changed       map[string]Entry // This mount has changed these names.
	invalidatedAt Stamp            // No answer that was asked for before this may be kept.
	evicted       bool             // Some of its names were evicted, so a listing cannot be replayed.
}

func (w *watch) invalidated() bool { return w.invalidatedAt != 0 }

func (w *watch) unchanged() bool { return !w.invalidated() && len(w.changed) == 0 }

// The unexported methods in this file require Cache.mu.

func (t *Tree) watch(dir string) *watch {
	w := &watch{}
	t.watches[dir] = append(t.watches[dir], w)
	return w
}

func (t *Tree) unwatch(dir string, w *watch) {
	t.watches[dir] = slices.DeleteFunc(t.watches[dir], func(other *watch) bool { return other == w })
	if len(t.watches[dir]) == 0 {
		delete(t.watches, dir)
	}
}

func (t *Tree) noteEviction(dir string) {
	for _, w := range t.watches[dir] {
		w.evicted = true
	}
}

// Put records a change that this mount has made in the bucket. Absent is a removal.
func (t *Tree) Put(dir, name string, s Stat) Entry {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.trim()
	e := Entry{Name: name, Fetched: t.Stamp(), Stat: s}
	t.noteChange(dir)
	if s.VersionID != 0 && !s.Appendable { // Other clients may add to an appendable object under the same version.
		t.own.Add(write{dir, name, s.VersionID}.key(), struct{}{})
	}
	for _, w := range t.watches[dir] {
		if w.changed == nil {
			w.changed = map[string]Entry{}
		}
		w.changed[name] = e
	}
	d := t.dir(dir)
	if s.Kind == Absent {
		d.dropExpiredAbsences(name)
	}
	was := d.put(e)
	if was == Absent && s.Kind != Absent {
		d.ownNames++
	}
	return e
}

// AddChecksum completes the entry of a file that was listed without one.
func (t *Tree) AddChecksum(dir, name string, v bucket.Version) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, complete := t.peek(dir, name)
	if complete && e.VersionID == v.VersionID {
		e.Version = v
		t.dir(dir).put(e)
	}
}

// RemoveDir records that this mount has removed or renamed a directory. It reports whether the
// directory shadowed a file, which now gets its own name back.
func (t *Tree) RemoveDir(dir, name string) (shadowedFile bool) {
	shadow, known := t.Peek(dir, name+format.ShadowSuffix)
	t.mu.Lock()
	t.forgetDir(dir + name + "/")
	t.mu.Unlock()
	t.Put(dir, name, Stat{})
	return known && shadow.Kind != Absent
}

// Forget makes the next lookup of a name, and the next listing of its directory, ask the bucket.
func (t *Tree) Forget(dir, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.invalidate(dir)
	if d := t.dirs[dir]; d != nil {
		c, _, _ := d.locate(name)
		d.removeIf(d.chunks[c], func(r record) bool { return r.name == name })
		d.listed, d.whole = 0, 0
	}
}

// ForgetDir drops all that is known of the names in dir, but not of what lies deeper.
func (t *Tree) ForgetDir(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgetDir(dir)
}

// ForgetTree drops all that is known of what lies under dir.
func (t *Tree) ForgetTree(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.changes++ // A probe under way may tell of directories that nothing is known of yet.
	paths := slices.Collect(maps.Keys(t.dirs))
	paths = slices.AppendSeq(paths, maps.Keys(t.watches))
	paths = slices.AppendSeq(paths, maps.Keys(t.latest))
	for _, path := range paths {
		if strings.HasPrefix(path, dir) {
			t.forgetDir(path)
		}
	}
}

func (t *Tree) forgetDir(dir string) {
	t.invalidate(dir)
	if d := t.dirs[dir]; d != nil {
		d.evictAll()
	}
}

func (t *Tree) invalidate(dir string) {
	t.noteChange(dir)
	for _, w := range t.watches[dir] {
		w.invalidatedAt = t.Stamp()
	}
}

// noteChange stops new readers from sharing the listings of dir that have already begun.
func (t *Tree) noteChange(dir string) {
	t.changes++
	t.walk.discard(dir)
	delete(t.latest, dir)
}
