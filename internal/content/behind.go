package content

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

const (
	// stallLimit is how long the disk may hold downloads back before they go past it.
	stallLimit = time.Second
	// Writers that each use this much CPU time within stallLimit are short of cores, and not waiting
	// for the disk. Going past them would only add a second download to that load.
	busyWriting = stallLimit / 8
)

// writeBehind writes blocks to the disk cache while their readers go on.
type writeBehind struct {
	limit     int64
	room      *semaphore.Weighted
	queued    atomic.Int64
	fullSince atomic.Int64 // 0 once the queue is half empty again
	busy      atomic.Int64 // the writers' CPU time since then
	busyLimit int64
	jobs      chan func()
	workers   sync.WaitGroup
}

func newWriteBehind(blocks int64) *writeBehind {
	return &writeBehind{limit: blocks, room: semaphore.NewWeighted(blocks), jobs: make(chan func(), blocks)}
}

func (w *writeBehind) start(workers int) {
	w.busyLimit = int64(workers) * int64(busyWriting)
	for range workers {
		w.workers.Go(func() {
			for job := range w.jobs {
				w.run(job)
			}
		})
	}
}

func (w *writeBehind) run(job func()) {
	if w.fullSince.Load() == 0 {
		job()
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	start := threadTime()
	job()
	if w.busy.Add(threadTime()-start) > w.busyLimit {
		w.busy.Store(0)
		w.fullSince.Store(0)
	}
}

func threadTime() int64 {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used)
	return used.Nano()
}

func (w *writeBehind) close() {
	close(w.jobs)
	w.workers.Wait()
}

// enter reports whether there is room for n blocks. It waits for it, unless the disk is stalled.
func (w *writeBehind) enter(ctx context.Context, n int64) bool {
	for got := w.room.TryAcquire(n); !got; {
		if w.fullSince.CompareAndSwap(0, time.Now().UnixNano()) {
			w.busy.Store(0)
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
