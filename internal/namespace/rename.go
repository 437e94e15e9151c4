package namespace

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/upload"
)

// renaming is a rename whose paths are claimed.
type renaming struct {
	volume           *Volume
	node, target     *Node // target is nil if the new name is free
	from, to         *Node // the directories
	oldName, newName string
	oldPath, newPath string
}

// Rename replaces what has the new name. It gives ErrStale if another client has changed either
// object, so that the kernel looks both names up and tries again.
func (ns *Namespace) Rename(ctx context.Context, from *Node, oldName string, to *Node, newName string, replace bool) error {
	r := &renaming{volume: from.dir.volume, from: from, to: to, oldName: oldName, newName: newName}
	switch {
	case r.volume == nil || to.dir.volume == nil:
		return ErrBucketRoot
	case r.volume != to.dir.volume:
		return ErrCannotMove
	}
	var err error
	if r.node, err = ns.child(ctx, from, oldName); err != nil {
		return err
	}
	defer ns.Forget(r.node, 1)
	suffix := ""
	if r.node.dir != nil {
		suffix = "/"
	}
	ns.mu.Lock()
	err = checkName(to, newName+suffix)
	if r.target = to.dir.children[newName]; r.target != nil {
		r.target.lookups++
		defer ns.Forget(r.target, 1)
	}
	ns.mu.Unlock()
	switch {
	case err != nil:
		return err
	case r.target == nil:
	case !replace:
		return bucket.ErrExists
	case (r.target.dir == nil) != (r.node.dir == nil):
		return ErrStale
	default:
		ns.awaitClose(r.target)
	}
	if err := ns.commitOverOld(r.node); err != nil {
		return err
	}

	release, err := ns.claim(ctx, r.volume, true, func() []string {
		r.oldPath, r.newPath = r.node.path(), to.dir.path+newName+suffix
		return []string{r.oldPath, r.newPath}
	})
	if err != nil {
		return err
	}
	defer release()
	letGo, err := ns.keepMovable(r.node)
	if err != nil {
		return err
	}
	defer letGo()
	if r.node.dir != nil {
		err = ns.renameDir(ctx, r)
	} else {
		err = ns.renameFile(r)
	}
	ns.unsettle(err, from, oldName)
	ns.unsettle(err, to, newName)
	return err
}

// commitOverOld commits a changed file whose object is older, since the rename would otherwise
// publish that under the new name.
func (ns *Namespace) commitOverOld(n *Node) error {
	ns.mu.RLock()
	f := ns.open[n]
	due := f.dirty() && n.entry.Generation != 0 && !f.borrowed
	ns.mu.RUnlock()
	if !due {
		return nil
	}
	return ns.Sync(n)
}

// keepMovable holds the drafts under a node that still has its name, until release is called.
func (ns *Namespace) keepMovable(top *Node) (release func(), err error) {
	var drafts []*upload.Writer
	ns.mu.RLock()
	for n, f := range ns.open {
		if f.draft != nil && n.volume() == top.volume() && covers(top.path(), n.path()) {
			drafts = append(drafts, f.draft)
		}
	}
	attached := top.attached()
	ns.mu.RUnlock()
	if !attached {
		return nil, ErrStale
	}
	var held []func()
	release = func() {
		for _, releaseOne := range held {
			releaseOne()
		}
	}
	for _, draft := range drafts {
		releaseOne, movable := draft.KeepMovable()
		if !movable {
			release()
			return nil, ErrBusy
		}
		held = append(held, releaseOne)
	}
	return release, nil
}

func (ns *Namespace) renameFile(r *renaming) error {
	var replaced *removal
	var replacedGeneration int64
	if r.target != nil {
		replaced = ns.prepareRemoval(r.target)
		replacedGeneration = replaced.object.Generation
	}
	n := r.node
	ns.mu.RLock()
	old, f := ns.object(n), ns.open[n]
	unstored := old.Generation == 0 || f != nil && f.borrowed
	ns.mu.RUnlock()

	source := bucket.Source{Name: r.oldPath, Generation: old.Generation}
	var moved *bucket.Object
	var err error
	if !unstored {
		moved, err = r.volume.Remote.Move(ns.ctx, bucket.Move{
			Name: r.oldPath, Version: bucket.Version(old.Version), To: r.newPath, IfGeneration: replacedGeneration,
		})
	} else if old.Generation != 0 {
		if err = r.volume.Remote.Delete(ns.ctx, source); errors.Is(err, bucket.ErrNotFound) {
			err = nil
		}
	}
	if err != nil {
		ns.cancelRemoval(replaced)
		if err = ns.conflict(err, n, r.target); errors.Is(err, ErrStale) && r.target == nil {
			ns.mu.Lock()
			defer ns.mu.Unlock()
			ns.doubt(r.to, r.newName)
		}
		return err
	}

	ns.mu.Lock()
	if replaced != nil {
		ns.remove(replaced)
	}
	ns.record(r.from, r.oldName, index.Stat{})
	ns.move(r)
	if unstored {
		n.entry.Generation, f.borrowed = replacedGeneration, replacedGeneration != 0
	} else {
		extra := n.entry.Extra
		n.entry = ns.record(r.to, r.newName, ns.opts.Index.StatOf(moved))
		if f.dirty() { // the draft's owner and attributes are newer
			n.entry.Extra = extra
		}
	}
	now := ns.object(n)
	ns.mu.Unlock()
	if replaced != nil {
		ns.finishRemoval(replaced)
	}
	if !unstored {
		old.MovedTo(now)
	}
	return nil
}

// move gives the node its new name. It requires Namespace.mu.
func (ns *Namespace) move(r *renaming) {
	r.node.detach()
	r.node.attach(r.to, r.newName)
	r.node.object.Store(nil)
	ns.touch(r.from)
	ns.touch(r.to)
}
