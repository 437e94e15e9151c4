package nodes

import "slices"

// A mapping of a file in passthrough holds the cache file and the kernel's inode, but not the descriptor. So the mount gets the
// last close while the mapping still exists, and any node that has ever been passed through may be mapped for as long as the
// kernel holds it.

// NotePassedThrough notes that n may be mapped from now on. It needs no path lock.
func (t *Table) NotePassedThrough(n *Node) {
	s := t.lock(n)
	defer t.unlock(s)
	if !t.mayBeMapped(n) {
		t.addPassthrough(n)
		t.markUnrecorded(n)
	}
}

// MayBeMapped returns the nodes of a file that have been passed through: n itself, and those that Retire has replaced.
// The caller must not change the slice.
func (t *Table) MayBeMapped(n *Node) []*Node {
	passed, _ := t.passedThrough.Get(n.ino)
	return passed
}

// Retire gives the name of n a new node with the same inode number. It needs no path lock.
func (t *Table) Retire(n *Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n.attached() {
		t.inodes.remember(n)
		t.detach(n)
	}
}

// The methods below require the shard of n.

func (t *Table) mayBeMapped(n *Node) bool { return slices.Contains(t.MayBeMapped(n), n) }

func (t *Table) addPassthrough(n *Node) {
	t.passedThrough.Update(n.ino, func(passed []*Node) ([]*Node, bool) { return append(slices.Clip(passed), n), true })
}

func (t *Table) forgetPassthrough(n *Node) {
	t.passedThrough.Update(n.ino, func(passed []*Node) ([]*Node, bool) {
		left := slices.DeleteFunc(slices.Clone(passed), func(other *Node) bool { return other == n })
		return left, len(left) > 0
	})
}
