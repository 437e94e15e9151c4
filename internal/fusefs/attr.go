package fusefs

import (
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/format"
	"github.com/cistern-fs/cistern/internal/index"
	"github.com/cistern-fs/cistern/internal/namespace"
)

const (
	// forever is the life of attributes. A node is one generation, so only its name can go stale.
	forever = 20 * 365 * 24 * time.Hour
	// ioSize is st_blksize, which many programs take for the size of their buffers.
	ioSize = 128 << 10
)

var fileTypes = [...]uint32{index.Absent: 0, index.File: syscall.S_IFREG, index.Symlink: syscall.S_IFLNK, index.Dir: syscall.S_IFDIR}

func fillAttr(out *fuse.Attr, a *namespace.Attr) {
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

// fillEntry makes a negative entry of an Info without an ID.
func (fs *fileSystem) fillEntry(out *fuse.EntryOut, info *namespace.Info) {
	if !fs.opts.NoKernelEntries {
		out.SetEntryTimeout(min(info.Valid, forever))
	}
	if info.ID != 0 {
		out.NodeId, out.Generation = uint64(info.ID), info.Ino
		out.SetAttrTimeout(forever)
		fillAttr(&out.Attr, &info.Attr)
	}
}

func (fs *fileSystem) Lookup(interrupt <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	c := fs.begin(opLookup, interrupt, in)
	info, err := fs.ns.Lookup(c.caller, c.node, name)
	if fs.fillEntry(out, &info); err == nil && info.ID == 0 {
		c.end(refusal(syscall.ENOENT))
		return fuse.OK
	}
	return c.end(err)
}

func (fs *fileSystem) Forget(id, lookups uint64) {
	start := time.Now()
	fs.ns.Forget(fs.node(id), uint32(lookups))
	fs.ops[opForget].Done(start, 0)
}

func (fs *fileSystem) GetAttr(interrupt <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	c := fs.begin(opGetAttr, interrupt, &in.InHeader)
	return c.end(c.getAttr(out))
}

func (c call) getAttr(out *fuse.AttrOut) error {
	a, err := c.fs.ns.GetAttr(c.caller, c.node)
	out.SetTimeout(forever)
	fillAttr(&out.Attr, &a)
	return err
}

func (fs *fileSystem) SetAttr(interrupt <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	c := fs.begin(opSetAttr, interrupt, &in.InHeader)
	if err := c.setAttr(in); err != nil {
		return c.end(err)
	}
	return c.end(c.getAttr(out))
}

func (c call) setAttr(in *fuse.SetAttrIn) error {
	ns, by := c.fs.ns, c.process(0)
	if size, ok := in.GetSize(); ok {
		truncate := ns.TruncateClosed
		if fh, ok := in.GetFh(); ok && handle(fh).access().Write {
			truncate = ns.Truncate
		}
		if err := truncate(c.caller, c.node, int64(size), by); err != nil {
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
	return ns.SetAttr(c.caller, c.node, mtime, owner, by)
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
