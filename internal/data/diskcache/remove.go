package diskcache

import (
	"os"

	"golang.org/x/sys/unix"
)

// remove unlinks n. Entries are never truncated: whoever has one open, the kernel included, goes on reading the right bytes.
func (c *Cache) remove(n name) {
	if c.exists(n) {
		_ = c.alter(n, func() (effect, error) { return c.unlink(n) })
	}
}

// removeUnlessLocked returns the space that it has freed.
func (c *Cache) removeUnlessLocked(n name) int64 {
	var done effect
	_ = c.tryAlter(n, func() (_ effect, err error) {
		done, err = c.unlink(n)
		return done, err
	})
	return -done.bytes
}

func (c *Cache) unlink(n name) (effect, error) {
	bytes, err := c.costOf(n)
	if err != nil {
		return unchanged, err
	}
	err = c.call("unlink", func() error {
		return c.inShard(n.shard(), func(dir int) error { return unix.Unlinkat(dir, n.String(), 0) })
	})
	if err != nil {
		return unchanged, err
	}
	c.handles.closeID(n.id)
	return grewBy(-bytes), nil
}

// discardDamaged removes n unless it has been replaced since file was opened.
func (c *Cache) discardDamaged(n name, file *os.File) {
	if _, same := c.names(n, file); same {
		c.damaged.Add(1)
		c.remove(n)
	}
}

// rename gives an entry another form.
func (c *Cache) rename(from, to name) error {
	return c.alter(from, func() (effect, error) { return c.replace(from, to) })
}

// move gives an entry another ID, which may lie in another shard.
func (c *Cache) move(from, to name) error {
	return c.alter(from, func() (effect, error) {
		bytes, err := c.costOf(from)
		if err != nil {
			return unchanged, err
		}
		err = c.alter(to, func() (effect, error) {
			done, err := c.replace(from, to)
			if err == nil {
				done.bytes += bytes
			}
			return done, err
		})
		if err != nil {
			return unchanged, err
		}
		return grewBy(-bytes), nil
	})
}

// replace renames a file. Its effect is that of removing what had the new name.
func (c *Cache) replace(from, to name) (effect, error) {
	replaced, err := c.costOf(to)
	if err != nil {
		return unchanged, err
	}
	err = c.call("rename", func() error {
		return c.inShard(from.shard(), func(source int) error {
			return c.inShard(to.shard(), func(target int) error { return unix.Renameat(source, from.String(), target, to.String()) })
		})
	})
	if err != nil {
		return unchanged, err
	}
	return grewBy(-replaced), nil
}
