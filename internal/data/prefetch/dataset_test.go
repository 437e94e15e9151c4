package prefetch

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func (w *world) footprint(f file) int64 { return Object(w.root.Content, f.dir, &f.Entry).Footprint() }

func TestDirectoryIsLoadedAfterEnoughReadsAndItsNeighbourIsNot(t *testing.T) {
	inWorld(t, datasets, func(w *world) {
		files := w.fill("train/", 40, fileSize)
		w.fill("test/", 5, fileSize)
		w.read(files[:datasetReads-1]...)
		w.downloaded(files[:datasetReads-1]...)
		w.read(files[datasetReads-1])
		w.downloaded(files[datasetReads-1:]...)
		w.read(files...)
		w.downloaded()
	})
}

func TestReadsSpreadOverATreeLoadAllOfIt(t *testing.T) {
	for _, test := range []struct {
		subdirs, readFrom int
		loaded            bool
	}{{20, 16, true}, {8, 8, true}, {20, 4, false}} {
		inWorld(t, datasets, func(w *world) {
			var all, read []file
			for i := range test.subdirs {
				files := w.fill(fmt.Sprintf("train/c%02d/", i), 5, fileSize)
				all = append(all, files...)
				if i < test.readFrom {
					read = append(read, files[:datasetReads/test.readFrom]...)
				}
			}
			w.fill("test/", 5, fileSize)
			w.ok(w.root.Tree.Scan(w.Context(), "", index.ForUser, func(string, []index.Entry) error { return nil }))
			w.read(read...)
			if test.loaded {
				w.downloaded(all...)
			} else {
				w.downloaded(read...)
			}
		})
	}
}

func TestDatasetLoadStopsAtWhatFitsAndIsNotRepeated(t *testing.T) {
	const fitting = 25
	s, limit := datasets, int64(0)
	s.Fits = func(bytes int64) bool { return bytes <= limit }
	inWorld(t, s, func(w *world) {
		files := w.fill("d/", 60, fileSize)
		limit = fitting * w.footprint(files[0])
		w.read(files[:datasetReads]...)
		w.downloaded(files[:fitting]...)
		time.Sleep(2 * retryAfter)
		w.read(files[0])
		requests := w.bucket.Take()
		if len(requests) > 0 {
			w.Errorf("sent %v", requests)
		}
	})
}

func TestHungDatasetLoadIsBoundedAndDelaysNoRead(t *testing.T) {
	inWorld(t, datasets, func(w *world) {
		files := w.fill("d/", 60, fileSize)
		read := slices.Concat(files[:datasetReads], files[50:])
		w.onlyServe(read, buckettest.Fate{Before: time.Hour})
		start := time.Now()
		w.read(read...)
		if waited := time.Since(start); waited > 0 {
			w.Errorf("waited %v", waited)
		}
		w.downloaded(slices.Concat(read, files[datasetReads:][:loads])...)
	})
}

func TestFailedDatasetLoadStartsAgainAfterAPause(t *testing.T) {
	inWorld(t, datasets, func(w *world) {
		files := w.fill("d/", 30, fileSize)
		w.onlyServe(files[:datasetReads], buckettest.Fate{After: latency, Err: bucket.ErrUnavailable})
		w.read(files[:datasetReads]...)
		time.Sleep(retryAfter / 2)
		w.bucket.SetRule(nil)
		w.downloads()
		w.read(files[datasetReads])
		w.downloaded(files[datasetReads])
		time.Sleep(retryAfter)
		w.read(files[datasetReads+1])
		w.downloaded(files[datasetReads+1:]...)
	})
}

func TestFileThatVanishesDoesNotEndADatasetLoad(t *testing.T) {
	inWorld(t, datasets, func(w *world) {
		files := w.fill("d/", 40, fileSize)
		w.onlyServe(slices.Delete(slices.Clone(files), 20, 21), buckettest.Fate{Err: bucket.ErrNotFound})
		w.read(files[:datasetReads]...)
		w.downloaded(files...)
	})
}

func TestDatasetListedWithoutChecksumsIsLoadedForItsReaders(t *testing.T) {
	inWorld(t, datasets, func(w *world) {
		w.bucket.ManagedKey = true
		files := w.fill("d/", 30, fileSize)
		w.read(files[:datasetReads]...)
		w.downloaded(files...)
		w.read(files...)
		requests := w.bucket.Take()
		if len(requests) > 0 {
			w.Errorf("sent %v", requests)
		}
	})
}

func TestScopeVisitsATree(t *testing.T) {
	inWorld(t, siblings, func(w *world) {
		w.fill("d/", 2, fileSize)
		w.fill("other/", 1, fileSize)
		w.bucket.Store("d/sub/new", nil)
		var mu sync.Mutex
		var got []string
		visit := func(o *content.Object) error {
			mu.Lock()
			defer mu.Unlock()
			got = append(got, o.Name)
			return nil
		}
		visited := func(err error, want ...string) {
			w.Helper()
			w.ok(err)
			if !slices.Equal(got, want) {
				w.Errorf("visited %q, want %q", got, want)
			}
			got = nil
		}
		scope := w.root
		scope.Dir = "d/"
		visited(scope.Each(w.Context(), index.ForUser, visit), "d/f000", "d/f001", "d/sub/new")
	})
}

func TestAListBoundsWhatIsLoadedOfADataSet(t *testing.T) {
	var wanted []file
	s := datasets
	var source *content.Bucket
	s.Wanted = func(_ context.Context, visit func(*content.Object) error) (err error) {
		for i := 0; i < len(wanted) && err == nil; i++ {
			err = visit(Object(source, wanted[i].dir, &wanted[i].Entry))
		}
		return err
	}
	inWorld(t, s, func(w *world) {
		source, wanted = w.root.Content, w.fill("d/", 100, fileSize)[:2*datasetReads]
		w.read(wanted[0])
		w.downloaded(wanted...)
		w.read(wanted...)
		w.downloaded()
	})
}
