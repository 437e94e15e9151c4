package namespace

import (
	"context"
	"errors"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/upload"
)

// maxXattrBytes leaves room in an object's metadata for the keys of the formats.
const maxXattrBytes = bucket.MaxMetadataBytes - 256

// SetAttr changes the time, if mtime is set, and the owner. An owner that the mount does not keep
// is ignored, since cp -a and tar take a refusal for a failure. A directory's time is not stored.
func (ns *Namespace) SetAttr(ctx context.Context, n *Node, mtime *int64, owner format.Owner, by Process) error {
	p := bucket.Patch{Set: ns.ownerMetadata(owner)}
	if mtime != nil && n.dir == nil {
		p.Set[format.KeyMtime] = format.MtimeText(*mtime)
	} else if mtime != nil {
		ns.mu.Lock()
		n.dir.mtime = *mtime
		ns.mu.Unlock()
	}
	if len(p.Set) == 0 {
		return nil
	}
	return unless(ns.patch(ctx, n, p, by), errors.ErrUnsupported)
}

// Xattrs returns the names of a node's extended attributes, in order.
func (ns *Namespace) Xattrs(n *Node) []string { return slices.Sorted(maps.Keys(ns.xattrs(n))) }

func (ns *Namespace) xattrs(n *Node) map[string]string {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	if n.entry.Extra == nil {
		return nil
	}
	return n.entry.Extra.Xattrs
}

// Xattr returns the value of an extended attribute.
func (ns *Namespace) Xattr(n *Node, key string) (string, error) {
	value, ok := ns.xattrs(n)[key]
	if !ok {
		return "", ErrNoAttribute
	}
	return value, nil
}

// SetXattr takes only text, which is all that metadata can hold.
func (ns *Namespace) SetXattr(ctx context.Context, n *Node, key, value string, by Process) error {
	if key == "" || format.Reserved(key) || !utf8.ValidString(key) || !utf8.ValidString(value) {
		return format.ErrBadName
	}
	size := len(key) + len(value)
	for other, text := range ns.xattrs(n) {
		if other != key {
			size += len(other) + len(text)
		}
	}
	if size > maxXattrBytes {
		return ErrTooMuch
	}
	return ns.patch(ctx, n, bucket.Patch{Set: map[string]string{key: value}}, by)
}

// RemoveXattr removes an extended attribute.
func (ns *Namespace) RemoveXattr(ctx context.Context, n *Node, key string, by Process) error {
	if _, err := ns.Xattr(n, key); err != nil {
		return err
	}
	return ns.patch(ctx, n, bucket.Patch{Set: map[string]string{}, Remove: []string{key}}, by)
}

// patch changes metadata: with the next commit if the file has changes, and otherwise now.
func (ns *Namespace) patch(ctx context.Context, n *Node, p bucket.Patch, by Process) error {
	if n.dir != nil {
		return ns.patchDir(ctx, n, p)
	}
	release, err := ns.claimNode(ctx, n, false)
	if err != nil {
		return err
	}
	defer release()
	ns.mu.RLock()
	var draft *upload.Writer
	f, o, v, mtime := ns.open[n], ns.object(n), n.volume(), n.entry.Mtime
	if f != nil {
		draft = f.draft
	}
	unlinked := f != nil && f.unlinked
	ns.mu.RUnlock()

	if draft != nil {
		metadata, dirty, err := draft.Annotate(ctx, p)
		if dirty {
			ns.mu.Lock()
			defer ns.mu.Unlock()
			n.entry.Extra = ns.opts.Index.ExtraOf(metadata)
			f.changedBy(by, byAttribute)
		}
		if dirty || err != nil {
			return err
		}
	}
	if unlinked {
		return nil
	}
	// Without the key the time is that of the last update, which this patch would move.
	if _, ok := p.Set[format.KeyMtime]; !ok {
		p.Set[format.KeyMtime] = format.MtimeText(mtime)
	}
	p.Source = bucket.Source{Name: o.Name, Generation: o.Generation}
	patched, err := v.Remote.Patch(ns.ctx, p)
	if err != nil {
		return ns.conflict(err, n)
	}
	ns.mu.Lock()
	n.entry = ns.record(n.parent, n.entry.Name, ns.opts.Index.StatOf(patched))
	if f = ns.open[n]; f != nil {
		f.attrs, draft = patched.Attrs, f.draft
	}
	ns.mu.Unlock()
	if draft != nil {
		draft.Patched(patched.Attrs)
	}
	return nil
}

// patchDir changes a directory's placeholder, and makes one if need be. A folder has no metadata.
func (ns *Namespace) patchDir(ctx context.Context, n *Node, p bucket.Patch) error {
	ns.mu.RLock()
	v, top := n.dir.volume, n.isTop()
	ns.mu.RUnlock()
	if top || v.Remote.Hierarchical {
		return errors.ErrUnsupported
	}
	release, err := ns.claim(ctx, v, false, func() []string {
		p.Name = n.dir.path
		return []string{p.Name}
	})
	if err != nil {
		return err
	}
	defer release()
	o, err := v.Remote.Stat(ctx, p.Name)
	if err == nil {
		p.Generation = o.Generation
		o, err = v.Remote.Patch(ns.ctx, p)
	} else if errors.Is(err, bucket.ErrNotFound) {
		o, err = ns.put(v, p.Name, p.Set, "")
	}
	if err != nil {
		return ns.conflict(err, n)
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	n.entry = ns.record(n.parent, n.entry.Name, v.Tree.DirStat(o))
	return nil
}
