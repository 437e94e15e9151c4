package namespace

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/volume"
)

// Unlink returns nodes.ErrStale if another client has replaced the object, so that the kernel tries again.
func (ns *Namespace) Unlink(ctx context.Context, request Request, parent *nodes.Node, name string) error {
	if wait := ns.inheritedOutcome(request); wait != nil {
		return wait()
	}
	n, err := ns.child(ctx, parent, name)
	if err != nil {
		return err
	}
	defer ns.Forget(n, 1)
	if n.IsDir() {
		return nodes.ErrStale
	}
	ns.Files.AwaitClose(n)
	release, err := ns.Files.LockPath(ctx, n)
	if err != nil {
		return err
	}
	defer release()
	endMove := ns.Nodes.BeginMove(n)
	defer endMove()
	changing, done := ns.uninterrupted(ctx)
	defer done()
	in := intent{Request: request, Node: n.ID(), Temp: bucket.NewTempName(ns.Nodes.View(n).Path)}
	ns.intend(in)
	return ns.unlink(changing, n, in, openfile.SetAside)
}

// resumeUnlink returns a function that finishes an unlink which an earlier server began.
func (ns *Namespace) resumeUnlink(n *nodes.Node, in intent) (finish func() error) {
	release, _ := ns.Files.LockPath(context.Background(), n)
	endMove := ns.Nodes.BeginMove(n)
	return func() error {
		defer release()
		defer endMove()
		keep := openfile.Keep(openfile.SetAside).Resuming()
		if ns.Nodes.View(n).Attached {
			return ns.unlink(ns.ctx, n, in, keep)
		}
		ns.finishRemoval(n, in, keep)
		return nil
	}
}

// finishRemoval completes an intent whose outcome the earlier server had put in the tables only in part. n may be nil.
func (ns *Namespace) finishRemoval(n *nodes.Node, in intent, keep openfile.Keep) {
	if n != nil && !n.IsDir() && ns.Nodes.View(n).Fate == nodes.Live {
		ns.Files.PrepareRemoval(ns.ctx, n, keep, in.Temp).Finish()
	}
	ns.fulfilled(in.Request)
}

// unlink deletes a file's object. The caller holds its path lock, and has called BeginMove.
func (ns *Namespace) unlink(ctx context.Context, n *nodes.Node, in intent, keep openfile.Keep) error {
	defer ns.fulfilled(in.Request)
	v := ns.Nodes.View(n)
	if !v.Attached {
		return nodes.ErrStale
	}
	removal := ns.Files.PrepareRemoval(ctx, n, keep, in.Temp)
	err := deleteObject(ctx, &v)
	if err != nil {
		removal.Cancel()
		return ns.failed(err, oneName(v.Parent, v.Name))
	}
	ns.Nodes.Removed(n)
	removal.Finish()
	return nil
}

func deleteObject(ctx context.Context, v *nodes.View) error {
	if v.VersionID == 0 {
		return nil
	}
	return bucket.Unless(v.Volume.Bucket.Delete(ctx, bucket.Ref{Name: v.Path, VersionID: v.VersionID}), bucket.ErrNotFound)
}

func (ns *Namespace) dirsOf(v *volume.Volume) dirops.Dirs {
	return dirops.Dirs{Bucket: v.Bucket, Hidden: ns.opts.Hidden, Log: ns.opts.Log}
}

// Rmdir removes a directory that shows no names.
func (ns *Namespace) Rmdir(ctx context.Context, parent *nodes.Node, name string) error {
	if ns.Nodes.ViewDir(parent).Volume == nil {
		return ErrBucketRoot
	}
	n, err := ns.child(ctx, parent, name)
	if err != nil {
		return err
	}
	defer ns.Forget(n, 1)
	if !n.IsDir() {
		return nodes.ErrStale
	}
	release, err := ns.Files.LockPath(ctx, n)
	if err != nil {
		return err
	}
	defer release()
	if len(ns.Nodes.OwnNames(n)) > 0 {
		return bucket.ErrNotEmpty
	}
	changing, done := ns.uninterrupted(ctx)
	defer done()
	dir := ns.Nodes.ViewDir(n)
	removed := ns.removeKnownEmpty(changing, n)
	if !removed {
		err = ns.dirsOf(dir.Volume).RemoveEmpty(changing, dir.Path, func() error { return ns.Files.SpoolCopiesUnder(ctx, n) })
	}
	if errors.Is(err, bucket.ErrNotEmpty) { // The listing must be refreshed, or rm -r would never see the remaining names.
		ns.Nodes.Changed(nodes.ChangeIn(n, "", nodes.Listing))
	}
	if err != nil {
		return ns.failed(err, oneName(parent, name))
	}
	ns.Nodes.Removed(n)
	return nil
}
