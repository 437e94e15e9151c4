package content

import (
	"slices"
	"time"
)

const (
	maxStreams = 64
	// A reader that began at the start of the file is believed sooner than one that began inside it:
	// that one may want a single tensor or row group, so its window stays as small as what it has read.
	believeFromStart  = 256 << 10
	believeFromInside = 2 << 20
	longRun           = 32 << 20
	minRequestBlocks  = (1 << 20) / blockSize
)

// stream is a run of reads that moves forward through a file. It belongs to the file and not to a
// descriptor, so threads, forked children and page faults that share a run are followed as one.
type stream struct {
	start, next int64 // the bytes that the run spans
	run         int64 // the bytes read within that span
	frontier    int64 // the first block that read-ahead has not looked at
	active      bool  // counted in Store.streams
	ended       bool  // no longer among the file's streams
	usedAt      time.Time
}

// The methods below require f.mu, unless they take it.

// follow adds a read to the stream that it continues, or to a new one. A small file has none.
func (f *file) follow(off, length int64) *stream {
	if f.Small() || f.retired {
		return nil
	}
	// The kernel and threads deliver neighbouring reads out of order.
	slack := 8*length + 2*blockSize
	var st *stream
	for _, s := range f.streams {
		if off+length >= s.next-slack && off <= s.next+slack && (st == nil || s.run > st.run) {
			st = s
		}
	}
	if st == nil {
		st = f.newStream(off)
	}
	st.start, st.next, st.run, st.usedAt = min(st.start, off), max(st.next, off+length), st.run+length, time.Now()
	believed := st.run >= believeFromInside || st.start == 0 && st.run >= believeFromStart
	f.activate(st, believed && st.run >= (st.next-st.start)/2 && st.next < f.Size)
	return st
}

func (f *file) newStream(off int64) *stream {
	if len(f.streams) < maxStreams {
		f.streams = append(f.streams, &stream{start: off})
		return f.streams[len(f.streams)-1]
	}
	oldest := slices.MinFunc(f.streams, func(a, b *stream) int { return a.usedAt.Compare(b.usedAt) })
	f.activate(oldest, false)
	*oldest = stream{start: off}
	return oldest
}

func (f *file) activate(st *stream, active bool) {
	switch {
	case active && !st.active:
		f.store.streams.Add(1)
	case !active && st.active:
		f.store.streams.Add(-1)
	}
	st.active = active
}

// window returns how many blocks to have ready or on their way ahead of st.
func (f *file) window(st *stream) int64 {
	evidence := st.run
	if st.start == 0 {
		evidence *= 16
	} else if st.run >= longRun {
		evidence *= 4
	}
	s := f.store
	share := s.kept.limit / max(s.streams.Load(), 1)
	return max(min(evidence/blockSize, share, int64(s.opts.DownloadsPerFile+1)*f.maxRequestBlocks()), 1)
}

func (f *file) maxRequestBlocks() int64 { return max(f.store.opts.MaxRequest/blockSize, 1) }

// aheadRequestBlocks spreads the window over the file's downloads.
func (f *file) aheadRequestBlocks(st *stream) int64 {
	window := f.window(st)
	return min(max(window/int64(f.store.opts.DownloadsPerFile+1), minRequestBlocks), f.maxRequestBlocks(), window)
}

// readAhead fills st's window as far as memory and download slots allow, without waiting for either.
func (f *file) readAhead(st *stream) {
	if st == nil || !st.active || st.ended || f.failure.current() {
		return
	}
	position, size := (st.next+blockSize-1)/blockSize, f.aheadRequestBlocks(st)
	limit := min(position+f.window(st), f.blockCount())
	for st.frontier = max(st.frontier, position); st.frontier < limit; {
		if b := f.blocks[st.frontier]; b != nil && b.served == 0 {
			f.keep(b) // a whole-file load's block: serving it from memory saves reading it back
		}
		end := st.frontier
		for end < min(st.frontier+size, f.blockCount()) && f.missing(end) && !f.consumed.has(end) {
			end++
		}
		if end == st.frontier {
			st.frontier++
			continue
		}
		if end > limit || f.requests >= f.store.opts.DownloadsPerFile || !f.startAhead(st.frontier, end) {
			return
		}
		st.frontier = end
	}
}

func (f *file) startAhead(first, end int64) bool {
	s := f.store
	if f.retired || !s.kept.take(end-first) {
		return false
	}
	if !s.slots.TryAcquire(1) {
		s.kept.give(end - first)
		return false
	}
	blocks, now := f.plan(first, end), time.Now()
	for _, b := range blocks {
		b.kept, b.keptAt = true, now
	}
	f.start(blocks, ahead)
	return true
}

// Prefetch starts to fetch up to the first limit bytes into memory. It does not wait, and reports
// false if memory or download slots are short.
func (o *Object) Prefetch(limit int64) bool {
	if o.Size == 0 || o.cacheable && !o.Source.proven.Load() {
		return true
	}
	f := o.Source.store.open(o)
	defer f.close()
	f.mu.Lock()
	defer f.mu.Unlock()
	end := o.blockCount()
	if !o.Small() {
		end = min(end, limit/blockSize, f.maxRequestBlocks())
	}
	return len(f.blocks) > 0 || len(f.streams) > 0 || f.startAhead(0, end)
}

// expire takes f.mu and drops the streams that have paused for idle, and blocks that no stream needs.
func (f *file) expire(idle time.Duration) {
	f.mu.Lock()
	f.streams = slices.DeleteFunc(f.streams, func(st *stream) bool {
		if st.ended = time.Since(st.usedAt) > idle; st.ended {
			f.activate(st, false)
		}
		return st.ended
	})
	f.mu.Unlock()
	f.dropKept(func(b *block) bool {
		return time.Since(b.keptAt) > idle && !slices.ContainsFunc(f.streams, func(st *stream) bool {
			return b.index >= st.next/blockSize && b.index < max(st.frontier, st.next/blockSize+f.window(st))
		})
	})
}
