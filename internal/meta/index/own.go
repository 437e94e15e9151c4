package index

import (
	"hash/maphash"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// keptWrites is how many of its own latest writes a Tree can tell from others'.
const keptWrites = 1 << 12

var writeSeed = maphash.MakeSeed()

type write struct {
	dir, name string
	id        bucket.VersionID
}

// ownWrites remembers between keptWrites and twice as many. It requires Cache.mu.
type ownWrites struct{ newer, older map[uint64]bool }

func (o *ownWrites) add(w write) {
	if o.newer == nil || len(o.newer) == keptWrites {
		o.older, o.newer = o.newer, map[uint64]bool{}
	}
	o.newer[maphash.Comparable(writeSeed, w)] = true
}

// Wrote reports whether this mount has lately made that generation, and so has no cache that predates it.
func (t *Tree) Wrote(dir, name string, id bucket.VersionID) bool {
	key := maphash.Comparable(writeSeed, write{dir, name, id})
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.own.newer[key] || t.own.older[key]
}
