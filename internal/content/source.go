package content

import (
	"context"
	"fmt"
	"hash/maphash"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// A Source remembers between keptChecksums and twice as many of the checksums that listings lacked.
	keptChecksums = 1 << 17
	// maxAccessCheckWait is how long a reader waits for another's access check before it sends its own.
	maxAccessCheckWait = 200 * time.Millisecond
)

// Source is a bucket that content is read from. Use it in place of the bucket that it wraps, so
// that it learns of any Stat or Read that succeeds.
type Source struct {
	bucket.Bucket
	Fleet          Fleet // or nil; set it before the first read
	store          *Store
	endpoint, name string
	// A listing does not prove the right to read, and the disk cache may hold what other credentials
	// fetched. So nothing is served from it before this mount has been allowed one of those.
	proven         atomic.Bool
	checkingAccess chan struct{} // holds a value while checkAccess has a Stat under way
	rights         *rights       // nil unless the mount is a tenant
	checksums      checksums
}

// Source wraps the bucket called name. Its endpoint keeps it apart from namesakes in the disk cache.
func (s *Store) Source(endpoint, name string, b bucket.Bucket) *Source {
	src := &Source{Bucket: b, store: s, endpoint: endpoint, name: name, checkingAccess: make(chan struct{}, 1)}
	if s.opts.Tenant != "" {
		src.rights = newRights(b)
	}
	return src
}

// Stat implements bucket.Bucket.
func (src *Source) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	o, err := src.Bucket.Stat(ctx, name)
	if err == nil {
		src.proven.Store(true)
		src.noteStat(o)
	}
	return o, err
}

// Read implements bucket.Bucket.
func (src *Source) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	body, err := src.Bucket.Read(ctx, r)
	if err == nil && !src.proven.Load() {
		src.proven.Store(true)
	}
	return body, err
}

// checkAccess sends a Stat, unless that or a Read has succeeded before.
func (src *Source) checkAccess(ctx context.Context, name string) error {
	if src.proven.Load() {
		return nil
	}
	select {
	case src.checkingAccess <- struct{}{}:
		defer func() { <-src.checkingAccess }()
	case <-time.After(maxAccessCheckWait):
	case <-ctx.Done():
		return ctx.Err()
	}
	if src.proven.Load() {
		return nil
	}
	_, err := src.Stat(ctx, name)
	if err != nil {
		return fmt.Errorf("checking the right to read: %w", err)
	}
	return nil
}

// WithChecksum returns the object with the checksum that a listing left out, as one does under a
// customer-managed key. Without it no download could be checked, nor a cache entry be found. A
// generation that is gone gives bucket.ErrNotFound.
func (o *Object) WithChecksum(ctx context.Context) (*Object, error) {
	if !o.checksumUnknown {
		return o, nil
	}
	src := o.Source
	again := src.Object(o.Name, o.Version)
	if !again.checksumUnknown {
		return again, nil
	}
	live, err := src.Stat(ctx, o.Name)
	if err != nil {
		return o, err
	}
	if live.Generation != o.Generation {
		return o, fmt.Errorf("generation %d of %q: %w", o.Generation, o.Name, bucket.ErrNotFound)
	}
	src.checksums.put(o.Name, live.Version)
	return src.Object(o.Name, live.Version), nil
}

// checksums remembers what Stat said of generations that were listed without a checksum.
type checksums struct {
	mu           sync.Mutex
	newer, older map[generationKey]bucket.Version
}

type generationKey struct {
	nameHash   uint64
	generation int64
}

func keyOf(name string, generation int64) generationKey {
	return generationKey{maphash.String(tableSeed, name), generation}
}

func (c *checksums) get(name string, generation int64) (v bucket.Version, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v, found = c.newer[keyOf(name, generation)]
	if !found {
		v, found = c.older[keyOf(name, generation)]
	}
	return v, found
}

func (c *checksums) put(name string, v bucket.Version) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.newer == nil || len(c.newer) == keptChecksums {
		c.older, c.newer = c.newer, map[generationKey]bucket.Version{}
	}
	c.newer[keyOf(name, v.Generation)] = v
}
