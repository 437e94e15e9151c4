package content

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// stallLimit is how long the disk may take over one queue's worth of blocks before downloads go past it.
// What they skip is downloaded again, so a disk that is merely behind holds them back instead.
const stallLimit = time.Second

// writeBehind writes blocks to the disk cache while their readers go on.
type writeBehind struct {
	limit     int64
	room      *semaphore.Weighted
	queued    atomic.Int64
	fullSince atomic.Int64 // 0 once the queue is half empty again, or has turned over
	written   atomic.Int64 // blocks, since then
	jobs      chan func()
	workers   sync.WaitGroup
}

func newWriteBehind(blocks int64) *writeBehind {
	return &writeBehind{limit: blocks, room: semaphore.NewWeighted(blocks), jobs: make(chan func(), blocks)}
}

func (w *writeBehind) start(workers int) {
	for range workers {
		w.workers.Go(func() {
			for job := range w.jobs {
				job()
			}
		})
	}
}

// close waits for the queue to empty, since a job may add the next.
func (w *writeBehind) close() {
	_ = w.room.Acquire(context.Background(), w.limit)
	close(w.jobs)
	w.workers.Wait()
}

// enter reports whether there is room for n blocks. It waits for it, unless the disk is stalled.
func (w *writeBehind) enter(ctx context.Context, n int64) bool {
	for got := w.room.TryAcquire(n); !got; {
		justFilled := w.fullSince.CompareAndSwap(0, time.Now().UnixNano())
		if justFilled {
			w.written.Store(0)
		}
		left := stallLimit - w.fullFor()
		if left <= 0 || ctx.Err() != nil {
			return false
		}
		wait, cancel := context.WithTimeout(ctx, left)
		got = w.room.Acquire(wait, n) == nil
		cancel()
	}
	w.queued.Add(n)
	return true
}

func (w *writeBehind) leave(n int64) {
	queued, written := w.queued.Add(-n), w.written.Add(n)
	if queued <= w.limit/2 || written >= w.limit {
		w.fullSince.Store(0)
	}
	w.room.Release(n)
}

func (w *writeBehind) fullFor() time.Duration {
	if since := w.fullSince.Load(); since != 0 && w.queued.Load() > w.limit/2 {
		return time.Duration(time.Now().UnixNano() - since)
	}
	return 0
}
