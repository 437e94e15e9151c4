package content

import (
	"bytes"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestOpenThatWaitsForTheLoadDoesNotWaitForTheSync(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		release := w.hangDisk("sync")
		if !f.LoadForOpen(w.Context()) {
			t.Fatal("it cannot be pinned")
		}
		file, err := f.Hold(w.Context())
		w.ok(err)
		defer file.Close()
		if got, _ := io.ReadAll(file); !bytes.Equal(got, f.data) {
			t.Errorf("the cache file has %d bytes, or wrong ones", len(got))
		}
		release()
		synctest.Wait()
		w.remount()
		f.in(w).hasCached(largeSize)
	})
}

func TestOpenGivesUpOnALoadThatStallsOrIsDamaged(t *testing.T) {
	inWorld(t, func(w *world) {
		stalled, wrong := w.put("stalled", largeSize), w.put("wrong", largeSize)
		w.next(1, damaged)
		if wrong.LoadForOpen(w.Context()) {
			t.Error("damaged bytes can be pinned")
		}
		defer w.hang()()
		w.within(loadStall, func() {
			if stalled.LoadForOpen(w.Context()) {
				t.Error("it can be pinned")
			}
		})
	})
}

func TestCloseStopsTheLoadThatAReadBegan(t *testing.T) {
	const size = 32 * mib
	for _, openFor := range []time.Duration{0, peekTime - latency/2} {
		inWorld(t, func(w *world) {
			f := w.put("f", size)
			w.always(buckettest.Fate{Before: latency})
			f.read(0, 100)
			time.Sleep(openFor)
			f.StopLoad()
			time.Sleep(time.Minute)
			if got := w.store.Stats().DownloadedBytes; got > 2*mib {
				t.Errorf("open for %v, it cost %d bytes", openFor, got)
			}
			f.read(0, 100)
			time.Sleep(time.Minute)
			f.hasCached(size)
		}, func(w *world) { w.opts.StoppableLoads = true })
	}
}

func TestPrefetchedBytesAreCountedAndUsedOnce(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		read, unread := w.put("read", size), w.put("unread", size)
		read.load()
		unread.load()
		time.Sleep(2 * keepIdle)
		read.readAll()
		read.readAll()
		if s := w.store.Stats(); s.PrefetchedBytes != int64(2*size) || s.PrefetchUsed != int64(size) || s.DownloadedBytes != s.PrefetchedBytes {
			w.Errorf("two files of %d bytes were loaded, and one was read twice: %+v", size, s)
		}
	})
}

func TestOnlyAFileThatIsMostlyReadIsReported(t *testing.T) {
	var reported []string
	inWorld(t, func(w *world) {
		whole := w.put("whole", largeSize)
		w.put("header", largeSize).read(0, 100)
		whole.readAll()
		whole.readAll()
		if len(reported) != 1 || reported[0] != "whole" {
			t.Errorf("reported %q", reported)
		}
	}, func(w *world) { w.opts.OnMostlyRead = func(o *Object) { reported = append(reported, o.Name) } })
}

func TestReadAheadStartsEarlyWhenTheKernelHasTheFirstPages(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.put("f", largeSize)
		for off := int64(8192); off < 2*sequentialFromStart; off += 4096 {
			f.read(off, 4096)
		}
		if _, size := w.downloads(); size != largeSize {
			t.Errorf("%d bytes have been fetched", size)
		}
	}, withoutDisk)
}
