package namespace

import (
	"context"
	"errors"
	"maps"
	"strings"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Create makes a file and opens it. If the bucket turns out to have the name, it returns bucket.ErrExists for O_EXCL, and
// otherwise nodes.ErrStale, which makes the kernel open the existing file.
func (ns *Namespace) Create(ctx context.Context, f openfile.NewFile, owner format.Owner) (nodes.Info, error) {
	if n := ns.Files.WriterNode(f.Handle); n != nil {
		return ns.Nodes.DescribeForKernel(n), ns.storeIfDue(n, f)
	}
	err := ns.checkName(f.Parent, f.Name)
	if err == nil && !ns.opts.WriteBack && !ns.Nodes.JustFoundAbsent(f.Parent, f.Name) {
		err = ns.checkFree(ctx, f.Parent, f.Name)
	}
	if errors.Is(err, bucket.ErrExists) && !f.Exclusive {
		err = nodes.ErrStale
	}
	if err == nil {
		dir := ns.Nodes.ViewDir(f.Parent)
		err = dir.Volume.CheckRights(ctx, dir.Path+f.Name, volume.ToCreate)
	}
	if err != nil {
		return nodes.Info{}, err
	}
	f.Metadata = ns.ownerMetadata(owner)
	info := ns.madeBy(ns.Files.Create(f), owner)
	return info, ns.storeIfDue(ns.Nodes.Get(info.ID), f)
}

// isLockFile recognises a lock file by its name. A program that creates one with O_EXCL assumes that it has the lock as soon as
// the open returns, so the file must be stored at the open.
func isLockFile(name string) bool {
	name = strings.ToLower(name)
	return strings.HasSuffix(name, "lock") || strings.HasSuffix(name, "lck")
}

// madeBy shows a node's creator as its owner, so that they can set its mode and times. Root needs no such help.
func (ns *Namespace) madeBy(info nodes.Info, maker format.Owner) nodes.Info {
	if maker.UID > 0 && uint32(maker.UID) != info.UID {
		info.UID = uint32(maker.UID)
		ns.Nodes.MadeBy(ns.Nodes.Get(info.ID), info.UID)
	}
	return info
}

// storeIfDue commits a new file that must not wait for its close. If that fails, it undoes the creation.
func (ns *Namespace) storeIfDue(n *nodes.Node, f openfile.NewFile) error {
	if due := ns.opts.CreateEmpty || f.Exclusive && isLockFile(f.Name) && !ns.opts.WriteBack; !due {
		return nil
	}
	ns.Record() // Otherwise the next server would take the object for another client's.
	err := ns.Files.Sync(n)
	if err == nil {
		return nil
	}
	_ = ns.Files.Release(f.Handle)
	ns.Forget(n, 1)
	switch {
	case !errors.Is(err, bucket.ErrPrecondition):
		return err
	case f.Exclusive:
		return bucket.ErrExists
	}
	return nodes.ErrStale
}

// checkFree asks the bucket about a name that a cache says is absent.
func (ns *Namespace) checkFree(ctx context.Context, parent *nodes.Node, name string) error {
	dir := ns.Nodes.ViewDir(parent)
	found, err := dir.Volume.Tree.Refresh(ctx, dir.Path, name)
	if err != nil || found.Kind == index.Absent {
		return err
	}
	ns.Nodes.Changed(oneName(parent, name))
	return bucket.ErrExists
}

// Mkdir makes a placeholder object or, in a hierarchical bucket, a folder.
func (ns *Namespace) Mkdir(ctx context.Context, parent *nodes.Node, name string, owner format.Owner) (nodes.Info, error) {
	return ns.make(ctx, parent, name+"/", owner, func(ctx context.Context, b bucket.Bucket, path string) (index.Stat, error) {
		if b.Capabilities().Folders {
			return ns.opts.Index.DirStat(nil), b.CreateFolder(ctx, path)
		}
		o, err := format.PutText(ctx, b, path, "", ns.ownerMetadata(owner), ns.caches.Now())
		return ns.opts.Index.DirStat(o), err
	})
}

// Symlink makes a symbolic link.
func (ns *Namespace) Symlink(ctx context.Context, parent *nodes.Node, name, target string, owner format.Owner) (nodes.Info, error) {
	// The target is kept in metadata too, which is JSON text.
	if !utf8.ValidString(target) {
		return nodes.Info{}, format.ErrBadName
	}
	metadata, body := format.NewSymlink(target, ns.opts.StandardSymlinks)
	return ns.makeObject(ctx, parent, name, body, metadata, owner)
}

// Mknod makes an empty file.
func (ns *Namespace) Mknod(ctx context.Context, parent *nodes.Node, name string, owner format.Owner) (nodes.Info, error) {
	return ns.makeObject(ctx, parent, name, "", map[string]string{}, owner)
}

func (ns *Namespace) makeObject(ctx context.Context, parent *nodes.Node, name, body string, metadata map[string]string, owner format.Owner) (nodes.Info, error) {
	maps.Copy(metadata, ns.ownerMetadata(owner))
	return ns.make(ctx, parent, name, owner, func(ctx context.Context, b bucket.Bucket, path string) (index.Stat, error) {
		o, err := format.PutText(ctx, b, path, body, metadata, ns.caches.Now())
		if err != nil {
			return index.Stat{}, err
		}
		return ns.opts.Index.StatOf(o), nil
	})
}

type storeFunc func(ctx context.Context, b bucket.Bucket, path string) (index.Stat, error)

// make calls store to create a name in the bucket, and gives it a node. A directory's name ends in a slash.
func (ns *Namespace) make(ctx context.Context, parent *nodes.Node, name string, owner format.Owner, store storeFunc) (nodes.Info, error) {
	err := ns.checkName(parent, name)
	if err != nil {
		return nodes.Info{}, err
	}
	var dir nodes.View
	release, err := ns.pathLocks.Acquire(ctx, func() []string {
		dir = ns.Nodes.View(parent)
		return []string{dir.FullPath() + name}
	})
	if err != nil {
		return nodes.Info{}, err
	}
	defer release()
	changing, done := ns.uninterrupted(ctx)
	defer done()
	s, err := store(changing, dir.Volume.Bucket, dir.Path+name)
	name = strings.TrimSuffix(name, "/")
	if err == nil {
		return ns.madeBy(ns.Nodes.Made(parent, name, s), owner), nil
	}
	if errors.Is(err, bucket.ErrPrecondition) || errors.Is(err, bucket.ErrExists) {
		ns.Nodes.Changed(oneName(parent, name))
		return nodes.Info{}, bucket.ErrExists
	}
	return nodes.Info{}, ns.failed(err, oneName(parent, name))
}
