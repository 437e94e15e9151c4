package nodes

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// nodesPerRecord bounds the memory that recording all nodes takes.
const nodesPerRecord = 4096

// Record is what the mount's next server needs of the table, or of a change to it.
type Record struct {
	Made     ID // At least this many nodes have been made.
	Nodes    []NodeRecord
	Absences []AbsenceRecord
	// These are recorded only at a handover.
	Inodes  map[uint64]uint64
	Emptied []EmptiedRecord
}

// NodeRecord replaces any earlier record with its ID. If Lookups is 0, the kernel has forgotten the node.
type NodeRecord struct {
	ID, Parent ID
	Name       string
	Ino        uint64
	Lookups    uint32
	Kind       index.Kind
	Fate       Fate
	Detached   bool
	Fetched    index.Stamp
	Version    bucket.Version
	Mtime      int64
	Extra      *index.Extra
	// Path is a directory's own path, or the name of the temporary copy of an unlinked file.
	Path string
	// OldSize is one more than the size that a file shows while it grows, and otherwise 0.
	OldSize       int64
	PassedThrough bool
	Creator       uint32 // This is the user given to MadeBy, or 0.
	// For a directory, Mtime is the time shown, StoredMtime is the bucket's, and NextMtime is the time to show next.
	StoredMtime, NextMtime int64
}

// isGone reports whether the record only removes an earlier one. A forgotten directory may still be the parent of a node.
func (s *NodeRecord) isGone() bool { return s.Lookups == 0 && s.Kind != index.Dir }

// AbsenceRecord is a name that the kernel may remember as absent.
type AbsenceRecord struct {
	Dir  ID
	Name string
}

// EmptiedRecord is a directory that exists only for this mount.
type EmptiedRecord struct{ Bucket, Parent, Name string }

// unrecorded is what has changed in a shard since it was last recorded.
type unrecorded struct {
	nodes    []*Node
	absences []AbsenceRecord
	brief    Record // Its slices are used again for each brief record.
}

func (u *unrecorded) empty() bool { return len(u.nodes)+len(u.absences) == 0 }

func (u *unrecorded) clear() {
	for _, n := range u.nodes {
		n.unrecorded = false
	}
	clear(u.nodes)
	u.nodes, u.absences = u.nodes[:0], u.absences[:0]
}

// markUnrecorded requires the shard of n.
func (t *Table) markUnrecorded(n *Node) {
	if t.opts.Journal != nil && !n.unrecorded {
		n.unrecorded = true
		changed := &t.shardOf(n).State
		changed.nodes = append(changed.nodes, n)
		t.deferIfWhole()
	}
}

// markAbsenceUnrecorded requires the shard below dir.
func (t *Table) markAbsenceUnrecorded(dir *Node, name string) {
	if t.opts.Journal != nil {
		changed := &t.shardBelow(dir).State
		changed.absences = append(changed.absences, AbsenceRecord{dir.id, name})
		t.deferIfWhole()
	}
}

// deferIfWhole leaves a change to the whole table for the next full record. Table.unlock deals with a change to one shard.
func (t *Table) deferIfWhole() {
	if t.mu.LockedWhole() {
		t.opts.Journal.Defer()
	}
}

// briefRecord requires the shard that has changed.
func (t *Table) briefRecord(changed *unrecorded) *Record {
	s := &changed.brief
	s.Nodes, s.Absences = t.appendRecords(s.Nodes[:0], changed.nodes), changed.absences
	return s
}

func (t *Table) appendRecords(records []NodeRecord, nodes []*Node) []NodeRecord {
	for _, n := range nodes {
		records = append(records, t.nodeRecord(n))
	}
	return records
}

// nodeRecord requires the shard of n.
func (t *Table) nodeRecord(n *Node) NodeRecord {
	s := NodeRecord{
		ID: n.id, Name: n.name, Ino: n.ino, Lookups: n.lookups.Load(), Kind: n.kind, Fate: n.fate, Detached: !n.attached(),
		Fetched: n.fetched, Version: n.attrs.Version, Mtime: n.attrs.Mtime, Extra: n.attrs.Extra, Path: t.copies[n], PassedThrough: t.mayBeMapped(n),
	}
	if size, growing := t.oldSizes[n]; growing {
		s.OldSize = size + 1
	}
	if n.parent() != nil {
		s.Parent = n.parent().id
	}
	s.Creator, _ = t.creators.Peek(n.ino)
	if n.dir != nil {
		s.Path, s.Mtime, s.StoredMtime, s.NextMtime = n.dir.path, n.dir.time.shown, n.attrs.Mtime, n.dir.time.next
	}
	return s
}

// TakeUnrecorded fills s with the deferred changes, and uses its slices again. It requires Pause.
func (t *Table) TakeUnrecorded(s *Record) {
	s.Made, s.Nodes, s.Absences = t.slots.madeSoFar(), s.Nodes[:0], s.Absences[:0]
	for shard := range t.mu.All() {
		changed := &shard.State
		s.Nodes, s.Absences = t.appendRecords(s.Nodes, changed.nodes), append(s.Absences, changed.absences...)
		changed.clear()
	}
}

// RecordAll passes the whole table to emit, in parts, until that returns false. It requires Pause.
func (t *Table) RecordAll(emit func(*Record) bool) {
	s, wanted := &Record{Made: t.slots.madeSoFar()}, true
	t.slots.each(func(n *Node) {
		s.Nodes = append(s.Nodes, t.nodeRecord(n))
		// The kernel may forget a directory before a file in it.
		for above := n.parent(); above != nil && above.lookups.Load() == 0; above = above.parent() {
			s.Nodes = append(s.Nodes, t.nodeRecord(above))
		}
		if n.dir != nil {
			for name := range n.dir.absent {
				s.Absences = append(s.Absences, AbsenceRecord{n.id, name})
			}
		}
		if len(s.Nodes) >= nodesPerRecord {
			wanted = wanted && emit(s)
			s.Nodes, s.Absences = s.Nodes[:0], s.Absences[:0]
		}
	})
	_ = wanted && emit(s)
}

// RecordForgotten returns what the table keeps of nodes that the kernel does not hold.
func (t *Table) RecordForgotten() Record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	s := Record{Made: t.slots.madeSoFar(), Inodes: map[uint64]uint64{}}
	for _, natural := range t.inodes.kept.Keys() {
		s.Inodes[natural] = t.inodes.get(natural)
	}
	for parent, names := range t.emptied.names {
		for name := range names {
			s.Emptied = append(s.Emptied, EmptiedRecord{parent.volume.Name, parent.path, name})
		}
	}
	return s
}

// Inherited is the state that an earlier server's records add up to. Its zero value is empty.
type Inherited struct {
	sum   Record // Its Nodes are not used.
	nodes map[ID]*NodeRecord
	// Newest is the latest stamp of any node.
	Newest index.Stamp
}

// AddLookup applies the next record.
func (in *Inherited) AddLookup(s LookupRecord) {
	if n := in.nodes[ID(s)]; n != nil {
		n.Lookups++
	}
}

// Add applies the next record.
func (in *Inherited) Add(s *Record) {
	if in.nodes == nil {
		in.nodes = map[ID]*NodeRecord{}
	}
	for _, n := range s.Nodes {
		in.sum.Made, in.Newest = max(in.sum.Made, n.ID>>slotBits+1), max(in.Newest, n.Fetched)
		if n.isGone() {
			delete(in.nodes, n.ID)
		} else {
			in.nodes[n.ID] = &n
		}
	}
	in.sum.Made = max(in.sum.Made, s.Made)
	in.sum.Absences, in.sum.Emptied = append(in.sum.Absences, s.Absences...), append(in.sum.Emptied, s.Emptied...)
	if s.Inodes != nil {
		in.sum.Inodes = s.Inodes
	}
}

// Restore fills a new table, which must then be recorded whole. It posts the notices that the earlier server may not have
// delivered. volumes holds the attached volumes, by the names of their buckets.
func (t *Table) Restore(in *Inherited, volumes map[string]*volume.Volume) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := restorer{Table: t, in: in, volumes: volumes, dirs: map[ID]*Node{RootID: t.root}}
	if root := in.nodes[RootID]; root != nil {
		t.root.dir.time = dirTime{shown: root.Mtime, next: root.NextMtime}
	}
	for id, s := range in.nodes {
		if s.Lookups > 0 {
			r.node(id)
		}
	}
	t.slots.resume(in.sum.Made)
	for natural, actual := range in.sum.Inodes {
		t.inodes.kept.Add(natural, actual)
	}
	for _, e := range in.sum.Emptied {
		t.emptied.add(dirKey{volumes[e.Bucket], e.Parent}, e.Name, t.opts.Index.Stamp())
	}
	for _, a := range in.sum.Absences {
		r.absence(a)
	}
	for part := range slices.Chunk(r.notices, nodesPerRecord) {
		t.kernel.Post(part...)
	}
	t.checkSize()
	for shard := range t.mu.All() {
		shard.State.clear()
		shard.State = unrecorded{} // Its list has held every node.
	}
}

// restorer is one call of Restore.
type restorer struct {
	*Table
	in      *Inherited
	volumes map[string]*volume.Volume
	dirs    map[ID]*Node
	notices []notify.Notice
}

// node restores a node. It returns nil if a directory above was never recorded, in which case the kernel never had the node.
func (r *restorer) node(id ID) *Node {
	s := r.in.nodes[id]
	if dir := r.dirs[id]; dir != nil || s == nil {
		return dir
	}
	parent := r.node(s.Parent)
	if parent == nil {
		return nil
	}
	n := &Node{
		id: id, name: s.Name, ino: s.Ino, kind: s.Kind, fate: s.Fate, fetched: s.Fetched,
		attrs: index.Attrs{Version: s.Version, Mtime: s.Mtime, Extra: s.Extra},
	}
	n.above.Store(parent)
	n.lookups.Store(s.Lookups)
	if n.IsDir() {
		n.dir = &directory{volume: cmp.Or(parent.dir.volume, r.volumes[s.Name]), path: s.Path, time: dirTime{shown: s.Mtime, next: s.NextMtime}}
		n.attrs.Mtime = s.StoredMtime
		r.dirs[id] = n
	}
	if s.Lookups > 0 {
		r.hold(n, s)
	}
	return n
}

func (r *restorer) hold(n *Node, s *NodeRecord) {
	r.slots.add(n)
	r.bytes.Add(n.bytes())
	if !s.Detached {
		r.attach(n, n.parent(), n.name)
	}
	if s.Detached && s.Fate != Unlinked || s.Fetched == 0 {
		r.notices = append(r.notices, nameNotice(n), n.notice(notify.Attributes))
	}
	if n.dir == nil && s.Path != "" {
		r.copies[n] = s.Path
		n.volume().Bucket.Temps().Inherit(bucket.Ref{Name: s.Path, VersionID: s.Version.VersionID})
	}
	if s.Creator != 0 {
		r.creators.Add(n.ino, s.Creator)
	}
	if s.PassedThrough {
		r.addPassthrough(n)
	}
	if s.OldSize != 0 {
		r.showGrowth(n, s.OldSize-1)
	}
}

// absence makes the kernel drop an absent name. That costs a lookup, but the journal need not hold the name's expiry. The name is
// noted as well, in case this server dies before the notice is delivered.
func (r *restorer) absence(a AbsenceRecord) {
	n := r.slots.get(a.Dir)
	if n == nil || n.dir.children[a.Name] != nil {
		return
	}
	r.notices = append(r.notices, n.fileNameNotice(a.Name))
	if _, noted := n.dir.absent[a.Name]; noted || len(n.dir.absent) == maxAbsentInDir || r.absences.Load() >= maxAbsent/2 {
		return
	}
	r.addAbsence(n.dir, a.Name, absence{})
}

// CopiedUnder returns the unlinked files that are read from temporary objects under a directory, or anywhere for the root.
func (t *Table) CopiedUnder(dir *Node) (copied []*Node) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for n, path := range t.copies {
		if dir == t.root || n.volume() == dir.dir.volume && strings.HasPrefix(path, dir.dir.path) {
			copied = append(copied, n)
		}
	}
	return copied
}

// OneFilePerDir returns a stored file of each directory in which the kernel holds one.
func (t *Table) OneFilePerDir() []View {
	t.mu.RLock()
	defer t.mu.RUnlock()
	files := map[*Node]View{}
	t.slots.each(func(n *Node) {
		if _, found := files[n.parent()]; !found && n.kind == index.File && n.attrs.VersionID != 0 {
			files[n.parent()] = t.view(n)
		}
	})
	return slices.Collect(maps.Values(files))
}

// Dirs returns the directories that the kernel holds.
func (t *Table) Dirs() (dirs []*Node) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	t.slots.each(func(n *Node) {
		if n.IsDir() {
			dirs = append(dirs, n)
		}
	})
	return dirs
}
