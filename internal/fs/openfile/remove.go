package openfile

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/pathlock"
)

const (
	// closeLag is how long after a close its release may arrive, since the kernel sends that in the background.
	closeLag = 10 * time.Millisecond
	// openFollows is how long after its lookup an open may arrive, on a busy machine.
	openFollows = 2 * time.Second
)

// ErrBusy is for the rename of a file that has passed the spool, in a bucket that takes it only over one connection to its present name.
// It is also for a new file under one of upload.Spooler.NeededNames.
var ErrBusy = errors.New("a file is being streamed under that name")

// ErrRemovedFileOpen keeps a directory from being removed.
var ErrRemovedFileOpen = errors.New("a removed file in it is still open, and cannot be copied to --temp-dir")

// AwaitClose waits briefly for the release of a file that may just have been closed, so that a removal need not copy it.
func (t *Table) AwaitClose(n *nodes.Node) {
	locked := t.lock(n)
	f := t.fileOf(n)
	if f == nil {
		t.unlock(locked)
		return
	}
	if f.closed == nil {
		f.closed = make(chan struct{})
	}
	closed := f.closed
	t.unlock(locked)
	notify.Await(closed, closeLag)
}

// NeverStored reports whether n is a new file that has yet to be committed.
func (t *Table) NeverStored(n *nodes.Node) bool {
	draft := t.find(n).draft
	return draft != nil && draft.NeverStored()
}

// SyncIfStored commits a file before its rename, which would otherwise publish its older object under the new name.
func (t *Table) SyncIfStored(n *nodes.Node) error {
	switch open := t.find(n); {
	case open.state.isLost() || t.hasLostWriter(n):
		return ErrLost
	case open.draft == nil || open.draft.NeverStored():
		return nil
	}
	return t.Sync(n)
}

// NotePresumed keeps every draft out of the cache, after a rename whose result is a bucket.Object.Presumed. That is rare.
func (t *Table) NotePresumed() {
	for _, open := range t.filesIn(state.hasNamedDraft) {
		open.draft.NotePresumed()
	}
}

// KeepMovable keeps the drafts at or under top from being tied to their present names, until release is called.
func (t *Table) KeepMovable(top *nodes.View) (release func(), err error) {
	var held []func()
	release = func() {
		for _, releaseOne := range held {
			releaseOne()
		}
	}
	for _, open := range t.filesIn(state.hasNamedDraft) {
		if v := t.Nodes.View(open.file.node); !pathlock.Covers(top.FullPath(), v.FullPath()) {
			continue
		}
		releaseOne, movable := open.draft.KeepMovable()
		if !movable {
			release()
			return nil, ErrBusy
		}
		held = append(held, open.draft.NameChanged, releaseOne)
	}
	return release, nil
}

// Removal is a file that is losing its name, to an unlink or a rename. Its methods do nothing on nil.
type Removal struct {
	table   *Table
	node    *nodes.Node
	temps   *bucket.Temps
	object  *content.Object
	standIn *bucket.Object // This is a copy for the file's open descriptors, or nil.
}

// PrepareRemoval calls keep to copy an open file to the name temp. If that fails, the file's readers will get nodes.ErrStale. The
// caller holds the file's path lock, and has called BeginMove.
func (t *Table) PrepareRemoval(ctx context.Context, n *nodes.Node, keep Keep, temp string) *Removal {
	v := t.Nodes.View(n)
	r := &Removal{table: t, node: n, temps: v.Volume.Bucket.Temps(), object: v.Object()}
	if open := t.find(n); open.file == nil || v.Size == 0 || open.draft != nil && open.draft.SelfContained() {
		return r
	}
	_, o, err := t.Reader.Object(ctx, n)
	if bucket.Unless(err, bucket.ErrNotFound) == nil { // The object may be gone because an earlier server set it aside.
		r.object = o
		r.standIn, err = keep(ctx, v.Volume.Bucket, o, temp)
	}
	if bucket.Unless(err, bucket.ErrNotFound) != nil {
		t.Log.Warn("a removed file cannot be kept for those who have it open", "object", v.Path, "error", err)
	}
	if err != nil {
		t.Spooler.CleanUp(func(ctx context.Context) { r.temps.Remove(ctx, temp) })
	}
	return r
}

// Cancel deletes the copy, after a removal has failed or if no descriptor needs it.
func (r *Removal) Cancel() {
	if r != nil && r.standIn != nil {
		r.table.Spooler.CleanUp(func(ctx context.Context) { r.temps.Remove(ctx, r.standIn.Name) })
	}
}

// Finish switches the file's descriptors to the copy. It is called after the object's removal, and before the move ends.
func (r *Removal) Finish() {
	if r == nil {
		return
	}
	t := r.table
	locked := t.lock(r.node)
	f := t.fileOf(r.node)
	var used *bucket.Object
	if f != nil {
		t.apply(f, removed)
		used = r.standIn
	}
	t.Nodes.MarkUnlinked(r.node, used)
	t.unlock(locked)
	if draft := t.find(r.node).draft; draft != nil {
		draft.NameChanged()
	}
	if used != nil {
		r.object.MovedTo(r.object.Bucket.Object(used.Name, used.Version))
		return
	}
	r.object.Discard()
	r.Cancel()
}

// SpoolCopiesUnder moves the copies of a directory's removed files to the spool, so that the directory can be removed. They must
// not move to another prefix, where other people may have the right to read them.
func (t *Table) SpoolCopiesUnder(ctx context.Context, dir *nodes.Node) error {
	for _, n := range t.Nodes.CopiedUnder(dir) {
		v := t.Nodes.View(n)
		if draft := t.draftForReaders(n, &v); draft != nil {
			err := bucket.Unless(draft.SpoolStored(ctx), upload.ErrClosed)
			if err != nil {
				return fmt.Errorf("%w: %s", ErrRemovedFileOpen, err.Error())
			}
		}
		t.Nodes.DropCopy(n)
		v.Object().Discard()
		v.Volume.Bucket.Temps().Remove(ctx, v.Copy)
	}
	return nil
}

// draftForReaders returns nil if no descriptor reads the file through the mount.
func (t *Table) draftForReaders(n *nodes.Node, v *nodes.View) *upload.Writer {
	locked := t.lock(n)
	defer t.unlock(locked)
	f := t.fileOf(n)
	if f == nil || v.Copy == "" {
		return nil
	}
	t.startDraft(f, v, &bucket.Object{Version: v.Version})
	return f.draft
}

// An open can lose a race with a rename over its name. The kernel then looks the name up again, but only once. So that lookup
// keeps the file open with Reserve, until the second open has had time to arrive.

type nameInDir struct {
	dir  *nodes.Node
	name string
}

// Contended reports whether an open of the name has just lost such a race.
func (t *Table) Contended(dir *nodes.Node, name string) bool {
	return t.contended.has(nameInDir{dir, name})
}

// Reserve keeps a file readable for a moment, even if it is replaced.
func (t *Table) Reserve(ctx context.Context, n *nodes.Node) error {
	h := t.ownHandle()
	err := t.Open(ctx, h, n, Access{}, Nobody)
	if err == nil {
		time.AfterFunc(openFollows, func() { t.unregister(h) })
	}
	return err
}
