package diskcache

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	recencyShards = 16
	// Recency matters to other processes only when they evict, so a roomy cache writes it rarely.
	writeWhenRoomy   = 30 * time.Second
	writeWhenCrowded = time.Second
	maxUnwritten     = 4096 // for each shard
)

// recency collects uses in memory, so that a hit costs no write.
type recency struct {
	writtenAt time.Time // used by tidy alone
	shards    [recencyShards]struct {
		sync.Mutex
		uses map[name]int64
	}
}

// Touch records a use of k's content that the cache did not see, such as a hit in the kernel.
func (c *Cache) Touch(k Key) {
	n := k.name(whole)
	c.touch(n)
	// The caller does not know whether k is cached, and the epoch policy must not take a miss for a hit.
	if c.epoch == nil {
		return
	}
	cached, _ := Read(c, func() bool { return c.exists(n) }, nil)
	if cached {
		c.epoch.record(n, n.size, true)
	}
}

func (c *Cache) touch(n name) {
	now := time.Now().UnixNano()
	shard := &c.recency.shards[n.id[0]%recencyShards]
	shard.Lock()
	defer shard.Unlock()
	if shard.uses == nil {
		shard.uses = map[name]int64{}
	}
	shard.uses[n] = now
}

func (c *Cache) writeRecencyIfDue() {
	sample := &c.recency.shards[0]
	sample.Lock()
	unwritten := len(sample.uses)
	sample.Unlock()
	interval := writeWhenRoomy
	if used, capacity := c.space(); used > capacity/2 {
		interval = writeWhenCrowded
	}
	if unwritten > maxUnwritten || time.Since(c.recency.writtenAt) > interval {
		c.recency.writtenAt = time.Now()
		c.writeRecency()
	}
}

func (c *Cache) writeRecency() {
	for i := range c.recency.shards {
		shard := &c.recency.shards[i]
		shard.Lock()
		uses := shard.uses
		shard.uses = nil
		shard.Unlock()
		for n, at := range uses {
			times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(at)}
			_ = c.inShard(n.shard(), func(dir int) error {
				err := unix.UtimesNanoAt(dir, n.String(), times, unix.AT_SYMLINK_NOFOLLOW)
				if err != nil && n.form == whole && n.size > SmallSize {
					return unix.UtimesNanoAt(dir, n.as(partial).String(), times, unix.AT_SYMLINK_NOFOLLOW)
				}
				return err
			})
		}
	}
}
