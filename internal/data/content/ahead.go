package content

import (
	"slices"
	"time"
)

const (
	maxStreams = 64
	// How many bytes make a stream sequential. One that began inside the file needs more: it may want
	// a single tensor or row group, so its window also stays as small as what it has read.
	sequentialFromStart  = 256 << 10
	sequentialFromInside = 2 << 20
	longRun              = 32 << 20
	minRequestBlocks     = (1 << 20) / blockSize
)

type streamState uint8

const (
	undetermined streamState = iota
	sequential               // it is read ahead of, and counts in Store.streams
	ended                    // it is no longer among the file's streams
)

// stream is a run of reads that moves forward through a file. It belongs to the file and not to a
// descriptor, so threads, forked children and page faults that share a run are followed as one.
type stream struct {
	state       streamState
	start, next int64 // the bytes that the run spans
	run         int64 // the bytes read within that span
	frontier    int64 // the first block that read-ahead has not looked at
	usedAt      time.Time
}

func (st *stream) isSequential() bool { return st != nil && st.state == sequential }

// fromStart allows for first pages that the kernel had already.
func (st *stream) fromStart() bool { return st.start < blockSize }

// readAhead follows the streams of one file, and fetches what they will read next. It requires the file's lock.
type readAhead struct {
	file     *file
	streams  []*stream
	consumed bitmap // blocks that were read in full, and so are not worth reading ahead again
	reread   int64  // bytes of those that were asked for again
}

// follow adds a read to the stream that it continues, or to a new one. A small file has none.
func (a *readAhead) follow(off, length int64) *stream {
	if a.file.Small() || a.file.blocks.retired {
		return nil
	}
	// The kernel and threads deliver neighbouring reads out of order.
	slack := 8*length + 2*blockSize
	var st *stream
	for _, s := range a.streams {
		if off+length >= s.next-slack && off <= s.next+slack && (st == nil || s.run > st.run) {
			st = s
		}
	}
	if st == nil {
		st = a.newStream(off)
	}
	// A gap shorter than a block is downloaded anyway. The kernel leaves such gaps where it has some pages already.
	if gap := off - st.next; st.run > 0 && gap > 0 && gap < blockSize {
		st.run += gap
	}
	st.start, st.next = min(st.start, off), max(st.next, off+length)
	st.run += length
	st.usedAt = time.Now()
	longEnough := st.run >= sequentialFromInside || st.fromStart() && st.run >= sequentialFromStart
	if longEnough && st.run >= (st.next-st.start)/2 && st.next < a.file.Size {
		a.setState(st, sequential)
	} else {
		a.setState(st, undetermined)
	}
	return st
}

func (a *readAhead) newStream(off int64) *stream {
	if len(a.streams) < maxStreams {
		a.streams = append(a.streams, &stream{start: off})
		return a.streams[len(a.streams)-1]
	}
	oldest := slices.MinFunc(a.streams, func(x, y *stream) int { return x.usedAt.Compare(y.usedAt) })
	a.setState(oldest, undetermined)
	*oldest = stream{start: off}
	return oldest
}

func (a *readAhead) setState(st *stream, state streamState) {
	switch {
	case state == sequential && st.state != sequential:
		a.file.store.streams.Add(1)
	case state != sequential && st.state == sequential:
		a.file.store.streams.Add(-1)
	}
	st.state = state
}

// window returns how many blocks to have ready or on their way ahead of st.
func (a *readAhead) window(st *stream) int64 {
	bytes := st.run
	if st.fromStart() {
		bytes *= 16
	} else if st.run >= longRun {
		bytes *= 4
	}
	s := a.file.store
	share := s.kept.limit / max(s.streams.Load(), 1)
	return max(min(bytes/blockSize, share, int64(s.aheadPerFile()+1)*s.maxRequestBlocks()), 1)
}

// requestBlocks spreads the window over the file's downloads.
func (a *readAhead) requestBlocks(st *stream) int64 {
	s, window := a.file.store, a.window(st)
	return min(max(window/int64(s.aheadPerFile()+1), minRequestBlocks), s.maxRequestBlocks(), window)
}

// wants reports whether a block is worth fetching before it is asked for.
func (a *readAhead) wants(index int64) bool {
	return index < a.file.blockCount() && a.file.missing(index) && !a.consumed.has(index)
}

// fill fills st's window as far as memory and download slots allow, without waiting for either.
func (a *readAhead) fill(st *stream) {
	f := a.file
	if !st.isSequential() || f.check.inOutage() || f.check.damaged() || f.store.waiting.crowded() {
		return
	}
	position, size := (st.next+blockSize-1)/blockSize, a.requestBlocks(st)
	limit := min(position+a.window(st), f.blockCount())
	st.frontier = max(st.frontier, position)
	for st.frontier < limit {
		if b := f.blocks.at(st.frontier); b != nil && b.served == 0 {
			f.blocks.keep(b, keptAhead) // a whole-file load's block: serving it from memory avoids reading it back
		}
		end := st.frontier
		for end < st.frontier+size && a.wants(end) {
			end++
		}
		if end == st.frontier {
			st.frontier++
			continue
		}
		if end > limit || f.requests >= f.store.aheadPerFile() {
			return
		}
		started := a.request(st.frontier, end)
		if !started {
			return
		}
		st.frontier = end
	}
}

func (a *readAhead) fillAll() {
	for _, st := range a.streams {
		a.fill(st)
	}
}

// request fetches blocks into memory, if memory and a download slot are free.
func (a *readAhead) request(first, end int64) (started bool) {
	f, s := a.file, a.file.store
	if f.blocks.retired || s.waiting.crowded() {
		return false
	}
	hasMemory := s.kept.take(end - first)
	if !hasMemory {
		return false
	}
	hasSlot := s.slots.all.TryAcquire(1)
	if !hasSlot {
		s.kept.give(end - first)
		return false
	}
	blocks, now := f.blocks.plan(first, end), time.Now()
	for _, b := range blocks {
		b.kept, b.keptAt = keptAhead, now
	}
	(&request{file: f, priority: ahead, pending: blocks}).start()
	return true
}

// noteMiss is told of blocks that a reader must wait for. If they have been read before, a second
// pass has begun, unless this is a stray read of pages that the kernel has dropped.
func (a *readAhead) noteMiss(first, last int64) {
	if !a.consumed.has(first) {
		return
	}
	a.reread += (last - first + 1) * blockSize
	if first == 0 || a.reread > sequentialFromInside {
		a.consumed, a.reread = nil, 0
	}
}

func (a *readAhead) endPaused(idle time.Duration) {
	for _, st := range a.streams {
		if time.Since(st.usedAt) > idle {
			a.setState(st, ended)
		}
	}
	a.streams = slices.DeleteFunc(a.streams, func(st *stream) bool { return st.state == ended })
}

// needs reports whether a block lies in the window of a stream.
func (a *readAhead) needs(index int64) bool {
	return slices.ContainsFunc(a.streams, func(st *stream) bool {
		return index >= st.next/blockSize && index < max(st.frontier, st.next/blockSize+a.window(st))
	})
}

// Prefetch starts to fetch up to the first limit bytes into memory. It does not wait, and reports
// false if memory or download slots are short.
func (o *Object) Prefetch(limit int64) bool {
	s := o.Bucket.store
	if o.Size == 0 {
		return true
	}
	if o.checksumUnknown {
		return o.prefetchWithChecksum(limit)
	}
	f := s.open(o)
	defer f.close()
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.blocks.byIndex) > 0 || len(f.ahead.streams) > 0 {
		return true
	}
	end := o.blockCount()
	if !o.Small() {
		end = min(end, limit/blockSize, s.maxRequestBlocks())
	}
	return f.ahead.request(0, end)
}

func (o *Object) prefetchWithChecksum(limit int64) (started bool) {
	s := o.Bucket.store
	hasSlot := s.slots.all.TryAcquire(1)
	if !hasSlot {
		return false
	}
	return s.spawn(func() {
		complete, err := o.WithChecksum(s.ctx)
		s.slots.all.Release(1)
		if err == nil {
			complete.Prefetch(limit)
		}
	})
}
