package content

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/diskcache"
)

const (
	// stallLimit is how long the disk may hold downloads back before they go past it.
	stallLimit   = time.Second
	sealAttempts = 10
)

// writeBehind writes blocks to the disk cache while their readers go on.
type writeBehind struct {
	limit     int64
	room      *semaphore.Weighted
	queued    atomic.Int64
	fullSince atomic.Int64 // 0 once the queue is half empty again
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

func (w *writeBehind) close() {
	close(w.jobs)
	w.workers.Wait()
}

// enter reports whether there is room for n blocks. It waits for it, unless the disk is stalled.
func (w *writeBehind) enter(ctx context.Context, n int64) bool {
	if !w.room.TryAcquire(n) {
		w.fullSince.CompareAndSwap(0, time.Now().UnixNano())
		ctx, cancel := context.WithTimeout(ctx, stallLimit-w.fullFor())
		defer cancel()
		if w.room.Acquire(ctx, n) != nil {
			return false
		}
	}
	w.queued.Add(n)
	return true
}

func (w *writeBehind) leave(n int64) {
	if w.queued.Add(-n) <= w.limit/2 {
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

// writeBehind calls write in the background, or else abandon, and then unpins the blocks.
func (f *file) writeBehind(blocks []*block, write func() error, abandon func()) {
	w, n := f.store.behind, int64(len(blocks))
	queued := w.enter(f.ctx, n)
	if !queued {
		abandon()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !queued {
		f.gaps = true
		for _, b := range blocks {
			b.stored = false
			f.unpin(b)
		}
		return
	}
	f.unwritten++
	w.jobs <- func() {
		err := write()
		if err != nil {
			f.refuseLoad(err)
		}
		f.sealIfComplete()
		f.mu.Lock()
		for _, b := range blocks {
			b.stored = b.stored && err == nil
			f.unpin(b)
		}
		f.unwritten--
		f.signal()
		f.mu.Unlock()
		w.leave(n)
	}
}

func (f *file) sealIfComplete() {
	if f.onDisk == nil || !f.onDisk.Sealable() || !f.sealing.CompareAndSwap(false, true) {
		return
	}
	f.store.flushing.Go(func() {
		err := f.seal()
		if errors.Is(err, diskcache.ErrCorrupt) {
			_ = f.damaged()
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		f.sealing.Store(false)
		f.signal()
	})
}

func (f *file) seal() (err error) {
	_ = f.store.sealSlots.Acquire(context.Background(), 1)
	defer f.store.sealSlots.Release(1)
	for attempt := range sealAttempts {
		if err = f.onDisk.Seal(); !errors.Is(err, diskcache.ErrBusy) {
			break
		}
		time.Sleep(time.Millisecond << attempt)
	}
	return err
}
