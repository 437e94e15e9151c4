package fusefs

import (
	"errors"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/namespace"
)

const userPrefix = "user."

// answer follows the protocol of getxattr(2), in which an empty buffer asks for the size.
func (c call) answer(value string, dest []byte) (uint32, fuse.Status) {
	if copy(dest, value) < len(value) && len(dest) > 0 {
		return 0, c.end(refusal(syscall.ERANGE))
	}
	return uint32(len(value)), c.end(nil)
}

func (fs *fileSystem) GetXAttr(interrupt <-chan struct{}, in *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	c := fs.begin(opOther, interrupt, in)
	key, ok := strings.CutPrefix(name, userPrefix)
	if !ok {
		return 0, c.end(namespace.ErrNoAttribute)
	}
	value, err := fs.ns.Xattr(c.node, key)
	if err != nil {
		return 0, c.end(err)
	}
	return c.answer(value, dest)
}

func (fs *fileSystem) ListXAttr(interrupt <-chan struct{}, in *fuse.InHeader, dest []byte) (uint32, fuse.Status) {
	c := fs.begin(opOther, interrupt, in)
	var names strings.Builder
	for _, key := range fs.ns.Xattrs(c.node) {
		names.WriteString(userPrefix + key + "\x00")
	}
	return c.answer(names.String(), dest)
}

func (fs *fileSystem) SetXAttr(interrupt <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if !fs.opts.Xattrs {
		return fuse.ENOSYS
	}
	c := fs.begin(opOther, interrupt, &in.InHeader)
	key, ok := strings.CutPrefix(name, userPrefix)
	switch _, absent := fs.ns.Xattr(c.node, key); {
	case !ok:
		return c.end(errors.ErrUnsupported)
	case absent == nil && in.Flags&unix.XATTR_CREATE != 0:
		return c.end(refusal(syscall.EEXIST))
	case absent != nil && in.Flags&unix.XATTR_REPLACE != 0:
		return c.end(absent)
	}
	return c.end(fs.ns.SetXattr(c.caller, c.node, key, string(value), c.process(0)))
}

func (fs *fileSystem) RemoveXAttr(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	if !fs.opts.Xattrs {
		return fuse.ENOSYS
	}
	c := fs.begin(opOther, interrupt, in)
	key, ok := strings.CutPrefix(name, userPrefix)
	if !ok {
		return c.end(namespace.ErrNoAttribute)
	}
	return c.end(fs.ns.RemoveXattr(c.caller, c.node, key, c.process(0)))
}
