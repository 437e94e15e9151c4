package fusefs

import (
	"syscall"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/opendir"
)

const (
	// dots is how many entries come before the namespace's: "." and "..".
	dots = 2
	// direntBytes is the size of struct fuse_dirent without its name.
	direntBytes = 24
)

func (fs *fileSystem) OpenDir(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return fs.serve(opOpenDir, interrupt, &in.InHeader, func(c *call) error {
		h := opendir.Handle(c.newHandle())
		cached := fs.ns.Dirs.Open(h, c.node)
		// Without KEEP_CACHE this open would drop the cached listing while another process reads it.
		out.Fh, out.OpenFlags = uint64(h), fuse.FOPEN_KEEP_CACHE
		if cached {
			out.OpenFlags |= fuse.FOPEN_CACHE_DIR
		}
		return nil
	})
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) {
	fs.serve(opReleaseDir, nil, &in.InHeader, func(*call) error {
		fs.ns.Dirs.Close(opendir.Handle(in.Fh))
		return nil
	})
}

func (fs *fileSystem) ReadDir(interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(opReadDir, interrupt, in, out)
}

func (fs *fileSystem) ReadDirPlus(interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(opReadDirPlus, interrupt, in, out)
}

func (fs *fileSystem) readDir(o op, interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.serve(o, interrupt, &in.InHeader, func(c *call) error {
		sink := &entrySink{fs: fs, list: out, size: int(in.Size), plus: o == opReadDirPlus}
		if in.Offset < dots {
			dir := fs.ns.Nodes.ViewDir(c.node)
			entries := [dots]fuse.DirEntry{{Name: ".", Ino: dir.Ino, Off: 1}, {Name: "..", Ino: dir.ParentIno, Off: 2}}
			for _, e := range entries[in.Offset:] {
				e.Mode = syscall.S_IFDIR
				sink.add(e)
			}
		}
		position := int(min(max(in.Offset, dots)-dots, 1<<40))
		return fs.ns.Dirs.Get(opendir.Handle(in.Fh), c.node).Read(c, position, sink.plus, sink)
	})
}

// entrySink fills one reply.
type entrySink struct {
	fs   *fileSystem
	list *fuse.DirEntryList
	size int
	plus bool
}

func (s *entrySink) Fits(name string) bool {
	need := direntBytes + (len(name)+7)&^7
	if s.plus {
		need += int(unsafe.Sizeof(fuse.EntryOut{}))
	}
	return len(s.list.Bytes())+need <= s.size
}

func (s *entrySink) Add(e nodes.DirEntry, next int) {
	out := s.add(fuse.DirEntry{Name: e.Name, Mode: fileTypes[e.Kind], Ino: e.Ino, Off: uint64(next + dots)})
	if e.Info.ID != 0 {
		s.fs.fillEntry(out, &e.Info)
	}
}

func (s *entrySink) add(e fuse.DirEntry) *fuse.EntryOut {
	if s.plus {
		return s.list.AddDirLookupEntry(e)
	}
	s.list.AddDirEntry(e)
	return nil
}
