package content

import (
	"errors"
	"io"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/checksum"
	"github.com/cistern-fs/cistern/internal/diskcache"
)

const smallAttempts = 3

// planSmall plans every block, since none is served before all are verified. Any that are still
// here from an earlier request are replaced. It requires f.mu.
func (f *file) planSmall(keep bool) []*block {
	for _, b := range f.blocks {
		f.forget(b)
		f.freeIfUnwanted(b)
	}
	blocks := f.plan(0, f.blockCount())
	for _, b := range blocks {
		if keep && len(blocks) > 1 {
			b.leftover = f.keep(b)
		}
		if b.leftover {
			f.leftovers++
		}
	}
	return blocks
}

func (r *request) fetchSmall() error {
	buffers := make([]buffer, len(r.pending))
	if err := r.store.pool.get(r.ctx, buffers, r.store.reclaim); err != nil {
		return err
	}
	parts := make([][]byte, len(buffers))
	for i, buf := range buffers {
		parts[i] = buf[:r.blockLength(int64(i))]
	}
	claim, found := r.findSmall(parts)
	if !found {
		if skipped := claim == nil && r.priority == background && r.skipAllIfUnwanted(); skipped {
			r.store.pool.put(buffers...)
			return nil
		}
		if err := r.downloadSmall(parts); err != nil {
			if claim != nil {
				claim.Release()
			}
			r.store.pool.put(buffers...)
			return err
		}
	}
	blocks := r.pending
	r.mu.Lock()
	for _, part := range parts {
		if b := r.publish(part); claim == nil {
			r.unpin(b)
		}
	}
	r.mu.Unlock()
	if claim != nil {
		r.storeSmall(claim, blocks)
	}
	return nil
}

// findSmall fills parts from the disk cache, or else returns the claim to store them, if one is to be had.
func (r *request) findSmall(parts [][]byte) (claim *diskcache.SmallClaim, found bool) {
	if !r.cacheable {
		return nil, false
	}
	if r.disk().ReadSmall(r.key, parts...) {
		return nil, true
	}
	var waitingSince time.Time
	for {
		claim, err := r.disk().ClaimSmall(r.key, parts...)
		if errors.Is(err, diskcache.ErrBusy) && r.waitForClaim(&waitingSince) {
			continue
		}
		if err != nil {
			r.refuseLoad(err)
		}
		return claim, claim == nil && err == nil
	}
}

func (r *request) skipAllIfUnwanted() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.pending {
		if !unwanted(b) {
			return false
		}
	}
	for len(r.pending) > 0 {
		r.skip(r.pending[0])
	}
	return true
}

func (r *request) downloadSmall(parts [][]byte) (err error) {
	for range smallAttempts {
		err = r.fromOrigin(func() (first, count int64) { return 0, int64(len(parts)) }, func(body io.Reader) error {
			var sum uint32
			for _, part := range parts {
				if _, err := io.ReadFull(body, part); err != nil {
					return err
				}
				sum = checksum.Extend(sum, part)
			}
			if sum != r.CRC32C {
				return r.checksumError()
			}
			return nil
		})
		if !errors.Is(err, bucket.ErrChecksum) {
			break
		}
	}
	return err
}
