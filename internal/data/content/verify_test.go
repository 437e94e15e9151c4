package content

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func withManagedKey(w *world) { w.bucket.ManagedKey = true }

func TestDamagedSmallFileIsDownloadedAgainUnseen(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", smallSize)
		w.next(smallAttempts-1, damaged)
		f.readAll()
		w.downloaded(smallAttempts * f.Size)
		f.hasCached(f.Size)
	})
}

func TestNoPartOfADamagedSmallFileIsServedOrCached(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", smallSize)
		w.always(damaged)
		w.fails(f.tryRead(w.Context(), 0, 1), bucket.ErrChecksum)
		f.hasCached(0)
		w.holdsNothing()
	})
}

// A range has no checksum of its own, so damage to a large file shows only when its last block arrives.
func TestDamagedLargeFileFailsItsReaderAndIsNotKept(t *testing.T) {
	for title, options := range map[string][]func(*world){"with a disk": nil, "without": {withoutDisk}} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				f := w.put("f", largeSize)
				w.next(1, damaged)
				w.fails(f.ReadAt(w.Context(), make([]byte, f.Size), 0), bucket.ErrChecksum)
				time.Sleep(damageErrorTime)
				f.readAll()
				w.holdsNothing()
			}, options...)
		})
	}
}

func TestDamageFoundInTheBackgroundFailsTheNextRead(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.read(mib, 100)
		w.next(1, damaged)
		w.fails(f.Load(w.Context(), noProgress), bucket.ErrChecksum)
		f.hasCached(0)
		time.Sleep(unreportedDamageTime / 2)
		w.fails(f.tryRead(w.Context(), mib, 100), bucket.ErrChecksum)
		time.Sleep(damageErrorTime)
		f.readAll()
	})
}

func TestBlockThatAnEarlierMountGotDamagedIsNeverSealed(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		w.next(1, damaged)
		w.ok(f.ReadAt(w.Context(), make([]byte, blockSize), mib))
		w.remount()
		f = f.in(w)
		w.fails(f.Load(w.Context(), noProgress), bucket.ErrChecksum)
		f.hasCached(0)
		f.readAll()
	})
}

func TestBytesDamagedOnDiskAreDownloadedAgain(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		f.read(blockSize, 100)
		w.unmount()
		entries := 0
		w.ok(filepath.WalkDir(w.diskOpts.Dir, func(path string, d fs.DirEntry, err error) error {
			if err != nil || d.IsDir() {
				return err
			}
			data, err := os.ReadFile(path)
			if len(data) < size {
				return err
			}
			entries++
			data[blockSize] ^= 1
			return os.WriteFile(path, data, 0o600)
		}))
		w.mount()
		f.in(w).read(blockSize, 100)
		count, _ := w.downloads()
		if entries != 1 || count != 1 {
			w.Errorf("%d downloads for %d damaged entries", count, entries)
		}
	})
}

func TestFileListedWithoutAChecksumIsStillVerified(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size).in(w)
		if f.HasCRC32C() {
			w.Fatal("the listing has a checksum")
		}
		w.next(smallAttempts, damaged)
		w.fails(f.ReadAt(w.Context(), make([]byte, f.Size), 0), bucket.ErrChecksum)
	}, withManagedKey)
}

func TestMissingChecksumCostsOneStatAndFindsTheCachedCopy(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		f.load()
		w.remount()
		f = f.in(w)
		f.readAll()
		f.readAll()
		requests := w.bucket.Take()
		if len(requests) != 1 || requests[0].Method != buckettest.Stat {
			w.Errorf("sent %v", requests)
		}
		f.in(w).hasCached(f.Size)
	}, withManagedKey)
}

func TestChecksumOfAnotherGenerationIsNotUsed(t *testing.T) {
	inWorld(t, func(w *world) {
		old := w.put("f", smallSize).in(w)
		current := w.put("f", smallSize).in(w)
		current.readAll()
		_, err := old.WithChecksum(w.Context())
		w.fails(err, bucket.ErrNotFound)
	}, withManagedKey)
}

func TestPrefetchGetsAMissingChecksumInTheBackground(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", smallSize).in(w)
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return buckettest.Fate{After: latency} })
		w.within(0, func() { f.Prefetch(mib) })
		time.Sleep(3 * latency)
		w.downloaded(f.Size)
		w.within(0, f.readAll)
		w.holdsNothing()
	}, withManagedKey)
}

func TestCacheServesNothingToAMountThatMayOnlyList(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.load()
		w.remount()
		f = f.in(w)
		w.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return buckettest.Fate{Err: bucket.ErrPermission} })
		w.fails(f.tryRead(w.Context(), 0, 100), bucket.ErrPermission)
		_, err := f.Hold(w.Context())
		w.fails(err, bucket.ErrPermission)
	})
}

func TestReplacedFileFailsAndNeverMixesGenerations(t *testing.T) {
	inWorld(t, func(w *world) {
		old := w.put("f", largeSize)
		old.read(mib, 100)
		current := w.put("f", largeSize)
		w.fails(old.tryRead(w.Context(), 2*mib, 100), bucket.ErrNotFound)
		current.readAll()
		old.read(mib, 100)
	})
}

func TestLoadReportsDamageAndNotTheWritesThatFailAfterIt(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		release := w.hangDisk("write")
		w.next(1, damaged)
		result := make(chan error, 1)
		go func() { result <- f.Load(w.Context(), noProgress) }()
		synctest.Wait()
		release()
		w.fails(<-result, bucket.ErrChecksum)
		f.hasCached(0)
	})
}
