package fusefs

import (
	"errors"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

// maxCopy is the most that the reply to a copy can count, in whole pages.
const maxCopy = 1<<32 - 1<<16

func accessOf(flags uint32) openfile.Access {
	write := flags&syscall.O_ACCMODE != syscall.O_RDONLY
	return openfile.Access{Write: write, Append: write && flags&syscall.O_APPEND != 0}
}

func (fs *fileSystem) Create(interrupt <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return fs.serve(opCreate, interrupt, &in.InHeader, func(c call) error {
		f := openfile.NewFile{
			Handle: c.newFileHandle(), Parent: c.node, Name: name, By: c.process(0),
			Append: in.Flags&syscall.O_APPEND != 0, Exclusive: in.Flags&syscall.O_EXCL != 0,
		}
		info, err := fs.ns.Create(c.caller, f, ownerOf(&in.InHeader, in.Mode))
		fs.fillEntry(&out.EntryOut, &info)
		out.Fh, out.OpenFlags = uint64(f.Handle), fuse.FOPEN_KEEP_CACHE
		return err
	})
}

func (fs *fileSystem) Open(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	goOn := true
	status := fs.serve(opOpen, interrupt, &in.InHeader, func(c call) (err error) {
		if in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY || in.Flags&syscall.O_TRUNC != 0 {
			return c.openToWrite(in.Flags, out)
		}
		goOn, err = fs.paths.open(c, in.Flags, out)
		return err
	})
	if status == fuse.OK && !goOn {
		fs.ns.NoteNoOpen()
		return fuse.ENOSYS
	}
	return status
}

func (c call) openToWrite(flags uint32, out *fuse.OpenOut) (err error) {
	files, access := c.fs.ns.Files, accessOf(flags)
	access.Write = true // O_TRUNC empties even a file that is opened to read
	h := c.newFileHandle()
	if files.WriterNode(h) == nil {
		err = files.Open(c.caller, h, c.node, access, c.process(0))
	}
	if err != nil {
		return err
	}
	if flags&syscall.O_TRUNC != 0 {
		err = files.Empty(c.caller, c.node, c.process(0))
	}
	if err != nil {
		return errors.Join(err, files.Release(h))
	}
	out.Fh, out.OpenFlags = uint64(h), fuse.FOPEN_KEEP_CACHE
	return nil
}

// truncate takes a handle, which is 0 if the call came with a name.
func (c call) truncate(h openfile.Handle, size int64, by openfile.Process) error {
	files := c.fs.ns.Files
	err := files.CheckWriter(h)
	access, _ := files.Describe(h)
	switch {
	case err != nil:
		return err
	case access.Write:
		return files.Truncate(c.caller, c.node, size, by)
	case size == 0 && !c.fs.onLinux():
		return files.EmptyBeforeOpen(c.caller, c.node, by)
	}
	return files.TruncateByName(c.caller, c.node, size, by)
}

// user returns the process that makes a call on a descriptor, which is most likely the one that opened it.
func (c call) user(fh uint64) openfile.Process {
	_, opener := c.fs.ns.Files.Describe(openfile.Handle(fh))
	return c.process(opener)
}

// reply hands the kernel a read's bytes from where they lie.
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
	heldBuffers.release(r.buf, r.Size() > 0 && &r.result.Slices[0][0] == &r.buf[0])
	r.buf = nil
	r.result.Release()
	replies.Put(r)
}

// endOfFile stands in for an empty reply, for which go-fuse would not call Done.
var endOfFile = fuse.ReadResultData(nil)

func (fs *fileSystem) Read(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	r := replies.Get().(*reply)
	r.buf = buf
	heldBuffers.hold(buf)
	status := fs.serve(opRead, interrupt, &in.InHeader, func(c call) error {
		err := fs.ns.Files.CheckReader(openfile.Handle(in.Fh))
		if err != nil {
			return err
		}
		err = fs.ns.Files.Read(c.caller, c.node, buf, int64(in.Offset), &r.result)
		if r.result.FromDisk {
			c.foundCause = waits.CacheDisk
		}
		return err
	})
	if status == fuse.OK && r.Size() > 0 {
		return r, status
	}
	r.Done()
	if status != fuse.OK {
		return nil, status // go-fuse lets the status of a result replace the call's
	}
	return endOfFile, status
}

// serveWriter is serve for a request that must fail if its descriptor's changes have been lost.
func (fs *fileSystem) serveWriter(o op, interrupt <-chan struct{}, in *fuse.InHeader, fh uint64, handle func(call) error) fuse.Status {
	return fs.serve(o, interrupt, in, func(c call) error {
		err := fs.ns.Files.CheckWriter(openfile.Handle(fh))
		if err != nil {
			return err
		}
		return handle(c)
	})
}

func (fs *fileSystem) Write(interrupt <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), fs.serveWriter(opWrite, interrupt, &in.InHeader, in.Fh, func(c call) error {
		if in.WriteFlags&fuse.WRITE_CACHE == 0 {
			return fs.ns.Files.Write(c.caller, c.node, data, int64(in.Offset), c.user(in.Fh))
		}
		_, opener := fs.ns.Files.Describe(openfile.Handle(in.Fh))
		return fs.ns.Files.WriteBack(c.caller, c.node, data, int64(in.Offset), opener)
	})
}

func (fs *fileSystem) Fallocate(interrupt <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return fs.serveWriter(opOther, interrupt, &in.InHeader, in.Fh, func(c call) error {
		if in.Mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
			return errors.ErrUnsupported
		}
		end := int64(in.Offset + in.Length)
		if in.Mode != 0 || end <= fs.ns.Nodes.Describe(c.node).Size {
			return nil
		}
		return fs.ns.Files.Truncate(c.caller, c.node, end, c.user(in.Fh))
	})
}

// CopyFileRange gives ENOTSUP for what cannot be copied within the bucket. The kernel then reads and writes it.
func (fs *fileSystem) CopyFileRange(interrupt <-chan struct{}, in *fuse.CopyFileRangeIn) (copied uint32, status fuse.Status) {
	status = fs.serveWriter(opOther, interrupt, &in.InHeader, in.FhOut, func(c call) error {
		to := fs.node(in.NodeIdOut)
		if to == nil || fs.ns.Files.CheckReader(openfile.Handle(in.FhIn)) != nil || in.OffIn != in.OffOut {
			return errors.ErrUnsupported
		}
		count, err := fs.ns.Files.Copy(c.caller, c.node, to, int64(in.OffIn), int64(min(in.Len, maxCopy)), c.user(in.FhOut))
		copied = uint32(count)
		return err
	})
	return copied, status
}

func (fs *fileSystem) Flush(interrupt <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	if fs.opts.ReadOnly {
		return fuse.ENOSYS
	}
	return fs.serveWriter(opFlush, interrupt, &in.InHeader, in.Fh, func(c call) error {
		if access, _ := fs.ns.Files.Describe(openfile.Handle(in.Fh)); !access.Write {
			return nil
		}
		defer c.showWait()()
		return fs.ns.Files.Flush(c.node, c.user(in.Fh), func() bool { return canWrite(c.thread, fs.ns.Nodes.Describe(c.node).Ino) })
	})
}

func (fs *fileSystem) Fsync(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.serveWriter(opSync, interrupt, &in.InHeader, in.Fh, func(c call) error {
		defer c.showWait()()
		return fs.ns.Files.Sync(c.node)
	})
}

func (fs *fileSystem) Release(interrupt <-chan struct{}, in *fuse.ReleaseIn) {
	fs.serve(opRelease, interrupt, &in.InHeader, func(c call) error {
		h := openfile.Handle(in.Fh)
		if fs.opts.StopLoadAtClose {
			defer c.stopLoadIfClosed()
		}
		if access, _ := fs.ns.Files.Describe(h); access.Write { // a writer that seemed to stay would put off later commits
			defer fs.ns.Record()
		}
		return fs.ns.Files.Release(h)
	})
}

func (c call) stopLoadIfClosed() {
	if !c.fs.ns.Files.IsOpen(c.node) {
		v := c.fs.ns.Nodes.View(c.node)
		v.Object().StopLoad()
	}
}

// Ioctl answers the question that Python asks of every file it opens: whether it is a terminal.
func (fs *fileSystem) Ioctl(<-chan struct{}, *fuse.IoctlIn, []byte, *fuse.IoctlOut, []byte) fuse.Status {
	return fuse.Status(syscall.ENOTTY)
}
