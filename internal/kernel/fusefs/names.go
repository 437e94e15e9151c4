package fusefs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

func ownerOf(h *fuse.InHeader, mode uint32) format.Owner {
	return format.Owner{Mode: int64(mode & 0o777), UID: int64(h.Uid), GID: int64(h.Gid)}
}

// serveEntry is serve for a request whose reply is a directory entry.
func (fs *fileSystem) serveEntry(o op, interrupt <-chan struct{}, in *fuse.InHeader, out *fuse.EntryOut, handle func(*call) (nodes.Info, error)) fuse.Status {
	return fs.serve(o, interrupt, in, func(c *call) error {
		info, err := handle(c)
		fs.fillEntry(out, &info)
		return err
	})
}

func (fs *fileSystem) Mkdir(interrupt <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.serveEntry(opMkdir, interrupt, &in.InHeader, out, func(c *call) (nodes.Info, error) {
		return fs.ns.Mkdir(c, c.node, name, ownerOf(&in.InHeader, in.Mode))
	})
}

func (fs *fileSystem) Mknod(interrupt <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.serveEntry(opMknod, interrupt, &in.InHeader, out, func(c *call) (nodes.Info, error) {
		if in.Mode&syscall.S_IFMT != syscall.S_IFREG {
			return nodes.Info{}, refusal(syscall.EPERM)
		}
		return fs.ns.Mknod(c, c.node, name, ownerOf(&in.InHeader, in.Mode))
	})
}

func (fs *fileSystem) Symlink(interrupt <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.serveEntry(opSymlink, interrupt, in, out, func(c *call) (nodes.Info, error) {
		return fs.ns.Symlink(c, c.node, name, target, ownerOf(in, 0o777))
	})
}

func (fs *fileSystem) Readlink(interrupt <-chan struct{}, in *fuse.InHeader) (target []byte, status fuse.Status) {
	status = fs.serve(opReadlink, interrupt, in, func(c *call) (err error) {
		target, err = fs.ns.Reader.Readlink(c, c.node)
		return err
	})
	return target, status
}

// Link gives link(2)'s errno for a file system without hard links.
func (fs *fileSystem) Link(interrupt <-chan struct{}, in *fuse.LinkIn, _ string, _ *fuse.EntryOut) fuse.Status {
	return fs.serve(opLink, interrupt, &in.InHeader, func(*call) error { return refusal(syscall.EPERM) })
}

func (fs *fileSystem) Unlink(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.serve(opUnlink, interrupt, in, func(c *call) error { return fs.ns.Unlink(c, namespace.Request(c.newHandle()), c.node, name) })
}

func (fs *fileSystem) Rmdir(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.serve(opRmdir, interrupt, in, func(c *call) error { return fs.ns.Rmdir(c, c.node, name) })
}

func (fs *fileSystem) Rename(interrupt <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return fs.serve(opRename, interrupt, &in.InHeader, func(c *call) error {
		to := fs.node(in.Newdir)
		switch {
		case in.Flags&^unix.RENAME_NOREPLACE != 0:
			return refusal(syscall.EINVAL)
		case to == nil:
			return nodes.ErrStale
		}
		return fs.ns.Rename(c, namespace.Request(c.newHandle()), c.node, oldName, to, newName, in.Flags == 0)
	})
}
