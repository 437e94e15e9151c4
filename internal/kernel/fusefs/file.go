package fusefs

import (
	"errors"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

// maxCopy is the most that the reply to a copy can count, in whole pages.
const maxCopy = 1<<32 - 1<<16

func (fs *fileSystem) Create(interrupt <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return fs.serveEntry(opCreate, interrupt, &in.InHeader, &out.EntryOut, func(c *call) (nodes.Info, error) {
		f := openfile.NewFile{
			Handle: c.newFileHandle(), Parent: c.node, Name: name, By: c.process(0),
			Append: in.Flags&syscall.O_APPEND != 0, Exclusive: in.Flags&syscall.O_EXCL != 0,
		}
		out.Fh, out.OpenFlags = uint64(f.Handle), fuse.FOPEN_KEEP_CACHE
		return fs.ns.Create(c, f, ownerOf(&in.InHeader, in.Mode))
	})
}

func (fs *fileSystem) Open(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	var path readpath.Path
	status := fs.serve(opOpen, interrupt, &in.InHeader, func(c *call) (err error) {
		h := c.newFileHandle()
		out.Fh, out.OpenFlags = uint64(h), fuse.FOPEN_KEEP_CACHE
		writes := in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY
		if empty := in.Flags&syscall.O_TRUNC != 0; writes || empty { // O_TRUNC empties even a file that is opened to read
			return c.openToWrite(h, openfile.Access{Write: true, Append: writes && in.Flags&syscall.O_APPEND != 0}, empty)
		}
		path, out.BackingID, err = fs.opener.Open(c, h, c.node)
		out.OpenFlags = fs.flagsFor(path, in.Flags)
		return err
	})
	if status == fuse.OK && path == readpath.NoOpen {
		fs.ns.NoteNoOpen()
		return fuse.ENOSYS
	}
	return status
}

// flagsFor uses direct I/O to send the reads of a passed-through file to the mount, if the cache's disk has failed or
// would refuse unaligned reads. The kernel allows both flags together, so the file's locks stay on one inode.
func (fs *fileSystem) flagsFor(path readpath.Path, openFlags uint32) uint32 {
	switch {
	case path != readpath.Passthrough:
		return fs.readerFlags
	case openFlags&syscall.O_DIRECT != 0 || !fs.opts.DiskWorks():
		return fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH | fuse.FOPEN_DIRECT_IO
	}
	return fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH
}

func (c *call) openToWrite(h openfile.Handle, access openfile.Access, empty bool) (err error) {
	files := c.fs.ns.Files
	if files.WriterNode(h) == nil {
		err = files.Open(c, h, c.node, access, c.process(0))
	}
	if err != nil || !empty {
		return err
	}
	err = files.Empty(c, c.node, c.process(0))
	if err != nil {
		return errors.Join(err, files.Release(h))
	}
	return nil
}

// truncate takes a handle, which is 0 if the call came with a name.
func (c *call) truncate(h openfile.Handle, size int64, by openfile.Process) error {
	files := c.fs.ns.Files
	err := files.CheckWriter(h)
	access, _ := files.Describe(h)
	switch {
	case err != nil:
		return err
	case access.Write:
		return files.Truncate(c, c.node, size, by)
	case size == 0 && !c.fs.onLinux():
		return files.EmptyBeforeOpen(c, c.node, by)
	}
	return files.TruncateByName(c, c.node, size, by)
}

// user returns the process that makes a call on a descriptor, which is most likely the one that opened it.
func (c *call) user(fh uint64) openfile.Process {
	_, opener := c.fs.ns.Files.Describe(openfile.Handle(fh))
	return c.process(opener)
}

// reply gives the kernel a read's bytes without copying them first.
type reply struct {
	result content.Result
	buf    []byte // go-fuse's
}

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
	replyBuffers.release(r.buf, r.Size() > 0 && &r.result.Slices[0][0] == &r.buf[0])
	r.buf = nil
	r.result.Release()
	replies.Put(r)
}

// endOfFile stands in for an empty reply, for which go-fuse would not call Done.
var endOfFile = fuse.ReadResultData(nil)

func (fs *fileSystem) Read(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	r := replies.Get().(*reply)
	r.buf = buf
	replyBuffers.acquire(buf)
	status := fs.serve(opRead, interrupt, &in.InHeader, func(c *call) error {
		err := fs.ns.Files.CheckReader(openfile.Handle(in.Fh))
		if err != nil {
			return err
		}
		err = fs.ns.Files.Read(c, c.node, buf, int64(in.Offset), &r.result)
		if r.result.FromDisk {
			c.cause = waits.CacheDisk
		}
		return err
	})
	if status != fuse.OK {
		r.Done()
		return nil, status // go-fuse would let the status of a result replace the call's
	}
	if r.Size() == 0 {
		r.Done()
		return endOfFile, status
	}
	return r, status
}

// serveWriter is serve for a request that must fail if its descriptor's changes have been lost.
func (fs *fileSystem) serveWriter(o op, interrupt <-chan struct{}, in *fuse.InHeader, fh uint64, handle func(*call) error) fuse.Status {
	return fs.serve(o, interrupt, in, func(c *call) error {
		err := fs.ns.Files.CheckWriter(openfile.Handle(fh))
		if err != nil {
			return err
		}
		return handle(c)
	})
}

func (fs *fileSystem) Write(interrupt <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), fs.serveWriter(opWrite, interrupt, &in.InHeader, in.Fh, func(c *call) error {
		if in.WriteFlags&fuse.WRITE_CACHE == 0 {
			return fs.ns.Files.Write(c, c.node, data, int64(in.Offset), c.user(in.Fh))
		}
		_, opener := fs.ns.Files.Describe(openfile.Handle(in.Fh))
		return fs.ns.Files.WriteBack(c, c.node, data, int64(in.Offset), opener)
	})
}

func (fs *fileSystem) Fallocate(interrupt <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return fs.serveWriter(opOther, interrupt, &in.InHeader, in.Fh, func(c *call) error {
		if in.Mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
			return errors.ErrUnsupported
		}
		end := int64(in.Offset + in.Length)
		if in.Mode != 0 || end <= fs.ns.Nodes.Describe(c.node).Size {
			return nil
		}
		return fs.ns.Files.Truncate(c, c.node, end, c.user(in.Fh))
	})
}

// CopyFileRange gives ENOTSUP for what cannot be copied within the bucket. The kernel then reads and writes it.
func (fs *fileSystem) CopyFileRange(interrupt <-chan struct{}, in *fuse.CopyFileRangeIn) (copied uint32, status fuse.Status) {
	status = fs.serveWriter(opOther, interrupt, &in.InHeader, in.FhOut, func(c *call) error {
		to := fs.node(in.NodeIdOut)
		if to == nil || fs.ns.Files.CheckReader(openfile.Handle(in.FhIn)) != nil || in.OffIn != in.OffOut {
			return errors.ErrUnsupported
		}
		count, err := fs.ns.Files.Copy(c, c.node, to, int64(in.OffIn), int64(min(in.Len, maxCopy)), c.user(in.FhOut))
		copied = uint32(count)
		return err
	})
	return copied, status
}

func (fs *fileSystem) Flush(interrupt <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	if fs.opts.ReadOnly {
		return fuse.ENOSYS
	}
	return fs.serveWriter(opFlush, interrupt, &in.InHeader, in.Fh, func(c *call) error {
		if access, _ := fs.ns.Files.Describe(openfile.Handle(in.Fh)); !access.Write {
			return nil
		}
		c.showWait()
		return fs.ns.Files.Flush(c.node, c.user(in.Fh), func() bool { return c.thread.CanWrite(fs.ns.Nodes.Describe(c.node).Ino) })
	})
}

func (fs *fileSystem) Fsync(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.serveWriter(opSync, interrupt, &in.InHeader, in.Fh, func(c *call) error {
		c.showWait()
		return fs.ns.Sync(c, c.node)
	})
}

// FsyncDir answers ENOSYS if every change waits for the bucket anyway. The kernel then reports success by itself.
func (fs *fileSystem) FsyncDir(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	if !fs.ns.WritesBack() {
		return fuse.ENOSYS
	}
	return fs.serve(opSync, interrupt, &in.InHeader, func(c *call) error {
		c.showWait()
		return fs.ns.Sync(c, c.node)
	})
}

func (fs *fileSystem) Release(interrupt <-chan struct{}, in *fuse.ReleaseIn) {
	fs.serve(opRelease, interrupt, &in.InHeader, func(c *call) error {
		h := openfile.Handle(in.Fh)
		if fs.opts.StopLoadAtClose {
			defer fs.opener.StopLoadIfClosed(c.node)
		}
		// A writer's close is recorded now. Otherwise the next server would count it as open, and delay the file's commits.
		if access, _ := fs.ns.Files.Describe(h); access.Write {
			defer fs.ns.Record()
		}
		return fs.ns.Files.Release(h)
	})
}

// Ioctl answers the question that Python asks of every file it opens: whether it is a terminal.
func (fs *fileSystem) Ioctl(<-chan struct{}, *fuse.IoctlIn, []byte, *fuse.IoctlOut, []byte) fuse.Status {
	return fuse.Status(syscall.ENOTTY)
}
