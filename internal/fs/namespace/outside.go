package namespace

import (
	"path"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// OutsideChange is a report, perhaps late or repeated, that an object has been written, edited or removed.
type OutsideChange struct {
	Bucket, Object string
	Written        bucket.VersionID // This is the version that the change made, or 0.
	Removed        bool
}

// Expire makes the next access to what c touches ask the bucket. It sends no request, and does not wait for the kernel.
func (ns *Namespace) Expire(c OutsideChange) {
	v := ns.volumes.Attached()[c.Bucket]
	if v == nil || c.Object == v.Root || !strings.HasPrefix(c.Object, v.Root) || strings.HasPrefix(c.Object, v.Root+bucket.TempDir) || bucket.IsTemp(c.Object) {
		return
	}
	// A change that this mount is making may be older than c, and still reach the index later. So expire again after it.
	ns.pathLocks.AfterRelease(c.Bucket+"/"+c.Object, func() { ns.expireObject(v, c) })
	ns.expireObject(v, c)
}

func (ns *Namespace) expireObject(v *volume.Volume, c OutsideChange) {
	dir, name := splitObject(c.Object)
	if v.Tree.Wrote(dir, name, c.Written) {
		return
	}
	ns.expireName(v, dir, name)
	for c.Removed && !v.Folders && len(dir) > len(v.Root) {
		dir, name = splitObject(dir)
		if e, _ := v.Tree.Peek(dir, name); e.Kind == index.Dir && e.VersionID != 0 {
			return // The placeholder proves that this directory, and all above it, still exist.
		}
		ns.expireName(v, dir, name)
	}
}

// splitObject returns an object's directory and name. For a placeholder, they are those of the directory that it marks.
func splitObject(object string) (dir, name string) {
	return path.Split(strings.TrimSuffix(object, "/"))
}

func (ns *Namespace) expireName(v *volume.Volume, dir, name string) {
	e, _ := v.Tree.Peek(dir, name)
	shadow, _ := v.Tree.Peek(dir, name+format.ShadowSuffix)
	ns.Nodes.Changed(nodes.Change{Volume: v, Dir: dir, Name: name})
	if e.Kind == index.Dir || shadow.Kind != index.Absent {
		ns.Nodes.Changed(nodes.Change{Volume: v, Dir: dir, Name: name + format.ShadowSuffix})
	}
}

// ExpireAll is Expire for every object.
func (ns *Namespace) ExpireAll() {
	for _, v := range ns.volumes.Attached() {
		ns.Nodes.Changed(nodes.Change{Volume: v, Dir: v.Root, Extent: nodes.WholeTree})
	}
}
