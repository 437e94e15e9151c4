package openfile

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// Record is what the mount's next server needs of the table, or of a change to it.
type Record struct {
	Handles []HandleRecord
	Files   []FileRecord
	// Backings is in every full record but that of a handover. A brief record has Closing instead, which adds to it.
	Backings *BackingsRecord
	Closing  []int32
}

// BackingsRecord shows which cache files a server that died may have left with the kernel: those that it
// was closing, and any after the last that it knew of, since the kernel's IDs count up.
type BackingsRecord struct {
	Last    int32
	Closing []int32
}

// HandleRecord replaces any earlier record of its Handle. If Node is 0, the handle has been released.
type HandleRecord struct {
	Handle Handle
	Node   nodes.ID
	Access Access
	Opener Process
	Route  route
	Loss   loss
}

// FileRecord replaces any earlier record of its Node.
type FileRecord struct {
	Node    nodes.ID
	State   state
	Backing int32
	// These are recorded only for a blank file, or at a handover.
	Draft     *upload.Handover
	ChangedBy []Process
}

// unrecorded is what has changed in a shard since it was last recorded. The file of each of its handles is among its files.
type unrecorded struct {
	handles []Handle
	files   []*file
	brief   Record // Its slices are used again for each brief record.
}

func (u *unrecorded) clear() {
	clear(u.files)
	u.handles, u.files = u.handles[:0], u.files[:0]
}

// markUnrecorded, markHandleUnrecorded and handleRecord require the file's shard.
func (t *Table) markUnrecorded(f *file) {
	if t.Journal == nil {
		return
	}
	changed := &t.shardOf(f.node).State.unrecorded
	changed.files = append(changed.files, f)
	if t.mu.LockedWhole() { // Table.unlock deals with a change to one shard.
		t.Journal.Defer()
	}
}

func (t *Table) markHandleUnrecorded(h Handle, f *file) {
	if t.Journal != nil && h < firstOwnHandle {
		changed := &t.shardOf(f.node).State.unrecorded
		changed.handles = append(changed.handles, h)
		t.markUnrecorded(f)
	}
}

func (t *Table) handleRecord(h Handle) HandleRecord {
	open, known := t.handles.Get(h)
	if !known {
		return HandleRecord{Handle: h}
	}
	return HandleRecord{Handle: h, Node: open.file.node.ID(), Access: open.Access, Opener: open.opener, Route: open.route, Loss: open.loss}
}

// backingsRecord requires every shard, so that no cache file is being registered.
func (t *Table) backingsRecord() *BackingsRecord {
	var all BackingsRecord
	for s := range t.mu.All() {
		all.Last, all.Closing = max(all.Last, s.State.lastBacking), append(all.Closing, s.State.closing...)
	}
	return &all
}

func (f *file) record() FileRecord {
	s := FileRecord{Node: f.node.ID(), State: f.state, Backing: f.backing}
	if !f.state.blank() && f.state != committing {
		return s
	}
	s.Draft = f.draft.Blank()
	if s.Draft == nil {
		return s
	}
	s.State, s.ChangedBy = truncated, slices.Collect(maps.Keys(f.changedBy))
	if s.Draft.NeverStored {
		s.State = created
	}
	return s
}

// appendUnrecorded adds the changes of a locked shard to s.
func (t *Table) appendUnrecorded(s *Record, from *shardState) {
	changed := &from.unrecorded
	changed.handles, changed.files = slices.Compact(changed.handles), slices.Compact(changed.files)
	for _, h := range changed.handles {
		s.Handles = append(s.Handles, t.handleRecord(h))
	}
	for _, f := range changed.files {
		if from.files[f.node] == f {
			s.Files = append(s.Files, f.record())
		}
	}
}

// TakeUnrecorded fills s with the deferred changes, and uses its slices again. It requires Pause.
func (t *Table) TakeUnrecorded(s *Record) {
	s.Handles, s.Files, s.Backings = s.Handles[:0], s.Files[:0], t.backingsRecord()
	for shard := range t.mu.All() {
		t.appendUnrecorded(s, &shard.State)
		shard.State.unrecorded.clear()
	}
}

// RecordAll returns the whole table. It requires Pause.
func (t *Table) RecordAll() (s Record) {
	s.Backings = t.backingsRecord()
	for h := range t.handles.Clone() {
		if h < firstOwnHandle {
			s.Handles = append(s.Handles, t.handleRecord(h))
		}
	}
	for f := range t.allFiles {
		s.Files = append(s.Files, f.record())
	}
	return s
}

// PrepareHandover returns ErrBusy while some change is held only by an upload under way, or by another file. If it succeeds, no
// file gets such a change until cancel is called.
func (t *Table) PrepareHandover() (cancel func(), err error) {
	cancel = t.Spooler.ExpectHandover()
	if slices.ContainsFunc(t.filesIn(state.hasNamedDraft), func(open fileView) bool { return !open.draft.CanHandOver() }) {
		cancel()
		return nil, ErrBusy
	}
	return cancel, nil
}

// HandOver ends every draft, and returns a record of them. No operation may follow it.
func (t *Table) HandOver() (s Record) {
	for _, open := range t.filesIn(func(s state) bool { return s.hasNamedDraft() || s == scratch }) {
		f, draft := open.file, open.draft
		handover, err := draft.HandOver()
		if err != nil { // The next server will treat its changes as lost.
			draft.Rescue(err)
			continue
		}
		locked := t.readLock(f.node)
		recorded := f.record()
		recorded.Draft, recorded.ChangedBy = &handover, slices.Collect(maps.Keys(f.changedBy))
		locked.RUnlock()
		s.Files = append(s.Files, recorded)
	}
	return s
}

// Inherited is the state that an earlier server's records add up to. Its zero value is empty.
type Inherited struct {
	handles  map[Handle]HandleRecord
	files    map[nodes.ID]FileRecord
	backings BackingsRecord
}

// Add applies the next record.
func (in *Inherited) Add(s *Record) {
	if in.handles == nil {
		in.handles, in.files = map[Handle]HandleRecord{}, map[nodes.ID]FileRecord{}
	}
	for _, h := range s.Handles {
		if h.Node == 0 {
			delete(in.handles, h.Handle)
		} else {
			in.handles[h.Handle] = h
		}
	}
	for _, f := range s.Files {
		in.files[f.Node] = f
	}
	if s.Backings != nil {
		in.backings = *s.Backings
	}
	in.backings.Closing = append(in.backings.Closing, s.Closing...)
}

// CloseLeftBackings is called after Restore, with the last ID that the kernel has given out. It closes the cache files that the
// earlier server left with the kernel and that no file uses. Each would otherwise keep its disk space for good.
func (t *Table) CloseLeftBackings(in *Inherited, newest int32, closeBacking func(id int32)) {
	used := map[int32]bool{}
	t.mu.Lock()
	for f := range t.allFiles {
		used[f.backing] = true
	}
	for s := range t.mu.All() {
		s.State.lastBacking = newest
	}
	t.mu.Unlock()
	for _, id := range in.backings.Closing {
		closeBacking(id)
	}
	for id := newest; id > in.backings.Last; id-- {
		if !used[id] {
			closeBacking(id)
		}
	}
}

// Restore fills a new table, after the nodes have been restored. The table must then be recorded whole.
func (t *Table) Restore(in *Inherited) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for h, s := range in.handles {
		n := t.Nodes.Get(s.Node)
		if n == nil {
			continue
		}
		f := t.register(h, n, s.Access, s.Opener)
		if s.Route != undecided {
			t.takeRoute(h, s.Route)
		}
		f.backing = in.files[s.Node].Backing
		if s.Loss != noLoss {
			t.noteLoss(h, s.Loss)
		}
	}
	for f := range t.allFiles {
		n := f.node
		if f.backing != 0 {
			t.Nodes.Freeze(n, t.Nodes.View(n).VersionID)
			t.Nodes.NotePassedThrough(n)
			t.passedThrough.Add(1)
		}
		f.state = t.restoreChanges(f, new(in.files[n.ID()]))
	}
	t.failLostHandles()
	for _, n := range t.Nodes.CopiedUnder(t.Nodes.Get(nodes.RootID)) {
		if t.fileOf(n) == nil {
			t.reserveAgain(n)
		}
	}
	for s := range t.mu.All() {
		s.State.unrecorded = unrecorded{}
	}
}

// WriterNode returns the node that h has open for writing, or nil. A resent open finds its handle this way, and must keep it:
// releasing it to open it again would commit a file that has only been created or emptied.
func (t *Table) WriterNode(h Handle) *nodes.Node {
	if open, _ := t.handles.Get(h); open.Write {
		return open.file.node
	}
	return nil
}

// reserveAgain keeps an unlinked file's copy that no recorded handle uses, since the handles of Reserve are not recorded. The
// expected open may still come, and only a last close removes the copy. It requires the file's shard.
func (t *Table) reserveAgain(n *nodes.Node) {
	h := t.ownHandle()
	t.register(h, n, Access{}, Nobody).state = unlinked
	time.AfterFunc(openFollows, func() { t.unregister(h) })
}

// restoreChanges takes over a file's draft if the record has one, and returns the file's state. It requires the file's shard.
func (t *Table) restoreChanges(f *file, s *FileRecord) state {
	v := t.Nodes.View(f.node)
	if s.Draft != nil {
		draft, err := t.Spooler.TakeOver(v.Volume.Bucket, storedFile{t, f.node}, s.Draft)
		if err == nil {
			t.setDraft(f, draft)
			f.changedBy = map[Process]bool{}
			for _, p := range s.ChangedBy {
				f.changedBy[p] = true
			}
			if s.State.blank() {
				draft.MayHaveBeenCommitted()
			}
			return s.State
		}
		t.Log.Error("a file could not be taken over", "object", v.Path, "error", err)
	}
	switch {
	case s.State == readOnly, s.State == clean:
		return readOnly
	case s.State == unlinked:
		return unlinked
	case !s.State.isLost():
		t.Log.Error("an open file's uncommitted changes are gone, and its writers will get an error", "object", v.Path)
	}
	return lost
}

// draftInherited starts the draft of a file that an earlier server opened for writing.
func (t *Table) draftInherited(ctx context.Context, n *nodes.Node) error {
	release, err := t.LockPath(ctx, n)
	if err != nil {
		return err
	}
	defer release()
	open := t.find(n)
	err = t.whyDropped(n, open.state)
	if err != nil {
		return err
	}
	if open.writers == 0 {
		return ErrNotOpen
	}
	return t.admit(ctx, open.file, Access{Write: true})
}
