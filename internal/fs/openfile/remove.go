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
	// closeLag is how long after a close its news may arrive: the kernel does not wait for it.
	closeLag = 10 * time.Millisecond
	// openFollows is how long after its lookup an open may arrive, on a busy machine.
	openFollows = 2 * time.Second
)

// ErrBusy is for the rename of a file whose start is only in an upload to its present name.
var ErrBusy = errors.New("the file is being streamed under its present name")

// ErrRemovedFileOpen is for the removal of a directory.
var ErrRemovedFileOpen = errors.New("a removed file in it is still open, and cannot be copied to --temp-dir")

// AwaitClose saves keeping a copy of a file that has only just been closed.
func (t *Table) AwaitClose(n *nodes.Node) {
	t.mu.Lock()
	f := t.files[n]
	if f == nil {
		t.mu.Unlock()
		return
	}
	if f.closed == nil {
		f.closed = make(chan struct{})
	}
	closed := f.closed
	t.mu.Unlock()
	notify.Await(closed, closeLag)
}

// NeverStored reports whether n is a new file that has yet to be committed.
func (t *Table) NeverStored(n *nodes.Node) bool {
	draft := t.find(n).draft
	return draft != nil && draft.NeverStored()
}

// SyncIfStored commits a changed file whose object is older, which a rename would otherwise publish.
func (t *Table) SyncIfStored(n *nodes.Node) error {
	switch open := t.find(n); {
	case open.state.isLost() || t.hasLostWriter(n):
		return ErrLost
	case open.draft == nil || open.draft.NeverStored():
		return nil
	}
	return t.Sync(n)
}

// NotePresumed tells every draft of a bucket.Object.Presumed. That is rare, and costs them only their place in the cache.
func (t *Table) NotePresumed() {
	for _, open := range t.filesIn(state.hasNamedDraft) {
		open.draft.NotePresumed()
	}
}

// KeepMovable lets the drafts at or under top be renamed, until release is called.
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
	standIn *bucket.Object // a copy for those who have the file open, or nil
}

// PrepareRemoval requires the node's claim, and follows BeginMove. If no copy can be made, the file's
// readers will get nodes.ErrStale. keep makes that copy under the name temp.
func (t *Table) PrepareRemoval(ctx context.Context, n *nodes.Node, keep Keep, temp string) *Removal {
	v := t.Nodes.View(n)
	r := &Removal{table: t, node: n, temps: v.Volume.Bucket.Temps(), object: v.Object()}
	if open := t.find(n); open.file == nil || v.Size == 0 || open.draft != nil && open.draft.SelfContained() {
		return r
	}
	_, o, err := t.Reader.Object(ctx, n)
	if bucket.Unless(err, bucket.ErrNotFound) == nil { // an earlier server may have made the copy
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

// Cancel is for a removal that has failed.
func (r *Removal) Cancel() {
	if r != nil && r.standIn != nil {
		r.table.Spooler.CleanUp(func(ctx context.Context) { r.temps.Remove(ctx, r.standIn.Name) })
	}
}

// Finish follows the removal of the object, before the move ends.
func (r *Removal) Finish() {
	if r == nil {
		return
	}
	t := r.table
	t.mu.Lock()
	f := t.files[r.node]
	var used *bucket.Object
	if f != nil {
		t.apply(f, removed)
		used = r.standIn
	}
	t.Nodes.MarkUnlinked(r.node, used)
	t.mu.Unlock()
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

// SpoolCopiesUnder comes before the removal of a directory. The copies of its removed files must not leave
// its prefix, where other rights may hold, so their readers go on from the spool.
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
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.files[n]
	if f == nil || v.Copy == "" {
		return nil
	}
	t.startDraft(f, v, &bucket.Object{Version: v.Version})
	return f.draft
}

// An open can lose a race with a rename over its name. The kernel then looks the name up again, but
// only once. So that lookup keeps the file open itself, until the second open has had time to come.

type nameInDir struct {
	dir  *nodes.Node
	name string
}

// Contended reports whether an open of the name has just lost such a race.
func (t *Table) Contended(dir *nodes.Node, name string) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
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
