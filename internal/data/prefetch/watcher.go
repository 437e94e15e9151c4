// Package prefetch fetches files before they are opened, when reads show that they will be.
// It changes only what is cached, never what a user sees.
//
// Locks, in order: Watcher.mu, then index.Cache's. Watcher.mu is never held across a request, a call
// into content, Options.Fits or Options.Room.
package prefetch

import (
	"context"
	"strings"
	"sync"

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

// WholeFiles says when a large file is taken to be wanted whole as soon as it is opened.
type WholeFiles uint8

// The choices.
const (
	OnEvidence WholeFiles = iota // once another shard of its set has been read
	Always
	Never
)

// Options configures a Watcher.
type Options struct {
	Bucket   string
	Siblings bool
	Datasets bool // which needs Fits
	// Wanted, if set, is all that is loaded of a data set, from its first read on. It visits the files in order.
	Wanted     func(ctx context.Context, visit func(*content.Object) error) error
	WholeFiles WholeFiles
	// Fits reports whether the cache can hold so many bytes. It is nil without one.
	Fits func(bytes int64) bool
	// Room, if set, turns on loading the rest of a directory. It returns what the cache can take without evicting.
	Room func() int64
	// Loads is how many files of a data set, or of the rests of directories, are fetched at once.
	Loads int
}

// Watcher follows the reads in one mounted tree.
type Watcher struct {
	ctx  context.Context
	opts Options
	root Scope

	restSlots *semaphore.Weighted

	mu          sync.Mutex
	runs        byDir[run]
	lastRun     *run
	lastByInode bool // the last directory whose order was tried is being read in that of inode numbers
	downloads   byDir[downloaded]
	shardSets   byDir[shardSet] // by their directories and patterns
	tallies     byDir[tally]
	loads       map[string]context.CancelFunc // by the tree that is, or was, being loaded
}

// NewWatcher returns a Watcher whose downloads end with ctx.
func NewWatcher(ctx context.Context, root Scope, opts Options) *Watcher {
	return &Watcher{
		ctx: ctx, opts: opts, root: root, restSlots: semaphore.NewWeighted(int64(opts.Loads)),
		shardSets: newByDir[shardSet](), runs: newByDir[run](), downloads: newByDir[downloaded](), tallies: newByDir[tally](), loads: map[string]context.CancelFunc{},
	}
}

// Began is told that a read of the start of a file is about to be served.
func (w *Watcher) Began(dir string, file *index.Entry) {
	w.mu.Lock()
	var next []index.Entry
	switch {
	case w.opts.Wanted != nil && w.loads[w.root.Dir] == nil:
		w.load(w.root.Dir)
	case w.opts.Wanted == nil && w.opts.Datasets:
		w.count(dir)
	}
	if w.opts.Siblings {
		next = w.follow(dir, file)
	}
	w.mu.Unlock()
	last := file.Name
	for i := range next {
		started := Object(w.root.Content, dir, &next[i]).Prefetch(siblingHead)
		if !started {
			w.rewind(dir, last)
			return
		}
		last = next[i].Name
	}
}

// Finished is told that the end of a file has been read, and whether the disk cache had it.
func (w *Watcher) Finished(dir string, o *content.Object, fromDisk bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r, found := w.runs.Peek(dir)
	if !found {
		return
	}
	r.finished, r.onDisk = min(r.finished+1, r.streak), fromDisk
	// Of a large file, only the end may have been read.
	if w.opts.Room != nil && !fromDisk && r.streak <= minSiblingStreak && o.Cacheable() && o.Small() {
		read, due := w.countDownload(dir, o.Size)
		if due {
			go w.loadRestIfRead(dir, read)
		}
	}
}

// Object returns the content behind a file's entry.
func Object(b *content.Bucket, dir string, e *index.Entry) *content.Object {
	return b.Object(format.ObjectName(dir, e.Name), e.Version)
}
