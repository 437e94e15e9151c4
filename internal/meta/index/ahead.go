package index

import (
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/cistern-fs/cistern/internal/bucket/format"
)

const (
	// These bound the age of a listing that was made ahead of a walk, when the walk gets to it. Without a list cache, the bound
	// is little more than a slow request takes.
	uncachedAheadLife = 500 * time.Millisecond
	maxAheadLife      = 2 * time.Second
	// After minWalkStreak directories have been entered in listing order, the next ones are listed
	// ahead. After minDescentStreak, so are the subdirectories of those.
	minWalkStreak    = 2
	minDescentStreak = 8
	maxVisits        = 256
	// unusedFactor bounds the listings that wait for the walk, as a multiple of Options.ListAhead.
	unusedFactor = 4
)

// walk notices that directories are being listed one after another, and lists the next ones.
// Everything here requires Cache.mu.
type walk struct {
	visits *simplelru.LRU[string, *visit]
	listed map[string]*Listing // These were listed ahead, and have not been asked for yet.
	streak int                 // This many directories were entered in listing order.
	last   Stamp               // The latest directory was entered then.
	gap    time.Duration       // This is the smoothed time from one directory to the next.
}

// visit is a directory with subdirectories that a user has listed.
type visit struct {
	subdirs []string // The names are sorted.
	next    int      // A walk would enter the subdirectory at this index next.
	entered int
}

func (t *Tree) aheadLife() time.Duration {
	return min(maxAheadLife, max(min(t.opts.TTL, uncachedAheadLife), t.opts.ListTTL))
}

// take returns the listing that was made ahead for dir, or nil.
func (w *walk) take(t *Tree, dir string) *Listing {
	l := w.listed[dir]
	if l == nil {
		return nil
	}
	if l.err != nil || t.Left(l.started, t.aheadLife()) == 0 {
		w.discard(dir)
		return nil
	}
	delete(w.listed, dir)
	l.purpose = ForUser
	if l.state == finished {
		l.markListed()
	}
	return l
}

func (w *walk) discard(dir string) {
	if l := w.listed[dir]; l != nil {
		delete(w.listed, dir)
		l.release()
	}
}

// enter records that a user has opened l.
func (w *walk) enter(t *Tree, l *Listing) {
	if t.opts.ListAhead == 0 || t.aheadLife() == 0 {
		return
	}
	now := t.Stamp()
	w.gap += (min(time.Duration(now-w.last), maxAheadLife) - w.gap) / time.Duration(min(w.streak+1, 4))
	w.last = now
	w.visits.Remove(l.dir)
	w.noteSubdirs(l.dir, l.entries)

	parent, name := format.SplitDir(l.dir)
	v, _ := w.visits.Peek(parent)
	if v == nil || l.dir == "" {
		w.streak = 0
		return
	}
	i, _ := slices.BinarySearch(v.subdirs, name)
	inOrder := i >= v.next-t.opts.ListAhead/4-1 && i <= v.next+1
	if !inOrder {
		w.streak = 0
	}
	w.streak++
	v.next, v.entered = i+1, v.entered+1
	w.listNext(t, l.dir)
}

// listNext lists what a depth-first walk that has just entered dir will come to next.
func (w *walk) listNext(t *Tree, dir string) {
	// If a walk does work in each directory, listings that were made far ahead would expire before it got to them.
	window := min(1<<min(w.streak, 16), t.opts.ListAhead, int(t.aheadLife()/max(2*w.gap, time.Microsecond)))
	for level := 0; ; level++ {
		v, visited := w.visits.Get(dir)
		if visited {
			// Entering one subdirectory does not show that a walk covers the others; entering two does.
			if w.streak >= minWalkStreak && (v.entered >= 2 || level <= 1 && w.streak > minWalkStreak) {
				for i := v.next; i < len(v.subdirs) && window > 0; i, window = i+1, window-1 {
					w.listAhead(t, dir+v.subdirs[i]+"/", 2*unusedFactor)
				}
			}
		}
		if dir == "" {
			return
		}
		dir, _ = format.SplitDir(dir)
	}
}

func (w *walk) listAhead(t *Tree, dir string, factor int) {
	if w.listed[dir] != nil || len(w.listed)/factor >= t.opts.ListAhead || t.listingIsCached(dir) {
		return
	}
	l := t.newListing(dir, Speculative)
	l.want(1)
	w.listed[dir] = l
	time.AfterFunc(maxAheadLife, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if w.listed[dir] == l {
			w.discard(dir)
			w.streak /= 2
		}
	})
}

// arrived is called for each page of a listing.
func (w *walk) arrived(t *Tree, l *Listing, entries []Entry) {
	switch {
	case t.opts.ListAhead == 0:
	case l.purpose == ForUser:
		w.noteSubdirs(l.dir, entries)
		if w.streak > minWalkStreak {
			w.listNext(t, l.dir)
		}
	case w.listed[l.dir] == l && w.streak >= minDescentStreak && w.gap < maxAheadLife/32:
		for _, e := range entries {
			if e.Kind == Dir {
				w.listAhead(t, l.dir+e.Name+"/", unusedFactor)
			}
		}
	}
}

func (w *walk) noteSubdirs(dir string, entries []Entry) {
	v, _ := w.visits.Peek(dir)
	for _, e := range entries {
		if e.Kind != Dir {
			continue
		}
		if v == nil {
			v = &visit{}
			w.visits.Add(strings.Clone(dir), v)
		}
		if i, noted := slices.BinarySearch(v.subdirs, e.Name); !noted {
			v.subdirs = slices.Insert(v.subdirs, i, e.Name)
		}
	}
}
