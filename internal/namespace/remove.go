package namespace

import (
	"context"
	"errors"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
)

// closeLag is how long after a close its news may arrive: the kernel does not wait for it.
const closeLag = 10 * time.Millisecond

// Unlink gives ErrStale if another client has replaced the object, so that the kernel tries again.
func (ns *Namespace) Unlink(ctx context.Context, parent *Node, name string) error {
	n, err := ns.child(ctx, parent, name)
	if err != nil {
		return err
	}
	defer ns.Forget(n, 1)
	ns.awaitClose(n)
	release, err := ns.claimNode(ctx, n, true)
	if err != nil {
		return err
	}
	defer release()

	gone := ns.prepareRemoval(n)
	if gone.object.Generation != 0 {
		err = gone.volume.Remote.Delete(ns.ctx, bucket.Source{Name: gone.object.Name, Generation: gone.object.Generation})
	}
	if err != nil && !errors.Is(err, bucket.ErrNotFound) {
		ns.cancelRemoval(gone)
		ns.unsettle(err, parent, name)
		return ns.conflict(err, n)
	}
	ns.mu.Lock()
	ns.remove(gone)
	ns.record(parent, name, index.Stat{})
	ns.touch(parent)
	ns.mu.Unlock()
	ns.finishRemoval(gone)
	return nil
}

// conflict turns a failed precondition into ErrStale, and forgets the nodes that it may be about.
func (ns *Namespace) conflict(err error, nodes ...*Node) error {
	if !errors.Is(err, bucket.ErrPrecondition) && !errors.Is(err, bucket.ErrNotFound) {
		return err
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	for _, n := range nodes {
		if n != nil && n.attached() {
			n.volume().Tree.Forget(n.parent.dir.path, n.entry.Name)
			n.entry.Fetched, n.parent.dir.changedAt = 0, ns.opts.Index.Stamp()
		}
	}
	return ErrStale
}

// awaitClose saves keeping a copy of a file that has only just been closed.
func (ns *Namespace) awaitClose(n *Node) {
	ns.mu.Lock()
	f := ns.open[n]
	if f == nil {
		ns.mu.Unlock()
		return
	}
	if f.closed == nil {
		f.closed = make(chan struct{})
	}
	ns.mu.Unlock()
	select {
	case <-f.closed:
	case <-time.After(closeLag):
	}
}

// removal is a file that is losing its name, to an unlink or a rename.
type removal struct {
	node   *Node
	volume *Volume
	object *content.Object
	copy   *bucket.Object // for those who have it open
	kept   bool           // the copy is in use
}

// prepareRemoval requires the node's claim. If no copy can be made, the file's readers will get ErrStale.
func (ns *Namespace) prepareRemoval(n *Node) *removal {
	ns.mu.RLock()
	r := &removal{node: n, volume: n.volume(), object: ns.object(n)}
	f, stored := ns.open[n], ns.stored(n)
	needed := f != nil && stored.Size > 0 && !f.borrowed && (f.draft == nil || !f.draft.SelfContained())
	ns.mu.RUnlock()
	if needed {
		var err error
		if r.copy, err = r.volume.Remote.Duplicate(ns.ctx, stored); err != nil && !errors.Is(err, bucket.ErrNotFound) {
			ns.opts.Log.Warn("a removed file cannot be kept for those who have it open", "object", stored.Name, "error", err)
		}
	}
	return r
}

func (ns *Namespace) cancelRemoval(r *removal) {
	if r != nil && r.copy != nil {
		r.volume.Remote.RemoveTemps(ns.ctx, r.copy.Name)
	}
}

// remove requires Namespace.mu.
func (ns *Namespace) remove(r *removal) {
	n := r.node
	n.detach()
	n.object.Store(nil)
	if f := ns.open[n]; f != nil {
		if f.unlinked, r.kept = true, r.copy != nil; r.kept {
			f.keptAs, n.entry.Generation = r.copy.Name, r.copy.Generation
		}
	}
}

func (ns *Namespace) finishRemoval(r *removal) {
	if r.kept {
		kept := r.object.Version
		kept.Generation = r.copy.Generation
		r.object.MovedTo(r.volume.Source.Object(r.copy.Name, kept))
		return
	}
	r.object.Deleted()
	ns.cancelRemoval(r)
}

// Rmdir refuses a directory that holds any object, even one whose name cannot be shown.
func (ns *Namespace) Rmdir(ctx context.Context, parent *Node, name string) error {
	if parent.dir.volume == nil {
		return ErrBucketRoot
	}
	n, err := ns.child(ctx, parent, name)
	if err != nil {
		return err
	}
	defer ns.Forget(n, 1)
	if n.dir == nil {
		return ErrStale
	}
	release, err := ns.claimNode(ctx, n, false)
	if err != nil {
		return err
	}
	defer release()
	if err := ns.removeEmpty(ctx, n); err != nil {
		ns.unsettle(err, parent, name)
		return err
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n.detach()
	ns.recordDirGone(parent, name)
	return nil
}

// removeEmpty removes a directory from the bucket. It requires the node's claim.
func (ns *Namespace) removeEmpty(ctx context.Context, n *Node) error {
	ns.mu.RLock()
	v, path, full := n.dir.volume, n.dir.path, len(ns.draftsIn(n)) > 0
	for _, child := range n.dir.children {
		full = full || ns.justEmptied(child)
	}
	ns.mu.RUnlock()
	if full {
		return bucket.ErrNotEmpty
	}
	objects, err := listTree(ctx, v, path, 1)
	if err != nil {
		return err
	}
	if len(objects) > 1 || len(objects) == 1 && objects[0].Name != path {
		return bucket.ErrNotEmpty
	}
	if len(objects) == 1 {
		err = v.Remote.Delete(ns.ctx, bucket.Source{Name: path, Generation: objects[0].Generation})
	}
	if v.Remote.Hierarchical && (err == nil || errors.Is(err, bucket.ErrNotFound)) {
		err = v.Remote.DeleteFolder(ns.ctx, path)
	}
	if errors.Is(err, bucket.ErrNotFound) {
		return nil
	}
	return err
}

// recordDirGone requires Namespace.mu.
func (ns *Namespace) recordDirGone(parent *Node, name string) {
	d := parent.dir
	if unshadowed := d.volume.Tree.RemoveDir(d.path, name); unshadowed {
		ns.doubt(parent, name+format.ShadowSuffix)
		go ns.tell(&drops{entries: map[ID][]string{parent.id: {name, name + format.ShadowSuffix}}})
	}
	ns.changed(parent, true)
	ns.touch(parent)
}

// listTree returns the objects under dir in order. It stops once it has more than limit.
func listTree(ctx context.Context, v *Volume, dir string, limit int) (objects []bucket.Object, err error) {
	q := bucket.Query{Prefix: dir}
	if limit < 100 {
		q.Limit = limit + 1
	}
	for {
		page, err := v.Remote.List(ctx, q)
		if err != nil {
			return nil, err
		}
		objects = append(objects, page.Objects...)
		if q.PageToken = page.NextToken; q.PageToken == "" || len(objects) > limit {
			return objects, nil
		}
	}
}
