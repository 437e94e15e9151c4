package content

import (
	"context"
	"time"
)

const (
	// maxRead is the most that one Read may ask for, as it is in FUSE.
	maxRead = 1 << 20
	// A read whose blocks are on their way does not look in the disk cache, which rarely has them. It does
	// after lateDiskLook, since their request may be stuck behind a download or be short of buffers.
	lateDiskLook = 50 * time.Millisecond
)

// Result is the bytes of one read, which may point into the store's buffers. It can be used again
// after Release, so that a read allocates nothing.
type Result struct {
	Slices [][]byte
	// FromDisk is true if the disk cache had all of it.
	FromDisk bool
	// Missed is true if the read had to start a request, since some of it was neither cached nor on its way.
	Missed bool

	file    *file
	blocks  []*block
	scratch *scratch
}

// Len returns the number of bytes read.
func (r *Result) Len() (n int) {
	for _, s := range r.Slices {
		n += len(s)
	}
	return n
}

// Release returns the buffers.
func (r *Result) Release() {
	if r.file != nil {
		r.releaseBlocks()
	}
	r.scratch.release()
	clear(r.Slices)
	clear(r.blocks)
	*r = Result{Slices: r.Slices[:0], blocks: r.blocks[:0]}
}

func (r *Result) releaseBlocks() {
	f := r.file
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, b := range r.blocks {
		if i >= len(r.Slices) {
			f.blocks.release(b)
			continue
		}
		if b.unasked {
			f.noteUsed(int64(len(r.Slices[i])))
		}
		usedUp := f.blocks.serve(b, int64(len(r.Slices[i])))
		if usedUp && !f.Small() {
			f.ahead.consumed.set(b.index)
		}
	}
	f.noteRead()
}

// Read reads len(buf) bytes at off, at most a megabyte and up to the object's end, into r. It may use
// buf for what comes from the disk. A version that is gone from the bucket gives bucket.ErrNotFound.
func (o *Object) Read(ctx context.Context, buf []byte, off int64, r *Result) error {
	if off >= o.Size || len(buf) == 0 {
		return nil
	}
	o, err := o.WithChecksum(ctx)
	if err != nil {
		return err
	}
	s, start := o.Bucket.store, time.Now()
	rd := read{file: s.open(o), buf: buf[:min(int64(len(buf)), o.Size-off, maxRead)], off: off, result: r}
	defer rd.close()
	rd.readAt.Store(start.UnixNano())
	err = rd.runChecked(ctx)
	if err == nil {
		err = rd.checkAccess(ctx)
	}
	if err != nil {
		r.Slices = r.Slices[:0]
		r.Release()
		return err
	}
	rd.noteServed(int64(len(rd.buf)), r.FromDisk)
	if rd.hit {
		s.hits.Add(1)
		s.hitBytes.Add(int64(len(rd.buf)))
	} else {
		s.misses.Add(1)
	}
	if o.cacheable {
		s.opts.Metrics.FileCacheRead(rd.hit, off == 0 || rd.inOrder, len(rd.buf), start)
	}
	return nil
}

// ReadAt is Read into p, which must end within the object.
func (o *Object) ReadAt(ctx context.Context, p []byte, off int64) error {
	var r Result
	for len(p) > 0 {
		err := o.Read(ctx, p, off, &r)
		if err != nil {
			return err
		}
		for _, s := range r.Slices {
			p, off = p[copy(p, s):], off+int64(len(s))
		}
		r.Release()
	}
	return nil
}

// read is one call of Read.
type read struct {
	*file
	buf          []byte
	off          int64
	result       *Result
	stream       *stream
	hit, inOrder bool
	diskSkipped  bool // the file is cacheable, and this read has not looked in the disk cache
}

func (r *read) span() (first, last int64) {
	return r.off / blockSize, (r.off + int64(len(r.buf)) - 1) / blockSize
}

// runChecked is run for a reader, who must not be left with damaged bytes and no error.
func (r *read) runChecked(ctx context.Context) error {
	if r.check.damaged() {
		return r.check.failRead(ctx)
	}
	err := r.run(ctx)
	if err == nil {
		first, last := r.span()
		err = r.check.approve(ctx, first, last)
	}
	if err != nil && r.check.damaged() {
		return r.check.failRead(ctx)
	}
	return err
}

func (r *read) run(ctx context.Context) error {
	if r.sealed() {
		r.hit = r.fromDisk()
	}
	if r.hit {
		r.inOrder = true
		return nil
	}
	r.mu.Lock()
	r.stream = r.ahead.follow(r.off, int64(len(r.buf)))
	r.inOrder = r.stream.isSequential()
	tryDisk := r.cacheable && r.diskMayHave()
	r.mu.Unlock()
	r.diskSkipped = r.cacheable && !tryDisk
	if tryDisk {
		r.hit = r.fromDisk()
	}
	if r.hit {
		r.afterDiskHit()
		return nil
	}
	return r.fromBlocks(ctx)
}

// diskMayHave requires the file's lock.
func (r *read) diskMayHave() bool {
	first, last := r.span()
	some, all := r.blocks.presence(first, last)
	switch {
	case all:
		return false
	case !some || r.check.inOutage():
		return true
	}
	for i := first; i <= last; i++ {
		if !r.onDisk(i) {
			return false
		}
	}
	return true
}

func (r *read) afterDiskHit() {
	if r.Small() || r.sealed() {
		return
	}
	r.mu.Lock()
	r.load.startForRead(r.off)
	r.ahead.fill(r.stream)
	r.mu.Unlock()
	r.sealer.sealIfComplete()
}

func (r *read) fromBlocks(ctx context.Context) error {
	first, last := r.span()
	r.mu.Lock()
	_, r.hit = r.blocks.presence(first, last)
	if !r.hit {
		r.makeWay(first)
		err := r.check.report()
		r.mu.Unlock()
		if err != nil {
			return err
		}
		weight := last - first + 1
		if r.Small() {
			weight = r.blockCount()
		}
		admitted := r.store.waiting.tryEnter(&r.turn, weight)
		if !admitted {
			r.lookAtSkippedDisk()
			if r.hit {
				return nil
			}
			err = r.store.waiting.enter(ctx, &r.turn, weight)
		}
		if err != nil {
			return err
		}
		defer r.leaveRoom(weight)
		r.mu.Lock()
	}
	r.load.startForRead(r.off)
	r.acquire(first, last)
	r.ahead.fill(r.stream)
	r.mu.Unlock()
	if r.hit || !r.diskSkipped {
		return r.collect(ctx)
	}
	late := r.blocksAreLate(ctx)
	if late {
		r.lookAtSkippedDisk()
	}
	if r.hit {
		r.releaseUnread()
		return nil
	}
	return r.collect(ctx)
}

func (r *read) lookAtSkippedDisk() {
	if r.diskSkipped {
		r.diskSkipped, r.hit = false, r.fromDisk()
	}
}

// blocksAreLate waits for the read's blocks, and reports whether lateDiskLook has passed first.
func (r *read) blocksAreLate(ctx context.Context) bool {
	timer := time.NewTimer(lateDiskLook)
	defer timer.Stop()
	for _, b := range r.result.blocks {
		select {
		case <-b.ready:
		case <-ctx.Done():
			return false
		case <-timer.C:
			return true
		}
	}
	return false
}

// releaseUnread gives up the blocks of a read that the disk cache has served instead.
func (r *read) releaseUnread() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.result.blocks {
		r.blocks.release(b)
	}
	clear(r.result.blocks)
	r.result.file, r.result.blocks = nil, r.result.blocks[:0]
}

// acquire takes a ref to each of the blocks, and starts requests for those that are not on their way. It requires the file's lock.
func (r *read) acquire(first, last int64) {
	r.result.file = r.file
	for i := first; i <= last; i++ {
		if r.blocks.at(i) == nil {
			(&request{file: r.file, priority: onDemand, pending: r.planDemand(i, last)}).start()
			r.result.Missed = true
		}
		b := r.blocks.at(i)
		b.refs++
		r.result.blocks = append(r.result.blocks, b)
	}
}

// planDemand plans the absent blocks from first to last, and those after them that will be wanted
// anyway: a reader that has caught up must not be left making one small request after another.
func (r *read) planDemand(first, last int64) []*block {
	if r.Small() {
		return r.planSmall()
	}
	r.ahead.noteMiss(first, last)
	end := first + 1
	for end <= last && r.blocks.at(end) == nil {
		end++
	}
	limit := end
	switch {
	case end <= last || r.requests > r.store.maxPerFile() || !r.missing(first):
	case r.load.running > 0:
		limit = first + r.load.requestBlocks()
	case r.stream.isSequential() && r.requests <= r.store.aheadPerFile() && !r.store.waiting.crowded():
		limit = first + r.ahead.requestBlocks(r.stream)
	}
	blocks := r.blocks.plan(first, end)
	for ; end < limit && r.ahead.wants(end); end++ {
		b := r.blocks.plan(end, end+1)[0]
		kept := !r.store.waiting.crowded() && r.blocks.keep(b, keptAhead)
		if !kept && r.load.running == 0 {
			r.blocks.hide(b)
			break
		}
		blocks = append(blocks, b)
	}
	return blocks
}

// planSmall plans every block, since none is served before all are verified. Any that are still here
// from an earlier request are replaced.
func (r *read) planSmall() []*block {
	r.blocks.hideAll()
	blocks := r.blocks.plan(0, r.blockCount())
	for i := 0; i < len(blocks) && len(blocks) > 1; i++ {
		r.blocks.keep(blocks[i], partlyRead)
	}
	return blocks
}

func (r *read) collect(ctx context.Context) error {
	end := r.off + int64(len(r.buf))
	for _, b := range r.result.blocks {
		select {
		case <-b.ready:
		default: // asking a caller's context for its channel has a cost
			select {
			case <-b.ready:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		if b.err != nil {
			return b.err
		}
		base := b.index * blockSize
		r.result.Slices = append(r.result.Slices, b.data[max(r.off-base, 0):min(end-base, int64(len(b.data)))])
	}
	return nil
}
