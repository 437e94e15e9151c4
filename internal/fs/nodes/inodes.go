package nodes

import (
	"math/rand/v2"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// keptInodes is how many changed or renamed files keep their inode numbers after the kernel has forgotten them.
const keptInodes = 1 << 17

// inodes maps the number that is derived from a name and version to the number that the file has instead. A file keeps its number
// through this mount's commits and renames. It is safe for concurrent use.
type inodes struct {
	kept *lru.Cache[uint64, uint64]
}

func (x *inodes) get(natural uint64) uint64 {
	if actual, found := x.kept.Peek(natural); found {
		return actual
	}
	return natural
}

// remember keeps the number of a node that the kernel is forgetting.
func (x *inodes) remember(n *Node) {
	if natural := naturalIno(n.parent().dir, n.name, n.kind, n.attrs.VersionID); x.get(natural) != n.ino {
		x.kept.Add(natural, n.ino)
	}
}

func (x *inodes) of(parent *directory, e *index.Entry) uint64 {
	if e.Kind != index.Dir && e.VersionID == 0 { // The file has not been stored yet.
		return randomIno()
	}
	return x.get(naturalIno(parent, e.Name, e.Kind, e.VersionID))
}

// vacate gives the old name of a renamed directory a new number, so that a later directory of that name does not share one.
func (x *inodes) vacate(n *Node) {
	x.kept.Add(naturalIno(n.parent().dir, n.name, index.Dir, 0), randomIno())
}

func naturalIno(parent *directory, name string, kind index.Kind, version bucket.VersionID) uint64 {
	if kind == index.Dir {
		version = 0
	}
	if parent.volume == nil {
		return format.Inode(name, "", "", 0)
	}
	return format.Inode(parent.volume.Name, parent.path, name, version)
}

func randomIno() uint64 { return format.InodeFrom(rand.Uint64()) }
