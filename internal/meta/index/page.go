package index

import (
	"hash/maphash"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/meta/pager"
)

var digestSeed = maphash.MakeSeed()

// Summary describes all that a listing has found.
type Summary struct {
	Digest uint64 // This is a hash of the names.
	Newest int64  // This is the latest mtime.
}

// page is a part of a listing, as entries. Each slice is in the order of its objects' names.
type page struct {
	files, dirs []Entry
	placeholder *bucket.Object // This is the placeholder of the listed directory itself.
	reached     string         // This is the last name, relative to the directory.
	last        bool
	hasHidden   bool // Some of its objects have no entry.
}

// fetchPage fetches and adds one page. It runs while the listing's state is fetching.
func (l *Listing) fetchPage() {
	t := l.tree
	fetched, err := l.pages.Next(l.ctx)
	var p page
	if err == nil {
		p = l.convert(fetched)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		l.add(p)
	}
	if p.last && l.watch.unchanged() && t.OnListed != nil {
		// Readers are woken only afterwards, so that they see the callback's effects.
		t.mu.Unlock()
		t.OnListed(l.dir, l.summary)
		t.mu.Lock()
	}
	l.state, l.err = idle, err
	if p.last {
		l.finish()
	}
	t.trim()
	close(l.progress)
	l.want(0)
}

func (l *Listing) convert(fetched pager.Page) page {
	t, stamp := l.tree, Stamp(fetched.AskedAt)
	p := page{files: make([]Entry, 0, len(fetched.Objects)), reached: strings.TrimPrefix(fetched.Reached, l.dir), last: fetched.Last}
	placeholders := map[string]*bucket.Object{}
	for i := range fetched.Objects {
		o := &fetched.Objects[i]
		switch name := strings.TrimPrefix(o.Name, l.dir); {
		case name == "":
			p.placeholder = new(*o)
		case strings.HasSuffix(name, "/"):
			placeholders[o.Name] = o
		case bucket.IsTemp(name):
			p.hasHidden = true
			if t.OnTemp != nil {
				t.OnTemp(o)
			}
		case format.Mappable(name):
			p.files = append(p.files, Entry{Name: strings.Clone(name), Fetched: stamp, Stat: t.listedStat(o)})
		default:
			p.hasHidden = true
		}
	}
	for _, prefix := range fetched.Prefixes {
		name := strings.TrimSuffix(strings.TrimPrefix(prefix, l.dir), "/")
		placeholder := placeholders[prefix]
		stat := t.DirStat(placeholder)
		if t.Hierarchical {
			stat = folderStat(fetched.FoldersCreated[prefix])
		}
		if format.Mappable(name) && prefix != t.Hidden && (placeholder != nil || t.opts.ImplicitDirs || t.Hierarchical) {
			p.dirs = append(p.dirs, Entry{Name: strings.Clone(name), Fetched: stamp, Stat: stat})
		}
	}
	p.hasHidden = p.hasHidden || len(p.dirs) < len(fetched.Prefixes)
	return p
}

// The methods below require Cache.mu.

// add appends a page to the listing and to the index.
func (l *Listing) add(p page) {
	l.hasHidden = l.hasHidden || p.hasHidden
	if p.placeholder != nil {
		l.placeholder = p.placeholder
	}
	files, dirs, start := p.files, p.dirs, len(l.entries)
	if len(l.maybeShadowed) > 0 {
		files = append(l.maybeShadowed, files...)
		l.maybeShadowed = nil
	}
	isDir := make(map[string]bool, len(dirs))
	for _, d := range dirs {
		isDir[d.Name] = true
	}
	l.entries = slices.Grow(l.entries, len(files)+len(dirs))
	for _, f := range files {
		for ; len(dirs) > 0 && dirs[0].Name <= f.Name; dirs = dirs[1:] {
			l.emit(dirs[0])
		}
		switch {
		case isDir[f.Name]:
			f.Name += format.ShadowSuffix
			if len(f.Name) <= format.MaxName {
				l.emit(f)
			}
		case !p.last && strings.HasPrefix(p.reached, f.Name) && p.reached < f.Name+"/":
			l.maybeShadowed = append(l.maybeShadowed, f)
		default:
			l.emit(f)
		}
	}
	for _, d := range dirs {
		l.emit(d)
	}
	l.tree.walk.arrived(l.tree, l, l.entries[start:])
}

func (l *Listing) emit(e Entry) {
	own, changed := l.watch.changed[e.Name]
	switch {
	case changed:
		e = own
	case e.Fetched < l.watch.invalidatedAt:
		e.Fetched = 0
	default:
		d := l.tree.dir(l.dir)
		was := d.put(e)
		if was != e.Kind && l.purpose == Speculative {
			d.listed = 0
		}
	}
	if e.Kind != Absent {
		l.entries = append(l.entries, e)
		l.summary.Digest += maphash.String(digestSeed, e.Name) + uint64(e.Kind)
		l.summary.Newest = max(l.summary.Newest, e.Mtime)
	}
}

// finish forgets the names that the listing did not find.
func (l *Listing) finish() {
	l.state = finished
	if l.purpose == ForUser { // A speculative listing goes on watching, since a user may yet ask for it.
		defer l.markListed()
	}
	if l.watch.invalidated() {
		return
	}
	d := l.tree.dir(l.dir)
	d.seenWhole = !l.watch.evicted
	if d.seenWhole && l.started > d.whole {
		d.whole, d.hasHidden = l.started, l.hasHidden
	}
	for _, ch := range slices.Clone(d.chunks) {
		d.removeIf(ch, func(r record) bool {
			gone := r.fetched() < l.started && r.kind() != Absent
			if gone {
				d.listed = 0 // That earlier listing had the name.
			}
			return gone
		})
	}
}

// markListed lets a finished listing be replayed, if the index still has all of it.
func (l *Listing) markListed() {
	l.tree.unwatch(l.dir, l.watch)
	if d := l.tree.dirs[l.dir]; d != nil && !l.watch.evicted && !l.watch.invalidated() {
		d.listed = max(d.listed, l.started)
		d.short = len(l.entries) < shortListing
	}
}
