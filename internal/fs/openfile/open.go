package openfile

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
)

// Open registers a descriptor. It returns nodes.ErrStale for a node that no longer stands for its name.
func (t *Table) Open(ctx context.Context, h Handle, n *nodes.Node, access Access, by Process) error {
	if access.Write {
		release, err := t.LockPath(ctx, n)
		if err != nil {
			return err
		}
		defer release()
	}
	// This comes first, so that a removal either sees the descriptor or is seen by it.
	locked := t.lock(n)
	f := t.register(h, n, access, by)
	t.unlock(locked)
	var err error
	if access.Write {
		err = t.excludePassthrough(ctx, f)
	}
	if err == nil {
		err = t.admit(ctx, f, access)
	}
	if err != nil {
		t.unregister(h)
	}
	return err
}

func (t *Table) admit(ctx context.Context, f *file, access Access) error {
	v, err := t.Nodes.ViewAtRest(ctx, f.node)
	switch {
	case err != nil:
		return err
	case v.Fate == nodes.Unlinked:
		return t.admitUnlinked(f, &v, access)
	case !v.Attached:
		return nodes.ErrStale
	case access.Write:
		return t.admitWriter(ctx, f, &v)
	}
	v.Object().Touch()
	if v.Fetched != 0 && !t.CheckAtOpen || t.find(f.node).state.uncommitted() {
		return nil
	}
	return t.confirm(ctx, f, v)
}

// admitUnlinked lets a file that has lost its name be opened, if its bytes have been kept.
func (t *Table) admitUnlinked(f *file, v *nodes.View, access Access) error {
	locked := t.lock(f.node)
	defer t.unlock(locked)
	kept := v.Copy != "" || v.Size == 0 || f.state == scratch && f.draft.SelfContained()
	if !f.state.isUnlinked() || !kept {
		t.contended.add(nameInDir{v.Parent, v.Name})
		return nodes.ErrStale
	}
	if access.Write {
		t.startDraft(f, v, &bucket.Object{Version: v.Version})
	}
	return nil
}

// admitWriter gives a file its draft, and requires its path lock. It always asks the bucket, since a change from before the open
// would make the commit fail, and shells do not report a failed close.
func (t *Table) admitWriter(ctx context.Context, f *file, v *nodes.View) error {
	live, err := t.stat(ctx, f.node, v)
	if err != nil {
		return err
	}
	draft := t.find(f.node).draft
	// A file that has never been stored has version 0, as has an object that is absent.
	if !v.Covers(live.Version) && (draft == nil || !draft.MayHaveWritten(ctx, live)) {
		t.Nodes.Disown(f.node, nodes.Live).Await(nodes.KernelTimeout)
		return nodes.ErrStale
	}
	right := volume.ToReplace
	if live.VersionID == 0 {
		right = volume.ToCreate
	}
	err = v.Volume.CheckRights(ctx, v.Path, right)
	if err != nil {
		return err
	}
	started := t.startDraftUnlessGrown(f, v, live)
	if !started { // The kernel's second lookup gets the new size.
		t.Nodes.AwaitGrowth(f.node)
		return nodes.ErrStale
	}
	return nil
}

// startDraftUnlessGrown fails if the file has grown by another client's append since v, or so recently that the kernel has the
// old size. The draft would lack the new bytes, or the kernel would append over them.
func (t *Table) startDraftUnlessGrown(f *file, v *nodes.View, o *bucket.Object) (started bool) {
	locked := t.lock(f.node)
	defer t.unlock(locked)
	frozen := t.Nodes.Freeze(f.node, v.VersionID)
	if !frozen {
		return false
	}
	defer t.Nodes.Thaw(f.node) // A file with a draft does not grow.
	if t.Nodes.View(f.node).Size != v.Size {
		return false
	}
	t.startDraft(f, v, o)
	return true
}

// startDraft gives a file a draft that starts from o, unless it has one. It requires the file's shard.
func (t *Table) startDraft(f *file, v *nodes.View, o *bucket.Object) {
	if f.draft == nil {
		t.setDraft(f, t.Spooler.Edit(v.Volume.Bucket, storedFile{t, f.node}, o, v.Mtime))
	}
}

// setDraft requires the file's shard.
func (t *Table) setDraft(f *file, draft *upload.Writer) {
	f.draft = draft
	t.Nodes.SetDraft(f.node, draft)
	t.apply(f, drafted)
}

// stat returns the object that has a node's name, or one of version 0.
func (t *Table) stat(ctx context.Context, n *nodes.Node, v *nodes.View) (*bucket.Object, error) {
	asked := t.Index.Stamp()
	live, err := v.Volume.Content.Stat(ctx, v.Path)
	if err != nil {
		return &bucket.Object{}, bucket.Unless(err, bucket.ErrNotFound)
	}
	t.Nodes.Confirmed(n, t.Index.StatOf(live), asked)
	return live, nil
}

// confirm asks the bucket whether a reader's node is still current.
func (t *Table) confirm(ctx context.Context, f *file, v nodes.View) error {
	for {
		live, err := t.stat(ctx, f.node, &v)
		if err != nil || v.Covers(live.Version) {
			return err
		}
		if t.find(f.node).state.uncommitted() { // Its commit is either landing now, or will find the conflict.
			return nil
		}
		before := v
		v, err = t.Nodes.ViewAtRest(ctx, f.node)
		switch {
		case err != nil:
			return err
		case v.Fate == nodes.Unlinked:
			return t.admitUnlinked(f, &v, Access{})
		case v.Unmoved(&before):
			t.Nodes.Outdated(f.node).Await(nodes.KernelTimeout)
			return nodes.ErrStale
		}
	}
}

// NewFile describes a file to be created.
type NewFile struct {
	Handle    Handle
	Parent    *nodes.Node
	Name      string
	Metadata  map[string]string
	Append    bool
	Exclusive bool
	By        Process
}

// Create makes a file that reaches the bucket when it is first committed, and opens it.
func (t *Table) Create(nf NewFile) nodes.Info {
	b := t.Nodes.ViewDir(nf.Parent).Volume.Bucket
	t.mu.Lock() // The file's shard is not known before it has a node, and nobody may find that node without its file.
	defer t.mu.Unlock()
	var draft *upload.Writer
	info := t.Nodes.Created(nf.Parent, nf.Name, t.Index.ExtraOf(nf.Metadata), func(n *nodes.Node) nodes.Draft {
		draft = t.Spooler.Create(b, storedFile{t, n}, nf.Metadata, nf.Exclusive)
		return draft
	})
	f := t.register(nf.Handle, t.Nodes.Get(info.ID), Access{Write: true, Append: nf.Append}, nf.By)
	f.state, f.draft, f.changedBy = created, draft, map[Process]bool{nf.By: true}
	return info
}

// Release closes a descriptor, and ignores an unknown handle. Releasing the last writer commits any remaining changes.
func (t *Table) Release(h Handle) (err error) {
	if n := t.WriterNode(h); n != nil {
		release, _ := t.LockPath(context.Background(), n)
		defer release()
		err = t.releaseWriter(t.find(n))
	}
	t.unregister(h)
	return err
}

// releaseWriter commits and ends the draft if its last writer is leaving. It requires the file's path lock.
func (t *Table) releaseWriter(open fileView) (err error) {
	f, draft := open.file, open.draft
	switch s := open.state; {
	case open.writers != 1, !s.hasNamedDraft(), s.isLost():
		return nil
	case s != clean && s != failed:
		err = t.commit(f, draft)
	}
	if draft.Dirty() { // Closing the draft drops changes that the bucket lacks.
		t.Nodes.Disown(f.node, nodes.Abandoned).Await(nodes.KernelTimeout)
	}
	t.settle(f, draft)
	content := draft.Close()
	if content != nil {
		v := t.Nodes.View(f.node)
		v.Object().Ingest(content)
	}
	locked := t.lock(f.node)
	defer t.unlock(locked)
	t.Nodes.SetDraft(f.node, nil)
	f.draft, f.changedBy = nil, nil
	t.apply(f, lastWriterLeft)
	return err
}

// settle finishes an appendable object. Readers wait if that may give it a new version, or they would find the old one gone.
func (t *Table) settle(f *file, draft *upload.Writer) {
	if draft.Finalizes() {
		endMove := t.Nodes.BeginMove(f.node)
		defer endMove()
	}
	t.storing(f, draft, func(publish upload.Publish) { draft.Settle(t.ctx, publish) })
}

func (t *Table) unregister(h Handle) {
	open, locked := t.lockHandle(h)
	if locked == nil {
		return
	}
	f := open.file
	t.handles.Delete(h)
	f.count(open.Access, -1)
	if open.loss != noLoss {
		t.lostHandles.Add(-1)
	}
	unused := t.leaveRoute(open)
	t.markHandleUnrecorded(h, f)
	last := f.handles == 0
	if last {
		delete(locked.State.files, f.node)
	}
	t.unlock(locked)
	if unused != 0 {
		t.closeBacking(f.node, unused)
	}
	if !last {
		return
	}
	if f.closed != nil {
		close(f.closed)
	}
	if f.state.isLost() { // Its name must not wait for a rollback, which may be waiting for the bucket.
		t.Nodes.Disown(f.node, nodes.Abandoned).Await(nodes.KernelTimeout)
	}
	if f.state.isUnlinked() || f.state.isLost() {
		wait := t.dropUnlinked(f.node, f.draft)
		wait()
	}
}

// dropUnlinked frees a file's draft and temporary copy. The returned function waits for the copy's deletion.
func (t *Table) dropUnlinked(n *nodes.Node, draft *upload.Writer) (wait func()) {
	if draft != nil {
		t.Nodes.SetDraft(n, nil)
		_ = draft.Close().Close() // Closing a nil file only returns an error.
	}
	v := t.Nodes.View(n)
	if v.Copy == "" {
		return func() {}
	}
	t.Nodes.DropCopy(n)
	v.Object().Discard()
	return t.Spooler.CleanUp(func(ctx context.Context) { v.Volume.Bucket.Temps().Remove(ctx, v.Copy) })
}

// Forgotten drops the handles of a node that the kernel has forgotten. No release comes for a handle whose reply died with an
// earlier server, nor for any once the kernel has begun to open files by itself.
func (t *Table) Forgotten(n *nodes.Node) {
	if !t.IsOpen(n) {
		return
	}
	for h, open := range t.handles.Clone() {
		if open.file.node == n && h < firstOwnHandle && !open.Write { // A writer's release is still to come.
			t.unregister(h)
		}
	}
}

// ErrNotOpen is for a write through a handle that is not open for it.
var ErrNotOpen = errors.New("the file is not open for writing")
