package content

import (
	"context"
	"fmt"
	"hash/maphash"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// keptChecksums is how many of the checksums that listings lacked a Bucket remembers.
const keptChecksums = 1 << 17

// Bucket is a bucket that content is read from.
type Bucket struct {
	bucket.Reader
	Access
	Fleet           Fleet // or nil; set it before the first read
	store           *Store
	endpoint, name  string
	otherIdentities []string                               // whose small entries may be borrowed
	checksums       *lru.Cache[versionKey, bucket.Version] // what Stat said of versions that were listed without one
}

// Bucket wraps the bucket called name. Its endpoint keeps it apart from namesakes in the disk cache.
func (s *Store) Bucket(endpoint, name string, reader bucket.Reader, access Access) *Bucket {
	b := &Bucket{Reader: reader, Access: access, store: s, endpoint: endpoint, name: name}
	b.checksums, _ = lru.New[versionKey, bucket.Version](keptChecksums) // it fails only for a size below 1
	switch {
	case s.opts.Disk == nil:
	case access.Proofs == nil:
		b.otherIdentities = s.opts.Disk.Identities()
	default:
		b.otherIdentities = []string{""}
	}
	return b
}

// WithChecksum returns the object with the checksum that a listing left out, as one does under a
// customer-managed key. Without it no download could be checked, nor a cache entry be found. A
// version that is gone gives bucket.ErrNotFound.
func (o *Object) WithChecksum(ctx context.Context) (*Object, error) {
	if !o.checksumUnknown {
		return o, nil
	}
	b := o.Bucket
	again := b.Object(o.Name, o.Version)
	if !again.checksumUnknown {
		return again, nil
	}
	live, err := b.Stat(ctx, o.Name)
	if err != nil {
		return o, err
	}
	if live.VersionID != o.VersionID {
		return o, fmt.Errorf("version %d of %q: %w", o.VersionID, o.Name, bucket.ErrNotFound)
	}
	b.checksums.Add(versionKeyOf(o.Name, live.VersionID), live.Version)
	return b.Object(o.Name, live.Version), nil
}

type versionKey struct {
	nameHash uint64
	id       bucket.VersionID
}

func versionKeyOf(name string, id bucket.VersionID) versionKey {
	return versionKey{maphash.String(tableSeed, name), id}
}
