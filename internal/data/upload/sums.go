package upload

import (
	"io"
	"sync"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const (
	blockSize = 1 << 20
	// maxLookBack bounds how long a part is held back for a program that returns to what it has written.
	maxLookBack = 256 << 20
)

var blockBuffers = sync.Pool{New: func() any { return new([blockSize]byte) }}

// clock is a count of the bytes that a program has written. It orders the changes to a file.
type clock int64

// sums follows the changes to the part of a file that a commit will send, in blocks that count from start.
// Bytes that are written in order are summed before they reach the spool, so their checksum covers that disk too.
type sums struct {
	start int64

	mu       sync.Mutex
	blocks   map[int64]block
	present  int64 // the bytes before this were in the file already, and need no write
	now      clock
	lookBack clock // how far the program has gone back to change what it had written
	shrunkAt clock // the last time, or 0
	shrunkTo int64 // the least size
}

type block struct {
	sum       uint32 // of the first summed bytes
	summed    int32
	written   int32 // bytes, at most blockSize; one that is written twice counts twice
	changedAt clock
}

func newSums(start, present int64) *sums {
	return &sums{start: start, present: present, blocks: map[int64]block{}}
}

func (s *sums) blockAt(off int64) (index int64, inner int32) {
	return (off - s.start) / blockSize, int32((off - s.start) % blockSize)
}

// add follows a write to the spool, and reports whether that has reached the end of a block, or filled one.
// It requires the writer's lock.
func (s *sums) add(p []byte, off int64) (filled bool) {
	for len(p) > 0 {
		index, inner := s.blockAt(off)
		n := min(len(p), blockSize-int(inner))
		sum := checksum.Of(p[:n])
		s.mu.Lock()
		b := s.blocks[index]
		if inner < b.summed {
			s.lookBack = min(max(s.lookBack, 2*(s.now-b.changedAt+blockSize)), maxLookBack)
			b.sum, b.summed = 0, 0
		}
		if inner == b.summed {
			b.sum, b.summed = checksum.Join(b.sum, sum, int64(n)), b.summed+int32(n)
		}
		s.now += clock(n)
		b.written, b.changedAt = min(b.written+int32(n), blockSize), s.now
		s.blocks[index] = b
		s.mu.Unlock()
		filled = filled || int(inner)+n == blockSize || b.written == blockSize
		p, off = p[n:], off+int64(n)
	}
	return filled
}

// catchUp comes before add. For the first append to a file it sums the start of that block, so that the write continues it.
func (s *sums) catchUp(off int64, spool io.ReaderAt) (err error) {
	if _, inner := s.blockAt(off); off == s.present && inner > 0 {
		_, err = s.ofBlock(off-int64(inner), inner, spool)
	}
	return err
}

// shrink follows a truncation.
func (s *sums) shrink(size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.now++
	last, inner := s.blockAt(size)
	for index, b := range s.blocks {
		switch {
		case index > last:
			delete(s.blocks, index)
		case index == last && b.summed > inner:
			s.blocks[index] = block{written: min(b.written, inner)}
		}
	}
	if s.shrunkAt == 0 || size < s.shrunkTo {
		s.shrunkTo = size
	}
	s.shrunkAt, s.present = s.now, min(s.present, size)
}

// written returns how many bytes the program has written.
func (s *sums) written() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return int64(s.now)
}

// The spans below start at a block's start.

// filled reports whether the program has written all of a span of whole blocks.
func (s *sums) filled(sp span) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for off := sp.end - blockSize; off >= sp.off; off -= blockSize { // the last block is the likeliest to be missing
		index, _ := s.blockAt(off)
		if int64(s.blocks[index].written)+max(s.present-off, 0) < blockSize {
			return false
		}
	}
	return true
}

// changedAt returns when a span was last changed.
func (s *sums) changedAt(sp span) (at clock) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sp.end > s.shrunkTo {
		at = s.shrunkAt
	}
	for off := sp.off; off < sp.end; off += blockSize {
		index, _ := s.blockAt(off)
		at = max(at, s.blocks[index].changedAt)
	}
	return at
}

// settled reports whether the program has moved on from a span by more than it has ever gone back.
func (s *sums) settled(sp span) bool {
	at := s.changedAt(sp)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.now-at >= s.lookBack
}

// of returns the checksum of a span. What was not summed when it was written is read from the spool.
func (s *sums) of(sp span, spool io.ReaderAt) (sum uint32, err error) {
	for off := sp.off; off < sp.end; off += blockSize {
		length := min(blockSize, sp.end-off)
		blockSum, err := s.ofBlock(off, int32(length), spool)
		if err != nil {
			return 0, err
		}
		sum = checksum.Join(sum, blockSum, length)
	}
	return sum, nil
}

func (s *sums) ofBlock(off int64, length int32, spool io.ReaderAt) (uint32, error) {
	index, _ := s.blockAt(off)
	s.mu.Lock()
	before, shrunkAt := s.blocks[index], s.shrunkAt
	s.mu.Unlock()
	if before.summed >= length {
		return before.sum, nil
	}
	buf := blockBuffers.Get().(*[blockSize]byte)
	defer blockBuffers.Put(buf)
	rest := buf[before.summed:length]
	_, err := spool.ReadAt(rest, off+int64(before.summed))
	if err != nil {
		return 0, err
	}
	after := before
	after.sum, after.summed = checksum.Extend(before.sum, rest), length
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.blocks[index] == before && s.shrunkAt == shrunkAt { // the program may have written meanwhile
		s.blocks[index] = after
	}
	return after.sum, nil
}
