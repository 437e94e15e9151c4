package diskcache

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxVictims bounds the memory of a scan, at 48 bytes each.
	maxVictims = 100_000
	// fruitlessPause keeps a cache that is all in use from being scanned for every block.
	fruitlessPause = 200 * time.Millisecond
	// abandonedAfter is when an empty file is taken for the claim of a process that was killed.
	abandonedAfter = time.Minute
)

type victim struct {
	name name
	used int64 // its modification time, which is how processes share recency
}

// victims are the least recently used entries of the last scan, oldest first. Any process may evict
// at any time: of two that unlink one file only one succeeds, and only that one credits the ledger.
type victims struct {
	evictMu sync.Mutex // one evictor in this process; taken before mu
	retryAt time.Time

	mu        sync.Mutex
	list      []victim
	truncated bool // the scan saw more than list could hold
}

func (c *Cache) findVictims() {
	c.saveRecency()
	var list []victim
	truncated := false
	keepOldest := func() {
		slices.SortFunc(list, func(a, b victim) int { return cmp.Compare(a.used, b.used) })
		truncated = truncated || len(list) > maxVictims
		list = list[:min(len(list), maxVictims)]
	}
	_, err := c.scan(func(n name, st *unix.Stat_t) {
		if st.Size == 0 && time.Since(time.Unix(st.Mtim.Unix())) > abandonedAfter && !c.inUse(n, st) {
			c.remove(n)
		} else if list = append(list, victim{n, st.Mtim.Nano()}); len(list) == 2*maxVictims {
			keepOldest()
		}
	})
	if err != nil {
		return
	}
	keepOldest()
	c.victims.mu.Lock()
	defer c.victims.mu.Unlock()
	c.victims.list, c.victims.truncated = slices.Clone(list), truncated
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
	c.saveRecency()
	var freed, repaired int64
	for sinceScan := int64(1); freed+repaired < bytes; {
		v, st, ok := c.oldest(true)
		switch {
		case ok && (v.name.id == keep.id || c.inUse(v.name, &st)):
		case ok:
			if n := c.remove(v.name); n > 0 {
				freed, sinceScan = freed+n, sinceScan+n
				c.evictions.Add(1)
				c.evictedBytes.Add(n)
			}
		case time.Now().Before(c.victims.retryAt):
			return false
		case sinceScan == 0:
			c.victims.retryAt = time.Now().Add(fruitlessPause)
			return false
		default:
			before, _ := c.space()
			c.findVictims()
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

// admits reports whether a new entry of that size may push others out.
func (c *Cache) admits(n name) bool {
	if c.epoch == nil {
		return true
	}
	oldestUse := int64(0)
	used, capacity := c.space()
	full := used+c.allocation(n.size)+entryOverhead > capacity
	if full {
		c.victims.evictMu.Lock()
		c.saveRecency()
		v, _, ok := c.oldest(false)
		if !ok {
			c.findVictims()
			v, _, _ = c.oldest(false)
		}
		c.victims.evictMu.Unlock()
		oldestUse = v.used
	}
	return c.epoch.miss(n.id, time.Now().UnixNano(), oldestUse) || !full
}
