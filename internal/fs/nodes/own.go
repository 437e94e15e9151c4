package nodes

import (
	"cmp"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// The exported methods here apply what this mount has done or learnt. The caller holds the locks of the paths that changed.

// Made gives a node to a directory, symlink or empty file that is now in the bucket.
func (t *Table) Made(parent *Node, name string, s index.Stat) Info {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.add(parent, t.putInIndex(parent, name, s))
	if n.dir != nil {
		n.dir.volume.Tree.MadeDir(n.dir.path)
		n.dir.time = dirTime{shown: cmp.Or(s.Mtime, t.now())}
	}
	t.touch(parent)
	return t.hold(n)
}

// MadeBy shows a user as the owner of what they have just made, since the kernel lets only the owner set its mode and times. It
// needs no path lock.
func (t *Table) MadeBy(n *Node, uid uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.creators.Add(n.ino, uid)
	t.markUnrecorded(n)
}

// Created gives a node to a file that is not in the bucket yet. It needs no path lock.
func (t *Table) Created(parent *Node, name string, extra *index.Extra, newDraft func(*Node) Draft) Info {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.add(parent, index.Entry{Name: name, Stat: index.Stat{Kind: index.File, Attrs: index.Attrs{Extra: extra}}})
	t.drafts[n] = newDraft(n)
	parent.dir.changedAt = t.opts.Index.Stamp()
	t.touch(parent)
	return t.hold(n)
}

// SetDraft says that a file is open for writing or, with nil, that it no longer is.
func (t *Table) SetDraft(n *Node, draft Draft) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.object.Store(nil)
	if draft == nil {
		delete(t.drafts, n)
	} else {
		t.drafts[n] = draft
	}
}

// Stored gives a node the object that a commit or a change of metadata has made.
func (t *Table) Stored(n *Node, s index.Stat) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.carryOver(n, t.putInIndex(n.parent(), n.name, s))
	if n.attached() {
		return
	}
	// The node had been disowned, but the bucket now holds this file after all.
	if n.parent().dir.children[n.name] == nil {
		t.attach(n, n.parent(), n.name)
	}
	n.fate = Live
	t.kernel.Post(nameNotice(n))
}

// VersionStored gives a name the version that the bucket has made of the one in c, which a write-back queue has shown.
// It does nothing unless show, which it calls with the table locked, reports true.
func (t *Table) VersionStored(c Change, s index.Stat, show func() bool) (shown bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	shown = show()
	if !shown {
		return false
	}
	parent, name := t.findDir(c.Volume, c.Dir), c.Name
	known, _ := c.Volume.Tree.Peek(c.Dir, name)
	if n := childOf(parent, name); s.Kind != index.Dir && (known.Kind == index.Dir || n != nil && n.IsDir()) {
		name += format.ShadowSuffix
	}
	e := c.Volume.Tree.Put(c.Dir, strings.Clone(name), s)
	if parent == nil {
		return true
	}
	parent.dir.changedAt = t.opts.Index.Stamp()
	switch n := parent.dir.children[name]; {
	case n == nil && s.Kind != index.Dir:
		t.inodes.kept.Add(naturalIno(parent.dir, name, s.Kind, s.VersionID), t.inodes.get(naturalIno(parent.dir, name, s.Kind, c.VersionID)))
	case n != nil && (n.attrs.VersionID == c.VersionID || n.IsDir()):
		attrs := n.attrs
		attrs.VersionID = s.VersionID
		t.update(n, e.Fetched, attrs)
	}
	return true
}

// Annotated sets the owner and extended attributes that a file's next commit will store.
func (t *Table) Annotated(n *Node, extra *index.Extra) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.attrs.Extra = extra
	t.markUnrecorded(n)
}

// Confirmed notes that the bucket had s under the name of n at a stamp. It does nothing if n has another version by now or s has
// grown, and needs no path lock.
func (t *Table) Confirmed(n *Node, s index.Stat, at index.Stamp) {
	locked := t.lock(n)
	defer t.unlock(locked)
	if n.attrs.Covers(s.Version) && n.kind == s.Kind && at > n.fetched && !t.dirty(n) {
		t.update(n, at, s.Attrs)
	}
}

// Checksummed adds the checksum to a version that came from a listing. It needs no path lock.
func (t *Table) Checksummed(n *Node, v bucket.Version) {
	s := t.lock(n)
	defer t.unlock(s)
	if attrs := n.attrs; attrs.VersionID == v.VersionID {
		attrs.Version = v
		t.update(n, n.fetched, attrs)
		n.volume().Tree.AddChecksum(n.parent().dir.path, n.name, v)
	}
}

// Removed takes the name from a file or directory that this mount has deleted.
func (t *Table) Removed(n *Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.removeFromIndex(n)
	t.detach(n)
	if n.dir != nil { // The next directory of that name has the same inode number.
		t.creators.Remove(n.ino)
	}
}

// MarkUnlinked is called after Removed, or after the rename that replaced n. Its readers go on with standIn, unless that is nil.
func (t *Table) MarkUnlinked(n *Node, standIn *bucket.Object) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.fate = Unlinked
	n.object.Store(nil)
	if standIn != nil {
		t.copies[n], n.attrs.Version = standIn.Name, standIn.Version
	}
	t.markUnrecorded(n)
}

// DropCopy forgets the temporary copy of an unlinked file.
func (t *Table) DropCopy(n *Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.copies, n)
	n.object.Store(nil)
	t.markUnrecorded(n)
}

// The methods below require Table.mu.

// putInIndex tells the index of a name that this mount has put in the bucket.
func (t *Table) putInIndex(parent *Node, name string, s index.Stat) index.Entry {
	d := parent.dir
	e := d.volume.Tree.Put(d.path, strings.Clone(name), s)
	d.changedAt = t.opts.Index.Stamp()
	// A directory without a placeholder exists again as soon as it holds an object.
	for n := parent; !n.isTop(); n = n.parent() {
		tree, above := n.dir.volume.Tree, n.parent().dir
		known, complete := tree.Peek(above.path, n.name)
		if complete && known.Kind == index.Absent || above.children[n.name] == nil {
			tree.Put(above.path, n.name, tree.DirStat(nil))
			above.changedAt = t.opts.Index.Stamp()
		}
		if above.children[n.name] == nil && n.lookups.Load() > 0 {
			t.attach(n, n.parent(), n.name)
			t.kernel.Post(n.parent().fileNameNotice(n.name))
		}
	}
	return e
}

// carryOver gives n the object that this mount's change has left. If another client has meanwhile turned a
// symlink into a file or the reverse, by editing its metadata, the name is to get a new node.
func (t *Table) carryOver(n *Node, e index.Entry) {
	if e.Kind == n.kind {
		t.update(n, e.Fetched, e.Attrs)
		return
	}
	e.Extra = n.attrs.Extra
	t.update(n, 0, e.Attrs)
	t.kernel.Post(nameNotice(n))
}

// removeFromIndex tells the index that this mount has taken the name of n out of the bucket.
func (t *Table) removeFromIndex(n *Node) {
	parent, tree := n.parent(), n.volume().Tree
	if n.dir == nil {
		tree.Put(parent.dir.path, n.name, index.Stat{})
	} else {
		t.emptied.remove(parent.dir.key(), n.name)
		shadowedFile := tree.RemoveDir(parent.dir.path, n.name)
		if shadowedFile {
			tree.Forget(parent.dir.path, n.name)
			t.kernel.Post(parent.fileNameNotice(n.name))
			t.changed(ChangeIn(parent, n.name+format.ShadowSuffix, OneName))
		}
	}
	parent.dir.changedAt = t.opts.Index.Stamp()
	t.touch(parent)
	t.keepIfEmptied(parent)
}

// keepIfEmptied lets dir and those above it stay although they may have lost their last object.
func (t *Table) keepIfEmptied(dir *Node) {
	if !t.caches.ImplicitDirs || dir.dir.volume.Folders {
		return
	}
	at := t.opts.Index.Stamp()
	for n := dir; !n.isTop() && n.attrs.VersionID == 0; n = n.parent() {
		t.emptied.add(n.parent().dir.key(), n.name, at)
	}
}
