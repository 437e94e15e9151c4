package namespace

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/namespace/dirops"
	"github.com/cistern-fs/cistern/internal/namespace/nodes"
	"github.com/cistern-fs/cistern/internal/upload"
)

// Unlink gives nodes.ErrStale if another client has replaced the object, so that the kernel tries again.
func (ns *Namespace) Unlink(ctx context.Context, parent *nodes.Node, name string) error {
	n, err := ns.child(ctx, parent, name)
	if err != nil {
		return err
	}
	defer ns.Forget(n, 1)
	if n.IsDir() {
		return nodes.ErrStale
	}
	ns.Files.AwaitClose(n)
	release, err := ns.Files.Claim(ctx, n)
	if err != nil {
		return err
	}
	defer release()
	endMove := ns.Nodes.BeginMove(n)
	defer endMove()
	changing, done := ns.uninterrupted(ctx)
	defer done()

	v := ns.Nodes.View(n)
	if !v.Attached {
		return nodes.ErrStale
	}
	removal := ns.Files.PrepareRemoval(changing, n, (*upload.Remote).SetAside)
	err = deleteObject(changing, &v)
	if err != nil {
		removal.Cancel()
		return ns.failed(err, oneName(parent, name))
	}
	ns.Nodes.Removed(n)
	removal.Finish()
	return nil
}

func deleteObject(ctx context.Context, v *nodes.View) error {
	if v.Generation == 0 {
		return nil
	}
	return bucket.Unless(v.Volume.Remote.Delete(ctx, bucket.Source{Name: v.Path, Generation: v.Generation}), bucket.ErrNotFound)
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
	release, err := ns.Files.Claim(ctx, n)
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
	err = dirops.RemoveEmpty(changing, dir.Volume.Remote, dir.Path, ns.opts.Hidden)
	if errors.Is(err, bucket.ErrNotEmpty) { // or rm -r could never see what is in its way
		ns.Nodes.Changed(nodes.ChangeIn(n, "", nodes.Listing))
	}
	if err != nil {
		return ns.failed(err, oneName(parent, name))
	}
	ns.Nodes.Removed(n)
	return nil
}
