package content

import (
	"errors"
	"io"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

var (
	errAbandoned = errors.New("the load was stopped")
	errOvertaken = errors.New("another process has taken the download over")
)

// claimed is the answer to a claim. With neither a claim nor an error, the disk cache has the first block.
type claimed struct {
	claim *diskcache.Claim
	err   error
}

func (r *request) fetchLarge() error {
	for len(r.pending) > 0 {
		if r.check.damaged() { // a claim would bring back the entry that is being dropped
			return r.check.mismatch()
		}
		err := r.fetchSome()
		if errors.Is(err, errAbandoned) {
			r.skipUnread()
			continue
		}
		if err != nil && !errors.Is(err, errOvertaken) {
			return err
		}
	}
	return nil
}

// fetchSome resolves the first of the pending blocks, or pauses for another process that is fetching them.
func (r *request) fetchSome() error {
	if r.ingesting() {
		return r.download(int64(len(r.pending)), nil)
	}
	got := r.claim(int64(len(r.pending)))
	switch {
	case got.claim != nil:
		r.waitingSince = time.Time{}
		return r.download(got.claim.Count, got.claim)
	case got.err == nil:
		r.waitingSince = time.Time{}
		taken := r.takeFromDisk()
		if taken {
			return nil
		}
	case errors.Is(got.err, diskcache.ErrBusy):
		keepWaiting := r.pauseForClaim()
		if keepWaiting {
			return nil
		}
	}
	if r.priority == background {
		r.load.noteDiskError(got.err)
		r.skipUnwanted()
	}
	return r.download(int64(len(r.pending)), nil)
}

// claim asks for at most count of the pending blocks.
func (r *request) claim(count int64) claimed {
	entry, first := r.entry.Load(), r.pending[0].index
	if entry == nil {
		return claimed{err: diskcache.ErrOut}
	}
	if r.onDisk(first) {
		return claimed{}
	}
	got, answered := diskcache.Change(r.disk(), func() (got claimed) {
		if !entry.Has(first) {
			got.claim, got.err = entry.Claim(first, count)
		}
		return got
	}, func(late claimed) {
		if late.claim != nil {
			late.claim.Release(first, late.claim.Count)
		}
	})
	if !answered {
		return claimed{err: diskcache.ErrOut}
	}
	return got
}

// skipUnread skips every block before the first that a reader waits for.
func (r *request) skipUnread() {
	for skipped := true; skipped && len(r.pending) > 0; {
		skipped = r.skipUnless((*block).hasReader)
	}
}

func (r *request) skipUnwanted() {
	for skipped := true; skipped && len(r.pending) > 0; {
		skipped = r.skipUnless((*block).isWanted)
	}
}

// takeFromDisk resolves the next block, which the disk cache has.
func (r *request) takeFromDisk() (taken bool) {
	skipped := r.skipUnless((*block).hasReader)
	if skipped {
		return true
	}
	entry, index := r.entry.Load(), r.pending[0].index
	stored := r.readGuarded(r.blockLength(index), func(p []byte) bool { return entry.ReadAt(p, index*blockSize) })
	if stored == nil {
		return false
	}
	defer stored.release()
	buf, err := r.store.buffer(r.ctx)
	if err != nil {
		return false
	}
	size := copy(buf[:], stored.data)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending[0].stored = true
	r.blocks.release(r.publish(buf[:size]))
	return true
}

// download resolves the next count blocks, and stores them under claim if there is one.
func (r *request) download(count int64, claim *diskcache.Claim) error {
	if count == 0 {
		return nil
	}
	end := r.pending[0].index + count
	unresolved := func() bool { return len(r.pending) > 0 && r.pending[0].index < end }
	var held *lease
	if claim != nil {
		held = newLease(claim, r.pending[0].index)
		defer held.close()
	}
	return r.fromOrigin(end, func(body io.Reader) (err error) {
		for err == nil && unresolved() {
			err = r.receive(body, held)
		}
		return err
	})
}

// claimArrived returns the claim under which the next block is stored, or nil. Once its lease has ended, a download claims each block as it arrives.
func (r *request) claimArrived(held *lease) (claim *diskcache.Claim, overtaken bool) {
	if held == nil {
		return nil, false
	}
	if claim = held.takeNext(); claim != nil {
		return claim, false
	}
	got := r.claim(1)
	return got.claim, got.claim == nil
}

// receive resolves the next block from body. held is nil if the blocks are not to be stored.
func (r *request) receive(body io.Reader, held *lease) error {
	if r.abandoned() {
		return errAbandoned
	}
	buf, err := r.store.buffer(r.ctx)
	if err != nil {
		return err
	}
	index := r.pending[0].index
	data := buf[:r.blockLength(index)]
	_, err = io.ReadFull(body, data)
	var crc uint32
	if err == nil {
		crc = checksum.Of(data)
		err = r.check.add(index, crc)
	}
	if err != nil {
		r.store.pool.put(buf)
		return err
	}
	r.noteAllowed()
	claim, overtaken := r.claimArrived(held)
	r.mu.Lock()
	b := r.publish(data)
	b.stored = claim != nil
	if claim == nil {
		r.blocks.release(b)
	}
	r.mu.Unlock()
	if claim != nil {
		r.batch = r.writer.storeBlock(r.batch, claim, b, crc)
	}
	if overtaken {
		r.load.noteDiskError(diskcache.ErrBusy)
		return errOvertaken
	}
	return nil
}
