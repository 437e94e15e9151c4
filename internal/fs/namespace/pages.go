package namespace

import (
	"path"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
)

// Damaged is called for an object that did not match its checksum after some of it was read. It reports whether the
// descriptors that may have seen a wrong byte now fail.
func (ns *Namespace) Damaged(o *content.Object) (readersFailed bool) {
	c, attached := ns.pagesOf(o)
	return attached && ns.Nodes.FailReaders(c)
}

// DropPages drops what the kernel has cached of an object.
func (ns *Namespace) DropPages(o *content.Object) {
	if c, attached := ns.pagesOf(o); attached {
		ns.Nodes.Changed(c)
	}
}

func (ns *Namespace) pagesOf(o *content.Object) (c nodes.Change, attached bool) {
	c = nodes.Change{Volume: ns.volumeOf(o), VersionID: o.VersionID, Extent: nodes.Pages}
	c.Dir, c.Name = path.Split(o.Name)
	return c, c.Volume != nil
}

// volumeOf returns nil for an object of a bucket that is not attached.
func (ns *Namespace) volumeOf(o *content.Object) *volume.Volume {
	for _, v := range ns.volumes.Attached() {
		if v.Content == o.Bucket {
			return v
		}
	}
	return nil
}

// volumePages implements rights.Kernel for one volume. Before the namespace has started, the kernel has no pages.
type volumePages struct {
	ns     *Namespace
	volume *volume.Volume
}

func (p volumePages) DropFile(object string) {
	dir, name := path.Split(object)
	p.drop(nodes.Change{Dir: dir, Name: name, Extent: nodes.Pages})
}

func (p volumePages) DropDir(dir string) { p.drop(nodes.Change{Dir: dir, Extent: nodes.Pages}) }

func (p volumePages) DropAll() { p.drop(nodes.Change{Dir: p.volume.Root, Extent: nodes.AllPages}) }

func (p volumePages) drop(c nodes.Change) {
	select {
	case <-p.ns.started:
	default:
		return
	}
	c.Volume = p.volume
	notices := p.ns.Nodes.Changed(c)
	if c.Extent == nodes.AllPages {
		notices.Await(nodes.KernelTimeout)
	}
}

// inheritPages notes the files whose pages an earlier server gave the kernel, so that the right to read them is checked again.
func (ns *Namespace) inheritPages() {
	for _, v := range ns.Nodes.OneFilePerDir() {
		v.Volume.Content.NotePages(v.Path, v.Version)
	}
}
