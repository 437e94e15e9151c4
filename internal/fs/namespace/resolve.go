package namespace

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// maxLinks is the kernel's limit on the symlinks in a path.
const maxLinks = 40

// ErrBadLink is for a symlink that leads to no place in the mount.
var ErrBadLink = errors.New("a symlink that cannot be followed")

// place is what a path leads to.
type place struct {
	names []string     // The names start at the root of the mount, and none is a symlink.
	file  *index.Entry // It is nil for a directory.
	links int          // This many symlinks were followed on the way.
}

func (p place) path() string { return strings.Join(p.names, "/") }

// resolve walks a path from a directory as the kernel would, so ".." after a symlink starts from that link's target.
func (w *Walk) resolve(ctx context.Context, from place, where string) (place, error) {
	at := place{names: slices.Clone(from.names), links: from.links}
	var link string // This is the last symlink that was followed.
	for rest := split(where); len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		var target string
		switch {
		case at.file != nil:
			return at, fmt.Errorf("%q: %w", where, bucket.ErrNotFound)
		case name == ".":
			continue
		case name == ".." && len(at.names) > 0:
			at.names = at.names[:len(at.names)-1]
			continue
		case name == "..":
			target = name
		default:
			e, err := w.lookUp(ctx, at.names, name)
			if err != nil {
				return at, err
			}
			if e.Kind != index.Symlink {
				at.names = append(at.names, name)
				if e.Kind == index.File {
					at.file = &e
				}
				continue
			}
			link = path.Join(at.path(), name)
			target, err = w.readLink(ctx, at.names, &e)
			if err != nil {
				return at, err
			}
		}
		at.links++
		if at.links > maxLinks {
			return at, fmt.Errorf("%q is %w: it is part of a loop", link, ErrBadLink)
		}
		rest = append(split(target), rest...)
		if !path.IsAbs(target) && name != ".." {
			continue
		}
		outside := strings.Join(rest, "/")
		if path.IsAbs(target) {
			outside = "/" + outside
		}
		inside, returns := w.Reenter(outside)
		if !returns {
			return at, fmt.Errorf("%q is %w: it leads out of the mount", link, ErrBadLink)
		}
		at.names, rest = nil, split(inside)
	}
	return at, nil
}

// dirAt returns the volume of a directory of the mount, and its prefix in the bucket.
// The volume is nil for the root of a dynamic mount, and for a bucket that has not been visited.
func (w *Walk) dirAt(names []string) (v *volume.Volume, dir string) {
	volumes, inside := w.ns.volumesAt(names)
	if len(volumes) == 0 || w.ns.opts.Bucket == "" && len(names) == 0 {
		return nil, ""
	}
	v, dir = volumes[0], volumes[0].Root
	for _, name := range inside {
		dir += name + "/"
	}
	return v, dir
}

// lookUp returns bucket.ErrNotFound for an absent name. With Freshness Known, an unknown name counts as an empty directory.
func (w *Walk) lookUp(ctx context.Context, parent []string, name string) (e index.Entry, err error) {
	v, dir := w.dirAt(parent)
	switch {
	case v == nil && w.Freshness == Known:
		return e, nil
	case v == nil:
		_, err = w.ns.volumes.Get(ctx, name)
		return e, err
	case w.Freshness == Known:
		e, _ = v.Tree.Peek(dir, name)
		return e, nil
	}
	var found index.Found
	if w.refreshes(v) {
		found, err = w.refresh(ctx, v, dir, name)
	} else {
		found, err = v.Tree.Lookup(ctx, dir, name)
	}
	if err == nil && found.Kind == index.Absent {
		err = fmt.Errorf("%q: %w", path.Join(path.Join(parent...), name), bucket.ErrNotFound)
	}
	return found.Entry, err
}

// refreshes reports whether what the mount knows of v is to be asked again. Nothing in a snapshot changes.
func (w *Walk) refreshes(v *volume.Volume) bool { return w.Freshness == Present && v.Snapshot == "" }

// refresh asks about a name, unless the bucket has answered since the walk began, and expires the kernel's copy if it differs.
func (w *Walk) refresh(ctx context.Context, v *volume.Volume, dir, name string) (index.Found, error) {
	shared, err, _ := w.refreshing.Do(v.Name+"/"+dir+name, func() (any, error) {
		e, known := v.Tree.Peek(dir, name)
		if known && e.Fetched > w.began {
			return index.Found{Entry: e}, nil
		}
		return v.Tree.Refresh(ctx, dir, name)
	})
	if err != nil {
		return index.Found{}, err
	}
	found := shared.(index.Found)
	return found, w.ns.Nodes.NameRefreshed(v, dir, found, w.began).Wait(ctx)
}

// readLink reads the object if its metadata does not hold the target.
func (w *Walk) readLink(ctx context.Context, parent []string, link *index.Entry) (string, error) {
	if link.Extra != nil && link.Extra.Target != "" {
		return link.Extra.Target, nil
	}
	if w.Freshness == Known {
		return "", fmt.Errorf("%q is %w without a request", link.Name, ErrBadLink)
	}
	v, dir := w.dirAt(parent)
	target := make([]byte, link.Size)
	err := prefetch.Object(v.Content, dir, link).ReadAt(ctx, target, 0)
	return string(target), err
}
