package fusefs

import (
	"errors"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/content"
	"github.com/cistern-fs/cistern/internal/namespace"
)

// handle is all that is kept of an open file, and the kernel keeps it: the opener's process, then flags.
type handle uint64

const (
	forWriting handle = 1 << (32 + iota)
	forAppending
	// tracked means that readPaths counts the handle.
	tracked
)

func (h handle) opener() namespace.Process { return namespace.Process(h) }

func (h handle) access() namespace.Access {
	return namespace.Access{Write: h&forWriting != 0, Append: h&forAppending != 0}
}

func (c call) newHandle(flags uint32, out *fuse.OpenOut) handle {
	var h handle
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	if flags&syscall.O_ACCMODE == syscall.O_RDONLY && c.op != opCreate {
		out.OpenFlags |= fuse.FOPEN_NOFLUSH | c.fs.paths.readerFlags
	} else if h = forWriting | handle(c.process(0)); flags&syscall.O_APPEND != 0 {
		h |= forAppending
	}
	out.Fh = uint64(h)
	return h
}

func (fs *fileSystem) Create(interrupt <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	c := fs.begin(opCreate, interrupt, &in.InHeader)
	h := c.newHandle(in.Flags, &out.OpenOut)
	info, err := fs.ns.Create(c.node, name, ownerOf(&in.InHeader, in.Mode), h.access(), h.opener())
	fs.fillEntry(&out.EntryOut, &info)
	return c.end(err)
}

func (fs *fileSystem) Open(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	c := fs.begin(opOpen, interrupt, &in.InHeader)
	h := c.newHandle(in.Flags, out)
	if err := fs.ns.Open(c.caller, c.node, h.access()); err != nil {
		return c.end(err)
	}
	if fs.opts.ReadOnly && !fs.paths.open(c, in.NodeId, out) {
		c.end(nil)
		return fuse.ENOSYS
	}
	if in.Flags&syscall.O_TRUNC == 0 {
		return c.end(nil)
	}
	truncate := fs.ns.TruncateClosed
	if h.access().Write {
		truncate = fs.ns.Truncate
	}
	// A shell closes a copy of the descriptor before anything is written, and that must not empty the object.
	err := truncate(c.caller, c.node, 0, namespace.Nobody)
	if err != nil {
		err = errors.Join(err, fs.ns.Release(c.node, h.access()))
	}
	return c.end(err)
}

// reply hands the kernel a read's bytes from where they lie.
type reply struct{ result content.Result }

var replies = sync.Pool{New: func() any { return new(reply) }}

func (r *reply) Size() int                       { return r.result.Len() }
func (r *reply) Slices() ([][]byte, fuse.Status) { return r.result.Slices, fuse.OK }

func (r *reply) Bytes(buf []byte) ([]byte, fuse.Status) {
	n := 0
	for _, s := range r.result.Slices {
		n += copy(buf[n:], s)
	}
	return buf[:n], fuse.OK
}

func (r *reply) Done() {
	r.result.Release()
	replies.Put(r)
}

// endOfFile stands in for an empty reply, for which go-fuse would not call Done.
var endOfFile = fuse.ReadResultData(nil)

func (fs *fileSystem) Read(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	c, r := fs.begin(opRead, interrupt, &in.InHeader), replies.Get().(*reply)
	err := fs.ns.Read(c.caller, c.node, buf, int64(in.Offset), &r.result)
	if err == nil && r.Size() > 0 {
		return r, c.end(nil)
	}
	if r.Done(); err != nil {
		return nil, c.end(err) // go-fuse lets the status of a result replace the call's
	}
	return endOfFile, c.end(nil)
}

func (fs *fileSystem) Write(interrupt <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	c, by := fs.begin(opWrite, interrupt, &in.InHeader), handle(in.Fh).opener()
	if in.WriteFlags&fuse.WRITE_CACHE != 0 {
		return uint32(len(data)), c.end(fs.ns.WriteBack(c.caller, c.node, data, int64(in.Offset), by))
	}
	return uint32(len(data)), c.end(fs.ns.Write(c.caller, c.node, data, int64(in.Offset), c.process(by)))
}

func (fs *fileSystem) Fallocate(interrupt <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	c := fs.begin(opOther, interrupt, &in.InHeader)
	if in.Mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
		return c.end(errors.ErrUnsupported)
	}
	a, err := fs.ns.GetAttr(c.caller, c.node)
	if end := int64(in.Offset + in.Length); err == nil && in.Mode == 0 && end > a.Size {
		err = fs.ns.Truncate(c.caller, c.node, end, c.process(handle(in.Fh).opener()))
	}
	return c.end(err)
}

func (fs *fileSystem) Flush(interrupt <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	if fs.opts.ReadOnly {
		return fuse.ENOSYS
	}
	c, h := fs.begin(opFlush, interrupt, &in.InHeader), handle(in.Fh)
	if !h.access().Write {
		return c.end(nil)
	}
	return c.end(fs.ns.Flush(c.node, c.process(h.opener())))
}

func (fs *fileSystem) Fsync(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	c := fs.begin(opSync, interrupt, &in.InHeader)
	return c.end(fs.ns.Sync(c.node))
}

func (fs *fileSystem) Release(interrupt <-chan struct{}, in *fuse.ReleaseIn) {
	c, h := fs.begin(opRelease, interrupt, &in.InHeader), handle(in.Fh)
	if h&tracked != 0 {
		fs.paths.release(in.NodeId)
	}
	c.end(fs.ns.Release(c.node, h.access()))
}

// Ioctl answers the question that Python asks of every file it opens: whether it is a terminal.
func (fs *fileSystem) Ioctl(<-chan struct{}, *fuse.IoctlIn, []byte, *fuse.IoctlOut, []byte) fuse.Status {
	return fuse.Status(syscall.ENOTTY)
}
