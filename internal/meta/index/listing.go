package index

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/meta/pager"
)

const (
	// entriesAhead keeps the next page on its way while a reader works through this one.
	entriesAhead = bucket.MaxPage * 9 / 10
	// gatherTime is the longest that a listing waits for others to share it.
	gatherTime = 50 * time.Millisecond
)

// Purpose says whom a listing is for. Only a user's may be replayed from the list cache.
type Purpose bool

// These are the purposes of a listing.
const (
	Speculative Purpose = false
	ForUser     Purpose = true
)

type listingState uint8

const (
	gathering listingState = iota // Nothing has been sent, so any new reader may share it.
	idle                          // No page is being fetched.
	fetching
	finished
)

// Listing is one pass over a directory, for one reader or several. It fetches pages as they are
// read, and keeps them until it is closed, so a position in it never changes its meaning.
type Listing struct {
	tree   *Tree
	dir    string
	ctx    context.Context
	cancel context.CancelFunc
	pages  *pager.Pager // It is used only in the state fetching.

	// Cache.mu guards the rest.
	state         listingState
	purpose       Purpose
	readers       int
	started       Stamp
	watch         *watch // It is nil for a listing that is replayed from the cache.
	entries       []Entry
	maybeShadowed []Entry // A directory on a later page may yet take the name of one of these files.
	placeholder   *bucket.Object
	hasHidden     bool
	summary       Summary
	wanted        int
	progress      chan struct{} // It is closed when the state gathering or fetching ends.
	err           error         // The last page failed with this error.
}

// List starts a listing for a user, or shares one that is at least as fresh as the user may expect.
func (t *Tree) List(dir string) *Listing {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.share(dir)
	if l == nil {
		l = t.replay(dir)
	}
	if l == nil {
		l = t.walk.take(t, dir)
	}
	if l == nil {
		l = t.listForUser(dir)
	}
	t.latest[dir] = l
	t.walk.enter(t, l)
	return l
}

// The unexported methods that take no context require Cache.mu.

func (t *Tree) listingIsCached(dir string) bool {
	d := t.dirs[dir]
	return d != nil && t.Left(d.listed, t.opts.ListTTL) > 0
}

func (t *Tree) share(dir string) *Listing {
	l := t.latest[dir]
	if l == nil || l.err != nil || l.state != gathering && t.Left(l.started, t.opts.ListTTL) == 0 {
		return nil
	}
	l.readers++
	return l
}

func (t *Tree) replay(dir string) *Listing {
	if !t.listingIsCached(dir) {
		return nil
	}
	d := t.dirs[dir]
	l := &Listing{tree: t, dir: dir, cancel: func() {}, state: finished, purpose: ForUser, readers: 1, started: d.listed}
	for e, complete := range d.from("") {
		if !complete {
			return nil
		}
		if e.Kind != Dir || dir+e.Name+"/" != t.Hidden {
			l.entries = append(l.entries, e)
		}
	}
	for _, ch := range d.chunks {
		t.use(ch)
	}
	return l
}

// listForUser starts a listing. Without a list cache, a reader must not share a listing that began
// before its call. So the readers that arrive while another listing's first page is on its way wait
// briefly, and share one new listing.
func (t *Tree) listForUser(dir string) *Listing {
	earlier := t.latest[dir]
	l := t.newListing(dir, ForUser)
	if earlier == nil || earlier.state != fetching || len(earlier.entries) > 0 {
		l.want(1)
		return l
	}
	l.state, l.progress = gathering, make(chan struct{})
	go l.gather(earlier.progress)
	return l
}

func (l *Listing) gather(until <-chan struct{}) {
	select {
	case <-until:
	case <-time.After(gatherTime):
	}
	l.tree.mu.Lock()
	defer l.tree.mu.Unlock()
	l.state, l.started = idle, l.tree.Stamp()
	close(l.progress)
	l.want(1)
}

func (t *Tree) newListing(dir string, purpose Purpose) *Listing {
	l := &Listing{tree: t, dir: dir, state: idle, purpose: purpose, readers: 1, started: t.Stamp(), watch: t.watch(dir)}
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	l.pages = pager.New(t.bucket, bucket.Query{Prefix: dir, Shallow: true}, func() int64 { return int64(t.Stamp()) })
	return l
}

// want has pages fetched in the background until the listing has at least that many entries.
func (l *Listing) want(entries int) {
	l.wanted = max(l.wanted, entries)
	if l.state == idle && l.err == nil && len(l.entries) < l.wanted {
		l.state, l.progress = fetching, make(chan struct{})
		go l.fetchPage()
	}
}

// From returns the entries that have arrived from position on, waiting for at least one.
// It returns none at the end. After an error it can be called again.
func (l *Listing) From(ctx context.Context, position int) ([]Entry, error) {
	if entries, ready := l.ready(position); ready {
		return entries, nil
	}
	return l.from(ctx, position, entriesAhead)
}

// ready is From under a read lock, if no page has to be awaited or asked for.
func (l *Listing) ready(position int) (entries []Entry, ready bool) {
	l.tree.mu.RLock()
	defer l.tree.mu.RUnlock()
	if l.state != finished && position+entriesAhead > len(l.entries) {
		return nil, false
	}
	return slices.Clip(l.entries[min(position, len(l.entries)):]), true
}

// upTo fetches until the listing ends, and then returns nothing, or until it has limit entries.
func (l *Listing) upTo(ctx context.Context, limit int) ([]Entry, error) {
	return l.from(ctx, limit-1, 1)
}

func (l *Listing) from(ctx context.Context, position, ahead int) ([]Entry, error) {
	t := l.tree
	t.mu.Lock()
	defer t.mu.Unlock()
	l.err = nil // A failure that nobody waited for is worth another try.
	l.want(position + ahead)
	for position >= len(l.entries) && l.state != finished {
		if l.err != nil {
			return nil, l.err
		}
		progress := l.progress
		t.mu.Unlock()
		select {
		case <-progress:
		case <-ctx.Done():
		}
		t.mu.Lock()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	return slices.Clip(l.entries[min(position, len(l.entries)):]), nil
}

// Progress returns when the listing began, and whether its last page has arrived.
func (l *Listing) Progress() (started Stamp, done bool) {
	l.tree.mu.RLock()
	defer l.tree.mu.RUnlock()
	return l.started, l.state == finished
}

// Close ends one reader's use of the listing.
func (l *Listing) Close() {
	l.tree.mu.Lock()
	defer l.tree.mu.Unlock()
	l.release()
}

func (l *Listing) release() {
	l.readers--
	if l.readers > 0 {
		return
	}
	l.cancel()
	if l.tree.latest[l.dir] == l {
		delete(l.tree.latest, l.dir)
	}
	if l.watch != nil {
		l.watch.invalidatedAt = math.MaxInt64
		l.tree.unwatch(l.dir, l.watch)
	}
}
