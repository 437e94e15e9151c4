package content

import (
	"context"
	"fmt"
	"hash/maphash"
	"sync"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// A Source remembers between keptChecksums and twice as many of the checksums that listings lacked.
const keptChecksums = 1 << 17

// Bucket is a bucket that content is read from.
type Bucket struct {
	bucket.Reader
	Access
	Fleet           Fleet // or nil; set it before the first read
	store           *Store
	endpoint, name  string
	otherIdentities []string // whose small entries may be borrowed
	checksums       checksums
}

// Bucket wraps the bucket called name. Its endpoint keeps it apart from namesakes in the disk cache.
func (s *Store) Bucket(endpoint, name string, b bucket.Reader, access Access) *Bucket {
	src := &Bucket{Reader: b, Access: access, store: s, endpoint: endpoint, name: name}
	switch {
	case s.opts.Disk == nil:
	case access.Proofs == nil:
		src.otherIdentities = s.opts.Disk.Identities()
	default:
		src.otherIdentities = []string{""}
	}
	return src
}

// WithChecksum returns the object with the checksum that a listing left out, as one does under a
// customer-managed key. Without it no download could be checked, nor a cache entry be found. A
// generation that is gone gives bucket.ErrNotFound.
func (o *Object) WithChecksum(ctx context.Context) (*Object, error) {
	if !o.checksumUnknown {
		return o, nil
	}
	src := o.Bucket
	again := src.Object(o.Name, o.Version)
	if !again.checksumUnknown {
		return again, nil
	}
	live, err := src.Stat(ctx, o.Name)
	if err != nil {
		return o, err
	}
	if live.VersionID != o.VersionID {
		return o, fmt.Errorf("version %d of %q: %w", o.VersionID, o.Name, bucket.ErrNotFound)
	}
	src.checksums.put(o.Name, live.Version)
	return src.Object(o.Name, live.Version), nil
}

// checksums remembers what Stat said of generations that were listed without a checksum.
type checksums struct {
	mu           sync.Mutex
	newer, older map[versionKey]bucket.Version
}

type versionKey struct {
	nameHash uint64
	id       bucket.VersionID
}

func keyOf(name string, id bucket.VersionID) versionKey {
	return versionKey{maphash.String(tableSeed, name), id}
}

func (c *checksums) get(name string, id bucket.VersionID) (v bucket.Version, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v, found = c.newer[keyOf(name, id)]
	if !found {
		v, found = c.older[keyOf(name, id)]
	}
	return v, found
}

func (c *checksums) put(name string, v bucket.Version) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.newer == nil || len(c.newer) == keptChecksums {
		c.older, c.newer = c.newer, map[versionKey]bucket.Version{}
	}
	c.newer[keyOf(name, v.VersionID)] = v
}
