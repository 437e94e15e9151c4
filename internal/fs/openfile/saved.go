package openfile

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// Saved is what the mount's next server needs of the table, or of a change to it.
type Saved struct {
	Handles []SavedHandle
	Files   []SavedFile
	// Backings is in every record but that of a handover.
	Backings *SavedBackings
}

// SavedBackings shows which cache files a server that died may have left with the kernel: those that it
// was closing, and any after the last that it knew of, since the kernel's IDs count up.
type SavedBackings struct {
	Last    int32
	Closing []int32
}

// SavedHandle replaces any earlier one of its Handle. Without a Node it has been released.
type SavedHandle struct {
	Handle Handle
	Node   nodes.ID
	Access Access
	Opener Process
	Route  route
	Loss   loss
}

// SavedFile replaces any earlier one of its Node.
type SavedFile struct {
	Node    nodes.ID
	State   state
	Backing int32
	Drafted bool
	// Unless the file is blank, these are saved only for a server that takes over in good order.
	Draft    *upload.Handover
	Changers []Process
}

// unsaved is what has changed since it was last saved. Table.mu guards it.
type unsaved struct {
	handles []Handle
	files   []*file
}

// markUnsaved, markHandleUnsaved, savedHandle and savedBackings require Table.mu.

func (t *Table) markUnsaved(f *file) {
	if t.OnUnsaved != nil {
		t.unsaved.files = append(t.unsaved.files, f)
		t.OnUnsaved()
	}
}

func (t *Table) markHandleUnsaved(h Handle, f *file) {
	if t.OnUnsaved != nil && h < firstOwnHandle {
		t.unsaved.handles = append(t.unsaved.handles, h)
		t.markUnsaved(f)
	}
}

func (t *Table) savedHandle(h Handle) SavedHandle {
	open, known := t.handles[h]
	if !known {
		return SavedHandle{Handle: h}
	}
	return SavedHandle{Handle: h, Node: open.file.node.ID(), Access: open.Access, Opener: open.opener, Route: open.route, Loss: open.loss}
}

func (t *Table) savedBackings() *SavedBackings {
	return &SavedBackings{Last: t.lastBacking, Closing: slices.Clone(t.closing)}
}

func (f *file) saved() SavedFile {
	s := SavedFile{Node: f.node.ID(), State: f.state, Backing: f.backing, Drafted: f.draft != nil}
	if f.draft == nil || !f.state.blank() && f.state != committing {
		return s
	}
	s.Draft = f.draft.Blank()
	if s.Draft == nil {
		return s
	}
	s.State, s.Changers = truncated, slices.Collect(maps.Keys(f.changers))
	if s.Draft.NeverStored {
		s.State = created
	}
	return s
}

// TakeUnsaved fills s with what has changed since the last call, and uses its slices again.
func (t *Table) TakeUnsaved(s *Saved) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.Handles, s.Files, s.Backings = s.Handles[:0], s.Files[:0], t.savedBackings()
	for _, h := range slices.Compact(t.unsaved.handles) {
		s.Handles = append(s.Handles, t.savedHandle(h))
	}
	for _, f := range slices.Compact(t.unsaved.files) {
		if t.files[f.node] == f {
			s.Files = append(s.Files, f.saved())
		}
	}
	t.unsaved = unsaved{handles: t.unsaved.handles[:0], files: t.unsaved.files[:0]}
}

// SaveAll returns the whole table.
func (t *Table) SaveAll() (s Saved) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	s.Backings = t.savedBackings()
	for h := range t.handles {
		if h < firstOwnHandle {
			s.Handles = append(s.Handles, t.savedHandle(h))
		}
	}
	for _, f := range t.files {
		s.Files = append(s.Files, f.saved())
	}
	return s
}

// PrepareHandover gives ErrBusy while a file has changes that only an upload under way, or another file, holds.
// Otherwise no file comes to have such changes until cancel is called.
func (t *Table) PrepareHandover() (cancel func(), err error) {
	cancel = t.Spooler.ExpectHandover()
	if len(t.drafts(func(f *file) bool { return !f.draft.CanHandOver() })) > 0 {
		cancel()
		return nil, ErrBusy
	}
	return cancel, nil
}

// HandOver follows the last operation, and ends every draft.
func (t *Table) HandOver() (s Saved) {
	t.mu.RLock()
	files := maps.Clone(t.files)
	t.mu.RUnlock()
	for n := range files {
		f, draft := t.find(n)
		if draft == nil {
			continue
		}
		handover, err := draft.HandOver()
		if err != nil { // the next server takes its changes for lost
			draft.Rescue(err)
			continue
		}
		t.mu.RLock()
		saved := f.saved()
		saved.Draft, saved.Changers = &handover, slices.Collect(maps.Keys(f.changers))
		t.mu.RUnlock()
		s.Files = append(s.Files, saved)
	}
	return s
}

// Inherited is the sum of what an earlier server has saved. Its zero value is empty.
type Inherited struct {
	handles  map[Handle]SavedHandle
	files    map[nodes.ID]SavedFile
	backings SavedBackings
}

// Add takes what was saved next.
func (in *Inherited) Add(s *Saved) {
	if in.handles == nil {
		in.handles, in.files = map[Handle]SavedHandle{}, map[nodes.ID]SavedFile{}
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
}

// CloseLeftBackings closes the cache files that the earlier server left with the kernel and no file uses. Each would
// keep its entry on the disk for good. newest is the last ID that the kernel has given out. It follows Restore.
func (t *Table) CloseLeftBackings(in *Inherited, newest int32, closeBacking func(id int32)) {
	used := map[int32]bool{}
	t.mu.Lock()
	for _, f := range t.files {
		used[f.backing] = true
	}
	t.lastBacking = newest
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

// Restore fills a new table, once the nodes are back. It is then to be saved whole.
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
	var dropped []*file
	for n, f := range t.files {
		if f.backing != 0 {
			t.Nodes.Freeze(n, t.Nodes.View(n).VersionID)
			t.Nodes.NotePassedThrough(n)
			t.passedThrough++
		}
		kept := t.restoreChanges(f, new(in.files[n.ID()]))
		if !kept {
			dropped = append(dropped, f)
		}
	}
	t.dropChanges(dropped)
	for _, n := range t.Nodes.Copied() {
		if t.files[n] == nil {
			t.reserveAgain(n)
		}
	}
	t.unsaved = unsaved{}
}

// WriterNode returns the node that h is open to write, or nil. A handle that is open before its open has been
// answered is an earlier server's. Releasing that would commit a file that has only been created or emptied.
func (t *Table) WriterNode(h Handle) *nodes.Node {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if open := t.handles[h]; open.Write {
		return open.file.node
	}
	return nil
}

// reserveAgain is for a copy that no saved handle keeps, since those of Reserve are not saved. The open
// may still come, and only a last close removes the copy. It requires Table.mu.
func (t *Table) reserveAgain(n *nodes.Node) {
	h := t.ownHandle()
	t.register(h, n, Access{}, Nobody).state = unlinked
	time.AfterFunc(openFollows, func() { t.unregister(h) })
}

// restoreChanges requires Table.mu. A writer whose file had no changes gets a draft at its next change.
func (t *Table) restoreChanges(f *file, s *SavedFile) (kept bool) {
	v := t.Nodes.View(f.node)
	if s.Draft != nil {
		draft, err := t.Spooler.TakeOver(v.Volume.Bucket, storedFile{t, f.node}, s.Draft)
		if err == nil {
			f.state, f.draft, f.changers = s.State, draft, map[Process]bool{}
			for _, p := range s.Changers {
				f.changers[p] = true
			}
			t.Nodes.SetDraft(f.node, draft)
			if s.State.blank() {
				draft.MayHaveBeenCommitted()
			}
			return true
		}
		t.Log.Error("a file could not be taken over", "object", v.Path, "error", err)
	}
	switch {
	case s.State == readOnly, s.State == clean:
	case s.State == unlinked && !s.Drafted:
		f.state = unlinked
	default:
		if s.State != lost {
			t.Log.Error("an open file's uncommitted changes are gone, and its writers will get an error", "object", v.Path)
		}
		return false
	}
	return true
}

// draftInherited starts the draft of a file that an earlier server opened for writing.
func (t *Table) draftInherited(ctx context.Context, n *nodes.Node) (*file, *upload.Writer, error) {
	release, err := t.Claim(ctx, n)
	if err != nil {
		return nil, nil, err
	}
	defer release()
	err = t.whyDropped(n)
	if err != nil {
		return nil, nil, err
	}
	t.mu.RLock()
	f := t.files[n]
	open := f != nil && f.writers > 0
	t.mu.RUnlock()
	if !open {
		return nil, nil, ErrNotOpen
	}
	err = t.admit(ctx, f, Access{Write: true})
	_, draft := t.find(n)
	return f, draft, err
}
