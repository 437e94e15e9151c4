package namespace

import (
	"context"
	"errors"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/upload"
)

// view is where a file's bytes are at one moment.
type view struct {
	object    *content.Object
	draft     *upload.Writer // if set, it has them instead
	volume    *Volume
	dir, name string
	abandoned bool
}

func (ns *Namespace) view(n *Node) view {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	v := view{object: n.object.Load(), volume: n.volume(), dir: n.parent.dir.path, name: n.entry.Name}
	if f := ns.open[n]; f != nil {
		v.draft, v.abandoned = f.draft, f.abandoned
	}
	if v.object == nil {
		v.object = ns.object(n)
		if !v.object.Small() && v.draft == nil && !v.abandoned {
			n.object.Store(v.object)
		}
	}
	return v
}

// object requires Namespace.mu.
func (ns *Namespace) object(n *Node) *content.Object {
	if f := ns.open[n]; f != nil && f.keptAs != "" {
		return n.volume().Source.Object(f.keptAs, version(&n.entry))
	}
	return n.volume().Source.Object(n.path(), version(&n.entry))
}

func version(e *index.Entry) content.Version {
	return content.Version{Generation: e.Generation, Size: e.Size, CRC32C: e.CRC32C, HasCRC32C: e.HasCRC32C}
}

// Read reads up to len(buf) bytes at off into r, which may point into buf.
func (ns *Namespace) Read(ctx context.Context, n *Node, buf []byte, off int64, r *content.Result) error {
	end := off + int64(len(buf))
	if o := n.object.Load(); o != nil && off > 0 && end < o.Size {
		if err := o.Read(ctx, buf, off, r); !errors.Is(err, bucket.ErrNotFound) {
			return err
		}
	}
	for {
		v := ns.view(n)
		if v.abandoned {
			return ErrStale
		}
		if v.draft != nil {
			count, err := v.draft.ReadAt(ctx, buf, off)
			if err == nil {
				r.Slices = append(r.Slices, buf[:count])
			}
			if !errors.Is(err, upload.ErrClosed) {
				return err
			}
			if v = ns.view(n); v.abandoned {
				return ErrStale
			}
		}
		if off == 0 {
			v.volume.Watcher.Began(v.dir, v.name)
		}
		err := v.object.Read(ctx, buf, off, r)
		if err == nil && end >= v.object.Size {
			v.volume.Watcher.Finished(v.dir, v.object, r.FromDisk)
		}
		if !errors.Is(err, bucket.ErrNotFound) {
			return err
		}
		if err := ns.follow(ctx, n, v.object); err != nil && (v.draft != nil || ns.view(n).draft == nil) {
			return err
		}
	}
}

// follow is called when o, which was n's object, is gone. It succeeds if this mount has given n another.
func (ns *Namespace) follow(ctx context.Context, n *Node, o *content.Object) error {
	ns.mu.Lock()
	err := ns.awaitMoves(ctx, n)
	now, committing := ns.object(n), ns.open[n].dirty()
	ns.mu.Unlock()
	if err != nil || now.Name != o.Name || now.Generation != o.Generation {
		return err
	}
	if !committing {
		ns.disown(n)
	}
	return ErrStale
}

// readStored reads n's object, whatever its draft holds.
func (ns *Namespace) readStored(ctx context.Context, n *Node, p []byte, off int64) error {
	for {
		o := ns.view(n).object
		if err := o.ReadAt(ctx, p, off); !errors.Is(err, bucket.ErrNotFound) {
			return err
		}
		if err := ns.follow(ctx, n, o); err != nil {
			return err
		}
	}
}

// Readlink returns the target of a symlink.
func (ns *Namespace) Readlink(ctx context.Context, n *Node) ([]byte, error) {
	ns.mu.RLock()
	e := n.entry
	ns.mu.RUnlock()
	if e.Extra.Target != "" {
		return []byte(e.Extra.Target), nil
	}
	target := make([]byte, e.Size)
	return target, ns.readStored(ctx, n, target, 0)
}
