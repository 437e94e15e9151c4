package content

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// readPause is longer than the time between two reads of a program that waits for nothing else.
const readPause = 10 * time.Millisecond

// file is the state of an object while it is being read. Each of its parts has one job, and they share its lock.
type file struct {
	*Object
	store  *Store
	ctx    context.Context // of its requests, which outlive the reader that started them
	cancel context.CancelCauseFunc
	users  atomic.Int64
	usedAt atomic.Int64
	readAt atomic.Int64
	use    use
	turn   turn
	// allowed says that the bucket has let the mount's identity read this large object.
	allowed atomic.Bool

	// entry is a large file's place in the disk cache. It is nil if there is none, or the disk did not answer.
	entry atomic.Pointer[diskcache.Object]

	mu           sync.Mutex
	changed      chan struct{} // closed when a request, a write or a seal ends
	requests     int
	blocks       blockSet
	ahead        readAhead
	load         loader
	writer       cacheWriter
	sealer       sealer
	check        checker
	linger       lingering
	onlyInMemory bool // the file is small, and the disk cache has not taken its last download
}

func newFile(s *Store, o *Object) *file {
	f := &file{store: s, Object: o}
	f.ctx, f.cancel = context.WithCancelCause(s.ctx)
	f.blocks = blockSet{store: s, byIndex: map[int64]*block{}}
	f.ahead.file, f.load.file, f.writer.file, f.sealer.file = f, f, f, f
	f.check.init(f)
	return f
}

// findEntry sets f.entry. While the disk is out of use it stays nil, and the next open tries again.
func (f *file) findEntry() {
	if !f.cacheable || f.Small() || f.entry.Load() != nil {
		return
	}
	entry, _ := diskcache.Read(f.disk(), func() *diskcache.Object { return f.disk().Object(f.key) }, nil)
	if entry == nil {
		return
	}
	if f.HasCRC32C() {
		entry.Expect(f.Checksum)
	}
	entry.OnFound(func(index int64, crc uint32) {
		_ = f.check.add(index, crc) // it has condemned the file, which fails the read
	})
	f.entry.CompareAndSwap(nil, entry)
}

// fits reports whether the disk cache can hold all of the file at once.
func (f *file) fits() bool {
	entry := f.entry.Load()
	return f.cacheable && f.Small() || entry != nil && entry.Fits()
}

func (f *file) sealed() bool {
	entry := f.entry.Load()
	return entry != nil && entry.Sealed()
}

// onDisk reports whether a block of a large file is known to be in the disk cache. It does not go to the disk.
func (f *file) onDisk(index int64) bool {
	entry := f.entry.Load()
	return entry != nil && entry.Known(index)
}

func (f *file) idle() time.Duration { return time.Duration(time.Now().UnixNano() - f.usedAt.Load()) }

func (f *file) isBeingRead() bool { return time.Since(time.Unix(0, f.readAt.Load())) < readPause }

// expire drops the streams that have paused for idle, and the blocks that no stream needs.
func (f *file) expire(idle time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ahead.endPaused(idle)
	f.blocks.dropKept(func(b *block) bool { return time.Since(b.keptAt) > idle && !f.ahead.needs(b.index) })
}

// settle lets the blocks of a file whose requests have been cancelled reach the disk, and frees them.
func (f *file) settle() {
	ctx, cancel := context.WithTimeout(context.Background(), stallLimit)
	defer cancel()
	f.mu.Lock()
	_ = f.await(ctx, f.settled)
	f.blocks.retired = true
	f.mu.Unlock()
	f.expire(-1)
}

// The methods below require f.mu.

// missing reports whether the block is neither here, nor on its way, nor known to be on disk.
func (f *file) missing(index int64) bool { return f.blocks.at(index) == nil && !f.onDisk(index) }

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

// poll is await for a condition that can also come true with no signal.
func (f *file) poll(ctx context.Context, interval time.Duration, done func() bool) error {
	for !done() {
		wait, cancel := context.WithTimeout(ctx, interval)
		_ = f.await(wait, done)
		cancel()
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

func (f *file) settled() bool {
	return f.requests == 0 && f.writer.backlog == 0 && f.load.ingest != ingestLinking
}

// bitmap grows as bits are set.
type bitmap []uint64

func (m bitmap) has(i int64) bool { return i/64 < int64(len(m)) && m[i/64]&(1<<(i%64)) != 0 }

func (m *bitmap) set(i int64) {
	if short := int(i/64) + 1 - len(*m); short > 0 {
		*m = append(*m, make(bitmap, short)...)
	}
	(*m)[i/64] |= 1 << (i % 64)
}
