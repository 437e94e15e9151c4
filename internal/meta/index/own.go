package index

import (
	"hash/maphash"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// keptWrites is how many of its own latest writes a Tree can tell from others'.
const keptWrites = 1 << 13

var writeSeed = maphash.MakeSeed()

type write struct {
	dir, name string
	id        bucket.VersionID
}

// key is a hash, so that the remembered writes keep no names in memory.
func (w write) key() uint64 { return maphash.Comparable(writeSeed, w) }

// Wrote reports whether this mount has lately made that version, and so has no cache that predates it.
func (t *Tree) Wrote(dir, name string, id bucket.VersionID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.own.Contains(write{dir, name, id}.key())
}
