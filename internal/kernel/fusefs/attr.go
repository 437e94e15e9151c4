package fusefs

import (
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// forever is the longest life that the kernel is given for anything.
	forever = 20 * 365 * 24 * time.Hour
	// ioSize is st_blksize, which many programs take for the size of their buffers.
	ioSize = 128 << 10
)

var fileTypes = [...]uint32{index.Absent: 0, index.File: syscall.S_IFREG, index.Symlink: syscall.S_IFLNK, index.Dir: syscall.S_IFDIR}

func fillAttr(out *fuse.Attr, a *nodes.Attr) {
	t := time.Unix(0, a.Mtime)
	seconds, nanos := uint64(t.Unix()), uint32(t.Nanosecond())
	*out = fuse.Attr{
		Ino: a.Ino, Size: uint64(a.Size), Blocks: uint64(a.Size+511) / 512, Blksize: ioSize,
		Atime: seconds, Mtime: seconds, Ctime: seconds, Atimensec: nanos, Mtimensec: nanos, Ctimensec: nanos,
		Mode: fileTypes[a.Kind] | a.Mode, Nlink: 1, Owner: fuse.Owner{Uid: a.UID, Gid: a.GID},
	}
	if a.Unlinked {
		out.Nlink = 0
	}
}

// attrLife is limited only for a file, which may grow while it is open. For anything else, only the name can go stale.
func attrLife(info *nodes.Info) time.Duration {
	if info.Kind != index.File {
		return forever
	}
	return min(max(info.Valid, namespace.MinAttrLife), forever)
}

// fillEntry makes a negative entry of an Info without an ID.
func (fs *fileSystem) fillEntry(out *fuse.EntryOut, info *nodes.Info) {
	if !fs.opts.NoKernelEntries {
		out.SetEntryTimeout(min(info.Valid, forever))
	}
	if info.ID != 0 {
		out.NodeId, out.Generation = uint64(info.ID), info.Ino
		out.SetAttrTimeout(attrLife(info))
		fillAttr(&out.Attr, &info.Attr)
	}
}

func (fs *fileSystem) Lookup(interrupt <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	var absent bool
	status := fs.serveEntry(opLookup, interrupt, in, out, func(c *call) (nodes.Info, error) {
		info, err := fs.ns.Lookup(c, c.node, name)
		absent = err == nil && info.ID == 0
		if absent {
			err = refusal(syscall.ENOENT)
		}
		return info, err
	})
	if absent && fs.onLinux() { // an entry without a node, which the kernel can cache
		return fuse.OK
	}
	return status
}

func (fs *fileSystem) Forget(id, lookups uint64) {
	start := time.Now()
	if n := fs.node(id); n != nil {
		fs.ns.Forget(n, uint32(lookups))
	}
	fs.ops[opForget].Done(start, 0)
}

// serveAttr is serve for a request whose reply is a node's attributes.
func (fs *fileSystem) serveAttr(o op, interrupt <-chan struct{}, in *fuse.InHeader, out *fuse.AttrOut, handle func(*call) (nodes.Info, error)) fuse.Status {
	return fs.serve(o, interrupt, in, func(c *call) error {
		info, err := handle(c)
		out.SetTimeout(attrLife(&info))
		fillAttr(&out.Attr, &info.Attr)
		return err
	})
}

func (fs *fileSystem) GetAttr(interrupt <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return fs.serveAttr(opGetAttr, interrupt, &in.InHeader, out, func(c *call) (nodes.Info, error) { return fs.ns.GetAttr(c, c.node) })
}

func (fs *fileSystem) SetAttr(interrupt <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	return fs.serveAttr(opSetAttr, interrupt, &in.InHeader, out, func(c *call) (nodes.Info, error) {
		err := c.setAttr(in)
		return fs.ns.Nodes.Describe(c.node), err
	})
}

func (c *call) setAttr(in *fuse.SetAttrIn) error {
	ns, by := c.fs.ns, c.process(0)
	if size, ok := in.GetSize(); ok {
		fh, _ := in.GetFh()
		err := c.truncate(openfile.Handle(fh), int64(size), by)
		if err != nil {
			return err
		}
	}
	owner := format.NoOwner
	if mode, ok := in.GetMode(); ok {
		owner.Mode = int64(mode & 0o777)
	}
	if uid, ok := in.GetUID(); ok {
		owner.UID = int64(uid)
	}
	if gid, ok := in.GetGID(); ok {
		owner.GID = int64(gid)
	}
	var mtime *int64
	if t, ok := in.GetMTime(); ok && in.Valid&fuse.FATTR_SIZE == 0 {
		mtime = new(format.Nanos(t))
	}
	return ns.SetAttr(c, c.node, mtime, owner, by)
}

// StatFs reports a petabyte free, since a bucket has no limit and programs check before they write.
func (fs *fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	const blocks, files = 1 << 50 / ioSize, 1 << 50
	*out = fuse.StatfsOut{
		Blocks: blocks, Bfree: blocks, Bavail: blocks, Files: files, Ffree: files,
		Bsize: ioSize, Frsize: ioSize, NameLen: format.MaxName,
	}
	return fuse.OK
}
