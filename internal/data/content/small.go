package content

import (
	"errors"
	"io"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

const smallAttempts = 3

// smallEntry is what the disk cache has of a small file: its content, the claim to store it, or neither.
type smallEntry struct {
	content *scratch
	claim   *diskcache.SmallClaim
	err     error
}

func (e smallEntry) release() {
	e.content.release()
	if e.claim != nil {
		e.claim.Release()
	}
}

func (r *request) fetchSmall() error {
	entry := r.findSmall()
	if entry.content == nil && entry.claim == nil && r.priority == background {
		skipped := r.skipAllIfUnwanted()
		if skipped {
			return nil
		}
	}
	slow := time.AfterFunc(leaseTime, func() { r.writer.releaseClaim(entry.claim) })
	parts, err := r.fillSmall(entry)
	claim := entry.claim
	if inTime := slow.Stop(); !inTime {
		claim = nil
	}
	entry.content.release()
	if err != nil {
		r.writer.releaseClaim(claim)
		return err
	}
	if claim == nil && entry.claim != nil {
		again := r.findSmall()
		again.content.release()
		claim = again.claim
	}
	blocks := r.pending
	r.mu.Lock()
	r.onlyInMemory = entry.content == nil && claim == nil
	for _, part := range parts {
		r.pending[0].stored = entry.content != nil
		b := r.publish(part)
		b.stored = false
		if claim == nil {
			r.blocks.release(b)
		}
	}
	r.mu.Unlock()
	if claim != nil {
		r.writer.storeSmall(claim, blocks)
	}
	return nil
}

// fillSmall returns buffers with the file's content: a copy of what the disk cache has, or else a download.
func (r *request) fillSmall(entry smallEntry) (parts [][]byte, err error) {
	stored := entry.content
	if stored == nil && r.cacheable {
		stored, err = r.borrowSmall()
		defer stored.release()
	}
	if err != nil {
		return nil, err
	}
	buffers := make([]buffer, len(r.pending))
	err = r.store.pool.get(r.ctx, buffers, r.store.reclaim)
	if err != nil {
		return nil, err
	}
	parts = make([][]byte, len(buffers))
	for i, buf := range buffers {
		parts[i] = buf[:r.blockLength(int64(i))]
		if stored != nil {
			copy(parts[i], stored.data[i*blockSize:])
		}
	}
	if stored == nil {
		err = r.downloadSmall(parts)
	}
	if err != nil {
		r.store.pool.put(buffers...)
	}
	return parts, err
}

func (r *request) findSmall() smallEntry {
	if !r.cacheable {
		return smallEntry{}
	}
	if r.Bucket.Proofs == nil { // an offline mount has no identity to store a copy under
		return smallEntry{content: r.readGuarded(r.Size, func(p []byte) bool { return r.disk().ReadSmall(r.key, p) })}
	}
	for {
		entry, answered := diskcache.Change(r.disk(), r.readOrClaimSmall, smallEntry.release)
		if !answered {
			entry.err = diskcache.ErrOut
		}
		if errors.Is(entry.err, diskcache.ErrBusy) {
			keepWaiting := r.pauseForClaim()
			if keepWaiting {
				continue
			}
		}
		r.load.noteDiskError(entry.err)
		return entry
	}
}

func (r *request) readOrClaimSmall() (e smallEntry) {
	content := newScratch(r.Size)
	// A reader or a load has just looked, and a claim finds an entry that has come since.
	found := r.priority == ahead && r.disk().ReadSmall(r.key, content.data)
	if !found {
		e.claim, e.err = r.disk().ClaimSmall(r.key, content.data)
	}
	if e.claim == nil && e.err == nil {
		e.content = content
	} else {
		content.release()
	}
	return e
}

func (r *request) skipAllIfUnwanted() (skipped bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.ContainsFunc(r.pending, (*block).isWanted) {
		return false
	}
	for len(r.pending) > 0 {
		r.skip()
	}
	return true
}

func (r *request) downloadSmall(parts [][]byte) (err error) {
	for range smallAttempts {
		err = r.fromOrigin(int64(len(parts)), func(body io.Reader) error {
			var sum uint32
			for _, part := range parts {
				_, err := io.ReadFull(body, part)
				if err != nil {
					return err
				}
				sum = checksum.Extend(sum, part)
			}
			if r.HasCRC32C() && sum != r.Checksum {
				return r.check.mismatch()
			}
			return nil
		})
		if !errors.Is(err, bucket.ErrChecksum) {
			break
		}
		r.distrustFleet()
	}
	return err
}
