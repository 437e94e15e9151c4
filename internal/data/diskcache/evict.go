package diskcache

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxVictims bounds the memory of a scan, at 48 bytes each.
	maxVictims = 100_000
	// sampleSize bounds a scan that a read may be waiting for, at some 3 µs an entry.
	sampleSize = 20_000
	// pauseFactor keeps a cache that is all in use from being scanned for every block. The pause is a multiple
	// of the scan's own time, since it is small caches that are all in use, and often only for a moment.
	pauseFactor = 4
	// abandonedAfter is when an empty file is taken for the claim of a process that was killed.
	abandonedAfter = time.Minute
)

type victim struct {
	name name
	used int64 // its modification time, which is how processes share recency
}

// victims are the least recently used entries of the last scan, oldest first. Any process may evict
// at any time: of two that choose one file, only the one that locks it first removes it.
type victims struct {
	evictMu sync.Mutex // one evictor in this process; taken before mu
	retryAt time.Time
	pause   time.Duration // that is due if the last scan proves fruitless

	mu        sync.Mutex
	list      []victim
	truncated bool // the scan saw more than list could hold
}

func (c *Cache) findVictims(budget int) {
	c.writeRecency()
	var list []victim
	truncated, pins := false, c.currentPins()
	keepOldest := func() {
		slices.SortFunc(list, func(a, b victim) int { return cmp.Compare(a.used, b.used) })
		truncated = truncated || len(list) > maxVictims
		list = list[:min(len(list), maxVictims)]
	}
	_, err := c.scan(budget, func(n name, st *unix.Stat_t) {
		switch {
		case st.Size == 0 && time.Since(time.Unix(st.Mtim.Unix())) > abandonedAfter && !c.inUse(n, st):
			c.remove(n)
		case !pins.has(n):
			list = append(list, victim{n, st.Mtim.Nano()})
		}
		if len(list) == 2*maxVictims {
			keepOldest()
		}
	})
	keepOldest()
	if errors.Is(err, errSampled) {
		list, truncated = list[:len(list)/8], false
		c.requestScan()
	}
	c.victims.mu.Lock()
	defer c.victims.mu.Unlock()
	c.victims.list, c.victims.truncated = slices.Clone(list), truncated
}

// sampleVictims requires evictMu.
func (c *Cache) sampleVictims() {
	start := time.Now()
	c.findVictims(sampleSize)
	c.victims.pause = pauseFactor * time.Since(start)
}

// oldest returns the first victim that has not been used or removed since the scan.
func (c *Cache) oldest(take bool) (v victim, st unix.Stat_t, ok bool) {
	c.victims.mu.Lock()
	defer c.victims.mu.Unlock()
	for len(c.victims.list) > 0 {
		v = c.victims.list[0]
		st, err := c.stat(v.name)
		ok = err == nil && st.Mtim.Nano() == v.used
		if take || !ok {
			c.victims.list = c.victims.list[1:]
		}
		// A large cache takes seconds to scan, so start before the list runs out.
		if c.victims.truncated && len(c.victims.list) < maxVictims/4 {
			c.victims.truncated = false
			c.requestScan()
		}
		if ok {
			return v, st, true
		}
	}
	return v, st, false
}

// evict reports whether a charge is worth trying again: it freed bytes, or a scan lowered the ledger.
func (c *Cache) evict(bytes int64, keep name) bool {
	c.victims.evictMu.Lock()
	defer c.victims.evictMu.Unlock()
	c.writeRecency()
	var freed, repaired int64
	for sinceScan := int64(1); freed+repaired < bytes; {
		v, st, ok := c.oldest(true)
		switch {
		case ok && (v.name.id == keep.id || c.inUse(v.name, &st) || c.pinned(v.name)):
		case ok:
			if n := c.removeUnlessLocked(v.name); n > 0 {
				freed, sinceScan = freed+n, sinceScan+n
				c.evictions.Add(1)
				c.evictedBytes.Add(n)
			}
		case time.Now().Before(c.victims.retryAt):
			return false
		case sinceScan == 0:
			c.victims.retryAt = time.Now().Add(c.victims.pause)
			return false
		default:
			before, _ := c.space()
			c.sampleVictims()
			after, _ := c.space()
			repaired, sinceScan = repaired+max(before-after, 0), 0
		}
	}
	return true
}

// inUse reports whether some process is writing the entry or has handed it to the kernel.
// Unlinking it then would free nothing.
func (c *Cache) inUse(n name, st *unix.Stat_t) bool {
	if n.form == whole && n.size <= SmallSize && st.Size > 0 {
		return false
	}
	file, err := c.open(n, unix.O_RDWR)
	if err != nil {
		return false
	}
	defer file.Close()
	_, locked := findLock(file, 0, 0)
	return locked
}

// admits reports whether a new entry, of which some bytes were missed, may be stored.
func (c *Cache) admits(n name, bytes int64) bool {
	if c.epoch == nil || c.pinned(n) {
		return true
	}
	used, capacity := c.space()
	c.epoch.resize(capacity)
	if used+c.allocation(n.size)+entryOverhead <= capacity && c.spareInodes() > 0 {
		c.epoch.record(n, bytes, false)
		return true
	}
	return c.epoch.replaces(n, bytes, c.oldestUse())
}

// oldestUse returns when the next victim was last used, or 0 if there is none.
func (c *Cache) oldestUse() int64 {
	c.victims.evictMu.Lock()
	defer c.victims.evictMu.Unlock()
	c.writeRecency()
	v, _, ok := c.oldest(false)
	if !ok && !time.Now().Before(c.victims.retryAt) {
		c.sampleVictims()
		if v, _, ok = c.oldest(false); !ok {
			c.victims.retryAt = time.Now().Add(c.victims.pause)
		}
	}
	if !ok {
		return 0
	}
	return v.used
}
