package namespace

import (
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/opendir"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
)

// file is an open descriptor, of a process of its own.
type file struct {
	*kernel
	id     nodes.ID
	handle openfile.Handle
	writes bool
}

func (f *file) node() *nodes.Node         { return f.ns.Nodes.Get(f.id) }
func (f *file) process() openfile.Process { return openfile.Process(f.handle) }

func (k *kernel) tryOpen(where string, flags int) (f *file, err error) {
	return k.openSlowly(where, flags, func() {})
}

// openSlowly calls pause between the lookup and the open.
func (k *kernel) openSlowly(where string, flags int, pause func()) (f *file, err error) {
	err = k.do(func(c *call) error {
		f = &file{kernel: k, handle: openfile.Handle(k.handles.Add(1)), writes: flags != os.O_RDONLY}
		created, err := c.findOrCreate(f, where, flags)
		if err == nil && !created {
			pause()
			err = c.openExisting(f, flags)
		}
		if err == nil {
			k.use(f.id, 1)
		}
		return err
	})
	return f, err
}

func (c *call) findOrCreate(f *file, where string, flags int) (created bool, err error) {
	if flags&os.O_CREATE == 0 {
		f.id, err = c.walk(where)
		return false, err
	}
	name, err := c.walkToParent(where)
	if err != nil {
		return false, err
	}
	defer c.lock(name.dir, sole)()
	c.again = c.again || flags&os.O_EXCL != 0
	f.id, err = c.step(name, true)
	if f.id != 0 && flags&os.O_EXCL != 0 {
		return false, bucket.ErrExists
	}
	if f.id != 0 || err != nil {
		return false, err
	}
	var info nodes.Info
	err = c.send(func(ns *Namespace, _ Request) (err error) {
		info, err = ns.Create(c.ctx, openfile.NewFile{
			Handle: f.handle, Parent: c.get(name.dir), Name: name.name, By: f.process(), Append: flags&os.O_APPEND != 0, Exclusive: flags&os.O_EXCL != 0,
		}, format.NoOwner)
		return err
	})
	if err == nil {
		f.id = info.ID
		c.enter(name, info)
	}
	return true, err
}

func (c *call) openExisting(f *file, flags int) error {
	files := c.ns.Files
	err := files.Open(c.ctx, f.handle, f.node(), openfile.Access{Write: f.writes, Append: flags&os.O_APPEND != 0}, f.process())
	if err != nil || flags&os.O_TRUNC == 0 {
		return err
	}
	err = files.Empty(c.ctx, f.node(), f.process())
	if err != nil {
		return errors.Join(err, files.Release(f.handle))
	}
	return nil
}

func (f *file) size() int64 { return f.ns.Nodes.Describe(f.node()).Size }

func (f *file) writeAt(data string, off int64) error {
	defer f.ns.Record()
	if err := f.ns.Files.CheckWriter(f.handle); err != nil {
		return err
	}
	return f.ns.Files.Write(f.ctx, f.node(), []byte(data), off, f.process())
}

func (f *file) append(data string) (err error) {
	defer f.lock(f.id, sole)()
	for ; err == nil && data != ""; data = data[min(len(data), mib):] {
		err = f.writeAt(data[:min(len(data), mib)], f.size())
	}
	return err
}

func (f *file) readAt(off int64, size int) (string, error) {
	if err := f.ns.Files.CheckReader(f.handle); err != nil {
		return "", err
	}
	var result content.Result
	defer result.Release()
	err := f.ns.Files.Read(f.ctx, f.node(), make([]byte, size), off, &result)
	return string(slices.Concat(result.Slices...)), err
}

// readInPieces calls pause before each read. With an error it returns what came before that.
func (f *file) readInPieces(size int, pause func()) (string, error) {
	var all strings.Builder
	for {
		pause()
		piece, err := f.readAt(int64(all.Len()), size)
		if err != nil || piece == "" {
			return all.String(), err
		}
		all.WriteString(piece)
	}
}

func (f *file) readAll() (string, error) { return f.readInPieces(128<<10, func() {}) }

func (f *file) sync() error {
	defer f.ns.Record()
	if err := f.ns.Files.CheckWriter(f.handle); err != nil {
		return err
	}
	return f.ns.Files.Sync(f.node())
}

// passThrough offers the file's descriptor a cache file, and returns the ID of the one that it gets, or 0.
func (f *file) passThrough() int32 {
	offer := &openfile.Backing{VersionID: f.ns.Nodes.View(f.node()).VersionID, Register: f.registerBacking}
	return f.ns.Files.Route(f.handle, offer)
}

// close returns what close(2) would, which is not the error of the release.
func (f *file) close() (err error) {
	err = f.ns.Files.CheckWriter(f.handle)
	if f.writes && err == nil {
		err = f.ns.Files.Flush(f.node(), f.process(), func() bool { return false })
	}
	_ = f.ns.Files.Release(f.handle)
	f.ns.Record()
	f.use(f.id, -1)
	return err
}

func (k *kernel) writeFile(where string, flags int, data string) error {
	f, err := k.tryOpen(where, flags)
	if err != nil {
		return err
	}
	return errors.Join(f.append(data), f.close())
}

// dir is an open directory.
type dir struct {
	*kernel
	id       nodes.ID
	handle   opendir.Handle
	cached   bool
	position int
}

func (k *kernel) openDir(where string) (*dir, error) {
	d := &dir{kernel: k, handle: opendir.Handle(k.handles.Add(1))}
	return d, k.do(func(c *call) (err error) {
		d.id, err = c.walk(where)
		if err == nil {
			k.use(d.id, 1)
			d.cached = k.ns.Dirs.Open(d.handle, c.get(d.id))
		}
		return err
	})
}

// page is the reply to one request for entries.
type page struct {
	room, next int
	entries    []nodes.DirEntry
}

func (p *page) Fits(string) bool { return len(p.entries) < p.room }

func (p *page) Add(e nodes.DirEntry, next int) { p.entries, p.next = append(p.entries, e), next }

// read returns up to count names, and none only at the end.
func (d *dir) read(count int) (names []string, err error) {
	defer d.lock(d.id, shared)()
	if d.isRemoved(d.id) {
		return nil, bucket.ErrNotFound
	}
	err = d.do(func(c *call) error {
		p := &page{room: count, next: d.position}
		err := d.ns.Dirs.Get(d.handle, c.get(d.id)).Read(d.ctx, d.position, true, p)
		d.position = p.next
		for _, e := range p.entries {
			names = append(names, e.Name)
			if e.Info.ID != 0 {
				c.enter(nameIn{d.id, e.Name}, e.Info)
			}
		}
		return err
	})
	return names, err
}

func (d *dir) readRest() (all []string, err error) {
	defer d.use(d.id, -1)
	defer d.ns.Dirs.Close(d.handle)
	for {
		names, err := d.read(3)
		if err != nil || len(names) == 0 {
			return all, err
		}
		all = append(all, names...)
	}
}

func (k *kernel) list(where string) ([]string, error) {
	d, err := k.openDir(where)
	if err != nil {
		return nil, err
	}
	return d.readRest()
}
