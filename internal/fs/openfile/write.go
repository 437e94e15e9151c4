package openfile

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// Read reads up to len(buf) bytes at off into result, which may point into buf.
func (t *Table) Read(ctx context.Context, n *nodes.Node, buf []byte, off int64, result *content.Result) error {
	for {
		draft := t.draftToRead(n)
		if draft == nil {
			err := t.Reader.Read(ctx, n, buf, off, result)
			// A commit of this mount may have replaced the object, and not have its reply yet.
			if !errors.Is(err, nodes.ErrStale) || t.draftToRead(n) == nil {
				return err
			}
			continue
		}
		count, err := draft.ReadAt(ctx, buf, off)
		if errors.Is(err, upload.ErrClosed) {
			return t.Reader.Read(ctx, n, buf, off, result)
		}
		if err == nil {
			result.Slices = append(result.Slices, buf[:count])
		}
		return err
	}
}

// draftToRead returns the draft of n if it has bytes that the stored object lacks, or has the whole file on disk.
func (t *Table) draftToRead(n *nodes.Node) *upload.Writer {
	if n.LargeObject() != nil {
		return nil
	}
	draft := t.find(n).draft
	if draft == nil || !draft.Dirty() && !draft.SelfContained() {
		return nil
	}
	return draft
}

// edit makes a change to a file that is open for writing.
func (t *Table) edit(ctx context.Context, n *nodes.Node, e event, by Process, change func(*upload.Writer) error) error {
	open := t.find(n)
	for open.draft == nil {
		err := t.draftInherited(ctx, n)
		if err != nil {
			return err
		}
		open = t.find(n)
	}
	err := t.retryAfterMoves(ctx, n, func() error { return change(open.draft) })
	switch {
	case err != nil && e == wroteMapped: // The kernel does not send those pages again.
		open.draft.Lose(err)
		t.Nodes.Disown(n, nodes.Live)
	case bucket.IsAny(err, upload.ErrNoSpace, upload.ErrSpool):
		t.Nodes.Disown(n, nodes.Live).Await(nodes.KernelTimeout)
	}
	t.noteChange(open.file, e, by)
	return err
}

// retryAfterMoves repeats a change that did not find the stored bytes because this mount was renaming or removing the file. A
// change holds no path lock, so that a long download keeps no rename waiting.
func (t *Table) retryAfterMoves(ctx context.Context, n *nodes.Node, change func() error) error {
	for {
		before := t.Nodes.View(n)
		err := change()
		if !errors.Is(err, bucket.ErrPrecondition) {
			return err
		}
		now, waitErr := t.Nodes.ViewAtRest(ctx, n)
		if waitErr != nil {
			return waitErr
		}
		if now.Unmoved(&before) {
			return err
		}
	}
}

// noteChange must follow every call that may have changed a draft, and come before its reply. So a file whose draft has
// an acknowledged change is never clean, even if a commit ran during the call.
func (t *Table) noteChange(f *file, e event, by Process) {
	locked := t.lock(f.node)
	defer t.unlock(locked)
	if f.draft == nil || !f.draft.Dirty() { // The call changed nothing, or a commit has already stored its change.
		return
	}
	if f.changedBy == nil {
		f.changedBy = map[Process]bool{}
	}
	f.changedBy[by] = true
	t.apply(f, e)
	if f.state.blank() { // The journal holds all of a blank file, so each change must be recorded.
		t.markUnrecorded(f)
	}
}

// Write writes all of data.
func (t *Table) Write(ctx context.Context, n *nodes.Node, data []byte, off int64, by Process) error {
	return t.edit(ctx, n, wrote, by, func(w *upload.Writer) error { return w.WriteAt(ctx, data, off) })
}

// WriteBack writes pages of a shared mapping.
func (t *Table) WriteBack(ctx context.Context, n *nodes.Node, data []byte, off int64, by Process) error {
	return t.edit(ctx, n, wroteMapped, by, func(w *upload.Writer) error { return w.WriteAt(ctx, data, off) })
}

// Truncate sets the size of a file that is open for writing.
func (t *Table) Truncate(ctx context.Context, n *nodes.Node, size int64, by Process) error {
	return t.edit(ctx, n, wrote, by, func(w *upload.Writer) error { return w.Truncate(ctx, size) })
}

// Empty truncates a file for O_TRUNC, which does not count as a write.
func (t *Table) Empty(ctx context.Context, n *nodes.Node, by Process) error {
	return t.edit(ctx, n, emptied, by, func(w *upload.Writer) error { return w.Truncate(ctx, 0) })
}

// TruncateByName sets the size of a file, and commits that unless a writer's close will.
func (t *Table) TruncateByName(ctx context.Context, n *nodes.Node, size int64, by Process) error {
	h := t.ownHandle()
	err := t.Open(ctx, h, n, Access{Write: true}, by)
	if err != nil {
		return err
	}
	err = t.Truncate(ctx, n, size, by)
	return errors.Join(err, t.Release(h))
}

// EmptyBeforeOpen is for a kernel that sends O_TRUNC as a truncation by name, followed by the open. Committing that
// would publish an empty object. So it keeps the file open until the writer has come, or until it seems that none will.
func (t *Table) EmptyBeforeOpen(ctx context.Context, n *nodes.Node, by Process) error {
	h := t.ownHandle()
	err := t.Open(ctx, h, n, Access{Write: true}, by)
	if err != nil {
		return err
	}
	err = t.Empty(ctx, n, by)
	if err != nil {
		return errors.Join(err, t.Release(h))
	}
	time.AfterFunc(openFollows, func() { _ = t.Release(h) }) // A commit that fails logs where it has rescued the file.
	return nil
}

// Annotate makes a change of metadata part of the file's next commit, and reports false if none is due. It requires the file's
// path lock.
func (t *Table) Annotate(ctx context.Context, n *nodes.Node, p bucket.Patch, by Process) (pending bool, err error) {
	open := t.find(n)
	if open.draft == nil {
		return false, nil
	}
	metadata, err := open.draft.Annotate(ctx, p)
	if metadata == nil {
		return false, err
	}
	t.Nodes.Annotated(n, t.Index.ExtraOf(metadata))
	t.noteChange(open.file, annotated, by)
	return true, nil
}

// Flush is called at the close of any copy of a descriptor. It commits only for a process that has changed the file, since a
// child that merely inherited the descriptor must not publish half of it. Nor does it commit a blank file if hasAnother says that
// the process has another descriptor for writing, as a shell has after dup2.
func (t *Table) Flush(n *nodes.Node, by Process, hasAnother func() bool) error {
	locked := t.readLock(n)
	f := t.fileOf(n)
	due := f != nil && f.state.needsSync() && (by == Unseen || f.changedBy[by] || f.changedBy[Unseen])
	empty := due && f.state.blank()
	// An unseen process may have another descriptor too, so its object must not be emptied before it has been written.
	unsure := due && f.state == truncated && by == Unseen
	locked.RUnlock()
	if !due || unsure || empty && hasAnother() {
		return nil
	}
	err := t.Sync(n)
	// The release comes after the close has returned. Until then, the name would show changes that are about to be dropped.
	if open := t.find(n); open.state == failed && open.writers == 1 {
		t.Nodes.Disown(n, nodes.Live).Await(nodes.KernelTimeout)
	}
	return err
}

// Sync commits the file as it is now.
func (t *Table) Sync(n *nodes.Node) error {
	open := t.find(n)
	if open.state.needsSync() {
		release, _ := t.LockPath(context.Background(), n)
		defer release()
		open = t.find(n) // Another commit, or the last close, may have come first.
	}
	if !open.state.needsSync() {
		return t.whyDropped(n, open.state)
	}
	return t.commit(open.file, open.draft)
}

// whyDropped returns an error if a file with nothing to commit once had changes that were never stored.
func (t *Table) whyDropped(n *nodes.Node, s state) error {
	switch {
	case s.isLost():
		return ErrLost
	case t.Nodes.View(n).Fate == nodes.Abandoned:
		return nodes.ErrStale
	}
	return nil
}

// commit sends a file's changes to the bucket. It requires the file's path lock.
func (t *Table) commit(f *file, draft *upload.Writer) error {
	t.detachCopies(f)
	t.lockAndApply(f, commitBegan)
	var err error
	t.storing(f, draft, func(publish upload.Publish) { err = draft.Commit(t.ctx, publish) })
	t.Nodes.View(f.node).Volume.NoteOutcome(err)
	if err == nil {
		t.lockAndApply(f, commitReturned)
		return nil
	}
	t.lockAndApply(f, commitFailed)
	if errors.Is(err, bucket.ErrPrecondition) || errors.Is(err, upload.ErrNoSpace) {
		t.Nodes.Disown(f.node, nodes.Live).Await(nodes.KernelTimeout)
	}
	return err
}

// storing gives the node each object that store publishes, and then frees what was cached of the objects that they replace.
func (t *Table) storing(f *file, draft *upload.Writer, store func(upload.Publish)) {
	var replaced []*content.Object
	store(func(o *bucket.Object, current bool) {
		before := t.Nodes.View(f.node)
		before.Volume.Content.NotePages(o.Name, o.Version)
		if appended := o.Appendable && o.VersionID == before.VersionID; !appended && !draft.NeverStored() {
			replaced = append(replaced, before.Object())
		}
		locked := t.lock(f.node)
		defer t.unlock(locked)
		t.Nodes.Stored(f.node, t.Index.StatOf(o))
		if current {
			f.changedBy = nil
			t.apply(f, committed)
		}
	})
	for _, o := range replaced {
		o.Discard()
	}
}

func (t *Table) lockAndApply(f *file, e event) {
	locked := t.lock(f.node)
	defer t.unlock(locked)
	t.apply(f, e)
}

// syncAll commits the wanted files in parallel. A failure is logged, and the file's close tries again.
func (t *Table) syncAll(wanted func(fileView) bool) {
	var commits sync.WaitGroup
	for _, open := range t.filesIn(state.uncommitted) {
		commits.Go(func() {
			if wanted(open) {
				_ = t.Sync(open.file.node)
			}
		})
	}
	commits.Wait()
}
