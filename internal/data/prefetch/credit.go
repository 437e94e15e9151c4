package prefetch

import (
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// minUnordered small files must have been read out of order before others are loaded. Fewer are not a job.
	minUnordered = 16
	// maxIdle is how long credit lasts when no file is read.
	maxIdle = time.Minute
	// candidates is how many files are taken from the index at a time.
	candidates = 16
)

// directory is one that is being read. Watcher.mu guards all but its path.
type directory struct {
	path string
	run
	// credit is the bytes that have been read, less those that have been prefetched and not read.
	credit int64
	reads  int

	spending bool   // a goroutine is loading files
	passed   string // the name up to which such goroutines have looked
	resumeAt int    // the count of reads at which to look through the directory again
}

// directory requires w.mu.
func (w *Watcher) directory(path string) *directory {
	d := w.dirs.at(path, directory{})
	if d.order == nil {
		d.path = strings.Clone(path)
		d.run = run{order: byName{w.root.Tree, d.path}, firstInodes: []uint64{}}
	}
	return d
}

// earn credits the first use of a file. It spends the credit on the next files if the directory is being read in order,
// and otherwise on any of its small files.
func (w *Watcher) earn(dir string, file *index.Entry, o *content.Object, was mark) {
	bytes := min(o.Served(), siblingHead)
	if was == prefetched { // what was spent on it comes back
		bytes *= 2
	}
	w.mu.Lock()
	if w.idle() {
		w.dirs.Purge()
		w.lastDir, w.unordered = nil, 0
	}
	w.lastUse = time.Now()
	d := w.directory(dir)
	d.credit += bytes
	d.reads++
	next := w.follow(d, file)
	if d.streak < minSiblingStreak && o.Small() && w.opts.Room != nil {
		w.unordered++
		if w.unordered >= minUnordered && !d.spending && d.reads >= d.resumeAt {
			d.spending = true
			go w.spend(d, d.passed)
		}
	}
	w.mu.Unlock()
	w.fetch(next)
}

// idle requires w.mu.
func (w *Watcher) idle() bool { return time.Since(w.lastUse) > maxIdle }

// spend loads the small files of d that follow passed, for as long as they can be paid for. It sends no listing.
func (w *Watcher) spend(d *directory, passed string) {
	for {
		files := w.root.Tree.Following(d.path, passed, candidates)
		if len(files) == 0 {
			w.stopSpending(d, passed, true)
			return
		}
		for i := range files {
			goOn := w.loadOnCredit(d, &files[i])
			if !goOn {
				w.stopSpending(d, passed, false)
				return
			}
			passed = files[i].Name
		}
	}
}

func (w *Watcher) stopSpending(d *directory, passed string, atEnd bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	d.spending, d.passed = false, passed
	if atEnd { // A listing may yet add names. Doubling the wait keeps the passes few.
		d.passed, d.resumeAt = "", 2*d.reads
	}
}

// loadOnCredit starts to load a file, if it needs that. It reports false if credit or free room is short.
func (w *Watcher) loadOnCredit(d *directory, file *index.Entry) (goOn bool) {
	id, o := w.inode(d.path, file), Object(w.root.Content, d.path, file)
	if w.marks.get(id) != unknown || !o.Small() || !o.Cacheable() || o.Cached() == o.Size {
		return true
	}
	err := w.slots.Acquire(w.ctx, 1)
	if err != nil {
		return false
	}
	done := func() {
		w.loading.Add(-o.Footprint())
		w.slots.Release(1)
	}
	needed := w.loading.Add(o.Footprint())
	paid := false
	if needed <= w.opts.Room()/2 { // readers need room too
		paid = w.pay(d, o.Size)
	}
	if !paid {
		done()
		return false
	}
	w.marks.change(id, unknown, prefetched)
	go func() {
		defer done()
		_ = o.Load(w.ctx, func(int64) {}) // demand reads meet the cause of a failure, and report it
	}()
	return true
}

func (w *Watcher) pay(d *directory, bytes int64) (paid bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if d.credit < bytes || w.idle() {
		return false
	}
	d.credit -= bytes
	return true
}
