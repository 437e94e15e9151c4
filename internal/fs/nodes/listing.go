package nodes

import (
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// DirView is a directory at one moment.
type DirView struct {
	Volume         *volume.Volume // It is nil for the root of a dynamic mount.
	Path           string
	Ino, ParentIno uint64
	ChangedAt      index.Stamp // A listing that began before this is out of date.
	MovedAt        index.Stamp // It has the same meaning as in View.
}

// ViewDir returns what is known of a directory.
func (t *Table) ViewDir(n *Node) DirView {
	s := t.shardBelow(n)
	s.RLock()
	defer s.RUnlock()
	v := DirView{Volume: n.dir.volume, Path: n.dir.path, Ino: n.ino, ParentIno: n.ino, ChangedAt: n.dir.changedAt, MovedAt: n.dir.movedAt}
	if n.parent() != nil {
		v.ParentIno = n.parent().ino
	}
	return v
}

// OwnNames returns, in order, the names in a directory that the bucket may not know: those of files
// with uncommitted changes, of the directories that hold such, and of directories that were emptied.
func (t *Table) OwnNames(n *Node) []string {
	t.mu.RLock()
	defer t.mu.RUnlock()
	names := slices.Collect(maps.Keys(t.emptied.names[n.dir.key()]))
	for child := range t.draftsIn(n) {
		names = append(names, child.name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// DirEntry is a name in a listing. Its Info has ID 0 unless it holds a reference.
type DirEntry struct {
	Name string
	Kind index.Kind // It is Absent if the kind is not known.
	Ino  uint64
	Info Info
}

// Batch turns many names into directory entries while the directory is locked once.
type Batch struct {
	table   *Table
	node    *Node
	lookups bool
}

// InBatch calls fill with the directory locked. With lookups, entries come with their nodes, unless the
// kernel holds far too many already.
func (t *Table) InBatch(dir *Node, lookups bool, fill func(Batch)) {
	hasEmptied := func() bool { return t.emptied.names[dir.dir.key()] != nil } // The listing may show objects in one again.
	t.changeBelow(dir, hasEmptied, func() { fill(Batch{table: t, node: dir, lookups: lookups && !t.farTooLarge()}) })
}

func (b Batch) entry(n *Node) DirEntry {
	e := DirEntry{Name: n.name, Kind: n.kind, Ino: n.ino}
	if b.lookups {
		e.Info = b.table.hold(n)
	}
	return e
}

func (b Batch) entryWithoutNode(e index.Entry) DirEntry {
	return DirEntry{Name: e.Name, Kind: e.Kind, Ino: b.table.inodes.of(b.node.dir, &e)}
}

// Own returns the entry of a bucket or of one of OwnNames, unless that is gone by now.
func (b Batch) Own(name string) (DirEntry, bool) {
	d := b.node.dir
	if n := d.children[name]; n != nil {
		return b.entry(n), true
	}
	return b.entryWithoutNode(index.Entry{Name: name, Stat: index.Stat{Kind: index.Dir}}), d.volume == nil || b.table.emptied.has(d, name)
}

// Remembered returns the entry of a name from a listing that the kernel has cached.
func (b Batch) Remembered(name string) DirEntry {
	d := b.node.dir
	if n := d.children[name]; n != nil {
		return b.entry(n)
	}
	if e, complete := d.volume.Tree.Peek(d.path, name); complete && e.Kind != index.Absent {
		return b.entryWithoutNode(e)
	}
	return DirEntry{Name: name}
}

// Listed returns the entry of a name from a listing of dir that began at a stamp, unless this mount has removed it since.
func (b Batch) Listed(listed index.Entry, dir string, started index.Stamp) (DirEntry, bool) {
	t, d := b.table, b.node.dir
	e, certain := d.recheck(listed, started)
	n := d.children[e.Name]
	switch {
	case certain && b.lookups && d.path == dir && e.Kind != index.Absent && !e.Unmeasured:
		n = t.adopt(b.node, e)
	case n != nil && n.fetched < e.Fetched && !t.dirty(n) && (n.kind != e.Kind || n.dir == nil && !n.attrs.Covers(e.Version)):
		n = nil
	}
	if n != nil {
		return b.entry(n), true
	}
	return b.entryWithoutNode(e), e.Kind != index.Absent
}

// ExistsLocally reports whether a directory would stay even if the bucket held nothing of it.
func (t *Table) ExistsLocally(n *Node) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.emptied.has(n.parent().dir, n.name) || len(t.draftsIn(n)) > 0
}
