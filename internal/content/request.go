package content

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
	"github.com/cistern-fs/cistern/internal/diskcache"
)

const (
	// claimPatience is how long a block that another process has claimed is waited for.
	claimPatience = 3 * time.Second
	claimPoll     = 4 * time.Millisecond
	impatientFor  = 10 * time.Second
)

// priority says which download slots a request holds.
type priority int

const (
	onDemand   priority = iota // none
	ahead                      // one of Store.slots
	background                 // one of those, and one of Store.backgroundSlots
)

// request resolves adjacent blocks in order, from the disk cache or the bucket.
type request struct {
	*file
	priority priority
	pending  []*block // not yet resolved, and pinned by the request
	done     func()   // optional
	batch    *batch   // the last that it queued for the disk cache
}

// add, plan and start require f.mu.

func (f *file) add(index int64) *block {
	b := &block{index: index, ready: make(chan struct{}), pins: 1}
	f.blocks[index] = b
	return b
}

func (f *file) plan(first, end int64) []*block {
	blocks := make([]*block, 0, end-first)
	for i := first; i < end; i++ {
		blocks = append(blocks, f.add(i))
	}
	return blocks
}

func (f *file) start(blocks []*block, p priority) {
	f.launch(&request{file: f, priority: p, pending: blocks})
}

func (f *file) launch(r *request) {
	f.requests++
	f.users.Add(1)
	if !f.store.spawn(r.run) {
		go r.finish(context.Canceled)
	}
}

func (r *request) run() {
	if r.Small() {
		r.finish(r.fetchSmall())
	} else {
		r.finish(r.fetchLarge())
		r.sealIfComplete()
	}
}

// finish fails what is left with err, and passes the request's slots on.
func (r *request) finish(err error) {
	if err != nil && r.ctx.Err() != nil {
		err = context.Cause(r.ctx)
	}
	r.store.releaseSlots(r.priority)
	r.mu.Lock()
	for len(r.pending) > 0 {
		b := r.pending[0]
		b.err = err
		r.skip(b)
	}
	r.requests--
	if err != nil {
		r.loadErr = err
		r.failure.noteOutage(err)
	} else {
		for _, st := range r.streams {
			r.readAhead(st)
		}
	}
	r.signal()
	r.mu.Unlock()
	r.close()
	if r.done != nil {
		r.done()
	}
}

func (s *Store) releaseSlots(p priority) {
	if p >= ahead {
		s.slots.Release(1)
	}
	if p == background {
		s.backgroundSlots.Release(1)
	}
}

// skip resolves the next block without data. It requires r.mu.
func (r *request) skip(b *block) {
	r.pending = r.pending[1:]
	r.forget(b)
	close(b.ready)
	r.unpin(b)
}

// skipIf skips the next block if it is unwanted.
func (r *request) skipIf(unwanted func(*block) bool) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	b := r.pending[0]
	if !unwanted(b) {
		return false
	}
	r.skip(b)
	return true
}

func unread(b *block) bool { return b.pins == 1 }

func unwanted(b *block) bool { return b.pins == 1 && !b.kept }

// publish resolves the next block with data, and leaves it pinned. It requires r.mu.
func (r *request) publish(data []byte) *block {
	b := r.pending[0]
	r.pending, b.data = r.pending[1:], data
	close(b.ready)
	return b
}

func (r *request) fetchLarge() error {
	var waitingSince time.Time
	for len(r.pending) > 0 {
		if r.onDisk == nil {
			return r.download(int64(len(r.pending)), nil)
		}
		first := r.pending[0].index
		if r.onDisk.Has(first) && r.takeFromDisk() {
			waitingSince = time.Time{}
			continue
		}
		claim, err := r.onDisk.Claim(first, int64(len(r.pending)))
		count := int64(len(r.pending))
		switch {
		case claim != nil:
			count = claim.Count
		case err == nil && r.takeFromDisk():
			continue
		case errors.Is(err, diskcache.ErrBusy) && r.waitForClaim(&waitingSince):
			continue
		case r.priority == background:
			r.refuseLoad(err)
			for len(r.pending) > 0 && r.skipIf(unwanted) {
				count--
			}
		}
		if err := r.download(count, claim); err != nil {
			return err
		}
		waitingSince = time.Time{}
	}
	return nil
}

// takeFromDisk resolves the next block, which the disk cache has.
func (r *request) takeFromDisk() bool {
	if r.skipIf(unread) {
		return true
	}
	var buf [1]buffer
	if r.store.pool.get(r.ctx, buf[:], r.store.reclaim) != nil {
		return false
	}
	index := r.pending[0].index
	data := buf[0][:r.blockLength(index)]
	if !r.onDisk.ReadAt(data, index*blockSize) {
		r.store.pool.put(buf[0])
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending[0].stored = true
	r.unpin(r.publish(data))
	return true
}

// waitForClaim pauses while another process downloads, and reports whether to go on waiting.
func (r *request) waitForClaim(since *time.Time) bool {
	now := time.Now()
	if since.IsZero() {
		*since = now
	}
	r.mu.Lock()
	if now.Sub(*since) > claimPatience {
		r.impatientUntil = now.Add(impatientFor)
	}
	patient := now.After(r.impatientUntil)
	r.mu.Unlock()
	if patient {
		time.Sleep(claimPoll)
	}
	return patient && r.ctx.Err() == nil
}

// download resolves the next count blocks, and stores them under claim if there is one.
func (r *request) download(count int64, claim *diskcache.Claim) error {
	if count == 0 {
		return nil
	}
	end := r.pending[0].index + count
	remaining := func() int64 {
		if len(r.pending) == 0 {
			return 0
		}
		return end - r.pending[0].index
	}
	err := r.fromOrigin(func() (first, count int64) { return end - remaining(), remaining() }, func(body io.Reader) error {
		for remaining() > 0 {
			if err := r.receive(body, claim); err != nil {
				return err
			}
		}
		return nil
	})
	if left := remaining(); claim != nil && left > 0 {
		claim.Release(end-left, left)
	}
	return err
}

// fromOrigin passes read the blocks that span names: from the local copy if there is one, and
// otherwise, or if that fails, from the bucket.
func (r *request) fromOrigin(span func() (first, count int64), read func(io.Reader) error) error {
	byteRange := func() bucket.Range {
		first, count := span()
		off := first * blockSize
		return bucket.Range{Name: r.Name, Generation: r.Generation, Offset: off, Length: min(count*blockSize, r.Size-off)}
	}
	r.mu.Lock()
	local := r.local
	r.mu.Unlock()
	if want := byteRange(); local != nil && read(io.NewSectionReader(local, want.Offset, want.Length)) == nil {
		return nil
	}
	want := byteRange()
	body, err := r.Source.Read(r.ctx, want)
	if err != nil {
		return err
	}
	defer body.Close()
	if err := read(body); err != nil {
		return err
	}
	r.store.downloaded.Add(want.Length)
	if r.priority == ahead {
		r.store.prefetched.Add(want.Length)
	}
	r.store.opts.Metrics.Downloaded(r.priority != onDemand || want.Offset == 0, want.Length)
	return nil
}

// receive resolves the next block from body.
func (r *request) receive(body io.Reader, claim *diskcache.Claim) error {
	var buf [1]buffer
	if err := r.store.pool.get(r.ctx, buf[:], r.store.reclaim); err != nil {
		return err
	}
	index := r.pending[0].index
	data := buf[0][:r.blockLength(index)]
	if _, err := io.ReadFull(body, data); err != nil {
		r.store.pool.put(buf[0])
		return err
	}
	crc := checksum.Of(data)
	if err := r.addToSum(index, crc); err != nil {
		r.store.pool.put(buf[0])
		return err
	}
	r.mu.Lock()
	b := r.publish(data)
	if b.stored = claim != nil; !b.stored {
		r.unpin(b)
	}
	r.mu.Unlock()
	if claim != nil {
		r.storeBlock(claim, b, crc)
	}
	return nil
}
