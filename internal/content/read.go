package content

import (
	"context"
	"time"
)

// Result is the bytes of one read, which may point into the store's buffers. It can be used again
// after Release, so that a read allocates nothing.
type Result struct {
	Slices [][]byte
	// FromDisk is true if the disk cache had all of it.
	FromDisk bool

	file   *file
	pinned []*block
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
	if f := r.file; f != nil {
		f.mu.Lock()
		for i, b := range r.pinned {
			if i < len(r.Slices) {
				f.consume(b, int64(len(r.Slices[i])))
			} else {
				f.unpin(b)
			}
		}
		f.mu.Unlock()
	}
	clear(r.Slices)
	clear(r.pinned)
	*r = Result{Slices: r.Slices[:0], pinned: r.pinned[:0]}
}

// Read reads len(buf) bytes at off, or up to the object's end, into r. It uses buf only for what
// comes from the disk. A generation that is gone from the bucket gives bucket.ErrNotFound.
func (o *Object) Read(ctx context.Context, buf []byte, off int64, r *Result) error {
	if off >= o.Size || len(buf) == 0 {
		return nil
	}
	buf = buf[:min(int64(len(buf)), o.Size-off)]
	if err := o.prove(ctx); err != nil {
		return err
	}
	s, start := o.Source.store, time.Now()
	f := s.open(o)
	defer f.close()
	damages := f.damages.Load()
	hit, sequential, err := f.read(ctx, buf, off, r)
	if err == nil {
		err = f.serve(damages)
	}
	if err != nil {
		r.Slices = r.Slices[:0]
		r.Release()
		return err
	}
	if hit {
		s.hits.Add(1)
		s.hitBytes.Add(int64(len(buf)))
	} else {
		s.misses.Add(1)
	}
	if o.cacheable {
		s.opts.Metrics.FileCacheRead(hit, sequential, len(buf), start)
	}
	return nil
}

// ReadAt is Read into p, which must end within the object.
func (o *Object) ReadAt(ctx context.Context, p []byte, off int64) error {
	var r Result
	for len(p) > 0 {
		if err := o.Read(ctx, p[:min(len(p), 8*blockSize)], off, &r); err != nil {
			return err
		}
		for _, s := range r.Slices {
			p, off = p[copy(p, s):], off+int64(len(s))
		}
		r.Release()
	}
	return nil
}

func (f *file) read(ctx context.Context, buf []byte, off int64, r *Result) (hit, sequential bool, err error) {
	if f.onDisk != nil && f.onDisk.Sealed() && f.readDisk(buf, off, r) {
		return true, true, nil
	}
	length := int64(len(buf))
	first, last := off/blockSize, (off+length-1)/blockSize

	f.mu.Lock()
	st := f.follow(off, length)
	sequential = off == 0 || st != nil && st.active
	present, ready := f.inMemory(first, last)
	if f.cacheable && f.failure.mayUseDisk(present, ready) {
		f.mu.Unlock()
		if f.readDisk(buf, off, r) {
			f.afterDiskHit(st, off)
			return true, sequential, nil
		}
		f.mu.Lock()
	}
	if err := f.failure.report(ready); err != nil {
		f.mu.Unlock()
		return false, false, err
	}
	if !ready {
		f.mu.Unlock()
		weight := last - first + 1
		if f.Small() {
			weight = f.blockCount()
		}
		if err := f.store.waiting.Acquire(ctx, weight); err != nil {
			return false, false, err
		}
		defer f.store.waiting.Release(weight)
		f.mu.Lock()
	}
	f.loadIfAskedFor(off)
	f.pin(st, first, last, r)
	f.readAhead(st)
	f.mu.Unlock()
	return ready, sequential, f.collect(ctx, off, off+length, r)
}

func (f *file) readDisk(buf []byte, off int64, r *Result) bool {
	if f.onDisk != nil {
		r.FromDisk = f.onDisk.ReadAt(buf, off)
	} else { // part of a small file goes through its blocks, since all of it has to be verified
		r.FromDisk = int64(len(buf)) == f.Size && f.disk().ReadSmall(f.key, buf)
	}
	if r.FromDisk {
		r.Slices = append(r.Slices, buf)
	}
	return r.FromDisk
}

func (f *file) afterDiskHit(st *stream, off int64) {
	if f.onDisk == nil || f.onDisk.Sealed() {
		return
	}
	f.mu.Lock()
	f.loadIfAskedFor(off)
	f.readAhead(st)
	f.mu.Unlock()
	f.sealIfComplete()
}

// inMemory reports whether any of the blocks is here or on its way, and whether all are here.
func (f *file) inMemory(first, last int64) (some, all bool) {
	all = true
	for i := first; i <= last; i++ {
		b := f.blocks[i]
		some, all = some || b != nil, all && b != nil && b.data != nil
	}
	return some, all
}

// pin pins the blocks for r, and starts requests for those that are not on their way.
func (f *file) pin(st *stream, first, last int64, r *Result) {
	r.file = f
	for i := first; i <= last; i++ {
		if f.blocks[i] == nil {
			f.demand(st, i, last)
		}
		f.blocks[i].pins++
		r.pinned = append(r.pinned, f.blocks[i])
	}
}

// demand requests the absent blocks from first to last, and those after them that will be wanted
// anyway: a reader that has caught up must not be left making one small request after another.
func (f *file) demand(st *stream, first, last int64) {
	if f.Small() {
		f.start(f.planSmall(true), onDemand)
		return
	}
	// A second pass has begun, unless this is a stray read of pages that the kernel has dropped.
	if f.consumed.has(first) {
		if f.reread += (last - first + 1) * blockSize; first == 0 || f.reread > believeFromInside {
			f.consumed, f.reread = nil, 0
		}
	}
	end := first + 1
	for end <= last && f.blocks[end] == nil {
		end++
	}
	streaming, limit := st != nil && st.active, end
	if end > last && f.requests <= f.store.opts.DownloadsPerFile && f.missing(first) {
		if f.loading > 0 {
			limit = first + f.loadRequestBlocks()
		} else if streaming {
			limit = first + f.aheadRequestBlocks(st)
		}
	}
	blocks := f.plan(first, end)
	for ; end < min(limit, f.blockCount()) && f.missing(end) && !f.consumed.has(end); end++ {
		b := f.add(end)
		if !f.keep(b) && f.loading == 0 {
			f.forget(b)
			break
		}
		blocks = append(blocks, b)
	}
	f.start(blocks, onDemand)
}

func (f *file) collect(ctx context.Context, off, end int64, r *Result) error {
	for _, b := range r.pinned {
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
		r.Slices = append(r.Slices, b.data[max(off-base, 0):min(end-base, int64(len(b.data)))])
	}
	return nil
}
