package namespace

import (
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
)

// The paths here are relative to the root of the mount, and come from commands instead of the kernel.

func split(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
}

// volumesAt returns the attached volumes that a path lies in or above, and what is left of the path within them.
func (ns *Namespace) volumesAt(names []string) (volumes []*volume.Volume, rest []string) {
	attached := ns.volumes.Attached()
	if ns.opts.Bucket != "" || len(names) == 0 {
		return slices.Collect(maps.Values(attached)), names
	}
	if v := attached[names[0]]; v != nil {
		volumes = append(volumes, v)
	}
	return volumes, names[1:]
}

// Resolve returns the volumes that a path lies in or above, and the rest of the path. It does not check that the path exists.
func (ns *Namespace) Resolve(ctx context.Context, where string) (volumes []*volume.Volume, inside string, err error) {
	names := split(where)
	if ns.opts.Bucket == "" && len(names) > 0 {
		_, err = ns.volumes.Get(ctx, names[0])
	}
	volumes, names = ns.volumesAt(names)
	return volumes, strings.Join(names, "/"), err
}

// Invalidate makes the next access to anything under where see the bucket, and returns once the kernel knows.
func (ns *Namespace) Invalidate(ctx context.Context, where string) {
	volumes, names := ns.volumesAt(split(where))
	for _, v := range volumes {
		if proofs := v.Content.Proofs; proofs != nil {
			proofs.Invalidate(ctx, strings.TrimSuffix(v.Root+strings.Join(names, "/"), "/"))
		}
		c := nodes.Change{Volume: v, Extent: nodes.WholeTree}
		c.Dir, c.Name = path.Split(v.Root + strings.Join(names, "/"))
		_ = ns.Nodes.Changed(c).Wait(ctx)
	}
}

// MostlyRead is called for a large object of which more than half has been read.
func (ns *Namespace) MostlyRead(o *content.Object) {
	if v := ns.volumeOf(o); v != nil {
		v.Watcher.MostlyRead(o)
	}
}

// URL names a node for a log.
func (ns *Namespace) URL(n *nodes.Node) string {
	v := ns.Nodes.View(n)
	if v.Volume == nil {
		return bucket.PathURL("")
	}
	return bucket.PathURL(v.FullPath())
}

// DirURL is URL for a directory, or for the one that a file is in.
func (ns *Namespace) DirURL(n *nodes.Node) string {
	url := ns.URL(n)
	return url[:strings.LastIndexByte(url, '/')+1]
}
