package s3

import (
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// rememberedObjects take up to 32 MiB.
const rememberedObjects = 1 << 18

// remembered has the mtimes that the client has seen or written, by name and ETag. Without it, a listing that
// lacks metadata would change the time of a file that a program has just looked at.
type remembered = lru.Cache[uint64, sighting]

type sighting struct {
	// validUntil is the latest time of an update that the sighting includes, in seconds. A later one has edited the metadata.
	validUntil int64
	mtime      int64
	hasMtime   bool
	isSymlink  bool
}

func newRemembered() *remembered {
	cache, _ := lru.New[uint64, sighting](rememberedObjects) // it fails only for a size of 0
	return cache
}

func (s *store) sightingKey(o *object) uint64 {
	return xxhash.Sum64String(s.name + "/" + o.Name + "\x00" + strings.Trim(o.etag, `"`))
}

// remember takes a time of the server's clock.
func (s *store) remember(o *object, validUntil time.Time) {
	if len(o.Metadata) > 0 && s.server() != minIO {
		s.remembered.Add(s.sightingKey(o), sighting{validUntil.Unix(), format.Mtime(&o.Object), format.HasMtime(&o.Object), isSymlink(o.Metadata)})
	}
}

// recall gives a listed object the mtime that it is known to have, and reports whether it is known to be a symlink.
func (s *store) recall(o *object) (symlink bool) {
	seen, found := s.remembered.Get(s.sightingKey(o))
	if found && seen.hasMtime && o.Updated.Unix() <= seen.validUntil {
		o.Metadata = map[string]string{format.KeyMtime: format.MtimeText(seen.mtime)}
	}
	return seen.isSymlink
}
