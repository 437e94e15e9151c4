package prefetch

import (
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// minSiblingStreak files must have been read to their end, in order, before the next are fetched.
	minSiblingStreak = 2
	maxSiblings      = 64
	maxStreak        = minSiblingStreak + maxSiblings/2
	siblingBytes     = 64 << 20
	// siblingHead is how much of a large file is fetched: enough to last until its own read-ahead starts.
	siblingHead = 8 << 20
	// maxOutOfOrder is how far threads that share a list of files get ahead of each other.
	maxOutOfOrder = 16
)

// run is reads that go through a directory in some order.
type run struct {
	order            order
	last, frontier   string // the furthest names read and fetched
	streak, finished int    // files begun in order, and how many of those were read to their end
	onDisk           bool   // the disk cache had the last file that was finished
	atEnd            bool   // no file follows last

	// firstInodes holds the inode numbers of the first files read, for as long as those have risen.
	firstInodes []uint64
}

// The methods below require w.mu, unless they take it.

func (w *Watcher) inode(dir string, e *index.Entry) uint64 {
	return format.Inode(w.opts.Bucket, dir, e.Name, e.VersionID)
}

func (w *Watcher) runIn(dir string) *run {
	return w.runs.at(dir, run{order: byName{w.root.Tree, dir}, firstInodes: []uint64{}})
}

// follow records a read and returns the files to fetch.
func (w *Watcher) follow(dir string, e *index.Entry) []index.Entry {
	r := w.runIn(dir)
	if e.Name == r.last {
		return nil
	}
	if r.onDisk { // following a run slows every hit, and a miss finds it again within two files
		*r = run{order: byName{w.root.Tree, dir}, last: e.Name, streak: 1, onDisk: true}
		return nil
	}
	w.chooseOrder(r, dir, e)
	r.advance(e.Name, w.lastRun)
	w.lastRun = r

	window := min(2*(min(r.streak-1, r.finished)-minSiblingStreak+1), maxSiblings)
	next := r.order.following(r.last, max(window, 1))
	r.atEnd = len(next) == 0
	if r.atEnd {
		r.order = byName{w.root.Tree, dir} // a sorted copy is of no more use
	}
	if window <= 0 {
		return nil
	}
	var wanted []index.Entry
	var bytes int64
	for _, e := range next {
		bytes += min(e.Size, siblingHead)
		if bytes > siblingBytes {
			break
		}
		if r.order.before(r.frontier, e.Name) {
			wanted, r.frontier = append(wanted, e), e.Name
		}
	}
	return wanted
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
	continuesLastDir := count == 0 && w.lastRun != nil && w.lastRun.atEnd && w.lastByInode
	if count+1 < minInodeStreak && !continuesLastDir {
		return
	}
	r.firstInodes = nil
	sorted := w.sortByInode(dir)
	w.lastByInode = sorted != nil && sorted.place[e.Name] == count+1
	if !w.lastByInode {
		return
	}
	*r = run{order: sorted, streak: count, finished: count, onDisk: r.onDisk}
	if count > 0 {
		r.last = sorted.files[count-1].Name
	}
}

// advance adds a read to the run. A file that is passed over takes one off the streak, and gives it back
// if it is read late. So threads count as one reader, while a reader of every other file earns nothing.
func (r *run) advance(name string, previous *run) {
	switch skipped := r.distance(r.last, name); {
	case skipped == 0 && r.last == "" && previous != nil && previous.atEnd:
		r.last, r.streak, r.finished, r.onDisk = name, previous.streak+1, previous.finished, previous.onDisk
	case skipped >= 0 && r.last != "":
		r.last, r.streak = name, max(r.streak+1-skipped, -maxOutOfOrder)
	case r.distance(name, r.last) >= 0:
		r.streak += 2
	default:
		*r = run{order: r.order, last: name, streak: 1, firstInodes: r.firstInodes}
	}
	r.streak = min(r.streak, maxStreak+1)
}

// distance returns how many files lie between two, or -1 if to does not closely follow from.
func (r *run) distance(from, to string) int {
	if !r.order.before(from, to) {
		return -1
	}
	return slices.IndexFunc(r.order.following(from, maxOutOfOrder), func(e index.Entry) bool { return e.Name == to })
}

// rewind is called when there was no room to fetch the file after last, and makes the next read try
// that file again. It takes w.mu.
func (w *Watcher) rewind(dir, last string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if r, found := w.runs.Peek(dir); found && r.order.before(last, r.frontier) {
		r.frontier = last
	}
}
