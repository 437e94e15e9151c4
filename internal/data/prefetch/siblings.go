package prefetch

import (
	"slices"

	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// minSiblingStreak files must have been read in order before the next are fetched.
	minSiblingStreak = 2
	maxSiblings      = 128
	siblingBytes     = 64 << 20
	// siblingHead is how much of a large file is fetched: enough to last until its own read-ahead starts.
	siblingHead = 8 << 20
	// maxOutOfOrder is how far threads that share a list of files get ahead of each other.
	maxOutOfOrder = 16
)

// run is reads that go through a directory in some order.
type run struct {
	order          order
	last, frontier string // the furthest names read and fetched
	streak         int    // files read in order
	passedOver     int    // files before last that may yet be read late
	atEnd          bool   // no file follows last
	// firstInodes holds the inode numbers of the first files read, for as long as those have risen.
	firstInodes []uint64
}

// window is the files that have been paid for, and that follow the name after.
type window struct {
	dir   *directory
	after string
	files []index.Entry
}

// fetch starts the downloads of a window. If memory or slots are short, it leaves the rest to the next read.
func (w *Watcher) fetch(next window) {
	for i := range next.files {
		file := &next.files[i]
		id, o := w.inode(next.dir.path, file), Object(w.root.Content, next.dir.path, file)
		was := w.marks.get(id)
		if was == used && o.Cached() == o.Size { // to read it again is to earn nothing
			continue
		}
		w.marks.set(id, prefetched)
		started := o.Prefetch(siblingHead)
		if !started {
			w.marks.change(id, prefetched, was)
			w.rewind(window{next.dir, next.after, next.files[i:]})
			return
		}
		next.after = file.Name
	}
}

// rewind undoes the payment for a window.
func (w *Watcher) rewind(unfetched window) {
	w.mu.Lock()
	defer w.mu.Unlock()
	d := unfetched.dir
	for i := range unfetched.files {
		d.credit += min(unfetched.files[i].Size, siblingHead)
	}
	if d.order.before(unfetched.after, d.frontier) {
		d.frontier = unfetched.after
	}
}

// The methods below require w.mu.

// follow records a read, and pays for as many of the next files as have been read in order.
func (w *Watcher) follow(d *directory, e *index.Entry) window {
	if e.Name != d.last {
		w.chooseOrder(&d.run, d.path, e)
		d.advance(e.Name, w.lastDir)
	}
	w.lastDir = d
	if d.streak < minSiblingStreak {
		d.atEnd = len(d.order.following(d.last, 1)) == 0
		return window{}
	}
	files := d.order.following(d.last, d.streak)
	d.atEnd = len(files) == 0
	if d.atEnd {
		d.order = byName{w.root.Tree, d.path} // a sorted copy is of no more use
		w.awaitsBegin.Store(true)
	}
	next := window{dir: d, after: d.frontier}
	var bytes int64
	for _, file := range files {
		cost := min(file.Size, siblingHead)
		bytes += cost
		if !d.order.before(d.frontier, file.Name) {
			continue
		}
		if bytes > siblingBytes || cost > d.credit {
			break
		}
		d.credit -= cost
		next.files, d.frontier = append(next.files, file), file.Name
	}
	return next
}

// chooseOrder changes to the order of inode numbers if the directory's first reads are its first in that order.
func (w *Watcher) chooseOrder(r *run, dir string, e *index.Entry) {
	if r.firstInodes == nil {
		return
	}
	inode, count := w.inode(dir, e), len(r.firstInodes)
	if count > 0 && inode < r.firstInodes[count-1] {
		r.firstInodes = nil
		return
	}
	r.firstInodes = append(r.firstInodes, inode)
	continuesLastDir := count == 0 && w.lastDir != nil && w.lastDir.atEnd && w.lastByInode
	if count+1 < minInodeStreak && !continuesLastDir {
		return
	}
	r.firstInodes = nil
	sorted := w.sortByInode(dir)
	w.lastByInode = sorted != nil && sorted.place[e.Name] == count+1
	if !w.lastByInode {
		return
	}
	*r = run{order: sorted, streak: count}
	if count > 0 {
		r.last = sorted.files[count-1].Name
	}
}

// advance adds a read to the run. A file that is passed over takes one off the streak, and gives it back
// if it is read late. So threads count as one reader, while a reader of every other file has no streak.
// A run that has ended goes on, with its credit, at the start of the next directory.
func (d *directory) advance(name string, previous *directory) {
	r := &d.run
	switch skipped := r.distance(r.last, name); {
	case skipped == 0 && r.last == "" && previous != nil && previous.atEnd:
		r.last, r.streak = name, previous.streak+1
		moved := previous.credit
		previous.credit = 0
		d.credit += moved
	case skipped >= 0 && r.last != "":
		r.last, r.streak = name, max(r.streak+1-skipped, -maxOutOfOrder)
		r.passedOver = min(r.passedOver+skipped, maxOutOfOrder)
	case r.distance(name, r.last) >= 0:
		if r.passedOver > 0 { // In a shuffled pass, a short step back is common.
			r.streak += 2
			r.passedOver--
		}
	default:
		*r = run{order: r.order, last: name, streak: 1, firstInodes: r.firstInodes}
	}
	r.streak = min(r.streak, maxSiblings)
}

// distance returns how many files lie between two, or -1 if to does not closely follow from.
func (r *run) distance(from, to string) int {
	if !r.order.before(from, to) {
		return -1
	}
	return slices.IndexFunc(r.order.following(from, maxOutOfOrder), func(e index.Entry) bool { return e.Name == to })
}
