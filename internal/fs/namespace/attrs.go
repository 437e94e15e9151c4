package namespace

import (
	"context"
	"errors"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/volume"
)

// maxXattrBytes leaves room in an object's metadata for the keys that store its time, owner and symlink target.
func maxXattrBytes(v *volume.Volume) int {
	if v != nil && v.SmallMetadata {
		return bucket.SmallMetadataBytes - 256
	}
	return bucket.MaxMetadataBytes - 256
}

// SetAttr changes the time, if mtime is set, and the owner. An owner that the mount does not keep
// is ignored, since cp -a and tar take a refusal for a failure.
func (ns *Namespace) SetAttr(ctx context.Context, n *nodes.Node, mtime *int64, owner format.Owner, by openfile.Process) error {
	p := bucket.Patch{Set: ns.ownerMetadata(owner)}
	setsOwner := len(p.Set) > 0
	if mtime != nil {
		p.Set[format.KeyMtime] = format.MtimeText(*mtime)
	}
	if len(p.Set) == 0 {
		return nil
	}
	if mtime != nil && n.IsDir() {
		ns.Nodes.SetDirTime(n, *mtime)
	}
	err := bucket.Unless(ns.patch(ctx, n, p, by), errors.ErrUnsupported)
	if n.IsDir() && !setsOwner { // A role that may only create can still unpack an archive.
		return bucket.Unless(err, bucket.ErrPermission)
	}
	return err
}

// Xattrs returns the names of a node's extended attributes, in order.
func (ns *Namespace) Xattrs(n *nodes.Node) []string { return slices.Sorted(maps.Keys(ns.xattrs(n))) }

func (ns *Namespace) xattrs(n *nodes.Node) map[string]string {
	if extra := ns.Nodes.View(n).Extra; extra != nil {
		return extra.Xattrs
	}
	return nil
}

// Xattr returns the value of an extended attribute.
func (ns *Namespace) Xattr(n *nodes.Node, key string) (string, error) {
	value, ok := ns.xattrs(n)[key]
	if !ok {
		return "", ErrNoAttribute
	}
	return value, nil
}

// SetXattr sets an extended attribute. The value must be text, since metadata can hold nothing else.
func (ns *Namespace) SetXattr(ctx context.Context, n *nodes.Node, key, value string, by openfile.Process) error {
	if key == "" || format.Reserved(key) || !utf8.ValidString(key) || !utf8.ValidString(value) {
		return format.ErrBadName
	}
	size := len(key) + len(value)
	for other, text := range ns.xattrs(n) {
		if other != key {
			size += len(other) + len(text)
		}
	}
	if size > maxXattrBytes(ns.Nodes.View(n).Volume) {
		return ErrTooMuch
	}
	return ns.patch(ctx, n, bucket.Patch{Set: map[string]string{key: value}}, by)
}

// RemoveXattr removes an extended attribute.
func (ns *Namespace) RemoveXattr(ctx context.Context, n *nodes.Node, key string, by openfile.Process) error {
	_, err := ns.Xattr(n, key)
	if err != nil {
		return err
	}
	return ns.patch(ctx, n, bucket.Patch{Set: map[string]string{}, Remove: []string{key}}, by)
}

// patch changes metadata: with the next commit if the file has changes, and otherwise now.
func (ns *Namespace) patch(ctx context.Context, n *nodes.Node, p bucket.Patch, by openfile.Process) error {
	if v := ns.Nodes.View(n); n.IsDir() && (v.Top || v.Volume.Folders) { // A folder has no metadata.
		return errors.ErrUnsupported
	}
	release, err := ns.Files.LockPath(ctx, n)
	if err != nil {
		return err
	}
	defer release()
	pending, err := ns.Files.Annotate(ctx, n, p, by)
	v := ns.Nodes.View(n)
	if pending || err != nil || v.Fate == nodes.Unlinked {
		return err
	}
	changing, done := ns.uninterrupted(ctx)
	defer done()
	if _, setsTime := p.Set[format.KeyMtime]; setsTime && v.VersionID != 0 {
		p.Remove = append(p.Remove, format.KeyUnixMtime)
	} else if !setsTime { // Without the key the time is that of the last update, which this patch would move.
		p.Set[format.KeyMtime] = format.MtimeText(ns.Nodes.Describe(n).Mtime)
	}
	if n.IsDir() {
		err = ns.patchPlaceholder(changing, n, &v, p)
	} else {
		err = ns.patchObject(changing, n, &v, p)
	}
	return ns.failed(err, oneName(v.Parent, v.Name))
}

func (ns *Namespace) patchObject(ctx context.Context, n *nodes.Node, v *nodes.View, p bucket.Patch) error {
	if v.Volume.PatchCopies && !ns.opts.WriteBack { // It may replace the version that others are reading.
		endMove := ns.Nodes.BeginMove(n)
		defer endMove()
	}
	p.Ref = bucket.Ref{Name: v.Path, VersionID: v.VersionID}
	patched, err := v.Volume.Bucket.Patch(ctx, p)
	if err == nil {
		patched.Version = v.Becomes(patched.Version)
		if patched.VersionID != v.VersionID {
			ns.moveCached(v.Object(), v.Path, patched.Version, patched.Presumed)
		}
		ns.Nodes.Stored(n, ns.opts.Index.StatOf(patched))
	}
	return err
}

// patchPlaceholder changes the metadata of a directory's placeholder, and creates the placeholder if it is missing.
func (ns *Namespace) patchPlaceholder(ctx context.Context, n *nodes.Node, v *nodes.View, p bucket.Patch) error {
	b := v.Volume.Bucket
	if ns.opts.WriteBack && v.VersionID != 0 { // The queue may know that version, and then sends no request.
		p.Ref = bucket.Ref{Name: v.Path, VersionID: v.VersionID}
		o, err := b.Patch(ctx, p)
		if err == nil {
			ns.Nodes.Stored(n, ns.opts.Index.DirStat(o))
			return nil
		}
	}
	o, err := b.Stat(ctx, v.Path)
	if err == nil {
		p.Ref = bucket.Ref{Name: v.Path, VersionID: o.VersionID}
		o, err = b.Patch(ctx, p)
	} else if errors.Is(err, bucket.ErrNotFound) {
		o, err = format.PutText(ctx, b, v.Path, "", p.Set, ns.caches.Now())
	}
	if err == nil {
		ns.Nodes.Stored(n, ns.opts.Index.DirStat(o))
	}
	return err
}
