package content

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
)

const (
	// maxClaimWait is how long a block that another process has claimed is waited for.
	maxClaimWait    = 3 * time.Second
	claimPoll       = 4 * time.Millisecond
	ignoreClaimsFor = 10 * time.Second
)

// priority says which download slots a request holds.
type priority int

const (
	onDemand   priority = iota // none
	ahead                      // one of slots.all
	background                 // those of a load
)

// request resolves adjacent blocks in order, from the disk cache or the bucket.
type request struct {
	*file
	priority     priority
	pending      []*block        // not yet resolved, and pinned by the request; changed under the file's lock
	loading      context.Context // of the load that it is part of, or nil
	slot         *streams.Slot   // of a background request
	done         func()          // optional
	batch        *batch          // the last that it queued for the disk cache
	waitingSince time.Time       // for another process's claim; zero if it is not
}

// start requires the file's lock.
func (r *request) start() {
	r.requests++
	r.users.Add(1)
	spawned := r.store.spawn(r.run)
	if !spawned {
		go r.finish(context.Canceled)
	}
}

func (r *request) run() {
	if r.Small() {
		r.finish(r.fetchSmall())
		return
	}
	r.finish(r.fetchLarge())
	r.sealer.sealIfComplete()
}

// finish fails what is left with err, and passes the request's slots on.
func (r *request) finish(err error) {
	if err != nil && r.ctx.Err() != nil {
		err = context.Cause(r.ctx)
	}
	switch r.priority {
	case onDemand:
	case ahead:
		r.store.slots.all.Release(1)
	case background:
		r.store.slots.releaseForLoad(r.slot)
	}
	r.mu.Lock()
	for len(r.pending) > 0 {
		r.pending[0].err = err
		r.skip()
	}
	r.requests--
	if err != nil {
		r.load.err = err
		r.check.noteFailure(err)
	} else {
		r.ahead.fillAll()
	}
	r.signal()
	r.mu.Unlock()
	r.close()
	if r.done != nil {
		r.done()
	}
}

// skip resolves the next block without data. It requires the file's lock.
func (r *request) skip() {
	b := r.pending[0]
	r.pending = r.pending[1:]
	r.blocks.hide(b)
	close(b.ready)
	r.blocks.release(b)
}

// skipUnless skips the next block unless it is wanted.
func (r *request) skipUnless(wanted func(*block) bool) (skipped bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if wanted(r.pending[0]) {
		return false
	}
	r.skip()
	return true
}

// publish resolves the next block with data, and keeps the request's ref. It requires the file's lock.
func (r *request) publish(data []byte) *block {
	b := r.pending[0]
	r.pending, b.data = r.pending[1:], data
	if !b.hasReader() && r.load.local == nil && !b.stored {
		b.unasked = true
		r.noteUnasked(int64(len(data)))
	}
	close(b.ready)
	return b
}

// abandoned reports whether the request's load has been stopped, and nobody else wants its blocks.
func (r *request) abandoned() bool {
	if r.loading == nil || r.loading.Err() == nil || !r.store.opts.StoppableLoads {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.load.running == 0 && !slices.ContainsFunc(r.pending, (*block).hasReader)
}

// awaited reports whether a reader is waiting for any of the request's blocks.
func (r *request) awaited() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.pending, (*block).hasReader)
}

// pauseForClaim pauses while another process downloads, and reports whether to go on waiting.
func (r *request) pauseForClaim() (keepWaiting bool) {
	now := time.Now()
	if r.waitingSince.IsZero() {
		r.waitingSince = now
	}
	r.mu.Lock()
	if now.Sub(r.waitingSince) > maxClaimWait { // it may be stopped
		r.writer.ignoreClaimsUntil = now.Add(ignoreClaimsFor)
	}
	keepWaiting = now.After(r.writer.ignoreClaimsUntil)
	r.mu.Unlock()
	if keepWaiting {
		time.Sleep(claimPoll)
	}
	return keepWaiting && r.ctx.Err() == nil
}

// countedBody counts the bytes of a request's download.
type countedBody struct {
	body    io.Reader
	request *request
}

func (c countedBody) Read(p []byte) (int, error) {
	n, err := c.body.Read(p)
	c.request.store.downloaded.Add(int64(n))
	if slot := c.request.slot; slot != nil {
		slot.Moved(int64(n))
	}
	return n, err
}

// fromOrigin passes read the pending blocks before end: from the local copy if there is one, and
// otherwise, or if that fails, from the bucket.
func (r *request) fromOrigin(end int64, read func(io.Reader) error) error {
	byteRange := func() bucket.Range {
		off := r.pending[0].index * blockSize
		return bucket.Range{Name: r.Name, VersionID: r.VersionID, Offset: off, Length: min(end*blockSize, r.Size) - off, ToEnd: end*blockSize >= r.Size}
	}
	r.mu.Lock()
	local := r.load.local
	r.mu.Unlock()
	if local != nil {
		want := byteRange()
		err := read(io.NewSectionReader(local, want.Offset, want.Length))
		if err == nil || errors.Is(err, errOvertaken) {
			return err
		}
	}
	want := byteRange()
	ctx := bucket.InBackground(r.ctx, r.awaited)
	if r.slot != nil {
		ctx = bucket.OnThrottled(ctx, r.slot.Throttled)
	}
	body, err := r.openRange(ctx, want)
	if err != nil {
		return err
	}
	defer body.Close()
	err = read(countedBody{body, r})
	if err != nil {
		return err
	}
	r.store.opts.Metrics.Downloaded(r.priority != onDemand || want.Offset == 0, want.Length)
	return nil
}
