package content

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestFileIsDownloadedOnceForAllReadersAndLaterMounts(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		w.always(buckettest.Fate{After: latency})
		var results []<-chan error
		for range 4 {
			results = append(results, f.startRead(f.Size))
		}
		for _, result := range results {
			w.ok(<-result)
		}
		w.downloaded(f.Size)
		w.remount()
		f.in(w).readAll()
		w.downloaded(0)
		if s := w.store.Stats(); s.Misses != 0 || s.HitBytes != f.Size {
			w.Errorf("got %+v", s)
		}
	})
}

func TestProcessesThatShareACacheShareADownload(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		theirs := f.in(w.beside())
		w.always(buckettest.Fate{After: latency})
		result := theirs.startRead(f.Size)
		f.readAll()
		w.ok(<-result)
		w.downloaded(f.Size)
	})
}

func TestOnlyAReadOfTheStartLoadsTheWholeFile(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.read(mib, 100)
		f.hasCached(blockSize)
		f.read(0, 100)
		f.hasCached(f.Size)
		w.downloaded(f.Size)
	})
}

func TestLoadOnRangeReadLoadsTheWholeFile(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.read(mib, 100)
		f.hasCached(f.Size)
	}, func(w *world) { w.opts.LoadOnRangeRead = true })
}

func TestLoadReportsEveryByteOnce(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		for range 2 {
			var reported atomic.Int64
			w.ok(f.Load(w.Context(), func(n int64) { reported.Add(n) }))
			if reported.Load() != f.Size {
				w.Errorf("%d of %d bytes were reported", reported.Load(), f.Size)
			}
		}
		w.downloaded(f.Size)
	})
}

func TestFileLargerThanTheCacheIsReadButNotLoaded(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", 2*largeSize)
		w.fails(f.Load(w.Context(), noProgress), ErrNoRoom)
		w.downloaded(0)
		f.readAll()
		w.holdsNothing()
	}, func(w *world) { w.diskOpts.Limit = largeSize })
}

func TestExcludedFileIsReadButNotCached(t *testing.T) {
	inWorld(t, func(w *world) {
		for name, want := range map[string]int64{"a.bin": smallSize, "a.txt": 0, "secret.bin": 0} {
			f := w.put(name, smallSize)
			f.readAll()
			f.hasCached(want)
		}
	}, func(w *world) {
		w.opts.Include, w.opts.Exclude = regexp.MustCompile(`\.bin$`), regexp.MustCompile(`^data/secret`)
	})
}

func TestPinGivesOnlyAWholeFile(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.read(mib, 100)
		pinned, err := f.Hold(w.Context())
		if pinned != nil || err != nil {
			w.Fatalf("got %v and %v for a part", pinned, err)
		}
		f.load()
		pinned, err = f.Hold(w.Context())
		w.ok(err)
		defer pinned.Close()
		got, err := io.ReadAll(pinned)
		w.ok(err)
		if !bytes.Equal(got, f.data) {
			w.Error("wrong bytes")
		}
	})
}

func TestWrittenFileIsCachedWithoutADownload(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f, path := w.put("f", size), filepath.Join(w.TempDir(), "spool")
		w.ok(os.WriteFile(path, f.data, 0o600))
		local, err := os.Open(path)
		w.ok(err)
		f.Ingest(local)
		f.readAll()
		f.hasCached(f.Size)
		w.downloaded(0)
		w.holdsNothing()
		w.fails(local.Close(), os.ErrClosed)
	})
}

func TestRenamedFileKeepsItsCachedCopy(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		f.readAll()
		moved := testFile{w.source.Object("g", w.bucket.Store("g", f.data).Version), w, f.data}
		f.MovedTo(moved.Object)
		w.downloads()
		moved.readAll()
		w.downloaded(0)
		f.hasCached(0)
	})
}

func TestDiscardEndsDownloadsAndFreesEverything(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.read(mib, 100)
		w.hang()
		result := f.startRead(100)
		f.Discard()
		w.fails(<-result, bucket.ErrNotFound)
		f.hasCached(0)
		w.holdsNothing()
	})
}

func TestSequentialReadHidesLatencyAndDownloadsEachByteOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", 24*mib) // more than memory holds
		w.always(buckettest.Fate{After: latency})
		w.within(8*latency, f.readAll)
		w.downloaded(f.Size)
		w.holdsNothing()
	}, withoutDisk)
}

func TestScatteredReadsDownloadOnlyTheirBlocks(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", 8*mib)
		for _, off := range []int64{5 * mib, mib, 7 * mib, 3 * mib} {
			f.read(off, 4096)
			f.read(off+8192, 4096)
			w.downloaded(blockSize)
		}
		w.holdsNothing()
	}, withoutDisk)
}

func TestReadAheadOfAReaderThatStopsIsBoundedAndFreed(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", 32*mib)
		f.read(0, 2*mib)
		_, size := w.downloads()
		if ahead := size - 2*mib; ahead <= 0 || ahead > w.opts.Memory*5/8 {
			w.Errorf("%d bytes were read ahead", ahead)
		}
		w.holdsNothing()
	}, withoutDisk)
}

func TestPrefetchStopsAtItsShareOfMemory(t *testing.T) {
	inWorld(t, func(w *world) {
		wanted, files := w.put("wanted", mib), w.putMany("f", 16, mib)
		for _, f := range files {
			f.Prefetch(mib)
			synctest.Wait()
		}
		w.downloaded(w.opts.Memory * 5 / 8)
		w.within(0, wanted.readAll)
		w.downloads()
		files[0].readAll()
		w.downloaded(0)
		time.Sleep(2 * keepIdleWhenShort)
		w.holdsNothing()
	}, withoutDisk)
}

func TestReadersTakeBuffersBackFromPrefetchedFiles(t *testing.T) {
	inWorld(t, func(w *world) {
		wanted := w.putMany("wanted", 8, mib)
		for _, f := range w.putMany("prefetched", 10, mib) {
			f.Prefetch(mib)
			synctest.Wait()
		}
		w.downloads()
		release := w.hang()
		var results []<-chan error
		for _, f := range wanted {
			results = append(results, f.startRead(f.Size))
		}
		time.Sleep(2 * reclaimInterval)
		w.downloaded(8 * mib)
		release()
		for _, result := range results {
			w.ok(<-result)
		}
		w.holdsNothing()
	}, withoutDisk)
}
