package namespace

import (
	"context"
	"errors"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// queueObserver implements writeback.Observer for one volume.
type queueObserver struct {
	ns     *Namespace
	volume *volume.Volume
}

func (q queueObserver) Stored(ctx context.Context, from bucket.VersionID, o *bucket.Object, show func() bool) {
	ns, v := q.ns, q.volume
	if !q.awaitStart(ctx) {
		return
	}
	isDir, locked := strings.HasSuffix(o.Name, "/"), v.Name+"/"+o.Name
	stat := ns.opts.Index.StatOf(o)
	if isDir { // A name in it keeps out the directory's rename or removal, and not the changes to its files.
		stat, locked = ns.opts.Index.DirStat(o), locked+"\x00"
	}
	release, err := ns.pathLocks.Acquire(ctx, func() []string { return []string{locked} })
	if err != nil {
		return
	}
	defer release()
	dir, name := splitObject(o.Name)
	shown := ns.Nodes.VersionStored(nodes.Change{Volume: v, Dir: dir, Name: name, VersionID: from}, stat, show)
	ns.Record()
	if !shown || isDir {
		return
	}
	earlier := o.Version
	earlier.VersionID = from
	v.Content.NotePages(o.Name, o.Version)
	ns.moveCached(v.Content.Object(o.Name, earlier), o.Name, o.Version, o.Presumed)
}

func (q queueObserver) Dropped(object string) {
	if q.awaitStart(q.ns.ctx) {
		dir, name := splitObject(object)
		q.ns.expireName(q.volume, dir, name)
	}
}

func (q queueObserver) awaitStart(ctx context.Context) (started bool) {
	select {
	case <-q.ns.started:
		return true
	case <-ctx.Done():
		return false
	}
}

// Queues returns the write-back queues of the attached buckets.
func (ns *Namespace) Queues() (queues writeback.Queues) {
	for _, v := range ns.volumes.Attached() {
		if v.Queue != nil {
			queues = append(queues, v.Queue)
		}
	}
	return queues
}

// WritesBack reports whether changes return before the bucket has them.
func (ns *Namespace) WritesBack() bool { return ns.opts.WriteBack }

// Sync returns once the bucket has a file as it is now, or all the changes under a directory.
func (ns *Namespace) Sync(ctx context.Context, n *nodes.Node) (err error) {
	if !n.IsDir() {
		err = ns.Files.Sync(n)
	}
	if err != nil || !ns.opts.WriteBack {
		return err
	}
	for v := ns.Nodes.View(n); ; {
		err = ns.syncPath(ctx, &v)
		before := v
		v, _ = ns.Nodes.ViewAtRest(ctx, n)
		if err == nil && v.Path == before.Path || err != nil && (v.Unmoved(&before) || ctx.Err() != nil) {
			return err
		}
	}
}

func (ns *Namespace) syncPath(ctx context.Context, v *nodes.View) (err error) {
	switch {
	case v.Volume == nil:
		for _, q := range ns.Queues() {
			err = errors.Join(err, q.Sync(ctx, ""))
		}
		return err
	case v.Fate == nodes.Unlinked:
		return nil
	}
	known := v.Kind == index.Dir || v.Volume.Queue.Knows(bucket.Ref{Name: v.Path, VersionID: v.VersionID})
	if !known { // A flush has given its change up.
		return nodes.ErrStale
	}
	return v.Volume.Queue.Sync(ctx, v.Path)
}

// Flush is writeback.Queue.Flush for a path in the mount, which may be a file or a directory.
func (ns *Namespace) Flush(ctx context.Context, where string, held writeback.Held) (all writeback.Report, err error) {
	volumes, names := ns.volumesAt(split(where))
	for _, v := range volumes {
		paths := []string{""}
		if name := v.Root + strings.Join(names, "/"); len(names) > 0 {
			paths = []string{name, name + "/"}
		}
		if v.Queue != nil && err == nil {
			var r writeback.Report
			r, err = v.Queue.Flush(ctx, paths, held)
			all.Failures, all.Held = append(all.Failures, r.Failures...), all.Held+r.Held
		}
	}
	return all, err
}

// removeKnownEmpty queues the removal of a directory that is known to be empty, and reports whether it has. That needs no listing.
func (ns *Namespace) removeKnownEmpty(ctx context.Context, n *nodes.Node) (removed bool) {
	v := ns.Nodes.View(n)
	if !v.Volume.Tree.KnownEmpty(v.Path) || len(ns.Nodes.CopiedUnder(n)) > 0 {
		return false
	}
	if v.Volume.Folders {
		return v.Volume.Bucket.DeleteFolder(ctx, v.Path) == nil
	}
	return v.VersionID != 0 && v.Volume.Bucket.Delete(ctx, bucket.Ref{Name: v.Path, VersionID: v.VersionID}) == nil
}

// beginSettled is begin, with no change waiting under either name if a folder is to be renamed. That is one step in the bucket.
func (r *renaming) beginSettled(ctx context.Context) (end func(), err error) {
	for {
		end, err = r.begin(ctx)
		v := r.source.Volume
		if err != nil || v.Queue == nil || !v.Folders || !r.node.IsDir() || v.Queue.IsSettled(r.source.Path) && v.Queue.IsSettled(r.newPath) {
			return end, err
		}
		end()
		err = v.Queue.Settle(ctx)
		if err != nil {
			return nil, err
		}
	}
}
