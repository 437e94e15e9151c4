package namespace

import (
	"cmp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
)

// Node is a file, symlink or directory that the kernel knows. There may be millions, so it is small.
type Node struct {
	entry  index.Entry // Fetched is 0 if the bucket must be asked before the node is opened
	parent *Node
	dir    *directory
	// object lets the reads of a large file that nobody is changing take no lock.
	object  atomic.Pointer[content.Object]
	ino     uint64
	id      ID
	lookups uint32
}

type directory struct {
	volume   *Volume // nil for the root of a dynamic mount
	path     string
	children map[string]*Node
	// absent holds the names that the kernel has been told are missing, and when that was learnt.
	absent    map[string]index.Stamp
	listing   *kernelListing
	mtime     int64       // 0 is the time of mounting
	changedAt index.Stamp // by this mount
	emptiedAt index.Stamp // the last removal by this mount at any depth
}

// Attr is what stat shows.
type Attr struct {
	Ino            uint64
	Size, Mtime    int64
	Mode, UID, GID uint32
	Kind           index.Kind
	Unlinked       bool
}

// Info answers a lookup, and holds a reference to its node. Its ID is 0 if the name is absent.
type Info struct {
	ID    ID
	Valid time.Duration
	Attr
}

// Everything below requires Namespace.mu.

func (n *Node) attached() bool { return n.parent == nil || n.parent.dir.children[n.entry.Name] == n }

// detach leaves the node to those who have it open.
func (n *Node) detach() {
	if n.parent != nil && n.attached() {
		d := n.parent.dir
		if delete(d.children, n.entry.Name); len(d.children) == 0 {
			d.children = nil // a map never shrinks
		}
	}
}

func (n *Node) attach(parent *Node, name string) {
	if parent.dir.children == nil {
		parent.dir.children = map[string]*Node{}
	}
	n.parent, n.entry.Name = parent, name
	parent.dir.children[name] = n
}

func (n *Node) volume() *Volume {
	if n.dir != nil {
		return n.dir.volume
	}
	return n.parent.dir.volume
}

// path is the name of the node's object; a directory's ends in a slash.
func (n *Node) path() string {
	if n.dir != nil {
		return n.dir.path
	}
	return format.ObjectName(n.parent.dir.path, n.entry.Name)
}

// isTop reports whether the node is the root of the mount or of a bucket.
func (n *Node) isTop() bool { return n.parent == nil || n.parent.dir.volume == nil }

// walk visits the node and all that the kernel knows under it.
func (n *Node) walk(visit func(*Node)) {
	if visit(n); n.dir != nil {
		for _, child := range n.dir.children {
			child.walk(visit)
		}
	}
}

// newNode takes the name from any node that has it.
func (ns *Namespace) newNode(parent *Node, e index.Entry) *Node {
	n := &Node{entry: e}
	if e.Kind == index.Dir {
		n.dir = &directory{volume: parent.dir.volume, path: parent.dir.path + e.Name + "/"}
	}
	n.attach(parent, e.Name)
	delete(parent.dir.absent, e.Name)
	ns.nodes.add(n)
	return n
}

func (ns *Namespace) info(n *Node) Info {
	n.lookups++
	valid := ns.fresh(&n.entry)
	if n.isTop() || ns.open[n].dirty() {
		valid = ns.opts.TTL
	}
	return Info{ID: n.id, Valid: valid, Attr: ns.attr(n)}
}

func (ns *Namespace) fresh(e *index.Entry) time.Duration {
	if ns.opts.NoStatCache && (e.Kind == index.File || e.Kind == index.Symlink) {
		return 0
	}
	return ns.opts.Index.Fresh(e)
}

func (ns *Namespace) attr(n *Node) Attr {
	e := &n.entry
	a := Attr{Ino: n.ino, Kind: e.Kind, Size: e.Size, Mtime: e.Mtime, Mode: ns.opts.FileMode, UID: ns.opts.UID, GID: ns.opts.GID}
	switch f := ns.open[n]; {
	case e.Kind == index.Dir:
		a.Mode, a.Mtime = ns.opts.DirMode, cmp.Or(n.dir.mtime, ns.born)
	case e.Kind == index.Symlink:
		a.Mode, a.Size = 0o777, cmp.Or(int64(len(e.Extra.Target)), e.Size)
	case f != nil:
		if a.Unlinked = f.unlinked; f.dirty() {
			a.Size, a.Mtime = f.draft.Size(), f.draft.Mtime()
		}
	}
	if e.Extra != nil {
		override := func(field *uint32, value int64) {
			if value >= 0 {
				*field = uint32(value)
			}
		}
		override(&a.UID, e.Extra.Owner.UID)
		override(&a.GID, e.Extra.Owner.GID)
		if e.Kind != index.Symlink {
			override(&a.Mode, e.Extra.Owner.Mode)
		}
	}
	return a
}

// record tells the index and the directory of a change that this mount has made in the bucket.
func (ns *Namespace) record(parent *Node, name string, s index.Stat) index.Entry {
	d := parent.dir
	e := d.volume.Tree.Put(d.path, strings.Clone(name), s)
	ns.changed(parent, s.Kind == index.Absent)
	return e
}

// changed follows a change to the index of a directory.
func (ns *Namespace) changed(n *Node, removal bool) {
	now := ns.opts.Index.Stamp()
	n.dir.changedAt = now
	for ; !n.isTop(); n = n.parent {
		if removal {
			n.dir.emptiedAt = now
			continue
		}
		// A directory without a placeholder exists again as soon as it holds an object.
		tree, above := n.dir.volume.Tree, n.parent.dir
		if e, known := tree.Peek(above.path, n.entry.Name); known && e.Kind == index.Absent {
			tree.Put(above.path, n.entry.Name, tree.DirStat(nil))
			above.changedAt = ns.opts.Index.Stamp()
		}
		if above.children[n.entry.Name] == nil {
			n.attach(n.parent, n.entry.Name)
			go ns.kernel.DropEntry(n.parent.id, n.entry.Name)
		}
	}
}

// touch sets the time of a directory that has gained or lost a name.
func (ns *Namespace) touch(n *Node) {
	n.dir.mtime, n.dir.changedAt = format.Nanos(ns.opts.Now()), ns.opts.Index.Stamp()
}
