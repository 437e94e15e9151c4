package e2e

import (
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
)

type kind int

const (
	isFile kind = iota
	isDir
	isLink
)

// inode is a file of the model. Its data is replaced, never changed in place.
type inode struct {
	kind     kind
	data     []byte // or a symlink's target
	implicit bool   // a directory without a placeholder
	stored   bool   // it has been in the bucket
	dirty    bool
	changed  bool // by this process, whose close therefore commits it
	blank    bool // it has only been created or emptied
	weights  bool // it has been opened for reading under the name of a model
	orphan   bool // another client has replaced its object
	writers  int
}

// tree is what docs/semantics.md promises: the files as the mount must show them, the objects that
// the bucket must hold, and the names about which the mount may be out of date.
type tree struct {
	nodes   map[string]*inode // by path; the root is "."
	objects map[string][]byte // of files and symlinks
	// earlier holds the former contents of names that another client has changed since the last refresh.
	earlier map[string][][]byte
	// unsure holds those of them that may seem to exist or not.
	unsure map[string]bool
}

func newTree() *tree {
	return &tree{nodes: map[string]*inode{".": {kind: isDir}}, objects: map[string][]byte{}, earlier: map[string][][]byte{}, unsure: map[string]bool{}}
}

func within(name, dir string) bool {
	return dir == "." || name == dir || strings.HasPrefix(name, dir+"/")
}

func (t *tree) paths(wanted func(string, *inode) bool) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(t.nodes)) {
		if wanted(name, t.nodes[name]) {
			names = append(names, name)
		}
	}
	return names
}

func (t *tree) children(dir string) []string {
	return t.paths(func(name string, _ *inode) bool { return name != "." && path.Dir(name) == dir })
}

func (t *tree) pathOf(n *inode) (string, bool) {
	names := t.paths(func(_ string, other *inode) bool { return other == n })
	return strings.Join(names, ""), len(names) > 0
}

// reachable reports whether the mount is sure to know that name exists, or that it does not.
func (t *tree) reachable(name string) bool {
	return !slices.ContainsFunc(slices.Collect(maps.Keys(t.unsure)), func(other string) bool { return within(name, other) })
}

// settled reports whether the mount is up to date about all that is under name.
func (t *tree) settled(name string) bool {
	return t.reachable(name) && !slices.ContainsFunc(slices.Collect(maps.Keys(t.earlier)), func(other string) bool { return within(other, name) })
}

func (t *tree) commit(n *inode) {
	if name, ok := t.pathOf(n); ok && n.dirty {
		t.objects[name], n.stored, n.dirty, n.changed = n.data, true, false, false
	}
}

func (t *tree) remove(name string) {
	delete(t.nodes, name)
	delete(t.objects, name)
	delete(t.earlier, name)
}

func (t *tree) renameError(from, to string) error {
	source, target := t.nodes[from], t.nodes[to]
	switch {
	case source == nil:
		return syscall.ENOENT
	case from == to:
		return nil
	case within(to, from):
		return syscall.EINVAL
	case within(from, to):
		return syscall.ENOTEMPTY
	case target == nil:
		return nil
	case source.kind == isDir && target.kind != isDir:
		return syscall.ENOTDIR
	case source.kind != isDir && target.kind == isDir:
		return syscall.EISDIR
	case len(t.children(to)) > 0:
		return syscall.ENOTEMPTY
	}
	return nil
}

// rename leaves the target's object in the bucket until a file that has never been stored is.
func (t *tree) rename(from, to string) {
	source := t.nodes[from]
	if source.stored && from != to {
		t.commit(source)
	}
	for _, old := range t.paths(func(name string, _ *inode) bool { return within(name, from) && from != to }) {
		name, n := to+strings.TrimPrefix(old, from), t.nodes[old]
		if data, ok := t.objects[old]; ok && (n.stored || source.kind == isDir) {
			t.objects[name] = data
		}
		t.remove(old)
		t.nodes[name] = n
		delete(t.earlier, name)
	}
}

// changeOutside records that another client has written an object, or has deleted it if data is nil.
func (t *tree) changeOutside(name string, data []byte, implicitDirs bool) {
	old := t.nodes[name]
	if t.earlier[name] = append(t.earlier[name], nil); old != nil {
		old.orphan = true
		t.earlier[name] = append(t.earlier[name], old.data)
	}
	if old == nil || data == nil {
		t.unsure[name] = true
	}
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if t.nodes[dir] == nil {
			t.nodes[dir], t.unsure[dir] = &inode{kind: isDir, implicit: implicitDirs}, true
		} else if t.nodes[dir].implicit && data == nil {
			t.unsure[dir] = true
		}
	}
	if delete(t.nodes, name); data == nil {
		delete(t.objects, name)
	} else {
		t.nodes[name], t.objects[name] = &inode{data: data, stored: true}, data
	}
}

// hollow returns the directories that have no placeholder and hold nothing that keeps them.
func (t *tree) hollow() []string {
	return t.paths(func(dir string, d *inode) bool {
		return d.implicit && len(t.paths(func(name string, n *inode) bool { return within(name, dir) && !n.implicit })) == 0
	})
}

// refresh updates the tree as if every TTL had ended.
func (t *tree) refresh() {
	for _, dir := range t.hollow() {
		delete(t.nodes, dir)
	}
	clear(t.earlier)
	clear(t.unsure)
}
