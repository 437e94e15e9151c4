package index

import "time"

const (
	// A job that looks this many files up one by one is taken to read from a manifest. Listing its
	// directories is then cheaper, since each lookup of an unknown name costs a list and a get.
	burstLookups = 4
	burstGap     = time.Minute
)

// burst counts events that follow each other closely.
type burst struct {
	last  Stamp
	count int64
}

func (b *burst) add(at Stamp) {
	if time.Duration(at-b.last) > burstGap {
		b.count = 0
	}
	b.last = at
	b.count++
}

// The methods below require Cache.mu.

// inBurst reports whether files are being looked up one by one, and their neighbours can be kept.
func (t *Tree) inBurst() bool {
	canKeep := t.opts.BurstEntries > 0 && t.opts.TTL > 0 && t.opts.StatBytes > 0
	return canKeep && t.fileLookups.count >= burstLookups && t.Left(t.fileLookups.last, burstGap) > 0
}

// noteFileLookup lists d in the background during a burst.
func (t *Tree) noteFileLookup(d *dir, at Stamp) {
	t.fileLookups.add(at)
	if !t.inBurst() || t.Left(d.prefetched, t.opts.TTL) > 0 {
		return
	}
	d.prefetched = at
	l := t.newListing(d.path, Speculative)
	limit := t.opts.BurstEntries
	if t.opts.SoleWriter { // A directory that this mount is filling is worth knowing whole.
		limit += 2 * d.ownNames
	}
	go func() {
		defer l.Close()
		_, _ = l.upTo(t.ctx, limit)
	}()
}
