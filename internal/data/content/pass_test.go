package content

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// measuring leaves the number of downloads to the store. Its requests are one block long, so that small objects make many.
func measuring(w *world) {
	w.opts.Memory, w.opts.MaxDownloads, w.opts.DownloadsPerFile, w.opts.MaxRequest = 256*mib, 512, 0, blockSize
}

// mostAtOnce gives each download the same time, and returns the most that have begun together.
func (w *world) mostAtOnce(load func()) (most int) {
	begun := map[time.Time]int{}
	w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
		begun[time.Now()]++
		most = max(most, begun[time.Now()])
		return buckettest.Fate{Before: time.Second}
	})
	load()
	return most
}

func TestLoadAddsDownloadsWhileThatHelps(t *testing.T) {
	inWorld(t, func(w *world) {
		if most := w.mostAtOnce(w.put("a", 32*mib).load); most <= initialLargeDownloads {
			w.Errorf("%d downloads ran at once", most)
		}
		w.holdsNothing()
	}, measuring)
}

func TestLimitsThatUsersSetBindALoad(t *testing.T) {
	for title, limit := range map[string]func(*world){
		"file":  func(w *world) { w.opts.DownloadsPerFile = 6 },
		"mount": func(w *world) { w.opts.MaxDownloads = 8 },
	} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				if most := w.mostAtOnce(w.put("a", 16*mib).load); most != 6 {
					w.Errorf("%d downloads ran at once, want 6", most)
				}
			}, measuring, limit)
		})
	}
}

func TestLoadOfSmallFilesAddsDownloads(t *testing.T) {
	inWorld(t, func(w *world) {
		var files []testFile
		for i := range 600 {
			files = append(files, w.put(fmt.Sprint(i), 100))
		}
		most := w.mostAtOnce(func() {
			var loads sync.WaitGroup
			for _, f := range files {
				loads.Go(func() { _ = f.Load(w.Context(), noProgress) })
			}
			loads.Wait()
		})
		if most <= initialSmallDownloads {
			w.Errorf("%d downloads ran at once", most)
		}
	}, measuring)
}

func TestOpenThatWaitsComesBeforeOtherLoads(t *testing.T) {
	inWorld(t, func(w *world) {
		var others []testFile
		for i := range 8 {
			others = append(others, w.put(fmt.Sprint(i), 4*mib))
		}
		opened := w.put("opened", 4*mib)
		w.always(buckettest.Fate{Before: latency})
		for _, f := range append(others, opened) {
			go f.LoadAhead(w.Context())
		}
		synctest.Wait()
		// Alone it takes 32 requests, and with equal shares nine times as long.
		w.within(3*32*latency/2, func() { opened.LoadForOpen(w.Context()) })
	}, measuring, func(w *world) { w.opts.MaxDownloads = 2 })
}

func TestSyncWaitsForOtherDownloads(t *testing.T) {
	for _, hold := range []time.Duration{time.Second, time.Hour} {
		inWorld(t, func(w *world) {
			var syncs atomic.Int64
			w.setDiskFault(func(call string) error {
				if call == "sync" {
					syncs.Add(1)
				}
				return nil
			})
			first, second := w.put("a", largeSize), w.put("b", largeSize)
			w.always(buckettest.Fate{Before: hold})
			second.LoadAhead(w.Context())
			synctest.Wait()
			w.always(buckettest.Fate{})
			holdable := first.LoadForOpen(w.Context())
			wait := min(hold, maxSyncDelay)
			time.Sleep(wait - quietPoll)
			if putOff := syncs.Load() == 0; !holdable || putOff == w.disk.InMemory() {
				w.Fatalf("holdable: %v, after %d syncs", holdable, syncs.Load())
			}
			first.in(w.beside()).readAll()
			w.downloaded(0)
			time.Sleep(3 * quietPoll)
			if syncs.Load() == 0 {
				w.Fatalf("nothing was synced within %v", wait)
			}
		})
	}
}

// loadWithSyncPutOff loads a file while the load of another hangs.
func (w *world) loadWithSyncPutOff() testFile {
	first, second := w.put("a", largeSize), w.put("b", largeSize)
	w.hang()
	second.LoadAhead(w.Context())
	synctest.Wait()
	w.always(buckettest.Fate{})
	first.LoadForOpen(w.Context())
	return first
}

func TestRenameKeepsWhatWaitsForItsSync(t *testing.T) {
	inWorld(t, func(w *world) {
		first := w.loadWithSyncPutOff()
		renamed := first.Bucket.Object("c", first.Version)
		first.MovedTo(renamed)
		synctest.Wait()
		if cached := renamed.Cached(); cached != largeSize {
			w.Errorf("%d bytes are cached", cached)
		}
	})
}

func TestUnmountSyncsWhatWasPutOff(t *testing.T) {
	inWorld(t, func(w *world) {
		first := w.loadWithSyncPutOff()
		w.within(time.Second, w.remount)
		first.in(w).readAll()
		w.downloaded(0)
	})
}
