package diskcache

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Every change to an entry takes the same steps: lock the entry in the ledger, record that its shard has an
// unsettled change, change the disk, and enter the effect. The lock ends with its process. So a change that
// was cut short shows as an unsettled shard with no lock, and repair.go replaces that shard's figure with a count.

// effect is what a change did to the space that its shard takes.
type effect struct {
	bytes int64
	known bool // if not, bytes is an estimate, and the shard stays unsettled
}

func grewBy(bytes int64) effect { return effect{bytes: bytes, known: true} }

var unchanged = grewBy(0)

// growth is a change that needs room.
type growth struct {
	entry name
	bytes int64 // the most that it takes
	// lock is F_WRLCK, or F_RDLCK for a change that others to the same entry may overlap.
	lock  int16
	apply func() (effect, error)
}

// growIfRoom applies g, or else returns by how much it would exceed the limit.
func (c *Cache) growIfRoom(h *home, g growth) (short int64, err error) {
	lock, err := h.ledger.awaitEntry(g.entry, g.lock)
	if err != nil {
		return 0, err
	}
	defer h.ledger.unlock(lock)
	shard := g.entry.shardIndex()
	err = c.account(h, func(b *balance) {
		short = b.used() - (c.opts.Limit - g.bytes)
		if short <= 0 {
			b.enter(shard, g.bytes)
			b.accounts[shard].unsettled++
		}
	})
	if err != nil || short > 0 {
		return short, err
	}
	done, err := g.apply()
	c.finish(h, shard, effect{done.bytes - g.bytes, done.known})
	return 0, err
}

// finish enters the effect of a change. If it cannot, the shard stays unsettled.
func (c *Cache) finish(h *home, shard int, done effect) {
	_ = c.account(h, func(b *balance) {
		b.enter(shard, done.bytes)
		if done.known {
			b.settle(shard, 1)
		}
	})
}

// tryAlter applies a change that needs no room. It returns ErrBusy if the entry is locked.
func (c *Cache) tryAlter(n name, apply func() (effect, error)) error {
	h, shard := c.home.Load(), n.shardIndex()
	lock, err := h.ledger.lockEntry(n, unix.F_WRLCK)
	if errors.Is(err, ErrBusy) {
		return err
	}
	if err == nil {
		defer h.ledger.unlock(lock)
		err = c.unsettle(h, shard)
	}
	if err != nil {
		return c.alterUnaccounted(n, apply)
	}
	done, err := apply()
	c.finish(h, shard, done)
	return err
}

// alter is tryAlter for a change that no other process may hold up, such as the removal of a damaged entry.
func (c *Cache) alter(n name, apply func() (effect, error)) error {
	err := c.tryAlter(n, apply)
	if errors.Is(err, ErrBusy) {
		return c.alterUnaccounted(n, apply)
	}
	return err
}

// alterUnaccounted leaves the effect to the shard's next count.
func (c *Cache) alterUnaccounted(n name, apply func() (effect, error)) error {
	_, err := apply()
	if c.unsettle(c.home.Load(), n.shardIndex()) != nil {
		c.repair.overdue.Store(true)
	}
	return err
}

func (c *Cache) unsettle(h *home, shard int) error {
	return c.account(h, func(b *balance) { b.accounts[shard].unsettled++ })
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
