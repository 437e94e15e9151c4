// Package index is the stat, type, negative and list caches, as one structure so that they agree.
//
// A directory is a sorted run of chunks. A chunk counts against the stat cache's limit; when that
// evicts it, it keeps its names and kinds under the type cache's limit; when that evicts it, it is
// gone. A name counts as absent only if the bucket has said so about that very name (but see whole.go): a listing adds
// and removes entries, but never makes a negative one. A request in flight records the changes that
// this mount makes in its directory meanwhile, so that its answer cannot undo them.
//
// Locks: Cache.mu is the only one, and guards the Cache, its Trees and their Listings. It is never held
// across a request, a Visit or OnListed. Options.Now is called with it held. A hit locks it only for reading.
package index

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Options configures a Cache. A lifetime or a size of math.MaxInt64 has no limit.
type Options struct {
	TTL, NegativeTTL, ListTTL time.Duration
	StatBytes, TypeBytes      int64
	ImplicitDirs              bool
	Owners, Xattrs            bool
	// SoleWriter says that no other client is expected to add names. See whole.go.
	SoleWriter bool
	// CheckSymlinks makes a symlink never count as fresh.
	CheckSymlinks bool
	// ListAhead is how many directories may be listed ahead of a walk at once, and BurstEntries how
	// much of a directory a burst of lookups may list. Zero turns each off.
	ListAhead, BurstEntries int
	Now                     func() time.Time
}

// Cache holds the metadata of every bucket of a mount, under one pair of limits.
type Cache struct {
	opts      Options
	born      time.Time
	lastStamp atomic.Int64
	maxTTL    atomic.Int64
	ctx       context.Context
	stop      context.CancelFunc

	hits, misses atomic.Int64

	mu           sync.RWMutex
	stats, types tier
	evictions    int64
}

// New returns an empty Cache.
func New(opts Options) *Cache {
	c := &Cache{opts: opts, born: opts.Now()}
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.LimitTTL(math.MaxInt64)
	c.stats.init(opts.StatBytes)
	c.types.init(opts.TypeBytes)
	return c
}

// Resume makes an earlier server's stamps valid here, given the last of them and its age. It must be the first call.
func (c *Cache) Resume(last Stamp, ago time.Duration) {
	c.born = c.opts.Now().Add(-time.Duration(last) - max(ago, 0))
	c.lastStamp.Store(int64(last))
}

// Close ends the listings that are under way.
func (c *Cache) Close() { c.stop() }

// Stats counts the lookups that reached the index. The kernel serves its own hits unseen.
type Stats struct {
	Hits, Misses         int64
	StatBytes, TypeBytes int64
	Evictions            int64 // This many entries have lost their attributes.
}

// Stats returns the counts since the mount began.
func (c *Cache) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Stats{Hits: c.hits.Load(), Misses: c.misses.Load(), StatBytes: c.stats.bytes, TypeBytes: c.types.bytes, Evictions: c.evictions}
}

// TreeOptions describes a bucket.
type TreeOptions struct {
	Hierarchical bool
	Hidden       string // Listings leave this directory out.
	// OnTemp, if set, is called for each temporary object that a listing leaves out. It must not wait.
	OnTemp func(*bucket.Object)
	// OnListed, if set, is called with what a whole listing has found in dir.
	OnListed func(dir string, found Summary)
}

// Tree is one bucket's part of a Cache. A directory is named by its prefix: "" or "a/b/".
type Tree struct {
	*Cache
	TreeOptions
	bucket bucket.Reader

	// Cache.mu guards the rest.
	dirs        map[string]*dir
	watches     map[string][]*watch
	changes     int64
	lookups     map[string]*lookup               // These are under way, by path.
	latest      map[string]*Listing              // It holds each directory's newest open listing that a user asked for.
	own         *simplelru.LRU[uint64, struct{}] // These are the keys of this mount's latest writes.
	walk        walk
	fileLookups burst
}

// Tree starts the index of a bucket.
func (c *Cache) Tree(b bucket.Reader, opts TreeOptions) *Tree {
	// These fail only for a size below 1.
	own, _ := simplelru.NewLRU[uint64, struct{}](keptWrites, nil)
	visits, _ := simplelru.NewLRU[string, *visit](maxVisits, nil)
	return &Tree{
		Cache: c, TreeOptions: opts, bucket: b,
		dirs: map[string]*dir{}, watches: map[string][]*watch{}, lookups: map[string]*lookup{}, latest: map[string]*Listing{},
		own: own, walk: walk{visits: visits, listed: map[string]*Listing{}},
	}
}

// Options returns the settings of the cache.
func (c *Cache) Options() *Options { return &c.opts }
