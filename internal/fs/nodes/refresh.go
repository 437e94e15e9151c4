package nodes

import (
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// The methods here are called after a command has refreshed the index, starting at the stamp since. They expire what the kernel
// holds and the index does not confirm. Unlike Changed, they leave the index alone, so the next access needs no request, and the
// readers of unchanged files notice nothing.

// NameRefreshed checks the one name in dir that a lookup has found.
func (t *Table) NameRefreshed(v *volume.Volume, dir string, found index.Found, since index.Stamp) *notify.Ticket {
	t.mu.Lock()
	defer t.mu.Unlock()
	x := expiry{Table: t, at: t.opts.Index.Stamp()}
	parent := t.findDir(v, dir)
	if parent != nil {
		x.unlessConfirmed(parent, found.Name, since)
	}
	if parent != nil && found.Contradicts {
		parent.dir.changedAt = x.at
		t.namesDiffer(parent, max(found.Mtime, found.Newest))
	}
	return t.kernel.Post(x.notices...)
}

// TreeRefreshed checks all that lies under dir.
func (t *Table) TreeRefreshed(v *volume.Volume, dir string, since index.Stamp) *notify.Ticket {
	t.mu.Lock()
	defer t.mu.Unlock()
	x := expiry{Table: t}
	top := t.findDir(v, dir)
	if top == nil {
		return t.kernel.Post()
	}
	top.walk(func(n *Node) {
		if n.dir == nil {
			return
		}
		n.dir.changedAt = max(n.dir.changedAt, since)
		x.queue(notify.Content, n)
		for name := range n.dir.children {
			x.unlessConfirmed(n, name, since)
		}
		for name := range n.dir.absent {
			x.unlessConfirmed(n, name, since)
		}
	})
	return t.kernel.Post(x.notices...)
}

// unlessConfirmed expires a name, unless the index has confirmed it since the stamp. It requires Table.mu.
func (x *expiry) unlessConfirmed(parent *Node, name string, since index.Stamp) {
	d := parent.dir
	e, known := d.volume.Tree.Peek(d.path, name)
	child := d.children[name]
	_, heldAbsent := d.absent[name]
	recent := known && e.Fetched > since
	switch {
	case child == nil && heldAbsent && (!recent || e.Kind != index.Absent):
		x.absence(parent, name)
	case child != nil && child.fetched < since && (!recent || !child.matches(e)):
		x.node(child)
		x.queue(notify.Attributes, child)
	}
}

// matches reports whether e describes the node's object. It requires Table.mu.
func (n *Node) matches(e index.Entry) bool {
	return n.kind == e.Kind && (n.dir != nil || n.attrs.Covers(e.Version) && n.attrs.Mtime == e.Mtime)
}
