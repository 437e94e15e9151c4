// Package reading reads the stored object of a node, wherever that is by now: this mount may have
// renamed or committed it, and another client may have appended to it.
package reading

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sync/singleflight"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

var errDamaged = fmt.Errorf("the file must be opened again: %w", bucket.ErrChecksum)

// Reader is safe for concurrent use.
type Reader struct {
	ctx    context.Context // of checks, which outlive a caller that does not wait
	nodes  *nodes.Table
	checks singleflight.Group // by node ID
}

// New returns a Reader whose checks end with ctx.
func New(ctx context.Context, table *nodes.Table) *Reader {
	return &Reader{ctx: ctx, nodes: table}
}

// Object returns a node's object, with its checksum even if a listing left that out.
func (r *Reader) Object(ctx context.Context, n *nodes.Node) (nodes.View, *content.Object, error) {
	v, o := r.nodes.ViewForReading(n)
	if v.Fate == nodes.Abandoned { // its readers may have seen changes that are now dropped
		return v, o, nodes.ErrStale
	}
	if v.Fate == nodes.Damaged {
		return v, o, errDamaged
	}
	if o.HasCRC32C() || o.Size == 0 {
		return v, o, nil
	}
	complete, err := o.WithChecksum(ctx)
	if err != nil {
		return v, o, err
	}
	if complete.HasCRC32C() {
		r.nodes.Checksummed(n, complete.Version)
	}
	return v, complete, nil
}

// Read reads up to len(buf) bytes at off into result, which may point into buf.
func (r *Reader) Read(ctx context.Context, n *nodes.Node, buf []byte, off int64, result *content.Result) error {
	end := off + int64(len(buf))
	if o := n.LargeObject(); o != nil && off > 0 && end < o.Size {
		err := o.Read(ctx, buf, off, result)
		if err == nil {
			return r.checkUndamaged(n, o)
		}
		if !errors.Is(err, bucket.ErrNotFound) {
			return err
		}
	}
	return r.retry(ctx, n, func(v *nodes.View, o *content.Object) error {
		if off == 0 {
			v.Volume.Watcher.Began(v.Dir, &v.Entry)
		}
		err := o.Read(ctx, buf, off, result)
		if err == nil {
			err = r.checkUndamaged(n, o)
		}
		if err == nil {
			v.Volume.Watcher.Served(v.Dir, &v.Entry, o, off, end, result.Missed)
		}
		return err
	})
}

// checkUndamaged fails a read during which the file was found to be damaged. The read's own bytes are right,
// but its success could let a reader finish a file whose earlier bytes were wrong.
func (r *Reader) checkUndamaged(n *nodes.Node, o *content.Object) error {
	if !o.Small() && n.LargeObject() == nil && r.nodes.View(n).Fate == nodes.Damaged {
		return errDamaged
	}
	return nil
}

// ReadAt fills p, which must end within the object.
func (r *Reader) ReadAt(ctx context.Context, n *nodes.Node, p []byte, off int64) error {
	return r.retry(ctx, n, func(_ *nodes.View, o *content.Object) error { return o.ReadAt(ctx, p, off) })
}

// Readlink returns the target of a symlink.
func (r *Reader) Readlink(ctx context.Context, n *nodes.Node) ([]byte, error) {
	v := r.nodes.View(n)
	if v.Extra.Target != "" {
		return []byte(v.Extra.Target), nil
	}
	target := make([]byte, v.Size)
	return target, r.ReadAt(ctx, n, target, 0)
}

// Hold returns the cache file that has all of one version of n, or nil. The caller closes it.
func (r *Reader) Hold(ctx context.Context, n *nodes.Node) (file *os.File, version bucket.VersionID, err error) {
	err = r.retry(ctx, n, func(_ *nodes.View, o *content.Object) (err error) {
		version = o.VersionID
		file, err = o.Hold(ctx)
		return err
	})
	return file, version, err
}

// retry calls read with the node's object, and again if that is gone but the node has another.
func (r *Reader) retry(ctx context.Context, n *nodes.Node, read func(*nodes.View, *content.Object) error) error {
	for {
		v, o, err := r.Object(ctx, n)
		if err == nil {
			err = read(&v, o)
		}
		if !errors.Is(err, bucket.ErrNotFound) {
			return err
		}
		err = r.awaitSuccessor(ctx, n, &v)
		if err != nil {
			return err
		}
	}
}

// awaitSuccessor is called when the object that n had in the view gone was not in the bucket.
func (r *Reader) awaitSuccessor(ctx context.Context, n *nodes.Node, gone *nodes.View) error {
	v, err := r.nodes.ViewAtRest(ctx, n)
	if err != nil || !v.Unmoved(gone) {
		return err
	}
	if MayGrow(&v) {
		select {
		case <-r.Check(n):
		case <-ctx.Done():
			return ctx.Err()
		}
		v = r.nodes.View(n)
	}
	if !v.Unmoved(gone) {
		return nil
	}
	// A program that tries again at once should not meet the old node.
	r.nodes.Outdated(n).Await(nodes.KernelTimeout)
	return nodes.ErrStale
}
