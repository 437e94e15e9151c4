package index

import (
	"context"
	"time"
)

const (
	// A list costs as much as twelve gets, and a lookup of an unknown name is one of each.
	burstLookups = 4
	burstCreates = 2
	lookupGap    = time.Minute
	createGap    = 2 * time.Second
	// fillEntries bounds a listing that a lookup waits for.
	fillEntries = 20_000
)

// burst counts events that follow each other closely.
type burst struct {
	last  Stamp
	count int64
}

func (b *burst) addWithin(at Stamp, gap time.Duration) {
	if time.Duration(at-b.last) > gap {
		b.count = 0
	}
	b.last, b.count = at, b.count+1
}

func (b *burst) add(at Stamp) { b.addWithin(at, createGap) }

// noteFound lists a directory in the background once several of its files have been looked up one
// by one, as a job with a manifest does. It requires Cache.mu.
func (t *Tree) noteFound(d *dir, at Stamp) {
	d.found.addWithin(at, lookupGap)
	if d.found.count < burstLookups || t.opts.BurstEntries == 0 || t.opts.TTL == 0 || t.opts.StatBytes == 0 || t.Left(d.burstListed, t.opts.TTL) > 0 {
		return
	}
	d.found, d.burstListed = burst{}, at
	l := t.newListing(d.path, false)
	go func() {
		defer l.Close()
		_, _ = l.upTo(t.ctx, t.opts.BurstEntries)
	}()
}

// isFilling reports whether this mount is creating one file after another in dir. The kernel looks
// each new name up first, and one listing answers that for as long as absence may be believed.
// It requires Cache.mu.
func (t *Tree) isFilling(dir string) bool {
	d := t.dirs[dir]
	return d != nil && !d.tooLarge && t.opts.NegativeTTL > 0 && t.opts.StatBytes > 0 &&
		d.created.count >= burstCreates && t.Left(d.created.last, createGap) > 0
}

func (t *Tree) listInPlaceOfLookups(ctx context.Context, dir string) {
	t.mu.Lock()
	l := t.newListing(dir, true)
	t.mu.Unlock()
	defer l.Close()
	_, err := l.upTo(ctx, fillEntries)
	t.mu.Lock()
	defer t.mu.Unlock()
	slow := t.Left(l.Started, t.opts.NegativeTTL) < t.opts.NegativeTTL/2
	if d := t.dirs[dir]; d != nil && (err != nil || d.listed < l.Started || slow) {
		d.tooLarge = true
	}
}
