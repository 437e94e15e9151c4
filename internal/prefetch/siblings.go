package prefetch

import (
	"slices"

	"github.com/cistern-fs/cistern/internal/index"
)

const (
	// siblingEvidence files must have been read to their end, in order, before the next are fetched.
	siblingEvidence = 2
	maxSiblings     = 64
	maxStreak       = siblingEvidence + maxSiblings/2
	siblingBytes    = 64 << 20
	// siblingHead is as much of a large file as hides the start of its own read-ahead.
	siblingHead = 8 << 20
	// disorder is how far threads that share a list of files get ahead of each other.
	disorder = 16
)

// run is reads that go through a directory in listing order.
type run struct {
	last, frontier   string // the furthest names read and fetched
	streak, finished int
	onDisk, atEnd    bool
}

// follow records a read and returns the files to fetch. It requires w.mu.
func (w *Watcher) follow(dir, name string) []index.Entry {
	r := w.runs[dir]
	if r == nil {
		if len(w.runs) == maxDirs {
			clear(w.runs)
		}
		r = &run{}
		w.runs[dir] = r
	}
	// A file that is passed over takes one off the streak, and gives it back if it is read late. So
	// threads count as one reader, while a reader of every other file earns nothing.
	switch skipped := w.distance(dir, r.last, name); {
	case name == r.last:
		return nil
	case skipped == 0 && r.last == "" && w.lastRun != nil && w.lastRun.atEnd:
		*r = run{last: name, streak: w.lastRun.streak + 1, finished: w.lastRun.finished, onDisk: w.lastRun.onDisk}
	case skipped >= 0 && r.last != "":
		r.last, r.streak = name, max(r.streak+1-skipped, -disorder)
	case name < r.last && w.distance(dir, name, r.last) >= 0:
		r.streak += 2
	default:
		*r = run{last: name, streak: 1}
	}
	r.streak, w.lastRun = min(r.streak, maxStreak+1), r

	window := min(2*(min(r.streak-1, r.finished)-siblingEvidence+1), maxSiblings)
	next := w.root.Tree.Following(dir, r.last, max(window, 1))
	if r.atEnd = len(next) == 0; window <= 0 || r.onDisk {
		return nil
	}
	var wanted []index.Entry
	var bytes int64
	for _, e := range next {
		if bytes += min(e.Size, siblingHead); bytes > siblingBytes {
			break
		}
		if e.Name > r.frontier {
			wanted, r.frontier = append(wanted, e), e.Name
		}
	}
	return wanted
}

// distance returns how many files lie between two, or -1 if to does not closely follow from.
func (w *Watcher) distance(dir, from, to string) int {
	if to <= from {
		return -1
	}
	return slices.IndexFunc(w.root.Tree.Following(dir, from, disorder), func(e index.Entry) bool { return e.Name == to })
}

// retreat makes the next read try again from a file for which there was no room.
func (w *Watcher) retreat(dir, name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if r := w.runs[dir]; r != nil {
		r.frontier = min(r.frontier, name[:len(name)-1])
	}
}
