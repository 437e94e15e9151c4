package content

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/diskcache"
)

// maxLeftovers bounds the partly read blocks that one file's random readers may keep in memory.
const maxLeftovers = (16 << 20) / blockSize

// file is the state of an object while it is being read.
type file struct {
	*Object
	store  *Store
	ctx    context.Context // of its requests, which outlive the reader that started them
	cancel context.CancelCauseFunc
	users  atomic.Int64
	usedAt atomic.Int64

	findOnDisk sync.Once
	onDisk     *diskcache.Object // nil if small or not cacheable
	fits       bool
	sealing    atomic.Bool
	served     atomic.Bool
	damages    atomic.Int64

	mu        sync.Mutex
	blocks    map[int64]*block
	changed   chan struct{} // closed when requests or unwritten falls
	requests  int
	unwritten int
	leftovers int
	streams   []*stream
	consumed  bitmap // read in full, so not worth reading ahead again
	reread    int64  // bytes of those that were asked for again
	sum       runningSum
	failure   failure
	local     *os.File // the same bytes, while they are being copied to the cache
	retired   bool     // out of the table, where nothing would expire its blocks
	loadState
	// impatientUntil is set when another process held a block for too long: it may be stopped.
	impatientUntil time.Time
}

// block is on its way, or in memory. The file's lock guards it until ready is closed; then data and
// err are fixed for as long as it is pinned.
type block struct {
	index int64
	ready chan struct{}
	data  []byte
	err   error

	pins     int  // readers, its request, and its write to the disk cache
	kept     bool // counts against Store.kept, and stays until it has been read
	leftover bool // kept after a read of part of it
	stored   bool // on its way to the disk cache
	served   int64
	keptAt   time.Time
}

func (f *file) openDisk() {
	if f.fits = f.cacheable; f.cacheable && !f.Small() {
		f.onDisk = f.disk().Object(f.key)
		f.fits = f.onDisk.Fits()
	}
}

func (f *file) idle() time.Duration { return time.Duration(time.Now().UnixNano() - f.usedAt.Load()) }

// The methods below require f.mu, unless they take it.

// missing reports whether the block is neither here, nor on its way, nor known to be on disk.
func (f *file) missing(index int64) bool {
	return f.blocks[index] == nil && (f.onDisk == nil || !f.onDisk.Known(index))
}

func (f *file) keep(b *block) bool {
	if !b.kept && !f.retired && f.store.kept.take(1) {
		b.kept, b.keptAt = true, time.Now()
	}
	return b.kept
}

func (f *file) unkeep(b *block) {
	if b.kept {
		f.store.kept.give(1)
	}
	if b.leftover {
		f.leftovers--
	}
	b.kept, b.leftover = false, false
}

func (f *file) unpin(b *block) {
	b.pins--
	f.freeIfUnwanted(b)
}

func (f *file) freeIfUnwanted(b *block) {
	if b.pins > 0 || b.kept {
		return
	}
	f.forget(b)
	if b.data != nil {
		f.store.pool.put(buffer(b.data[:blockSize]))
		b.data = nil
	}
}

// forget hides b from later readers.
func (f *file) forget(b *block) {
	f.unkeep(b)
	if f.blocks[b.index] == b {
		delete(f.blocks, b.index)
	}
}

// consume records that a reader is done with n bytes of a block that it has pinned.
func (f *file) consume(b *block, n int64) {
	if b.kept && !b.leftover {
		f.store.prefetchUsed.Add(n)
	}
	switch b.served += n; {
	case b.served >= int64(len(b.data)):
		f.unkeep(b)
		if !f.Small() {
			f.consumed.set(b.index)
		}
	case !b.kept && !b.stored && f.blocks[b.index] == b:
		if f.leftovers >= maxLeftovers {
			f.dropOldestLeftover()
		}
		if b.leftover = f.keep(b); b.leftover {
			f.leftovers++
		}
	}
	f.unpin(b)
}

func (f *file) dropOldestLeftover() {
	var oldest *block
	for _, b := range f.blocks {
		if b.leftover && (oldest == nil || b.keptAt.Before(oldest.keptAt)) {
			oldest = b
		}
	}
	f.unkeep(oldest)
	f.freeIfUnwanted(oldest)
}

// dropKept takes f.mu.
func (f *file) dropKept(unwanted func(*block) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.blocks {
		if b.kept && unwanted(b) {
			f.unkeep(b)
			f.freeIfUnwanted(b)
		}
	}
}

func (f *file) signal() {
	if f.changed != nil {
		close(f.changed)
		f.changed = nil
	}
}

// await returns when done is true or ctx ends, with f.mu held again.
func (f *file) await(ctx context.Context, done func() bool) error {
	for !done() {
		if f.changed == nil {
			f.changed = make(chan struct{})
		}
		changed := f.changed
		f.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		f.mu.Lock()
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

func (f *file) settled() bool { return f.requests == 0 && f.unwritten == 0 }

// bitmap grows as bits are set.
type bitmap []uint64

func (m bitmap) has(i int64) bool { return i/64 < int64(len(m)) && m[i/64]&(1<<(i%64)) != 0 }

func (m *bitmap) set(i int64) {
	if short := int(i/64) + 1 - len(*m); short > 0 {
		*m = append(*m, make(bitmap, short)...)
	}
	(*m)[i/64] |= 1 << (i % 64)
}
