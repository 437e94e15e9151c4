package nodes

import (
	"context"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// BeginMove says that this mount is about to rename, remove or replace the objects of some nodes, of which
// any may be nil. Until end is called, those objects may be missing from the bucket.
func (t *Table) BeginMove(moved ...*Node) (end func()) {
	done := make(chan struct{})
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, n := range moved {
		t.moving[n] = append(t.moving[n], done)
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		for _, n := range moved {
			t.moving[n] = slices.DeleteFunc(t.moving[n], func(other chan struct{}) bool { return other == done })
			if len(t.moving[n]) == 0 {
				delete(t.moving, n)
			}
		}
		close(done)
	}
}

// MovesOf returns a channel for each move of n itself that is under way. Each is closed when its move ends.
func (t *Table) MovesOf(n *Node) []chan struct{} {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Clone(t.moving[n])
}

// moveOf returns the channel of a move of n or of a directory above it, or nil. It requires any shard.
func (t *Table) moveOf(n *Node) chan struct{} {
	for ; n != nil && len(t.moving) > 0; n = n.parent() {
		if moves := t.moving[n]; len(moves) > 0 {
			return moves[0]
		}
	}
	return nil
}

// ViewAtRest waits until this mount is not moving n, and returns its View.
func (t *Table) ViewAtRest(ctx context.Context, n *Node) (View, error) {
	for {
		s := t.readLock(n)
		v, done := t.view(n), t.moveOf(n)
		s.RUnlock()
		if done == nil {
			return v, nil
		}
		select {
		case <-done:
		case <-ctx.Done():
			return v, ctx.Err()
		}
	}
}

// FileMoved updates the table after the rename of a file. If the file has never been stored, moved is nil, and replaced is the
// version under the new name that its first commit is to replace.
func (t *Table) FileMoved(n, to *Node, name string, moved *bucket.Object, replaced bucket.VersionID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.removeFromIndex(n)
	t.rename(n, to, name)
	if moved == nil {
		n.attrs.VersionID = replaced
		return
	}
	e := t.putInIndex(to, name, t.opts.Index.StatOf(moved))
	if t.dirty(n) { // Its owner and attributes are newer.
		e.Extra = n.attrs.Extra
	}
	t.carryOver(n, e)
}

// Move is what became of one object when its directory was renamed.
type Move struct {
	From     bucket.Version
	To       bucket.VersionID // This is the new version, or 0 if the object has not moved.
	Presumed bool             // It has the same meaning as in bucket.Object.
}

// DirMoved updates the table after the rename of a directory. The keys of moves are the objects' old names.
func (t *Table) DirMoved(top, to *Node, name string, moves map[string]*Move) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, oldPath, newPath := top.dir.volume, top.dir.path, to.dir.path+name+"/"
	top.walk(func(n *Node) {
		switch m := moves[n.path()]; {
		case n.dir != nil:
			t.inodes.vacate(n)
		case m != nil && m.From.VersionID == n.attrs.VersionID:
			n.attrs.VersionID = m.To
		default:
			n.fetched = 0
		}
	})
	for n, path := range t.copies {
		if m := moves[path]; m != nil && n.volume() == v {
			t.copies[n], n.attrs.VersionID = newPath+strings.TrimPrefix(path, oldPath), m.To
			n.object.Store(nil)
			t.markUnrecorded(n)
		}
	}
	v.Tree.ForgetTree(oldPath)
	v.Tree.ForgetTree(newPath)
	t.removeFromIndex(top)
	t.rename(top, to, name)
	top.fetched = t.putInIndex(to, name, top.entry().Stat).Fetched

	x := expiry{Table: t, at: t.opts.Index.Stamp()}
	top.walk(func(n *Node) {
		n.object.Store(nil)
		t.markUnrecorded(n)
		if n.dir != nil {
			n.dir.path = newPath + strings.TrimPrefix(n.dir.path, oldPath)
			n.dir.movedAt = x.at
			x.allAbsences(n) // A lookup may have missed a name while it moved.
		}
	})
	t.kernel.Post(x.notices...)
	for rest, names := range t.emptied.takeUnder(dirKey{v, oldPath}) {
		for name := range names {
			t.emptied.add(dirKey{v, newPath + rest}, name, t.opts.Index.Stamp())
		}
	}
	t.keepIfEmptied(top)
}

// rename requires Table.mu.
func (t *Table) rename(n, to *Node, name string) {
	t.detach(n)
	t.attach(n, to, name)
	to.dir.changedAt = t.opts.Index.Stamp()
	t.touch(to)
}

// FilesUnder returns the versions of the stored files that the kernel holds under a directory, by their objects' names.
func (t *Table) FilesUnder(top *Node) map[string]bucket.Version {
	t.mu.RLock()
	defer t.mu.RUnlock()
	files := map[string]bucket.Version{}
	top.walk(func(n *Node) {
		if n.kind != index.Dir && n.attrs.VersionID != 0 {
			files[n.path()] = n.attrs.Version
		}
	})
	for n, path := range t.copies {
		if n.volume() == top.dir.volume && strings.HasPrefix(path, top.dir.path) {
			files[path] = n.attrs.Version
		}
	}
	return files
}
