package content

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

const reclaimInterval = 50 * time.Millisecond

type buffer = *[blockSize]byte

// pool hands out block buffers from one mapping outside the heap, where they cannot double the
// garbage collector's target.
type pool struct {
	memory []byte
	room   *semaphore.Weighted

	mu      sync.Mutex
	free    []buffer // most recently used last, so that few pages are ever touched
	fresh   int      // buffers ever handed out since the last trim
	lastUse time.Time
}

func newPool(blocks int64) (*pool, error) {
	memory, err := unix.Mmap(-1, 0, int(blocks*blockSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("cannot reserve %d MiB of buffers; lower --buffer-memory-mb: %w", blocks*blockSize>>20, err)
	}
	return &pool{memory: memory, room: semaphore.NewWeighted(blocks)}, nil
}

// get fills into. While the pool is short it calls reclaim, which should return some buffers.
func (p *pool) get(ctx context.Context, into []buffer, reclaim func()) error {
	for got := p.room.TryAcquire(int64(len(into))); !got; {
		reclaim()
		wait, cancel := context.WithTimeout(ctx, reclaimInterval)
		got = p.room.Acquire(wait, int64(len(into))) == nil
		cancel()
		if !got && ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastUse = time.Now()
	for i := range into {
		if last := len(p.free) - 1; last >= 0 {
			into[i], p.free = p.free[last], p.free[:last]
		} else {
			into[i] = buffer(p.memory[p.fresh*blockSize:])
			p.fresh++
		}
	}
	return nil
}

func (p *pool) put(buffers ...buffer) {
	p.mu.Lock()
	p.free = append(p.free, buffers...)
	p.mu.Unlock()
	p.room.Release(int64(len(buffers)))
}

func (p *pool) inUse() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return int64(p.fresh - len(p.free))
}

// trim gives the memory of a pool that has been empty for idle back to the system.
func (p *pool) trim(idle time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.fresh > 0 && len(p.free) == p.fresh && time.Since(p.lastUse) > idle {
		_ = unix.Madvise(p.memory[:p.fresh*blockSize], unix.MADV_DONTNEED)
		p.free, p.fresh = p.free[:0], 0
	}
}

// close unmaps the pool, unless a reply to the kernel still points into it.
func (p *pool) close() {
	unused := p.room.TryAcquire(int64(len(p.memory) / blockSize))
	if unused {
		_ = unix.Munmap(p.memory)
	}
}

// budget is a count with a limit, for takers that never wait.
type budget struct {
	limit   int64
	used    atomic.Int64
	refused atomic.Bool // since the last tidy
}

func (b *budget) take(n int64) bool {
	used := b.used.Add(n)
	if used > b.limit {
		b.used.Add(-n)
		b.refused.Store(true)
		return false
	}
	return true
}

func (b *budget) give(n int64) { b.used.Add(-n) }
