package content

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket/streams"
)

// A load's requests are long enough to hide latency, and short enough that they end together, and that a
// reader behind them finds its blocks arriving in order.
const (
	requestTime       = 250 * time.Millisecond
	minLoadBlocks     = (2 << 20) / blockSize
	usualLoadBlocks   = (8 << 20) / blockSize
	longLoadsOverFile = 256
)

// pass requests every missing block once, and waits until the disk has them.
func (l *loader) pass(ctx context.Context, progress func(int64)) (obstacle, error) {
	f := l.file
	err := l.fetchMissing(ctx, progress)
	if err != nil {
		return noObstacle, err
	}
	f.sealer.sealIfComplete()

	f.mu.Lock()
	defer f.mu.Unlock()
	err = f.await(ctx, func() bool { return f.settled() && !f.sealer.running.Load() })
	met := l.obstacle
	l.obstacle = noObstacle
	return met, cmp.Or(err, l.err)
}

// fetchMissing returns once the file has no request left.
func (l *loader) fetchMissing(ctx context.Context, progress func(int64)) error {
	f := l.file
	if !f.Small() {
		f.store.loading.Add(1)
		defer f.store.loading.Add(-1)
	}
	var requests sync.WaitGroup
	for next := int64(0); next < f.blockCount(); {
		slot, err := l.acquireSlot(ctx)
		if err != nil {
			return err
		}
		next = l.requestFrom(ctx, next, slot, &requests, progress)
	}
	f.mu.Lock()
	l.allRequested = true
	f.signal()
	err := f.await(ctx, func() bool { return f.requests == 0 })
	f.mu.Unlock()
	if err == nil {
		requests.Wait()
	}
	return err
}

// requestFrom requests the first run of missing blocks at or after from, and returns the block after it. It takes over slot.
func (l *loader) requestFrom(ctx context.Context, from int64, slot *streams.Slot, requests *sync.WaitGroup, progress func(int64)) (next int64) {
	f := l.file
	f.mu.Lock()
	first := from
	for first < f.blockCount() && !f.missing(first) {
		first++
	}
	next = first
	for end := min(first+l.requestBlocks(), f.blockCount()); next < end && f.missing(next); {
		next++
	}
	covered := min(next*blockSize, f.Size) - from*blockSize
	if first == next || f.Small() && len(f.blocks.byIndex) > 0 {
		f.mu.Unlock()
		f.store.slots.releaseForLoad(slot)
		progress(covered)
		return next
	}
	requests.Add(1)
	r := &request{file: f, priority: background, loading: ctx, slot: slot, pending: f.blocks.plan(first, next), done: func() {
		progress(covered)
		requests.Done()
	}}
	r.start()
	f.mu.Unlock()
	return next
}

// acquireSlot returns the slot of a background request, once the file and the disk have room for one.
func (l *loader) acquireSlot(ctx context.Context) (*streams.Slot, error) {
	f := l.file
	for {
		err := l.awaitRoom(ctx)
		if err != nil {
			return nil, err
		}
		wait, requeue := context.WithCancel(ctx)
		f.mu.Lock()
		priority := l.priority
		l.requeue = requeue
		f.mu.Unlock()
		slot, err := f.store.slots.acquireForLoad(wait, f.Object, priority)
		requeue()
		if err == nil {
			return slot, nil
		}
	}
}

// awaitRoom leaves the network to other files while this one's writes are behind. It fails if the load has.
func (l *loader) awaitRoom(ctx context.Context) error {
	f, s := l.file, l.file.store
	f.mu.Lock()
	err := f.poll(ctx, reclaimInterval, func() bool {
		diskKeepsUp := !f.writer.isBehind() && s.behind.fullFor() <= stallLimit/2
		return diskKeepsUp && f.requests < s.maxPerFile() || f.disk().Err() != nil
	})
	f.mu.Unlock()
	l.noteDiskError(f.disk().Err())
	f.mu.Lock()
	defer f.mu.Unlock()
	return cmp.Or(err, l.err, ctx.Err())
}

func (l *loader) requestBlocks() int64 {
	f, s := l.file, l.file.store
	total := f.blockCount()
	switch {
	case f.Small():
		return total
	case s.maxPerFile() == 1:
		return s.maxRequestBlocks()
	}
	// When many files are being loaded, each has few downloads.
	downloads := max(min(int64(s.maxPerFile()), int64(s.slots.large.Limit())/max(s.loading.Load(), 1)), 1)
	blocks := min(total/downloads, max(usualLoadBlocks, total/longLoadsOverFile))
	if rate := s.slots.large.Rate(); rate > 0 {
		blocks = min(blocks, int64(rate*requestTime.Seconds())/blockSize)
	}
	return min(max(blocks, minLoadBlocks), s.maxRequestBlocks())
}
