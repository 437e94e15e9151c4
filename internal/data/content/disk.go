package content

import (
	"context"
	"sync"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// scratch is the buffer for a disk read. A hung call owns its buffer until it returns,
// so it cannot write into one that is in use again. There are three sizes, so that small reads stay cheap.
type scratch struct{ data []byte }

var (
	scratchSizes = [...]int64{blockSize / 2, 2 * blockSize, maxRead}
	scratchPools [len(scratchSizes)]sync.Pool
)

func scratchClass(size int64) (class int) {
	for size > scratchSizes[class] {
		class++
	}
	return class
}

func newScratch(size int64) *scratch {
	class := scratchClass(size)
	s, reused := scratchPools[class].Get().(*scratch)
	if !reused {
		s = &scratch{data: make([]byte, scratchSizes[class])}
	}
	s.data = s.data[:size]
	return s
}

// release does nothing on nil.
func (s *scratch) release() {
	if s != nil {
		scratchPools[scratchClass(int64(cap(s.data)))].Put(s)
	}
}

// readGuarded returns the bytes with which fill has filled a buffer, or nil if it failed or the disk is out.
func (f *file) readGuarded(size int64, fill func(p []byte) bool) *scratch {
	// The wait is bounded, since each read ahead in the queue ends at its deadline, and the disk is then out.
	bytes := scratchSizes[scratchClass(size)]
	_ = f.store.diskReads.Acquire(context.Background(), bytes)
	defer f.store.diskReads.Release(bytes)
	s, _ := diskcache.Read(f.disk(), func() *scratch {
		s := newScratch(size)
		filled := fill(s.data)
		if !filled {
			s.release()
			return nil
		}
		return s
	}, (*scratch).release)
	return s
}

// fromDisk reports whether the disk cache has served the read. What is in the page cache is read
// directly; anything else is read in another goroutine, with a deadline.
func (r *read) fromDisk() bool {
	var data []byte
	if r.Small() {
		data = r.smallFromDisk()
	} else {
		data = r.largeFromDisk()
	}
	if data != nil {
		r.result.Slices, r.result.FromDisk = append(r.result.Slices, data), true
	}
	return data != nil
}

func (r *read) largeFromDisk() []byte {
	entry, off := r.entry.Load(), r.off
	if entry == nil {
		return nil
	}
	// Each waiting read has a buffer of its own, so filling r.buf would touch far more memory than these few do.
	r.result.scratch = newScratch(int64(len(r.buf)))
	done := entry.ReadNow(r.result.scratch.data, off)
	if done {
		return r.result.scratch.data
	}
	r.result.scratch.release()
	r.result.scratch = r.readGuarded(int64(len(r.buf)), func(p []byte) bool { return entry.ReadAt(p, off) })
	if r.result.scratch == nil {
		return nil
	}
	return r.result.scratch.data
}

// smallFromDisk reads all of the file even for a part, since only the whole can be verified.
func (r *read) smallFromDisk() []byte {
	disk, key, whole := r.disk(), r.key, r.buf
	if int64(len(whole)) < r.Size {
		r.result.scratch = newScratch(r.Size)
		whole = r.result.scratch.data
	}
	outcome := disk.ReadSmallNow(key, whole)
	if outcome != diskcache.Hit {
		r.result.scratch.release()
		r.result.scratch, whole = nil, nil
	}
	if outcome == diskcache.WouldWait {
		r.result.scratch = r.readGuarded(r.Size, func(p []byte) bool { return disk.ReadSmall(key, p) })
	}
	if r.result.scratch != nil {
		whole = r.result.scratch.data
	}
	if whole == nil {
		return nil
	}
	return whole[r.off:][:len(r.buf)]
}
