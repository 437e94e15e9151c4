package index

import (
	"context"
	"math"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/format"
)

// entriesAhead keeps the next page on its way while a reader works through this one.
const entriesAhead = 1500

// Listing is one pass over a directory. It fetches pages as they are read, and keeps them until it
// is closed, so a position in it never changes its meaning.
type Listing struct {
	Started Stamp

	tree   *Tree
	dir    string
	ctx    context.Context
	cancel context.CancelFunc

	// Guarded by Cache.mu.
	asked    bool // for by a user, so it may be replayed and may prove a name absent
	watch    *watch
	entries  []Entry
	held     []Entry // files that a directory of a later page may yet shadow
	token    string
	wanted   int
	fetching chan struct{} // closed when the page on its way has arrived
	done     bool
	whole    bool // done, and the index holds every name
	err      error
}

// List starts a listing for a user: a replay if the last one is fresh, or else from the bucket.
func (t *Tree) List(dir string) *Listing {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.replay(dir)
	if l == nil {
		l = t.walk.adopt(t, dir)
	}
	if l == nil {
		l = t.newListing(dir, true)
		l.want(1)
	}
	t.walk.enter(t, l)
	return l
}

// replay, newListing and want require Cache.mu.

func (t *Tree) replay(dir string) *Listing {
	d := t.dirs[dir]
	if d == nil || t.Left(d.listed, t.opts.ListTTL) == 0 {
		return nil
	}
	l := &Listing{Started: d.listed, tree: t, dir: dir, cancel: func() {}, done: true}
	for e, whole := range d.from("") {
		if !whole {
			return nil
		}
		if e.Kind != Dir || dir+e.Name+"/" != t.hidden {
			l.entries = append(l.entries, e)
		}
	}
	for _, ch := range d.chunks {
		t.use(ch)
	}
	return l
}

func (t *Tree) newListing(dir string, asked bool) *Listing {
	l := &Listing{Started: t.Stamp(), tree: t, dir: dir, asked: asked, watch: t.watch(dir)}
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	return l
}

func (l *Listing) want(entries int) {
	l.wanted = max(l.wanted, entries)
	if !l.done && l.err == nil && l.fetching == nil && len(l.entries) < l.wanted {
		l.fetching = make(chan struct{})
		go l.fetch(bucket.Query{Prefix: l.dir, Shallow: true, PageToken: l.token})
	}
}

// From returns the entries that have arrived from position on, waiting for at least one.
// It returns none at the end. After an error it can be called again.
func (l *Listing) From(ctx context.Context, position int) ([]Entry, error) {
	return l.from(ctx, position, entriesAhead)
}

func (l *Listing) from(ctx context.Context, position, ahead int) ([]Entry, error) {
	t := l.tree
	t.mu.Lock()
	defer t.mu.Unlock()
	for l.want(position + ahead); position >= len(l.entries) && !l.done; l.want(position + ahead) {
		if err := l.err; err != nil {
			l.err = nil
			return nil, err
		}
		arrived := l.fetching
		t.mu.Unlock()
		select {
		case <-arrived:
		case <-ctx.Done():
		}
		t.mu.Lock()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	return slices.Clip(l.entries[min(position, len(l.entries)):]), nil
}

// upTo fetches until the listing ends or has limit entries.
func (l *Listing) upTo(ctx context.Context, limit int) ([]Entry, error) {
	return l.from(ctx, limit-1, 1)
}

// Done reports whether the last page has arrived.
func (l *Listing) Done() bool {
	l.tree.mu.Lock()
	defer l.tree.mu.Unlock()
	return l.done
}

// Close ends the listing.
func (l *Listing) Close() {
	l.tree.mu.Lock()
	defer l.tree.mu.Unlock()
	l.close()
}

func (l *Listing) close() {
	l.cancel()
	if l.watch != nil {
		l.watch.voidAt = math.MaxInt64
		l.tree.unwatch(l.dir, l.watch)
	}
}

func (l *Listing) fetch(q bucket.Query) {
	t := l.tree
	stamp := t.Stamp()
	page, err := t.bucket.List(l.ctx, q)
	var files, dirs []Entry
	if err == nil {
		files, dirs = l.convert(page, stamp)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	close(l.fetching)
	if l.fetching, l.err = nil, err; err != nil {
		return
	}
	l.token = page.NextToken
	start := len(l.entries)
	l.merge(files, dirs, lastKey(page))
	if l.done = l.token == ""; l.done {
		l.complete()
	}
	t.trim()
	t.walk.arrived(t, l, l.entries[start:])
	l.want(0)
}

// convert returns a page's files and directories, each in the order of their objects' names.
func (l *Listing) convert(page *bucket.Page, stamp Stamp) (files, dirs []Entry) {
	t := l.tree
	files = make([]Entry, 0, len(page.Objects))
	placeholders := map[string]*bucket.Object{}
	for i := range page.Objects {
		o := &page.Objects[i]
		if name := strings.TrimPrefix(o.Name, l.dir); strings.HasSuffix(name, "/") {
			placeholders[o.Name] = o
		} else if format.Mappable(name) {
			files = append(files, Entry{Name: strings.Clone(name), Fetched: stamp, Stat: t.StatOf(o)})
		}
	}
	for _, prefix := range page.Prefixes {
		name := strings.TrimSuffix(strings.TrimPrefix(prefix, l.dir), "/")
		placeholder := placeholders[prefix]
		if format.Mappable(name) && prefix != t.hidden && (placeholder != nil || t.opts.ImplicitDirs || t.hierarchical) {
			dirs = append(dirs, Entry{Name: strings.Clone(name), Fetched: stamp, Stat: t.DirStat(placeholder)})
		}
	}
	return files, dirs
}

func lastKey(page *bucket.Page) (key string) {
	if n := len(page.Objects); n > 0 {
		key = page.Objects[n-1].Name
	}
	if n := len(page.Prefixes); n > 0 {
		key = max(key, page.Prefixes[n-1])
	}
	return key
}

// merge appends a page that ends at the object name last. It requires Cache.mu.
func (l *Listing) merge(files, dirs []Entry, last string) {
	if len(l.held) > 0 {
		files, l.held = append(l.held, files...), nil
	}
	isDir := make(map[string]bool, len(dirs))
	for _, d := range dirs {
		isDir[d.Name] = true
	}
	reached := strings.TrimPrefix(last, l.dir)
	l.entries = slices.Grow(l.entries, len(files)+len(dirs))
	for _, f := range files {
		for ; len(dirs) > 0 && dirs[0].Name <= f.Name; dirs = dirs[1:] {
			l.emit(dirs[0])
		}
		switch {
		case isDir[f.Name]:
			if f.Name += format.ShadowSuffix; len(f.Name) <= format.MaxName {
				l.emit(f)
			}
		case l.token != "" && (reached == "" || strings.HasPrefix(reached, f.Name) && reached < f.Name+"/"):
			l.held = append(l.held, f)
		default:
			l.emit(f)
		}
	}
	for _, d := range dirs {
		l.emit(d)
	}
}

func (l *Listing) emit(e Entry) {
	if own, changed := l.watch.changed[e.Name]; changed {
		e = own
	} else if e.Fetched < l.watch.voidAt {
		e.Fetched = 0
	} else if d := l.tree.dir(l.dir); d.put(e) != e.Kind && !l.asked {
		d.listed = 0
	}
	if e.Kind != Absent {
		l.entries = append(l.entries, e)
	}
}

// complete removes the names that the listing did not find.
func (l *Listing) complete() {
	t := l.tree
	if l.asked { // one made ahead goes on watching, since it may be asked for later
		t.unwatch(l.dir, l.watch)
	}
	if l.watch.void() {
		return
	}
	d := t.dir(l.dir)
	for _, ch := range slices.Clone(d.chunks) {
		d.removeIf(ch, func(r record) bool {
			gone := r.fetched() < l.Started
			if gone && r.kind() != Absent {
				d.listed = 0 // or that earlier listing would date the absence to when the name was there
			}
			return gone
		})
	}
	if l.whole = !l.watch.spoilt; l.whole && l.asked {
		d.listed = max(d.listed, l.Started)
	}
}
