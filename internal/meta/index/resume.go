package index

import "time"

// Resume makes the stamps of an earlier server's cache valid here: last was its latest, and was made
// some time ago. It comes before any other use of the cache.
func (c *Cache) Resume(last Stamp, ago time.Duration) {
	c.born = c.opts.Now().Add(-time.Duration(last) - max(ago, 0))
	c.lastStamp.Store(int64(last))
}
