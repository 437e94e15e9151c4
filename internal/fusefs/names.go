package fusefs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/format"
)

func ownerOf(h *fuse.InHeader, mode uint32) format.Owner {
	return format.Owner{Mode: int64(mode & 0o777), UID: int64(h.Uid), GID: int64(h.Gid)}
}

func (fs *fileSystem) Mkdir(interrupt <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	c := fs.begin(opMkdir, interrupt, &in.InHeader)
	info, err := fs.ns.Mkdir(c.caller, c.node, name, ownerOf(&in.InHeader, in.Mode))
	fs.fillEntry(out, &info)
	return c.end(err)
}

func (fs *fileSystem) Mknod(interrupt <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	c := fs.begin(opMknod, interrupt, &in.InHeader)
	if in.Mode&syscall.S_IFMT != syscall.S_IFREG {
		return c.end(refusal(syscall.EPERM))
	}
	info, err := fs.ns.Mknod(c.caller, c.node, name, ownerOf(&in.InHeader, in.Mode))
	fs.fillEntry(out, &info)
	return c.end(err)
}

func (fs *fileSystem) Symlink(interrupt <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	c := fs.begin(opSymlink, interrupt, in)
	info, err := fs.ns.Symlink(c.caller, c.node, name, target, ownerOf(in, 0o777))
	fs.fillEntry(out, &info)
	return c.end(err)
}

func (fs *fileSystem) Readlink(interrupt <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	c := fs.begin(opReadlink, interrupt, in)
	target, err := fs.ns.Readlink(c.caller, c.node)
	return target, c.end(err)
}

// Link gives link(2)'s errno for a file system without hard links.
func (fs *fileSystem) Link(interrupt <-chan struct{}, in *fuse.LinkIn, _ string, _ *fuse.EntryOut) fuse.Status {
	return fs.begin(opLink, interrupt, &in.InHeader).end(refusal(syscall.EPERM))
}

func (fs *fileSystem) Unlink(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	c := fs.begin(opUnlink, interrupt, in)
	return c.end(fs.ns.Unlink(c.caller, c.node, name))
}

func (fs *fileSystem) Rmdir(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	c := fs.begin(opRmdir, interrupt, in)
	return c.end(fs.ns.Rmdir(c.caller, c.node, name))
}

func (fs *fileSystem) Rename(interrupt <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	c := fs.begin(opRename, interrupt, &in.InHeader)
	if in.Flags&^unix.RENAME_NOREPLACE != 0 {
		return c.end(refusal(syscall.EINVAL))
	}
	return c.end(fs.ns.Rename(c.caller, c.node, oldName, fs.node(in.Newdir), newName, in.Flags == 0))
}
