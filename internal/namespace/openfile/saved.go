package openfile

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/namespace/nodes"
	"github.com/cistern-fs/cistern/internal/upload"
)

// ErrLost is for the writer of a file whose changes died with the mount's server.
var ErrLost = errors.New("the mount's server has died, and with it the changes to this file since its last close or fsync")

// Saved is what the mount's next server needs of the table, or of a change to it.
type Saved struct {
	Handles []SavedHandle
	Files   []SavedFile
}

// SavedHandle replaces any earlier one of its Handle. Without a Node it has been released.
type SavedHandle struct {
	Handle Handle
	Node   nodes.ID
	Access Access
	Opener Process
	Route  route
}

// SavedFile replaces any earlier one of its Node.
type SavedFile struct {
	Node    nodes.ID
	State   state
	Backing int32
	Drafted bool
	// These are saved only for a server that takes over in good order.
	Draft    *upload.Handover
	Changers []Process
}

// unsaved is what has changed since it was last saved. Table.mu guards it.
type unsaved struct {
	handles []Handle
	files   []*file
}

// markUnsaved, markHandleUnsaved and savedHandle require Table.mu.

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
	return SavedHandle{Handle: h, Node: open.file.node.ID(), Access: open.Access, Opener: open.opener, Route: open.route}
}

func (f *file) saved() SavedFile {
	return SavedFile{Node: f.node.ID(), State: f.state, Backing: f.backing, Drafted: f.draft != nil}
}

// TakeUnsaved fills s with what has changed since the last call, and uses its slices again.
func (t *Table) TakeUnsaved(s *Saved) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.Handles, s.Files = s.Handles[:0], s.Files[:0]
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

// CanHandOver gives ErrBusy while a file has changes that only an upload under way, or another file, holds.
func (t *Table) CanHandOver() error {
	if len(t.drafts(func(f *file) bool { return !f.draft.CanHandOver() })) > 0 {
		return ErrBusy
	}
	return nil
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
	handles map[Handle]SavedHandle
	files   map[nodes.ID]SavedFile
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
	}
	for n, f := range t.files {
		if f.backing != 0 {
			t.Nodes.Freeze(n, t.Nodes.View(n).Generation)
			t.passedThrough++
		}
		t.restoreChanges(f, new(in.files[n.ID()]))
	}
	for _, n := range t.Nodes.Copied() {
		if t.files[n] == nil {
			t.reserveAgain(n)
		}
	}
	t.unsaved = unsaved{}
}

// reserveAgain is for a copy that no saved handle keeps, since those of Reserve are not saved. The open
// may still come, and only a last close removes the copy. It requires Table.mu.
func (t *Table) reserveAgain(n *nodes.Node) {
	h := t.ownHandle()
	t.register(h, n, Access{}, Nobody).state = unlinked
	time.AfterFunc(openFollows, func() { t.unregister(h) })
}

// restoreChanges requires Table.mu. A writer whose file had no changes gets a draft at its next change.
func (t *Table) restoreChanges(f *file, s *SavedFile) {
	v := t.Nodes.View(f.node)
	if s.Draft != nil {
		draft, err := t.Spooler.TakeOver(v.Volume.Remote, storedFile{t, f.node}, s.Draft)
		if err == nil {
			f.state, f.draft, f.changers = s.State, draft, map[Process]bool{}
			for _, p := range s.Changers {
				f.changers[p] = true
			}
			t.Nodes.SetDraft(f.node, draft)
			return
		}
		t.Log.Error("a file could not be taken over", "object", v.Path, "error", err)
	}
	switch {
	case s.State == readOnly, s.State == clean:
	case s.State == unlinked && !s.Drafted:
		f.state = unlinked
	default:
		f.state = lost
		t.Nodes.Disown(f.node, nodes.Abandoned)
		if s.State != lost {
			t.Log.Error("an open file's uncommitted changes are gone, and its writers will get an error", "object", v.Path)
		}
	}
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
