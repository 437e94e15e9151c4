package namespace

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
)

// moveRequests keeps a rename under the thousand moves a second at which the service starts to fail them.
const moveRequests = 32

// movedObject is the result of one move, by the object's old name.
type movedObject struct {
	from content.Version
	to   int64 // its new generation; 0 if it has not moved
}

func (ns *Namespace) renameDir(ctx context.Context, r *renaming) (err error) {
	var moved map[string]*movedObject
	if r.volume.Remote.Hierarchical {
		moved, err = ns.moveFolder(ctx, r)
	} else {
		moved, err = ns.moveObjects(ctx, r)
	}
	for name, m := range moved {
		if to := m.from; m.to != 0 {
			to.Generation = m.to
			r.volume.Source.Object(name, m.from).MovedTo(r.volume.Source.Object(r.renamed(name), to))
		}
	}
	if err != nil && moved == nil {
		return err
	}

	ns.mu.Lock()
	defer ns.mu.Unlock()
	r.volume.Tree.ForgetTree(r.oldPath)
	r.volume.Tree.ForgetTree(r.newPath)
	if err != nil {
		ns.opts.Log.Error("a directory was moved only in part; each object is under one of its two names",
			"bucket", r.volume.Remote.Name, "from", r.oldPath, "to", r.newPath, "error", err)
		// Not as a conflict, which the kernel would try again.
		return fmt.Errorf("%w: %s", ErrMovedInPart, err.Error())
	}
	r.node.walk(func(n *Node) {
		if m := moved[n.path()]; n.dir == nil && m != nil && m.from.Generation == n.entry.Generation {
			n.entry.Generation = m.to
		} else if n.dir == nil {
			n.entry.Fetched = 0
		}
	})
	ns.recordDirGone(r.from, r.oldName)
	ns.move(r)
	r.node.entry = ns.record(r.to, r.newName, r.node.entry.Stat)
	now, d := ns.opts.Index.Stamp(), &drops{entries: map[ID][]string{}}
	r.node.walk(func(n *Node) {
		if n.object.Store(nil); n.dir != nil {
			n.dir.path, n.dir.changedAt = r.renamed(n.dir.path), now
			d.addAbsent(n) // a name may have been missed while it moved
		}
	})
	go ns.tell(d)
	if len(moved) == 0 && !r.volume.Remote.Hierarchical {
		ns.changed(r.node, true)
	}
	return nil
}

func (r *renaming) renamed(path string) string {
	return r.newPath + strings.TrimPrefix(path, r.oldPath)
}

// moveObjects moves a directory of a flat bucket. Its result is nil if it has changed nothing.
// Placeholders are copied first and removed last, so that every object stays reachable throughout.
func (ns *Namespace) moveObjects(ctx context.Context, r *renaming) (map[string]*movedObject, error) {
	objects, err := ns.planMoves(ctx, r)
	if err != nil {
		return nil, err
	}
	moved := make(map[string]*movedObject, len(objects))
	var files, placeholders []*bucket.Object
	for i := range objects {
		o := &objects[i]
		moved[o.Name] = &movedObject{from: content.Version{Generation: o.Generation, Size: o.Size, CRC32C: o.CRC32C, HasCRC32C: o.HasCRC32C}}
		if strings.HasSuffix(o.Name, "/") && o.Size == 0 {
			placeholders = append(placeholders, o)
		} else {
			files = append(files, o)
		}
	}
	remote := r.volume.Remote
	err = inParallel(placeholders, func(o *bucket.Object) error {
		_, err := ns.put(r.volume, r.renamed(o.Name), o.Metadata, "")
		return unless(err, bucket.ErrPrecondition)
	})
	if err == nil {
		err = inParallel(files, func(o *bucket.Object) error {
			now, err := remote.Move(ns.ctx, bucket.Move{
				Name: o.Name, Version: o.Version, To: r.renamed(o.Name),
			})
			if err == nil {
				moved[o.Name].to = now.Generation
			}
			return err
		})
	}
	if slices.Reverse(placeholders); err == nil {
		err = inParallel(placeholders, func(o *bucket.Object) error {
			return unless(remote.Delete(ns.ctx, bucket.Source{Name: o.Name, Generation: o.Generation}), bucket.ErrNotFound)
		})
	}
	return moved, err
}

// planMoves returns the objects to move, once nothing is known to stand in their way.
func (ns *Namespace) planMoves(ctx context.Context, r *renaming) ([]bucket.Object, error) {
	limit := ns.opts.RenameDirLimit
	objects, err := listTree(ctx, r.volume, r.oldPath, limit)
	if err != nil {
		return nil, err
	}
	if len(objects) > limit || limit == 0 {
		return nil, fmt.Errorf("%w: it holds more than --rename-dir-limit objects", ErrCannotMove)
	}
	for i := range objects {
		if err := format.CheckName(r.renamed(objects[i].Name), false); err != nil {
			return nil, err
		}
	}
	if r.target != nil {
		return objects, ns.removeEmpty(ctx, r.target)
	}
	others, err := listTree(ctx, r.volume, r.newPath, 0)
	if err == nil && len(others) > 0 {
		return nil, ns.targetAppeared(r)
	}
	return objects, err
}

func (ns *Namespace) targetAppeared(r *renaming) error {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	ns.doubt(r.to, r.newName)
	return ErrStale
}

// moveFolder renames a folder in one step, and then asks what became of the files that the kernel holds.
func (ns *Namespace) moveFolder(ctx context.Context, r *renaming) (map[string]*movedObject, error) {
	if r.target != nil {
		if err := ns.removeEmpty(ctx, r.target); err != nil {
			return nil, err
		}
	}
	if err := r.volume.Remote.RenameFolder(ns.ctx, r.oldPath, r.newPath); errors.Is(err, bucket.ErrExists) {
		return nil, ns.targetAppeared(r)
	} else if err != nil {
		return nil, ns.conflict(err, r.node)
	}
	moved := map[string]*movedObject{}
	_ = r.volume.Tree.ScanKnown(r.oldPath, func(dir string, entries []index.Entry) error {
		for i := range entries {
			if e := &entries[i]; e.Kind != index.Dir {
				moved[format.ObjectName(dir, e.Name)] = &movedObject{from: version(e), to: e.Generation}
			}
		}
		return nil
	})
	var held []string
	ns.mu.RLock()
	r.node.walk(func(n *Node) {
		if n.dir == nil && n.entry.Generation != 0 {
			moved[n.path()] = &movedObject{from: version(&n.entry), to: n.entry.Generation}
			held = append(held, n.path())
		}
	})
	ns.mu.RUnlock()
	// The service does not promise that generations outlast the rename. One file shows whether they did.
	confirm := func(name string) error {
		m := moved[name]
		o, err := r.volume.Remote.Stat(ns.ctx, r.renamed(name))
		if err == nil && o.Size == m.from.Size && o.CRC32C == m.from.CRC32C {
			m.to = o.Generation
		}
		return unless(err, bucket.ErrNotFound)
	}
	if len(held) > 0 && confirm(held[0]) == nil && moved[held[0]].to != moved[held[0]].from.Generation {
		_ = inParallel(held[1:], confirm)
	}
	return moved, nil
}

// inParallel starts no more calls after one has failed, and lets those under way end.
func inParallel[T *bucket.Object | string](items []T, call func(T) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(moveRequests)
	for i := 0; i < len(items) && failed.Err() == nil; i++ {
		group.Go(func() error { return call(items[i]) })
	}
	return group.Wait()
}

func unless(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
