package content

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestCrowdOfReadersDownloadsEachByteAboutOnce(t *testing.T) {
	const piece = 100_000 // so that reads end within blocks
	for title, size := range map[string]int{"small": 5 * piece, "large": 12 * piece} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				files := w.putMany("f", 200, size)
				w.always(buckettest.Fate{Before: latency})
				var readers sync.WaitGroup
				for _, f := range files {
					readers.Go(func() {
						for off := int64(0); off < f.Size; off += piece {
							if err := f.tryRead(w.Context(), off, piece); err != nil {
								w.Error(err)
							}
							time.Sleep(latency / 4)
						}
					})
				}
				readers.Wait()
				data := int64(len(files) * size)
				if _, got := w.downloads(); got > data+data/10 {
					w.Errorf("%d bytes were downloaded for %d", got, data)
				}
				w.holdsNothing()
			}, withoutDisk, func(w *world) { w.opts.Memory = 8 * mib })
		})
	}
}

func TestReadersWhoLeaveInMidFileGiveTheirRoomBack(t *testing.T) {
	inWorld(t, func(w *world) {
		w.always(buckettest.Fate{Before: latency})
		var readers sync.WaitGroup
		for i, f := range w.putMany("f", 100, smallSize) {
			readers.Go(func() {
				ctx, cancel := context.WithTimeout(w.Context(), time.Duration(1+i%2*1000)*2*latency)
				defer cancel()
				if err := f.tryRead(ctx, 0, 100); err != nil && (i%2 == 1 || !errors.Is(err, context.DeadlineExceeded)) {
					w.Error(err)
				}
			})
		}
		readers.Wait()
		w.holdsNothing()
	}, withoutDisk, func(w *world) { w.opts.Memory = 4 * mib })
}

func TestFileGoesToTheBackOfTheQueueAfterItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		room := waitingRoom{size: turnBlocks, free: turnBlocks}
		var first, second turn
		var order []string
		var waiting sync.WaitGroup
		queue := func(who string, whose *turn) {
			waiting.Go(func() {
				check(t, room.enter(t.Context(), whose, turnBlocks))
				order = append(order, who)
				room.leave(turnBlocks)
			})
			synctest.Wait()
		}
		room.tryEnter(&first, 1)
		queue("second", &second)
		queue("first", &first)
		queue("first again", &first)
		room.leave(1)
		waiting.Wait()
		if order[0] != "first" || order[1] != "second" {
			t.Errorf("the order was %q", order)
		}
	})
}

func TestReadsOfASlowDiskShareABudget(t *testing.T) {
	inWorld(t, func(w *world) {
		f := w.store.open(w.put("f", largeSize).Object)
		defer f.close()
		var begun atomic.Int64
		var readers sync.WaitGroup
		for range 40 {
			readers.Go(func() {
				f.readGuarded(mib, func([]byte) bool {
					begun.Add(1)
					time.Sleep(latency)
					return false
				})
			})
		}
		synctest.Wait()
		atOnce := begun.Load()
		readers.Wait()
		if atOnce*mib > w.opts.Memory/4 || begun.Load() != 40 {
			w.Errorf("%d reads of %d began at once", atOnce, begun.Load())
		}
	})
}
