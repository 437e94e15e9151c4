package namespace

import (
	"path"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// Damaged is told of an object that did not match its checksum after some of it was read. It reports
// whether the descriptors that may have seen a wrong byte now fail.
func (ns *Namespace) Damaged(o *content.Object) (readersFailed bool) {
	for _, c := range ns.pagesOf(o) {
		condemned := ns.Nodes.Condemn(c)
		readersFailed = readersFailed || condemned
	}
	return readersFailed
}

// DropPages drops what the kernel has cached of an object.
func (ns *Namespace) DropPages(o *content.Object) {
	for _, c := range ns.pagesOf(o) {
		ns.Nodes.Changed(c)
	}
}

func (ns *Namespace) pagesOf(o *content.Object) (changes []nodes.Change) {
	dir, name := path.Split(o.Name)
	for _, v := range ns.volumes.Attached() {
		if v.Content == o.Bucket {
			changes = append(changes, nodes.Change{Volume: v, Dir: dir, Name: name, VersionID: o.VersionID, Extent: nodes.Pages})
		}
	}
	return changes
}
