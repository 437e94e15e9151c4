package namespace

import (
	"path"

	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/volume"
)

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
	told := p.ns.Nodes.Changed(c)
	if c.Extent == nodes.AllPages {
		told.Await(nodes.KernelTimeout)
	}
}

// inheritPages has the rights renewed for the pages that an earlier server gave the kernel.
func (ns *Namespace) inheritPages() {
	for _, v := range ns.Nodes.OneFilePerDir() {
		v.Volume.Content.NotePages(v.Path, v.Version)
	}
}
