package prefetch

import (
	"cmp"
	"slices"

	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// minInodeStreak files must have been read by rising inode number before a directory is sorted by it.
	minInodeStreak = 3
	// maxSorted bounds the directory that is.
	maxSorted = 100_000
)

// order is a sequence in which programs read the files of a directory.
type order interface {
	// following returns up to limit files after one, or from the start if that is "".
	following(name string, limit int) []index.Entry
	before(a, b string) bool
}

// byName is the order of a listing.
type byName struct {
	tree *index.Tree
	dir  string
}

func (o byName) following(name string, limit int) []index.Entry {
	return o.tree.Following(o.dir, name, limit)
}

func (byName) before(a, b string) bool { return a < b }

// byInode is the order of cp, and of other programs that are tuned for local disks.
type byInode struct {
	files []index.Entry
	place map[string]int // counted from 1
}

func (o *byInode) following(name string, limit int) []index.Entry {
	rest := o.files[o.place[name]:]
	return rest[:min(limit, len(rest))]
}

func (o *byInode) before(a, b string) bool { return o.place[a] < o.place[b] }

// sortByInode returns nil unless all of dir is known.
func (w *Watcher) sortByInode(dir string) *byInode {
	files, all := w.root.Tree.Files(dir, maxSorted)
	if !all {
		return nil
	}
	inodes := make(map[string]uint64, len(files))
	for i := range files {
		inodes[files[i].Name] = w.inode(dir, &files[i])
	}
	slices.SortFunc(files, func(a, b index.Entry) int { return cmp.Compare(inodes[a.Name], inodes[b.Name]) })
	o := &byInode{files: files, place: make(map[string]int, len(files))}
	for i := range files {
		o.place[files[i].Name] = i + 1
	}
	return o
}
