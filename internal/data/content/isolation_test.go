package content

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// diskDeadline is how long diskcache waits for a call.
const diskDeadline = 3 * time.Second

func (w *world) putMany(prefix string, count, size int) (files []testFile) {
	for i := range count {
		files = append(files, w.put(fmt.Sprint(prefix, i), size))
	}
	return files
}

func TestCachedFilesAreReadAtOnceWhileDownloadsHoldEverySlotAndBuffer(t *testing.T) {
	inWorld(t, func(w *world) {
		small, large, partial := w.put("small", smallSize), w.put("large", largeSize), w.put("partial", largeSize)
		inMemory := w.put("in memory", smallSize)
		small.load()
		large.load()
		partial.read(mib, blockSize)
		inMemory.Prefetch(mib)
		synctest.Wait()

		loads, reads := w.putMany("load", 12, mib), w.putMany("read", 150, smallSize)
		release := w.hang()
		for _, f := range loads[:8] {
			go func() { _ = f.Load(w.Context(), noProgress) }()
		}
		synctest.Wait()
		for _, f := range loads[8:] {
			f.Prefetch(mib)
		}
		var results []<-chan error
		for _, f := range reads {
			results = append(results, f.startRead(f.Size))
		}
		w.downloads()
		w.within(0, func() {
			small.readAll()
			large.readAll()
			partial.read(mib, blockSize)
			inMemory.readAll()
		})
		w.downloaded(0)

		release()
		for _, result := range results {
			w.ok(<-result)
		}
		w.holdsNothing()
	})
}

func TestCachedFileIsReadWhileItsPrefetchWaitsForABuffer(t *testing.T) {
	for title, readersLeave := range map[string]bool{"readers wait": false, "readers have left": true} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				cached, others := w.put("cached", smallSize), w.putMany("other", 17, mib)
				cached.load()
				w.hang()
				for i, f := range others {
					ctx, leave := context.WithCancel(w.Context())
					defer leave()
					go func() { _ = f.tryRead(ctx, 0, 1) }()
					synctest.Wait()
					if readersLeave || i < 9 {
						leave() // its download goes on, and keeps its buffers
					}
					synctest.Wait()
				}
				time.Sleep(2 * keepIdle) // so that the hung downloads no longer count as kept
				started := cached.Prefetch(mib)
				synctest.Wait()
				if !started || w.store.Stats().BufferBytes != w.opts.Memory {
					w.Fatalf("the prefetch has started: %v; %+v", started, w.store.Stats())
				}
				w.within(lateDiskLook, cached.readAll)
			})
		})
	}
}

func TestBlockFromAnEarlierMountIsReadWhileTheLoadOfItsFileHangs(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		f.read(mib/2, blockSize)
		f.read(mib, blockSize)
		w.remount()
		f = f.in(w)
		release := w.hang()
		first := f.startRead(blockSize)
		w.within(lateDiskLook, func() { f.read(mib, blockSize) })
		release()
		w.ok(<-first)
		f.load()
		w.holdsNothing()
	})
}

func TestReadDoesNotWaitForADownloadSlot(t *testing.T) {
	inWorld(t, func(w *world) {
		wanted, others := w.put("wanted", largeSize), w.putMany("other", 20, smallSize)
		w.hang()
		started := int64(0)
		for _, f := range others {
			ok := f.Prefetch(mib)
			if ok {
				started++
			}
		}
		if started != w.opts.MaxDownloads {
			w.Errorf("%d prefetches began in %d slots", started, w.opts.MaxDownloads)
		}
		synctest.Wait()
		w.bucket.SetRule(nil)
		w.within(0, wanted.readAll)
	})
}

func TestLoadsLeaveSlotsForReadAhead(t *testing.T) {
	inWorld(t, func(w *world) {
		next, others := w.put("next", smallSize), w.putMany("other", 20, smallSize)
		w.hang()
		for _, f := range others {
			go func() { _ = f.Load(w.Context(), noProgress) }()
		}
		count, _ := w.downloads()
		started := next.Prefetch(mib)
		if count != 6 || !started {
			w.Errorf("loads took %d of 8 slots; a prefetch began: %v", count, started)
		}
	})
}

func TestInterruptedReadDoesNotFailAnotherOfTheSameBlock(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		release := w.hang()
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		w.fails(f.tryRead(ctx, 0, 100), context.DeadlineExceeded)
		second := f.startRead(100)
		release()
		w.ok(<-second)
		count, _ := w.downloads()
		if count != 1 {
			w.Errorf("%d downloads", count)
		}
		w.holdsNothing()
	}, withoutDisk)
}

func TestOutageIsNotWaitedOutTwiceAndThenIsForgotten(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		w.next(1, outage)
		w.fails(f.tryRead(w.Context(), mib, 100), bucket.ErrUnavailable)
		w.downloaded(blockSize)
		w.fails(f.tryRead(w.Context(), mib, 100), bucket.ErrUnavailable) // the kernel repeats a read
		w.downloaded(0)
		time.Sleep(outageErrorTime)
		f.read(mib, 100)
		w.holdsNothing()
	})
}

func TestHungDiskDelaysOneReadAndIsUsedAgainWhenItAnswers(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		cached, first, second := w.put("cached", size), w.put("first", size), w.put("second", size)
		cached.load()
		release := w.hangDisk("create")
		w.within(diskDeadline, func() { first.read(blockSize, 100) })
		w.diskIs(diskcache.NotWriting)
		w.within(0, second.readAll)
		w.downloads()
		w.within(0, cached.readAll)
		w.downloaded(0)
		w.fails(second.Load(w.Context(), noProgress), ErrNotCached)

		release()
		w.diskIs(diskcache.Working)
		w.holdsNothing()
		first.load()
		second.load()
	})
}

func TestHungWritesCostReadersABoundedWait(t *testing.T) {
	inWorld(t, func(w *world) {
		files := w.putMany("f", 24, mib) // more than memory holds
		release := w.hangDisk("write")
		w.within(stallLimit, func() {
			for _, f := range files {
				f.readAll()
			}
		})
		time.Sleep(diskDeadline)
		w.diskIs(diskcache.NotWriting)
		release()
		w.diskIs(diskcache.Working)
		w.holdsNothing()
		files[len(files)-1].load()
	})
}

func TestDiskThatHangsOnReadsIsLeftOutUntilItAnswers(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		cached, fresh := w.put("cached", size), w.put("fresh", size)
		cached.load()
		hold := make(chan struct{})
		diskcache.Read(w.disk, func() struct{} { return <-hold }, nil)
		w.diskIs(diskcache.Hanging)
		w.within(0, fresh.readAll)
		w.within(0, cached.readAll)
		pinned, err := cached.Hold(w.Context())
		if pinned != nil || err != nil {
			w.Errorf("a file on the hung disk was offered for passthrough: %v, %v", pinned, err)
		}
		close(hold)
		w.diskIs(diskcache.Working)
		fresh.load()
		w.downloads()
		cached.readAll()
		w.downloaded(0)
	})
}

func TestFailingDiskCostsNoReadAndIsUsedAgainWhenItRecovers(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		w.setDiskFault(func(string) error { return unix.EIO })
		w.within(0, f.readAll)
		time.Sleep(time.Second)
		w.diskIs(diskcache.Failing)
		w.within(0, f.readAll)
		w.fails(f.Load(w.Context(), noProgress), ErrNotCached)

		w.diskFault.Store(nil)
		time.Sleep(2 * time.Second)
		w.diskIs(diskcache.Working)
		f.readAll()
		f.hasCached(f.Size)
		w.holdsNothing()
	})
}

func TestFullDiskCostsNoRead(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		w.setDiskFault(func(call string) error {
			if call == "write" {
				return unix.ENOSPC
			}
			return nil
		})
		f.readAll()
		f.hasCached(0)
		w.fails(f.Load(w.Context(), noProgress), ErrNotCached)
		w.diskFault.Store(nil)
		f.load()
		w.holdsNothing()
	})
}

func TestCloseDoesNotWaitForAHungDiskOrDownload(t *testing.T) {
	inWorld(t, func(w *world) {
		written, waiting := w.put("written", smallSize), w.put("waiting", smallSize)
		w.hangDisk("write")
		written.readAll()
		time.Sleep(diskDeadline)
		w.diskIs(diskcache.NotWriting)
		w.hang()
		result := waiting.startRead(100)
		w.within(0, w.unmount)
		w.fails(<-result, context.Canceled)
	})
}

func TestStoppedProcessDelaysAReadOnlyOnce(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		stopped := f.in(w.beside())
		w.hang()
		stopped.startRead(stopped.Size)
		w.bucket.SetRule(nil)
		w.within(maxClaimWait+time.Second, f.readAll)
	})
}

func TestHungSealDelaysNoRead(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		release := w.hangDisk("sync")
		w.within(0, f.readAll)
		w.within(0, f.readAll)
		w.downloaded(f.Size)
		release()
		f.load()
		w.holdsNothing()
	})
}
