package diskcache

import (
	"math"

	"golang.org/x/sys/unix"
)

const (
	// entryOverhead is charged with each file for its share of a directory.
	entryOverhead = 128
	// The share of the disk that stays free, and its caps with and without a size limit.
	floorDivisor      = 20
	floorWithLimit    = 256 << 20
	floorWithoutLimit = 4 << 30
	maxInodeFloor     = 1 << 16
	// Other processes may take the room that an eviction has just made.
	chargeAttempts = 8
)

// cost is what a file counts for in the ledger. An empty one has not been charged yet.
func cost(st *unix.Stat_t) int64 {
	if st.Size == 0 {
		return 0
	}
	return st.Blocks*512 + entryOverhead
}

// costOf is what n counts for in the ledger, which is nothing if it is absent.
func (c *Cache) costOf(n name) (int64, error) {
	st, err := c.statWith(n, c.upToDate())
	if absent(err) {
		return 0, nil
	}
	return cost(&st), err
}

func (c *Cache) allocation(bytes int64) int64 {
	unit := c.home.Load().unit
	return (bytes + unit - 1) / unit * unit
}

// spare returns the disk's free space above the floor; it is negative below the floor.
func (c *Cache) spare(h *home) int64 {
	fs, err := h.statfs()
	if err != nil || fs.Blocks == 0 { // a tmpfs without a size reports none
		return math.MaxInt64 / 2
	}
	floor := int64(floorWithLimit)
	if c.opts.Limit == math.MaxInt64 {
		floor = floorWithoutLimit
	}
	size := int64(fs.Blocks) * fs.Bsize
	return int64(fs.Bavail)*fs.Bsize - min(size/floorDivisor, floor) - size/100*c.opts.MinFreePercent
}

// spareInodes is spare for the number of files.
func (c *Cache) spareInodes() int64 {
	fs, err := c.home.Load().statfs()
	if err != nil || fs.Files == 0 { // some file systems have no fixed number
		return math.MaxInt64
	}
	return int64(min(fs.Ffree, math.MaxInt64)) - int64(min(fs.Files/floorDivisor, maxInodeFloor)) - int64(fs.Files/100)*c.opts.MinFreePercent
}

// makeRoomForFile evicts anything but n if the disk is short of inodes.
func (c *Cache) makeRoomForFile(n name) error {
	spare := c.spareInodes()
	if spare > 0 {
		return nil
	}
	evicted := c.evict(1, n)
	if !evicted {
		return ErrNoRoom
	}
	if spare < 0 { // a second entry brings the disk back to its floor as the cache is used
		c.evict(1, n)
	}
	return nil
}

func (c *Cache) space() (used, capacity int64) {
	h := c.home.Load()
	used = h.ledger.used()
	return used, max(min(c.opts.Limit, used+c.spare(h)), 0)
}

// Room returns how much more the cache can take without evicting.
func (c *Cache) Room() int64 {
	used, capacity := c.space()
	return capacity - used
}

// grow applies g, and evicts other entries to make room for it.
func (c *Cache) grow(g growth) error {
	bytes, keep := g.bytes, g.entry
	h, err := c.liveHome()
	if err != nil {
		return err
	}
	if bytes > c.opts.Limit {
		return ErrNoRoom
	}
	// Free space does not show the writes under way, which on a small disk can exceed the floor.
	writing := c.writing.Add(bytes)
	defer c.writing.Add(-bytes)
	// When other programs fill the disk, the cache shrinks as it is used, not all at once.
	if short := min(writing-c.spare(h), 2*bytes); short > 0 && !c.evict(short, keep) {
		return ErrNoRoom
	}
	for range chargeAttempts {
		short, err := c.growIfRoom(h, g)
		if err != nil || short <= 0 {
			return err
		}
		if !c.evict(short, keep) {
			break
		}
	}
	return ErrNoRoom
}
