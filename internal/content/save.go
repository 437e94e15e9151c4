package content

import (
	"context"
	"errors"
	"time"

	"github.com/cistern-fs/cistern/internal/diskcache"
)

const (
	maxBatch     = (1 << 20) / blockSize
	sealAttempts = 10
)

// batch is adjacent blocks that go to the disk cache in one write. It grows while it waits for its
// turn, so a busy disk gets fewer and larger writes. The file's lock guards it until it has begun.
type batch struct {
	claim  *diskcache.Claim // nil for a small file
	blocks []*block
	sums   []uint32
	begun  bool
}

func (b *batch) end() int64 { return b.blocks[0].index + int64(len(b.blocks)) }

// storeBlock and storeSmall end the claim on some pinned blocks, and unpin them, in the background.

func (r *request) storeBlock(claim *diskcache.Claim, b *block, sum uint32) {
	if !r.store.behind.enter(r.ctx, 1) {
		claim.Release(b.index, 1)
		r.leaveGap(b)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	last := r.batch
	if last == nil || last.begun || last.claim != claim || len(last.blocks) == maxBatch || last.end() != b.index {
		last = &batch{claim: claim}
		r.batch = last
		r.queue(last, func(data [][]byte) error { return claim.Write(b.index, data, last.sums) })
	}
	last.blocks, last.sums = append(last.blocks, b), append(last.sums, sum)
}

func (f *file) storeSmall(claim *diskcache.SmallClaim, blocks []*block) {
	if !f.store.behind.enter(f.ctx, int64(len(blocks))) {
		claim.Release()
		f.leaveGap(blocks...)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.queue(&batch{blocks: blocks}, func(data [][]byte) error { return claim.Write(data...) })
}

func (f *file) leaveGap(blocks ...*block) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.gaps = true
	for _, b := range blocks {
		b.stored = false
		f.unpin(b)
	}
}

// queue requires f.mu, and room in the queue for the batch's blocks.
func (f *file) queue(next *batch, write func(data [][]byte) error) {
	f.unwritten++
	f.store.behind.jobs <- func() {
		f.mu.Lock()
		next.begun = true
		f.mu.Unlock()
		data := make([][]byte, len(next.blocks))
		for i, b := range next.blocks {
			data[i] = b.data
		}
		err := write(data)
		if err != nil {
			f.refuseLoad(err)
		}
		f.sealIfComplete()
		f.mu.Lock()
		for _, b := range next.blocks {
			b.stored = b.stored && err == nil
			f.unpin(b)
		}
		f.unwritten--
		f.signal()
		f.mu.Unlock()
		f.store.behind.leave(int64(len(data)))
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
		if f.onDisk.Sealed() { // reads now go straight to the disk, and would never use these up
			f.dropKept(func(*block) bool { return true })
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
