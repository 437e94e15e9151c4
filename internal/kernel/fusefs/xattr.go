package fusefs

import (
	"errors"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/namespace"
)

const userPrefix = "user."

// serveValue follows the protocol of getxattr(2), in which an empty buffer asks for the size.
func (fs *fileSystem) serveValue(interrupt <-chan struct{}, in *fuse.InHeader, dest []byte, find func(*call) (string, error)) (size uint32, status fuse.Status) {
	status = fs.serve(opOther, interrupt, in, func(c *call) error {
		value, err := find(c)
		copied := copy(dest, value)
		if copied < len(value) && len(dest) > 0 {
			return refusal(syscall.ERANGE)
		}
		size = uint32(len(value))
		return err
	})
	return size, status
}

func (fs *fileSystem) GetXAttr(interrupt <-chan struct{}, in *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	return fs.serveValue(interrupt, in, dest, func(c *call) (string, error) {
		key, ok := strings.CutPrefix(name, userPrefix)
		if !ok {
			return "", namespace.ErrNoAttribute
		}
		return fs.ns.Xattr(c.node, key)
	})
}

func (fs *fileSystem) ListXAttr(interrupt <-chan struct{}, in *fuse.InHeader, dest []byte) (uint32, fuse.Status) {
	return fs.serveValue(interrupt, in, dest, func(c *call) (string, error) {
		var names strings.Builder
		for _, key := range fs.ns.Xattrs(c.node) {
			names.WriteString(userPrefix + key + "\x00")
		}
		return names.String(), nil
	})
}

// serveChange gives the error foreign for a name outside the user namespace. go-fuse's DisableXAttrs covers only reads.
func (fs *fileSystem) serveChange(interrupt <-chan struct{}, in *fuse.InHeader, name string, foreign error, change func(c *call, key string) error) fuse.Status {
	if !fs.opts.Xattrs {
		return fuse.ENOSYS
	}
	return fs.serve(opOther, interrupt, in, func(c *call) error {
		if key, ok := strings.CutPrefix(name, userPrefix); ok {
			return change(c, key)
		}
		return foreign
	})
}

func (fs *fileSystem) SetXAttr(interrupt <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	return fs.serveChange(interrupt, &in.InHeader, name, errors.ErrUnsupported, func(c *call, key string) error {
		switch _, absent := fs.ns.Xattr(c.node, key); {
		case absent == nil && in.Flags&unix.XATTR_CREATE != 0:
			return refusal(syscall.EEXIST)
		case absent != nil && in.Flags&unix.XATTR_REPLACE != 0:
			return absent
		}
		return fs.ns.SetXattr(c, c.node, key, string(value), c.process(0))
	})
}

func (fs *fileSystem) RemoveXAttr(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.serveChange(interrupt, in, name, namespace.ErrNoAttribute, func(c *call, key string) error {
		return fs.ns.RemoveXattr(c, c.node, key, c.process(0))
	})
}
