package nodes

import (
	"maps"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// These bound the absent names that the kernel may cache, in one directory and in all. Each must be known here too, since the
	// kernel can only be told to drop them one by one.
	maxAbsentInDir = 1024
	maxAbsent      = 1 << 16
	// createFollows is how soon after its lookup the kernel's request to create a file must come.
	createFollows = time.Second
)

// absence is a name that the kernel has been told is missing.
type absence struct {
	fetched index.Stamp
	// justAsked means that the last answer came straight from the bucket, and the kernel did not cache it. So if a request to
	// create the name follows with no other lookup, it belongs to the same system call.
	justAsked bool
}

// Known is what the table holds under a name.
type Known struct {
	Node   *Node // It is nil if the name has no node.
	Volume *volume.Volume
	Dir    string
	// Settled means that the bucket need not be asked: the node is a root, or has uncommitted changes.
	Settled bool
	Fresh   time.Duration
}

// Find returns what is known of a name, and takes no reference.
func (t *Table) Find(parent *Node, name string) Known {
	s := t.shardBelow(parent)
	s.RLock()
	defer s.RUnlock()
	k := Known{Node: parent.dir.children[name], Volume: parent.dir.volume, Dir: parent.dir.path}
	if n := k.Node; n != nil {
		k.Settled, k.Fresh = n.isTop() || t.dirty(n), t.fresh(n)
	}
	return k
}

// Hold takes a reference to n, unless it no longer has that name.
func (t *Table) Hold(parent *Node, name string, n *Node) (Info, bool) {
	info, held := t.holdWithReadLock(parent, name, n)
	if held {
		return info, true
	}
	s := t.shardBelow(parent)
	s.Lock()
	defer t.unlock(s)
	if n == nil || parent.dir.children[name] != n {
		return Info{}, false
	}
	return t.hold(n), true
}

// holdWithReadLock is Hold, but also fails if the change has to be deferred.
func (t *Table) holdWithReadLock(parent *Node, name string, n *Node) (Info, bool) {
	s := t.shardBelow(parent)
	s.RLock()
	defer s.RUnlock()
	if n == nil || parent.dir.children[name] != n {
		return Info{}, false
	}
	recorded := t.opts.Journal == nil || t.opts.Journal.Add(journal.RepeatedLookup, (*LookupRecord)(&n.id))
	if !recorded {
		return Info{}, false
	}
	n.lookups.Add(1)
	return t.describeForKernel(n), true
}

// Answer turns what the index has found in dir into the answer to a lookup. It fails if parent has
// been renamed meanwhile.
func (t *Table) Answer(parent *Node, dir string, found index.Found) (info Info, answered bool) {
	d := parent.dir
	// A change by another client moves the directory's time, and the end of an emptied directory is shared state. An answer that
	// is older than a change to the directory may be replaced by one that says the name is gone.
	needsWhole := func() bool {
		mayBeGone := found.Kind == index.Absent || found.Fetched <= d.changedAt
		return found.Contradicts || mayBeGone && d.children[found.Name] != nil || t.emptied.has(d, found.Name)
	}
	t.changeBelow(parent, needsWhole, func() { info, answered = t.answer(parent, dir, found) })
	return info, answered
}

// answer requires the lock that Answer has chosen.
func (t *Table) answer(parent *Node, dir string, found index.Found) (Info, bool) {
	d := parent.dir
	if d.path != dir {
		return Info{}, false
	}
	e, certain := d.recheck(found.Entry, found.Fetched)
	before := d.children[e.Name]
	n := t.adopt(parent, e)
	if n != nil && n != before && n.dir != nil && e.Mtime == 0 { // A new directory may be much newer than its siblings.
		n.dir.time.shown = max(n.dir.time.shown, min(found.Newest, t.now()))
	}
	if found.Contradicts || before != nil && n == nil {
		d.changedAt = t.opts.Index.Stamp()
		t.namesDiffer(parent, max(e.Mtime, found.Newest))
	}
	if n == nil {
		return Info{Valid: t.answerAbsent(parent, e, certain, found.Asked)}, true
	}
	if !certain && n.fetched == e.Fetched {
		n.fetched = 0
	}
	return t.hold(n), true
}

// AnswerBucket answers a lookup in the root of a dynamic mount.
func (t *Table) AnswerBucket(v *volume.Volume) Info {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.root.dir.children[v.Name]
	if n == nil {
		n = t.add(t.root, index.Entry{Name: strings.Clone(v.Name), Fetched: t.opts.Index.Stamp(), Stat: index.Stat{Kind: index.Dir}})
		n.dir.volume, n.dir.path = v, v.Root
	}
	return t.hold(n)
}

// JustFoundAbsent reports whether the bucket has answered for a name within the call that now creates it.
func (t *Table) JustFoundAbsent(parent *Node, name string) bool {
	s := t.shardBelow(parent)
	s.RLock()
	defer s.RUnlock()
	a := parent.dir.absent[name]
	return a.justAsked && t.opts.Index.Left(a.fetched, createFollows) > 0
}

// The methods below require the shard below the directory.

// recheck returns the index's newer entry in place of e, if the directory has changed since e was asked for.
func (d *directory) recheck(e index.Entry, asked index.Stamp) (_ index.Entry, certain bool) {
	if e.Appendable { // A listing's size may lag behind one that the index has had.
		known, _ := d.volume.Tree.Peek(d.path, e.Name)
		e.Version = e.Merge(known.Version)
	}
	if e.Fetched > d.changedAt {
		return e, true
	}
	known, complete := d.volume.Tree.Peek(d.path, e.Name)
	if complete && known.Fetched >= max(e.Fetched, asked, 1) && (e.Unmeasured || !known.Unmeasured) {
		return known, true
	}
	return e, false
}

// adopt returns the node for what the bucket holds under a name, or nil for nothing. It requires the whole table if the name
// is that of an emptied directory, or if it has a node and is absent.
func (t *Table) adopt(parent *Node, e index.Entry) *Node {
	n := parent.dir.children[e.Name]
	switch {
	case e.Kind == index.Dir:
		t.emptied.confirm(parent.dir, e.Name, e.Fetched)
	case e.Kind == index.Absent && (t.emptied.has(parent.dir, e.Name) || n != nil && len(t.draftsIn(n)) > 0):
		e.Kind = index.Dir // It stays although the bucket holds nothing under it.
	}
	switch {
	case n == nil:
	case n.fetched > e.Fetched || t.dirty(n):
		return n
	case n.kind == e.Kind && (n.dir != nil || n.attrs.Covers(e.Version)):
		t.update(n, e.Fetched, e.Attrs)
		return n
	case t.moveOf(n) != nil:
		return n
	default:
		t.detach(n)
	}
	if e.Kind == index.Absent {
		return nil
	}
	return t.add(parent, e)
}

// draftsIn returns the children of dir that have uncommitted changes, or hold a file that has. It requires every shard.
func (t *Table) draftsIn(dir *Node) (children map[*Node]bool) {
	if dir.dir == nil || len(dir.dir.children) == 0 || len(t.drafts) == 0 {
		return nil
	}
	children = map[*Node]bool{}
	for n, draft := range t.drafts {
		for above := n; draft.Dirty() && above != nil && above.attached(); above = above.parent() {
			if above.parent() == dir {
				children[above] = true
			}
		}
	}
	return children
}

// answerAbsent returns for how long the kernel may remember that a name is missing.
func (t *Table) answerAbsent(parent *Node, e index.Entry, certain, asked bool) time.Duration {
	d := parent.dir
	t.dropAbsence(d, e.Name)
	if !t.hasRoomForAbsence(d) {
		t.dropExpiredAbsences(d)
	}
	if !certain || !t.hasRoomForAbsence(d) {
		return 0
	}
	a := absence{fetched: e.Fetched, justAsked: asked && !t.opts.ReadOnly}
	t.addAbsence(d, e.Name, a)
	if a.justAsked {
		return 0
	}
	t.markAbsenceUnrecorded(parent, e.Name)
	return t.opts.Index.Fresh(&e)
}

// hasRoomForAbsence lets each shard exceed maxAbsent by one name at most.
func (t *Table) hasRoomForAbsence(d *directory) bool {
	return len(d.absent) < maxAbsentInDir && t.absences.Load() < maxAbsent
}

func (t *Table) addAbsence(d *directory, name string, a absence) {
	if d.absent == nil {
		d.absent = map[string]absence{}
	}
	d.absent[name] = a
	t.absences.Add(1)
}

func (t *Table) dropAbsence(d *directory, name string) {
	if _, noted := d.absent[name]; noted {
		delete(d.absent, name)
		t.absences.Add(-1)
	}
}

func (t *Table) dropExpiredAbsences(d *directory) {
	before := len(d.absent)
	maps.DeleteFunc(d.absent, func(_ string, a absence) bool {
		return a.justAsked || t.opts.Index.Left(a.fetched, t.caches.NegativeTTL) == 0
	})
	t.absences.Add(int64(len(d.absent) - before))
}
