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
	return int64(fs.Bavail)*fs.Bsize - min(int64(fs.Blocks)*fs.Bsize/floorDivisor, floor)
}

func (c *Cache) space() (used, capacity int64) {
	h := c.home.Load()
	b, _ := h.ledger.read()
	return b.used(), max(min(c.opts.Limit, b.used()+c.spare(h)), 0)
}

// Room returns how much more the cache can take without evicting.
func (c *Cache) Room() int64 {
	used, capacity := c.space()
	return capacity - used
}

// spend charges bytes and calls write to allocate them, evicting anything but keep to make room.
func (c *Cache) spend(bytes int64, keep name, write func() error) error {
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
		short, err := c.spendIfRoom(h, bytes, write)
		if err != nil || short <= 0 {
			return err
		}
		if !c.evict(short, keep) {
			break
		}
	}
	return ErrNoRoom
}

func (c *Cache) spendIfRoom(h *home, bytes int64, write func() error) (short int64, err error) {
	h.ledger.beginChange()
	defer h.ledger.endChange()
	err = c.account(h, func(b *balance) {
		if short = b.used() - (c.opts.Limit - bytes); short <= 0 {
			b.charged += bytes
		}
	})
	if err != nil || short > 0 {
		return short, err
	}
	if err = write(); err != nil {
		c.release(bytes)
	}
	return 0, err
}

// release credits the ledger. If that fails the ledger stays too high until the next scan.
func (c *Cache) release(bytes int64) {
	if bytes <= 0 {
		return
	}
	_ = c.account(c.home.Load(), func(b *balance) { b.freed = min(b.freed+bytes, b.charged) })
}

func (c *Cache) account(h *home, change func(*balance)) error {
	return c.call("ledger", func() error {
		lost, err := h.ledger.update(change)
		if lost {
			c.requestScan()
		}
		return err
	})
}
