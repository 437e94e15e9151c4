package nodes

import (
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// KernelTimeout bounds an operation's wait for a notice, since the kernel may be waiting for that operation.
const KernelTimeout = 100 * time.Millisecond

// Extent says how much a Change touches.
type Extent uint8

// These are the extents of a Change.
const (
	// OneName covers the file or directory that a name stands for.
	OneName Extent = iota
	// WholeTree covers a name and all under it.
	WholeTree
	// Listing covers the set of names in the directory.
	Listing
	// Pages covers the bytes that the kernel has cached of one file or, without a name, of each file in the directory.
	Pages
	// AllPages covers the cached bytes of every file in the volume.
	AllPages
	// kernelCopy covers what the kernel has cached of one node: a file's pages or a directory's listing.
	kernelCopy
)

// Change says that what the mount or the kernel knows of a path is out of date.
type Change struct {
	Volume *volume.Volume
	// Name is in Dir. Without it, the change is to Dir itself.
	Dir, Name string
	// VersionID, if set, is the live version, and a name that already has it is left alone. For Pages it is the version to drop.
	VersionID bucket.VersionID
	Extent    Extent

	parent *Node // parent is the node of Dir, if the caller has it.
	node   *Node // node is set only for kernelCopy.
}

// ChangeIn describes a change in a directory that the kernel holds.
func ChangeIn(parent *Node, name string, extent Extent) Change {
	return Change{parent: parent, Name: name, Extent: extent}
}

// KernelCopyOf describes a change to the kernel's copy of a file's pages or of a directory's listing. The kernel drops
// a listing at once, so an operation may wait for that without a timeout.
func KernelCopyOf(n *Node) Change { return Change{node: n, Extent: kernelCopy} }

// VolumeOf returns the volume that a change lies in.
func (t *Table) VolumeOf(c Change) *volume.Volume {
	if c.parent != nil {
		return t.ViewDir(c.parent).Volume
	}
	return c.Volume
}

// Changed is the one way to say that something is out of date. It makes the next access ask the
// bucket, and sends no request itself. Cached content stays, since it belongs to a version.
func (t *Table) Changed(c Change) *notify.Ticket {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.changed(c)
}

// Outdated is Changed for the name of n, if n still has it.
func (t *Table) Outdated(n *Node) *notify.Ticket {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !n.attached() || n.isTop() {
		return t.kernel.Post()
	}
	return t.changed(ChangeIn(n.parent(), n.name, OneName))
}

// DrainNotices waits briefly for the notices that are still queued.
func (t *Table) DrainNotices() { t.kernel.Drain() }

// Disown takes the name from a file that cannot be stored, or whose object is gone. The next lookup asks the bucket.
func (t *Table) Disown(n *Node, fate Fate) *notify.Ticket {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.disown(n, fate)
}

// FailReaders takes a Change of Pages that hold a wrong byte. Any descriptor of the file may have read that byte, and could read
// on to the end from pages that others fetch. So the node fails from now on, and its name gets a new one.
//
// It reports false if it has only dropped the pages. A file that is open for writing keeps its node, and so its changes.
func (t *Table) FailReaders(c Change) (condemned bool) {
	t.Changed(c)
	t.mu.Lock()
	n := childOf(t.findDir(c.Volume, c.Dir), c.Name)
	if n == nil || n.attrs.VersionID != c.VersionID || t.drafts[n] != nil {
		t.mu.Unlock()
		return false
	}
	notices := t.disown(n, Damaged)
	t.mu.Unlock()
	notices.Await(KernelTimeout)
	return true
}

// The methods below require Table.mu.

func (t *Table) disown(n *Node, fate Fate) *notify.Ticket {
	attached := n.attached()
	if fate == Abandoned && t.dirty(n) {
		// With the size of the object, a reader would take the start of the dropped changes for a whole file.
		n.attrs.Size = t.drafts[n].Size()
	}
	n.fate = max(n.fate, fate)
	n.object.Store(nil)
	t.markUnrecorded(n)
	if !attached {
		return t.kernel.Post()
	}
	t.detach(n)
	return t.changed(ChangeIn(n.parent(), n.name, OneName))
}

func (t *Table) changed(c Change) *notify.Ticket {
	x := expiry{Table: t, at: t.opts.Index.Stamp()}
	switch {
	case c.Extent == kernelCopy:
		return t.kernel.Post(notify.Notice{Kind: notify.Content, Node: uint64(c.node.id), Urgent: c.node.IsDir()})
	case c.parent != nil:
		c.Volume, c.Dir = c.parent.dir.volume, c.parent.dir.path
	case c.Extent == Pages, c.Extent == AllPages:
		c.parent = t.findDir(c.Volume, c.Dir)
	default:
		c.parent = t.descend(c.Volume, c.Dir, func(above *Node, dir, name string) { x.onTheWay(c.Volume, above, dir, name) })
	}
	x.apply(c)
	return t.kernel.Post(x.notices...)
}

// findDir returns the node of a directory, or nil.
func (t *Table) findDir(v *volume.Volume, path string) *Node {
	return t.descend(v, path, func(*Node, string, string) {})
}

// descend is findDir, and passes each step of the path to visit, with the node above it if the kernel has one.
func (t *Table) descend(v *volume.Volume, path string, visit func(above *Node, dir, name string)) *Node {
	n := t.root
	if n.dir.volume == nil {
		n = n.dir.children[v.Name]
	}
	for dir := v.Root; len(dir) < len(path); {
		name, _, _ := strings.Cut(path[len(dir):], "/")
		visit(n, dir, name)
		n, dir = childOf(n, name), path[:len(dir)+len(name)+1]
		if n != nil && n.dir == nil {
			n = nil
		}
	}
	return n
}

func childOf(parent *Node, name string) *Node {
	if parent == nil {
		return nil
	}
	return parent.dir.children[name]
}

// expiry applies one Change, and collects its notices.
type expiry struct {
	*Table
	at      index.Stamp
	notices []notify.Notice
}

func (x *expiry) queue(kind notify.Kind, n *Node) { x.notices = append(x.notices, n.notice(kind)) }

// onTheWay forgets a directory above the change that is remembered as absent, or as a file.
func (x *expiry) onTheWay(v *volume.Volume, above *Node, dir, name string) {
	e, _ := v.Tree.Peek(dir, name)
	child := childOf(above, name)
	if e.Kind != index.Dir && (child == nil || child.dir == nil || e.Fetched != 0) {
		x.name(Change{Volume: v, Dir: dir, Name: name, parent: above})
	}
}

func (x *expiry) apply(c Change) {
	child := childOf(c.parent, c.Name)
	switch c.Extent {
	case OneName:
		if !x.isCurrent(c, child) {
			x.name(c)
		}
	case WholeTree:
		x.tree(c, child)
	case Listing:
		c.Volume.Tree.Forget(c.Dir, "")
		if c.parent != nil {
			c.parent.dir.changedAt = x.at
		}
	default:
		x.pages(c, child)
	}
}

func (x *expiry) pages(c Change, child *Node) {
	drop := func(n *Node) {
		if n.dir == nil && (c.VersionID == 0 || n.attrs.VersionID == c.VersionID) {
			x.queue(notify.Content, n)
		}
	}
	switch {
	case child != nil:
		drop(child)
	case c.parent == nil || c.Name != "":
	case c.Extent == AllPages:
		x.slots.each(func(n *Node) { // Files that have lost their names are in no directory.
			if n.volume() == c.Volume {
				drop(n)
			}
		})
	default:
		for _, n := range c.parent.dir.children {
			drop(n)
		}
	}
}

func (x *expiry) isCurrent(c Change, child *Node) bool {
	e, _ := c.Volume.Tree.Peek(c.Dir, c.Name)
	return c.VersionID != 0 && e.VersionID == c.VersionID && (child == nil || child.attrs.VersionID == c.VersionID)
}

func (x *expiry) name(c Change) {
	c.Volume.Tree.Forget(c.Dir, c.Name)
	if c.parent == nil {
		return
	}
	c.parent.dir.changedAt = x.at
	child := childOf(c.parent, c.Name)
	if child == nil {
		x.absence(c.parent, c.Name)
		return
	}
	x.node(child)
	x.queue(notify.Attributes, child)
}

func (x *expiry) tree(c Change, top *Node) {
	path := c.Dir
	if c.Name == "" {
		top = c.parent
	} else {
		path += c.Name + "/"
		x.name(c)
		x.emptied.remove(dirKey{c.Volume, c.Dir}, c.Name)
	}
	c.Volume.Tree.ForgetTree(path)
	x.emptied.takeUnder(dirKey{c.Volume, path})
	if top == nil {
		return
	}
	top.walk(func(n *Node) {
		x.node(n)
		if n.dir != nil {
			x.queue(notify.Content, n)
			x.allAbsences(n)
		}
	})
}

func (x *expiry) node(n *Node) {
	if n.isTop() || x.dirty(n) {
		return
	}
	n.fetched = 0
	x.markUnrecorded(n)
	x.notices = append(x.notices, nameNotice(n))
}

func (x *expiry) absence(dir *Node, name string) {
	if _, noted := dir.dir.absent[name]; noted {
		dir.dir.absent[name] = absence{} // The name stays for allNames, in case the queue overflows.
	}
	x.notices = append(x.notices, dir.fileNameNotice(name))
}

func (x *expiry) allAbsences(dir *Node) {
	dir.dir.changedAt = x.at
	for name := range dir.dir.absent {
		x.absence(dir, name)
	}
}

func (n *Node) notice(kind notify.Kind) notify.Notice {
	return notify.Notice{Kind: kind, Node: uint64(n.id)}
}

// fileNameNotice drops a file's name, or an absent one, in the directory n.
func (n *Node) fileNameNotice(name string) notify.Notice {
	return notify.Notice{Kind: notify.FileName, Node: uint64(n.id), Name: name}
}

func nameNotice(n *Node) notify.Notice {
	notice := n.parent().fileNameNotice(n.name)
	if n.dir != nil {
		notice.Kind = notify.DirName
	}
	return notice
}

// allNames takes Table.mu, and returns a notice for each name that the kernel may hold.
func (t *Table) allNames() (notices []notify.Notice) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	t.slots.each(func(n *Node) {
		if n.parent() != nil {
			notices = append(notices, nameNotice(n))
		}
		if n.dir == nil {
			return
		}
		for name := range n.dir.absent {
			notices = append(notices, n.fileNameNotice(name))
		}
	})
	return notices
}
