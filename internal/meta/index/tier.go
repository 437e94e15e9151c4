package index

// tier is the chunks under one memory limit, in a ring from most to least recently used.
type tier struct {
	ring         chunk
	bytes, limit int64
}

func (t *tier) init(limit int64) { t.ring.older, t.ring.newer, t.limit = &t.ring, &t.ring, limit }

// The functions below require Cache.mu.

func (ch *chunk) unlink() {
	if ch.tier != nil {
		ch.newer.older, ch.older.newer = ch.older, ch.newer
		ch.tier.bytes -= ch.charged
		ch.tier = nil
	}
}

// use makes ch the most recently used of its tier, and charges what it holds now.
func (c *Cache) use(ch *chunk) {
	ch.unlink()
	ch.read.Store(false)
	t := &c.types
	if ch.attrs != nil {
		t = &c.stats
	}
	ch.tier, ch.charged = t, ch.bytes()
	ch.newer, ch.older = &t.ring, t.ring.older
	ch.older.newer, t.ring.older = ch, ch
	t.bytes += ch.charged
}

// victim returns the chunk that a tier is to lose next. A chunk that has been read since it last moved gets a second chance.
func (c *Cache) victim(t *tier) *chunk {
	for t.ring.newer.read.Load() {
		c.use(t.ring.newer)
	}
	return t.ring.newer
}

// trim enforces both limits. It may drop any chunk and any directory.
func (c *Cache) trim() {
	for c.stats.bytes > c.stats.limit {
		ch := c.victim(&c.stats)
		for i, a := range ch.attrs {
			ch.heap -= a.Extra.bytes()
			ch.records[i].packed &^= hasAttrs
		}
		c.evictions += int64(len(ch.attrs))
		ch.attrs = nil
		c.use(ch)
	}
	for c.types.bytes > c.types.limit {
		ch := c.victim(&c.types)
		ch.dir.evict(ch)
	}
}
