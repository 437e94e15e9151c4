package content

import (
	"time"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

const maxBatch = (1 << 20) / blockSize

// cacheWriter writes one file's blocks to the disk cache behind their readers. The file's lock guards it.
type cacheWriter struct {
	file    *file
	waiting []*batch
	backlog int64 // blocks, those being written too
	writers int   // at most the cache's Writers, since more would only spin on the file system's lock
	// ignoreClaimsUntil is set when another process has held a block for too long.
	ignoreClaimsUntil time.Time
}

// batch is adjacent blocks that go to the disk cache in one write. It grows while it waits for its
// turn, so a busy disk gets fewer and larger writes. The file's lock guards it until it has begun.
type batch struct {
	claim  *diskcache.Claim // nil for a small file
	blocks []*block
	sums   []uint32
	begun  bool
	write  func(data [][]byte) error
}

func (b *batch) takes(claim *diskcache.Claim, next *block) bool {
	return b != nil && !b.begun && b.claim == claim && len(b.blocks) < maxBatch && b.blocks[0].index+int64(len(b.blocks)) == next.index
}

// storeBlock and storeSmall end the claim on some blocks, and release them, in the background.

// storeBlock adds b to last, which may be nil, or else to a new batch, and returns the one that it used.
func (s *cacheWriter) storeBlock(last *batch, claim *diskcache.Claim, b *block, sum uint32) *batch {
	f := s.file
	hasRoom := f.store.behind.enter(f.ctx, 1)
	if !hasRoom {
		claim.Release(b.index, 1)
		s.skipStoring(b)
		return last
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !last.takes(claim, b) {
		last = &batch{claim: claim}
		s.queue(last, func(data [][]byte) error { return claim.Write(b.index, data, last.sums) })
	}
	last.blocks, last.sums = append(last.blocks, b), append(last.sums, sum)
	s.backlog++
	return last
}

func (s *cacheWriter) storeSmall(claim *diskcache.SmallClaim, blocks []*block) {
	f := s.file
	hasRoom := f.store.behind.enter(f.ctx, int64(len(blocks)))
	if !hasRoom {
		s.releaseClaim(claim)
		s.skipStoring(blocks...)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	s.queue(&batch{blocks: blocks}, func(data [][]byte) error { return claim.Write(data...) })
}

// releaseClaim ends a claim, which may be nil, with nothing stored. That changes the disk, which may hang.
func (s *cacheWriter) releaseClaim(claim *diskcache.SmallClaim) {
	if claim == nil {
		return
	}
	released := make(chan struct{})
	go func() {
		defer close(released)
		claim.Release()
	}()
	s.file.disk().Write(func() { <-released })
}

func (s *cacheWriter) skipStoring(blocks ...*block) {
	f := s.file
	f.mu.Lock()
	defer f.mu.Unlock()
	f.load.obstacle = max(f.load.obstacle, slowDisk)
	for _, b := range blocks {
		b.stored = false
		f.blocks.release(b)
	}
}

// queue requires the file's lock, and room in the queue for the batch's blocks.
func (s *cacheWriter) queue(next *batch, write func(data [][]byte) error) {
	next.write = write
	s.waiting = append(s.waiting, next)
	s.backlog += int64(len(next.blocks))
	if s.writers == 0 || len(s.waiting) > s.writers && s.writers < s.file.disk().Writers() {
		s.writers++
		s.file.store.behind.jobs <- s.writeNext
	}
}

// isBehind reports whether the file's blocks arrive faster than they can be written. It requires the file's lock.
func (s *cacheWriter) isBehind() bool { return s.backlog > s.file.store.behind.limit/2 }

// writeNext writes one batch, and then lets other files have their turn.
func (s *cacheWriter) writeNext() {
	f := s.file
	f.mu.Lock()
	if len(s.waiting) == 0 { // another of its writers has taken the batch
		s.writers--
		f.mu.Unlock()
		return
	}
	next := s.waiting[0]
	s.waiting, next.begun = s.waiting[1:], true
	f.mu.Unlock()
	data := make([][]byte, len(next.blocks))
	for i, b := range next.blocks {
		data[i] = b.data
	}
	returned := f.disk().WatchChange()
	err := next.write(data)
	returned()
	f.load.noteDiskError(err)
	f.sealer.sealIfComplete()
	f.mu.Lock()
	for _, b := range next.blocks {
		b.stored = b.stored && err == nil
		f.blocks.release(b)
	}
	s.backlog -= int64(len(data))
	if len(s.waiting) >= s.writers {
		f.store.behind.jobs <- s.writeNext
	} else {
		s.writers--
	}
	f.signal()
	f.mu.Unlock()
	f.store.behind.leave(int64(len(data)))
}
