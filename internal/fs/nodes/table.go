// Package nodes is the tree of files and directories that the kernel holds: their IDs, names, inode
// numbers and lookup counts. It keeps that tree, the index and the kernel's caches in agreement, and
// sends no request.
//
// A file's node stands for one version of its object. A change by another client gives the name
// a new node, so no descriptor and no cached page mixes two versions. This mount's own commits and
// renames carry the node over to the new version, and so does an append that has been proven.
//
// Locks: Table.mu, then the index's or the notify queue's. None is held across a request or a call to the kernel.
// Table.mu is split into shards, and the children of one directory share a shard. Lookups, listings, opens, reads and forgets lock
// one shard. What can affect several directories locks the whole table, which is meant wherever a comment requires Table.mu.
package nodes

import (
	"cmp"
	"errors"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/shards"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// ErrStale makes the kernel look a name up again, if the system call began with a name.
var ErrStale = errors.New("the object was replaced or removed by another client")

// Options configures a Table.
type Options struct {
	Index             *index.Cache
	UID, GID          uint32
	FileMode, DirMode uint32
	// MaxBytes is the memory past which the kernel is asked to forget nodes.
	MaxBytes int64
	ReadOnly bool
	Deliver  func(notify.Notice)
	// Journal takes the changes that are made under one shard, and is told of the others. If it is nil, nothing is noted.
	Journal *journal.Log
}

// Draft is the content of a file that is open for writing. Its methods never wait.
type Draft interface {
	Dirty() bool
	Size() int64
	Mtime() int64
}

// Table is safe for concurrent use.
type Table struct {
	kernel   *notify.Queue // No other package can post a notice.
	opts     Options
	caches   *index.Options
	root     *Node
	tooLarge chan struct{}

	mu shards.Set[unrecorded]

	// These change only while the whole table is locked, so any shard is enough to read them.
	emptied  emptiedDirs
	drafts   map[*Node]Draft
	moving   map[*Node][]chan struct{}      // Each is closed when its move has ended.
	copies   map[*Node]string               // Unlinked files are read from these temporary objects.
	oldSizes map[*Node]int64                // A file that grew shows this size until the kernel has dropped its last page.
	creators *simplelru.LRU[uint64, uint32] // It is keyed by inode number, so that it remains after the kernel forgets a node.

	// The rest are safe for concurrent use. What they say of a node changes only under that node's shard.
	// pendingSizes holds the files that have changed size, until a reply gives the kernel the new size. Each channel is
	// closed once the kernel has dropped what it had cached.
	pendingSizes shards.Map[ID, <-chan struct{}]
	frozen       shards.Map[ID, struct{}] // These files cannot follow an append, as while they are passed through.
	// passedThrough holds the nodes that have ever been passed through, by their inode numbers. A slice in it never changes.
	passedThrough   shards.Map[uint64, []*Node]
	inodes          inodes
	forgottenTimes  *lru.Cache[uint64, forgottenTime] // It is keyed by inode number.
	slots           slots
	bytes, absences atomic.Int64
}

// New returns a table with only a root. That is the root of v or, if v is nil, a directory of buckets.
func New(opts Options, v *volume.Volume) *Table {
	t := &Table{
		opts: opts, caches: opts.Index.Options(), tooLarge: make(chan struct{}, 1), emptied: emptiedDirs{names: map[dirKey]map[string]index.Stamp{}},
		drafts: map[*Node]Draft{}, moving: map[*Node][]chan struct{}{}, copies: map[*Node]string{}, oldSizes: map[*Node]int64{},
	}
	// These fail only for a size below 1.
	t.inodes.kept, _ = lru.New[uint64, uint64](keptInodes)
	t.creators, _ = simplelru.NewLRU[uint64, uint32](keptInodes, nil)
	t.forgottenTimes, _ = lru.New[uint64, forgottenTime](keptDirTimes)
	t.kernel = notify.New(opts.Deliver, t.allNames)
	t.root = &Node{kind: index.Dir, fetched: opts.Index.Stamp(), dir: &directory{volume: v, time: dirTime{shown: t.now()}}, ino: uint64(RootID), id: t.slots.newID()}
	t.root.lookups.Store(1)
	if v != nil {
		t.root.dir.path = v.Root
	}
	t.slots.add(t.root)
	return t
}

func (t *Table) now() int64 { return format.Nanos(t.caches.Now()) }

// Get returns a node that the kernel holds, or nil. It takes no lock.
func (t *Table) Get(id ID) *Node { return t.slots.get(id) }

// Usage returns how many nodes the kernel holds, and the memory that they take here.
func (t *Table) Usage() (count int, bytes int64) {
	return t.slots.len(), t.bytes.Load()
}

// Forget takes back references that lookups gave out, and reports whether they were the last.
func (t *Table) Forget(n *Node, lookups uint32) (gone bool) {
	s := t.lock(n)
	gone = t.forget(n, lookups)
	t.unlock(s)
	if !gone {
		return false
	}
	// This follows unlock, or the journal could show a new node in the slot before it shows that this one is gone.
	t.slots.recycle(n.id.slot())
	if n.dir != nil {
		below := t.shardBelow(n)
		below.Lock()
		defer below.Unlock()
		t.absences.Add(-int64(len(n.dir.absent)))
		n.dir.absent = nil
	}
	return true
}

// forget requires the shard of n.
func (t *Table) forget(n *Node, lookups uint32) (gone bool) {
	held := n.lookups.Load()
	if n == t.root || held == 0 {
		return false
	}
	n.lookups.Store(held - min(lookups, held))
	t.markUnrecorded(n)
	if n.lookups.Load() > 0 {
		return false
	}
	if n.attached() {
		t.inodes.remember(n)
	}
	if n.attached() && n.dir != nil {
		t.rememberTime(n)
	}
	t.detach(n)
	t.pendingSizes.Delete(n.id)
	t.forgetPassthrough(n)
	t.slots.remove(n)
	t.bytes.Add(-n.bytes())
	return true
}

// Attr is what stat shows.
type Attr struct {
	Ino            uint64
	Size, Mtime    int64
	Mode, UID, GID uint32
	Kind           index.Kind
	Unlinked       bool
}

// Info describes a node. As the answer to a lookup it holds a reference, and its ID is 0 if the name is absent.
type Info struct {
	ID    ID
	Valid time.Duration // The kernel may cache the answer for this long.
	Attr
}

// Describe returns a node's attributes, and takes no reference.
func (t *Table) Describe(n *Node) Info {
	s := t.readLock(n)
	defer s.RUnlock()
	return t.describe(n)
}

// DescribeForKernel is Describe for a reply. It notes that the kernel now has the size of a file that has grown.
func (t *Table) DescribeForKernel(n *Node) Info {
	s := t.readLock(n)
	defer s.RUnlock()
	return t.describeForKernel(n)
}

// View is a node at one moment.
type View struct {
	index.Entry
	Volume *volume.Volume // It is nil for the root of a dynamic mount.
	Parent *Node
	Dir    string // This is the parent's path.
	Path   string // This is the name of its object. A directory's ends in a slash.
	// MovedAt is when this mount last renamed a directory on the path. It reveals even a rename that was later reversed.
	MovedAt  index.Stamp
	Copy     string // An unlinked file is read from this temporary object.
	Fate     Fate
	Attached bool // It still has its name.
	Top      bool // It is the root of the mount or of a bucket.
	Drafted  bool // It is open for writing.
	Frozen   bool // The kernel reads it straight from a cache file.
}

// Object returns where the stored bytes of a file or symlink are.
func (v *View) Object() *content.Object {
	return v.Volume.Content.Object(cmp.Or(v.Copy, v.Path), v.Version)
}

// Unmoved reports whether a file has had the same version and size under the same path since an earlier view. If not, a request
// may have missed its object because of a change by this mount.
func (v *View) Unmoved(earlier *View) bool {
	return v.Path == earlier.Path && v.Copy == earlier.Copy && v.MovedAt == earlier.MovedAt &&
		v.VersionID == earlier.VersionID && v.Size == earlier.Size && v.Appendable == earlier.Appendable
}

// FullPath returns the node's path with its bucket's name in front, as path locks and URLs need it.
func (v *View) FullPath() string { return v.Volume.Name + "/" + v.Path }

// View returns what is known of n.
func (t *Table) View(n *Node) View {
	s := t.readLock(n)
	defer s.RUnlock()
	return t.view(n)
}

// ViewForReading is View with the node's object. It keeps a large file's object in the node, for LargeObject.
func (t *Table) ViewForReading(n *Node) (View, *content.Object) {
	s := t.readLock(n)
	defer s.RUnlock()
	v, o := t.view(n), n.object.Load()
	if o == nil {
		o = v.Object()
	}
	if !o.Small() && !v.Drafted && v.Fate != Abandoned && v.Fate != Damaged {
		n.object.Store(o)
	}
	return v, o
}

// The methods below require the shard of the node. To attach a node that has had a name requires the whole table.

func (t *Table) view(n *Node) View {
	v := View{
		Entry: n.entry(), Volume: n.volume(), Parent: n.parent(), Path: n.path(), Copy: t.copies[n],
		Fate: n.fate, Attached: n.attached(), Top: n.isTop(), Drafted: t.drafts[n] != nil, Frozen: t.frozen.Has(n.id),
	}
	if n.parent() != nil {
		v.Dir, v.MovedAt = n.parent().dir.path, n.parent().dir.movedAt
	}
	if n.dir != nil {
		v.MovedAt = n.dir.movedAt
	}
	return v
}

func (t *Table) dirty(n *Node) bool {
	draft := t.drafts[n]
	return draft != nil && draft.Dirty()
}

// fresh returns for how much longer a node may be used without asking the bucket.
func (t *Table) fresh(n *Node) time.Duration {
	switch {
	case n.isTop(), t.dirty(n):
		return t.caches.TTL
	case n.dir == nil && t.caches.StatBytes == 0:
		return 0
	}
	return t.opts.Index.Fresh(new(n.entry()))
}

// hold takes a reference.
func (t *Table) hold(n *Node) Info {
	n.lookups.Add(1)
	t.markUnrecorded(n)
	return t.describeForKernel(n)
}

func (t *Table) describeForKernel(n *Node) Info {
	if t.pendingSizes.Has(n.id) && !t.resizing(n) {
		t.pendingSizes.Delete(n.id)
	}
	return t.describe(n)
}

func (t *Table) describe(n *Node) Info {
	a := Attr{Ino: n.ino, Kind: n.kind, Size: n.attrs.Size, Mtime: n.attrs.Mtime, Mode: t.opts.FileMode, UID: t.opts.UID, GID: t.opts.GID, Unlinked: n.fate == Unlinked}
	switch {
	case n.kind == index.Dir:
		a.Mode, a.Size, a.Mtime = t.opts.DirMode, 0, n.dir.time.shown
	case n.kind == index.Symlink:
		a.Mode, a.Size = 0o777, cmp.Or(int64(len(n.attrs.Extra.Target)), a.Size)
	case t.dirty(n):
		a.Size, a.Mtime = t.drafts[n].Size(), t.drafts[n].Mtime()
	}
	if size, growing := t.oldSizes[n]; growing {
		a.Size = size
	}
	if creator, known := t.creators.Peek(n.ino); known {
		a.UID = creator
	}
	if extra := n.attrs.Extra; extra != nil {
		override(&a.UID, extra.Owner.UID)
		override(&a.GID, extra.Owner.GID)
		if n.kind != index.Symlink {
			override(&a.Mode, extra.Owner.Mode)
		}
	}
	return Info{ID: n.id, Valid: t.fresh(n), Attr: a}
}

func override(field *uint32, stored int64) {
	if stored >= 0 {
		*field = uint32(stored)
	}
}

// add makes a node, which takes the name from any that has it.
func (t *Table) add(parent *Node, e index.Entry) *Node {
	n := &Node{kind: e.Kind, fetched: e.Fetched, attrs: e.Attrs, id: t.slots.newID(), ino: t.inodes.of(parent.dir, &e)}
	if e.Kind == index.Dir {
		n.dir = &directory{volume: parent.dir.volume, path: parent.dir.path + e.Name + "/"}
	}
	t.slots.add(n)
	t.bytes.Add(n.bytes())
	t.attach(n, parent, e.Name)
	if n.dir != nil {
		t.startTime(n)
	}
	t.checkSize()
	return n
}

// update gives a node newer attributes, perhaps of another version.
func (t *Table) update(n *Node, fetched index.Stamp, attrs index.Attrs) {
	attrs.Version = attrs.Merge(n.attrs.Version)
	if attrs.Version != n.attrs.Version {
		n.object.Store(nil)
	}
	if n.dir != nil {
		t.followStoredTime(n, attrs.Mtime)
		attrs.Mtime = cmp.Or(attrs.Mtime, n.attrs.Mtime)
	}
	n.fetched, n.attrs = fetched, attrs
	t.markUnrecorded(n)
}

func (t *Table) attach(n, parent *Node, name string) {
	d := parent.dir
	if old := d.children[name]; old != nil {
		t.markUnrecorded(old)
	}
	if d.children == nil {
		d.children = map[string]*Node{}
	}
	t.bytes.Add(int64(len(name) - len(n.name)))
	n.above.Store(parent)
	n.name = name
	d.children[name] = n
	n.object.Store(nil)
	t.dropAbsence(d, name)
	t.markUnrecorded(n)
}

// detach takes a node's name, and leaves the node to those who have it open.
func (t *Table) detach(n *Node) {
	if n.parent() == nil || !n.attached() {
		return
	}
	d := n.parent().dir
	delete(d.children, n.name)
	if len(d.children) == 0 {
		d.children = nil // A map never shrinks.
	}
	t.markUnrecorded(n)
}
