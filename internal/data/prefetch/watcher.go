// Package prefetch fetches files before they are opened, when reads show that they will be.
// It changes only what is cached, never what a user sees.
//
// The first read of a file that the mount has downloaded earns credit, and prefetching spends it. So what has been
// prefetched and not read never exceeds what has been read. credit.go and siblings.go count credit in bytes, and
// shards.go in shards. dataset.go is for users who have lifted the limit. Any other read of a cached file takes no lock here.
//
// Locks, in order: Watcher.mu, then index.Cache's. Watcher.mu is never held across a request, a call
// into content, Options.Fits or Options.Room.
package prefetch

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// maxDirs bounds the directories that a Watcher remembers.
const maxDirs = 1 << 16

// byDir holds a T for each of the directories that were read last.
type byDir[T any] struct{ *simplelru.LRU[string, *T] }

func newByDir[T any]() byDir[T] {
	recent, _ := simplelru.NewLRU[string, *T](maxDirs, nil) // it fails only for a size below 1
	return byDir[T]{recent}
}

// at adds initial for a directory that is not known.
func (m byDir[T]) at(dir string, initial T) *T {
	known, found := m.Get(dir)
	if !found {
		known = new(initial)
		m.Add(strings.Clone(dir), known)
	}
	return known
}

// WholeFiles says which large files are taken to be wanted whole as soon as they are opened.
type WholeFiles uint8

// The choices.
const (
	Weights WholeFiles = iota
	Always             // all but logs and the formats that are read through an index
	Never
)

// Options configures a Watcher.
type Options struct {
	Bucket string
	// Siblings turns on the rules that spend credit.
	Siblings bool
	// Datasets lifts the limit on credit for a tree that is being read. It needs Fits.
	Datasets bool
	// Wanted, if set, is all that is loaded of a data set, from its first read on. It visits the files in order.
	Wanted     func(ctx context.Context, visit func(*content.Object) error) error
	WholeFiles WholeFiles
	// Fits reports whether the cache can hold so many bytes. It is nil without a cache.
	Fits func(bytes int64) bool
	// Room returns what the cache can take without evicting. It is nil without a cache.
	Room func() int64
	// Loads is how many files are loaded at once for each data set, and for credit.
	Loads int
}

// Watcher follows the reads in one mounted tree.
type Watcher struct {
	ctx  context.Context
	opts Options
	root Scope

	marks marks
	// awaitsBegin makes the next call of Began take the lock: a run has reached its directory's end, or Wanted is not being loaded.
	awaitsBegin atomic.Bool
	slots       *semaphore.Weighted // of the loads that credit pays for
	loading     atomic.Int64        // the space that those loads will take

	mu          sync.Mutex
	dirs        byDir[directory]
	lastDir     *directory
	lastByInode bool                          // the last directory whose order was tried is being read in that of inode numbers
	lastUse     time.Time                     // when credit was last earned
	unordered   int                           // small files that were read out of order since the mount was last idle
	shardSets   byDir[shardSet]               // by their directories and patterns
	treeReads   byDir[int]                    // towards datasetReads
	loads       map[string]context.CancelFunc // by the tree that is, or was, being loaded
}

// NewWatcher returns a Watcher whose downloads end with ctx.
func NewWatcher(ctx context.Context, root Scope, opts Options) *Watcher {
	w := &Watcher{
		ctx: ctx, opts: opts, root: root, slots: semaphore.NewWeighted(int64(opts.Loads)),
		dirs: newByDir[directory](), shardSets: newByDir[shardSet](), treeReads: newByDir[int](), loads: map[string]context.CancelFunc{},
	}
	w.awaitsBegin.Store(opts.Wanted != nil)
	return w
}

// Began is told that a read of the start of a file is about to be served. It starts the downloads that should not wait for that read.
func (w *Watcher) Began(dir string, file *index.Entry) {
	if !w.awaitsBegin.Load() {
		return
	}
	w.mu.Lock()
	w.awaitsBegin.Store(false)
	if w.opts.Wanted != nil && w.loads[w.root.Dir] == nil {
		w.load(w.root.Dir)
	}
	var next window
	if w.opts.Siblings && !w.dirs.Contains(dir) {
		next = w.follow(w.directory(dir), file)
	}
	w.mu.Unlock()
	w.fetch(next)
}

// Served is told of a read from off to end. It needs only the reads that reach the start or the end of a large file.
// missed says that the read had to start a download.
func (w *Watcher) Served(dir string, file *index.Entry, o *content.Object, off, end int64, missed bool) {
	if !w.opts.Siblings && !w.opts.Datasets {
		return
	}
	// A small file is downloaded whole, so any read uses all of it.
	starts, ends := off == 0 || o.Small(), end >= o.Size || o.Small()
	if starts {
		w.Opened(dir, file, !missed)
	}
	id := w.inode(dir, file)
	if starts && missed {
		w.marks.set(id, demanded)
	}
	was := w.marks.get(id)
	if was != demanded && was != prefetched {
		return
	}
	if starts && w.opts.Datasets && w.opts.Wanted == nil {
		w.count(dir)
	}
	if !ends {
		return
	}
	firstUse := w.marks.change(id, was, used)
	if firstUse && w.opts.Siblings {
		w.earn(dir, file, o, was)
	}
}

func (w *Watcher) inode(dir string, e *index.Entry) uint64 {
	return format.Inode(w.opts.Bucket, dir, e.Name, e.VersionID)
}

// Object returns the content behind a file's entry.
func Object(b *content.Bucket, dir string, e *index.Entry) *content.Object {
	return b.Object(format.ObjectName(dir, e.Name), e.Version)
}
