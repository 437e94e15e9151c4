package prefetch

import (
	"math"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// The rest of a directory is fetched once restRatio times as much has been downloaded from it, in
	// files and in bytes. That bounds the waste, and leaves alone a job that reads every other file.
	restRatio = 3
	// minRestFiles files must have been downloaded first, however small the directory.
	minRestFiles = 32
)

// downloaded counts the small files of a directory that were read out of order and missed the cache.
type downloaded struct {
	files, bytes int64
	due          int64 // the count of files at which to look at the directory again
}

// countDownload records such a file, and reports whether its directory is due for a look. It requires w.mu.
func (w *Watcher) countDownload(dir string, size int64) (read downloaded, due bool) {
	c := w.downloads.at(dir, downloaded{due: minRestFiles})
	c.files, c.bytes = c.files+1, c.bytes+size
	return *c, c.files == c.due
}

// loadRestIfRead loads the files of a directory that has mostly been read, as far as the cache has free room.
func (w *Watcher) loadRestIfRead(dir string, read downloaded) {
	entries, whole := w.root.Tree.Files(dir, math.MaxInt)
	var bytes int64
	for i := range entries {
		bytes += entries[i].Size
	}
	enough := func(all int64) int64 { return all - all/(restRatio+1) }
	if whole && read.files >= enough(int64(len(entries))) && read.bytes >= enough(bytes) {
		w.loadRest(dir, entries)
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if c, found := w.downloads.Peek(dir); found {
		c.due = max(enough(int64(len(entries))), c.files+c.files/16)
	}
}

func (w *Watcher) loadRest(dir string, entries []index.Entry) {
	loads, running := errgroup.WithContext(w.ctx)
	for i := range entries {
		o := Object(w.root.Content, dir, &entries[i])
		if !o.Cacheable() || o.Cached() == o.Size {
			continue
		}
		if o.Footprint() > w.opts.Room()/2 {
			break
		}
		err := w.restSlots.Acquire(running, 1)
		if err != nil {
			break
		}
		loads.Go(func() error {
			defer w.restSlots.Release(1)
			return o.Load(running, func(int64) {})
		})
	}
	_ = loads.Wait() // demand reads meet the cause of a failure, and report it
}
