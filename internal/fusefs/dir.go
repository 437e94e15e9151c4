package fusefs

import (
	"syscall"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/namespace"
)

const (
	// dots is how many entries come before the namespace's: "." and "..".
	dots = 2
	// direntBytes is the size of struct fuse_dirent without its name.
	direntBytes = 24
)

func (fs *fileSystem) OpenDir(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	c := fs.begin(opOpenDir, interrupt, &in.InHeader)
	d := fs.ns.OpenDir(c.node)
	// Without KEEP_CACHE this open would drop the listing under another reader.
	if out.OpenFlags = fuse.FOPEN_KEEP_CACHE; d.Cached {
		out.OpenFlags |= fuse.FOPEN_CACHE_DIR
	}
	fs.dirsMu.Lock()
	fs.lastDir++
	out.Fh, fs.dirs[fs.lastDir] = fs.lastDir, d
	fs.dirsMu.Unlock()
	return c.end(nil)
}

func (fs *fileSystem) dir(fh uint64) *namespace.Dir {
	fs.dirsMu.Lock()
	defer fs.dirsMu.Unlock()
	return fs.dirs[fh]
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) {
	c := fs.begin(opReleaseDir, nil, &in.InHeader)
	fs.dir(in.Fh).Close()
	fs.dirsMu.Lock()
	delete(fs.dirs, in.Fh)
	fs.dirsMu.Unlock()
	c.end(nil)
}

func (fs *fileSystem) ReadDir(interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	c := fs.begin(opReadDir, interrupt, &in.InHeader)
	return c.end(c.readDir(in, &entrySink{fs: fs, list: out, size: int(in.Size)}))
}

func (fs *fileSystem) ReadDirPlus(interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	c := fs.begin(opReadDirPlus, interrupt, &in.InHeader)
	return c.end(c.readDir(in, &entrySink{fs: fs, list: out, size: int(in.Size), plus: true}))
}

func (c call) readDir(in *fuse.ReadIn, sink *entrySink) error {
	d := c.fs.dir(in.Fh)
	if in.Offset < dots {
		own, parent := d.Inos()
		entries := [dots]fuse.DirEntry{{Name: ".", Ino: own, Off: 1}, {Name: "..", Ino: parent, Off: 2}}
		for _, e := range entries[in.Offset:] {
			e.Mode = syscall.S_IFDIR
			sink.add(e)
		}
	}
	return d.Read(c.caller, int(min(max(in.Offset, dots)-dots, 1<<40)), sink.plus, sink)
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

func (s *entrySink) Add(e namespace.DirEntry, info namespace.Info) {
	out := s.add(fuse.DirEntry{Name: e.Name, Mode: fileTypes[e.Kind], Ino: e.Ino, Off: uint64(e.Next + dots)})
	if info.ID != 0 {
		s.fs.fillEntry(out, &info)
	}
}

func (s *entrySink) add(e fuse.DirEntry) *fuse.EntryOut {
	if s.plus {
		return s.list.AddDirLookupEntry(e)
	}
	s.list.AddDirEntry(e)
	return nil
}
