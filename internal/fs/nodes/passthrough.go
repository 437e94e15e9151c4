package nodes

import "slices"

// A mapping of a file in passthrough holds the cache file and the kernel's inode, but not the descriptor. So the mount gets the
// last close while the mapping still exists, and any node that has ever been passed through may be mapped for as long as the
// kernel holds it.

// NotePassedThrough notes that n may be mapped from now on. It needs no path lock.
func (t *Table) NotePassedThrough(n *Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.mayBeMapped(n) {
		t.passedThrough[n.ino] = append(t.passedThrough[n.ino], n)
		t.markUnrecorded(n)
	}
}

// MayBeMapped returns the nodes of a file that have been passed through: n itself, and those that Retire has replaced.
func (t *Table) MayBeMapped(n *Node) []*Node {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Clone(t.passedThrough[n.ino])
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

// The methods below require Table.mu.

func (t *Table) mayBeMapped(n *Node) bool { return slices.Contains(t.passedThrough[n.ino], n) }

func (t *Table) forgetPassthrough(n *Node) {
	left := slices.DeleteFunc(t.passedThrough[n.ino], func(other *Node) bool { return other == n })
	if len(left) == 0 {
		delete(t.passedThrough, n.ino)
	} else {
		t.passedThrough[n.ino] = left
	}
}
